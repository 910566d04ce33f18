"""A call that keeps its lanes apart under `vmap`, so that they can be scheduled."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.interpreters import partial_eval as pe

from optsolve._batching import schedule
from optsolve._batching.errors import callback_effects
from optsolve._batching.levels import Levels, add_level, output_avals
from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import evaluate
from optsolve._jax.primitives import opaque_primitive

T = TypeVar("T")

scheduled_p = opaque_primitive("optsolve_scheduled")


def scheduled(compute: Callable[[], T]) -> T:
    """`compute()`, with no derivative, batched by `schedule`, not by plain `vmap`."""
    traced = trace(compute)
    inputs = lax.stop_gradient(traced.params)
    if not all(map(_can_hide, _outward_effects(traced.jaxpr))):
        return traced.rebuild(evaluate(traced.jaxpr, *inputs))
    return traced.rebuild(scheduled_p.bind(*inputs, jaxpr=traced.jaxpr, levels=()))


@cache
def _private_effects() -> frozenset[Any]:
    """Those of a mutable array that is made and used up inside."""
    return frozenset(jax.make_jaxpr(lambda: jax.new_ref(0.0)[...])().effects)


def _outward_effects(jaxpr: core.ClosedJaxpr) -> set[Any]:
    return set(jaxpr.effects) - _private_effects() if jaxpr.effects else set()


def _can_hide(effect: Any) -> bool:
    """Prints and collectives need no rule of ours. Any other effect, such as a check of
    `checkify`, must stay where its own transformation can see it."""
    return effect in callback_effects() or hasattr(effect, "name")


def _abstract_eval(*avals: Any, jaxpr: core.ClosedJaxpr, levels: Levels) -> Any:
    return output_avals(avals, jaxpr, levels), _outward_effects(jaxpr)


def _batch(
    axis: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: core.ClosedJaxpr,
    levels: Levels,
) -> tuple[list[Any], list[int | None]]:
    lanes_talk = any(getattr(e, "name", None) == axis.name for e in jaxpr.effects)
    if lanes_talk:
        run = partial(schedule.run_in_lockstep, jaxpr=jaxpr, levels=levels)
        mapped = jax.vmap(run, tuple(dims), axis_name=axis.name, axis_size=axis.size)
        return mapped(*args), [0] * len(jaxpr.out_avals)
    unbatched = all(dim is None for dim in dims)
    if not unbatched:
        args, jaxpr, levels = add_level(axis, args, dims, jaxpr, levels)
    outputs = scheduled_p.bind(*args, jaxpr=jaxpr, levels=levels)
    return outputs, [None if unbatched else 0] * len(outputs)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn: core.JaxprEqn = rest[-1]  # JAX 0.12 passes one more argument before it
    closed = eqn.params["jaxpr"]
    if not any(used) and not closed.effects:
        return [False] * len(eqn.invars), None
    jaxpr, needed = pe.dce_jaxpr(closed.jaxpr, used)
    levels = eqn.params["levels"]
    # A level needs one batched operand to say how long it is.
    if not all(any(compress(level.batched, needed)) for level in levels):
        jaxpr, needed = pe.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    kept = [lv._replace(batched=tuple(compress(lv.batched, needed))) for lv in levels]
    return needed, eqn.replace(
        invars=list(compress(eqn.invars, needed)),
        outvars=list(compress(eqn.outvars, used)),
        params={"jaxpr": core.ClosedJaxpr(jaxpr, closed.consts), "levels": tuple(kept)},
    )


scheduled_p.def_impl(schedule.run_in_lockstep)
scheduled_p.def_effectful_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[scheduled_p] = _batch
pe.dce_rules[scheduled_p] = _drop_unused
mlir.register_lowering(scheduled_p, schedule.lower)
