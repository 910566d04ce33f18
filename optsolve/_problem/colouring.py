"""Group the columns of a Jacobian so that one JVP recovers a whole group."""

from typing import Any

import numpy as np
from scipy import sparse


def colour_columns(pattern: Any) -> np.ndarray:
    """Colours `0..k-1`, one per column, such that no row holds a colour twice.

    `pattern` is a SciPy sparse or a dense matrix; only its non-zeros count.
    """
    columns = sparse.csc_array(pattern, dtype=bool, copy=True)
    columns.eliminate_zeros()
    columns.sum_duplicates()
    num_columns = len(columns.indptr) - 1
    fewest_possible = np.bincount(columns.indices, minlength=1).max()
    natural_order = np.arange(num_columns)
    if fewest_possible == num_columns:
        return natural_order

    # The natural order suits bands and grids; fullest first suits irregular meshes.
    colours = _colour_greedily(columns, natural_order)
    if colours.max() >= fewest_possible:
        fullest_first = np.argsort(-np.diff(columns.indptr), kind="stable")
        colours = min(colours, _colour_greedily(columns, fullest_first), key=np.max)
    return colours


def _colour_greedily(columns: sparse.csc_array, order: np.ndarray) -> np.ndarray:
    # A bit set of colours per row avoids forming the graph of conflicting columns.
    starts: list[int] = np.ravel(columns.indptr).tolist()
    all_rows: list[int] = np.ravel(columns.indices).tolist()
    colours_in_row = [0] * (int(columns.indices.max(initial=0)) + 1)
    colours = [0] * len(order)
    for column in order.tolist():
        rows = all_rows[starts[column] : starts[column + 1]]
        taken = 0
        for row in rows:
            taken |= colours_in_row[row]
        lowest_free = ~taken & (taken + 1)
        for row in rows:
            colours_in_row[row] |= lowest_free
        colours[column] = lowest_free.bit_length() - 1
    return np.array(colours, dtype=int)
