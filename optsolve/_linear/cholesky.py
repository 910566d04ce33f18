"""Dense Cholesky: our kernel when small, LAPACK when not."""

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Inexact, Int

from optsolve._linear import kernels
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
from optsolve._linear.vectors import all_finite, matvec, probe


class CholeskyFactors(Factors):
    """`sign A = R^H R`."""

    upper: Inexact[Array, "n n"]
    sign: int = eqx.field(static=True, default=1)

    @classmethod
    def of(cls, matrix: Inexact[Array, "n n"], sign: int = 1) -> "CholeskyFactors":
        if len(matrix) <= SMALL:
            return cls(kernels.cholesky(sign * matrix), sign)
        return cls(lax.linalg.cholesky(sign * matrix).T.conj(), sign)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        # The transpose of a Hermitian matrix is its conjugate.
        x = vector if transposed else vector.conj()
        x = substitute(self.upper.T, x, lower=True).conj()
        x = self.sign * substitute(self.upper.T, x, lower=True, transposed=True)
        return x.conj() if transposed else x

    def slogdet(self) -> LogDet:
        sign, log_abs = log_product(kernels.diagonal(self.upper))
        return sign * self.sign ** len(self.upper), 2 * log_abs


class Cholesky(AbstractDirectSolver):
    """Cholesky, for operators tagged positive or negative semidefinite."""

    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        matrix = square_matrix(operator, "Cholesky")
        positive = lx.is_positive_semidefinite(operator)
        if not positive and not lx.is_negative_semidefinite(operator):
            raise ValueError(
                "`Cholesky` needs an operator tagged `positive_semidefinite_tag` or "
                "`negative_semidefinite_tag`. Tag it, or use `optsolve.LU()`."
            )
        factors = CholeskyFactors.of(matrix, 1 if positive else -1)
        units = jnp.sqrt(jnp.abs(kernels.diagonal(matrix)))
        singular = is_singular(
            times(factors.solve(times(probe(len(units), matrix.dtype), units)), units),
            lambda x: times(factors.solve(times(x, units), transposed=True), units),
            lambda x: matvec(jnp.abs(matrix), x / units) / units,
        )
        return factors, verdict(all_finite(matrix), singular)
