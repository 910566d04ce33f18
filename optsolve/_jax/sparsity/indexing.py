"""Rules for gathers, scatters and dynamic slices, which all address windows.

With constant indices they are exact. An unknown index may point anywhere along its
axis, so that axis is mixed and the index is then taken to be zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from optsolve._jax.sparsity import patterns
from optsolve._jax.sparsity.patterns import NOWHERE, Pattern, Shape, positions
from optsolve._jax.sparsity.values import Value, shape_of


def pad(x: np.ndarray, fill: np.ndarray | int, config: Sequence[Shape]) -> np.ndarray:
    """`lax.pad` in NumPy: `config` holds (low, high, interior) for each axis."""
    for axis, (low, high, interior) in enumerate(config):
        size = x.shape[axis]
        length = max(low + high + size + max(size - 1, 0) * interior, 0)
        places = low + np.arange(size) * (interior + 1)
        inside = (places >= 0) & (places < length)
        padded = np.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), fill)
        np.moveaxis(padded, axis, 0)[places[inside]] = np.moveaxis(x, axis, 0)[inside]
        x = padded
    return x


def pad_window_operand(
    rows: np.ndarray, padding: Sequence[Shape], dilation: Shape
) -> np.ndarray:
    config = [(*ends, gap - 1) for ends, gap in zip(padding, dilation, strict=True)]
    return pad(rows, NOWHERE, config)


@dataclass(frozen=True)
class _Windows:
    rows: np.ndarray  # The operand's row for each element of the windows.
    unknown_axes: Sequence[int]  # The operand's axes along which the windows may move.
    may_be_dropped: bool


def _locate(
    operand_shape: Shape,
    windows_shape: Shape,
    indices: Value,
    dimension_numbers: Sequence[Shape],
    clip: bool,
) -> _Windows:
    # Gather's and scatter's dimension numbers hold the same fields in the same order.
    window_axes, collapsed, indexed, operand_batch, index_batch = dimension_numbers
    grid = np.indices(windows_shape, sparse=True)
    batch_grid = [line for axis, line in enumerate(grid) if axis not in window_axes]
    coordinates: list[np.ndarray | int] = [0] * len(operand_shape)
    window_sizes = [1] * len(operand_shape)
    sliced = [
        i for i in range(len(operand_shape)) if i not in (*collapsed, *operand_batch)
    ]
    for axis, window_axis in zip(sliced, window_axes, strict=True):
        coordinates[axis] = grid[window_axis]
        window_sizes[axis] = windows_shape[window_axis]
    for axis, index_axis in zip(operand_batch, index_batch, strict=True):
        coordinates[axis] = batch_grid[index_axis]

    starts, inside = indices.constant(), np.True_
    if starts is not None:
        for component, axis in enumerate(indexed):
            start = starts[(*batch_grid, component)].astype(np.int64)
            clipped = np.clip(start, 0, operand_shape[axis] - window_sizes[axis])
            coordinates[axis] = coordinates[axis] + clipped
            if not clip:
                inside = inside & (start == clipped)
    rows = np.where(inside, positions(operand_shape)[tuple(coordinates)], NOWHERE)
    movable = [axis for axis in indexed if window_sizes[axis] < operand_shape[axis]]
    return _Windows(
        np.broadcast_to(rows, windows_shape),
        unknown_axes=movable if starts is None else (),
        may_be_dropped=starts is None and not clip,
    )


def _locate_slice(shape: Shape, sizes: Shape, starts: Sequence[Value]) -> _Windows:
    slices, unknown_axes = [], []
    for axis, (length, size) in enumerate(zip(shape, sizes, strict=True)):
        start = starts[axis].constant() if size < length else 0
        if start is None:
            unknown_axes.append(axis)
        first = 0 if start is None else min(max(int(start), 0), length - size)
        slices.append(slice(first, first + size))
    return _Windows(positions(shape)[tuple(slices)], unknown_axes, may_be_dropped=False)


def _read(operand: Value, windows: _Windows) -> Pattern:
    assert operand.pattern is not None
    if not windows.unknown_axes:
        return patterns.take(operand.pattern, windows.rows)
    groups, num_groups = patterns.groups_along(operand.shape, windows.unknown_axes)
    merged = patterns.merge(operand.pattern, groups, num_groups)
    return patterns.take(merged, groups.ravel()[windows.rows])


def _write(
    operand: Value, update: Value, windows: _Windows, overwrites: bool
) -> Pattern | None:
    kept, written = operand.pattern, None
    is_certain = not (windows.unknown_axes or windows.may_be_dropped)
    if kept is not None and overwrites and is_certain:
        rows = np.arange(operand.size)
        rows[windows.rows[windows.rows != NOWHERE]] = NOWHERE
        kept = patterns.take(kept, rows)
    if update.pattern is not None:
        written = patterns.merge(update.pattern, windows.rows, operand.size)
        if windows.unknown_axes:
            written = patterns.mix(written, operand.shape, windows.unknown_axes)
    return patterns.union([kept, written])


def _gather(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Pattern | None]:
    operand, indices = inputs
    shape, numbers = shape_of(eqn.outvars[0].aval), eqn.params["dimension_numbers"]
    clip = eqn.params["mode"] != GatherScatterMode.FILL_OR_DROP
    return [_read(operand, _locate(operand.shape, shape, indices, numbers, clip))]


def _scatter(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Pattern | None]:
    operand, indices, update = inputs
    numbers = eqn.params["dimension_numbers"]
    clip = eqn.params["mode"] == GatherScatterMode.CLIP
    windows = _locate(operand.shape, update.shape, indices, numbers, clip)
    overwrites = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is None
    return [_write(operand, update, windows, overwrites)]


def _dynamic_slice(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Pattern | None]:
    operand, *starts = inputs
    windows = _locate_slice(operand.shape, eqn.params["slice_sizes"], starts)
    return [_read(operand, windows)]


def _dynamic_update(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Pattern | None]:
    operand, update, *starts = inputs
    windows = _locate_slice(operand.shape, update.shape, starts)
    return [_write(operand, update, windows, overwrites=True)]


RULES = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "scatter": _scatter,
    **{
        f"scatter{separator}{kind}": _scatter
        for kind in ("add", "sub", "mul", "min", "max")
        for separator in "-_"
    },
}
