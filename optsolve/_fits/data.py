"""Checking the model and the data of a fit."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.arguments import accepts
from optsolve._api.arrays import as_array, is_date, refuse_reordered, weakly_typed
from optsolve._api.unknowns import refuse_foreign
from optsolve._jax.closure import is_tracer
from optsolve._linear.vectors import epsilon

Model = Callable[[Any, Any], Any]

_FLAGS = {  # where each is true, and how to make one
    "mask": ("is observed", "~np.isnan(y)"),
    "below": ("is a limit that the value lies below", "y <= limit"),
    "above": ("is a limit that the value lies above", "y >= limit"),
}


class Data(eqx.Module):
    """A list has an array for each leaf of `y`, which broadcasts to it."""

    model: Model
    x: PyTree
    y: PyTree
    sigma: list[Array] | None = None
    mask: list[Array] | None = None
    below: list[Array] | None = None
    above: list[Array] | None = None  # given if `below` is
    # In place of `sigma`: the noise's covariance, and once the gaps are out its
    # Cholesky factor; the user's `sigma(predicted, x, params)`; or a log density of
    # their own.
    covariance: Array | None = None
    factor: Array | None = None
    sigma_of: Callable[..., Any] | None = None
    density: Callable[..., Any] | None = None

    @property
    def functions(self) -> dict[str, Any]:
        return {"model": self.model, "sigma_of": self.sigma_of, "density": self.density}

    @property
    def lists(self) -> dict[str, list[Array]]:
        found = {x: getattr(self, x) for x in ("sigma", "mask", "below", "above")}
        return {name: x for name, x in found.items() if x is not None}

    @property
    def is_least_squares(self) -> bool:
        return self.sigma_of is None and self.below is None


def _takes_star_params(model: Model) -> bool:
    try:
        parameters = inspect.signature(model, follow_wrapped=False).parameters
    except ValueError:  # it has no signature
        return False
    kinds = [parameter.kind for parameter in parameters.values()]
    return kinds[1:] == [inspect.Parameter.VAR_POSITIONAL]


def check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(
            f"`model` must be a function `model(x, params)`, but got {model!r}."
        )
    if not accepts(model, 2) or _takes_star_params(model):
        raise TypeError(
            "`model` must take two arguments, as `model(x, params)`, but its signature "
            f"is `{inspect.signature(model)}`. Unlike in SciPy, the parameters come as "
            "one pytree like `p0`: pass `lambda x, params: f(x, *params)`."
        )


def checked_solver(solver: Any, default: Any) -> Any:
    if isinstance(solver, str):
        raise TypeError(
            f"`solver` must be an optsolve solver, but got {solver!r}. The default, "
            f"`optsolve.{type(default).__name__}()`, also handles bounds."
        )
    return default if solver is None else solver


@contextlib.contextmanager
def argument_names(function: str) -> Iterator[None]:
    """Checks shared with `least_squares` name its arguments, not a fit's."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            message = error.args[0].replace("`y0", "`p0")
            error.args = (message.replace("`fn`", f"`{function}`"), *error.args[1:])
        raise


