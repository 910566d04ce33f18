"""Algebra on patterns: boolean matrices with one row per element of an array.

Row `i` lists the unknowns on which element `i` (in C order) has a derivative.
Patterns are shared between values, so none is ever changed in place.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

Pattern = sparse.csr_array
Shape = tuple[int, ...]

MAX_ENTRIES = 50_000_000
NOWHERE = -1
# Past these, a loop gets a coarser pattern that is quicker to find.
_MAX_SINGLE_STEPS = 256
_MAX_PRODUCTS = 200_000_000


class TooDenseError(Exception):
    """A pattern would hold more than `MAX_ENTRIES` entries."""


def check_size(num_entries: int | np.integer) -> None:
    if num_entries > MAX_ENTRIES:
        raise TooDenseError


def height(pattern: Pattern) -> int:
    return len(pattern.indptr) - 1


def width(pattern: Pattern) -> int:
    return cast(Shape, pattern.shape)[1]


def empty(num_rows: int, num_columns: int) -> Pattern:
    return Pattern((num_rows, num_columns), dtype=bool)


def identity(size: int) -> Pattern:
    return Pattern(sparse.eye_array(size, format="csr"), dtype=bool)


def positions(shape: Shape) -> np.ndarray:
    """Each element's row number, laid out as the array is."""
    return np.arange(math.prod(shape)).reshape(shape)


def links(targets: np.ndarray, sources: np.ndarray, shape: Shape) -> Pattern:
    """The matrix with entries at (target, source), less the pairs with `NOWHERE`."""
    check_size(np.broadcast(targets, sources).size)
    targets, sources = np.broadcast_arrays(targets, sources)
    valid = (targets != NOWHERE) & (sources != NOWHERE)
    entries = np.ones(np.count_nonzero(valid), bool)
    return Pattern((entries, (targets[valid], sources[valid])), shape=shape)


def union(patterns: Iterable[Pattern | None]) -> Pattern | None:
    total = None
    for pattern in patterns:
        if pattern is not None and pattern is not total:
            total = pattern if total is None else cast(Pattern, total + pattern)
            check_size(total.nnz)
    return total


def stack(patterns: Sequence[Pattern]) -> Pattern:
    if len(patterns) == 1:
        return patterns[0]
    check_size(sum(pattern.nnz for pattern in patterns))
    return Pattern(sparse.vstack(patterns, format="csr"))


def take(pattern: Pattern, rows: np.ndarray) -> Pattern:
    """The given rows, with an empty one for each `NOWHERE`."""
    rows = np.ravel(rows)
    # NOWHERE is -1, so it picks this extra empty row.
    starts = np.append(pattern.indptr, pattern.indptr[-1])
    check_size(np.diff(starts)[rows].sum(dtype=np.int64))
    shape = (height(pattern) + 1, width(pattern))
    return Pattern((pattern.data, pattern.indices, starts), shape=shape)[rows]


def compose(outer: Pattern, inner: Pattern) -> Pattern:
    """The chain rule: the boolean product `outer @ inner`."""
    row_bounds = np.minimum(outer @ _row_sizes(inner), width(inner))
    if row_bounds.sum() <= MAX_ENTRIES:
        return outer @ inner
    # The bound ignores overlap, so count the true size in blocks that fit in memory.
    block_of_row = np.cumsum(row_bounds) // max(MAX_ENTRIES // 4, 1)
    edges = [0, *(np.flatnonzero(np.diff(block_of_row)) + 1), height(outer)]
    blocks: list[Pattern] = []
    for start, stop in pairwise(edges):
        blocks.append(outer[start:stop] @ inner)
        check_size(sum(block.nnz for block in blocks))
    return stack(blocks)


def merge(pattern: Pattern, groups: np.ndarray, num_groups: int) -> Pattern:
    """Row `g` is the union of the rows `i` with `groups[i] == g`."""
    size = height(pattern)
    return compose(links(groups.ravel(), np.arange(size), (num_groups, size)), pattern)


def groups_along(shape: Shape, axes: Iterable[int]) -> tuple[np.ndarray, int]:
    """Number the elements, alike where they differ only along `axes`."""
    axes = set(axes)
    kept = positions(tuple(1 if i in axes else n for i, n in enumerate(shape)))
    return np.broadcast_to(kept, shape), kept.size


def mix(pattern: Pattern, shape: Shape, axes: Iterable[int]) -> Pattern:
    """Each element takes on the dependence of all those along `axes`."""
    groups, num_groups = groups_along(shape, axes)
    return take(merge(pattern, groups, num_groups), groups)


def spread(step: Pattern, start: Pattern, max_steps: int | None) -> Pattern:
    """Cover `step^k @ start` for every `k` up to `max_steps`, or without limit."""
    if max_steps is None or max_steps > _MAX_SINGLE_STEPS:
        return _spread_without_limit(step, start)
    step = step + identity(height(step))
    for _ in range(max_steps):
        previous, start = start, compose(step, start)
        if start.nnz == previous.nnz:
            break
    return start


def _spread_without_limit(step: Pattern, start: Pattern) -> Pattern:
    # Elements on a cycle end up alike. Merging them first settles a stencil at once,
    # where stepping would take as many passes as the grid is wide.
    num_groups, groups = csgraph.connected_components(step, connection="strong")
    entries = step.tocoo()
    jump = links(groups[entries.row], groups[entries.col], (num_groups, num_groups))
    jump = jump + identity(num_groups)
    reached = merge(start, groups, num_groups)
    while (jump @ (_row_sizes(jump) + _row_sizes(reached))).sum() < _MAX_PRODUCTS:
        previous, reached = reached, compose(jump, reached)
        if reached.nnz == previous.nnz:
            return take(reached, groups)
        jump = compose(jump, jump)
    # Long one-way chains are nearly dense anyway: forget their direction.
    num_groups, groups = csgraph.connected_components(step, connection="weak")
    return take(merge(start, groups, num_groups), groups)


def _row_sizes(pattern: Pattern) -> np.ndarray:
    return np.diff(pattern.indptr).astype(np.int64)
