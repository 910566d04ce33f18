"""Dense LU: entry by entry when tiny, in a loop when small, and by LAPACK when not."""

import functools

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from optsolve._batching.control import when
from optsolve._jax.fusion import once
from optsolve._jax.manual_axes import vary_together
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
from optsolve._linear.kernels import MEDIUM, substitute
from optsolve._linear.unrolled import TINY
from optsolve._linear.vectors import all_finite, epsilon, matvec, normaliser, probe


class LUFactors(Factors):
    """`P diag(rows) A = L U`, where `rows` are powers of two that bring each to size 1.

    Scaling the columns as well would change no pivot and no digit.
    """

    # Column after column, as LAPACK has it. As a matrix, XLA would choose its layout
    # and transpose it at each solve. If tiny, the diagonal holds reciprocals.
    entries: Inexact[Array, " n*n"]
    order: Int[Array, " n"]
    sizes: Float[Array, " n"]  # of the rows of `A`; finite only if it is

    @classmethod
    def of(cls, matrix: Inexact[Array, "n n"]) -> "LUFactors":
        sizes = jnp.abs(matrix).sum(1)
        scaled = times(matrix, normaliser(sizes)[:, None])
        # A zero pivot is lifted to its column's rounding, so that solves stay finite.
        least = epsilon(matrix.dtype) / normaliser(jnp.abs(scaled).sum(0))
        least = least.astype(matrix.dtype)
        if len(matrix) <= TINY:
            return vary_together(cls(*unrolled.lu(once(scaled), least), sizes))
        if len(matrix) <= MEDIUM:
            packed, order = kernels.lu(scaled)
        else:
            packed, _, order = lax.linalg.lu(scaled)
        entries = kernels.with_nonzero_diagonal(packed.T, least[None]).ravel()
        return cls(once(entries), order, sizes)

    @property
    def _packed(self) -> Inexact[Array, "n n"]:
        return self.entries.reshape(2 * self.order.shape).T

    @property
    def _pivots(self) -> Inexact[Array, " n"]:
        diagonal = kernels.diagonal(self._packed)
        return 1 / diagonal if len(diagonal) <= TINY else diagonal

    def _solve_scaled(self, x: Array, transposed: bool) -> Array:
        packed, order = self._packed, self.order
        if len(x) <= TINY:
            return unrolled.lu_solve(packed, order, x, transposed)
        if not transposed:
            x = x.at[order].get(mode="promise_in_bounds")
            x = substitute(packed, x, lower=True, unit=True)
            return substitute(packed, x, lower=False)
        x = substitute(packed, x, lower=False, transposed=True)
        x = substitute(packed, x, lower=True, unit=True, transposed=True)
        return kernels.unpermute(x, order)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        rows = normaliser(self.sizes)
        if transposed:
            return times(self._solve_scaled(vector, True), rows)
        return self._solve_scaled(times(vector, rows), False)

    def slogdet(self) -> LogDet:
        inversions = jnp.triu(self.order[:, None] > self.order[None]).sum()
        return log_product(self._pivots, inversions, normaliser(self.sizes))

    def _is_nearly_singular(self, matrix: Inexact[Array, "n n"]) -> Bool[Array, ""]:
        scaled = times(matrix, normaliser(self.sizes)[:, None])
        sums = jnp.abs(scaled).sum(0)
        columns = normaliser(sums)
        scaled = times(scaled, columns[None])
        amplified = self._solve_scaled(probe(len(matrix), matrix.dtype), False)
        nearly = is_singular(
            times(amplified, 1 / columns),
            lambda x: self._solve_scaled(times(x, 1 / columns), True),
            lambda x: matvec(jnp.abs(scaled), x),
            lambda x: matvec(scaled, x),
        )
        return nearly | ((sums == 0) | (self.sizes == 0)).any()

    def is_singular(self, matrix: Inexact[Array, "n n"]) -> Bool[Array, ""]:
        size, examine = len(matrix), lambda: self._is_nearly_singular(matrix)
        if size > TINY:
            return examine()
        # With rows of size 1 to 2, the condition number is below `n 2^n / determinant`.
        inverses = unrolled.entries(self.entries[:: size + 1])
        over_determinant = jnp.abs(functools.reduce(lax.mul, inverses))
        clear = 8 * size * 2**size * epsilon(matrix.dtype) * over_determinant < 1
        return when(~clear, examine, jnp.asarray(False))


class LU(AbstractDirectSolver):
    """LU with equilibration and partial pivoting, for square systems.

    Reports `RESULTS.singular` if rounding the entries could make the matrix singular.
    """

    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        matrix = square_matrix(operator, "LU")
        factors = LUFactors.of(matrix)
        return factors, verdict(all_finite(matrix), factors.is_singular(matrix))
