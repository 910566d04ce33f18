"""Sparing a Jacobian its product with the identity.

Forward mode pushes the identity through `fn`. If `fn` begins with `matrix @ y`, that is
a full matrix product, which costs more than factorising the Jacobian does.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float

from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import as_call, evaluate

# Below this, the product is cheaper than looking for it.
_SMALLEST = 8


def _without_product(eqn: core.JaxprEqn, identity: core.Var) -> core.JaxprEqn:
    if eqn.primitive.name != "dot_general":
        return eqn
    summed, (batch, _) = eqn.params["dimension_numbers"]
    others = [i for i, v in enumerate(eqn.invars) if v is not identity]
    if len(others) != 1 or batch or len(summed[0]) != 1:
        return eqn
    [side] = others
    other, out = eqn.invars[side], eqn.outvars[0].aval
    # The identity's free axis comes last if it is the right operand, or else first.
    move = lambda x: jnp.moveaxis(x, summed[side][0], side - 1)
    moved = jax.make_jaxpr(move)(other.aval)
    return as_call(eqn, moved, invars=[other]) if moved.out_avals == [out] else eqn


def at_identity(function: Callable[..., Any], identity: Float[Array, "n n"]) -> Any:
    """`function(identity)`, with each direct product by it made a transpose."""
    if len(identity) < _SMALLEST:
        return function(identity)
    traced = trace(function, identity)
    jaxpr = traced.jaxpr.jaxpr
    eqns = [_without_product(eqn, jaxpr.invars[-1]) for eqn in jaxpr.eqns]
    closed = traced.jaxpr.replace(jaxpr=jaxpr.replace(eqns=eqns))
    return traced.rebuild(evaluate(closed, *traced.params, identity))
