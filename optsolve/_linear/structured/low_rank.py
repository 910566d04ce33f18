"""An operator plus a matrix of low rank."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact

from optsolve._linear.direct import LogDet, common_dtype
from optsolve._linear.structured import parts
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_array,
    as_tags,
    check_shape,
)
from optsolve._linear.structured.bordered import Bordered, as_columns
from optsolve._linear.vectors import matvec, normaliser, vecmat


class LowRankUpdate(Structured):
    """`a + u @ v.T`, solved by Woodbury's identity.

    In a regular whole, `a` may be singular, as for `Bordered`.

    Args:
        a: Any square operator or matrix, of size `n`.
        u: Shape `(n, r)`, or `(n,)` for rank one.
        v: Shaped like `u`, and `u` by default. It is not conjugated.
        tags: Lineax tags.
    """

    a: lx.AbstractLinearOperator
    u: Inexact[Array, "n r"]
    v: Inexact[Array, "n r"]
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, a: Any, u: Any, v: Any = None, *, tags: Any = ()):
        a, u = parts.as_operator(a, "`a`"), as_columns(as_array(u, "`u`"))
        v = u if v is None else as_columns(as_array(v, "`v`"))
        check_shape(u, (a.in_size(), "r"), "`u`", "a row for each row of `a`")
        check_shape(v, u.shape, "`v`", "that of `u`")
        dtype, self.tags = common_dtype(a, u, v), as_tags(tags)
        self.a, self.u, self.v = parts.flat(a, dtype), u.astype(dtype), v.astype(dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.u.shape[-2], self.u.shape[-2]

    def mv(self, vector: Array) -> Array:
        return self.a.mv(vector) + matvec(self.u, vecmat(vector, self.v))

    def magnitudes(self, x: Array) -> Array:
        update = matvec(jnp.abs(self.u), parts.long_sums(self.v.T, x))
        return parts.magnitudes(self.a, x) + update

    def transpose(self) -> "LowRankUpdate":
        a, tags = parts.transposed(self.a), lx.transpose_tags(self.tags)
        return LowRankUpdate(a, self.v, self.u, tags=tags)

    def main_diagonal(self) -> Array:
        return lx.diagonal(self.a).astype(self.dtype) + (self.u * self.v).sum(1)

    def scaled(self, factor: Array) -> "LowRankUpdate":
        return LowRankUpdate(self.a * factor, factor * self.u, self.v)

    def plus_diagonal(self, entries: Array) -> "LowRankUpdate":
        a = self.a + lx.DiagonalLinearOperator(entries)
        return LowRankUpdate(a, self.u, self.v)

    def as_bordered(self) -> Bordered:
        """With `v^T x` as further unknowns. Eliminating them is Woodbury's identity.

        It is this system that is refined. The residual of the sum itself magnifies the
        rounding of `x` by the size of the update, so refining on that may diverge.
        """
        identity = jnp.eye(self.u.shape[1], dtype=self.dtype)
        return Bordered(self.a, self.u, self.v.T, -identity)

    def factorise(self) -> Factorised:
        units = 1 / normaliser(jnp.abs(self.v).max(0, initial=0))
        factors, code = self.as_bordered().factorise(units)
        return _Woodbury(factors, self.u.shape[1]), code


class _Woodbury(StructuredFactors):
    bordered: Any
    rank: int = eqx.field(static=True)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        padded = jnp.pad(vector, (0, self.rank))
        return self.bordered.solve(padded, transposed)[: len(vector)]

    def log_det(self, operator: LowRankUpdate) -> LogDet:
        sign, log_abs = self.bordered.log_det(operator.as_bordered())
        return (-1) ** self.rank * sign, log_abs
