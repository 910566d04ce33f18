"""Factorisations of small matrices, written to vectorise across a batch.

One LAPACK call per 4 x 4 matrix costs more than the arithmetic. Each kernel is a loop
over columns whose body masks instead of indexing, so its compile time does not grow
with the size and `vmap` turns it into plain elementwise work.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from optsolve._jax.fusion import once
from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._linear import unrolled
from optsolve._linear.unrolled import TINY
from optsolve._linear.vectors import entry, matvec
from optsolve._xla import rolled

SMALL = 10
MEDIUM = 63  # up to here a loop eliminates and substitutes sooner than LAPACK does
# Columns that one loop eliminates. The next leaves them out, but has to be compiled.
_STAGE = 32
_LONG_COLUMN = 32  # from here on, passes over the columns are most of a fit's work


def _sweep(
    step: Callable[..., Any],
    start: Any,
    size: int,
    like: Any = (),
    reverse: bool = False,
) -> Any:
    columns = np.arange(size, dtype=np.uint32)
    start = vary(start, varying_axes((start, like)))
    return lax.scan(step, start, columns, reverse=reverse)


def _indices(size: int) -> Array:
    return lax.iota(np.uint32, size)


def _less_outer(matrix: Array, column: Array, row: Array) -> Array:
    """A rank-one update."""
    return rolled(matrix - column[:, None] * row[None], column[0])


def lu(matrix: Inexact[Array, "n n"]) -> tuple[Inexact[Array, "n n"], Int[Array, " n"]]:
    """Packed `L` and `U` with partial pivoting, and the row that each came from.

    Rows are not swapped until the end: one that has been the pivot is only masked.
    """
    size = len(matrix)

    def eliminate(carry: tuple[Array, Array], k: Array) -> Any:
        (columns, waiting), index = carry, _indices(size)
        column = once(entry(columns, k))
        chosen = once(lax.argmax(jnp.where(waiting, jnp.abs(column), -1), 0, np.uint32))
        row, pivot = once(entry(columns, chosen, 1)), entry(column, chosen)
        waiting = rolled(waiting & (index != chosen), k)
        inverse = 1 / jnp.where(pivot == 0, 1, pivot)
        ratio = once(rolled(jnp.where(waiting, column * inverse, 0), k))
        finished = jnp.where(waiting, ratio, column)
        return (_less_outer(columns, row, ratio), waiting), (finished, chosen)

    columns, waiting, found = matrix.T, jnp.ones(size, bool), []
    for stage in np.array_split(range(size), -(-size // _STAGE)):
        (columns, waiting), emitted = _sweep(eliminate, (columns, waiting), len(stage))
        columns, found = columns[len(stage) :], [*found, emitted]
    columns, order = map(jnp.concatenate, zip(*found, strict=True))
    return columns.at[:, order].get(mode="promise_in_bounds").T, order.astype(np.int32)


def unpermute(x: Inexact[Array, " n"], order: Int[Array, " n"]) -> Inexact[Array, " n"]:
    """The inverse of `x[order]`."""
    if len(x) > MEDIUM:
        return jnp.zeros_like(x).at[order].set(x)
    picks = order[:, None] == lax.iota(order.dtype, len(x))[None]  # a scatter is slow
    return jnp.where(picks, x[:, None], 0).sum(0)


def cholesky(matrix: Inexact[Array, "n n"]) -> Inexact[Array, "n n"]:
    """Upper triangular `R` with `R^H R = matrix`; NaN unless positive definite."""
    index = _indices(len(matrix))

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        row = jnp.where(index >= k, entry(rest, k), 0)
        row = row / jnp.sqrt(entry(row, k).real).astype(row.dtype)
        return rest - row.conj()[:, None] * row[None], row

    return _sweep(eliminate, matrix, len(matrix))[1]


def gram_schmidt(
    columns: Inexact[Array, "n m"], steps: int, negligible: float = 0.0
) -> tuple[Inexact[Array, "steps m"], Inexact[Array, "steps n"]]:
    """The first `steps` columns of `Q` and rows of `R`, by modified Gram-Schmidt.

    A column with no more than `negligible` left of it gets zeros in both.
    """
    index = _indices(len(columns))

    def inverse_length(square: Array) -> Array:
        dependent = square.real <= negligible**2
        inverse = lax.rsqrt(jnp.where(dependent, 1, square.real))
        return jnp.where(dependent, 0, inverse).astype(square.dtype)

    # Written out, each step leaves the finished columns alone, but takes compiling.
    if steps <= TINY or steps <= SMALL and columns.shape[1] > _LONG_COLUMN:
        units, rows = [], []
        for k in range(steps):
            products = matvec(columns, columns[0].conj())
            inverse = inverse_length(products[0])
            units.append(columns[0] * inverse)
            rows.append(jnp.pad(products * inverse, (k, 0)))
            if len(columns) > 1:
                shares = once(products[1:] * inverse**2)
                columns = once(_less_outer(columns[1:], shares, columns[0]))
        return jnp.stack(units), jnp.stack(rows)

    def project_out(rest: Array, k: Array) -> Any:
        column = once(entry(rest, k))
        products = matvec(rest, column.conj())
        inverse = inverse_length(entry(products, k))
        row, unit = jnp.where(index >= k, products, 0) * inverse, column * inverse
        return _less_outer(rest, row, unit), (unit, row)

    return _sweep(project_out, columns, steps)[1]


def apply_basis(
    basis: Inexact[Array, "n m"], vector: Inexact[Array, " m"]
) -> Inexact[Array, " n"]:
    """`Q^H vector`, a column at a time: stable although `Q` loses orthogonality."""

    def project_out(rest: Array, k: Array) -> tuple[Array, Array]:
        unit = entry(basis, k)
        weight = (unit.conj() * rest).sum()
        return rest - weight * unit, weight

    return _sweep(project_out, vector, len(basis), basis)[1]


def combine_basis(
    basis: Inexact[Array, "n m"], weights: Inexact[Array, " n"]
) -> Inexact[Array, " m"]:
    """The transpose of `apply_basis`."""

    def add(total: Array, k: Array) -> tuple[Array, None]:
        unit = entry(basis, k)
        return total + (entry(weights, k) - (unit * total).sum()) * unit.conj(), None

    start = jnp.zeros(basis.shape[1], weights.dtype)
    return _sweep(add, start, len(basis), (basis, weights), reverse=True)[0]


def diagonal(matrix: Inexact[Array, "n n"]) -> Inexact[Array, " n"]:
    if len(matrix) > SMALL:
        return jnp.diagonal(matrix)
    return jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0).sum(0)


def with_nonzero_diagonal(
    matrix: Inexact[Array, "n n"], least_pivot: Any
) -> Inexact[Array, "n n"]:
    """Lift zero pivots to the rounding level, so that every solve stays finite."""
    index = _indices(len(matrix))
    missing = (index[:, None] == index[None]) & (matrix == 0)
    return jnp.where(missing, least_pivot, matrix)


def substitute(
    matrix: Inexact[Array, "n n"],
    vector: Inexact[Array, " n"],
    *,
    lower: bool,
    unit: bool = False,
    transposed: bool = False,
) -> Inexact[Array, " n"]:
    """Solve with one triangle of `matrix`, or with that triangle's transpose."""
    size = len(matrix)
    if size > MEDIUM:
        return lax.linalg.triangular_solve(
            matrix,
            vector[:, None],
            left_side=True,
            lower=lower,
            transpose_a=transposed,
            unit_diagonal=unit,
        )[:, 0]
    index, forward = _indices(size), lower != transposed
    if size <= TINY and not unit:
        rows = unrolled.entries(matrix.T if transposed else matrix)
        return unrolled.stacked(
            unrolled.substitute(rows, unrolled.entries(vector), forward)
        )

    def eliminate(rest: Array, k: Array) -> tuple[Array, None]:
        column = entry(matrix, k, 0 if transposed else 1)
        x = entry(rest, k) if unit else entry(rest, k) / entry(column, k)
        later = index > k if forward else index < k
        rest = jnp.where(later, rest - x * column, rest)
        return (rest if unit else jnp.where(index == k, x, rest)), None

    return _sweep(eliminate, vector, size, matrix, reverse=not forward)[0]


