"""The inverse of a cost's curvature, and what is left of it where that lacks rank.

Gram-Schmidt with pivoting makes directions `t` that are orthonormal in the curvature's
inner product, and the sum of `t t^T` is the inverse. A direction of which nothing is
left is one that the data cannot see. The sum is then a generalised inverse, and all of
those agree on the parameters that take no part in such a direction.

For `J^T J` the products come from the columns of `J`, so that it is never formed. For a
Hessian this is Cholesky with pivoting, and what is left at the end shows a saddle.
"""

from collections.abc import Callable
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
from optsolve._linear.vectors import Flag, Matrix, Vector, entry, matmul, matvec


class Inverse(NamedTuple):
    matrix: Float[Array, "n n"]
    independent: Bool[Array, " n"]  # marks a largest set of independent parameters
    identified: Bool[Array, " n"]


def _squares(rows: Float[Array, "n m"]) -> Float[Array, " n"]:
    return jnp.square(rows).sum(1)


def _orthogonalised(
    rows: Matrix,
    curvatures: Callable[[Matrix], Array],
    overlaps: Callable[[Matrix, Array], Array],
    noise: Any,
    last: Any = False,
) -> tuple[Matrix, Matrix, Bool[Array, " n"], Matrix]:
    """What is left of `rows`, the direction that each of those stands for, which of
    them were dependent, and the orthonormal directions. Those marked `last` wait."""
    size, index = len(rows), lax.iota(np.int32, len(rows))

    def project_out(carry: tuple[Array, Array, Array], _: None) -> tuple[Any, Array]:
        rest, recipes, waiting = carry
        left = curvatures(rest)
        eligible = waiting & (left > (noise * jnp.square(recipes)).sum(1))
        priority = jnp.where(eligible, jnp.where(last, 0, left), -1)
        pivot = lax.argmax(priority, 0, np.int32)
        take = lambda x: entry(x, pivot)
        inverse = jnp.where(take(eligible), lax.rsqrt(take(left)), 0)
        unit, recipe = take(rest) * inverse, take(recipes) * inverse
        overlap = overlaps(rest, unit)[:, None]
        rest, recipes = rest - overlap * unit[None], recipes - overlap * recipe[None]
        return (rest, recipes, waiting & ~(eligible & (index == pivot))), recipe

    start = vary_together((rows, jnp.eye(size, dtype=rows.dtype), jnp.ones(size, bool)))
    end, root = lax.scan(project_out, start, length=size)
    return *end, root


def _fixed(x: Array) -> Any:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def inverse_gram(noise: float, columns: Float[Array, "n m"]) -> Inverse:
    """The `columns` of `J` must have norms near 1, or be zero."""
    size, length = columns.shape
    if length > size > kernels.SMALL:
        columns = kernels.triangularise(columns, size).T
    _, unseen, dependent, root = _orthogonalised(columns, _squares, matvec, noise**2)
    # Noise in `J` gives a parameter a part in proportion to its own standard error.
    by_noise = noise**2 * _squares(unseen)[:, None] * _squares(root.T)[None]
    takes_part = dependent[:, None] & (jnp.square(unseen) > by_noise)
    return Inverse(matmul(root.T, root), ~dependent, ~takes_part.any(0))


@partial(inverse_gram.defjvp, symbolic_zeros=True)
def _(noise: float, primals: Any, tangents: Any) -> tuple[Inverse, Inverse]:
    [columns], [change] = primals, tangents
    out = inverse_gram(noise, columns)
    half = matmul(matmul(out.matrix, change), matmul(out.matrix, columns).T)
    return out, Inverse(-half - half.T, *map(_fixed, out[1:]))


@jax.custom_jvp
def inverse_hessian(
    hessian: Matrix, noise: Vector, slight: Vector, held: Bool[Array, " n"]
) -> tuple[Inverse, Flag]:
    """The inverse, and whether the point is a saddle.

    The diagonal must be near 1 in size, or zero, and `noise` is the error in each row.
    A minimum need not curve up in a parameter that a bound has `held`, so those are
    eliminated last and make no saddle. Nor does a curvature that is `slight`.
    """
    rest, unseen, dependent, root = _orthogonalised(
        hessian, kernels.diagonal, lambda _, unit: unit, noise[None], held
    )
    # What could explain a curvature along each direction that is left.
    noisy, bounded = (matvec(jnp.square(unseen), x)[:, None] for x in (noise, slight))
    loose, roots = dependent & ~held, jnp.sqrt(2 * noisy + bounded)
    curved = jnp.abs(rest) > roots * roots.T
    saddle = (curved & loose[:, None] & loose[None]).any()
    variances = jnp.maximum(_squares(root.T), 1)[None]
    by_noise = noisy * lax.rsqrt(_squares(unseen))[:, None] * variances
    by_noise += jnp.sqrt(bounded * variances)
    takes_part = dependent[:, None] & (jnp.abs(unseen) > by_noise)
    identified = ~dependent & ~takes_part.any(0)
    return Inverse(matmul(root.T, root), ~dependent, identified), saddle


@partial(inverse_hessian.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    out, saddle = inverse_hessian(*primals)
    if isinstance(change := tangents[0], SymbolicZero):
        return (out, saddle), jax.tree.map(_fixed, (out, saddle))
    change = -matmul(matmul(out.matrix, change), out.matrix)
    return (out, saddle), (Inverse(change, *map(_fixed, out[1:])), _fixed(saddle))
