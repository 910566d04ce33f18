"""Diagonal and triangular matrices, which are their own factors."""

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact, Int

from optsolve._linear import kernels
from optsolve._linear.conditioning import is_singular
from optsolve._linear.direct import (
    AbstractDirectSolver,
    Factors,
    LogDet,
    common_dtype,
    log_product,
    square_matrix,
    times,
    verdict,
)
from optsolve._linear.vectors import (
    all_finite,
    epsilon,
    largest,
    matvec,
    normaliser,
    probe,
)


class DiagonalFactors(Factors):
    entries: Inexact[Array, " n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        return vector / self.entries

    def slogdet(self) -> LogDet:
        return log_product(self.entries)


def diagonal_factors(entries: Inexact[Array, " n"]) -> tuple[Factors, Int[Array, ""]]:
    """A zero is lifted to the rounding level, as the pivots of LU are."""
    least = epsilon(entries.dtype) / normaliser(largest(entries))
    lifted = jnp.where(entries == 0, least.astype(entries.dtype), entries)
    return DiagonalFactors(lifted), verdict(all_finite(entries), (entries == 0).any())


class Diagonal(AbstractDirectSolver):
    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        entries = lx.diagonal(operator)
        if lx.has_unit_diagonal(operator):
            entries = jnp.ones(len(entries), common_dtype(operator))
        return diagonal_factors(entries)


class _Triangle(Factors):
    matrix: Inexact[Array, "n n"]
    lower: bool = eqx.field(static=True)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        flags = {"lower": self.lower, "transposed": transposed}
        return kernels.substitute(self.matrix, vector, unit=False, **flags)

    def slogdet(self) -> LogDet:
        return log_product(kernels.diagonal(self.matrix))


class Triangular(AbstractDirectSolver):
    """Substitution, which unlike Lineax's says when no digit of its answer is sure."""

    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        lower = lx.is_lower_triangular(operator)
        matrix = (jnp.tril if lower else jnp.triu)(
            square_matrix(operator, "Triangular")
        )
        if lx.has_unit_diagonal(operator):
            matrix = jnp.fill_diagonal(matrix, 1, inplace=False)
        factors, sizes = _Triangle(matrix, lower), jnp.abs(matrix)
        # Rounding its entries cannot make a triangle singular, however fast its inverse
        # grows, but the test still bounds the error of substitution.
        rows = sizes.sum(1)
        singular = is_singular(
            factors.solve(times(probe(len(rows), matrix.dtype), rows)),
            lambda x: factors.solve(x, transposed=True),
            lambda x: matvec(sizes, x),
        )
        return factors, verdict(all_finite(matrix), singular)
