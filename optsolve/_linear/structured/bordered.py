"""An operator with a few dense rows and columns added."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact

from optsolve._linear.determinant import log_det
from optsolve._linear.direct import Factors, LogDet, common_dtype
from optsolve._linear.lu import LUFactors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.structured import parts
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_array,
    as_tags,
    check_shape,
    with_slopes,
)
from optsolve._linear.structured.refinement import Refined, checked, unrefined
from optsolve._linear.system import constant
from optsolve._linear.vectors import matmul, matvec, vecmat


def as_columns(x: Array) -> Array:
    return jnp.expand_dims(x, 1) if x.ndim == 1 else x


class Bordered(Structured):
    """The block matrix `[[a, b], [c, d]]`, solved through the Schur complement of `a`.

    Solutions are refined, which usually rescues a singular `a` in a regular whole.
    Where it does not, the result is `RESULTS.breakdown`.

    Args:
        a: Any square operator or matrix, of size `n`.
        b: Shape `(n, r)`, or `(n,)` for one column.
        c: Shape `(r, n)`, or `(n,)` for one row.
        d: Shape `(r, r)`, or a scalar for one row and column.
        tags: Lineax tags.
    """

    a: lx.AbstractLinearOperator
    b: Inexact[Array, "n r"]
    c: Inexact[Array, "r n"]
    d: Inexact[Array, "r r"]
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, a: Any, b: Any, c: Any, d: Any, *, tags: Any = ()):
        a, b = parts.as_operator(a, "`a`"), as_columns(as_array(b, "`b`"))
        c, d = as_array(c, "`c`"), as_array(d, "`d`")
        dtype, self.tags = common_dtype(a, b, c, d), as_tags(tags)
        c, d = jnp.atleast_2d(c, d)
        check_shape(b, (a.in_size(), "r"), "`b`", "a row for each row of `a`")
        check_shape(c, b.shape[::-1], "`c`", "that of `b`, transposed")
        check_shape(d, (len(c), len(c)), "`d`", "a column for each column of `b`")
        self.a = parts.flat(a, dtype)
        self.b, self.c, self.d = (x.astype(dtype) for x in (b, c, d))

    @property
    def shape(self) -> tuple[int, int]:
        size = sum(self.b.shape[-2:])
        return size, size

    def mv(self, vector: Array) -> Array:
        x, y = jnp.split(vector, [len(self.b)])
        top = self.a.mv(x) + matvec(self.b, y)
        return jnp.concatenate([top, matvec(self.c, x) + matvec(self.d, y)])

    def magnitudes(self, x: Array) -> Array:
        x, y = x[: len(self.b)], jnp.abs(x[len(self.b) :])
        top = parts.magnitudes(self.a, x) + matvec(jnp.abs(self.b), y)
        bottom = parts.long_sums(self.c, x) + matvec(jnp.abs(self.d), y)
        return jnp.concatenate([top, bottom])

    def transpose(self) -> "Bordered":
        a, tags = parts.transposed(self.a), lx.transpose_tags(self.tags)
        return Bordered(a, self.c.T, self.b.T, self.d.T, tags=tags)

    def main_diagonal(self) -> Array:
        top = lx.diagonal(self.a).astype(self.dtype)
        return jnp.concatenate([top, jnp.diagonal(self.d)])

    def scaled(self, factor: Array) -> "Bordered":
        return Bordered(*(x * factor for x in (self.a, self.b, self.c, self.d)))

    def plus_diagonal(self, entries: Array) -> "Bordered":
        top, bottom = jnp.split(entries, [len(self.b)])
        a = self.a + lx.DiagonalLinearOperator(top)
        return Bordered(a, self.b, self.c, self.d + jnp.diag(bottom))

    def factorise(self) -> Factorised:
        leading = unrefined(parts.factorise(self.a)[0])
        solved = jax.vmap(leading.solve, 1, 1)(self.b)
        complement = LUFactors.of(self.d - matmul(self.c, solved))
        return checked(self, _Schur(leading, complement, solved, self.c))


class _Schur(StructuredFactors):
    """The factors of `a`, and of its Schur complement `d - c a^-1 b`."""

    leading: Factors
    complement: LUFactors
    solved: Inexact[Array, "n r"]  # `a^-1 b`
    c: Inexact[Array, "r n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        top, bottom = jnp.split(vector, [len(self.solved)])
        if transposed:
            y = self.complement.solve(bottom - vecmat(top, self.solved), True)
            x = self.leading.solve(top - vecmat(y, self.c), True)
            return jnp.concatenate([x, y])
        x = self.leading.solve(top)
        y = self.complement.solve(bottom - matvec(self.c, x))
        return jnp.concatenate([x - matvec(self.solved, y), y])

    def log_det(self, operator: Bordered) -> LogDet:
        return _log_det(operator, self)


@jax.custom_jvp
def _log_det(operator: Bordered, factors: _Schur) -> LogDet:
    """`det(a) det(d - c a^-1 b)`."""
    sign, log_abs = log_det(operator.a, factors.leading)
    other_sign, other_log = factors.complement.slogdet()
    return sign * other_sign, log_abs + other_log


@_log_det.defjvp
def _jacobi(primals: Any, tangents: Any) -> tuple[LogDet, LogDet]:
    """The trace of `a^-1 da`, plus that of `R dM [-a^-1 b; I]`, where `R` holds the
    border's rows of the whole inverse. Those are refined: taken from the complement,
    they would lose the square of the condition of `a`."""
    (operator, factors), change = primals, tangents[0]
    leading = partial(log_det, factors=factors.leading)
    (unit, _), (turn, growth) = jax.jvp(leading, (operator.a,), (change.a,))
    whole = Refined(factors, constant(operator), jnp.asarray(True))
    identity = jnp.eye(len(operator.d), dtype=operator.dtype)

    def term(b: Array, corner: Array) -> Array:
        axis = jnp.pad(corner, (len(b), 0))
        row = solve_factorised(operator, whole, axis, transposed=True)
        column = jnp.append(-solve_factorised(operator.a, factors.leading, b), corner)
        return (row * jax.jvp(lambda x: x.mv(column), (operator,), (change,))[1]).sum()

    trace = jax.vmap(term)(operator.b.T, identity).sum()
    trace += turn * unit.conj() + growth.astype(trace.dtype)
    return with_slopes(_log_det(operator, factors), trace)