def _written_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of an array written out as nested sequences of numbers, if any."""
    if isinstance(node, numbers.Number | np.bool_) or is_date(node):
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


def _as_array(node: Any, argument: str) -> Any:
    if isinstance(node, float | complex) and not eqx.is_array(node):
        return jnp.asarray(node)  # so that a new value does not recompile
    if not _spells_array(node):
        node = as_array(node, f"`{argument}`")
        refuse_foreign(node, f"`{argument}`")
        return node
    if any(map(is_tracer, jax.tree.leaves(node))):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.asarray(node)
    array = as_array(np.asarray(node), f"`{argument}`")
    weak = {"i": int, "f": float, "c": complex}.get(array.dtype.kind)
    typed = any(map(eqx.is_array, jax.tree.leaves(node)))
    return array if weak is None or typed else weakly_typed(array, weak)


def data_arrays(tree: PyTree, argument: str) -> PyTree:
    refuse_reordered(tree, f"`{argument}`")
    return jax.tree.map(lambda x: _as_array(x, argument), tree, is_leaf=_spells_array)


def _numbers(leaf: Any, argument: str) -> Any:
    leaf = _as_array(leaf, argument)
    if not eqx.is_array_like(leaf):
        raise TypeError(f"`{argument}` must hold numbers, but holds {leaf!r}.")
    return leaf if eqx.is_array(leaf) else jnp.asarray(leaf)


def _observation(leaf: Any) -> Any:
    leaf = _numbers(leaf, "y")
    inexact = jnp.issubdtype(leaf.dtype, np.inexact)
    return leaf if inexact else weakly_typed(leaf, float)


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in sizes)


def for_each_leaf(given: PyTree, y: PyTree, argument: str, default: Any) -> list[Any]:
    leaves, treedef = jax.tree.flatten(y)
    if type(given) in (list, tuple) and type(y) in (list, tuple):
        given = type(y)(given)
    try:
        parts = treedef.flatten_up_to(given)
    except (TypeError, ValueError):
        try:
            parts = treedef.flatten_up_to(
                jax.tree.broadcast(data_arrays(given, argument), y)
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
            fix = " A covariance matrix needs `y` to be a single vector." * matrix
            raise ValueError(
                f"`{argument}` has shape {part.shape}, which does not broadcast to the "
                f"shape {leaf.shape} of `y`.{fix}"
            )
    return parts


def _flags(given: PyTree, y: PyTree, argument: str, default: bool) -> list[Any]:
    unmasked = lambda x: x.filled(False) if np.ma.isMaskedArray(x) else x
    parts = for_each_leaf(jax.tree.map(unmasked, given), y, argument, default)
    meaning, example = _FLAGS[argument]
    for part in parts:
        if part.dtype != bool:
            raise TypeError(
                f"`{argument}` must be boolean, true where `y` {meaning}, but has "
                f"dtype {part.dtype}. Try `{argument}={example}`."
            )
    return parts


def _censoring(below: PyTree, above: PyTree, y: PyTree) -> dict[str, list[Any]]:
    if below is None and above is None:
        return {}
    sides = {"below": below, "above": above}
    found = {
        name: _flags(False if given is None else given, y, name, False)
        for name, given in sides.items()
    }
    pairs = [x for x in zip(*found.values(), strict=True) if not any(map(is_tracer, x))]
    if any(np.logical_and(*pair).any() for pair in pairs):
        raise ValueError(
            "`below` and `above` are both true for one observation. Its entry of `y` "
            "is one limit, so mark one side."
        )
    return found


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


def _is_covariance(matrix: np.ndarray) -> bool:
    try:
        units = np.linalg.norm(np.linalg.cholesky(matrix), axis=1)
    except np.linalg.LinAlgError:
        return False
    rounding = epsilon(np.float32) ** 0.5 * np.outer(units, units)
    return bool((np.abs(matrix - matrix.T) <= rounding).all())


def _covariance_matrix(sigma: PyTree, y: PyTree, mask: list[Any] | None) -> Any:
    """`sigma`, checked, if it is the covariance matrix of a vector `y`."""
    if not eqx.is_array(y) or y.ndim != 1:
        return None
    matrix = data_arrays(sigma, "sigma")
    if not eqx.is_array(matrix) or matrix.shape != y.shape * 2:
        return None
    _check_sigma([matrix], [False])
    used = True if mask is None else mask[0]
    if not is_tracer(matrix) and not is_tracer(used):
        used = np.broadcast_to(used, y.shape)
        known = np.asarray(matrix, float)[np.ix_(used, used)]
        if np.isfinite(known).all() and not _is_covariance(known):
            raise ValueError(
                "A matrix `sigma` is the covariance of `y`, and must be symmetric and "
                "positive definite. For independent noise pass standard deviations."
            )
    return _observation(matrix)


def _masked_entries(x: PyTree, y: PyTree, sigma: PyTree) -> list[np.ndarray]:
    """For each leaf of `y`, what NumPy's masked arrays leave out of it."""
    leaves = jax.tree.leaves(y, is_leaf=_spells_array)
    # With several leaves, there is no telling which of them an `x` belongs to.
    others = jax.tree.leaves((x, sigma)) if len(leaves) == 1 else []

    def hidden(leaf: Any) -> np.ndarray:
        masked = [a for a in (leaf, *others) if np.ma.isMaskedArray(a)]
        alike = [np.ma.getmaskarray(a) for a in masked if a.shape == np.shape(leaf)]
        return np.any(alike, axis=0)

    return list(map(hidden, leaves))


def _noise_fields(sigma: PyTree, y: PyTree, mask: list[Any] | None) -> dict[str, Any]:
    if callable(sigma):
        if not accepts(sigma, 3):
            raise TypeError(
                "A function as `sigma` must take three arguments, `(predicted, x, "
                f"params)`, but its signature is `{inspect.signature(sigma)}`."
            )
        return {"sigma_of": sigma}
    if (matrix := _covariance_matrix(sigma, y, mask)) is not None:
        return {"covariance": matrix}
    if sigma is None:
        return {}
    parts = for_each_leaf(sigma, y, "sigma", 1.0)
    _check_sigma(parts, mask)
    return {"sigma": parts}


def checked_data(
    model: Model,
    x: PyTree,
    y: PyTree,
    sigma: PyTree = None,
    mask: PyTree = None,
    below: PyTree = None,
    above: PyTree = None,
) -> Data:
    check_model(model)
    if y is None:
        raise TypeError("`y` is `None`. The order is `(model, x, y, p0)`.")
    refuse_reordered((x, y, sigma, mask, below, above), "`x`, `y` and the like")
    hidden = _masked_entries(x, y, sigma)
    y = jax.tree.map(_observation, y, is_leaf=_spells_array)
    mask = None if mask is None else _flags(mask, y, "mask", True)
    if any(map(np.any, hidden)):
        pairs = zip(mask or [True] * len(hidden), hidden, strict=True)
        with jax.numpy_rank_promotion("allow"):
            mask = [given & ~gone for given, gone in pairs]
    fields: dict[str, Any] = _noise_fields(sigma, y, mask) | _censoring(below, above, y)
    data = Data(model, data_arrays(x, "x"), y, mask=mask, **fields)
    if data.below is not None and data.covariance is not None:
        raise ValueError(
            "`below` and `above` need independent noise, but `sigma` is a covariance "
            "matrix. Pass standard deviations."
        )
    return data
