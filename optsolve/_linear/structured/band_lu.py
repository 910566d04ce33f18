"""LU with partial pivoting of a band matrix, as LAPACK's `gbtrf`, which JAX lacks.

Row `i` of the input holds `A[i, i - lower : i + upper + 1]`. Elimination slides
a window of the `lower` rows that wait to be pivots: each step takes in a row and gives
out a row of `U`. The matrix is embedded in an identity, `lower` rows before it and at
least as many after, so that the first and last steps are like any other.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, UInt

from optsolve._jax.fusion import once
from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._linear.vectors import dot, epsilon

# XLA makes a loop one native function only if the arrays that it runs over are small.
_CHUNK = 256


class BandLU(NamedTuple):
    inverses: Inexact[Array, " steps"]  # of the pivots
    upper: Inexact[Array, "steps width-1"]  # the rest of each row of `U`
    multipliers: Inexact[Array, "steps lower"]
    picks: UInt[Array, " steps"]  # which row of the window became the pivot


def _chunks(steps: int) -> tuple[int, int]:
    count = math.ceil(steps / _CHUNK)
    return count, math.ceil(steps / count)


def _sweep(
    step: Callable[..., Any], start: Array, xs: Any, reverse: bool = False
) -> Any:
    shape = _chunks(len(jax.tree.leaves(xs)[0]))
    start = vary(start, varying_axes(xs))
    xs = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), xs)
    chunk = lambda carry, xs: lax.scan(step, carry, xs, reverse=reverse)
    ys = lax.scan(chunk, start, xs, reverse=reverse)[1]
    return jax.tree.map(lambda y: y.reshape(math.prod(shape), *y.shape[2:]), ys)


def _exchange(rows: Array, pick: Array) -> tuple[Array, Array]:
    """Row `pick`, and the others with the first row in its place."""
    places = lax.broadcasted_iota(pick.dtype, rows[1:].shape, 0) + 1
    chosen = lax.dynamic_index_in_dim(rows, pick, keepdims=False)
    return chosen, jnp.where(places == pick, rows[:1], rows[1:])


def _restore(chosen: Array, others: Array, pick: Array) -> tuple[Array, Array]:
    """The inverse of `_exchange`: all the rows but the last, and the last."""
    first, rest = _exchange(jnp.concatenate([chosen[None], others]), pick)
    rows = jnp.concatenate([first[None], rest])
    return rows[:-1], rows[-1]


def number_of_steps(size: int, lower: int) -> int:
    return math.prod(_chunks(size + lower))


def eliminate(rows: Inexact[Array, "steps width"], lower: int) -> tuple[BandLU, Array]:
    """The factors, and whether a pivot was zero.

    The rows must be of order one, and end with those of the identity.
    """
    width, dtype = rows.shape[1], rows.dtype

    def step(window: Array, row: Array) -> tuple[Array, Any]:
        window = once(jnp.concatenate([window, row[None]]))
        pick = lax.argmax(jnp.abs(window[:, 0]), 0, np.uint32)
        chosen, others = _exchange(window, pick)
        chosen = once(chosen)
        missing = chosen[0] == 0
        inverse = 1 / jnp.where(missing, epsilon(dtype), chosen[0])
        multipliers = once(others[:, 0] * inverse)
        window = others[:, 1:] - multipliers[:, None] * chosen[None, 1:]
        factors = BandLU(inverse, chosen[1:], multipliers, pick)
        return jnp.pad(window, ((0, 0), (0, 1))), (factors, missing)

    start = jnp.eye(lower, width, dtype=dtype)
    factors, missing = _sweep(step, start, rows)
    return factors, missing.any()


def _carry(like: Array) -> Array:
    return jnp.zeros(like.shape[1], like.dtype)


def back_substitute(lu: BandLU, y: Inexact[Array, " steps"], size: int) -> Array:
    def step(later: Array, row: Any) -> tuple[Array, Array]:
        inverse, upper, y = row
        x = (y - dot(upper[::-1], later)) * inverse
        return jnp.concatenate([later, x[None]])[1:], x

    x = _sweep(step, _carry(lu.upper), (lu.inverses, lu.upper, y), reverse=True)
    return x[lu.multipliers.shape[1] :][:size]


def solve(lu: BandLU, b: Inexact[Array, " n"]) -> Inexact[Array, " n"]:
    def step(window: Array, row: Any) -> tuple[Array, Array]:
        multipliers, pick, entry = row
        y, others = _exchange(jnp.concatenate([window, entry[None]]), pick)
        return others - multipliers * y, y

    rows = lu.multipliers, lu.picks, jnp.pad(b, (0, len(lu.picks) - len(b)))
    return back_substitute(lu, _sweep(step, _carry(lu.multipliers), rows), len(b))


def solve_transposed(lu: BandLU, b: Inexact[Array, " n"]) -> Inexact[Array, " n"]:
    """The steps of `solve`, transposed and in the opposite order."""

    def substitute(owed: Array, row: Any) -> tuple[Array, Array]:
        inverse, upper, entry = row
        owed = jnp.pad(owed, (0, 1))
        y = (entry - owed[0]) * inverse
        return owed[1:] + y * upper, y

    def undo(window: Array, row: Any) -> tuple[Array, Array]:
        multipliers, pick, y = row
        return _restore(y - dot(multipliers, window), window, pick)

    lower = lu.multipliers.shape[1]
    padded = jnp.pad(b, (lower, len(lu.picks) - len(b) - lower))
    y = _sweep(substitute, _carry(lu.upper), (lu.inverses, lu.upper, padded))
    rows = lu.multipliers, lu.picks, y
    return _sweep(undo, _carry(lu.multipliers), rows, reverse=True)[: len(b)]


def inverse_band(lu: BandLU, size: int) -> Inexact[Array, "n width"]:
    """The entries of `A^-T` within the band, laid out as the rows of `A` were.

    They are the gradient of the sum of the pivots' logarithms, so this is `eliminate`
    in reverse mode: Takahashi's recurrence, with row exchanges.
    """

    def step(window: Array, row: BandLU) -> tuple[Array, Array]:
        later = window[:, :-1]
        column = -(later * row.upper[None]).sum(1) * row.inverses
        pivot = row.inverses - dot(row.multipliers, column)
        chosen = jnp.append(pivot, -(row.multipliers[:, None] * later).sum(0))
        others = jnp.concatenate([column[:, None], later], axis=1)
        return _restore(chosen, others, row.picks)

    shape = lu.multipliers.shape[1], lu.upper.shape[1] + 1
    return _sweep(step, jnp.zeros(shape, lu.upper.dtype), lu, reverse=True)[:size]
