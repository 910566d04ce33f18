"""Rewriting operations into forms that XLA's CPU compiler vectorises.

As they stand, a reduction takes one element at a time, a short array of exponentials is
unrolled into scalar code, and a product calls a library. Each rule gives the same
values, except that a sum is taken in another order.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from optsolve._jax.fusion import once
from optsolve._jax.native import LARGEST_REDUCTION, is_small_product, size_of
from optsolve._jax.primitives import define_batching, primitive_of
from optsolve._xla.unrolling import ROLLABLE, rolled

Rule = Callable[..., Array]

_VECTOR_BYTES = 32
_LONGEST_RUN = 32  # XLA cuts a longer reduction into windows, which are slower still
_WORTH_VECTORS = 7  # elements: fewer are as quick one by one as a padded loop is
_FLOATS = np.dtype("float32"), np.dtype("float64")
_REDUCTIONS = {
    "reduce_sum": (lax.reduce_sum, lax.add),
    "reduce_max": (lax.reduce_max, lax.max),
    "reduce_min": (lax.reduce_min, lax.min),
    "reduce_and": (lax.reduce_and, lax.bitwise_and),
    "reduce_or": (lax.reduce_or, lax.bitwise_or),
}
# Those that XLA has vector code for, and that cost dozens of instructions.
_COSTLY = frozenset(
    "cos erf exp expm1 log log1p logistic pow sin tanh".split()  # noqa: SIM905
)


def _folded(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """A reduction that first lays a long axis out in rows, and combines the rows."""
    reduce, combine = _REDUCTIONS[name]
    axis, *others = sorted(axes, key=lambda axis: -x.shape[axis])
    length = x.shape[axis]
    if length <= _LONGEST_RUN:
        along_rows = x.ndim - 1 in axes and x.size
        return reduce(rolled(x, x[(0,) * x.ndim]) if along_rows else x, axes)
    rows = min(length // (2 * _VECTOR_BYTES // 8), _LONGEST_RUN)
    width = length // rows
    body = lax.slice_in_dim(x, 0, rows * width, axis=axis)
    body = body.reshape(*x.shape[:axis], rows, width, *x.shape[axis + 1 :])
    total = _folded(name, once(reduce(body, (axis,))), (axis, *others))
    if rows * width == length:
        return total
    return combine(
        total, reduce(lax.slice_in_dim(x, rows * width, None, 1, axis), axes)
    )


def _in_slices(name: str, x: Array, axes: tuple[int, ...]) -> Array:
    """`_folded`, for an array so large that any reduction of it calls a library."""
    reduce, combine = _REDUCTIONS[name]
    axis = max(axes, key=lambda axis: x.shape[axis])
    width, left = divmod(x.shape[axis], 8)
    if x.size <= LARGEST_REDUCTION or width < 2:
        return _folded(name, x, axes)
    *parts, rest = lax.split(x, [width] * 8 + [left], axis)
    total = _in_slices(name, once(functools.reduce(combine, parts)), axes)
    return combine(total, reduce(rest, axes)) if left else total


def _in_order(bits: Array) -> Array:
    """Between a float's bits and an integer that sorts as it does, either way."""
    info = np.iinfo(bits.dtype)
    return bits ^ ((bits >> bits.dtype.type(info.bits - 1)) & bits.dtype.type(info.max))


def _sort_key(x: Array) -> Array:
    """NaN comes last. Integers compare in a third of the time, having none."""
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    key = _in_order(lax.bitcast_convert_type(x, integer))
    return jnp.where(jnp.isnan(x), integer.type(np.iinfo(integer).max), key)


def _maximum(x: Array, axes: tuple[int, ...]) -> Array:
    key = _folded("reduce_max", _sort_key(x), axes)
    return lax.bitcast_convert_type(_in_order(key), x.dtype)


def _argmax(x: Array, axes: tuple[int, ...], dtype: np.dtype) -> Array:
    key = _sort_key(jnp.where(x == 0, 0, x))  # -0 ties with 0
    key = once(rolled(key, x[(0,) * x.ndim]))
    best = lax.expand_dims(_folded("reduce_max", key, axes), axes)
    index = lax.broadcasted_iota(key.dtype, x.shape, *axes)
    places = jnp.where(key == best, index, x.shape[axes[0]])
    return _folded("reduce_min", places, axes).astype(dtype)


def _multiply_and_add(a: Array, b: Array, dimensions: Any, dtype: np.dtype) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimensions
    a_free = [i for i in range(a.ndim) if i not in (*a_summed, *a_batch)]
    b_free = [i for i in range(b.ndim) if i not in (*b_summed, *b_batch)]
    a = lax.transpose(a.astype(dtype), (*a_batch, *a_free, *a_summed))
    b = lax.transpose(b.astype(dtype), (*b_batch, *b_free, *b_summed))
    middle = len(a_batch) + len(a_free)
    end = middle + len(b_free)
    a = lax.expand_dims(a, range(middle, end))
    b = lax.expand_dims(b, range(len(a_batch), middle))
    terms, axes = lax.mul(a, b), tuple(range(end, a.ndim))
    return _folded("reduce_sum", terms, axes) if axes else terms


