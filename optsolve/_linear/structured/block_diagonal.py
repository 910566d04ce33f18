"""Block-diagonal matrices: a batch of dense ones."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact

from optsolve._batching.scheduled import scheduled
from optsolve._linear.determinant import log_det
from optsolve._linear.direct import Factors, LogDet, common_dtype
from optsolve._linear.structured import parts
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_array,
    as_tags,
    block_product,
    check_shape,
)


class BlockDiagonal(Structured):
    """Square blocks of one size along the diagonal, each factorised on its own.

    Args:
        blocks: Shape `(k, m, m)`.
        tags: Lineax tags. Definite blocks are factorised by Cholesky, others by LU.
    """

    blocks: Inexact[Array, "k m m"]
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, blocks: Any, *, tags: Any = ()):
        blocks = as_array(blocks, "`blocks`")
        check_shape(blocks, ("k", "m", "m"), "`blocks`", "a stack of square matrices")
        self.blocks, self.tags = blocks.astype(common_dtype(blocks)), as_tags(tags)

    @property
    def shape(self) -> tuple[int, int]:
        size = self.blocks.shape[-3] * self.blocks.shape[-2]
        return size, size

    def mv(self, vector: Array) -> Array:
        return block_product(self.blocks, vector)

    def magnitudes(self, x: Array) -> Array:
        return block_product(jnp.abs(self.blocks), jnp.abs(x))

    def transpose(self) -> "BlockDiagonal":
        return BlockDiagonal(self.blocks.mT, tags=lx.transpose_tags(self.tags))

    def main_diagonal(self) -> Array:
        return jnp.diagonal(self.blocks, axis1=1, axis2=2).ravel()

    def scaled(self, factor: Array) -> "BlockDiagonal":
        return BlockDiagonal(factor * self.blocks)

    def plus_diagonal(self, entries: Array) -> "BlockDiagonal":
        diagonals = jax.vmap(jnp.diag)(entries.reshape(self.blocks.shape[:2]))
        return BlockDiagonal(self.blocks + diagonals)

    def factorise(self) -> Factorised:
        def factorise(block: Array) -> Factorised:
            operator = lx.MatrixLinearOperator(block, self.tags)
            return scheduled(lambda: parts.factorise(operator))

        factors, codes = jax.vmap(factorise)(self.blocks)
        return _BlockFactors(factors, len(self.blocks)), codes.max()


class _BlockFactors(StructuredFactors):
    each: Factors  # with a leading axis
    count: int = eqx.field(static=True)

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        solve = lambda factors, b: scheduled(lambda: factors.solve(b, transposed))
        return jax.vmap(solve)(self.each, vector.reshape(self.count, -1)).ravel()

    def log_det(self, operator: BlockDiagonal) -> LogDet:
        one = lambda block, factors: log_det(lx.MatrixLinearOperator(block), factors)
        signs, logs = jax.vmap(one)(operator.blocks, self.each)
        return signs.prod(), logs.sum()
