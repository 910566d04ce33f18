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
from optsolve._linear.vectors import Matrix, Scalar, all_finite, matvec, probe


def inverse_root(matrix: Matrix, least: float | None = None) -> tuple[Matrix, Scalar]:
    """`R^-T` and `log det R`; NaN unless positive definite, or given a `least` pivot.

    It is unrolled, for a small matrix that is differentiated twice.
    """
    size, rows, pivots = len(matrix), [], []
    rest = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    for _ in range(size):
        pivot = rest[0, 0]
        pivots.append(pivot if least is None else jnp.maximum(jnp.abs(pivot), least))
        rows.append(rest[0, -size:] * lax.rsqrt(pivots[-1]))
        rest = rest[1:, 1:] - (rest[1:, :1] / pivots[-1]) * rest[:1, 1:]
    return jnp.stack(rows), jnp.log(jnp.stack(pivots)).sum() / 2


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
