"""Checking the data of a fit, and turning ordinary input into arrays."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.unknowns import refuse_foreign, unwrap_array
from optsolve._jax.closure import is_tracer

Model = Callable[[Any, Any], Any]


class Data(eqx.Module):
    """`sigma` and `mask` have an array for each leaf of `y`, which broadcasts to it."""

    model: Model
    x: PyTree
    y: PyTree
    sigma: list[Array] | None
    mask: list[Array] | None


def _written_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of an array written out as nested sequences of numbers, if any."""
    if isinstance(node, numbers.Number | np.bool_):
        return ()
    if type(node) not in (list, tuple, range):
        return None
    shapes = set(map(_written_shape, node)) or {()}
    inner = shapes.pop()
    return None if shapes or inner is None else (len(node), *inner)


def _spells_array(node: Any) -> bool:
    # `jit` turns a list of numbers into a list of scalar arrays.
    scalars = type(node) is list and all(getattr(x, "shape", 0) == () for x in node)
    return scalars or bool(_written_shape(node))


def _weakly_typed(array: Any, kind: type) -> Array:
    """Like a Python number, the result takes the precision of whatever it meets."""
    weak = jnp.full(array.shape, kind(0))
    return weak.at[...].set(array.astype(weak.dtype))


def _as_array(node: Any, argument: str) -> Any:
    node = unwrap_array(node)
    refuse_foreign(node, f"`{argument}`")
    if isinstance(node, float | complex) and not eqx.is_array(node):
        return jnp.asarray(node)  # so that a new value does not recompile
    if not _spells_array(node):
        return node
    if any(map(eqx.is_array, jax.tree.leaves(node))):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.asarray(node)
    array = np.asarray(node)
    weak = {"i": int, "f": float, "c": complex}.get(array.dtype.kind)
    return array if weak is None else _weakly_typed(array, weak)


def as_arrays(tree: PyTree, argument: str) -> PyTree:
    return jax.tree.map(lambda x: _as_array(x, argument), tree, is_leaf=_spells_array)


def _numbers(leaf: Any, argument: str) -> Any:
    leaf = _as_array(leaf, argument)
    if not eqx.is_array_like(leaf) or getattr(leaf, "dtype", None) == np.object_:
        raise TypeError(f"`{argument}` must hold numbers, but holds {leaf!r}.")
    return leaf if eqx.is_array(leaf) else jnp.asarray(leaf)


def _observation(leaf: Any) -> Any:
    leaf = _numbers(leaf, "y")
    inexact = jnp.issubdtype(leaf.dtype, np.inexact)
    return leaf if inexact else _weakly_typed(leaf, float)


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in sizes)


def _for_each_leaf(given: PyTree, y: PyTree, argument: str, default: Any) -> list[Any]:
    leaves, treedef = jax.tree.flatten(y)
    if type(given) in (list, tuple) and type(y) in (list, tuple):
        given = type(y)(given)
    try:
        parts = treedef.flatten_up_to(given)
    except (TypeError, ValueError):
        try:
            parts = treedef.flatten_up_to(
                jax.tree.broadcast(as_arrays(given, argument), y)
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`{argument}` must be a scalar, an array or a pytree like `y`, but "
                f"has structure {jax.tree.structure(given)} where `y` has {treedef}."
            ) from error
    parts = [_numbers(default if x is None else x, argument) for x in parts]
    for part, leaf in zip(parts, leaves, strict=True):
        if not broadcasts(part.shape, leaf.shape):
            matrix = argument == "sigma" and part.shape == leaf.shape * 2
            fix = " For correlated noise, whiten `y` and the model's output." * matrix
            raise ValueError(
                f"`{argument}` has shape {part.shape}, which does not broadcast to the "
                f"shape {leaf.shape} of `y`.{fix}"
            )
    return parts


def _check_mask(mask: list[Any]) -> None:
    for part in mask:
        if part.dtype != bool:
            raise TypeError(
                "`mask` must be boolean, true where `y` is observed, but has dtype "
                f"{part.dtype}. Try `mask=~jnp.isnan(y)`."
            )


def _check_sigma(sigma: list[Any], mask: list[Any] | None) -> None:
    for part, used in zip(sigma, mask or [True] * len(sigma), strict=True):
        if jnp.issubdtype(part.dtype, np.complexfloating):
            raise TypeError(
                "`sigma` must be real. For complex `y` it is the standard deviation "
                "of the real part and of the imaginary part."
            )
        known = not is_tracer(part) and not is_tracer(used)
        if known and np.any((np.asarray(part) <= 0) & np.asarray(used)):
            raise ValueError(
                f"`sigma` must be positive, but holds {np.nanmin(np.asarray(part))}. "
                "To leave an observation out, use `mask`."
            )


def checked_data(
    model: Model, x: PyTree, y: PyTree, sigma: PyTree, mask: PyTree
) -> Data:
    if y is None:
        raise TypeError("`y` is `None`. The order is `curve_fit(model, x, y, p0)`.")
    y = jax.tree.map(_observation, y, is_leaf=_spells_array)
    if mask is not None:
        mask = _for_each_leaf(mask, y, "mask", True)
        _check_mask(mask)
    if sigma is not None:
        sigma = _for_each_leaf(sigma, y, "sigma", 1.0)
        _check_sigma(sigma, mask)
    return Data(model, as_arrays(x, "x"), y, sigma, mask)
