"""Block-tridiagonal matrices."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact

from optsolve._linear.direct import LogDet, common_dtype
from optsolve._linear.structured.banded import Banded
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_array,
    as_tags,
    block_product,
    check_shape,
)
from optsolve._linear.structured.block_diagonal import BlockDiagonal
from optsolve._linear.structured.refinement import Refined, unrefined


def _product(lower: Array, diagonal: Array, upper: Array, x: Array) -> Array:
    m = diagonal.shape[1]
    below = jnp.pad(block_product(lower, x[:-m]), (m, 0))
    above = jnp.pad(block_product(upper, x[m:]), (0, m))
    return block_product(diagonal, x) + below + above


class BlockTridiagonal(Structured):
    """Square blocks of one size on the diagonal and beside it.

    It is factorised as a band matrix, in time `k * m**3`. Pivots come from neighbouring
    blocks too, so a block on the diagonal may be singular.

    Args:
        lower: Shape `(k - 1, m, m)`. `lower[i]` lies below `diagonal[i]`.
        diagonal: Shape `(k, m, m)`.
        upper: Shape `(k - 1, m, m)`. `upper[i]` lies to the right of `diagonal[i]`.
        tags: Lineax tags.
    """

    lower: Inexact[Array, "k-1 m m"]
    diagonal: Inexact[Array, "k m m"]
    upper: Inexact[Array, "k-1 m m"]
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, lower: Any, diagonal: Any, upper: Any, *, tags: Any = ()):
        given = {"`lower`": lower, "`diagonal`": diagonal, "`upper`": upper}
        arrays = lower, diagonal, upper = [as_array(given[x], x) for x in given]
        check_shape(diagonal, ("k", "m", "m"), "`diagonal`", "a stack of square blocks")
        k, m, _ = diagonal.shape
        for name, x in ("`lower`", lower), ("`upper`", upper):
            check_shape(x, (k - 1, m, m), name, "one block fewer than `diagonal`")
        dtype, self.tags = common_dtype(*arrays), as_tags(tags)
        self.lower, self.diagonal, self.upper = (x.astype(dtype) for x in arrays)

    @property
    def shape(self) -> tuple[int, int]:
        size = self.diagonal.shape[-3] * self.diagonal.shape[-2]
        return size, size

    def mv(self, vector: Array) -> Array:
        return _product(self.lower, self.diagonal, self.upper, vector)

    def magnitudes(self, x: Array) -> Array:
        return _product(*map(jnp.abs, (self.lower, self.diagonal, self.upper, x)))

    def transpose(self) -> "BlockTridiagonal":
        blocks = self.upper.mT, self.diagonal.mT, self.lower.mT
        return BlockTridiagonal(*blocks, tags=lx.transpose_tags(self.tags))

    def main_diagonal(self) -> Array:
        return BlockDiagonal(self.diagonal).main_diagonal()

    def scaled(self, factor: Array) -> "BlockTridiagonal":
        blocks = self.lower, self.diagonal, self.upper
        return BlockTridiagonal(*(factor * x for x in blocks))

    def plus_diagonal(self, entries: Array) -> "BlockTridiagonal":
        diagonal = BlockDiagonal(self.diagonal).plus_diagonal(entries).blocks
        return BlockTridiagonal(self.lower, diagonal, self.upper)

    def as_banded(self) -> Banded:
        k, m, _ = self.diagonal.shape
        above = jnp.pad(self.upper, ((1, 0), (0, 0), (0, 0)))
        below = jnp.pad(self.lower, ((0, 1), (0, 0), (0, 0)))
        columns = jnp.concatenate([above, self.diagonal, below], axis=1).mT
        # Column `j` of a block starts `m - 1 - j` places into the band. Reading rows
        # that are one entry longer than they were written shifts each by one more.
        padded = jnp.pad(columns, ((0, 0), (0, 0), (m - 1, 0))).reshape(k, -1)
        sheared = jnp.pad(padded, ((0, 0), (0, m))).reshape(k * m, 4 * m)[:, :-1]
        return Banded(sheared.T, 2 * m - 1, 2 * m - 1)

    def factorise(self) -> Factorised:
        factors, code = self.as_banded().factorise()
        return Refined(_AsBand(unrefined(factors)), self, jnp.asarray(True)), code


class _AsBand(StructuredFactors):
    factors: Any

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        return self.factors.solve(vector, transposed)

    def log_det(self, operator: BlockTridiagonal) -> LogDet:
        return self.factors.log_det(operator.as_banded())
