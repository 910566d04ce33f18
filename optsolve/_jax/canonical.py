"""Jaxprs that differ only in their constants, as one object that `jit` recognises."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core


def _is_float(atom: Any) -> bool:
    aval: Any = atom.aval
    return isinstance(atom, core.Literal) and jnp.issubdtype(aval.dtype, np.inexact)


def with_constants_as_inputs(
    closed: core.ClosedJaxpr,
) -> tuple[core.ClosedJaxpr, list[Any]]:
    """A jaxpr that takes its constants and top-level floats first, and those."""
    jaxpr, inputs, values = closed.jaxpr, [*closed.jaxpr.constvars], [*closed.consts]

    def lift(atom: Any) -> Any:
        if not _is_float(atom):
            return atom
        inputs.append(core.Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))
        return inputs[-1]

    eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    outputs = list(map(lift, jaxpr.outvars))
    info = jaxpr.debug_info._replace(arg_names=None)
    lifted = jaxpr.replace(
        constvars=[],
        invars=[*inputs, *jaxpr.invars],
        outvars=outputs,
        eqns=eqns,
        debug_info=info,
    )
    return core.ClosedJaxpr(lifted, []), values


def fingerprint(value: Any) -> Hashable:
    """Equal only for programs that compute the same. What it cannot read, such as a
    derivative rule, counts by its own equality, which is usually its identity."""
    if type(value) in (tuple, list):
        return tuple(map(fingerprint, value))
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return type(value), value
    jaxpr: Any = getattr(value, "jaxpr", value)
    if getattr(value, "consts", ()):
        return value
    variables = [
        *jaxpr.constvars,
        *jaxpr.invars,
        *(v for eqn in jaxpr.eqns for v in eqn.outvars),
    ]
    numbers = {v: i for i, v in enumerate(variables)}

    def name(atom: Any) -> Hashable:
        literal = isinstance(atom, core.Literal)
        return (atom.aval, np.asarray(atom.val).tobytes()) if literal else numbers[atom]

    equations = tuple(
        (
            eqn.primitive,
            tuple(map(name, eqn.invars)),
            fingerprint(sorted(eqn.params.items())),
        )
        for eqn in jaxpr.eqns
    )
    return tuple(v.aval for v in variables), equations, tuple(map(name, jaxpr.outvars))
