"""`curve_fit`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from optsolve._api.arrays import with_floats
from optsolve._api.compilation import Staged, compiled, stage, with_stand_in
from optsolve._api.constraints import Constraint, for_a_fit
from optsolve._api.entry_points import can_stage
from optsolve._api.flatten import Statement, call_all
from optsolve._api.solve import Settings
from optsolve._fits.data import (
    Model,
    checked_data,
    checked_solver,
)
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.fitted import at_solution, errors_of
from optsolve._fits.front_end import Entry, solve_unless_empty
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.missing import without_gaps
from optsolve._fits.noise import NormalNoise
from optsolve._fits.profile import minimum_of, profile_of
from optsolve._fits.residuals import (
    LeastSquares,
    count_observations,
    noise_of,
    normal_cost,
    residuals,
)
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Solver
from optsolve._methods.sequential.sqp import SQP

_ENTRY = Entry("curve_fit", "least_squares", residuals)


def profile_target(noise: NormalNoise, dof: Any, level: float, dtype: Any) -> Any:
    if noise.absolute:
        return critical_value(level, None, dtype)
    return jnp.where(dof > 0, critical_value(level, dof, dtype), np.inf)


@partial(compiled, uses=call_all)
def _compiled(
    statement: Statement, settings: Settings, absolute: bool, inference: Inference
) -> tuple[Fit, Any]:
    statement = dataclasses.replace(statement, args=without_gaps(statement.args))
    solution = solve_unless_empty(statement, settings)
    count = count_observations(statement.args, solution.fun)
    problem, y = at_solution(statement, solution)
    options = statement.loss, absolute, inference.sandwich
    fitted = LeastSquares(
        problem, y, statement.f_scale, count, *options, multipliers=solution.multipliers
    )
    covariance, stderr, rank, *_ = errors_of(fitted, solution.success)
    noise, profile = noise_of(statement, solution.fun, absolute), None
    if inference.profile and problem.size and problem.outputs:
        cost = partial(normal_cost, noise, solution, count - rank)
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
    return Fit(solution, uncertainty, inference.level), _ENTRY.left(solution, settings)


def _staged_model(statement: Statement) -> Staged:
    def model(x: PyTree, params: PyTree) -> PyTree:
        def use(x: PyTree) -> None:
            statement.args.model(x, params)

        return statement.args.model(with_floats(use, x), params)

    start = statement.whole(statement.unknowns)
    return stage(model, (statement.args.x, start), statement)


def _fit(
    absolute: bool, inference: Inference, statement: Statement, settings: Settings
) -> tuple[Fit, Any]:
    def run(model: Staged) -> tuple[Fit, Any]:
        data = dataclasses.replace(statement.args, model=model)
        given = dataclasses.replace(statement, args=data)
        return _compiled.staged(given, settings, absolute, inference)

    return with_stand_in(
        lambda: _staged_model(statement) if can_stage(statement, settings) else None,
        run,
        partial(_compiled, statement, settings, absolute, inference),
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
        p0: The parameters to start from, as any pytree.
        sigma: The standard deviation of each observation: a scalar, an array or a
            pytree like `y`. For a vector `y`, it may be their covariance matrix.
        absolute_sigma: Whether to trust the size of `sigma`. If not, it gives relative
            weights, and the size of the noise is estimated from the residuals.
        mask: Booleans shaped as `sigma` may be, true where `y` is observed. Elsewhere
            `x`, `y` and `sigma` may hold NaN.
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
    return _ENTRY.run(
        partial(_fit, bool(absolute_sigma), Inference(interval, level, errors)),
        checked_solver(solver, SQP() if constraints else LevenbergMarquardt()),
        p0,
        checked_data(model, x, y, sigma, mask),
        bounds=bounds,
        max_steps=max_steps,
        throw=throw,
        loss=loss,
        f_scale=f_scale,
        constraints=for_a_fit(constraints),
    )
