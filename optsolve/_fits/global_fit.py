"""`global_fit`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from optsolve._api.arguments import Bounds
from optsolve._api.compilation import compiled
from optsolve._api.flatten import Statement, flat_like
from optsolve._api.solve import Settings
from optsolve._api.unknowns import split_unknowns, spread_over, with_every_key
from optsolve._fits.curve_fit import check_loss_suits, fitted_noise, profile_target
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.elimination import GlobalInformation, GlobalLeastSquares, Own
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.fitted import Fitted, at_solution, errors_of
from optsolve._fits.front_end import Entry, solve_unless_empty, starting_values
from optsolve._fits.global_result import GlobalFit, Sharing
from optsolve._fits.individuals import (
    call_model,
    count_individuals,
    flatten_first,
    for_anybody,
    for_each,
    individual,
    joined,
    split_rows,
    with_float_data,
    without_any_gaps,
)
from optsolve._fits.information import unless_saddle
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.noise import Noise, NormalNoise
from optsolve._fits.normal import moments, scored
from optsolve._fits.profile import Profile, minimum_of, profile_of
from optsolve._fits.residuals import (
    count_observations,
    noise_of,
    normal_costs,
    residuals,
)
from optsolve._jax.closure import is_tracer, split_arrays
from optsolve._linear.vectors import matmul
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Solver
from optsolve._methods.scoring import by_scoring
from optsolve._models.bordered import Blocks, BorderedModel
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box, Minimum
from optsolve._problem.problem import Problem
from optsolve._solution import Solution

_ENTRY = Entry("global_fit", "least_squares", residuals, part=individual)


class _Options(NamedTuple):
    shared: PyTree
    starts: PyTree  # of an earlier fit, with a row for each individual in every leaf
    may_be_empty: bool  # whether an individual may have no observations
    absolute: bool
    inference: Inference


class _Eliminating(LevenbergMarquardt):
    blocks: Blocks = eqx.field(kw_only=True)

    def model(self, problem: Problem) -> BorderedModel:
        return BorderedModel(problem, self.blocks)


class _Restated(NamedTuple):
    """The problem in `(own, shared)` arrays."""

    statement: Statement
    sharing: Sharing
    outputs: Layout  # of a row of residuals
    whole: Callable[[Array, Array], PyTree]  # one individual's parameters
    first: Problem  # one individual's, in the user's own order


def _restated(statement: Statement, options: _Options) -> _Restated:
    data = with_float_data(statement.args, statement.whole(statement.unknowns))
    data = without_any_gaps(data)
    problem, y0, outputs = flatten_first(dataclasses.replace(statement, args=data))
    parts = eqx.partition(problem.layout.unflatten(y0), options.shared)[::-1]
    sharing = Sharing(*(Layout.of(part, y0.dtype) for part in parts))
    whole = lambda own, shared: statement.whole(sharing.combined(own, shared))

    def each(unknowns: tuple[Array, Array], data: Data) -> Any:
        own, shared = unknowns
        if data.is_least_squares:
            one = lambda data, own: outputs.flatten(residuals(whole(own, shared), data))
            return for_each(one, data, own)
        found = for_each(lambda data, own: moments(data, whole(own, shared)), data, own)
        estimates_level = data.sigma_of is None and not options.absolute
        return scored(*found, estimates_level=estimates_level)

    bounds, layouts = statement.bounds, (sharing.own, sharing.shared)
    if bounds is not None:
        flat = lambda side: tuple(map(flat_like, sharing.parted(side), layouts))
        bounds = Bounds(flat(bounds.lower), flat(bounds.upper), bounds.may_freeze)
    own, common = map(Layout.flatten, layouts, parts)
    own = jnp.tile(own[None], (count_individuals(data), 1))
    if options.starts is not None:
        rows = sharing.parted(options.starts)[0]
        own = jax.vmap(sharing.own.flatten, axis_size=len(own))(rows)
    changes = {"unknowns": (own, common), "others": (None, None), "bounds": bounds}
    if not data.is_least_squares:
        changes |= {"kind": "minimum", "has_aux": True}
    restated = dataclasses.replace(statement, fn=each, args=data, **changes)
    return _Restated(restated, sharing, outputs, whole, problem)


def _may_be_empty(data: Data) -> bool:
    if data.mask is None or any(map(is_tracer, data.mask)):
        return data.mask is not None
    rows = lambda x, y: np.broadcast_to(x, y.shape).any(tuple(range(1, y.ndim)))
    return not np.any(list(map(rows, data.mask, jax.tree.leaves(data.y))), 0).all()


def _with_empty_held(statement: Statement) -> Statement:
    """Nothing determines the own parameters of an individual with no observations. If
    they were free, the solution would have no derivative."""
    (own, shared), given = statement.unknowns, statement.bounds
    empty = for_each(count_observations, statement.args)[:, None] == 0
    far = lambda x: (jnp.full_like(own, x), jnp.full_like(shared, x))
    lower, upper = (given.lower, given.upper) if given else (far(-np.inf), far(np.inf))
    like = partial(jnp.broadcast_to, shape=own.shape)
    start = jnp.clip(lax.stop_gradient(own), like(lower[0]), like(upper[0]))
    held = lambda side: (jnp.where(empty, start, like(side[0])), side[1])
    return dataclasses.replace(statement, bounds=Bounds(held(lower), held(upper), True))


def _information(
    stated: _Restated, solution: Solution, sandwich: bool
) -> GlobalInformation:
    (own, shared), level = solution.value, solution.aux.level
    rows, rest = split_rows(stated.statement.args)
    arrays, with_arrays = split_arrays(rows)
    sizes = own.shape[1], len(shared), int(level is not None)

    def cost(row: list[Array], y: Array) -> tuple[Array, list[Array]]:
        own, shared, level = lax.split(y, sizes)
        data = joined(with_arrays(row), rest)
        observed, mean, sigma = moments(data, stated.whole(own, shared))
        costs = observed.costs(mean, sigma * level.prod()).astype(y.dtype)
        return costs.sum()[None], [costs]

    shared = shared if level is None else jnp.append(shared, level.astype(own.dtype))
    ys = jnp.hstack([own, jnp.tile(shared[None], (len(own), 1))])
    box, bounds = None, stated.statement.bounds
    if bounds is not None:
        free = jnp.full(sizes[2], np.inf, ys.dtype)
        lower, upper = [*bounds.lower, -free], [*bounds.upper, free]
        box = Box(jnp.concatenate(lower), jnp.concatenate(upper), bounds.may_freeze)
    problem = for_anybody(stated.first, cost, [x[0] for x in arrays], ys[0])
    problem = dataclasses.replace(problem, optimality=Minimum(box))
    return GlobalInformation(problem, ys, arrays, *sizes[:2], sandwich)


class _Judged(NamedTuple):
    """A solved fit, as its errors and profiles see it."""

    fun: PyTree
    count: Array
    noise: Noise
    fitted: Fitted


def _judged(stated: _Restated, solution: Solution, options: _Options) -> _Judged:
    statement, sandwich = stated.statement, options.inference.sandwich
    if not (data := statement.args).is_least_squares:
        noise = fitted_noise(data, solution.aux.level)
        fitted = _information(stated, solution, sandwich)
        return _Judged(solution.fun, count_observations(data), noise, fitted)
    fun = jax.vmap(stated.outputs.unflatten)(solution.fun)
    count, blocks = count_observations(data, fun), Blocks(*solution.value[0].shape)
    given = statement.f_scale, count, statement.loss, options.absolute, sandwich
    fitted = GlobalLeastSquares(*at_solution(statement, solution), *given, blocks)
    return _Judged(fun, count, noise_of(statement, fun, options.absolute), fitted)


def _profile(
    stated: _Restated,
    settings: Settings,
    solution: Solution,
    found: Uncertainty,
    *rest: Any,
) -> Profile:
    (own, level), noise, size = rest, found.noise, stated.sharing.shared.size
    problem, y = at_solution(stated.statement, solution)
    dof = found.observations - found.rank
    costs, target = lambda x: -x.aux.terms, critical_value(level, None, y.dtype)
    if isinstance(noise, NormalNoise):
        costs = partial(normal_costs, noise, solution, dof)
        target = profile_target(noise, dof, level, y.dtype)
    coupling = own.coupling.reshape(-1, len(own.shared))
    return profile_of(
        minimum_of(stated.statement, settings, problem, solution, costs),
        len(coupling) + np.arange(size),
        jnp.hstack([-matmul(own.shared[:size], coupling.T), found.covariance]),
        target,
        stated.sharing.shared.unflatten,
    )


@partial(compiled, uses=call_model)
def _compiled(
    given: Statement, settings: Settings, options: _Options
) -> tuple[Fit, Any]:
    stated, inference = _restated(given, options), options.inference
    statement, sharing = stated.statement, stated.sharing
    blocks, solver = Blocks(*statement.unknowns[0].shape), settings.solver
    solver = _Eliminating(solver.rtol, solver.atol, blocks=blocks)
    solver = solver if given.args.is_least_squares else by_scoring(solver, False)
    settings = dataclasses.replace(settings, solver=solver)
    posed = _with_empty_held(statement) if options.may_be_empty else statement
    solution = solve_unless_empty(posed, settings)
    fun, count, noise, fitted = _judged(stated, solution, options)
    solution, errors = unless_saddle(solution, errors_of(fitted, solution.success))
    own, stderr = Own(*errors.blocks), sharing.combined(*blocks.split(errors.stderr))
    # The noise counts its own level.
    hidden = (len(own.shared) > sharing.shared.size) * (errors.rank > 0)
    rank = errors.rank - hidden.astype(np.int32)
    found = Uncertainty(
        errors.covariance, stderr, rank, count, noise, None, given.bounds
    )
    if inference.profile and sharing.shared.size:
        profile = _profile(stated, settings, solution, found, own, inference.level)
        found = found._replace(profile=profile)
    value = given.whole(sharing.combined(*solution.value))
    solution = Solution(value, solution.result, fun, None, solution.stats, None, None)
    left = _ENTRY._replace(kind=statement.kind).left(solution, settings)
    return GlobalFit(solution, found, inference.level, own, sharing), left


def _from_earlier(fit: GlobalFit, count: int) -> tuple[PyTree, PyTree, PyTree]:
    """The first individual's parameters, which are shared, and everybody's."""
    if fit._individuals != count:
        raise ValueError(
            f"`p0` is a fit of {fit._individuals} individuals, but `y` has {count}. "
            "Pass one individual's parameters instead."
        )
    own, shared = fit._sharing.parted(split_unknowns(fit.value)[0])
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), shared)
    return fit._individual(fit.value, 0), fit._sharing.flags, eqx.combine(own, rows)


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
    shared: PyTree = None,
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
        y: The observations, with a leading axis of individuals. `sigma`, `mask`,
            `below` and `above` broadcast to it. A `sigma` function sees one individual.
        p0: One individual's parameters, from which all start. `bounds` are like it.
            Or an earlier fit of the same individuals, whose `shared` is the default.
        shared: A pytree of booleans like `p0`, true for a leaf that all have in common.
            A dict may leave out the keys that are not shared.
        solver: A `LevenbergMarquardt`, to set its tolerances.
        interval: `"profile"` applies to the shared parameters. The rest keep Wald's.
    """
    inference = Inference(interval, level, errors)
    data = checked_data(model, x, y, sigma, mask, below, above)
    check_loss_suits(data, loss)
    count, starts = count_individuals(data), None
    if starting_values(p0, GlobalFit) is not p0:
        p0, flags, starts = _from_earlier(p0, count)
        shared = flags if shared is None else shared
    if shared is None:
        raise TypeError(
            "`shared` must say which parameters all individuals have in common, as in "
            '`shared={"rate": True}`.'
        )

    def compute(statement: Statement, *rest: Any) -> tuple[Fit, Any]:
        flags = _checked_shared(shared, statement.unknowns)
        options = _Options(
            flags, starts, _may_be_empty(data), bool(absolute_sigma), inference
        )
        return _compiled.with_last(options)(statement, *rest)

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
