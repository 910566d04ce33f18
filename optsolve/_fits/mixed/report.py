"""From the maximum of a population's likelihood to a `MixedFit`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from optsolve._api.flatten import Statement
from optsolve._fits.fit import Uncertainty
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.mixed.estimate import Likelihood, covariance_at, estimate
from optsolve._fits.mixed.fit import Individuals, MixedFit, Variation
from optsolve._fits.mixed.marginal import Terms
from optsolve._fits.mixed.outer import Maximum, small_program
from optsolve._fits.mixed.population import Population
from optsolve._fits.noise import GivenLikelihood, Noise, NormalLikelihood, ResidualNoise
from optsolve._fits.profile import Minimum, Profile, profile_of
from optsolve._linear.vectors import Matrix, Vector
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box
from optsolve._solution import RESULTS, SUCCESS, Solution, from_code, to_code


def _profile(
    likelihood: Likelihood, found: Maximum, layout: Layout, level: float, limit: Any
) -> Profile:
    def refit(
        start: Vector, lower: Vector, upper: Vector
    ) -> tuple[Vector, Array, RESULTS]:
        held = likelihood._replace(box=Box(lower, upper, True))
        end = estimate(held, at._replace(theta=start), limit)
        return end.best.theta, end.best.each.terms.cost, from_code(end.code)

    at, box = found.best, likelihood.box
    sides, solved = (box.lower, box.upper), found.code == SUCCESS
    minimum = Minimum(refit, at.theta, at.each.terms.cost, *sides, solved)
    rows = covariance_at(box, at.theta, at.total).dense[: layout.size]
    target = critical_value(level, None, at.theta.dtype)
    return profile_of(minimum, np.arange(layout.size), rows, target, layout.unflatten)


class _Ending(NamedTuple):
    """What is known of a fit's end, apart from its individuals."""

    unknowns: PyTree
    population: Population
    box: Box
    theta: Vector
    total: Terms
    code: Array
    steps: Array
    sandwich: Any  # `None` or true


class _Estimates(NamedTuple):
    value: PyTree
    stderr: PyTree
    covariance: Matrix
    rank: Array
    variation: Variation
    levels: dict[str, Array]
    code: Array
    steps: Array


def _estimates(end: _Ending) -> _Estimates:
    population, theta, solved = end.population, end.theta, end.code == SUCCESS
    covariance = covariance_at(end.box, theta, end.total)
    covariance = covariance._replace(defined=covariance.defined & solved)
    if end.sandwich is not None:
        covariance = covariance.sandwich_around(end.total.products)
    spread, correlation, levels = values = population.reported(theta)
    jacobian = jax.jacfwd(lambda theta: ravel_pytree(population.reported(theta))[0])
    errors = ravel_pytree(values)[1](covariance.of(jacobian(theta)).stderr)
    layout = Layout.of(end.unknowns, theta.dtype)
    factor = population.parts(theta).factor
    # The input was finite, if the start was unusable only for want of a mode.
    lost = (end.code == to_code(RESULTS.nonfinite_input)) & jnp.isfinite(end.total.cost)
    return _Estimates(
        layout.unflatten(theta[: layout.size]),
        layout.unflatten(covariance.stderr[: layout.size]),
        covariance.dense[: layout.size, : layout.size],
        jnp.where(solved, covariance.rank, 0),
        Variation(factor, (spread, errors[0]), (correlation, errors[1]), errors[2]),
        levels,
        jnp.where(lost, to_code(RESULTS.stalled), end.code),
        jnp.maximum(end.steps, 0),
    )


def _noise(statement: Statement, levels: dict[str, Array]) -> Noise:
    if statement.args.sigma_of is not None:
        return NormalLikelihood(np.array(np.nan), None)  # pyright: ignore[reportArgumentType]
    return ResidualNoise(levels) if levels else GivenLikelihood()


def assembled(
    statement: Statement,
    likelihood: Likelihood,
    found: Maximum,
    inference: Inference,
    limit: int | None,
) -> MixedFit:
    (cohort, population, box, how), (theta, total, each) = likelihood, found.best
    end = statement.unknowns, population, box, theta, total, found.code, found.steps
    own = small_program(_estimates, cohort.held)(
        _Ending(*end, inference.sandwich or None)
    )
    xp, profile = cohort.arrays, None
    solved = xp.asarray(own.code) == SUCCESS
    failed = (found.failures > 0) & ~solved
    stats = {
        "num_steps": own.steps,
        "max_steps": None if limit is None else np.int32(limit),
        "num_evaluations": found.evaluations,
        "num_jacobians": found.evaluations,
        "failed_individual": xp.where(failed.any(), failed.argmax(), -1).astype(
            np.int32
        ),
    }
    if inference.profile:
        layout = Layout.of(statement.unknowns, theta.dtype)
        profile = _profile(likelihood, found, layout, inference.level, limit)
    errors = xp.where(solved, each.mode.stderr, np.nan)
    people = Individuals(
        (each.mode.effects, errors), each.terms.observations > 0, failed
    )
    stats, people, total = (
        jax.device_put((stats, people, total))
        if cohort.held
        else (stats, people, total)
    )
    value, noise = statement.whole(own.value), _noise(statement, own.levels)
    found_errors = own.covariance, own.stderr, own.rank, total.observations
    return MixedFit(
        Solution(value, from_code(own.code), total.cost, None, stats, None, None),
        Uncertainty(*found_errors, noise, profile, statement.bounds),
        inference.level,
        own.variation,
        people,
        population.random,
        how,
    )
