"""How a batch of independent problems is run, decided when the program is lowered.

Plain `vmap` makes every problem wait for the slowest and streams arrays too large for
the cache. On one CPU device we run tiles of a few lanes one after another instead.
Elsewhere all lanes advance in lockstep: an accelerator needs the width, and slicing a
sharded batch would gather it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from optsolve._batching.control import while_loop
from optsolve._batching.levels import Level, Levels, lane_avals, lockstep
from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import evaluate, inner_jaxprs, marked_equations
from optsolve._jax.kernel import stays_native, with_native_loops

_TILE, _WIDE_TILE = 32, 512
_CACHED_ELEMENTS = 2**17


def _elements(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def tile_width(jaxpr: core.Jaxpr, level: Level) -> int:
    """How many lanes to advance together."""
    shared, own, native, straight = 1, 1, True, True
    for eqn, batched in marked_equations(jaxpr, level.batched):
        straight &= eqn.primitive.name != "cond"
        if inner_jaxprs(eqn):
            continue
        native &= stays_native(eqn)
        for var, is_batched in zip(eqn.invars, batched, strict=True):
            own = max(own, _elements(var)) if is_batched else own
            shared = shared if is_batched else max(shared, _elements(var))
    if native and own == 1 and straight:  # the lanes themselves fill the vector units
        return _WIDE_TILE
    if native:  # one compiled function, in which a lane branches and ends on its own
        return 1
    # Otherwise lanes share the cost of dispatching each operation, as far as the cache
    # allows. Many more are worth it if they turn a shared matrix's products to BLAS.
    most = _WIDE_TILE if shared >= 8 * own else _TILE
    return max(1, min(most, max(_CACHED_ELEMENTS, shared) // own))


def _in_tiles(
    function: Callable[..., list[Any]], level: Level, *args: Any
) -> list[Any]:
    pairs = list(zip(args, level.batched, strict=True))
    lane = trace(function, *lane_avals(list(map(jax.typeof, args)), level))
    widest = tile_width(lane.jaxpr.jaxpr, level)
    width = math.ceil(level.size / math.ceil(level.size / widest))

    def run_alone(*tile: Any) -> list[Any]:
        inputs = (x[0] if on else x for x, on in zip(tile, level.batched, strict=True))
        return [lax.expand_dims(y, [0]) for y in lane(*inputs)]

    run_tile = run_alone if width == 1 else jax.vmap(lane, level.in_axes)
    if width == level.size:
        return run_tile(*args)

    def body(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        # Slices are clamped, so an uneven last tile overlaps the one before it.
        start, outputs = carry
        tile = [lax.dynamic_slice_in_dim(x, start, width) if b else x for x, b in pairs]
        results = zip(outputs, run_tile(*tile), strict=True)
        update = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return start + np.uint32(width), [update(out, new) for out, new in results]

    avals = lane.jaxpr.out_avals
    outputs = [lax.empty((level.size, *aval.shape), aval.dtype) for aval in avals]
    start = (jnp.uint32(0), outputs)
    return while_loop(lambda carry: carry[0] < level.size, body, start, args)[1]


def _run_on_cpu(jaxpr: core.ClosedJaxpr, levels: Levels, *args: Any) -> list[Any]:
    function = partial(evaluate, jaxpr)
    for level in reversed(levels):
        function = partial(_in_tiles, function, level)
    return with_native_loops(function, *args)


def _on_one_cpu(ctx: Any) -> bool:
    module = ctx.module_context
    if tuple(ctx.platforms or module.platforms) != ("cpu",):
        return False
    axes = module.axis_context
    if hasattr(axes, "num_devices"):
        return axes.num_devices == 1
    return all(n == 1 or a in axes.manual_axes for a, n in axes.mesh.shape.items())


def _can_tile(avals: Sequence[Any], levels: Levels) -> bool:
    sizes = [size for aval in avals for size in getattr(aval, "shape", ())]
    return all(isinstance(size, int) for size in sizes) and all(
        level.size > 0 and level.mesh_axis is None for level in levels
    )


def run_in_lockstep(*args: Any, jaxpr: core.ClosedJaxpr, levels: Levels) -> list[Any]:
    return lockstep(partial(evaluate, jaxpr), levels)(*args)


def runner(ctx: Any, jaxpr: core.ClosedJaxpr, levels: Levels) -> Callable[..., Any]:
    """The function of the batched operands that suits where `ctx` is lowering to."""
    if _on_one_cpu(ctx) and _can_tile(ctx.avals_in, levels):
        return partial(_run_on_cpu, jaxpr, levels)
    return partial(run_in_lockstep, jaxpr=jaxpr, levels=levels)


def lower(ctx: Any, *args: Any, jaxpr: core.ClosedJaxpr, levels: Levels) -> Any:
    return mlir.lower_fun(runner(ctx, jaxpr, levels))(ctx, *args)
