"""Reading and rewriting jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import partial_eval as pe

PLAIN_CALLS = frozenset({"closed_call", "eval_jaxpr", "jit", "remat2"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# Their jaxprs run as ordinary programs. Those of any other primitive, such as a
# scatter's update, may have to keep a special form, and are never rewritten.
_CONTROL_FLOW = PLAIN_CALLS | CUSTOM_DERIVATIVES | {"cond", "scan", "while"}
# With JAX's upgrade flags these calls are high-level operations, all of one primitive.
_HIGH_LEVEL_CALLS = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
}


def body_of(call: core.JaxprEqn) -> Any:
    """The jaxpr that a call runs, whatever rule it has for its derivative."""
    params = call.params["_prim"].params if "_prim" in call.params else call.params
    traced = getattr(params.get("traced"), "jaxpr", None)
    return traced or params.get("call_jaxpr") or params.get("jaxpr")


def _is_high_level_call(eqn: core.JaxprEqn) -> bool:
    """Not one with operands for its rule alone, which its body would not accept."""
    known = type(eqn.params.get("_prim")).__name__ in _HIGH_LEVEL_CALLS
    return known and len(getattr(body_of(eqn), "in_avals", ())) == len(eqn.invars) > 0


def name_of(eqn: core.JaxprEqn) -> str:
    """Its primitive's name, or for a high-level call that of its ordinary form."""
    if _is_high_level_call(eqn):
        return _HIGH_LEVEL_CALLS[type(eqn.params["_prim"]).__name__]
    return eqn.primitive.name


def is_control_flow(eqn: core.JaxprEqn) -> bool:
    return name_of(eqn) in _CONTROL_FLOW


def expanded(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """`closed`, with high-level operations replaced by those that they lower to."""
    if not closed.jaxpr.is_high:  # as always in JAX 0.10
        return closed
    return pe.lower_jaxpr2(closed)  # pyright: ignore[reportAttributeAccessIssue]


def evaluate(closed: core.ClosedJaxpr, *args: Any) -> list[Any]:
    outputs = eval_jaxpr(closed.jaxpr, closed.consts, *args)
    # A literal comes back as a Python number.
    return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]


def as_call(eqn: core.JaxprEqn, body: core.ClosedJaxpr, **more: Any) -> core.JaxprEqn:
    """`eqn`, with a plain call of `body` in place of its operation."""
    call = primitives.closed_call_p
    return eqn.replace(primitive=call, params={"call_jaxpr": body}, **more)


def without_rule(custom: core.JaxprEqn) -> core.JaxprEqn:
    """A `custom_jvp` or `custom_vjp`, as a call of its own function."""
    body = body_of(custom)
    info = body.jaxpr.debug_info
    if info.arg_names is not None and len(info.arg_names) != len(custom.invars):
        # JAX 0.10 names the static arguments too, which a plain call does not allow.
        info = info._replace(arg_names=None)
        body = body.replace(jaxpr=body.jaxpr.replace(debug_info=info))
    return as_call(custom, body)


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    if _is_high_level_call(eqn):
        return [body_of(eqn).jaxpr]
    return list(core.jaxprs_in_params(eqn.params))


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_equations(inner)


def _inner_marks(eqn: core.JaxprEqn, marks: list[bool]) -> Iterator[tuple[Any, list]]:
    """Each jaxpr inside `eqn`, and which of its inputs depend on a marked operand."""
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        start, count = params["cond_nconsts"], params["body_nconsts"]
        carried = [any(marks)] * (len(marks) - start - count)
        yield params["body_jaxpr"].jaxpr, marks[start : start + count] + carried
        return
    for inner in inner_jaxprs(eqn):
        own = marks[1:] if name == "cond" else marks
        if name == "scan":
            # An input that is carried, not sliced, may pick up a mark as the loop runs.
            outputs = {v.aval for v in inner.outvars}
            pairs = zip(own, inner.invars, strict=True)
            own = [mark or (any(marks) and v.aval in outputs) for mark, v in pairs]
        if len(own) != len(inner.invars):
            own = [any(marks)] * len(inner.invars)
        yield inner, own


def only_last(jaxpr: core.Jaxpr) -> list[bool]:
    """A mark on the last input, which for a `Closure` is its argument."""
    return [v is jaxpr.invars[-1] for v in jaxpr.invars]


