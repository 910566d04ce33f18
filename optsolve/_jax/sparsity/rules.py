"""How each first-order primitive passes dependence from its inputs to its outputs.

A rule is called only when some input has a pattern.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from optsolve._jax.sparsity import indexing, patterns
from optsolve._jax.sparsity.patterns import NOWHERE, Pattern, Shape, positions
from optsolve._jax.sparsity.values import Value, has_derivative, shape_of, size_of

Outputs = Sequence[Pattern | None]
Rule = Callable[[JaxprEqn, Sequence[Value]], Outputs]


def all_to_all(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    """Safe for any primitive: every output depends on every input."""
    everything = patterns.union(
        patterns.merge(value.pattern, np.zeros(value.size, int), 1)
        for value in inputs
        if value.pattern is not None
    )
    return [
        patterns.take(everything, np.zeros(size_of(var.aval), int))
        if everything is not None and has_derivative(var.aval)
        else None
        for var in eqn.outvars
    ]


def _output_shape(eqn: JaxprEqn) -> Shape:
    return shape_of(eqn.outvars[0].aval)


def _broadcast(
    value: Value, shape: Shape, where: np.ndarray | None = None
) -> Pattern | None:
    if value.pattern is None:
        return None
    if where is not None and not where.all():
        rows = np.where(where, positions(value.shape), NOWHERE)
    elif value.shape != shape:
        rows = positions(value.shape)
    else:
        return value.pattern
    return patterns.take(value.pattern, np.broadcast_to(rows, shape))


def _nonzeros(value: Value) -> np.ndarray | None:
    constant = value.constant()
    return None if constant is None else constant != 0


def _unchanged(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    return [value.pattern for value in inputs[: len(eqn.outvars)]]


def _elementwise(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    return [patterns.union(_broadcast(value, _output_shape(eqn)) for value in inputs)]


def _multiply(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    terms = (
        _broadcast(value, _output_shape(eqn), _nonzeros(other))
        for value, other in (inputs, inputs[::-1])
        if value.pattern is not None
    )
    return [patterns.union(terms)]


def _select(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    which, cases = inputs[0].constant(), inputs[1:]
    if which is None or np.any((which < 0) | (which >= len(cases))):
        return _elementwise(eqn, cases)
    shape = _output_shape(eqn)
    chosen = (_broadcast(case, shape, which == i) for i, case in enumerate(cases))
    return [patterns.union(chosen)]


def _rearrangement(move: Callable[..., Any]) -> Rule:
    """The rule of a primitive that only moves elements: move their row numbers."""

    def rule(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
        active, rows, offset = [], [], 0
        for value in inputs:
            if value.pattern is None:
                rows.append(np.full(value.shape, NOWHERE))
            else:
                active.append(value.pattern)
                rows.append(positions(value.shape) + offset)
                offset += value.size
        moved, stacked = move(eqn.params, *rows), patterns.stack(active)
        pieces = moved if eqn.primitive.multiple_results else [moved]
        return [patterns.take(stacked, piece) for piece in pieces]

    return rule


def _broadcast_in_dim(params: dict[str, Any], x: np.ndarray) -> np.ndarray:
    axes = params["broadcast_dimensions"]
    new_axes = tuple(i for i in range(len(params["shape"])) if i not in axes)
    x = np.expand_dims(x.transpose(np.argsort(axes)), new_axes)
    return np.broadcast_to(x, params["shape"])


def _slice(params: dict[str, Any], x: np.ndarray) -> np.ndarray:
    strides = params["strides"] or (1,) * x.ndim
    bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    return x[tuple(slice(*bound) for bound in bounds)]


def _split(params: dict[str, Any], x: np.ndarray) -> list[np.ndarray]:
    return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])


def _reshape(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    if eqn.params["dimensions"] is None:
        return _unchanged(eqn, inputs)
    return _rearrangement(lambda p, x: x.transpose(p["dimensions"]))(eqn, inputs)


def _reduce(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    (value,) = inputs
    assert value.pattern is not None
    groups, num_groups = patterns.groups_along(value.shape, eqn.params["axes"])
    return [patterns.merge(value.pattern, groups, num_groups)]


def _cumulative(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    (value,) = inputs
    assert value.pattern is not None
    lines = np.moveaxis(positions(value.shape), eqn.params["axis"], 0)
    if eqn.params["reverse"]:
        lines = lines[::-1]
    patterns.check_size(value.size * (len(lines) + 1) // 2)
    later, earlier = np.tril_indices(len(lines))
    local = patterns.links(lines[later], lines[earlier], (value.size, value.size))
    return [patterns.compose(local, value.pattern)]


def _sort(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    axes = [eqn.params["dimension"]]
    return [
        None if v.pattern is None else patterns.mix(v.pattern, v.shape, axes)
        for v in inputs
    ]


def _fft(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    (value,) = inputs
    assert value.pattern is not None
    rank = len(value.shape)
    axes = range(rank - len(eqn.params["fft_lengths"]), rank)
    merged = patterns.merge(value.pattern, *patterns.groups_along(value.shape, axes))
    return [patterns.take(merged, patterns.groups_along(_output_shape(eqn), axes)[0])]


def _dot_general(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    contracted, batch = eqn.params["dimension_numbers"]

    def as_matrices(array: np.ndarray, side: int) -> np.ndarray:
        free = [
            i for i in range(array.ndim) if i not in (*batch[side], *contracted[side])
        ]
        roles = (batch[side], free, contracted[side])
        sizes = [math.prod(array.shape[i] for i in axes) for axes in roles]
        return array.transpose([i for axes in roles for i in axes]).reshape(sizes)

    rows = [as_matrices(positions(v.shape), side) for side, v in enumerate(inputs)]
    output = positions((*rows[0].shape[:2], rows[1].shape[1]))
    terms = []
    for side, value in enumerate(inputs):
        if value.pattern is None:
            continue
        # Axes: batch, this side's free axis, the other side's.
        targets = output.swapaxes(1, 2) if side else output
        nonzeros = _nonzeros(inputs[1 - side])
        if nonzeros is None or nonzeros.all():
            lines = positions(targets.shape[:2])[..., None]
            local = patterns.links(lines, rows[side], (lines.size, value.size))
            lines = np.broadcast_to(lines, targets.shape)
            merged = patterns.compose(local, value.pattern)
            terms.append(patterns.take(merged, lines.swapaxes(1, 2) if side else lines))
        else:
            b, free, k = np.nonzero(as_matrices(nonzeros, 1 - side))
            patterns.check_size(len(b) * targets.shape[1])
            local = patterns.links(
                targets[b, :, free], rows[side][b, :, k], (output.size, value.size)
            )
            terms.append(patterns.compose(local, value.pattern))
    return [patterns.union(terms)]


def _sparse_dot(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    """A BCOO or BCSR matrix with constant indices times a vector or a matrix."""
    data, *structure, dense = inputs
    (matrix_axes, dense_axes), (batch_axes, _) = eqn.params["dimension_numbers"]
    matrix_shape = eqn.params["lhs_spinfo"].shape
    is_plain = len(data.shape) == len(matrix_axes) == 1 and len(matrix_shape) == 2
    arrays = [array for value in structure if (array := value.constant()) is not None]
    if batch_axes or not is_plain or len(arrays) < len(structure):
        return all_to_all(eqn, inputs)
    if len(arrays) == 2:
        rows = np.searchsorted(arrays[1], np.arange(data.size), side="right") - 1
        indices = np.stack([rows, arrays[0]], axis=1)
    else:
        (indices,) = arrays
    # Entries that are out of bounds are padding.
    (entries,) = np.nonzero(np.all(indices < matrix_shape, axis=1))
    output = positions(_output_shape(eqn))
    targets = output[indices[entries, 1 - matrix_axes[0]]]
    lines = np.moveaxis(positions(dense.shape), dense_axes[0], 0)
    factors = (
        (data, entries.reshape(-1, *[1] * (output.ndim - 1))),
        (dense, lines[indices[entries, matrix_axes[0]]]),
    )
    terms = (
        patterns.compose(patterns.links(targets, at, (output.size, v.size)), v.pattern)
        for v, at in factors
        if v.pattern is not None
    )
    return [patterns.union(terms)]


def _convolve(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    params, (image, kernel) = eqn.params, inputs
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    output = positions(_output_shape(eqn)).transpose(output_axes)
    weights = positions(kernel.shape).transpose(kernel_axes)
    batch_size, num_features = output.shape[:2]
    rank = output.ndim - 2

    # Only the weights that may be non-zero, one per entry of the leading axis.
    nonzeros = _nonzeros(kernel)
    used = np.ones(weights.shape, bool) if nonzeros is None else nonzeros.flat[weights]
    feature, channel, *taps = (i.reshape(-1, *[1] * (rank + 1)) for i in used.nonzero())
    patterns.check_size(feature.size * batch_size * math.prod(output.shape[2:]))
    batch, *places = np.indices((batch_size, *output.shape[2:]), sparse=True)
    targets = output[(batch, feature, *places)]

    padded = indexing.pad_window_operand(
        positions(image.shape).transpose(image_axes),
        ((0, 0), (0, 0), *params["padding"]),
        (1, 1, *params["lhs_dilation"]),
    )
    batch_group = feature * params["batch_group_count"] // num_features
    feature_group = feature * params["feature_group_count"] // num_features
    steps = zip(
        places, params["window_strides"], taps, params["rhs_dilation"], strict=True
    )
    pixels = padded[
        (
            batch_group * batch_size + batch,
            feature_group * weights.shape[1] + channel,
            *(place * stride + tap * gap for place, stride, tap, gap in steps),
        )
    ]

    terms = []
    if image.pattern is not None:
        local = patterns.links(targets, pixels, (output.size, image.size))
        terms.append(patterns.compose(local, image.pattern))
    if kernel.pattern is not None:
        lit = pixels != NOWHERE
        if (nonzeros := _nonzeros(image)) is not None:
            lit &= np.append(nonzeros, False)[pixels]
        sources = np.where(lit, weights[(feature, channel, *taps)], NOWHERE)
        local = patterns.links(targets, sources, (output.size, kernel.size))
        terms.append(patterns.compose(local, kernel.pattern))
    return [patterns.union(terms)]


def _reduce_window(eqn: JaxprEqn, inputs: Sequence[Value]) -> Outputs:
    params, (value,) = eqn.params, inputs
    assert value.pattern is not None
    output, window = positions(_output_shape(eqn)), params["window_dimensions"]
    patterns.check_size(output.size * math.prod(window))
    padded = indexing.pad_window_operand(
        positions(value.shape), params["padding"], params["base_dilation"]
    )
    grid = np.indices((*window, *output.shape), sparse=True)
    taps, places = grid[: output.ndim], grid[output.ndim :]
    steps = zip(
        places, params["window_strides"], taps, params["window_dilation"], strict=True
    )
    sources = padded[
        tuple(place * stride + tap * gap for place, stride, tap, gap in steps)
    ]
    local = patterns.links(output, sources, (output.size, value.size))
    return [patterns.compose(local, value.pattern)]


_ELEMENTWISE = """
    abs acos acosh acospi add add_any asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt clamp complex conj convert_element_type cos cosh cospi
    digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 fma fmuladd igamma igamma_grad_a
    igammac imag integer_pow lgamma log log1p log2 log2p1 logistic max min neg nextafter
    one_minus_square polygamma polynomial pow real reduce_precision
    regularized_incomplete_beta rem rsqrt select_if_vmap sign sin sinh sinpi sqrt square
    sub tan tanh tanpi zeta
