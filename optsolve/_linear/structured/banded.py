"""Band matrices."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact

from optsolve._batching.control import when
from optsolve._batching.scheduled import scheduled
from optsolve._jax.fusion import once
from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._linear.conditioning import is_clearly_regular, is_singular
from optsolve._linear.direct import LogDet, common_dtype, log_product, times, verdict
from optsolve._linear.structured import band_lu
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_array,
    as_tags,
    check_shape,
    with_trace_rule,
)
from optsolve._linear.structured.refinement import Refined
from optsolve._linear.triangular import diagonal_factors
from optsolve._linear.vectors import Flag, all_finite, entry, normaliser, probe


class Banded(Structured):
    """A square band matrix, stored as `scipy.linalg.solve_banded` takes it.

    It is solved by LU with partial pivoting, in time `n * lower * (lower + upper)`.

    Args:
        diagonals: Shape `(lower + upper + 1, n)`, with `A[i, j]` at
            `[upper + i - j, j]`. The unused corners are ignored.
        lower: The number of diagonals below the main one.
        upper: The number above it.
        tags: Lineax tags.
    """

    diagonals: Inexact[Array, "width n"]
    lower: int = eqx.field(static=True)
    upper: int = eqx.field(static=True)
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, diagonals: Any, lower: int, upper: int, *, tags: Any = ()):
        for name, count in ("lower", lower), ("upper", upper):
            if not isinstance(count, int | np.integer) or count < 0:
                raise ValueError(
                    f"`{name}` must be a number of diagonals, as a Python integer of "
                    f"at least 0, but is {count!r}."
                )
        self.lower, self.upper, self.tags = int(lower), int(upper), as_tags(tags)
        diagonals = as_array(diagonals, "`diagonals`")
        wanted, reason = (lower + upper + 1, "n"), "`lower + upper + 1` diagonals"
        check_shape(diagonals, wanted, "`diagonals`", reason)
        self.diagonals = diagonals.astype(common_dtype(diagonals))

    @property
    def shape(self) -> tuple[int, int]:
        return self.diagonals.shape[-1], self.diagonals.shape[-1]

    def all_tags(self) -> frozenset[object]:
        holds = {
            lx.diagonal_tag: self.lower == self.upper == 0,
            lx.symmetric_tag: self.lower == self.upper == 0,
            lx.tridiagonal_tag: max(self.lower, self.upper) <= 1,
            lx.lower_triangular_tag: self.upper == 0,
            lx.upper_triangular_tag: self.lower == 0,
        }
        return super().all_tags() | {tag for tag in holds if holds[tag]}

    def rows(self, count: int | None = None) -> Inexact[Array, "count width"]:
        """Row `i` holds `A[i, i - lower : i + upper + 1]`, with zeros outside `A`."""
        width, size = self.diagonals.shape
        shape = count or size, width
        row, place = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
        column = row + place - self.lower
        inside = (row < size) & (column >= 0) & (column < size)
        places = self.diagonals.at[width - 1 - place, jnp.clip(column, 0, size - 1)]
        return jnp.where(inside, places.get(mode="promise_in_bounds"), 0)

    def without_corners(self) -> "Banded":
        return self.transpose().transpose()

    def _product(self, x: Array, entries: Callable[[Array], Array]) -> Array:
        """One diagonal at a time: given all their slices, XLA stores each one."""
        size = len(x)

        def add(k: Array, total: Array) -> Array:
            row = lax.iota(np.int32, size) + (k - self.upper)
            diagonal = entry(self.diagonals, k)
            term = entries(jnp.where((row >= 0) & (row < size), diagonal, 0)) * x
            term += lax.dynamic_slice_in_dim(total, k, size)
            return lax.dynamic_update_slice_in_dim(total, term, k, 0)

        total = jnp.zeros(size + self.lower + self.upper, x.dtype)
        total = vary(total, varying_axes((x, self.diagonals)))
        total = lax.fori_loop(np.int32(0), np.int32(len(self.diagonals)), add, total)
        return total[self.upper :][:size]

    def mv(self, vector: Array) -> Array:
        return self._product(vector.astype(common_dtype(self, vector)), lambda x: x)

    def magnitudes(self, x: Array) -> Array:
        return self._product(jnp.abs(x), jnp.abs)

    def transpose(self) -> "Banded":
        tags = lx.transpose_tags(self.tags)
        return Banded(self.rows().T, self.upper, self.lower, tags=tags)

    def main_diagonal(self) -> Array:
        return self.diagonals[self.upper]

    def scaled(self, factor: Array) -> "Banded":
        return Banded(factor * self.diagonals, self.lower, self.upper)

    def plus_diagonal(self, entries: Array) -> "Banded":
        return Banded(
            self.diagonals.at[self.upper].add(entries), self.lower, self.upper
        )

    def row_scales(self) -> tuple[Float[Array, " n"], Flag]:
        """Powers of two that bring each row to order one, and if all are finite."""
        sizes = once(self.magnitudes(jnp.ones(self.shape[0], self.dtype)))
        return once(normaliser(sizes)), all_finite(sizes)

    def factorise(self) -> Factorised:
        if self.lower == self.upper == 0:
            return diagonal_factors(self.diagonals[0])
        (scales, finite), size = self.row_scales(), self.shape[0]
        lu, missing = _eliminate(self, scales)
        amplified = band_lu.back_substitute(lu, probe(len(lu.picks), self.dtype), size)
        examine = lambda: is_singular(
            amplified,
            lambda x: band_lu.solve_transposed(lu, x),
            lambda x: scales * self.magnitudes(x),
            lambda x: times(self.mv(x), scales),
        )
        singular = missing | when(~is_clearly_regular(amplified), examine, missing)
        factors = Refined(_BandFactors(lu, scales), self, jnp.asarray(True))
        return factors, verdict(finite, singular)


def _eliminate(operator: Banded, scales: Array) -> tuple[band_lu.BandLU, Array]:
    size, lower = len(scales), operator.lower
    count = band_lu.number_of_steps(size, lower)
    rows = times(operator.rows(count), jnp.pad(scales, (0, count - size))[:, None])
    row, place = (lax.broadcasted_iota(np.int32, rows.shape, axis) for axis in (0, 1))
    return band_lu.eliminate(
        jnp.where((row >= size) & (place == lower), 1, rows), lower
    )


class _BandFactors(StructuredFactors):
    """`P diag(scales) A = L U`."""

    lu: band_lu.BandLU
    scales: Float[Array, " n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        if transposed:
            return times(band_lu.solve_transposed(self.lu, vector), self.scales)
        return band_lu.solve(self.lu, times(vector, self.scales))

    def slogdet(self) -> LogDet:
        swaps = (self.lu.picks != 0).sum()
        return log_product(1 / self.lu.inverses, swaps, self.scales)

    def log_det(self, operator: Banded) -> LogDet:
        return with_trace_rule(_trace, operator, self)


def _trace(operator: Banded, factors: _BandFactors, change: Banded) -> Array:
    """Only the inverse's entries within the band meet those of `change`."""
    rows = times(change.rows(), factors.scales[:, None])
    return (_inverse_band(operator, factors) * rows).sum()


@jax.custom_jvp
def _inverse_band(operator: Banded, factors: _BandFactors) -> Array:
    return scheduled(lambda: band_lu.inverse_band(factors.lu, len(factors.scales)))


@_inverse_band.defjvp
def _inverse_band_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Second derivatives of a determinant go through the elimination itself."""
    operator, factors = primals
    lu = lambda operator: _eliminate(operator, factors.scales)[0]
    inverse = lambda operator: band_lu.inverse_band(lu(operator), len(factors.scales))
    return jax.jvp(inverse, (operator,), tangents[:1])
