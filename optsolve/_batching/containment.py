"""Keeping one failed lane out of every other lane's derivative.

A masked-out lane sends back a zero cotangent, but zero times its NaN Jacobian is NaN,
and that reaches any weight that the batch shares. So a derivative rule runs on
`shield`ed inputs, which are always those of a healthy lane, and its tangents are
`gate`d to zero for the failed ones. The failure is then reported by a separate path,
`invalidate`, which is NaN only if something really depends on the failed lane.
"""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad
from jaxtyping import Array, Bool

from optsolve._batching.errors import first_lane, raise_on_use, take_lane
from optsolve._jax.manual_axes import vary, vary_together, varying_axes
from optsolve._jax.primitives import batch_elementwise, define_batching, primitive_of

T = TypeVar("T")


def _per_lane(flags: Array, x: Array) -> Array:
    return jnp.expand_dims(flags, range(flags.ndim, x.ndim))


def _zero_unless(x: Array, ok: Array) -> Array:
    return jnp.where(_per_lane(ok, x), x, np.zeros((), x.dtype))


def _borrow(x: Array, ok: Array) -> Array:
    keep = ok | ~ok.any()
    return jnp.where(_per_lane(keep, x), x, take_lane(x, first_lane(ok)))


def _batch_guard(
    primitive: core.Primitive, guard: Any, _: Any, args: Any, dims: Any
) -> tuple[Array, int | None]:
    (x, ok), (x_dim, ok_dim) = args, dims
    if x_dim is not None and ok_dim is not None:
        x, x_dim = guard(jnp.moveaxis(x, x_dim, 0), ok), 0
    # A shared operand stays shared: it is in danger only if every lane has failed.
    return primitive.bind(x, ok.any()), x_dim


def _transpose_gate(cotangent: Any, _: Any, ok: Array) -> list[Any]:
    return [None if type(cotangent) is ad.Zero else _gate_p.bind(cotangent, ok), None]


_gate_p = primitive_of("optsolve_gate", _zero_unless)
_shield_p = primitive_of("optsolve_shield", lambda x, ok: x)
for _primitive, _in_batch in [(_gate_p, _zero_unless), (_shield_p, _borrow)]:
    ad.defjvp(_primitive, lambda tangent, x, ok: _gate_p.bind(tangent, ok), None)
    define_batching(_primitive, partial(_batch_guard, _primitive, _in_batch))
ad.primitive_transposes[_gate_p] = _transpose_gate


def _guard(primitive: core.Primitive, tree: T, ok: Bool[Array, ""]) -> T:
    def guard(x: Any) -> Any:
        if not jnp.issubdtype(x.dtype, np.number) and x.dtype != bool:
            return x
        if varying_axes(ok) - varying_axes(x):
            # A traced function closed over it, and sums its cotangent over devices.
            return x
        return primitive.bind(*vary_together((x, ok)))

    return jax.tree.map(guard, tree)


def shield(inputs: T, ok: Bool[Array, ""]) -> T:
    """Give a failed lane a healthy lane's inputs, without copying shared ones."""
    return _guard(_shield_p, inputs, ok)


def gate(tangents: T, ok: Bool[Array, ""]) -> T:
    """Zero a failed lane's tangents and cotangents, without copying shared ones."""
    return _guard(_gate_p, tangents, ok)


def _invalidate(x: Array, bad: Array, *, backward: bool, error: str | None) -> Array:
    bad = bad & (x != 0) if backward else bad
    out = jnp.where(bad, np.array(np.nan, x.dtype), jnp.zeros_like(x))
    return out if error is None else raise_on_use(out, bad, error)


def _invalidate_jvp(
    tangent: Array, x: Array, bad: Array, *, backward: bool, error: str | None
) -> Array:
    # A lane that the loss masks out stays masked out in higher derivatives.
    bad = bad & (x != 0) if backward else bad
    return _invalidate_p.bind(tangent, bad, backward=False, error=error)


def _transpose_invalidate(
    cotangent: Any, _: Any, bad: Array, *, backward: bool, error: str | None
) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    return [
        _invalidate_p.bind(cotangent, bad, backward=not backward, error=error),
        None,
    ]


_invalidate_p = primitive_of("optsolve_invalidate", _invalidate)
ad.defjvp(_invalidate_p, _invalidate_jvp, None)
ad.primitive_transposes[_invalidate_p] = _transpose_invalidate
batch_elementwise(_invalidate_p)


def link(sources: Any, like: Array) -> Array:
    """Something shaped like `like` that is linear in every one of `sources`."""
    total = jnp.zeros((), like.dtype)
    for source in jax.tree.leaves(sources):
        total += source.sum().real.astype(like.dtype)
    if combined := varying_axes(total) - varying_axes(like):
        total = lax.psum(total, tuple(combined))
    return jnp.broadcast_to(total, like.shape)


def invalidate(
    tangent: Array, bad: Bool[Array, ""], sources: Any, error: str | None = None
) -> Array:
    """`tangent`, or where `bad` a loud derivative: NaN, or `error` if one is given.

    In reverse mode the NaN goes to all of `sources`, the input tangents, unless the
    cotangent is exactly zero.
    """
    tangent = vary(tangent, varying_axes(bad))
    operands = [link(sources, tangent), jnp.broadcast_to(bad, tangent.shape)]
    operands = vary(operands, varying_axes((operands, tangent)))
    loud = _invalidate_p.bind(*operands, backward=False, error=error)
    return _zero_unless(tangent, ~bad) + loud
