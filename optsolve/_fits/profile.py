"""Profile-likelihood limits, for any fit that can be redone with a parameter fixed."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from optsolve._api.arguments import Bounds
from optsolve._api.flatten import Statement
from optsolve._api.solve import Settings, solve
from optsolve._api.unknowns import split_unknowns
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.attach import Perturbation, attach_derivative
from optsolve._fits.march import Course, Ending, march
from optsolve._jax.closure import Closure, trace
from optsolve._linear.vectors import Flag, Scalar, Vector, divide, epsilon, norm
from optsolve._methods.multistart import Multistart
from optsolve._problem.layout import is_complex
from optsolve._problem.problem import Problem
from optsolve._solution import RESULTS, Solution, to_code

# Where rounding a parameter moves it by this share of its standard error, the residuals
# are rounding too. The profile is then noise, and the model is linear across it.
_UNRESOLVED = 0.03
_HIDDEN = 0.1  # of the rise at a limit: so much rounding in the cost hides the limit
# Along a profile, other parameters may lose their effect or have no finite best value.
_SETTLED = RESULTS.successful, RESULTS.singular, RESULTS.nonlinear_divergence


class Profile(NamedTuple):
    """Arrays have the lower side, then the upper, for each profiled parameter."""

    limits: tuple[PyTree, PyTree]  # `None` at a leaf that was not profiled
    endings: Int[Array, "2 k"]
    values: Float[Array, "2 k points"]  # where the profile was evaluated, or NaN
    roots: Float[Array, "2 k points"]  # of twice the rise in cost there
    better: Float[Array, " k"]  # a point below the fit, if an ending says so


class Minimum(NamedTuple):
    """A fit, in flat parameters. Its costs add up to minus a log likelihood."""

    # From a start and bounds, to the parameters, their costs and the result.
    refit: Callable[[Vector, Vector, Vector], tuple[Vector, Array, RESULTS]]
    y: Vector
    costs: Array
    lower: Vector
    upper: Vector
    success: Flag


def minimum_of(
    statement: Statement,
    settings: Settings,
    problem: Problem,
    solution: Solution,
    costs: Callable[[Solution], Array],
) -> Minimum:
    """A solve that is redone by its own solver, and under its own constraints."""
    layout, solver = problem.layout, settings.solver
    if any(map(is_complex, layout.leaves)):
        raise ValueError(
            '`interval="profile"` needs real parameters, but `y0` is complex. Make its '
            "real and imaginary parts separate parameters."
        )
    solver = (
        solver.local(statement.kind, statement.constraints)
        if isinstance(solver, Multistart)
        else solver
    )
    settings = dataclasses.replace(settings, solver=solver, throw=False)
    flat = lambda solution: layout.flatten(split_unknowns(solution.value)[0])

    def refit(*vectors: Vector) -> tuple[Vector, Array, RESULTS]:
        start, lower, upper = map(layout.unflatten, vectors)
        bounds = Bounds(lower, upper, True)
        found = solve(
            dataclasses.replace(statement, unknowns=start, bounds=bounds), settings
        )
        return flat(found), costs(found), found.result

    y = flat(solution)
    lower = jnp.full_like(y, -np.inf) if problem.box is None else problem.box.lower
    upper = jnp.full_like(y, np.inf) if problem.box is None else problem.box.upper
    return Minimum(refit, y, costs(solution), lower, upper, solution.success)


def _fixed(minimum: Minimum, index: Array, value: Scalar, start: Vector) -> tuple:
    here = lax.iota(np.int32, len(start)) == index
    vectors = start, minimum.lower, minimum.upper
    y, costs, result = minimum.refit(*(jnp.where(here, value, x) for x in vectors))
    settled = (to_code(result) == np.array(list(map(to_code, _SETTLED)))).any()
    # The rounding of a long sum would hide the rise, so the terms are subtracted.
    return y, 2 * (costs - minimum.costs).sum().astype(y.dtype), settled


def _tangent(
    fixed: Closure, change: Perturbation, outputs: list[Array], _: Any
) -> list:
    """At a limit the rise stays at the critical value, whatever else moves."""

    def rise(value: Scalar, *inputs: Array) -> Scalar:
        *params, index, start = inputs
        return dataclasses.replace(fixed, params=params)(index, value, start)[1]

    [value] = outputs
    along = lambda value: rise(value, *change.primals)
    slope = jax.jvp(along, (value,), (jnp.ones_like(value),))[1]
    return [-change.push(partial(rise, value)) / slope]


def _course(
    minimum: Minimum, target: Scalar, sign: Scalar, index: Array, row: Vector
) -> Course:
    y = minimum.y
    usable = jnp.isfinite(row[index]) & (row[index] > 0)
    own = (lax.iota(np.int32, len(y)) == index).astype(y.dtype)
    heading = jnp.where(usable & jnp.isfinite(row), row / row[index], own)
    size = jnp.where(y[index] == 0, 1, jnp.abs(y[index]))
    width = jnp.where(usable, target * jnp.sqrt(row[index]), size)
    room = jnp.where(sign > 0, minimum.upper - y, y - minimum.lower)[index]
    noise = 8 * epsilon(y.dtype) * norm(minimum.costs.ravel()).astype(y.dtype)
    return Course(y, sign * heading, width, room, target, noise)


def profile_of(
    minimum: Minimum,
    indices: np.ndarray,
    rows: Float[Array, "k n"],
    target: Scalar,
    unflatten: Callable[[Float[Array, " k"]], PyTree],
) -> Profile:
    """The limits of the parameters at `indices`, which have these rows of covariance.

    `target` is the critical value: infinite, if nothing is known of the noise.
    """
    y, indices = minimum.y, np.asarray(indices, np.int32)
    fixed = trace(partial(_fixed, minimum), indices[0], y[0], y)
    stderr = jnp.sqrt(rows[np.arange(len(indices)), indices])
    rounding = divide(epsilon(y.dtype) * jnp.abs(y[indices]), stderr).max()
    unresolved = (rounding > _UNRESOLVED) | (stderr == 0).all()

    def search(sign: Scalar, index: Array, row: Vector) -> tuple:
        course = _course(minimum, target, sign, index, row)
        hidden = course.noise > _HIDDEN * target**2
        course = course._replace(noise=course.noise + 8 * rounding)
        cases = {
            Ending.LOST: ~minimum.success | hidden,
            Ending.NO_LIMIT: (course.room <= 0) | jnp.isinf(target),
            Ending.FOUND: unresolved | (row[index] == 0),
        }
        first = jnp.select(
            list(cases.values()), list(map(np.int32, cases)), np.int32(0)
        )
        refit = lambda distance, start: fixed(index, y[index] + sign * distance, start)
        end = march(refit, course, first)
        by_wald = jnp.minimum(target * jnp.sqrt(row[index]), course.room)
        distance = jnp.where(first == 0, end.limit(target), by_wald)
        record = jnp.concatenate([end.record, jnp.stack([distance, target])[None]])
        values = y[index] + sign * record[:, 0]
        return end.ending, values, record[:, 1], end.latest.y

    def one_side(sign: Scalar, index: Array, row: Vector) -> tuple:
        ending, values, roots, point = scheduled(lambda: search(sign, index, row))
        found, inputs = ending == np.int32(Ending.FOUND), [*fixed.params, index, point]
        rule = partial(_tangent, dataclasses.replace(fixed, params=[]))
        start = [jnp.where(found, values[-1], np.nan)]
        [limit] = attach_derivative(rule, inputs, start, found, found, throw=False)
        bound = jnp.where(sign > 0, minimum.upper, minimum.lower)[index]
        values = values.at[-1].set(start[0])
        limit = jnp.where(ending == np.int32(Ending.NO_LIMIT), bound, limit)
        return limit, ending, values, roots, point[indices]

    signs = jnp.asarray(np.repeat([-1, 1], len(indices)), y.dtype)
    found = jax.vmap(one_side)(signs, jnp.tile(indices, 2), jnp.tile(rows, (2, 1)))
    limits, endings, values, roots = (x.reshape(2, -1, *x.shape[1:]) for x in found[:4])
    # Limits are measured from the least cost, so none stands if that was not found.
    better = found[1] == np.int32(Ending.BETTER)
    lower, upper = map(unflatten, jnp.where(better.any(), np.nan, limits))
    return Profile((lower, upper), endings, values, roots, found[4][better.argmax()])
