"""From the maximum of a population's likelihood to a `MixedFit`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from optsolve._api.flatten import Statement
from optsolve._fits.covariance import Covariance, safe_sqrt
from optsolve._fits.fit import Uncertainty
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.mixed.estimate import (
    Estimate,
    Likelihood,
    covariance_at,
    estimate,
)
from optsolve._fits.mixed.fit import MixedFit, ResidualNoise, Variation
from optsolve._fits.mixed.population import Population
from optsolve._fits.profile import Minimum, Profile, profile_of
from optsolve._linear.vectors import Scalar, Vector, count, divide, matmul
from optsolve._problem.optimality import Box
from optsolve._solution import RESULTS, SUCCESS, Solution, from_code


def _profile(
    likelihood: Likelihood, found: Estimate, level: float, max_steps: int | None
) -> Profile:
    def refit(
        start: Vector, lower: Vector, upper: Vector
    ) -> tuple[Vector, Scalar, RESULTS]:
        held = dataclasses.replace(likelihood, box=Box(lower, upper, True))
        end = estimate(held, found.at._replace(theta=start), max_steps)
        return end.at.theta, end.at.cost, from_code(end.code)

    at, layout = found.at, likelihood.study.problem.layout
    sides = likelihood.box.lower, likelihood.box.upper
    minimum = Minimum(refit, at.theta, at.cost, *sides, found.code == SUCCESS)
    rows = covariance_at(likelihood.box, at).dense[: layout.size]
    target = critical_value(level, None, at.theta.dtype)
    return profile_of(minimum, np.arange(layout.size), rows, target, layout.unflatten)


def _shrinkage(
    effects: Float[Array, "individuals k"], spread: Vector, observed: Bool[Array, "..."]
) -> Vector:
    variance = divide(effects, spread[None]).var(0, ddof=1, where=observed[:, None])
    return 1 - safe_sqrt(variance)


def _variation(
    population: Population, found: Estimate, covariance: Covariance, observed: Array
) -> Variation:
    theta, modes = found.at.theta, found.at.modes
    reported = lambda theta: population.reported(theta)[1:]
    spread, correlation, _ = values = reported(theta)
    jacobian = jax.jacfwd(lambda theta: ravel_pytree(reported(theta))[0])(theta)
    errors = ravel_pytree(values)[1](covariance.of(jacobian).stderr)
    factor = population.parts(theta).factor
    effects = matmul(modes.u, factor.T)
    roots = jax.vmap(matmul, (0, None))(modes.root, factor.T)
    conditional = safe_sqrt(jnp.square(roots).sum(1))
    return Variation(
        spread=(spread, errors[0]),
        correlation=(correlation, errors[1]),
        noise_stderr=errors[2],
        effects=(effects, jnp.where(covariance.defined, conditional, np.nan)),
        shrinkage=_shrinkage(effects, spread, observed),
        observed=observed,
        failed=found.failed,
    )


def _solution(
    statement: Statement, typical: Any, found: Estimate, limit: Any
) -> Solution:
    culprit = jnp.where(found.failed.any(), found.failed.argmax(), -1)
    stats = {
        "num_steps": found.steps,
        "max_steps": None if limit is None else count(limit),
        "num_evaluations": found.evaluations,
        "num_jacobians": found.evaluations,
        "failed_individual": culprit.astype(np.int32),
    }
    value, result = statement.whole(typical), from_code(found.code)
    return Solution(value, result, found.at.cost, None, stats, None, None)


def assembled(
    statement: Statement,
    likelihood: Likelihood,
    found: Estimate,
    inference: Inference,
    max_steps: int | None,
) -> MixedFit:
    at, rows, population = found.at, likelihood.rows, likelihood.study.population
    layout, solved = likelihood.study.problem.layout, found.code == SUCCESS
    covariance = covariance_at(likelihood.box, at)
    covariance = covariance._replace(defined=covariance.defined & solved)
    if inference.sandwich:
        covariance = covariance.sandwich(at.scores.T)
    typical, *_, noise = population.reported(at.theta)
    size = layout.size
    uncertainty = Uncertainty(
        covariance.dense[:size, :size],
        layout.unflatten(covariance.stderr[:size]),
        jnp.where(solved, covariance.rank, 0),
        count(rows.y.size) if rows.mask is None else rows.mask.sum(dtype=np.int32),
        ResidualNoise(noise),
        _profile(likelihood, found, inference.level, max_steps)
        if inference.profile
        else None,
        statement.bounds,
    )
    observed = jax.vmap(lambda row: jnp.asarray(row.observed))(rows)
    return MixedFit(
        _solution(statement, layout.unflatten(typical), found, max_steps),
        uncertainty,
        inference.level,
        _variation(population, found, covariance, observed),
        population.random,
    )
