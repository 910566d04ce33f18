"""The schedule of a call outside `jit`: Python holds the solver's loop.

The traced solve is cut around the user's function. Each part is compiled when it is
first reached, and is known by its equations. So an edited function reuses the solver's
parts. A part is also compiled for one stage at a time, so XLA drops the fallbacks of
the others.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress, groupby
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import partial_eval as pe
from jaxtyping import Array, Int

from optsolve._batching.scheduled import scheduled, scheduled_p
from optsolve._jax.canonical import fingerprint, shelves
from optsolve._jax.jaxprs import (
    evaluate,
    inner_jaxprs,
    is_control_flow,
    name_of,
    rewrite,
    without_rule,
)

USERS = "optsolve_users"  # the `jax.named_scope` around the user's function
_STATIC = "optsolve_static"

# A pass costs Python a few tenths of a millisecond. After this many, compiling the
# whole loop is cheaper than going on.
_MOST_PASSES = 4096
_FEW_EQUATIONS = 32  # that lead up to the user's function are compiled with it
_shelf_for = shelves(2048)  # of parts
# On arrays this small a part costs less to run than to call, however it is compiled.
_SMALL, UNOPTIMISED = 512, {"xla_backend_optimization_level": 0}

Run = Callable[..., list[Any]]


def static_if_held(index: Int[Array, ""]) -> Int[Array, ""]:
    """`index`. Where Python holds the loop, it compiles anew for each value."""
    with jax.named_scope(_STATIC):
        return lax.max(index, index)


def _has_scope(eqn: core.JaxprEqn, name: str) -> bool:
    return any(scope.name == name for scope in eqn.source_info.name_stack.stack)


def _calls_user(eqn: core.JaxprEqn) -> bool:
    inside = (each for inner in inner_jaxprs(eqn) for each in inner.eqns)
    return _has_scope(eqn, USERS) or any(map(_calls_user, inside))


def _is_opened(eqn: core.JaxprEqn) -> bool:
    """A solve inside the user's function is part of it, and stays whole."""
    return not _has_scope(eqn, USERS) and _calls_user(eqn)