def triangularise(
    columns: Float[Array, "k m"], steps: int, negligible: float = 0.0
) -> Float[Array, "steps k"]:
    """The first `steps` rows of `R` in the QR factorisation of the given columns."""
    count, length = columns.shape
    if steps <= SMALL:
        return gram_schmidt(columns, steps, negligible)[1]
    padded = jnp.pad(columns, ((0, 0), (0, max(count - length, 0))))
    return jnp.linalg.qr(padded.T, mode="r")[:steps]


def ridge(
    columns: Float[Array, "n+1 m"], damping: Float[Array, ""]
) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    """The `x` that minimises `|A x - b|^2 + damping |x|^2`, for `columns = [A b]`, and
    `-d log|x| / d damping`.

    It is least squares on `A` stacked over `sqrt(damping) I` (Moré, 1978, section 3).
    """
    size, root = len(columns) - 1, jnp.sqrt(damping)
    bottom = root * jnp.eye(size + 1, size, dtype=columns.dtype)
    stacked = jnp.concatenate([columns, bottom], axis=1)
    if size > SMALL:
        rows = triangularise(stacked, size)
        x = substitute(rows[:, :size], rows[:, size], lower=False)
        turned = substitute(rows[:, :size], x, lower=False, transposed=True)
        return x, jnp.square(turned).sum() / jnp.square(x).sum()
    index = _indices(size + 1)

    def project_out(rest: Array, k: Array) -> tuple[Array, None]:
        column = entry(rest, k)
        products = matvec(rest, column)
        shares = jnp.where(index > k, products / entry(products, k), 0)
        return rest - shares[:, None] * column[None], None

    # The bottom block records what Gram-Schmidt does to each column. So it ends with
    # `-x` under `b`, and under the others the columns of `R^-1`, times their lengths.
    done = _sweep(project_out, stacked, size)[0]
    below = done[:, -size:]
    products = matvec(below, below[-1])
    turned = jnp.square(products[:-1]) / jnp.square(done[:-1]).sum(1)
    return below[-1] / -root, turned.sum() / (damping * products[-1])
