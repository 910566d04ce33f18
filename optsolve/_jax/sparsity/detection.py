"""Find a Jacobian's sparsity by following dependence through a jaxpr."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import AbstractToken, JaxprEqn, Literal

from optsolve._jax.jaxprs import (
    CUSTOM_DERIVATIVES,
    PLAIN_CALLS,
    all_equations,
    body_of,
    inner_jaxprs,
    name_of,
)
from optsolve._jax.sparsity import loops, patterns
from optsolve._jax.sparsity.patterns import Pattern, TooDenseError
from optsolve._jax.sparsity.rules import IDENTITIES, RULES, all_to_all
from optsolve._jax.sparsity.values import (
    Constant,
    Value,
    has_derivative,
    join,
    known,
    seed,
    separate,
    size_of,
)

# Their results here need not be their results when the program runs.
_NEVER_FOLDED = {
    "axis_index",
    "empty",
    "empty2",
    "ffi_call",
    "platform_index",
    "pure_callback",
    "rng_uniform",
    "unvmap_all",
    "unvmap_any",
    "unvmap_max",
}


def detect_pattern(closed_jaxpr: Any, argnum: int) -> Pattern:
    """Where the Jacobian of the first output in input `argnum` can be non-zero.

    The pattern holds at every value of every input: only the jaxpr's constants and
    literals are relied on. Raises `ValueError` if it is too dense to store.
    """
    jaxpr = closed_jaxpr.jaxpr
    inputs = [Value(var.aval) for var in jaxpr.invars]
    shape = (size_of(jaxpr.outvars[0].aval), inputs[argnum].size)
    if primitive := _find_hidden_state(jaxpr):
        if shape[0] * shape[1] > patterns.MAX_ENTRIES:
            raise _too_dense(primitive)
        return Pattern(np.ones(shape, bool))
    inputs[argnum] = replace(inputs[argnum], pattern=patterns.identity(shape[1]))
    (output,) = _Interpreter().run(closed_jaxpr, inputs, num_outputs=1)
    if output.too_dense_at is not None:
        raise _too_dense(output.too_dense_at)
    if output.pattern is None:
        return patterns.empty(*shape)
    return output.pattern.sorted_indices()


def _too_dense(primitive: str) -> ValueError:
    return ValueError(
        f"Sparsity detection stopped at the primitive `{primitive}`, where a safe "
        f"pattern would need more than {patterns.MAX_ENTRIES:,} entries. If the "
        "Jacobian is sparse, pass its pattern: `jacobian=Sparse(pattern=...)`."
    )


def _find_hidden_state(jaxpr: Any) -> str | None:
    """A primitive on a mutable array, where dependence flows outside the outputs."""
    for eqn in all_equations(jaxpr):
        if not all(isinstance(v.aval, ShapedArray | AbstractToken) for v in eqn.invars):
            return eqn.primitive.name
    return None


@dataclass(frozen=True)
class _Interpreter:
    # Inside a derivative rule the tangents' values are followed, not their derivatives,
    # so `stop_gradient` and further custom rules change nothing.
    in_derivative_rule: bool = False

    def run(
        self, program: Any, inputs: Sequence[Value], num_outputs: int | None = None
    ) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        consts = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        values = {var: known(var.aval, const) for var, const in consts}
        values.update(zip(jaxpr.invars, inputs, strict=True))
        outvars = jaxpr.outvars[:num_outputs]

        def read(var: Any) -> Value:
            return known(var.aval, var.val) if isinstance(var, Literal) else values[var]

        for eqn, last_used_here in _schedule(jaxpr, outvars):
            outputs = self._apply(eqn, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, outputs, strict=True))
            for var in last_used_here:
                del values[var]
        return [read(var) for var in outvars]

    def _apply(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name = name_of(eqn)
        is_active = any(value.is_active for value in inputs)
        if name == "stop_gradient" and not self.in_derivative_rule:
            return [Value(value.aval, source=value.source) for value in inputs]
        if name in IDENTITIES:
            return inputs
        if name in PLAIN_CALLS:
            return self.run(body_of(eqn), inputs)
        if name in CUSTOM_DERIVATIVES and (self.in_derivative_rule or not is_active):
            return self.run(body_of(eqn), inputs)
        if not is_active:
            return _fold(eqn, inputs)

        avals = [var.aval for var in eqn.outvars]
        if not any(has_derivative(aval) and size_of(aval) for aval in avals):
            return [Value(aval) for aval in avals]
        try:
            return self._differentiate(eqn, inputs)
        except TooDenseError:
            return _mark_too_dense(eqn, name)

    def _differentiate(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name = name_of(eqn)
        if name == "cond":
            return self._cond(eqn, inputs)
        for value in inputs:
            if value.too_dense_at is not None:
                return _mark_too_dense(eqn, value.too_dense_at)
        if name == "scan":
            return _with_patterns(eqn, loops.scan(self.run, eqn, inputs))
        if name == "while":
            return _with_patterns(eqn, loops.while_loop(self.run, eqn, inputs))
        if name == "custom_jvp_call":
            return _custom_jvp(eqn, inputs)
        if name == "custom_vjp_call":
            return _custom_vjp(eqn, inputs)
        return _with_patterns(eqn, RULES.get(name, all_to_all)(eqn, inputs))

    def _cond(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        index, branches = inputs[0].constant(), eqn.params["branches"]
        if index is not None and 0 <= index < len(branches):
            return self.run(branches[int(index)], inputs[1:])
        results = [self.run(branch, inputs[1:]) for branch in branches]
        return [
            Value(
                var.aval,
                patterns.union(case.pattern for case in cases),
                too_dense_at=next(filter(None, (c.too_dense_at for c in cases)), None),
            )
            for var, *cases in zip(eqn.outvars, *results, strict=True)
        ]


def _schedule(jaxpr: Any, outvars: Sequence[Any]) -> list[tuple[JaxprEqn, set[Any]]]:
    """The equations that `outvars` need, each with the variables it uses last."""
    needed = {var for var in outvars if not isinstance(var, Literal)}
    steps = []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            used = {var for var in eqn.invars if not isinstance(var, Literal)}
            steps.append((eqn, used - needed))
            needed |= used
    return steps[::-1]


def _with_patterns(eqn: JaxprEqn, outputs: Sequence[Pattern | None]) -> list[Value]:
    return [
        Value(var.aval, pattern)
        if pattern is not None and pattern.nnz and has_derivative(var.aval)
        else Value(var.aval)
        for var, pattern in zip(eqn.outvars, outputs, strict=True)
    ]


def _mark_too_dense(eqn: JaxprEqn, primitive: str) -> list[Value]:
    return [
        Value(var.aval, too_dense_at=primitive if has_derivative(var.aval) else None)
        for var in eqn.outvars
    ]


def _bind(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    outputs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return outputs if eqn.primitive.multiple_results else [outputs]


def _fold(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    name = eqn.primitive.name
    # A nested program might never finish, or hold something that is never folded.
    is_nested = inner_jaxprs(eqn) and name not in RULES
    is_foldable = not (is_nested or eqn.effects or name in _NEVER_FOLDED)
    if not is_foldable or any(value.source is None for value in inputs):
        return [Value(var.aval) for var in eqn.outvars]
    constant = Constant(lambda *args: _bind(eqn, *args), inputs)
    return [Value(var.aval, source=(constant, i)) for i, var in enumerate(eqn.outvars)]


def _trace(fn: Callable[..., Any], inputs: Sequence[Value]) -> Any | None:
    """The jaxpr of `fn`, or None if there is none that detection can follow."""
    try:
        program = jax.make_jaxpr(fn)(*(value.aval for value in inputs))
    except Exception:
        # The caller assumes the worst; differentiating will report a real mistake.
        return None
    return None if _find_hidden_state(program.jaxpr) else program


def _restrict(
    eqn: JaxprEqn, args: Sequence[Any], active: Sequence[int]
) -> Callable[..., list[Any]]:
    """The equation as a map from its active inputs to its differentiable outputs."""

    def restricted(*active_args: Any) -> list[Any]:
        changed = dict(zip(active, active_args, strict=True))
        outputs = _bind(eqn, *(changed.get(i, arg) for i, arg in enumerate(args)))
        pairs = zip(outputs, eqn.outvars, strict=True)
        return [output for output, var in pairs if has_derivative(var.aval)]

    return restricted


def _primals(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
    pairs = zip(eqn.invars, inputs, strict=True)
    return [Value(var.aval, source=value.source) for var, value in pairs]


def _among_outputs(eqn: JaxprEqn, differentiable: Sequence[Value]) -> list[Value]:
    remaining = iter(differentiable)
    return [
        # A tangent that is a constant says nothing of its primal's value.
        replace(next(remaining), source=None)
        if has_derivative(var.aval)
        else Value(var.aval)
        for var in eqn.outvars
    ]


def _custom_jvp(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Follow the rule, since it may have dependence that its primal hides."""
    active = [i for i, value in enumerate(inputs) if value.is_active]

    def push_forward(*args: Any) -> list[Any]:
        primals, tangents = args[: len(inputs)], args[len(inputs) :]
        fn = _restrict(eqn, primals, active)
        return jax.jvp(fn, tuple(primals[i] for i in active), tangents)[1]

    primals = _primals(eqn, inputs)
    arguments = primals + [Value(primals[i].aval, inputs[i].pattern) for i in active]
    if (program := _trace(push_forward, arguments)) is None:
        return _with_patterns(eqn, all_to_all(eqn, inputs))
    outputs = _Interpreter(in_derivative_rule=True).run(program, arguments)
    return _among_outputs(eqn, outputs)


def _custom_vjp(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Find the pattern of the backward rule, and transpose it."""
    active = {i: v.pattern for i, v in enumerate(inputs) if v.pattern is not None}

    def pull_back(*args: Any) -> tuple[Any, ...]:
        primals, cotangents = args[: len(inputs)], args[len(inputs) :]
        fn = _restrict(eqn, primals, list(active))
        return jax.vjp(fn, *(primals[i] for i in active))[1](list(cotangents))

    avals = [var.aval for var in eqn.outvars if has_derivative(var.aval)]
    arguments = _primals(eqn, inputs) + seed(avals)
    if (program := _trace(pull_back, arguments)) is None:
        return _with_patterns(eqn, all_to_all(eqn, inputs))
    cotangents = _Interpreter(in_derivative_rule=True).run(program, arguments)
    transposed = join(cotangents, sum(map(size_of, avals)))
    joined = patterns.compose(
        Pattern(transposed.T), patterns.stack(list(active.values()))
    )
    outputs = zip(avals, separate(joined, avals), strict=True)
    return _among_outputs(eqn, [Value(aval, pattern) for aval, pattern in outputs])
