"""Compile a loop of small operations into one native function on the CPU.

XLA's CPU runtime dispatches each operation separately, which costs far more than the
arithmetic of a small solve. It can emit a call marked `xla_cpu_small_call` as a single
function instead. Newer releases mark such loops themselves. The 0.10 line marks only
the very smallest, so there, and only there, we add the mark.

The single-function emitter supports fewer operations than the runtime does, so the
mark goes on only after every operation inside has been found in a known list.
"""

import math
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from optsolve._jax.closure import trace
from optsolve._jax.exponential import written_out
from optsolve._jax.fusion import ATTRIBUTES, OLD_XLA, keep_call
from optsolve._jax.jaxprs import evaluate, rewrite

_DATA_MOVEMENT = frozenset(
    """call return constant while case if dynamic_slice dynamic_update_slice reshape
    broadcast_in_dim optimization_barrier""".split()  # noqa: SIM905
)
_ARITHMETIC = frozenset(
    """abs add and atan2 bitcast_convert cbrt ceil clamp compare concatenate convert
    cosine divide exponential exponential_minus_one floor gather iota is_finite log
    log_plus_one logistic maximum minimum multiply negate not or pad power reduce
    reduce_precision remainder reverse round_nearest_afz round_nearest_even rsqrt select
    shift_left shift_right_arithmetic shift_right_logical sign sine slice sqrt subtract
    tan tanh transpose xor next_after square erf erfc erf_inv lgamma digamma sinh cosh
    asin acos atan asinh acosh atanh""".split()  # noqa: SIM905
)
# Larger reductions, and all products, go to a library that one function cannot call.
_LARGEST_REDUCTION = 4095
_LIBRARY_CALLS = frozenset(
    """cholesky conv_general_dilated cummax cummin cumprod cumsum eig eigh fft lu qr
    schur sort svd triangular_solve tridiagonal_solve""".split()  # noqa: SIM905
)
_LARGEST_ARRAY = 16_384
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
        return largest <= _LARGEST_REDUCTION
    return name in _ARITHMETIC and max(map(_size, op.results)) <= _LARGEST_ARRAY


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
    # The emitter aborts on a parameter that nothing uses, and XLA's simplifications can
    # leave one. So each is hidden from constant propagation and is also returned, and
    # empty ones, which XLA drops, stay outside.
    filled = [aval.size > 0 for aval in ctx.avals_in]

    @jax.jit
    def kernel(*operands: Any) -> list[Any]:
        rest = iter(operands)
        pairs = zip(ctx.avals_in, filled, strict=True)
        inputs = [next(rest) if on else lax.full_like(aval, 0) for aval, on in pairs]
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


_kernel_p = core.Primitive("optsolve_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_kernel_p, _lower)


def _wrap_loop(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name not in ("while", "scan") or eqn.effects:
        return eqn
    inputs: list[Any] = [core.Var(v.aval) for v in eqn.invars]
    outputs = [core.Var(v.aval) for v in eqn.outvars]
    loop = eqn.replace(invars=inputs, outvars=outputs)
    info = core.DebugInfo("kernel", "loop", None, None)
    jaxpr = core.Jaxpr([], inputs, outputs, [loop], debug_info=info)
    params = {"jaxpr": core.ClosedJaxpr(jaxpr, [])}
    return eqn.replace(primitive=_kernel_p, params=params)


def _multiply_and_add(a: Any, b: Any, *, dimension_numbers: Any, dtype: Any) -> Any:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [i for i in range(a.ndim) if i not in (*a_summed, *a_batch)]
    b_free = [i for i in range(b.ndim) if i not in (*b_summed, *b_batch)]
    a = lax.transpose(a.astype(dtype), (*a_batch, *a_free, *a_summed))
    b = lax.transpose(b.astype(dtype), (*b_batch, *b_free, *b_summed))
    middle = len(a_batch) + len(a_free)
    end = middle + len(b_free)
    a = lax.expand_dims(a, range(middle, end))
    b = lax.expand_dims(b, range(len(a_batch), middle))
    return lax.reduce_sum(lax.mul(a, b), tuple(range(end, a.ndim)))


_product_p = core.Primitive("optsolve_small_product")
_product_p.def_abstract_eval(lambda a, b, *, out, **_: out)
mlir.register_lowering(
    _product_p,
    mlir.lower_fun(
        lambda *xs, out, **params: _multiply_and_add(*xs, dtype=out.dtype, **params),
        multiple_results=False,
    ),
)


def _terms(product: Any) -> int:
    summed = product.params["dimension_numbers"][0][0]
    length = math.prod(product.invars[0].aval.shape[i] for i in summed)
    return product.outvars[0].aval.size * length


def stays_native(eqn: Any) -> bool:
    """A forecast, before lowering, of whether `eqn` can be part of a native loop."""
    if eqn.primitive.name == "dot_general":
        return _terms(eqn) <= _LARGEST_REDUCTION
    if eqn.primitive.name.startswith("reduce_"):
        return eqn.invars[0].aval.size <= _LARGEST_REDUCTION
    return eqn.primitive.name not in _LIBRARY_CALLS


def _inline_product(eqn: Any) -> core.JaxprEqn:
    """A library call for a small product saves nothing, and splits the loop."""
    if eqn.primitive.name != "dot_general":
        return eqn
    numbers, out = eqn.params["dimension_numbers"], eqn.outvars[0].aval
    if _terms(eqn) > _LARGEST_REDUCTION or out.dtype not in ("float32", "float64"):
        return eqn
    params = {"dimension_numbers": numbers, "out": out}
    return eqn.replace(primitive=_product_p, params=params)


def with_native_loops(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, each outermost loop that allows it becoming one function."""
    traced = trace(function, *args)
    # A nested solve may yet be batched, and gets this treatment at its own lowering.
    final = lambda eqn: "levels" not in eqn.params
    inlined = rewrite(traced.jaxpr, lambda e: written_out(_inline_product(e)), final)
    jaxpr = rewrite(inlined, _wrap_loop, final) if OLD_XLA else inlined
    if jaxpr.effects or jaxpr is inlined:
        return traced.rebuild(evaluate(jaxpr, *traced.params, *args))
    return traced.rebuild(_kernel_p.bind(*traced.params, *args, jaxpr=jaxpr))
