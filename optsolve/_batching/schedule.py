"""How a batch of independent problems is run, decided when the program is lowered.

Plain `vmap` makes every problem wait for the slowest and streams arrays too large for
the cache. On one CPU device we run tiles of lanes one after another instead. Elsewhere
all lanes advance in lockstep: an accelerator needs the width, and slicing a sharded
batch would gather it. A schedule knows no method. It can change the order of a lane's
sums, and so the last bits of its answer.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from optsolve._batching.control import while_loop
from optsolve._batching.levels import Level, Levels, lane_avals, lockstep
from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import evaluate, expanded, inner_jaxprs, marked_equations
from optsolve._jax.native import dispatched_share, size_of
from optsolve._xla import with_native_loops

Function = Callable[..., list[Any]]

# A solve has some twenty arrays as large as its largest, and a tile's fit the L2 cache.
_CACHED_ELEMENTS = 2**13
# The inputs and outputs of one native call fit in the L1 cache. XLA declines to make
# one function of a loop over large arrays, so this also keeps the cost of a lane the
# same in a batch of any size.
_BLOCK_BYTES = 2**15
_SCALAR = 2  # a lane with no array larger than this leaves the vector units idle
_WIDEST = 256  # by then dispatch is a small part of the cost, and waiting is not
_WIDEST_NATIVE = 64  # with no dispatch to share, a tile stays in the L1 cache
_SHARERS = 32  # lanes that make reading a shared array a small part of the cost
# A dispatch costs some 30 small operations, and lockstep about triples a lane's work.
_FEW_DISPATCHED = 0.1


class Schedule(NamedTuple):
    width: int  # lanes that advance together
    block: int  # lanes that are cut out of the batch at a time; a multiple of `width`


def _even(most: int, size: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `size`."""
    return math.ceil(size / math.ceil(size / max(most, 1)))


def tile_width(jaxpr: core.Jaxpr, level: Level) -> int:
    """How many lanes to advance together."""
    shared, own = 1, 1
    for eqn, batched in marked_equations(jaxpr, level.batched):
        if not inner_jaxprs(eqn):
            for var, is_batched in zip(eqn.invars, batched, strict=True):
                own = max(own, size_of(var)) if is_batched else own
                shared = shared if is_batched else max(shared, size_of(var))
    if dispatched_share(jaxpr) < _FEW_DISPATCHED:
        # A larger lane fills the vector units itself, and branches and ends alone.
        return 1 if own > _SCALAR else _WIDEST_NATIVE
    # Lanes share the cost of dispatching each operation, and of reading a shared array.
    sharers = min(_SHARERS, shared // own)
    return max(1, min(_WIDEST, _CACHED_ELEMENTS // own), sharers)


def _schedule(lane: core.ClosedJaxpr, level: Level) -> Schedule:
    width = _even(tile_width(lane.jaxpr, level), level.size)
    if width > 1:
        return Schedule(width, width)
    moved = [*compress(lane.in_avals, level.batched), *lane.out_avals]
    size = sum(aval.size * aval.dtype.itemsize for aval in moved)
    return Schedule(1, _even(_BLOCK_BYTES // max(size, 1), level.size))


def _in_slices(
    run: Function, step: int, level: Level, avals: Sequence[Any], *args: Any
) -> list[Any]:
    """All the lanes of `level`, by a function that takes `step` of them."""
    if step == level.size:
        return run(*args)

    def body(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        # Slices are clamped, so an uneven last one overlaps the one before it.
        start, outputs = carry
        pairs = zip(args, level.batched, strict=True)
        part = [lax.dynamic_slice_in_dim(x, start, step) if b else x for x, b in pairs]
        results = zip(outputs, run(*part), strict=True)
        update = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return start + np.uint32(step), [update(out, new) for out, new in results]

    outputs = [lax.empty((level.size, *aval.shape), aval.dtype) for aval in avals]
    start = (jnp.uint32(0), outputs)
    return while_loop(lambda carry: carry[0] < level.size, body, start, args)[1]


def _in_tiles(function: Function, level: Level, *args: Any) -> list[Any]:
    traced = trace(function, *lane_avals(list(map(jax.typeof, args)), level))
    jaxpr = expanded(traced.jaxpr)
    lane = partial(evaluate, jaxpr, *traced.params)
    closed_over = (False,) * len(traced.params)
    width, block = _schedule(jaxpr, level._replace(batched=closed_over + level.batched))

    def alone(*tile: Any) -> list[Any]:
        inputs = (x[0] if on else x for x, on in zip(tile, level.batched, strict=True))
        return [lax.expand_dims(y, [0]) for y in lane(*inputs)]

    tile = alone if width == 1 else jax.vmap(lane, level.in_axes)
    avals = jaxpr.out_avals
    each_block = partial(_in_slices, tile, width, level._replace(size=block), avals)
    return _in_slices(
        partial(with_native_loops, each_block), block, level, avals, *args
    )


def _run_on_cpu(jaxpr: core.ClosedJaxpr, levels: Levels, *args: Any) -> list[Any]:
    if not levels:
        return with_native_loops(partial(evaluate, jaxpr), *args)
    # An inner level is scheduled first, and is then part of the outer one's lane.
    inner = (
        partial(_run_on_cpu, jaxpr, levels[1:])
        if levels[1:]
        else partial(evaluate, jaxpr)
    )
    return _in_tiles(inner, levels[0], *args)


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
