"""Dense LU: our kernels when small, LAPACK when not."""

import functools
from typing import Any

import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from optsolve._batching.control import when
from optsolve._jax.fusion import once
from optsolve._linear import kernels, unrolled
from optsolve._linear.conditioning import is_singular
from optsolve._linear.direct import (
    AbstractDirectSolver,
    Factors,
    LogDet,
    log_product,
    square_matrix,
    times,
    verdict,
)
from optsolve._linear.kernels import SMALL, substitute
from optsolve._linear.unrolled import TINY
from optsolve._linear.vectors import (
    all_finite,
    epsilon,
    matvec,
    normaliser,
    probe,
    tiny,
)

_LARGEST_DEFERRED = 63  # beyond this, LAPACK's arithmetic repays its call


class _Packed(Factors):
    """`P A = L U`."""

    # Column after column, as LAPACK has it. As a matrix, XLA would choose its layout
    # and transpose it at each solve.
    entries: Inexact[Array, " n*n"]
    order: Int[Array, " n"]

    @property
    def packed(self) -> Inexact[Array, "n n"]:
        return self.entries.reshape(2 * self.order.shape).T

    @classmethod
    def of(cls, matrix: Inexact[Array, "n n"], least_pivot: Any) -> "_Packed":
        if len(matrix) <= SMALL:
            packed, order = kernels.lu(matrix)
        else:
            packed, swaps, order = lax.linalg.lu(matrix)
            order = lax.platform_dependent(
                swaps,
                order,
                cpu=lambda s, _: kernels.order_after(s),
                default=lambda _, o: o,
            )
        entries = kernels.with_nonzero_diagonal(packed.T, least_pivot).ravel()
        return cls(once(entries), order)

    def _permute(self, x: Array, inverse: bool) -> Array:
        if len(x) > SMALL:
            return jnp.zeros_like(x).at[self.order].set(x) if inverse else x[self.order]
        picks = self.order[:, None] == lax.iota(self.order.dtype, len(x))[None]
        if inverse:
            return jnp.where(picks, x[:, None], 0).sum(0)
        return jnp.where(picks, x[None], 0).sum(1)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        packed = self.packed
        if transposed:
            x = substitute(packed, vector, lower=False, transposed=True)
            x = substitute(packed, x, lower=True, unit=True, transposed=True)
            return self._permute(x, inverse=True)
        x = self._permute(vector, inverse=False)
        x = substitute(packed, x, lower=True, unit=True)
        return substitute(packed, x, lower=False)


class _Unrolled(Factors):
    """`_Packed` as separate scalars."""

    columns: unrolled.Entries
    swaps: unrolled.Entries

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        solve = unrolled.lu_solve_transposed if transposed else unrolled.lu_solve
        x = solve(self.columns, self.swaps, unrolled.entries(vector))
        return unrolled.stacked(x)


