"""Which derivatives a traced function allows, read from its jaxpr.

Trying a mode does not reveal this, since JAX refuses only when the program is lowered.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from optsolve._jax.closure import Closure
from optsolve._jax.jaxprs import marked_equations, rewrite

OPAQUE = frozenset({"pure_callback", "io_callback", "ffi_call"})
_OWN_RULE = frozenset({"custom_jvp_call", "custom_vjp_call", "optsolve_linear_solve"})


class Modes(NamedTuple):
    forward: bool
    reverse: bool


def _carries_derivative(eqn: core.JaxprEqn, out: Any) -> bool:
    inexact = jnp.issubdtype(getattr(out.aval, "dtype", bool), np.inexact)
    return inexact and eqn.primitive.name != "stop_gradient"


def supported_modes(closure: Closure, moving: Sequence[bool]) -> Modes:
    """The modes that can differentiate `closure` in its `moving` inputs."""
    equations = marked_equations(
        closure.jaxpr.jaxpr,
        moving,
        _carries_derivative,
        enters=lambda eqn: eqn.primitive.name not in _OWN_RULE,
    )
    met = {
        eqn.primitive.name
        for eqn, operands in equations
        if any(operands) and any(_carries_derivative(eqn, v) for v in eqn.outvars)
    }
    if met & OPAQUE:
        return Modes(False, False)
    return Modes("custom_vjp_call" not in met, "while" not in met)


def _unwrap(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name != "custom_vjp_call":
        return eqn
    body = eqn.params["call_jaxpr"]
    sources = (
        str(inner.params["body_jaxpr"].jaxpr.debug_info.func_src_info)
        for inner in body.eqns
        if inner.primitive.name == "while"
    )
    if not any("equinox" in name and "checkpointed.py" in name for name in sources):
        return eqn
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})


def forward_variant(closure: Closure) -> Closure:
    """`closure` with Equinox's checkpointed loops replaced by the plain loops inside.

    Diffrax's default adjoint is such a loop: a `custom_vjp` that only saves memory, so
    dropping it changes no derivative and allows forward mode. Any other `custom_vjp`
    may state a different derivative, and stays.
    """
    jaxpr = rewrite(closure.jaxpr, _unwrap)
    same = jaxpr is closure.jaxpr
    return closure if same else dataclasses.replace(closure, jaxpr=jaxpr)