def _called(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of a call that must be seen through, if `eqn` is one."""
    if eqn.primitive is primitives.closed_call_p and not _has_scope(eqn, USERS):
        return eqn.params["call_jaxpr"]
    alone = eqn.primitive is scheduled_p and not eqn.params["levels"]
    if (alone or eqn.primitive.name == "jit") and _is_opened(eqn):
        return eqn.params["jaxpr"]
    return None


def _is_held(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "while" and _is_opened(eqn)


def _without_rule(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """Nothing differentiates a part, and a rule is a new object in each trace."""
    return without_rule(eqn) if name_of(eqn) == "custom_jvp_call" else eqn


def _cut(eqns: list[core.JaxprEqn]) -> Iterator[list[core.JaxprEqn]]:
    """Each held loop alone; between those, the user's equations apart from ours."""
    for held, run in groupby(eqns, _is_held):
        run = list(run)
        if held:
            yield from ([eqn] for eqn in run)
            continue
        own = [i for i, eqn in enumerate(run) if _calls_user(eqn)] or [-1]
        start, stop = own[0] * (own[0] > _FEW_EQUATIONS), own[-1] + 1
        yield from filter(None, (run[:start], run[start:stop], run[stop:]))


def _program(jaxpr: core.ClosedJaxpr, static: int) -> Run:
    """The first so many inputs are `static`."""
    is_users = any(map(_calls_user, jaxpr.jaxpr.eqns))
    small = all(x.size <= _SMALL for x in (*jaxpr.in_avals, *jaxpr.out_avals))
    options = UNOPTIMISED if small and not is_users else None

    def part(known: tuple[int, ...], *args: Any) -> list[Any]:
        run = partial(evaluate, jaxpr, *map(np.int32, known), *args)
        return scheduled(run) if is_users else run()

    shelf = _shelf_for(fingerprint(jaxpr), static)
    shelf[:] = shelf or [jax.jit(part, static_argnums=0, compiler_options=options)]
    read = lambda xs: tuple(int(np.asarray(x)) for x in xs)
    return lambda *args: shelf[0](read(args[:static]), *args[static:])


class _Step(NamedTuple):
    run: Run
    inputs: list[core.Var]
    outputs: list[core.Var]


class _Block:
    """Equations with their calls written out, as steps that Python takes in turn."""

    def __init__(self, avals: list[Any], build: Run):
        """`build(inline, *inputs)` gives the outputs."""
        self._constants: dict[core.Var, Any] = {}
        self._static: set[core.Var] = set()
        self._eqns: list[core.JaxprEqn] = []
        inputs = list(map(core.Var, avals))
        outputs = list(map(self._named, build(self._inline, *inputs)))
        steps, wanted = [], set(outputs)
        for eqns in reversed(list(_cut(self._eqns))):
            if (step := self._step(eqns, wanted)) is not None:
                steps.insert(0, step)
                wanted.update(step.inputs)
        made = (v for step in steps for v in step.outputs)
        places = {v: i for i, v in enumerate([*self._constants, *inputs, *made])}
        self._calls = [(step.run, [places[v] for v in step.inputs]) for step in steps]
        self._results = [places[v] for v in outputs]

    def _constant(self, atom: Any, value: Any) -> core.Var:
        self._constants[var := core.Var(atom.aval)] = value
        return var

    def _named(self, atom: Any) -> core.Var:
        if not isinstance(atom, core.Literal):
            return atom
        value = np.asarray(atom.val, atom.aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        return self._constant(atom, jax.device_put(value))

    def _inline(self, closed: core.ClosedJaxpr, *operands: Any) -> list[Any]:
        jaxpr = closed.jaxpr
        given = [*map(self._constant, jaxpr.constvars, closed.consts), *operands]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        read = lambda xs: [names[x] if isinstance(x, core.Var) else x for x in xs]
        for eqn in jaxpr.eqns:
            inputs = read(eqn.invars)
            if (called := _called(eqn)) is not None:
                outputs = self._inline(called, *inputs)
            elif eqn.primitive.name == "stop_gradient":
                outputs = inputs
            elif _has_scope(eqn, _STATIC):
                self._static.update(outputs := inputs[:1])
            else:
                outputs = [core.Var(v.aval) for v in eqn.outvars]
                self._eqns.append(eqn.replace(invars=inputs, outvars=outputs))
            names.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _step(self, eqns: list[Any], wanted: set[core.Var]) -> _Step | None:
        made = dict.fromkeys(v for eqn in eqns for v in eqn.outvars)
        outputs = [v for v in made if v in wanted]
        effects = frozenset().union(*(eqn.effects for eqn in eqns))
        if not outputs and not effects:
            return None
        if _is_held(eqn := eqns[0]):
            return _Step(_loop(eqn), list(map(self._named, eqn.invars)), eqn.outvars)
        read = (v for eqn in eqns for v in eqn.invars if isinstance(v, core.Var))
        inputs = [v for v in dict.fromkeys(read) if v not in made]
        inputs.sort(key=lambda v: v not in self._static)
        info = core.DebugInfo("part", "solve", None, None)
        jaxpr = core.Jaxpr([], inputs, outputs, eqns, effects, info)
        jaxpr, needed = pe.dce_jaxpr(jaxpr, True)
        inputs = list(compress(inputs, needed))
        static = len(self._static.intersection(inputs))
        return _Step(_program(core.ClosedJaxpr(jaxpr, []), static), inputs, outputs)

    def __call__(self, *args: Any) -> list[Any]:
        values = [*self._constants.values(), *args]
        for run, places in self._calls:
            values += run(*map(values.__getitem__, places))
        return list(map(values.__getitem__, self._results))


def _block(closed: core.ClosedJaxpr) -> _Block:
    return _Block(closed.in_avals, lambda inline, *xs: inline(closed, *xs))


def _loop(eqn: core.JaxprEqn) -> Run:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    for_test = eqn.params["cond_nconsts"]
    fixed = for_test + eqn.params["body_nconsts"]

    def one_pass(inline: Run, *xs: Any) -> list[Any]:
        carry = inline(body, *xs[for_test:])
        return [*carry, *inline(test, *xs[:for_test], *carry)]

    begins, advance = _block(test), _Block([v.aval for v in eqn.invars], one_pass)
    whole = jax.jit(partial(eqn.primitive.bind, **eqn.params))

    def run(*args: Any) -> list[Any]:
        constants, carry = args[:fixed], list(args[fixed:])
        [going] = begins(*constants[:for_test], *carry)
        for _ in range(_MOST_PASSES):
            if not np.asarray(going):
                return carry
            *carry, going = advance(*constants, *carry)
        return whole(*constants, *carry)

    return run


def held(closed: core.ClosedJaxpr) -> Run:
    """A function of concrete arrays that gives what `closed` does."""
    enters = lambda eqn: is_control_flow(eqn) or eqn.primitive is scheduled_p
    return _block(rewrite(closed, _without_rule, enters))
