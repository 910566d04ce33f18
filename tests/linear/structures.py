"""Each structured operator beside its dense matrix, as functions of the same parts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import jax.scipy.linalg
import lineax as lx
import numpy as np

import optsolve as ox


class Case(NamedTuple):
    shapes: list[tuple[int, ...]]
    operator: Any
    dense: Any

    def parts(self, dtype, batch=()):
        rng = np.random.default_rng(0)
        draws = [rng.normal(size=(2, *batch, *shape)) for shape in self.shapes]
        is_complex = np.dtype(dtype).kind == "c"
        return [(a + 1j * b if is_complex else a).astype(dtype) for a, b in draws]


def banded(diagonals, lower, upper):
    i, j = np.indices((diagonals.shape[1],) * 2)
    inside = (i - j <= lower) & (j - i <= upper)
    return jnp.where(inside, diagonals[np.clip(upper + i - j, 0, lower + upper), j], 0)


def block_diagonal(blocks):
    return jax.scipy.linalg.block_diag(*blocks)


def block_tridiagonal(lower, diagonal, upper):
    m = diagonal.shape[1]
    below = jnp.pad(block_diagonal(lower), ((m, 0), (0, m)))
    above = jnp.pad(block_diagonal(upper), ((0, m), (m, 0)))
    return block_diagonal(diagonal) + below + above


def bordered(a, b, c, d):
    return jnp.block([[a, b], [c, d]])


CASES = {
    "Banded": Case([(4, 7)], lambda x: ox.Banded(x, 2, 1), lambda x: banded(x, 2, 1)),
    "BlockDiagonal": Case([(3, 2, 2)], ox.BlockDiagonal, block_diagonal),
    "BlockTridiagonal": Case(
        [(2, 2, 2), (3, 2, 2), (2, 2, 2)], ox.BlockTridiagonal, block_tridiagonal
    ),
    "Bordered": Case([(5, 5), (5, 2), (2, 5), (2, 2)], ox.Bordered, bordered),
    "LowRankUpdate": Case(
        [(6,), (6, 2), (6, 2)],
        lambda d, u, v: ox.LowRankUpdate(lx.DiagonalLinearOperator(d), u, v),
        lambda d, u, v: jnp.diag(d) + u @ v.T,
    ),
    "Kronecker": Case([(2, 2), (3, 3)], ox.Kronecker, jnp.kron),
    "bordered blocks": Case(
        [(2, 2, 2), (4, 1), (1, 4), (1, 1)],
        lambda a, *rest: ox.Bordered(ox.BlockDiagonal(a), *rest),
        lambda a, *rest: bordered(block_diagonal(a), *rest),
    ),
    "updated product": Case(
        [(3, 3), (2,), (6, 1)],
        lambda a, d, u: ox.LowRankUpdate(
            ox.Kronecker(ox.Banded(a, 1, 1), lx.DiagonalLinearOperator(d)), u
        ),
        lambda a, d, u: jnp.kron(banded(a, 1, 1), jnp.diag(d)) + u @ u.T,
    ),
}
