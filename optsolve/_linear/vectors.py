"""Small array helpers that neither overflow nor leave a native loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

Flag = Bool[Array, ""]
Scalar = Float[Array, ""]
Vector = Float[Array, " n"]
Matrix = Float[Array, "m n"]

# Roundings that a computed value may be off by: a few operations, and a long sum.
FEW_ROUNDINGS, MANY_ROUNDINGS = 4, 64
# Up to this many entries, multiply-and-add fuses with its neighbours and beats BLAS.
_FUSED_PRODUCT = 2048


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def tiny(dtype: Any) -> float:
    return float(jnp.finfo(dtype).tiny)


def dot(a: Inexact[Array, " n"], b: Inexact[Array, " n"]) -> Inexact[Array, ""]:
    return (a * b).sum()


def matvec(
    matrix: Inexact[Array, "m n"], vector: Inexact[Array, " n"]
) -> Inexact[Array, " m"]:
    if matrix.size <= _FUSED_PRODUCT:
        return (matrix * vector[None]).sum(1)
    return jnp.matmul(matrix, vector, precision="highest")


def vecmat(
    vector: Inexact[Array, " m"], matrix: Inexact[Array, "m n"]
) -> Inexact[Array, " n"]:
    if matrix.size <= _FUSED_PRODUCT:
        return (matrix * vector[:, None]).sum(0)
    return jnp.matmul(vector, matrix, precision="highest")


def matmul(a: Inexact[Array, "m k"], b: Inexact[Array, "k n"]) -> Inexact[Array, "m n"]:
    if a.size * b.shape[1] <= _FUSED_PRODUCT:
        return (a[:, :, None] * b[None]).sum(1)
    return jnp.matmul(a, b, precision="highest")


def all_finite(x: Inexact[Array, "..."]) -> Bool[Array, ""]:
    return jnp.isfinite(x).all()


def normaliser(size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The power of two that brings `size` into [1, 2), or 1 for zero: exact scaling."""
    info = jnp.finfo(size.dtype)
    integer = np.dtype(f"int{info.bits}").type
    bits = lax.bitcast_convert_type(lax.stop_gradient(size), integer)
    field = integer(((1 << info.nexp) - 1) << info.nmant)
    one = integer(((1 << (info.nexp - 1)) - 1) << info.nmant)
    exponent = lax.bitwise_and(bits, field)
    inverse = lax.max(lax.sub(one + one, exponent), integer(1 << info.nmant))
    inverse = lax.select(exponent == 0, jnp.full_like(inverse, one), inverse)
    return lax.bitcast_convert_type(inverse, size.dtype)


def norm(x: Float[Array, "*rows n"]) -> Float[Array, "*rows"]:
    """The 2-norm along the last axis, for any magnitude that the dtype can hold."""
    x = lax.stop_gradient(x)
    if x.shape[-1] == 1:
        return jnp.abs(x[..., 0])
    scale = normaliser(jnp.abs(x).sum(-1))
    return jnp.sqrt(jnp.square(x * scale[..., None]).sum(-1)) * (1 / scale)


def length(x: Float[Array, " n"]) -> Float[Array, ""]:
    """`norm`, quicker, for a vector that has been scaled to about one."""
    return jnp.sqrt(jnp.square(lax.stop_gradient(x)).sum())


def largest(x: Inexact[Array, " n"]) -> Float[Array, ""]:
    """The largest magnitude, or NaN. It has no derivative."""
    # Magnitudes sort as their bits do, with NaN last, and integers compare faster.
    sizes = jnp.abs(lax.stop_gradient(x))
    bits = lax.bitcast_convert_type(sizes, np.dtype(f"int{8 * sizes.dtype.itemsize}"))
    return lax.bitcast_convert_type(bits.max(initial=0), sizes.dtype)


def divide(a: Any, b: Any, otherwise: Any = 0) -> Array:
    """`a / b`, or `otherwise` where `b` is zero. Its derivative stays finite."""
    zero = b == 0
    return jnp.where(zero, otherwise, a / jnp.where(zero, 1, b))


def mask(free: Bool[Array, " n"] | None, x: Vector) -> Vector:
    return x if free is None else jnp.where(free, x, 0)


def entry(x: Array, index: Array, axis: int = 0) -> Array:
    """`x[index]`, for an index that is known to be in range."""
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)


def stack(parts: list[Array]) -> Array:
    """`jnp.stack`. That refuses to mix shared and batched under explicit sharding."""
    return jnp.concatenate([x[None] for x in parts])


def count(value: int = 0) -> Int[Array, ""]:
    return jnp.asarray(value, np.int32)


def bump(counter: Int[Array, ""], by: Any) -> Int[Array, ""]:
    return counter + jnp.asarray(by).astype(np.int32)


def probe(size: int, dtype: Any) -> Inexact[Array, " size"]:
    """A fixed vector that no structured matrix is likely to annihilate."""
    uniform = np.random.default_rng(0).uniform(-0.5, 0.5, size)
    return jnp.asarray(uniform + np.copysign(0.5, uniform), dtype)


def generic(size: int, draw: Int[Array, ""], dtype: Any) -> Inexact[Array, " size"]:
    """Like `probe`, but another vector for each `draw`, and with no table to store."""
    seed = lax.iota(np.uint32, size) + np.uint32(size) * draw.astype(np.uint32)
    # Knuth's multiplicative hash, applied twice so that the entries have no pattern.
    bits = (seed + np.uint32(1)) * np.uint32(2654435761)
    bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(2654435761)
    uniform = lax.bitcast_convert_type(bits, np.int32).astype(dtype) * 2.0**-32
    return uniform + jnp.where(uniform < 0, -0.5, 0.5).astype(dtype)


def concatenate_leaves(tree: Any, dtype: Any) -> Inexact[Array, " n"]:
    leaves = [jnp.asarray(x).astype(dtype).ravel() for x in jax.tree.leaves(tree)]
    if len(leaves) == 1:
        return leaves[0]
    return jnp.concatenate(leaves) if leaves else jnp.zeros(0, dtype)


def split_like(flat: Inexact[Array, " n"], structure: Any) -> Any:
    """The inverse of `concatenate_leaves`, given a pytree of `ShapeDtypeStruct`s."""
    leaves, treedef = jax.tree.flatten(structure)
    parts = lax.split(flat, [x.size for x in leaves]) if len(leaves) > 1 else [flat]

    def restore(part: Array, like: Any) -> Array:
        part = part if jnp.issubdtype(like.dtype, np.complexfloating) else part.real
        return part.reshape(like.shape).astype(like.dtype)

    return treedef.unflatten(map(restore, parts, leaves))
