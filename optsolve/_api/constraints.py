"""Constraints as the user states them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.arguments import check_function
from optsolve._api.arrays import as_array, as_arrays, weakly_typed
from optsolve._api.unknowns import spread_over
from optsolve._jax.closure import is_tracer, trace
from optsolve._jax.precision import without_wraps
from optsolve._linear.vectors import Vector, concatenate_leaves
from optsolve._problem.constraints import Constraints
from optsolve._problem.layout import Layout


def as_numbers(given: Any, argument: str) -> Array:
    """A real array. Lists and integers take the precision of whatever they meet."""
    given = as_array(given.todense() if hasattr(given, "todense") else given, argument)
    has_precision = hasattr(given, "dtype")
    try:
        if any(isinstance(x, jax.Array) for x in jax.tree.leaves(given)):
            with jax.numpy_dtype_promotion("standard"):
                array, has_precision = jnp.asarray(given), True
        else:
            array = as_array(np.asarray(given), argument)
    except ValueError as error:
        raise ValueError(f"{argument} must be an array of numbers: {error}") from error
    if jnp.issubdtype(array.dtype, np.complexfloating):
        raise TypeError(f"{argument} must be real, but is complex.")
    if has_precision and jnp.issubdtype(array.dtype, np.floating):
        return jnp.asarray(array)
    return weakly_typed(array, float)


class Constraint(eqx.Module):
    """`lower <= fn(y, args) <= upper`, entry by entry. Equal limits make an equality.

    Attributes:
        fn: A function of the solve's own `y` and `args`, which returns a real array or
            a pytree of them. In a fit, `args` is `None`. It may close over traced
            values.
        lower: A scalar, or a pytree like the output of `fn`. `None` or `-inf` is no
            limit. It may be traced, and is differentiable.
        upper: The same, from above.
    """

    fn: Callable[[Any, Any], Any]
    lower: PyTree = None
    upper: PyTree = None

    def __check_init__(self) -> None:
        check_function(self.fn, "Constraint(fn)")
        if self.lower is None and self.upper is None:
            raise ValueError(
                "`Constraint` has neither `lower` nor `upper`, so it limits nothing. "
                "For `fn = 0`, pass `lower=0, upper=0`."
            )


class _WithoutArgs(eqx.Module):
    """A Module and not a closure, so that a second fit does not recompile."""

    fn: Callable[[Any, Any], Any]

    def __call__(self, y: PyTree, _: Any) -> Any:
        return self.fn(y, None)


def for_a_fit(given: Any) -> list[Constraint]:
    """A fit's `args` are its own business, so its constraints are given `None`."""
    checked = checked_constraints(given)
    return [Constraint(_WithoutArgs(c.fn), c.lower, c.upper) for c in checked]


def _check_order(constraint: Constraint, name: str) -> None:
    """Limits that are known now are checked now. Others give a result code."""
    limits = constraint.lower, constraint.upper
    if any(map(is_tracer, jax.tree.leaves(limits))):
        return
    if any(np.isnan(x).any() for x in jax.tree.leaves(limits)):
        raise ValueError(
            f"A limit of {name} is NaN. For no limit, use `None` or `inf`."
        )
    try:
        crossed = any(map(np.any, jax.tree.leaves(jax.tree.map(np.greater, *limits))))
    except (TypeError, ValueError):  # they differ in shape, which `fn` will settle
        return
    if crossed:
        raise ValueError(
            f"The limits of {name} are crossed: `lower` is {limits[0]} and `upper` is "
            f"{limits[1]}. The order is `Constraint(fn, lower, upper)`."
        )


def checked_constraints(given: Any) -> tuple[Constraint, ...]:
    listed = (
        () if given is None else given if isinstance(given, list | tuple) else [given]
    )
    checked = []
    for i, item in enumerate(listed):
        name = f"`constraints[{i}]`"
        if not isinstance(item, Constraint):
            raise TypeError(
                f"{name} must be an `optsolve.Constraint(fn, lower, upper)`, but is "
                f'{eqx.tree_pformat(item, width=200)}. SciPy\'s type "eq" is '
                '`Constraint(fn, 0, 0)`, and "ineq" is `Constraint(fn, lower=0)`.'
            )
        # As arrays, so that new values do not recompile.
        number = lambda x: x if eqx.is_array(x) else as_array(np.asarray(x), name)  # noqa: B023
        limits = jax.tree.map(number, as_arrays((item.lower, item.upper), name))
        checked.append(Constraint(item.fn, *limits))
        _check_order(checked[-1], name)
    return tuple(checked)


def _flat_limit(
    given: PyTree, values: PyTree, missing: float, name: str, dtype: Any
) -> Vector:
    """One limit for each entry of `values`."""
    shapes = eqx.tree_pformat(values)
    try:
        if isinstance(given, list | tuple) and eqx.is_array(values):
            filled = lambda x: jnp.asarray(missing if x is None else x).astype(dtype)
            given = jnp.asarray(
                jax.tree.map(filled, given, is_leaf=lambda x: x is None)
            )
        spread = spread_over(given, values, missing, name)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a scalar, `None` or a pytree like what its `fn` returns, "
            f"which is {shapes}, but it is {eqx.tree_pformat(given)}."
        ) from error
    whole = jax.tree.map(
        lambda x, like: jnp.broadcast_to(x, like.shape), spread, values
    )
    return concatenate_leaves(whole, dtype)


def _values(constraint: Constraint, name: str, y: PyTree, args: Any) -> PyTree:
    out = constraint.fn(y, args)
    if out is None:
        raise TypeError(f"`{name}.fn` returned `None`. Does it lack a `return`?")
    if any(jnp.result_type(x) == np.bool_ for x in jax.tree.leaves(out)):
        raise TypeError(
            f"`{name}.fn` returned booleans, which have no derivative. Return the "
            "quantity itself, and give its limit as `lower` or `upper`."
        )
    return jax.tree.map(lambda x: as_numbers(x, f"The output of `{name}.fn`"), out)


def flat_constraints(
    stated: tuple[Constraint, ...],
    whole: Callable[[Vector], PyTree],
    args: Any,
    y0: Vector,
) -> Constraints:
    """`whole` rebuilds what the user calls `y` from a flat vector."""
    if y0.size == 0:
        raise ValueError("`constraints` are given, but `y0` has no unknowns to limit.")
    names, found = [f"constraints[{i}]" for i in range(len(stated))], []

    def function(y: Vector) -> tuple[Vector, list[Array]]:
        pairs = zip(stated, names, strict=True)
        values = tuple(_values(c, name, whole(y), args) for c, name in pairs)
        found.append(Layout.of(values, y0.dtype))
        return found[0].flatten(values), []

    traced, [layout] = without_wraps(trace(function, y0), args), found
    values = layout.unflatten(jnp.zeros(layout.size, y0.dtype))

    def limits(which: str, missing: float) -> Vector:
        return jnp.concatenate(
            [
                _flat_limit(
                    getattr(c, which), own, missing, f"`{name}.{which}`", y0.dtype
                )
                for c, own, name in zip(stated, values, names, strict=True)
            ]
        )

    return Constraints(
        traced, limits("lower", -np.inf), limits("upper", np.inf), layout
    )