"""
# These hand back their inputs as they are, so constants pass through them too.
_IDENTITIES = """
    copy device_put layout_constraint name nonbatchable nondifferentiable_backward
    optimization_barrier pvary reshard sharding_constraint stage stop_gradient
"""
IDENTITIES = frozenset(_IDENTITIES.split())

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_prod", "reduce_sum"), _reduce),
    **dict.fromkeys(
        ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), _cumulative
    ),
    **dict.fromkeys(
        ("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _reduce_window
    ),
    **dict.fromkeys(("ceil", "floor", "round"), lambda eqn, inputs: [None]),
    **indexing.RULES,
    "bcoo_dot_general": _sparse_dot,
    "bcsr_dot_general": _sparse_dot,
    "broadcast_in_dim": _rearrangement(_broadcast_in_dim),
    "concatenate": _rearrangement(lambda p, *xs: np.concatenate(xs, p["dimension"])),
    "conv_general_dilated": _convolve,
    "dot_general": _dot_general,
    "fft": _fft,
    "mul": _multiply,
    "optsolve_times": _multiply,
    "pad": _rearrangement(lambda p, x, v: indexing.pad(x, v, p["padding_config"])),
    "reshape": _reshape,
    "rev": _rearrangement(lambda p, x: np.flip(x, p["dimensions"])),
    "select_n": _select,
    "slice": _rearrangement(_slice),
    "sort": _sort,
    "split": _rearrangement(_split),
    "squeeze": _unchanged,
    "stack": _rearrangement(lambda p, *xs: np.stack(xs, p["axis"])),
    "tile": _rearrangement(lambda p, x: np.tile(x, p["reps"])),
    "transpose": _rearrangement(lambda p, x: x.transpose(p["permutation"])),
    "unstack": _rearrangement(lambda p, x: np.moveaxis(x, p["axis"], 0)),
}
