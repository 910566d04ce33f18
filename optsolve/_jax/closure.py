"""A function traced once, with the traced values it closed over made explicit."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.core import Tracer
from jax.extend import core

from optsolve._jax.jaxprs import evaluate


def is_tracer(x: Any) -> bool:
    return isinstance(x, Tracer)


class Closure(eqx.Module):
    """The jaxpr's inputs are `params`, then the leaves of the arguments."""

    params: list[Any]
    jaxpr: core.ClosedJaxpr = eqx.field(static=True)
    rebuild: Callable[[list[Any]], Any] = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        return self.rebuild(evaluate(self.jaxpr, *self.params, *jax.tree.leaves(args)))


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The arrays of a pytree, and a function that puts others in their place."""
    leaves, treedef = jax.tree.flatten(tree)
    others = [None if eqx.is_array(x) else x for x in leaves]

    def rebuild(arrays: list[Any]) -> Any:
        rest = iter(arrays)
        return treedef.unflatten([next(rest) if x is None else x for x in others])

    return [x for x in leaves if eqx.is_array(x)], rebuild


def trace(function: Callable[..., Any], *args: Any) -> Closure:
    """Trace `function(*args)`, whose output may hold anything besides arrays."""
    rebuilders = []

    def arrays_only(*args: Any) -> list[Any]:
        arrays, rebuild = split_arrays(function(*args))
        rebuilders.append(rebuild)
        return arrays

    closed = jax.make_jaxpr(arrays_only)(*args)
    pairs = list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    traced = [(v, x) for v, x in pairs if is_tracer(x)]
    known = [(v, x) for v, x in pairs if not is_tracer(x)]
    jaxpr = closed.jaxpr.replace(
        constvars=[v for v, _ in known],
        invars=[*(v for v, _ in traced), *closed.jaxpr.invars],
    )
    hoisted = core.ClosedJaxpr(jaxpr, [x for _, x in known])
    return Closure([x for _, x in traced], hoisted, rebuilders[0])
