"""Which leaves of `y0` are unknowns, and arguments that are shaped like them."""

import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.arrays import as_array, as_arrays, weakly_typed
from optsolve._jax.closure import is_tracer
from optsolve._problem.layout import is_complex, real_dtype


def unwrap_array(x: Any) -> Any:
    """An output of the user's function, which may wrap a traced array."""
    return as_array(x, "The output of `fn`")


def refuse_foreign(x: Any, argument: str) -> None:
    looks_like_array = hasattr(x, "__array__") or hasattr(x, "shape")
    if looks_like_array and not eqx.is_array_like(x) and not isinstance(x, type):
        raise TypeError(
            f"{argument} holds a `{type(x).__name__}`, which JAX cannot trace. "
            "Convert it with `jax.numpy.asarray`, or take out the JAX array that it "
            "wraps. To run code that needs such tensors, use `optsolve.External`."
        )


def _is_plain_container(node: Any) -> bool:
    return isinstance(node, list | tuple | dict)


def _as_unknown(x: Any, in_plain_container: bool) -> Array | None:
    refuse_foreign(x, "`y0`")
    if isinstance(x, bool) or not eqx.is_array_like(x):
        return None
    dtype = x.dtype if eqx.is_array(x) else np.dtype(type(x))
    if jnp.issubdtype(dtype, np.inexact):
        return jnp.asarray(x)
    if not (in_plain_container and jnp.issubdtype(dtype, np.integer)):
        return None
    if isinstance(x, numbers.Integral):
        return jnp.asarray(float(x))
    # An integer has no precision of its own, so it takes the problem's as a float does.
    return weakly_typed(x, float)


def split_unknowns(y0: PyTree) -> tuple[PyTree, PyTree]:
    """The unknowns, and the leaves that ride along. Each has `None` for the other."""
    y0 = as_arrays(y0, "`y0`")
    outside = jax.tree.map(
        lambda node: jax.tree.map(lambda _: jax.tree_util.all_leaves([node]), node),
        y0,
        is_leaf=lambda node: not _is_plain_container(node),
    )
    leaves, treedef = jax.tree.flatten(y0)
    unknowns = list(map(_as_unknown, leaves, jax.tree.leaves(outside)))
    others = [x if u is None else None for x, u in zip(leaves, unknowns, strict=True)]
    return treedef.unflatten(unknowns), treedef.unflatten(others)


def with_precision(x: Array, real: Any, make_complex: bool = False) -> Array:
    """A weakly typed `x` in the given precision; any other as it is."""
    if not jax.typeof(x).weak_type:
        return x
    wide = np.complex128 if jnp.finfo(real).bits > 32 else np.complex64
    return x.astype(wide if make_complex or is_complex(x) else real)


def firm_precision(tree: PyTree) -> Any:
    """The widest real dtype among the leaves that are not weakly typed, if any."""
    firm = [
        real_dtype(x.dtype)
        for x in jax.tree.leaves(tree)
        if jnp.issubdtype(x.dtype, np.inexact) and not _is_weak(x)
    ]
    return max(firm, key=lambda dtype: dtype.itemsize, default=None)


def _is_weak(x: Any) -> bool:
    return getattr(x, "weak_type", False)


def with_every_key(given: PyTree, unknowns: PyTree) -> PyTree:
    """A key left out of a dict is `None`. A misspelt one stays, and so is refused."""
    if not (type(given) is dict and type(unknowns) is dict):
        return given
    return given | {k: with_every_key(given.get(k), x) for k, x in unknowns.items()}


def spread_over(
    value: PyTree, unknowns: PyTree, missing: float, argument: str
) -> PyTree:
    """`value`, a prefix of `y0`, as one array-like for each unknown."""
    is_none, value = lambda x: x is None, as_array(value, argument)
    listed = isinstance(value, list | tuple) and eqx.is_array(unknowns)

    def spread(given: Any, subtree: PyTree) -> PyTree:
        given = missing if given is None else as_array(given, argument)
        return jax.tree.map(lambda unknown: _fitted(given, unknown, argument), subtree)

    if listed:  # numbers in a list, for one array of unknowns
        items = [missing if x is None else x for x in value]
        concrete = not any(map(is_tracer, items))
        return _fitted(
            np.asarray(items, float) if concrete else jnp.asarray(items),
            unknowns,
            argument,
        )
    if type(unknowns) in (list, tuple):
        scalars = all(getattr(x, "ndim", None) == 0 for x in unknowns)
        one_each = scalars and eqx.is_array(value) and np.ndim(value) == 1
        if one_each or type(value) in (list, tuple):
            value = type(unknowns)(value)
    try:
        pairs = jax.tree.structure(value, is_none).flatten_up_to(unknowns)
    except (ValueError, TypeError) as error:
        keyed = type(unknowns) is dict
        fix = f" Pass a dict with keys from {list(unknowns)}." if keyed else ""
        raise ValueError(
            f"{argument} must be a scalar, `None` or a pytree like `y0`, but has "
            f"structure {jax.tree.structure(value)} where `y0` has "
            f"{jax.tree.structure(unknowns)}.{fix}"
        ) from error
    given, treedef = jax.tree.flatten(value, is_none)
    return treedef.unflatten(map(spread, given, pairs))


def _fitted(given: Any, unknown: Array, argument: str) -> Any:
    refuse_foreign(given, argument)
    if not eqx.is_array_like(given):
        raise TypeError(f"{argument} must hold numbers, but holds {given!r}.")
    shape = jnp.shape(given)
    sizes = zip(shape[::-1], unknown.shape[::-1], strict=False)
    if len(shape) > unknown.ndim or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"{argument} has shape {shape}, which does not broadcast to its unknown's "
            f"shape {unknown.shape}."
        )
    return given


def refuse_a_pair_for_each(bounds: Any, unknowns: PyTree) -> None:
    """With two unknowns, SciPy's `[(low, high), (low, high)]` is a pair as well.

    A list is refused whenever it could be meant that way. A tuple is `(lower, upper)`,
    and is refused only if that would leave nothing to solve for.
    """

    def is_range(pair: Any) -> bool:
        if type(pair) not in (list, tuple) or len(pair) != 2:
            return False
        given = [x for x in pair if x is not None]
        numeric = all(isinstance(x, numbers.Real) for x in given)
        return numeric and (len(given) < 2 or given[0] < given[1])

    two = sum(x.size for x in jax.tree.leaves(unknowns)) == 2
    if not two or not all(map(is_range, bounds)):
        return
    first, second = map(tuple, bounds)
    if isinstance(bounds, list) or (first == second and None not in first):
        lower, upper = map(list, zip(first, second, strict=True))
        raise ValueError(
            f"`bounds` is {bounds!r}, which looks like a pair for each unknown, as in "
            "SciPy's `minimize`. Here it is the tuple `(lower, upper)`: for those "
            f"ranges write `bounds=({lower}, {upper})`. If it was meant as `(lower, "
            "upper)`, pass a tuple of two arrays."
        )