def _times_vector(a: Array, b: Array, dimensions: Any) -> Array:
    """A large product in which one side has no free axis. It keeps the other's layout.

    XLA would add up each entry's terms one by one, each waiting for the last.
    """
    if a.ndim < b.ndim:
        return _times_vector(b, a, [sides[::-1] for sides in dimensions])
    (summed, b_summed), (batch, b_batch) = dimensions
    places = sorted(zip((*summed, *batch), (*b_summed, *b_batch), strict=True))
    in_a, in_b = zip(*places, strict=True)
    terms = a * lax.broadcast_in_dim(lax.transpose(b, in_b), a.shape, in_a)
    kept = [i for i in range(a.ndim) if i not in summed]
    order = [*batch, *(i for i in kept if i not in batch)]
    total = _in_slices("reduce_sum", terms, tuple(summed))
    return lax.transpose(total, [kept.index(i) for i in order])


def _in_one_loop(*xs: Array, function: Rule, shape: tuple[int, ...]) -> Array:
    """An elementwise function, as one loop over whole vectors."""
    size, lanes = math.prod(shape), _VECTOR_BYTES // xs[0].dtype.itemsize
    padded = lanes * math.ceil(max(size, ROLLABLE.start) / lanes)
    extra = padded - size if size < ROLLABLE.stop else 0

    def flat(x: Array) -> Array:
        if x.ndim == 0:
            return x
        x = jnp.pad(jnp.broadcast_to(x, shape).ravel(), (0, extra), constant_values=1)
        # Padding branches and reshaping divides, so neither may join the loop.
        return once(x) if extra or len(shape) > 1 else x

    operands = list(map(flat, xs))
    seed = next(x[0] for x in operands if x.ndim)
    return once(rolled(function(*operands), seed))[:size].reshape(shape)


def _reduction_rule(eqn: Any) -> Rule | None:
    name, axes, x = eqn.primitive.name, eqn.params["axes"], eqn.invars[0].aval
    longest = max((x.shape[axis] for axis in axes), default=0)
    if longest < _WORTH_VECTORS or x.size == 0:
        return None
    if x.dtype in _FLOATS and name == "argmax":
        return partial(_argmax, axes=axes, dtype=eqn.params["index_dtype"])
    if x.dtype in _FLOATS and name == "reduce_max":
        return partial(_maximum, axes=axes)
    if name == "argmax" or longest < ROLLABLE.start:
        return None
    if x.dtype in _FLOATS and x.size > LARGEST_REDUCTION:
        return partial(_in_slices, name, axes=axes)
    return (
        partial(_folded, name, axes=axes)
        if x.dtype.kind in "bi" or x.dtype in _FLOATS
        else None
    )


def _product_rule(eqn: Any) -> Rule | None:
    dimensions, dtype = eqn.params["dimension_numbers"], eqn.outvars[0].aval.dtype
    if is_small_product(eqn):
        return partial(_multiply_and_add, dimensions=dimensions, dtype=dtype)
    ((summed, _), (batch, _)), (a, b) = dimensions, (v.aval for v in eqn.invars)
    has_vector = min(a.ndim, b.ndim) == len(summed) + len(batch)
    long = any(a.shape[axis] > _LONGEST_RUN for axis in summed)
    if has_vector and long and a.dtype == b.dtype == dtype and dtype in _FLOATS:
        return partial(_times_vector, dimensions=dimensions)
    return None


def _rule(eqn: Any, native: bool) -> Rule | None:
    name = eqn.primitive.name
    if name == "dot_general":
        return _product_rule(eqn)
    # Outside a native loop, each further operation costs a dispatch.
    if name in (*_REDUCTIONS, "argmax"):
        large = size_of(eqn.invars[0]) > LARGEST_REDUCTION
        return _reduction_rule(eqn) if native or large else None
    if name in _COSTLY and native:
        out = eqn.outvars[0].aval
        short = out.size >= _WORTH_VECTORS and out.shape[-1] < ROLLABLE.stop
        short = short and (out.size < ROLLABLE.stop or out.shape[-1] > 1)
        if short and all(v.aval.dtype in _FLOATS for v in eqn.invars):
            function = partial(eqn.primitive.bind, **eqn.params)
            return partial(_in_one_loop, function=function, shape=out.shape)
    return None


def _batch(_: Any, args: Any, dims: Any, rule: Rule, out: Any) -> tuple[Any, int]:
    """An outer level of a batch may yet tile the loop that holds it."""
    return jax.vmap(rule, tuple(dims))(*args), 0


_rewritten_p = primitive_of(
    "optsolve_rewritten", lambda *xs, rule, out: rule(*xs), lambda *_, rule, out: out
)
define_batching(_rewritten_p, _batch)


def vectorised(eqn: Any, native: bool) -> core.JaxprEqn:
    """`native` says whether `eqn` is in a loop that becomes one function."""
    rule = _rule(eqn, native)
    if rule is None:
        return eqn
    params = {"rule": rule, "out": eqn.outvars[0].aval}
    return eqn.replace(primitive=_rewritten_p, params=params)
