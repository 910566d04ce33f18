"""Lineax's tridiagonal operators, by LAPACK or cuSPARSE.

On an accelerator the library is parallel, where `Banded` goes a row at a time.
"""

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.conditioning import is_singular
from optsolve._linear.direct import AbstractDirectSolver, Factors, times, verdict
from optsolve._linear.structured.banded import Banded
from optsolve._linear.structured.base import Factorised
from optsolve._linear.structured.parts import explicit
from optsolve._linear.structured.refinement import Refined
from optsolve._linear.vectors import probe


class TridiagonalFactors(Factors):
    """No factors are kept: the library eliminates at each solve."""

    operator: Banded
    scales: Float[Array, " n"]  # of the rows

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        below, main, above = times(self.operator.rows(), self.scales[:, None]).T
        if transposed:
            below, above = jnp.roll(above, 1), jnp.roll(below, -1)
        else:
            vector = times(vector, self.scales)
        x = lax.linalg.tridiagonal_solve(below, main, above, vector[:, None])[:, 0]
        return times(x, self.scales) if transposed else x


class Tridiagonal(AbstractDirectSolver):
    def factorise(self, operator: lx.AbstractLinearOperator) -> Factorised:
        banded = explicit(lx.TridiagonalLinearOperator(*lx.tridiagonal(operator)))
        if banded.lower == 0:  # it has one row
            return banded.factorise()
        scales, finite = banded.row_scales()
        factors = TridiagonalFactors(banded, scales)
        singular = is_singular(
            factors.solve(times(probe(len(scales), banded.dtype), 1 / scales)),
            lambda x: times(factors.solve(x, transposed=True), 1 / scales),
            lambda x: scales * banded.magnitudes(x),
            lambda x: times(banded.mv(x), scales),
        )
        refined = Refined(factors, banded, jnp.asarray(True))
        return refined, verdict(finite, singular)
