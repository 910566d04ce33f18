"""Data as people hold it, turned into arrays that JAX takes without loss."""

import datetime
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from optsolve._jax.jaxprs import marked_equations

_DATES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
# What can leave the range of an integer, or go below zero in an unsigned one.
_WRAPS = frozenset(
    {"add", "sub", "neg", "mul", "pow", "integer_pow", "square", "dot_general"}
    | {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "scatter-add"}
)
# Each try traces the function, and one with a mistake of its own fails them all.
_MOST_TRIES = 16


def is_date(x: Any) -> bool:
    return isinstance(x, _DATES)


def _refuse_dates(argument: str) -> None:
    raise TypeError(
        f"{argument} holds dates or durations, and has no unit to count them in. "
        'Convert them to numbers, as with `(t - t.min()) / np.timedelta64(1, "h")`.'
    )


def _from_objects(array: np.ndarray, argument: str) -> np.ndarray:
    """Columns with gaps, or of mixed or decimal types, hold Python objects."""
    items = array.ravel().tolist()
    if any(map(is_date, items)):
        _refuse_dates(argument)
    if items and all(isinstance(x, bool | np.bool_) for x in items):
        return array.astype(bool)

    def number(x: Any) -> float:
        if x is None or type(x).__name__ == "NAType":  # pandas's, which has no float
            return np.nan
        if isinstance(x, str | bytes) or not hasattr(x, "__float__"):
            raise TypeError(
                f"{argument} must hold numbers, but holds {x!r}. Parse text with "
                "`pandas.to_numeric`, or number its categories with `pandas.factorize`."
                " If it marks a gap, pass it to `pandas.read_csv` in `na_values`."
            )
        return float(x)

    return np.array(list(map(number, items))).reshape(array.shape)


def _overflows(array: np.ndarray) -> bool:
    """Whether JAX, which has 32 bits by default, would wrap these integers around."""
    held = jax.dtypes.canonicalize_dtype(array.dtype)
    return held != array.dtype and bool((array.astype(held) != array).any())


def as_array(x: Any, argument: str) -> Any:
    """`x` as a NumPy or JAX array if it has an array protocol, and otherwise as it is.

    What is missing or masked becomes NaN.
    """
    if isinstance(x, jax.Array | type) or callable(x):
        return x
    if hasattr(x, "__jax_array__"):
        return x.__jax_array__()
    if not hasattr(x, "__array__") or isinstance(x, str):
        return x
    array = np.asarray(x)
    if array.dtype.kind in "Mm":
        _refuse_dates(argument)
    if np.ma.isMaskedArray(x) and x.mask.any():
        array = np.where(x.mask, np.nan, array)
    if array.dtype.kind in "OUST":
        array = _from_objects(array, argument)
    if array.dtype.kind in "iu" and _overflows(array):
        return array.astype(float)
    return array if array.dtype.isnative else array.astype(array.dtype.type)


def refuse_reordered(tree: PyTree, arguments: str) -> None:
    """Rows are paired by position. That is a mistake if their labels say otherwise."""
    labels: list[Any] = [getattr(x, "index", None) for x in jax.tree.leaves(tree)]
    indexes = {id(x): x for x in labels if hasattr(x, "equals")}.values()
    for one, other in itertools.combinations(indexes, 2):
        alike = len(one) == len(other) and not one.equals(other)
        if alike and Counter(one) == Counter(other):
            raise ValueError(
                f"Columns in {arguments} have the same row labels in different orders. "
                "Take them from one table, or align them with `a.loc[b.index]`. To "
                "pair rows by position, pass `.to_numpy()`."
            )


def as_arrays(tree: PyTree, argument: str) -> PyTree:
    refuse_reordered(tree, argument)
    return jax.tree.map(lambda x: as_array(x, argument), tree)


def from_nested(x: Any) -> Array:
    """`jnp.asarray`, for Python integers of any size too."""
    try:
        return jnp.asarray(x)
    except OverflowError:
        return jnp.asarray(x, float)


def weakly_typed(array: Any, kind: type) -> Array:
    """Like a Python number, the result takes the precision of whatever it meets."""
    weak = jnp.full(array.shape, kind(0))
    return weak.at[...].set(array.astype(weak.dtype))


def is_integer(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, np.integer)


def _may_lose_digits(jaxpr: core.Jaxpr, marks: list[bool]) -> bool:
    """Whether it does arithmetic on marked integers, or rounds floats to integers."""
    walk = marked_equations(jaxpr, marks, lambda _, out: is_integer(out.aval))
    for eqn, marked in walk:
        if not eqn.outvars or not is_integer(eqn.outvars[0].aval):
            continue
        if eqn.primitive.name in _WRAPS and any(marked):
            return True
        if eqn.primitive.name == "convert_element_type":  # as in `full_like(x, 0.5)`
            source: Any = eqn.invars[0].aval
            if jnp.issubdtype(source.dtype, np.floating):
                return True
    return False


def with_floats(use: Callable[[PyTree], PyTree], data: PyTree) -> PyTree:
    """`data`, with floats for each integer array that `use(data)` computes with.

    Only `use` knows which integers are measurements and which are indices, counts or
    keys, so it is asked: an array stays as it is if `use` cannot be traced with floats
    in its place, or if that changes the types of what `use` returns.
    """
    leaves, treedef = jax.tree.flatten(data)
    places = [i for i, x in enumerate(leaves) if eqx.is_array(x) and is_integer(x)]
    if not places:
        return data

    def rebuilt(integers: list[Any], floats: Sequence[int]) -> PyTree:
        given = dict(enumerate(leaves)) | dict(zip(places, integers, strict=True))
        given |= {i: weakly_typed(given[i], float) for i in floats}
        return treedef.unflatten(given.values())

    def traced(floats: Sequence[int]) -> Any:
        arrays = lambda xs: eqx.filter(use(rebuilt(xs, floats)), eqx.is_array)
        try:
            return jax.make_jaxpr(arrays)([leaves[i] for i in places])
        except Exception:  # if no choice works, the real call reports it
            return None

    plain = traced([])

    def at_risk(place: int) -> bool:
        marks = [i == place for i in places]
        return plain is None or _may_lose_digits(plain.jaxpr, marks)

    def works(floats: Sequence[int]) -> bool:
        found, types = traced(floats), lambda f: [x.dtype for x in f.out_avals]
        return found is not None and (plain is None or types(found) == types(plain))

    risky = list(filter(at_risk, places))
    if plain is None:  # strict promotion, say: it fails until every float is in place
        sizes = range(len(risky), 0, -1)
        subsets = (s for n in sizes for s in itertools.combinations(risky, n))
        chosen = next(filter(works, itertools.islice(subsets, _MOST_TRIES)), ())
    elif risky and not works(risky):
        chosen = [i for i in risky if len(risky) > 1 and works([i])]
    else:
        chosen = risky
    return rebuilt([leaves[i] for i in places], chosen)
