"""Kronecker products. With `x` as a matrix `X`, `kron(a, b) @ x` is `a @ X @ b.T`."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array

from optsolve._linear.determinant import log_det
from optsolve._linear.direct import Factors, LogDet, common_dtype, log_product
from optsolve._linear.structured import parts
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_tags,
)
from optsolve._solution import RESULTS, to_code


def _on_both_axes(first: Any, second: Any, x: Array, rows: int) -> Array:
    return jax.vmap(first, 1, 1)(jax.vmap(second)(x.reshape(rows, -1))).ravel()


class Kronecker(Structured):
    """`numpy.kron(a, b)`, solved with the factors of `a` and of `b`.

    Args:
        a: Any operator or matrix.
        b: Likewise. If either is rectangular, the solve is by least squares.
        tags: Lineax tags of the product. Tag `a` and `b` to choose their solvers.
    """

    a: lx.AbstractLinearOperator
    b: lx.AbstractLinearOperator
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, a: Any, b: Any, *, tags: Any = ()):
        a, b = parts.as_operator(a, "`a`", False), parts.as_operator(b, "`b`", False)
        dtype, self.tags = common_dtype(a, b), as_tags(tags)
        self.a, self.b = parts.flat(a, dtype), parts.flat(b, dtype)

    @property
    def shape(self) -> tuple[int, int]:
        a, b = self.a, self.b
        return a.out_size() * b.out_size(), a.in_size() * b.in_size()

    @property
    def dtype(self) -> np.dtype:
        return self.a.in_structure().dtype

    def mv(self, vector: Array) -> Array:
        return _on_both_axes(self.a.mv, self.b.mv, vector, self.a.in_size())

    def magnitudes(self, x: Array) -> Array:
        second = lambda x: parts.magnitudes(self.b, x).astype(self.dtype)
        first = partial(parts.magnitudes, self.a)
        return _on_both_axes(first, second, x, self.a.in_size())

    def transpose(self) -> "Kronecker":
        a, b = parts.transposed(self.a), parts.transposed(self.b)
        return Kronecker(a, b, tags=lx.transpose_tags(self.tags))

    def main_diagonal(self) -> Array:
        if self.b.in_size() != self.b.out_size():
            return jnp.diagonal(self.as_matrix())
        return jnp.kron(*(lx.diagonal(x).astype(self.dtype) for x in (self.a, self.b)))

    def scaled(self, factor: Array) -> "Kronecker":
        return Kronecker(self.a * factor, self.b)

    def factorise(self) -> Factorised:
        (a, a_code), (b, b_code) = parts.factorise(self.a), parts.factorise(self.b)
        code = jnp.maximum(a_code, b_code)
        a_excess, b_excess = (x.out_size() - x.in_size() for x in (self.a, self.b))
        if a_excess * b_excess < 0:  # a tall matrix and a wide one never give full rank
            code = jnp.maximum(code, to_code(RESULTS.singular))
        return _KroneckerFactors(a, b, (self.a.out_size(), self.a.in_size())), code


class _KroneckerFactors(StructuredFactors):
    a: Factors
    b: Factors
    a_shape: tuple[int, int] = eqx.field(static=True)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        a, b = (partial(x.solve, transposed=transposed) for x in (self.a, self.b))
        return _on_both_axes(a, b, vector, self.a_shape[transposed])

    def log_det(self, operator: Kronecker) -> LogDet:
        m, n = operator.a.in_size(), operator.b.in_size()
        if self.a_shape != (m, m):
            return log_product(jnp.zeros(1, operator.dtype))
        a_sign, a_log = log_det(operator.a, self.a)
        b_sign, b_log = log_det(operator.b, self.b)
        return a_sign**n * b_sign**m, n * a_log + m * b_log
