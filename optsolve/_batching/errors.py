"""Raising an error from inside a JAX program."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec, get_abstract_mesh
from jaxtyping import Array, Bool

from optsolve._jax.closure import is_tracer
from optsolve._jax.manual_axes import vary, vary_together, varying_axes
from optsolve._jax.primitives import define_batching, primitive_of

Describe = Callable[..., str]


def first_lane(flags: Bool[Array, " lanes"]) -> Array:
    """The index of the first true flag. Reductions only, so a shard is not gathered."""
    lanes, none = lax.iota(np.int32, flags.shape[0]), np.iinfo(np.int32).max
    return jnp.min(jnp.where(flags, lanes, none), initial=none)


def take_lane(x: Array, index: Array) -> Array:
    """`x[index]` as a reduction, for the same reason."""
    chosen = lax.iota(np.int32, x.shape[0]) == index
    chosen = jnp.expand_dims(chosen, range(1, x.ndim))
    picked = jnp.where(chosen, x, np.zeros((), x.dtype))
    return picked.any(0) if x.dtype == bool else picked.sum(0, dtype=x.dtype)


def _raise(
    count: Any, first: Any, *details: Any, describe: Describe, shape: tuple[int, ...]
) -> list[Any]:
    if count == 0:
        return []
    message = describe(*map(np.asarray, details))
    if shape:
        index = tuple(map(int, np.unravel_index(int(first), shape)))
        message = (
            f"{int(count)} of {math.prod(shape)} solves failed, the first at index "
            f"{index if len(index) > 1 else int(first)}. {message}"
        )
    raise eqx.EquinoxRuntimeError(
        f"{message} To get a result code instead of this error, pass `throw=False`."
    )


def _raise_on_device(count: Array, *rest: Array, **params: Any) -> list[Any]:
    report = partial(jax.debug.callback, partial(_raise, **params), count, *rest)
    lax.cond(count > 0, report, lambda: None)
    return []


def _lower(ctx: Any, *args: Any, **params: Any) -> Any:
    check = partial(_raise_on_device, **params)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if devices > 1:
        # A callback runs on one device, and the rest would wait for it for ever.
        mesh = get_abstract_mesh()
        mesh = AbstractMesh((devices,), ("devices",)) if mesh.empty else mesh
        whole = PartitionSpec()
        check = jax.shard_map(
            check, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
    return mlir.lower_fun(check)(ctx, *args)


@cache
def callback_effects() -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _batch(
    axis: Any, args: Any, _: Any, *, describe: Describe, shape: tuple[int, ...]
) -> tuple[list[Any], list[Any]]:
    count, *rest = (jnp.broadcast_to(x, (axis.size,)) for x in args)
    lane = first_lane(count > 0)
    first, *details = (take_lane(x, lane) for x in rest)
    args = [count.sum(dtype=count.dtype), lane * math.prod(shape) + first, *details]
    return check_p.bind(*args, describe=describe, shape=(axis.size, *shape)), []


# The effect is what keeps the check alive when nothing uses the solve's value.
check_p = core.Primitive("optsolve_check")
check_p.multiple_results = True
check_p.def_impl(_raise)
check_p.def_effectful_abstract_eval(lambda *_, **__: ([], callback_effects()))
define_batching(check_p, _batch)
ad.primitive_transposes[check_p] = lambda _, *args, **__: [None] * len(args)
mlir.register_lowering(check_p, _lower)


def raise_if(failed: Bool[Array, ""], describe: Describe, *details: Array) -> None:
    """Raise `describe(*details)` if `failed`, counting the failures of a batch."""
    args = [failed.astype(np.int32), np.int32(0), *lax.stop_gradient(details)]
    check_p.bind(*vary_together(args), describe=describe, shape=())


def raise_on_use(x: Array, failed: Bool[Array, "..."], message: str) -> Array:
    """`x`, or an error if it is computed and anything failed. For lowering rules."""

    def fail() -> None:
        raise eqx.EquinoxRuntimeError(message)

    def call_host() -> Array:
        flag = jax.pure_callback(fail, jax.ShapeDtypeStruct((), np.bool_))
        return vary(flag, varying_axes(any_failed))

    any_failed = failed.any()
    if not is_tracer(any_failed):
        return fail() if any_failed else x  # pyright: ignore[reportReturnType]
    never = lax.cond(any_failed, call_host, lambda: any_failed)
    return jnp.where(never, np.array(np.nan, x.dtype), x)


def _refuse(*_: Any, message: str) -> Any:
    raise TypeError(message)


def _transpose_refusal(cotangent: Any, _: Any, *, message: str) -> list[None]:
    return [None] if type(cotangent) is ad.Zero else _refuse(message=message)


_refuse_p = primitive_of("optsolve_refuse", _refuse)
ad.deflinear2(_refuse_p, _transpose_refusal)
batching.defvectorized(_refuse_p)


def refuse_on_use(tangent: Array, message: str) -> Array:
    """A tangent that cannot be computed: an error at compile time, if it is used."""
    return _refuse_p.bind(tangent, message=message)
