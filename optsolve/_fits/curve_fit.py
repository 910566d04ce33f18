"""`curve_fit`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from optsolve._api.compilation import compiled
from optsolve._api.constraints import Constraint, for_a_fit
from optsolve._api.flatten import Statement, call_all
from optsolve._api.solve import Settings
from optsolve._fits.data import (
    Data,
    Model,
    checked_data,
    checked_solver,
)
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.fitted import at_solution, errors_of
from optsolve._fits.front_end import Entry, solve_unless_empty, starting_values
from optsolve._fits.information import likelihood_result
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.missing import without_gaps
from optsolve._fits.noise import NormalLikelihood, NormalNoise
from optsolve._fits.normal import moments, scored
from optsolve._fits.profile import minimum_of, profile_of
from optsolve._fits.residuals import (
    LeastSquares,
    count_observations,
    noise_of,
    normal_costs,
    residuals,
    sigma_summary,
)
from optsolve._linear.vectors import Scalar
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Solver
from optsolve._methods.scoring import by_scoring
from optsolve._methods.sequential.sqp import SQP
from optsolve._problem.layout import Layout


def _likelihood(params: PyTree, data: Data, absolute: bool = False) -> Any:
    return scored(*moments(data, params), data.sigma_of is None and not absolute)


_BY_SQUARES = Entry("curve_fit", "least_squares", residuals)
_BY_LIKELIHOOD = Entry("curve_fit", "minimum", _likelihood)


def profile_target(noise: NormalNoise, dof: Any, level: float, dtype: Any) -> Any:
    if noise.absolute:
        return critical_value(level, None, dtype)
    return jnp.where(dof > 0, critical_value(level, dof, dtype), np.inf)


@partial(compiled, uses=call_all, in_parts=True)
def _by_squares(
    statement: Statement, settings: Settings, absolute: bool, inference: Inference
) -> tuple[Fit, Any]:
    statement = dataclasses.replace(statement, args=without_gaps(statement.args))
    solution = solve_unless_empty(statement, settings)
    count = count_observations(statement.args, solution.fun)
    problem, y = at_solution(statement, solution)
    options = statement.loss, absolute, inference.sandwich
    fitted = LeastSquares(
        problem,
        y,
        statement.f_scale,
        count,
        *options,
        multipliers=solution.multipliers,
        curvature=solution.state.curvature,
        residual=Layout.of(solution.fun, y.dtype).flatten(solution.fun),
    )
    covariance, stderr, rank, *_ = errors_of(fitted, solution.success)
    noise, profile = noise_of(statement, solution.fun, absolute), None
    if inference.profile and problem.size and problem.outputs:
        cost = partial(normal_costs, noise, solution, count - rank)
        profile = profile_of(
            minimum_of(statement, settings, problem, solution, cost),
            np.arange(problem.size),
            covariance,
            profile_target(noise, count - rank, inference.level, y.dtype),
            problem.layout.unflatten,
        )
    stderr = problem.layout.unflatten(stderr)
    uncertainty = Uncertainty(
        covariance, stderr, rank, count, noise, profile, statement.bounds
    )
    fit = Fit(solution, uncertainty, inference.level)
    return fit, _BY_SQUARES.left(solution, settings)


def fitted_noise(data: Data, level: Scalar | None) -> NormalLikelihood:
    if data.sigma_of is not None:
        return NormalLikelihood(jnp.asarray(np.nan), level)
    return NormalLikelihood(sigma_summary(data, data.y)[1], level)


@partial(compiled, uses=call_all, in_parts=True)
def _by_likelihood(
    statement: Statement, settings: Settings, absolute: bool, inference: Inference
) -> tuple[Fit, Any]:
    data, fn = without_gaps(statement.args), partial(_likelihood, absolute=absolute)
    statement = dataclasses.replace(statement, fn=fn, args=data)
    solver = by_scoring(settings.solver, bool(statement.constraints))
    settings = dataclasses.replace(settings, solver=solver)
    solution = solve_unless_empty(statement, settings)
    count, noise = count_observations(data), fitted_noise(data, solution.aux.level)
    fit = likelihood_result(statement, settings, inference, solution, count, noise)
    return fit, _BY_LIKELIHOOD.left(solution, settings)


def check_loss_suits(data: Data, loss: str) -> None:
    if not data.is_least_squares and loss != "linear":
        raise ValueError(
            f'`loss="{loss}"` is no likelihood, so it cannot go with a function as '
            "`sigma`, or with `below` or `above`. Leave it out, or write a density "
            "with heavy tails for `likelihood_fit`."
        )


def curve_fit(
    model: Model,
    x: PyTree,
    y: PyTree,
    p0: PyTree,
    *,
    sigma: PyTree = None,
    absolute_sigma: bool = False,
    mask: PyTree = None,
    below: PyTree = None,
    above: PyTree = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    loss: str = "linear",
    f_scale: ArrayLike = 1.0,
    solver: Solver | None = None,
    max_steps: int | None = 256,
    throw: bool = True,
    interval: str = "wald",
    level: float = 0.95,
    errors: str = "model",
    constraints: Sequence[Constraint] | Constraint = (),
) -> Fit:
    """Fit `model(x, params)` to `y` by least squares, with standard errors.

    The model sees a masked NaN or infinity in `x` as the finite entry before it, or at
    the start the one after it. So the save times of an ODE stay sorted. Observations
    run along the leading or trailing axes that a leaf of `x` shares with `y`: the
    leading ones, if both match.

    The model's output may be NaN at masked points, as `log(x)` is where `x` is padded
    with zeros. Only a gradient in more than 128 of the numbers that the model reads
    is then NaN. Padding `x` with NaN avoids that.

    Args:
        model: `model(x, params)`, returning a pytree like `y`. It may close over traced
            values.
        x: Whatever `model` needs: an array, or any pytree.
        y: The observations, real or complex: an array or a pytree of them.
        p0: The parameters to start from, as any pytree, or an earlier fit.
        sigma: The standard deviation of each observation: a scalar, an array or a
            pytree like `y`. For a vector `y`, it may be their covariance matrix.
            Or a function `(predicted, x, params)` that gives them, with its own
            parameters in `p0`: the fit is then by maximum likelihood.
        absolute_sigma: Whether to trust the size of `sigma`. If not, it gives relative
            weights, and the size of the noise is estimated from the residuals.
        mask: Booleans shaped as `sigma` may be, true where `y` is observed. Elsewhere
            `x`, `y` and `sigma` may hold NaN.
        below: Booleans like `mask`, true where the value is known only to lie below
            that entry of `y`. The fit is then by maximum likelihood, and so is the size
            of the noise, unless `sigma` is a function or `absolute_sigma=True`.
        above: Likewise, from the other side.
        bounds: `(lower, upper)`, each a scalar, `None` or a pytree like `p0`.
            `lower == upper` freezes a parameter.
        loss: `"linear"`, `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`, as SciPy
            defines them.
        f_scale: The size of weighted residual at which a robust loss starts to flatten.
        solver: A least-squares solver or a minimiser. If `None`,
            `LevenbergMarquardt()`, or with constraints `SQP()`.
        max_steps: The most points to try after the first, or `None` for no limit.
        throw: Whether a failure raises an error. If not, read `result` or `success`.
        interval: `"wald"` for a multiple of the standard error, or `"profile"` for
            profile-likelihood limits, which take about ten refits each.
        level: The confidence level of the intervals.
        errors: `"model"`, or `"sandwich"` for White's estimate, which does not trust
            `sigma`. Profile limits always trust it.
        constraints: A `Constraint`, or a list of them, each called with the parameters
            and `None`. An active one counts as if it had eliminated a parameter.
    """
    data = checked_data(model, x, y, sigma, mask, below, above)
    check_loss_suits(data, loss)
    entry, compute = _BY_SQUARES, _by_squares
    if not data.is_least_squares:
        entry, compute = _BY_LIKELIHOOD, _by_likelihood
    return entry.run(
        compute.with_last(bool(absolute_sigma), Inference(interval, level, errors)),
        checked_solver(solver, SQP() if constraints else LevenbergMarquardt()),
        starting_values(p0, Fit),
        data,
        has_aux=not data.is_least_squares,
        bounds=bounds,
        max_steps=max_steps,
        throw=throw,
        loss=loss,
        f_scale=f_scale,
        constraints=for_a_fit(constraints),
    )