def marked_equations(
    jaxpr: core.Jaxpr,
    marks: Sequence[bool],
    carries: Callable[[core.JaxprEqn, Any], bool] = lambda eqn, out: True,
    enters: Callable[[core.JaxprEqn], bool] = lambda eqn: True,
) -> Iterator[tuple[core.JaxprEqn, list[bool]]]:
    """Every equation, with which of its operands may depend on a marked input.

    `carries(eqn, out)` says whether dependence passes to an output, and `enters(eqn)`
    whether to look at the jaxprs inside an equation.
    """
    marked = {v for v, mark in zip(jaxpr.invars, marks, strict=True) if mark}
    for eqn in jaxpr.eqns:
        operands = [isinstance(v, core.Var) and v in marked for v in eqn.invars]
        yield eqn, operands
        if enters(eqn):
            for inner, inner_marks in _inner_marks(eqn, operands):
                yield from marked_equations(inner, inner_marks, carries, enters)
        if any(operands):
            marked.update(v for v in eqn.outvars if carries(eqn, v))


def _checkpointed(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(jax.checkpoint(partial(evaluate, body)))(*body.in_avals)


def rewrite(
    closed: core.ClosedJaxpr,
    replace: Callable[[core.JaxprEqn], core.JaxprEqn] = lambda eqn: eqn,
    enters: Callable[[core.JaxprEqn], bool] = lambda eqn: True,
    finish: Callable[[core.Jaxpr], core.Jaxpr] = lambda jaxpr: jaxpr,
    memory: WeakKeyDictionary[Any, Any] | None = None,
) -> core.ClosedJaxpr:
    """Apply `replace` to every equation and `finish` to its jaxpr, innermost first.

    What is unchanged is shared. With one `memory` for all calls, so is what is changed,
    and JAX then differentiates an inner jaxpr only once. A high-level call cannot be
    given another body under the same rule, so it is entered only if it loses the rule.
    """
    done = WeakKeyDictionary() if memory is None else memory

    def visit_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = list(map(visit_equation, jaxpr.eqns))
        same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
        return finish(jaxpr if same else jaxpr.replace(eqns=eqns))

    def visit_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        high_level_rule = _is_high_level_call(eqn) and name_of(eqn) != "remat2"
        return enter(replace(eqn)) if high_level_rule else replace(enter(eqn))

    def enter(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if not enters(eqn):
            return eqn
        if _is_high_level_call(eqn) and name_of(eqn) == "remat2":
            body = visit(body_of(eqn))
            return eqn if body is body_of(eqn) else as_call(eqn, _checkpointed(body))
        params = {name: visit(value) for name, value in eqn.params.items()}
        same = all(params[name] is value for name, value in eqn.params.items())
        return eqn if same else eqn.replace(params=params)

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(visit, value))
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else items
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        if value not in done:
            jaxpr = value if isinstance(value, core.Jaxpr) else value.jaxpr
            new = visit_jaxpr(jaxpr)
            whole = new if value is jaxpr else value.replace(jaxpr=new)
            done[value] = None if new is jaxpr else whole
        return value if done[value] is None else done[value]

    return visit(closed)


def on_mesh(aval: Any, mesh: Any) -> Any:
    """A constant's type names no mesh, so it cannot be given a sharded batch axis."""
    if not hasattr(aval, "sharding") or not aval.sharding.mesh.empty:
        return aval
    return aval.update(sharding=aval.sharding.update(mesh=mesh))


def with_inputs_on_mesh(closed: core.ClosedJaxpr, mesh: Any) -> core.ClosedJaxpr:
    """`closed`, with `on_mesh` applied to the inputs of every jaxpr in it."""

    def retype(jaxpr: core.Jaxpr) -> core.Jaxpr:
        new = {id(v): core.Var(on_mesh(v.aval, mesh)) for v in jaxpr.invars}
        swap: Any = lambda atoms: [new.get(id(v), v) for v in atoms]
        return jaxpr.replace(
            invars=swap(jaxpr.invars),
            outvars=swap(jaxpr.outvars),
            eqns=[eqn.replace(invars=swap(eqn.invars)) for eqn in jaxpr.eqns],
        )

    return rewrite(closed, finish=retype)
