"""`(J^T J)^-1` without forming `J^T J`, and what is left of it when `J` lacks rank.

Gram-Schmidt with pivoting turns the columns of `J` into orthonormal ones. The same
operations on an identity matrix record each of those as `J t`, and the sum of `t t^T`
is the inverse. A column of which nothing is left has `J t = 0` instead: a direction
that the data cannot see. The sum is then a generalised inverse, and all of those agree
on the parameters that take no part in such a direction.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from optsolve._jax.manual_axes import vary_together
from optsolve._linear import kernels
from optsolve._linear.qr import rank_tolerance
from optsolve._linear.vectors import epsilon, matmul, matvec


class InverseGram(NamedTuple):
    matrix: Float[Array, "n n"]
    independent: Bool[Array, " n"]  # marks a largest set of independent columns
    identified: Bool[Array, " n"]


def _squares(rows: Float[Array, "n m"]) -> Float[Array, " n"]:
    return jnp.square(rows).sum(1)


@jax.custom_jvp
def inverse_gram(columns: Float[Array, "n m"]) -> InverseGram:
    """The `columns` of `J` must have norms near 1, or be zero."""
    (size, length), dtype = columns.shape, columns.dtype
    # A Jacobian carries the rounding of a whole model, not of one operation.
    noise = max(rank_tolerance(length, dtype), epsilon(dtype) ** 0.75)
    if length > size > kernels.SMALL:
        columns = kernels.triangularise(columns, size).T
    index = lax.iota(np.int32, size)

    def project_out(carry: tuple[Array, Array, Array], _: None) -> tuple[Any, Array]:
        rest, recipes, waiting = carry
        left = _squares(rest)
        eligible = waiting & (left > noise**2 * _squares(recipes))
        pivot = lax.argmax(jnp.where(eligible, left, -1), 0, np.int32)
        take = lambda x: lax.dynamic_index_in_dim(x, pivot, keepdims=False)
        inverse = jnp.where(take(eligible), lax.rsqrt(take(left)), 0)
        unit, recipe = take(rest) * inverse, take(recipes) * inverse
        waiting &= ~(eligible & (index == pivot))
        overlap = matvec(rest, unit)[:, None]
        rest, recipes = rest - overlap * unit[None], recipes - overlap * recipe[None]
        return (rest, recipes, waiting), recipe

    start = vary_together((columns, jnp.eye(size, dtype=dtype), jnp.ones(size, bool)))
    (_, unseen, dependent), root = lax.scan(project_out, start, length=size)
    # Noise in `J` gives a parameter a part in proportion to its own standard error.
    by_noise = noise**2 * _squares(unseen)[:, None] * _squares(root.T)[None]
    takes_part = dependent[:, None] & (jnp.square(unseen) > by_noise)
    return InverseGram(matmul(root.T, root), ~dependent, ~takes_part.any(0))


@partial(inverse_gram.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[InverseGram, InverseGram]:
    [columns], [change] = primals, tangents
    out = inverse_gram(columns)
    half = matmul(matmul(out.matrix, change), matmul(out.matrix, columns).T)
    fixed: Any = SymbolicZero(jax.typeof(out.identified).to_tangent_aval())
    return out, InverseGram(-half - half.T, fixed, fixed)
