"""LU and substitution for the tiniest matrices, entry by entry.

With no loop, mask or packed array left, a 3 x 3 solve is a few dozen scalar operations
and runs several times faster. The code grows as the cube of the size, and XLA's fusion
then starts to repeat it, so this stops at `TINY`.
"""

from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Array, Inexact

TINY = 4

Entries = list[Any]  # of scalars, or of rows of them


def entries(x: Array) -> Entries:
    pick = lambda *at: lax.reshape(lax.slice(x, at, [i + 1 for i in at]), ())
    if x.ndim == 1:
        return [pick(i) for i in range(len(x))]
    return [[pick(i, j) for j in range(x.shape[1])] for i in range(len(x))]


def stacked(x: Entries) -> Inexact[Array, " n"]:
    return lax.concatenate([lax.reshape(entry, (1,)) for entry in x], 0)


def _swap(pred: Array, x: Entries, i: int, k: int) -> None:
    x[k], x[i] = lax.select(pred, x[i], x[k]), lax.select(pred, x[k], x[i])


def _pairs(size: int) -> list[tuple[int, int]]:
    return [(i, k) for k in range(size) for i in range(k + 1, size)]


def lu(matrix: Inexact[Array, "n n"], least_pivot: Any) -> tuple[Entries, Entries]:
    """The columns of `L` and `U` together, and whether each pair of rows was swapped.

    The diagonal holds the reciprocals of the pivots, and a zero pivot is lifted to
    `least_pivot`. A column of `L` is left in the row order of its own step.
    """
    size, columns, swaps = len(matrix), entries(matrix.T), []
    zero, one = np.zeros((), matrix.dtype), np.ones((), matrix.dtype)
    for k, column in enumerate(columns):
        for i in range(k + 1, size):
            swaps.append(lax.gt(lax.abs(column[i]), lax.abs(column[k])))
            for later in columns[k:]:
                _swap(swaps[-1], later, i, k)
        column[k] = lax.select(lax.eq(column[k], zero), least_pivot, column[k])
        column[k] = lax.div(one, column[k])
        for i in range(k + 1, size):
            column[i] = lax.mul(column[i], column[k])
            for later in columns[k + 1 :]:
                later[i] = lax.sub(later[i], lax.mul(column[i], later[k]))
    return columns, swaps


def substitute(rows: Entries, x: Entries, lower: bool, by: Any = lax.div) -> Entries:
    """`by` applies the diagonal: `lax.mul` if it holds reciprocals."""
    x, order = list(x), list(range(len(x)))[:: 1 if lower else -1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] = lax.sub(x[i], lax.mul(rows[i][j], x[j]))
        x[i] = by(x[i], rows[i][i])
    return x


def transposed(rows: Entries) -> Entries:
    return [list(column) for column in zip(*rows, strict=True)]


def lu_solve(columns: Entries, swaps: Entries, x: Entries) -> Entries:
    x, size, swapped = list(x), len(x), dict(zip(_pairs(len(x)), swaps, strict=True))
    for k, column in enumerate(columns):
        for i in range(k + 1, size):
            _swap(swapped[i, k], x, i, k)
        for i in range(k + 1, size):
            x[i] = lax.sub(x[i], lax.mul(column[i], x[k]))
    return substitute(transposed(columns), x, False, lax.mul)


def lu_solve_transposed(columns: Entries, swaps: Entries, x: Entries) -> Entries:
    size, swapped = len(x), dict(zip(_pairs(len(x)), swaps, strict=True))
    x = substitute(columns, x, True, lax.mul)
    for k in reversed(range(size)):
        for i in range(k + 1, size):
            x[k] = lax.sub(x[k], lax.mul(columns[k][i], x[i]))
        for i in reversed(range(k + 1, size)):
            _swap(swapped[i, k], x, i, k)
    return x
