"""The inverse of a Hessian, and what is left of it at a flat direction or a saddle.

This is `gram.py`'s Gram-Schmidt in the inner product that the Hessian defines, which is
Cholesky with pivoting. What is left of the matrix at the end is zero if the Hessian is
semidefinite, and is not if some direction curves down.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from optsolve._fits.gram import InverseGram
from optsolve._jax.manual_axes import vary_together
from optsolve._linear import kernels
from optsolve._linear.vectors import Flag, Matrix, Scalar, matmul


@jax.custom_jvp
def inverse_hessian(
    hessian: Matrix, noise: Scalar, held: Bool[Array, " n"]
) -> tuple[InverseGram, Flag]:
    """The inverse, and whether the point is a saddle.

    The diagonal must be near 1 in size, or zero, and `noise` is the error of an entry.
    A minimum need not curve up in a parameter that a bound has `held`, so those are
    eliminated last and make no saddle.
    """
    size, index = len(hessian), lax.iota(np.int32, len(hessian))
    squares = lambda rows: jnp.square(rows).sum(1)

    def eliminate(carry: tuple[Array, Array, Array], _: None) -> tuple[Any, Array]:
        rest, recipes, waiting = carry
        left = kernels.diagonal(rest)
        eligible = waiting & (left > noise * squares(recipes))
        priority = jnp.where(eligible, jnp.where(held, 0, left), -1)
        pivot = lax.argmax(priority, 0, np.int32)
        take = lambda x: lax.dynamic_index_in_dim(x, pivot, keepdims=False)
        inverse = jnp.where(take(eligible), lax.rsqrt(take(left)), 0)
        overlap, recipe = take(rest) * inverse, take(recipes) * inverse
        rest = rest - overlap[:, None] * overlap[None]
        recipes = recipes - overlap[:, None] * recipe[None]
        return (rest, recipes, waiting & ~(eligible & (index == pivot))), recipe

    start = hessian, jnp.eye(size, dtype=hessian.dtype), jnp.ones(size, bool)
    (rest, unseen, dependent), root = lax.scan(
        eliminate, vary_together(start), length=size
    )
    lengths = jnp.sqrt(squares(unseen))
    loose = dependent & ~held
    curved = jnp.abs(rest) > 2 * noise * lengths[:, None] * lengths[None]
    saddle = (curved & loose[:, None] & loose[None]).any()
    by_noise = noise * lengths[:, None] * jnp.maximum(squares(root.T), 1)[None]
    takes_part = dependent[:, None] & (jnp.abs(unseen) > by_noise)
    identified = ~dependent & ~takes_part.any(0)
    return InverseGram(matmul(root.T, root), ~dependent, identified), saddle


@partial(inverse_hessian.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    out, saddle = inverse_hessian(*primals)
    fixed: Any = lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval())
    change = tangents[0]
    if isinstance(change, SymbolicZero):
        return (out, saddle), jax.tree.map(fixed, (out, saddle))
    change = -matmul(matmul(out.matrix, change), out.matrix)
    return (out, saddle), (InverseGram(change, *map(fixed, out[1:])), fixed(saddle))
