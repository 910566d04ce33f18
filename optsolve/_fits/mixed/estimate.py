"""The population's maximum likelihood, and its derivatives in the data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from optsolve._api.batch_map import map_in_trace
from optsolve._batching.containment import invalidate
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.attach import Perturbation, attach_derivative
from optsolve._driver.reporting import ProgressBar
from optsolve._fits.covariance import Covariance, from_hessian
from optsolve._fits.mixed.marginal import (
    Approximation,
    Marginal,
    Mode,
    expand,
    find_mode,
    joint_gradient,
    mode_response,
)
from optsolve._fits.mixed.outer import Expansion, maximise
from optsolve._fits.mixed.subject import Row, Study
from optsolve._jax.closure import split_arrays
from optsolve._linear.vectors import Flag, Vector, matvec
from optsolve._problem.optimality import Box
from optsolve._solution import RESULTS, RUNNING, SUCCESS, to_code

_SINGULAR = (
    "The derivative of this fit is undefined: the data do not determine every "
    "parameter. Freeze those with an infinite `stderr`, using `bounds`."
)


class Likelihood(eqx.Module):
    study: Study
    rows: Row  # with a leading axis
    box: Box
    how: Approximation = eqx.field(static=True)


class Estimate(NamedTuple):
    at: Expansion
    code: Int[Array, ""]
    failed: Bool[Array, " individuals"]
    steps: Int[Array, ""]
    evaluations: Int[Array, ""]


def _one(study: Study, how: Approximation, own: tuple) -> Marginal:
    row, last, (theta, step, recheck) = own

    def compute() -> Marginal:
        start = last.u + matvec(last.slope, step)
        u = find_mode(study, row, theta, start, last.root, recheck)
        return expand(study, row, how, u, theta)

    return scheduled(compute)


def _summed(theta: Vector, each: Marginal) -> Expansion:
    cost, gradient, hessian = (x.sum(0) for x in each[:3])
    return Expansion(theta, cost, gradient, hessian, each.score, each.mode, each.found)


def _evaluate(
    likelihood: Likelihood, theta: Vector, last: Expansion, recheck: Flag
) -> Expansion:
    # These come from the last `batch_map`, so they are on its mesh and must be mapped.
    repeated = lambda x: jnp.broadcast_to(x, (len(last.found), *x.shape))
    trial = tuple(map(repeated, (theta, theta - last.theta, recheck)))
    one = eqx.Partial(_one, likelihood.study, likelihood.how)
    each = map_in_trace(one, (likelihood.rows, last.modes, trial))
    return _summed(theta, each)


def unstarted(theta: Vector, individuals: int, effects: int) -> Expansion:
    zeros, n = partial(jnp.zeros, dtype=theta.dtype), len(theta)
    root = zeros((individuals, 1, 1)) + jnp.eye(effects, dtype=theta.dtype)[None]
    modes = Mode(zeros((individuals, effects)), root, zeros((individuals, effects, n)))
    sums = zeros(()), zeros(n), zeros((n, n)), zeros((individuals, n))
    return Expansion(theta, *sums, modes, jnp.zeros(individuals, bool))


def covariance_at(box: Box, at: Expansion, conditional: bool = False) -> Covariance:
    """`conditional` holds the parameters on a bound, and not only the frozen."""
    held = ~box.free(at.theta, at.gradient)
    free = jnp.diag((~held if conditional else ~box.frozen).astype(at.theta.dtype))
    return from_hessian(at.hessian, at.gradient, at.theta, free, held)[0]


def _floats(at: Expansion) -> list[Array]:
    return [*at[:5], *at.modes]


def _from_floats(floats: list[Array], found: Array) -> Expansion:
    return Expansion._make([*floats[:5], Mode(*floats[5:]), found])


def _tangents(
    rebuild: Callable[[list[Any]], Likelihood],
    throw: bool,
    change: Perturbation,
    outputs: list[Array],
    _: Any,
) -> list[Array]:
    """The implicit function theorem, for the modes and then for `theta`."""
    at = _from_floats(outputs, jnp.asarray(True))
    here = rebuild(change.primals)
    respond = lambda row, u: mode_response(here.study, row, u, at.theta)[1]
    inverses = jax.vmap(respond)(here.rows, at.modes.u)

    def evaluated(*inputs: Array) -> Expansion:
        likelihood, theta = rebuild(list(inputs[:-1])), inputs[-1]

        def one(row: Row, u: Vector, inverse: Array) -> Marginal:
            u = u - matvec(inverse, joint_gradient(likelihood.study, row, u, theta))
            return expand(likelihood.study, row, likelihood.how, u, theta)

        each = jax.vmap(one)(likelihood.rows, at.modes.u, inverses)
        return _summed(theta, each)

    def bound(*inputs: Array) -> Vector:
        box = rebuild(list(inputs)).box
        return jnp.where(at.theta <= box.lower, box.lower, box.upper)

    d_held = jnp.where(here.box.free(at.theta, at.gradient), 0, change.push(bound))
    d_gradient = change.plus(at.theta, d_held).push(lambda *xs: evaluated(*xs).gradient)
    inverse = covariance_at(here.box, at, conditional=True)
    d_theta = d_held - inverse.units * matvec(
        inverse.matrix, inverse.units * d_gradient
    )
    singular = ~inverse.identified[: here.study.population.random.size].all()
    d_theta = invalidate(
        d_theta, singular, change.tangents, _SINGULAR if throw else None
    )
    return change.plus(at.theta, d_theta).push(lambda *xs: _floats(evaluated(*xs)))


def estimate(
    likelihood: Likelihood,
    start: Expansion,
    max_steps: int | None,
    throw: bool = False,
    progress: bool = False,
) -> Estimate:
    inputs, rebuild = split_arrays(likelihood)
    fixed, start = rebuild(lax.stop_gradient(inputs)), lax.stop_gradient(start)
    ordered = (fixed.box.lower <= fixed.box.upper).all()
    empty = ~jnp.any(jax.vmap(lambda row: row.observed)(fixed.rows))
    refused = jnp.where(empty, to_code(RESULTS.no_data), RUNNING)
    refused = jnp.where(ordered, refused, to_code(RESULTS.bad_bounds))
    start = start._replace(theta=fixed.box.project(start.theta))
    bar = ProgressBar("step") if progress else None
    observe = None if bar is None else bar.count_step
    end = maximise(
        partial(_evaluate, fixed), start, fixed.box, max_steps, refused, observe
    )
    if bar is not None:
        bar.close_after(end.code)
    best: Any = end.answer.extras[0]
    solved = end.code == SUCCESS
    rule = partial(_tangents, rebuild, throw)
    floats = attach_derivative(rule, inputs, _floats(best), solved, solved, throw)
    # The input was finite, if the start was unusable only for want of a mode.
    lost = (end.code == to_code(RESULTS.nonfinite_input)) & jnp.isfinite(best.cost)
    code = jnp.where(lost, to_code(RESULTS.stalled), end.code)
    at = _from_floats(floats, best.found)
    return Estimate(at, code, end.report & ~solved, end.steps, end.evaluations)
