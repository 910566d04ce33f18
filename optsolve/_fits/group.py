"""`group`: from a long table to a row for each individual."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from optsolve._api.arrays import as_array, refuse_reordered
from optsolve._jax.closure import is_tracer

_MOST_CELLS = 2**28  # in a padded column: 2 GiB in float64


def _column(given: Any, name: Hashable) -> np.ndarray:
    if any(map(is_tracer, jax.tree.leaves(given))):
        raise TypeError(
            "`group` makes shapes from values, so it cannot be traced. Call it before "
            "`jit` or `vmap`, and pass on its arrays."
        )
    array = np.asanyarray(given)
    if isinstance(given, list | tuple) and array.dtype.kind == "U":
        # NumPy would spell out a NaN or a number that stands among text.
        as_given = np.array(given, object)
        array = array if all(isinstance(x, str) for x in as_given.flat) else as_given
    if array.ndim == 0:
        raise ValueError(f"`table[{name!r}]` must be a column, but is {given!r}.")
    return array


def _columns(table: Any) -> dict[Hashable, np.ndarray]:
    if hasattr(table, "keys"):
        names = table.keys()
    else:  # a Polars frame, or a structured array
        dtype = getattr(table, "dtype", None)
        names = getattr(table, "columns", getattr(dtype, "names", None))
    if names is None:
        raise TypeError(
            "`table` must be a mapping of columns, or a pandas or Polars frame, but is "
            f"a `{type(table).__name__}`."
        )
    given = {name: table[name] for name in names}
    refuse_reordered([x for x in given.values() if hasattr(x, "__array__")], "`table`")
    columns = {name: _column(x, name) for name, x in given.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of `table` differ in length: {lengths}.")
    return columns


def _is_missing(key: Any) -> bool:
    return key is None or type(key).__name__ == "NAType" or key != key


def _numbered(keys: np.ndarray, by: Hashable) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, in order of first appearance, and each group's first row."""
    if keys.ndim != 1:
        raise ValueError(f"`table[{by!r}]` must hold one key a row, not {keys.shape}.")
    numbers: dict[Any, int] = {}
    groups = np.array([numbers.setdefault(k, len(numbers)) for k in keys.tolist()], int)
    first = np.unique(groups, return_index=True)[1]
    for key, row in zip(numbers, first, strict=True):
        if _is_missing(key):
            raise ValueError(
                f"`table[{by!r}]` is missing in row {row}, which then belongs to no "
                "group. Fill it in, or drop such rows first."
            )
    return groups, first


def _numbers_if_possible(column: np.ndarray) -> np.ndarray:
    try:
        return as_array(column, "")
    except TypeError:  # text and dates are refused only if a fit is given them
        return column


def group(
    table: Any, by: Hashable
) -> tuple[np.ndarray, dict[Any, np.ndarray], np.ndarray]:
    """Pad a long table to a row for each value of its column `by`.

    Returns `(keys, columns, mask)`. `keys` has the values of `by`, in order of first
    appearance. `columns` is a dict of the other columns, each with a row for each key
    that keeps the table's order. `mask` is true at the table's own rows.

    A short row is padded with its last entry, so types are kept, sorted times stay
    sorted, and a model is defined at the padding. A missing number is NaN, and `mask`
    is still true there: to leave it out, pass `mask & ~np.isnan(y)` to a fit.

    Args:
        table: A mapping of columns, or a pandas or Polars frame. Rows of different
            individuals may come in any order.
        by: The name of the column that says whose row it is.
    """
    columns = _columns(table)
    if not isinstance(by, Hashable) or by not in columns:
        raise ValueError(
            f"`by` must name one column of `table`, which has {list(columns)}, but got "
            f"{by!r}."
        )
    keys = columns.pop(by)
    groups, first = _numbered(keys, by)
    sizes = np.bincount(groups)
    longest = sizes.max(initial=0)
    if len(sizes) * int(longest) > _MOST_CELLS:
        raise ValueError(
            f"Padding {len(sizes):,} groups to the {longest:,} rows of the largest is "
            f"over the limit of {_MOST_CELLS:,} cells. Group the large ones separately."
        )
    place = np.arange(longest)[None]
    starts = (np.cumsum(sizes) - sizes)[:, None]
    order = np.argsort(groups, kind="stable")
    rows = order[starts + np.minimum(place, sizes[:, None] - 1)]
    padded = {name: _numbers_if_possible(x)[rows] for name, x in columns.items()}
    return np.asarray(keys[first]), padded, place < sizes[:, None]
