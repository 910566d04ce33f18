"""Block elimination of `[[a, b], [c, d]]`, where `b` and `c` are thin."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact

from optsolve._linear.determinant import log_det
from optsolve._linear.direct import Factors, LogDet
from optsolve._linear.lu import LUFactors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.structured import parts
from optsolve._linear.structured.refinement import unrefined
from optsolve._linear.vectors import matmul, matvec, vecmat


class Schur(NamedTuple):
    """The factors of `a`, and of its Schur complement `d - c a^-1 b`."""

    leading: Factors
    complement: LUFactors
    solved: Inexact[Array, "r n"]  # the columns of `a^-1 b`
    c: Inexact[Array, "r n"]

    @classmethod
    def of(cls, a: Any, b: Array, c: Array, d: Array) -> "Schur":
        leading = unrefined(parts.factorise(a)[0])
        solved = jax.vmap(leading.solve, 1)(b)
        return cls(leading, LUFactors.of(d - matmul(c, solved.T)), solved, c)

    def solve(self, top: Array, bottom: Array, transposed: bool) -> tuple[Array, Array]:
        if transposed:
            y = self.complement.solve(bottom - matvec(self.solved, top), True)
            return self.leading.solve(top - vecmat(y, self.c), True), y
        x = self.leading.solve(top)
        y = self.complement.solve(bottom - matvec(self.c, x))
        return x - vecmat(y, self.solved), y

    def log_det(self, a: Any, b: Array, c: Array, d: Array) -> LogDet:
        """`det(a) det(d - c a^-1 b)`. Only a derivative uses the new complement."""
        solved = jax.vmap(lambda x: solve_factorised(a, self.leading, x), 1)(b)
        complement = lx.MatrixLinearOperator(d - matmul(c, solved.T))
        sign, log_abs = log_det(a, self.leading)
        other_sign, other_log = log_det(complement, self.complement)
        return sign * other_sign, log_abs + other_log


def as_columns(x: Array) -> Array:
    return jnp.expand_dims(x, 1) if x.ndim == 1 else x
