"""Marking native loops, which XLA does not always find.

XLA emits a call marked `xla_cpu_small_call` as a single function. By itself it marks
only small loops, and before JAX 0.12 only the very smallest. It can abort on an
operation that it cannot emit. So we add the mark after finding every lowered operation
in a known list.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from optsolve._jax.closure import trace
from optsolve._jax.fusion import ATTRIBUTES, keep_call
from optsolve._jax.jaxprs import (
    all_equations,
    evaluate,
    expanded,
    is_control_flow,
    rewrite,
)
from optsolve._jax.manual_axes import zeros_of
from optsolve._jax.native import (
    LARGEST_ARRAY,
    LARGEST_REDUCTION,
    is_too_large,
    stays_native,
)
from optsolve._jax.primitives import define_batching, opaque_primitive
from optsolve._xla.vectorise import vectorised

_DATA_MOVEMENT = frozenset(
    """call return constant while case if dynamic_slice dynamic_update_slice reshape
    broadcast_in_dim optimization_barrier""".split()  # noqa: SIM905
)
# Without `exp2`: XLA marks a line search itself, as well as we do and in fewer kernels.
_ARITHMETIC = frozenset(
    """abs add and atan2 bitcast_convert cbrt ceil clamp compare concatenate convert
    cosine divide exponential exponential_minus_one floor gather iota is_finite log
    log_plus_one logistic maximum minimum multiply negate not or pad power reduce
    reduce_precision remainder reverse round_nearest_afz round_nearest_even rsqrt select
    shift_left shift_right_arithmetic shift_right_logical sign sine slice sqrt subtract
    tan tanh transpose xor next_after square erf erfc erf_inv lgamma digamma sinh cosh
    asin acos atan asinh acosh atanh log2 fma""".split()  # noqa: SIM905
)
_MARK = "xla_cpu_small_call"


def _size(value: Any) -> float:
    if not isinstance(value.type, ir.RankedTensorType):
        return math.inf
    return math.prod(value.type.shape) if value.type.has_static_shape else math.inf


def _supported(op: Any) -> bool:
    name = op.name.partition(".")[2]
    if name in _DATA_MOVEMENT:
        return True
    values = [*op.operands, *op.results]
    if any("complex" in str(v.type) or "f16" in str(v.type) for v in op.results):
        return False
    largest = max(map(_size, values), default=0)
    if name == "scatter":  # XLA turns a single update into `dynamic_update_slice`
        indices = op.operands[1]
        return len(op.results) == 1 and _size(indices) == 1
    if name == "reduce":
        return largest <= LARGEST_REDUCTION
    return name in _ARITHMETIC and max(map(_size, op.results)) <= LARGEST_ARRAY


def _operations(op: Any, symbols: Any, seen: set[str]) -> Iterator[Any]:
    """Everything that runs when `op` does, following calls."""
    if op.name == "func.call":
        callee = op.attributes["callee"].value
        if callee in seen:
            return
        seen.add(callee)
        op = symbols[callee].operation
    for region in op.regions:
        for block in region:
            for child in block:
                yield child.operation
                yield from _operations(child.operation, symbols, seen)


def _lower(ctx: Any, *args: Any, jaxpr: core.ClosedJaxpr) -> Any:
    # What follows copies operands, which is wasted on a program that must be threaded.
    if any(map(is_too_large, all_equations(jaxpr.jaxpr))):
        return mlir.lower_fun(partial(evaluate, jaxpr))(ctx, *args)
    # The emitter aborts on a parameter that nothing uses, and XLA's simplifications can
    # leave one. So each is hidden from constant propagation and is also returned, and
    # empty ones, which XLA drops, stay outside.
    filled = [aval.size > 0 for aval in ctx.avals_in]

    @jax.jit
    def kernel(*operands: Any) -> list[Any]:
        rest = iter(operands)
        pairs = zip(ctx.avals_in, filled, strict=True)
        inputs = [next(rest) if on else zeros_of(aval) for aval, on in pairs]
        return [*evaluate(jaxpr, *inputs), *map(lax.optimization_barrier, operands)]

    call = lambda *xs: kernel(*map(lax.optimization_barrier, compress(xs, filled)))
    wider = ctx.replace(avals_out=[*ctx.avals_out, *compress(ctx.avals_in, filled)])
    outputs = mlir.lower_fun(call)(wider, *args)
    if not any(filled):
        return outputs
    op = outputs[-1].owner.operation
    outputs = outputs[: len(ctx.avals_out)]
    if op.name != "func.call":
        return outputs
    inside = list(_operations(op, ctx.module_context.symbol_table, set()))
    if all(map(_supported, inside)):
        for inner in inside:
            if (
                inner.name == "func.call"
                and ATTRIBUTES in inner.attributes
                and _MARK in str(inner.attributes[ATTRIBUTES])
            ):
                del inner.attributes[ATTRIBUTES]
        keep_call(op, **{_MARK: "true"})
    return outputs


def _batch(_: Any, args: Any, dims: Any, *, jaxpr: core.ClosedJaxpr) -> Any:
    """An outer level of a batch is being tiled, and marks its own loops afterwards."""
    outputs = jax.vmap(lambda *xs: evaluate(jaxpr, *xs), tuple(dims))(*args)
    return outputs, [0] * len(outputs)


_kernel_p = opaque_primitive("optsolve_kernel")
_kernel_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_kernel_p, _lower)
define_batching(_kernel_p, _batch)


def _on_usual_path(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Vectorise a native loop. That takes compiling, which a safeguard would not repay,
    so of a conditional only the first branch has it: the one for false."""

    def replace(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive.name != "cond":
            return vectorised(eqn, native=True)
        usual, *rare = eqn.params["branches"]
        return eqn.replace(
            params={**eqn.params, "branches": (_on_usual_path(usual), *rare)}
        )

    return rewrite(
        jaxpr, replace, lambda e: is_control_flow(e) and e.primitive.name != "cond"
    )


def _wrap_loop(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name not in ("while", "scan") or eqn.effects:
        return eqn
    inputs: list[Any] = [core.Var(v.aval) for v in eqn.invars]
    outputs = [core.Var(v.aval) for v in eqn.outvars]
    loop = eqn.replace(invars=inputs, outvars=outputs)
    info = core.DebugInfo("kernel", "loop", None, None)
    jaxpr = core.Jaxpr([], inputs, outputs, [loop], debug_info=info)
    native = all(map(stays_native, all_equations(jaxpr)))
    closed = core.ClosedJaxpr(jaxpr, [])
    params = {"jaxpr": _on_usual_path(closed) if native else closed}
    return eqn.replace(primitive=_kernel_p, params=params)


def with_native_loops(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, each outermost loop that allows it becoming one function.

    A nested solve may yet be batched, and gets this treatment at its own lowering.
    """
    traced = trace(function, *args)
    inlined = rewrite(
        expanded(traced.jaxpr), partial(vectorised, native=False), is_control_flow
    )
    jaxpr = rewrite(inlined, _wrap_loop, is_control_flow)
    if jaxpr.effects or jaxpr is inlined:
        return traced.rebuild(evaluate(jaxpr, *traced.params, *args))
    return traced.rebuild(_kernel_p.bind(*traced.params, *args, jaxpr=jaxpr))