class _Deferred(Factors):
    """No factors: a matrix that is solved with once is eliminated along with it."""

    matrix: Inexact[Array, "n n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        matrix = self.matrix.T if transposed else self.matrix
        return kernels.gauss_jordan(matrix, vector, _least_pivot(matrix))


def single_use(matrix: Inexact[Array, "n n"]) -> Factors:
    """The least work for one solve."""
    if TINY < len(matrix) <= _LARGEST_DEFERRED:
        return _Deferred(matrix)
    return plain_lu(matrix)


def _least_pivot(matrix: Inexact[Array, "n n"]) -> Inexact[Array, ""]:
    """What a zero pivot is lifted to, so that every solve stays finite."""
    rounding = epsilon(matrix.dtype) * jnp.abs(matrix.T).sum(1).sum()
    return (rounding + tiny(matrix.dtype)).astype(matrix.dtype)


def plain_lu(matrix: Inexact[Array, "n n"]) -> Factors:
    """Without equilibration, for an iteration that judges each solve by its effect."""
    least_pivot = _least_pivot(matrix)
    if len(matrix) <= TINY:
        return _Unrolled(*unrolled.lu(matrix, least_pivot))
    return _Packed.of(matrix, least_pivot)


class LUFactors(Factors):
    """`P diag(rows) A diag(columns) = L U`."""

    scaled: _Packed
    rows: Float[Array, " n"]
    columns: Float[Array, " n"]

    @classmethod
    def of(cls, matrix: Inexact[Array, "n n"]) -> "LUFactors":
        rows = normaliser(jnp.abs(matrix).sum(1))
        matrix = times(matrix, rows[:, None])
        columns = normaliser(jnp.abs(matrix).sum(0))
        matrix = times(matrix, columns[None])
        return cls(_Packed.of(matrix, epsilon(matrix.dtype)), rows, columns)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        first, last = (self.rows, self.columns)[:: -1 if transposed else 1]
        return times(self.scaled.solve(times(vector, first), transposed), last)

    def slogdet(self) -> LogDet:
        order = self.scaled.order
        inversions = jnp.triu(order[:, None] > order[None]).sum()
        pivots = kernels.diagonal(self.scaled.packed)
        return log_product(pivots, inversions, self.rows, self.columns)

    def is_singular(self, matrix: Inexact[Array, "n n"]) -> Bool[Array, ""]:
        sizes = jnp.abs(matrix) * self.rows[:, None] * self.columns[None]
        generic = probe(len(matrix), matrix.dtype)
        nearly = is_singular(
            substitute(self.scaled.packed, generic, lower=False),
            lambda x: self.scaled.solve(x, transposed=True),
            lambda x: matvec(sizes, x),
            lambda x: times(matvec(matrix, times(x, self.columns)), self.rows),
        )
        return nearly | ((sizes.sum(0) == 0) | (sizes.sum(1) == 0)).any()


class _TinyLUFactors(Factors):
    """`P diag(rows) A = L U`. Scaling columns would not change the pivots."""

    scaled: _Unrolled
    rows: Float[Array, " n"]

    @classmethod
    def of(cls, matrix: Inexact[Array, "n n"]) -> "_TinyLUFactors":
        rows = once(normaliser(jnp.abs(matrix).sum(1)))
        scaled, least_pivot = once(times(matrix, rows[:, None])), epsilon(matrix.dtype)
        factors = unrolled.lu(scaled, np.array(least_pivot, matrix.dtype))
        return cls(_Unrolled(*factors), rows)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        if transposed:
            return times(self.scaled.solve(vector, transposed), self.rows)
        return self.scaled.solve(once(times(vector, self.rows)))

    def slogdet(self) -> LogDet:
        inverses = [column[k] for k, column in enumerate(self.scaled.columns)]
        swaps = sum(swapped.astype(np.int32) for swapped in self.scaled.swaps)
        return log_product(1 / jnp.stack(inverses), swaps, self.rows)

    def is_singular(self, matrix: Inexact[Array, "n n"]) -> Bool[Array, ""]:
        # With rows of size 1 to 2, the condition number is below `n 2^n / determinant`.
        size = len(matrix)
        inverses = (column[k] for k, column in enumerate(self.scaled.columns))
        over_determinant = jnp.abs(functools.reduce(lax.mul, inverses))
        clear = 8 * size * 2**size * epsilon(matrix.dtype) * over_determinant < 1
        examine = lambda: LUFactors.of(matrix).is_singular(matrix)
        return when(~clear, examine, jnp.asarray(False))


class LU(AbstractDirectSolver):
    """LU with equilibration and partial pivoting, for square systems.

    Reports `RESULTS.singular` if rounding the entries could make the matrix singular.
    """

    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        matrix = square_matrix(operator, "LU")
        factors = (_TinyLUFactors if len(matrix) <= TINY else LUFactors).of(matrix)
        return factors, verdict(all_finite(matrix), factors.is_singular(matrix))
