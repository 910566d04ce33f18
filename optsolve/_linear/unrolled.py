"""LU and substitution for the tiniest matrices, entry by entry.

With no loop, mask or packed array left, a 3 x 3 solve is a few dozen scalar operations
and runs several times faster. The code grows as the cube of the size, and XLA's fusion
then starts to repeat it, so this stops at `TINY`.
"""

from typing import Any

import jax.numpy as jnp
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


def lu(
    matrix: Inexact[Array, "n n"], least: Inexact[Array, " n"]
) -> tuple[Array, Array]:
    """The columns of `L` and `U` together, end to end, and the order of the rows.

    The diagonal holds the pivots' reciprocals. A zero pivot is lifted to `least`.
    """
    size, columns, lifts = len(matrix), entries(matrix.T), entries(least)
    zero, one = np.zeros((), matrix.dtype), np.ones((), matrix.dtype)
    order: Entries = list(np.arange(size, dtype=np.int32))
    for k, column in enumerate(columns):
        for i in range(k + 1, size):
            larger = lax.gt(lax.abs(column[i]), lax.abs(column[k]))
            for x in (*columns, order):
                x[k], x[i] = (
                    lax.select(larger, x[i], x[k]),
                    lax.select(larger, x[k], x[i]),
                )
        column[k] = lax.div(
            one, lax.select(lax.eq(column[k], zero), lifts[k], column[k])
        )
        for i in range(k + 1, size):
            column[i] = lax.mul(column[i], column[k])
            for later in columns[k + 1 :]:
                later[i] = lax.sub(later[i], lax.mul(column[i], later[k]))
    return lax.concatenate(list(map(stacked, columns)), 0), stacked(order)


def substitute(rows: Entries, x: Entries, lower: bool, by: Any = lax.div) -> Entries:
    """`by` applies an entry of the diagonal."""
    x, order = list(x), list(range(len(x)))[:: 1 if lower else -1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] = lax.sub(x[i], lax.mul(rows[i][j], x[j]))
        x[i] = by(x[i], rows[i][i])
    return x


def lu_solve(packed: Array, order: Array, vector: Array, transposed: bool) -> Array:
    x, places, unit = entries(vector), entries(order), lambda x, _: x
    if not transposed:
        rows, x = entries(packed), [lax.select_n(place, *x) for place in places]
        return stacked(
            substitute(rows, substitute(rows, x, True, unit), False, lax.mul)
        )
    rows = entries(packed.T)
    x = substitute(rows, substitute(rows, x, True, lax.mul), False, unit)
    index, out = lax.iota(order.dtype, len(x)), lax.broadcast(x[0], [len(x)])
    for place, entry in zip(places[1:], x[1:], strict=True):
        out = jnp.where(index == place, entry, out)
    return out
