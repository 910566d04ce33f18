"""Dense QR: our kernel when small, LAPACK when not."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Inexact, Int

from optsolve._linear import kernels
from optsolve._linear.direct import (
    AbstractDirectSolver,
    Factors,
    LogDet,
    log_product,
    times,
    verdict,
)
from optsolve._linear.kernels import SMALL, substitute
from optsolve._linear.vectors import (
    all_finite,
    epsilon,
    largest,
    matvec,
    normaliser,
    probe,
    vecmat,
)


def is_rank_deficient(upper: Inexact[Array, "n n"], length: int) -> Bool[Array, ""]:
    """Whether near-unit columns of `length` entries, with this `R`, are dependent."""
    x = substitute(upper, probe(len(upper), upper.dtype), lower=False)
    x = substitute(upper, times(x, 1 / largest(x)).conj(), lower=False, transposed=True)
    return ~(rank_tolerance(length, upper.dtype) * largest(x) < 1)


def rank_tolerance(length: int, dtype: Any) -> float:
    """What rounding may leave of a unit column that depends on the others."""
    return (4 + length**0.5) * epsilon(dtype)


class QRFactors(Factors):
    """`B diag(scale) = Q R`, where `B` is `A`, or `A^T` if `A` is wide."""

    basis: Inexact[Array, "n m"]
    upper: Inexact[Array, "n n"]
    scale: Float[Array, " n"]
    wide: bool = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Inexact[Array, "m n"]) -> "QRFactors":
        wide = matrix.shape[0] < matrix.shape[1]
        columns = matrix if wide else matrix.T
        scale = normaliser(jnp.abs(columns).sum(1))
        squares = jnp.square(jnp.abs(columns) * scale[:, None]).sum(1)
        scale *= normaliser(jnp.sqrt(squares))
        columns = times(columns, scale[:, None])
        if len(columns) <= SMALL:
            return cls(*kernels.gram_schmidt(columns, len(columns)), scale, wide)
        basis, upper = jnp.linalg.qr(columns.T)
        return cls(basis.T, upper, scale, wide)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        small = len(self.basis) <= SMALL
        if transposed != self.wide:
            x = times(vector, self.scale)
            x = substitute(self.upper, x, lower=False, transposed=True)
            if small:
                return kernels.combine_basis(self.basis, x)
            return vecmat(x, self.basis.conj())
        if small:
            x = kernels.apply_basis(self.basis, vector)
        else:
            x = matvec(self.basis.conj(), vector)
        return times(substitute(self.upper, x, lower=False), self.scale)

    def slogdet(self) -> LogDet:
        sign, log_abs = log_product(kernels.diagonal(self.upper), 0, self.scale)
        return sign * jnp.linalg.slogdet(self.basis)[0], log_abs


class QR(AbstractDirectSolver):
    """QR: the least-squares solution of a tall system, the shortest of a wide one.

    Reports `RESULTS.singular` unless the matrix has full rank.
    """

    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        matrix = operator.as_matrix()
        factors = QRFactors.of(matrix)
        singular = is_rank_deficient(factors.upper, max(matrix.shape))
        return factors, verdict(all_finite(matrix), singular)
