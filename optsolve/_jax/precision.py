"""Where a function computes in a type too narrow for its values."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from optsolve._jax.closure import Closure
from optsolve._jax.jaxprs import (
    as_call,
    is_control_flow,
    marked_equations,
    only_last,
    rewrite,
)

_GROWS = {lax.mul_p, lax.integer_pow_p, lax.square_p}
_FOLLOWED = _GROWS | {lax.add_p, lax.sub_p, lax.neg_p, lax.broadcast_in_dim_p}


def _is(kind: Any, atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, kind)


def half_precision_epsilon(jaxpr: core.Jaxpr) -> float:
    """That of the coarsest number below float32 that depends on the last input."""
    found = {
        jnp.finfo(v.aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        for eqn, marked in marked_equations(jaxpr, only_last(jaxpr))
        if any(marked)
        for v in eqn.outvars
        if _is(np.floating, v)
    }
    return max((float(x.eps) for x in found if x.bits < 32), default=0.0)


def _chain(atom: Any, makers: dict[int, Any]) -> list[Any]:
    """The integer arithmetic that leads to `atom`, in order."""
    needed, found = {id(atom)}, []
    for eqn in reversed(makers.values()):
        if id(eqn.outvars[0]) in needed:
            needed.update(map(id, eqn.invars))
            found.append(eqn)
    return found[::-1]


def _widened(cast: Any, chain: list[Any]) -> core.JaxprEqn:
    """`cast`, but where `chain` overflows, the same arithmetic in floats."""
    made = {id(eqn.outvars[0]) for eqn in chain}
    inputs = [*cast.invars, *(v for e in chain for v in e.invars if id(v) not in made)]
    dtype, most = cast.outvars[0].aval.dtype, np.iinfo(cast.invars[0].aval.dtype).max

    def widened(*integers: Array) -> Array:
        floats = [lax.convert_element_type(x, dtype) for x in integers]
        known = dict(zip(map(id, inputs), floats, strict=True))
        for eqn in chain:
            operands = [known[id(v)] for v in eqn.invars]
            known[id(eqn.outvars[0])] = eqn.primitive.bind(*operands, **eqn.params)
        wide = known[id(cast.invars[0])]
        return jnp.where(jnp.abs(wide) > float(most), wide, floats[0])

    call = jax.make_jaxpr(widened)(*(v.aval for v in inputs))
    return as_call(cast, call, invars=inputs)


def _without_wraps(jaxpr: core.Jaxpr) -> core.Jaxpr:
    makers, eqns = {}, []
    for eqn in jaxpr.eqns:
        if eqn.primitive in _FOLLOWED and _is(np.signedinteger, eqn.outvars[0]):
            makers[id(eqn.outvars[0])] = eqn
        is_cast = eqn.primitive is lax.convert_element_type_p
        to_float = is_cast and _is(np.floating, eqn.outvars[0])
        chain = _chain(eqn.invars[0], makers) if to_float else []
        grows = any(link.primitive in _GROWS for link in chain)
        eqns.append(_widened(eqn, chain) if grows else eqn)
    return jaxpr.replace(eqns=eqns) if makers else jaxpr


def without_wraps(traced: Closure, data: Any) -> Closure:
    """If `data` holds integers, their products that end as floats cannot overflow.

    An array that is also an index cannot simply be made a float, as in `p[x] * x**4`.
    """
    is_signed = lambda x: eqx.is_array(x) and jnp.issubdtype(x.dtype, np.signedinteger)
    if not any(map(is_signed, jax.tree.leaves(data))):
        return traced
    jaxpr = rewrite(traced.jaxpr, enters=is_control_flow, finish=_without_wraps)
    return dataclasses.replace(traced, jaxpr=jaxpr)
