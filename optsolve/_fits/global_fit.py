"""`global_fit`."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from optsolve._api.arguments import Bounds
from optsolve._api.compilation import compiled
from optsolve._api.flatten import Statement, flat_like
from optsolve._api.solve import Settings
from optsolve._api.unknowns import spread_over, with_every_key
from optsolve._fits.curve_fit import profile_target
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.elimination import GlobalLeastSquares, Own
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.fitted import at_solution, errors_of
from optsolve._fits.front_end import Entry, solve_unless_empty
from optsolve._fits.global_result import GlobalFit, Sharing
from optsolve._fits.individuals import (
    call_model,
    count_individuals,
    flatten_first,
    for_each,
    individual,
    with_float_data,
    without_any_gaps,
)
from optsolve._fits.intervals import Inference
from optsolve._fits.profile import minimum_of, profile_of
from optsolve._fits.residuals import (
    count_observations,
    noise_of,
    normal_cost,
    residuals,
)
from optsolve._jax.closure import is_tracer
from optsolve._linear.vectors import matmul
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Solver
from optsolve._models.bordered import Blocks, BorderedModel
from optsolve._problem.layout import Layout
from optsolve._problem.problem import Problem
from optsolve._solution import Solution

_ENTRY = Entry("global_fit", "least_squares", residuals, part=individual)


class _Eliminating(LevenbergMarquardt):
    blocks: Blocks = eqx.field(kw_only=True)

    def model(self, problem: Problem) -> BorderedModel:
        return BorderedModel(problem, self.blocks)


def _restated(
    statement: Statement, shared: PyTree
) -> tuple[Statement, Sharing, Layout]:
    """The problem in `(own, shared)` arrays, and the layout of a row of residuals."""
    data = with_float_data(statement.args, statement.whole(statement.unknowns))
    data = without_any_gaps(data)
    problem, y0, outputs = flatten_first(dataclasses.replace(statement, args=data))
    parts = eqx.partition(problem.layout.unflatten(y0), shared)[::-1]
    sharing = Sharing(*(Layout.of(part, y0.dtype) for part in parts))

    def each(unknowns: tuple[Array, Array], data: Data) -> Array:
        whole = lambda own: statement.whole(sharing.combined(own, unknowns[1]))
        one = lambda data, own: outputs.flatten(residuals(whole(own), data))
        return for_each(one, data, unknowns[0])

    bounds, layouts = statement.bounds, (sharing.own, sharing.shared)
    if bounds is not None:
        flat = lambda side: tuple(map(flat_like, sharing.parted(side), layouts))
        bounds = Bounds(flat(bounds.lower), flat(bounds.upper), bounds.may_freeze)
    own, common = map(Layout.flatten, layouts, parts)
    unknowns = jnp.tile(own[None], (count_individuals(data), 1)), common
    changes = {"unknowns": unknowns, "others": (None, None), "bounds": bounds}
    return (
        dataclasses.replace(statement, fn=each, args=data, **changes),
        sharing,
        outputs,
    )


@partial(compiled, uses=lambda statement, *_: call_model(statement))
def _compiled(
    given: Statement,
    settings: Settings,
    shared: PyTree,
    absolute: bool,
    inference: Inference,
) -> tuple[Fit, Any]:
    statement, sharing, outputs = _restated(given, shared)
    blocks, solver = Blocks(*statement.unknowns[0].shape), settings.solver
    solver = _Eliminating(solver.rtol, solver.atol, blocks=blocks)
    settings = dataclasses.replace(settings, solver=solver)
    solution = solve_unless_empty(statement, settings)
    fun = jax.vmap(outputs.unflatten)(solution.fun)
    count, noise = (
        count_observations(statement.args, fun),
        noise_of(statement, fun, absolute),
    )
    options = statement.f_scale, count, statement.loss, absolute, inference.sandwich
    fitted = GlobalLeastSquares(*at_solution(statement, solution), *options, blocks)
    errors, profile = errors_of(fitted, solution.success), None
    own, dof = Own(*errors.blocks), count - errors.rank
    if inference.profile and sharing.shared.size:
        cost = partial(normal_cost, noise, solution, dof)
        coupling = own.coupling.reshape(-1, sharing.shared.size)
        profile = profile_of(
            minimum_of(statement, settings, fitted.problem, solution, cost),
            len(coupling) + np.arange(sharing.shared.size),
            jnp.hstack([-matmul(errors.covariance, coupling.T), errors.covariance]),
            profile_target(noise, dof, inference.level, fitted.y.dtype),
            sharing.shared.unflatten,
        )
    stderr = sharing.combined(*blocks.split(errors.stderr))
    uncertainty = Uncertainty(
        errors.covariance, stderr, errors.rank, count, noise, profile, given.bounds
    )
    value = given.whole(sharing.combined(*solution.value))
    solution = Solution(value, solution.result, fun, None, solution.stats, None, None)
    left = _ENTRY.left(solution, settings)
    return GlobalFit(solution, uncertainty, inference.level, own, sharing), left


def _checked_shared(shared: PyTree, unknowns: PyTree) -> PyTree:
    def flag(given: Any) -> bool:
        known = not is_tracer(given) and np.asarray(given).dtype == bool
        if not known or np.any(given) != np.all(given):
            raise ValueError(
                "`shared` must hold one Python boolean for each leaf of `p0`, not "
                f"{given!r}. To share part of an array, make `p0` a dict or a list."
            )
        return bool(np.all(given))

    given = with_every_key(shared, unknowns)
    return jax.tree.map(flag, spread_over(given, unknowns, False, "`shared`"))


def _checked_solver(solver: Any) -> LevenbergMarquardt:
    solver = LevenbergMarquardt() if solver is None else solver
    scalar = lambda x: x is None or eqx.is_array_like(x) and np.ndim(x) == 0
    usable = type(solver) is LevenbergMarquardt and scalar(solver.atol)
    if not usable or not eqx.tree_equal(
        dataclasses.replace(solver, rtol=None, atol=None), LevenbergMarquardt()
    ):
        raise TypeError(
            "`solver` must be `optsolve.LevenbergMarquardt(rtol, atol)` with scalar "
            f"tolerances, whose steps `global_fit` takes by blocks, but got {solver!r}."
        )
    return solver


def global_fit(
    model: Model,
    x: PyTree,
    y: PyTree,
    p0: PyTree,
    *,
    shared: PyTree,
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
) -> Fit:
    """Fit many individuals at once by least squares, with some parameters in common.

    The result is that of one `curve_fit` of them all, in time and memory linear in
    their number. In `value`, `stderr` and `interval`, a leaf that is not shared has a
    leading axis of individuals, and `to_frame` has a row for each. `covariance` covers
    the shared parameters; `derive` allows for all.

    Arguments not listed here are those of `curve_fit`.

    Args:
        model: `model(x, params)` for one individual, as for `curve_fit`.
        x: Any pytree. An array with a leading axis as long as `y`'s has a row for each
            individual, and any other is shared.
        y: The observations, with a leading axis of individuals. `sigma` and `mask`
            broadcast to it.
        p0: One individual's parameters, from which all start. `bounds` are like it.
        shared: A pytree of booleans like `p0`, true for a leaf that all have in common.
            A dict may leave out the keys that are not shared.
        solver: A `LevenbergMarquardt`, to set its tolerances.
        interval: `"profile"` applies to the shared parameters. The rest keep Wald's.
    """
    inference = Inference(interval, level, errors)
    data = checked_data(model, x, y, sigma, mask)
    count_individuals(data)

    def compute(statement: Statement, settings: Settings) -> tuple[Fit, Any]:
        flags = _checked_shared(shared, statement.unknowns)
        return _compiled(statement, settings, flags, bool(absolute_sigma), inference)

    return _ENTRY.run(
        compute,
        _checked_solver(solver),
        p0,
        data,
        bounds=bounds,
        max_steps=max_steps,
        throw=throw,
        loss=loss,
        f_scale=f_scale,
    )
