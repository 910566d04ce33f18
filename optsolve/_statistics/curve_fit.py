"""`curve_fit`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree

from optsolve._api.arguments import accepts
from optsolve._api.entry_points import prepare
from optsolve._api.failure import raise_on_failure, what_is_left
from optsolve._api.flatten import Statement
from optsolve._api.solve import Settings, solve
from optsolve._api.unknowns import unwrap_array
from optsolve._iteration.method import Solver
from optsolve._methods.gauss_newton import LevenbergMarquardt
from optsolve._problem.layout import is_complex, real_dtype
from optsolve._solution import RESULTS, RUNNING, to_code
from optsolve._statistics.covariance import uncertainty_of
from optsolve._statistics.data import Data, Model, broadcasts, checked_data
from optsolve._statistics.fit import Fit
from optsolve._statistics.missing import only_observed, without_gaps


def _takes_star_params(model: Model) -> bool:
    try:
        parameters = inspect.signature(model, follow_wrapped=False).parameters
    except ValueError:  # it has no signature
        return False
    kinds = [parameter.kind for parameter in parameters.values()]
    return kinds[1:] == [inspect.Parameter.VAR_POSITIONAL]


def _check_model(model: Any) -> None:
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


@contextlib.contextmanager
def _with_own_argument_names() -> Iterator[None]:
    """Checks shared with `least_squares` name its arguments, not ours."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            message = error.args[0].replace("`y0", "`p0").replace("`fn`", "`model`")
            error.args = (message, *error.args[1:])
        raise


def _predict(data: Data, params: PyTree) -> list[Array]:
    """The model's output for each leaf of `y`, in a dtype that holds both."""
    out = data.model(data.x, params)
    if out is None:
        raise TypeError("`model` returned `None`. Does it lack a `return`?")
    if type(out) in (list, tuple) and type(data.y) in (list, tuple):
        out = type(data.y)(out)
    leaves, treedef = jax.tree.flatten(data.y)
    mismatch = lambda: ValueError(
        f"`model` must return a pytree like `y`, which is {eqx.tree_pformat(data.y)}, "
        f"but it returned {eqx.tree_pformat(out)}. To fit each row of `y` on its own, "
        "use `jax.vmap`."
    )
    try:
        parts = [jnp.asarray(unwrap_array(x)) for x in treedef.flatten_up_to(out)]
    except (TypeError, ValueError) as error:
        raise mismatch() from error
    pairs = list(zip(parts, leaves, strict=True))
    if not all(broadcasts(x.shape, y.shape) for x, y in pairs):
        raise mismatch()
    with jax.numpy_dtype_promotion("standard"):
        return [
            jnp.broadcast_to(x, y.shape).astype(jnp.result_type(x, y)) for x, y in pairs
        ]


def _residuals(params: PyTree, data: Data) -> PyTree:
    predict = lambda: _predict(data, params)
    predicted = predict() if data.mask is None else only_observed(predict, data.mask)
    observed, treedef = jax.tree.flatten(data.y)
    errors = [x - y.astype(x.dtype) for x, y in zip(predicted, observed, strict=True)]

    def weighted(error: Array, sigma: Array) -> Array:
        sigma = jnp.broadcast_to(sigma, error.shape).astype(real_dtype(error.dtype))
        return error / jnp.where(sigma > 0, sigma, np.nan).astype(error.dtype)

    return treedef.unflatten(
        map(weighted, errors, data.sigma) if data.sigma else errors
    )


def _count(data: Data, weights: list[int]) -> Int[Array, ""]:
    """The number of observations, each leaf's counted with its weight."""
    counts = [np.int32(y.size) for y in jax.tree.leaves(data.y)]
    if data.mask is not None:
        counts = [mask.sum(dtype=np.int32) for mask in data.mask]
    total = sum(n * weight for n, weight in zip(counts, weights, strict=True))
    return jnp.asarray(total, np.int32)


@eqx.filter_jit
def _compiled(
    statement: Statement, settings: Settings, absolute_sigma: bool
) -> tuple[Fit, Any]:
    data = without_gaps(statement.args)
    statement = dataclasses.replace(statement, args=data)
    empty = _count(data, [1] * len(jax.tree.leaves(data.y))) == 0
    refused = jnp.where(empty, to_code(RESULTS.no_data), RUNNING)
    solution = solve(statement, settings, refused)
    observations = _count(
        data, [1 + is_complex(r) for r in jax.tree.leaves(solution.fun)]
    )
    uncertainty = uncertainty_of(statement, solution, observations, absolute_sigma)
    left = what_is_left(solution, "curve_fit") if settings.throw else None
    return Fit(solution, uncertainty, absolute_sigma), left


def curve_fit(
    model: Model,
    x: PyTree,
    y: PyTree,
    p0: PyTree,
    *,
    sigma: PyTree = None,
    absolute_sigma: bool = False,
    mask: PyTree = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    loss: str = "linear",
    f_scale: ArrayLike = 1.0,
    solver: Solver | None = None,
    max_steps: int | None = 256,
    throw: bool = True,
) -> Fit:
    """Fit `model(x, params)` to `y` by least squares, with standard errors.

    Args:
        model: `model(x, params)`, returning a pytree like `y`. It may close over traced
            values.
        x: Whatever `model` needs: an array, or any pytree.
        y: The observations, real or complex: an array or a pytree of them.
        p0: The parameters to start from, as any pytree.
        sigma: The standard deviation of each observation: a scalar, an array or a
            pytree like `y`.
        absolute_sigma: Whether to trust the size of `sigma`. If not, it gives relative
            weights, and the size of the noise is estimated from the residuals.
        mask: Booleans shaped as `sigma` may be, true where `y` is observed. Elsewhere
            `x`, `y` and `sigma` may hold NaN.
        bounds: `(lower, upper)`, each a scalar, `None` or a pytree like `p0`.
            `lower == upper` freezes a parameter.
        loss: `"linear"`, `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`, as SciPy
            defines them.
        f_scale: The size of weighted residual at which a robust loss starts to flatten.
        solver: A least-squares solver or a minimiser; `LevenbergMarquardt()` if `None`.
        max_steps: The most evaluations after the first, or `None` for no limit.
        throw: Whether a failure raises an error. If not, read `result` or `success`.
    """
    _check_model(model)
    if isinstance(solver, str):
        raise TypeError(
            f"`solver` must be an optsolve solver, but got {solver!r}. The default, "
            "`optsolve.LevenbergMarquardt()`, also handles bounds and robust losses."
        )
    data = checked_data(model, x, y, sigma, mask)
    with _with_own_argument_names():
        statement, settings = prepare(
            "least_squares",
            _residuals,
            LevenbergMarquardt() if solver is None else solver,
            p0,
            data,
            bounds=bounds,
            max_steps=max_steps,
            throw=throw,
            loss=loss,
            f_scale=f_scale,
        )
        fit, left = _compiled(statement, settings, bool(absolute_sigma))
    # Outside the `jit`, so that an eager call raises an ordinary exception.
    if settings.throw:
        raise_on_failure(fit, "curve_fit", left)
    return fit
