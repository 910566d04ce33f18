"""Keeping values well typed under `shard_map`, where each says how it varies."""

from typing import Any, TypeVar

import equinox as eqx
import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from optsolve._jax.closure import Closure
from optsolve._jax.jaxprs import evaluate, on_mesh
from optsolve._jax.primitives import identity_primitive

T = TypeVar("T")


def _is_closure(x: Any) -> bool:
    return isinstance(x, Closure)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf, or a closure's output, varies."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    avals = [
        aval
        for x in jax.tree.leaves(tree, _is_closure)
        for aval in (x.jaxpr.out_avals if _is_closure(x) else [jax.typeof(x)])
    ]
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def vary(tree: T, axes: frozenset[Any]) -> T:
    """Mark every array as varying over `axes`. A closure's types are already fixed."""

    def cast(x: Any) -> Any:
        missing = () if _is_closure(x) else axes - varying_axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(cast, tree, is_leaf=_is_closure) if axes else tree


def vary_arrays(tree: T, axes: frozenset[Any]) -> T:
    """`vary`, for a pytree whose Python numbers must stay as they are."""
    cast = lambda x: vary(x, axes) if eqx.is_array(x) else x
    return jax.tree.map(cast, tree, is_leaf=_is_closure) if axes else tree


def zeros_of(aval: Any) -> Any:
    """Of any dtype, random keys included."""
    zeros = lax.full_like(jax.ShapeDtypeStruct(aval.shape, aval.dtype), 0)
    return vary(zeros, aval.manual_axis_type.varying)


def vary_together(tree: T) -> T:
    return vary(tree, varying_axes(tree))


def with_casts_outside(function: Closure) -> Closure:
    """The same function, whose `params` include what it casts to vary over devices.

    The transpose of a cast sums over devices, which must wait until each has masked
    out its failures.
    """
    closed, params = function.jaxpr, function.params
    jaxpr, inputs = closed.jaxpr, closed.jaxpr.invars[: len(params)]
    traced, late = set(inputs), set(jaxpr.invars[len(params) :])
    early, casts, rest = [], [], []
    for eqn in jaxpr.eqns:
        operands = {v for v in eqn.invars if isinstance(v, core.Var)}
        is_late = bool(eqn.effects or operands & late)
        if is_late or operands & traced:
            (late if is_late else traced).update(eqn.outvars)
        early += [eqn] * (not is_late)
        if eqn.primitive.name == "pvary" and not is_late and operands & traced:
            casts += eqn.outvars
        else:
            rest.append(eqn)
    if not casts:
        return function
    info = core.DebugInfo("casts", "fn", None, None)
    before = core.Jaxpr(jaxpr.constvars, inputs, casts, early, debug_info=info)
    cast = evaluate(core.ClosedJaxpr(before, closed.consts), *params)
    after = jaxpr.replace(invars=[*casts, *jaxpr.invars], eqns=rest)
    after = core.ClosedJaxpr(after, closed.consts)
    return Closure([*cast, *params], after, function.rebuild)


def _retyped(x: Any, *, axes: frozenset[Any]) -> Any:
    x = on_mesh(x, jax.sharding.get_abstract_mesh())
    return x.update(manual_axis_type=x.manual_axis_type.update(varying=axes))


def _transpose_retype(cotangent: Any, x: Any, *, axes: frozenset[Any]) -> list[Any]:
    return [retype(cotangent, x.aval.manual_axis_type.varying)]


_retype_p = identity_primitive("optsolve_retype", _retyped)
ad.deflinear2(_retype_p, _transpose_retype)
batching.defvectorized(_retype_p)


def retype(tree: T, axes: frozenset[Any]) -> T:
    """Declare that the arrays vary over exactly `axes`, whether or not they do.

    Unlike `vary`, its transpose does not sum over devices.
    """

    def cast(x: Any) -> Any:
        differs = isinstance(x, jax.Array) and varying_axes(x) != axes
        return _retype_p.bind(x, axes=axes) if differs else x

    return jax.tree.map(cast, tree)
