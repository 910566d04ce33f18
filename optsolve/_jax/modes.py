"""Which derivatives a traced function allows, read from its jaxpr.

Trying a mode on the whole function does not reveal this, since JAX refuses a `while` or
a `custom_vjp` only when the program is transposed or lowered.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.ref import AbstractRef

from optsolve._jax.closure import Closure
from optsolve._jax.jaxprs import (
    all_equations,
    body_of,
    is_control_flow,
    marked_equations,
    name_of,
    only_last,
    rewrite,
    without_rule,
)


class Modes(NamedTuple):
    forward: bool
    reverse: bool


def _is_inexact(var: Any) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), np.inexact)


def _carries_derivative(eqn: core.JaxprEqn, out: Any) -> bool:
    return _is_inexact(out) and eqn.primitive.name != "stop_gradient"


def _traces(function: Callable[..., Any], avals: Sequence[Any]) -> bool:
    try:
        jax.make_jaxpr(function)(*avals)
    except Exception:  # each primitive refuses in its own way
        return False
    return True


def _modes_of(eqn: Any, moving: list[bool]) -> Modes:
    """JAX's own operations allow both modes. Any other's rules are tried."""
    name = name_of(eqn)
    if (
        is_control_flow(eqn)
        or name.startswith("optsolve_")
        or hasattr(lax, f"{name}_p")
    ):
        return Modes(name != "custom_vjp_call", name != "while")
    if any(isinstance(v.aval, AbstractRef) for v in (*eqn.invars, *eqn.outvars)):
        return Modes(False, True)  # as in `jax.jacfwd`, `vmap` would batch its value
    params = eqn.primitive.get_bind_params(eqn.params)
    live = [i for i, v in enumerate(eqn.invars) if moving[i] and _is_inexact(v)]

    def linearised(mode: Callable[..., Any]) -> Callable[..., Any]:
        def at(*args: Any) -> Any:
            def apply(*xs: Any) -> list[Any]:
                moved = dict(enumerate(args)) | dict(zip(live, xs, strict=True))
                outputs = jax.tree.leaves(eqn.primitive.bind(*moved.values(), **params))
                return [x for x in outputs if jnp.issubdtype(x.dtype, np.inexact)]

            return mode(apply, tuple(args[i] for i in live))

        return at

    def pull(function: Callable[..., Any], xs: tuple[Any, ...]) -> Any:
        outputs, back = jax.vjp(function, *xs)
        return back(outputs)

    push, avals = lambda f, xs: jax.jvp(f, xs, xs), [v.aval for v in eqn.invars]
    return Modes(*(_traces(linearised(mode), avals) for mode in (push, pull)))


_known: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def _remembered(closure: Closure, key: Any, compute: Callable[[], Any]) -> Any:
    """A solve asks the same of one jaxpr many times."""
    answers = _known.setdefault(closure.jaxpr, {})
    if key not in answers:
        answers[key] = compute()
    return answers[key]


def supported_modes(closure: Closure, moving: Sequence[bool]) -> Modes:
    """The modes that can differentiate `closure` in its `moving` inputs."""
    # Anything else that holds a jaxpr has a rule of its own.
    enters = lambda eqn: is_control_flow(eqn) and not name_of(eqn).startswith("custom")

    def find() -> Modes:
        equations = marked_equations(
            closure.jaxpr.jaxpr, moving, _carries_derivative, enters
        )
        each = [
            _modes_of(eqn, operands)
            for eqn, operands in equations
            if any(operands) and any(_carries_derivative(eqn, v) for v in eqn.outvars)
        ]
        return Modes(all(m.forward for m in each), all(m.reverse for m in each))

    return _remembered(closure, tuple(moving), find)


def _loops_under_rule(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    """The `while` loops directly inside `eqn`, if it is a `custom_vjp`."""
    inside = body_of(eqn).eqns if name_of(eqn) == "custom_vjp_call" else []
    return [each for each in inside if each.primitive.name == "while"]


def _loop_sources(eqn: core.JaxprEqn) -> set[Any]:
    bodies = (loop.params["body_jaxpr"] for loop in _loops_under_rule(eqn))
    return {body.jaxpr.debug_info.func_src_info for body in bodies}


@cache
def _checkpointed_loop_sources() -> set[Any]:
    """How Equinox's checkpointed loop shows in a jaxpr, learnt by tracing one."""
    loop = lambda x: eqxi.while_loop(
        lambda x: x < 1, jnp.exp, x, max_steps=2, kind="checkpointed"
    )
    eqns = all_equations(jax.make_jaxpr(loop)(0.0).jaxpr)
    return set().union(*map(_loop_sources, eqns))


def _unwrap(eqn: core.JaxprEqn) -> core.JaxprEqn:
    sources = _loop_sources(eqn)
    checkpointed = sources and sources & _checkpointed_loop_sources()
    return without_rule(eqn) if checkpointed else eqn


def without_backsolve(closure: Closure) -> Closure:
    """Diffrax's `BacksolveAdjoint` approximates the derivative of the loop inside it,
    and for a fast decay has no right digit. So that loop is differentiated instead."""

    def replace(eqn: core.JaxprEqn) -> core.JaxprEqn:
        stacks = (loop.source_info.traceback for loop in _loops_under_rule(eqn))
        callers = {x.function_name for stack in stacks if stack for x in stack.frames}
        return without_rule(eqn) if "_loop_backsolve" in callers else eqn

    return dataclasses.replace(closure, jaxpr=rewrite(closure.jaxpr, replace))


_unwrapped: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def forward_variant(closure: Closure) -> Closure:
    """`closure` with Equinox's checkpointed loops replaced by the plain loops inside.

    Diffrax's default adjoint is such a loop: a `custom_vjp` that only saves memory, so
    dropping it changes no derivative and allows forward mode. Any other `custom_vjp`
    may state a different derivative, and stays.
    """

    jaxpr = rewrite(closure.jaxpr, _unwrap, memory=_unwrapped)
    same = jaxpr is closure.jaxpr
    return closure if same else dataclasses.replace(closure, jaxpr=jaxpr)


def is_costly(closure: Closure) -> bool:
    """Whether the derivative in its last input passes through a loop of unknown
    length, such as an ODE solve. Each further order doubles the wait to compile."""

    def find() -> bool:
        jaxpr = closure.jaxpr.jaxpr
        equations = marked_equations(
            jaxpr, only_last(jaxpr), _carries_derivative, is_control_flow
        )
        return any(e.primitive.name == "while" and any(on) for e, on in equations)

    return _remembered(closure, "costly", find)
