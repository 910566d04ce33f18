"""Where a mixed fit starts: from the user's spreads, or from an earlier fit."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from optsolve._api.arguments import Bounds
from optsolve._api.flatten import flat_like
from optsolve._fits.individuals import given
from optsolve._fits.mixed.effects import Random
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.mixed.population import Parts, Population, centring
from optsolve._fits.mixed.subject import Row, Study
from optsolve._linear.vectors import (
    Matrix,
    Scalar,
    Vector,
    concatenate_leaves,
    divide,
    matmul,
)
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box

_LEAST_UNIT = 1e-3  # of a spread or its error, where an earlier fit left a zero


class Glance(NamedTuple):
    """At the starting values, as if the individuals did not differ. It adds up."""

    observations: Int[Array, ""]
    finite: Scalar  # residuals
    squares: dict[str, Scalar]  # of those, for each kind of noise
    information: Matrix | None  # on the effects, if any are correlated


def glance(study: Study, start: Vector, random: Random, row: Row, _: None) -> Glance:
    problem, information = given(study.problem, row.x), None
    if random.blocks:
        mean, jacobian, _ = problem.with_jacobian(problem.project(start))
    else:
        mean, jacobian = problem.function(problem.project(start))[0], None
    misses = mean - row.observed.y
    used = row.observed.where_seen(jnp.isfinite(misses), False)
    if jacobian is not None:
        columns = jnp.stack([jacobian[:, i] for i in random.places])
        columns = jnp.where(used[None] & jnp.isfinite(columns), columns, 0)
        information = matmul(columns, columns.T)
    relative = divide(misses, jnp.hypot(mean, row.observed.y))
    sizes = {"additive": misses, "proportional": relative}
    squares = {name: jnp.square(x).sum(where=used) for name, x in sizes.items()}
    finite = used.sum().astype(mean.dtype)
    return Glance(jnp.asarray(row.count), finite, squares, information)


class Start(eqx.Module):
    unknowns: PyTree
    bounds: Bounds | None
    spreads: list[Any]  # in parts
    # An earlier fit's factor with the errors of its spreads, and its noise with errors.
    factor: tuple[Matrix, Vector] | None
    noise: dict[str, tuple[Scalar, Scalar]]
    random: Random = eqx.field(static=True)
    levels: tuple[str, ...] = eqx.field(static=True)


def inherited(fit: MixedFit, random: Random) -> tuple[Any, dict[str, Any]]:
    """A `Start`'s `factor`, if the effects have the same structure, and `noise`."""
    factor = fit._variation.factor, fit._variation.spread[1]
    noise = {name: (x, fit.noise_stderr[name]) for name, x in fit.noise.items()}
    return factor if random == fit._random else None, noise


def _unit(value: Array, size: Array, error: Array) -> Array:
    error = jnp.where(jnp.isfinite(error), error, 0)
    unit = jnp.maximum(jnp.abs(value), _LEAST_UNIT * jnp.hypot(size, error))
    return jnp.where(unit > 0, unit, 1)


def _factors(start: Start, information: Any, dtype: Any) -> tuple[Matrix, Matrix]:
    """The starting factor, and the basis that it is measured in."""
    if start.factor is None:
        spreads = concatenate_leaves(start.spreads, dtype)
        basis = factor = jnp.diag(spreads)
        if information is not None:
            basis = centring(start.random, information) * spreads[None]
        return factor, basis
    factor, errors = (x.astype(dtype) for x in start.factor)
    fixed = [start.random.slot_of(i).fixed for i in range(len(factor))]
    own, spreads = jnp.diagonal(factor), jnp.sqrt(jnp.square(factor).sum(1))
    units = jnp.where(np.array(fixed), own, _unit(own, spreads, errors))
    return factor, factor + jnp.diag(units - own)


def _box(start: Start, layout: Layout, theta: Vector) -> Box:
    """Bounds on the typical values, and none on the rest of `theta`."""
    typical, bounds = theta[: layout.size], start.bounds

    def side(given: PyTree, far: float) -> Vector:
        own = far if bounds is None else layout.representable(flat_like(given, layout))
        own = jnp.where(start.random.pinned, typical, own)
        return jnp.pad(own, (0, len(theta) - len(own)), constant_values=far)

    lower, upper = (None, None) if bounds is None else (bounds.lower, bounds.upper)
    return Box(side(lower, -np.inf), side(upper, np.inf), True)


def starting(start: Start, seen: Glance) -> tuple[Population, Vector, Box]:
    """A noise level that is not given errs on the safe, large side."""
    seen, dtype = lax.stop_gradient(seen), seen.finite.dtype
    layout = Layout.of(start.unknowns, dtype)
    factor, basis = _factors(start, seen.information, dtype)
    levels, units = {}, {}
    for name in start.levels:
        size = jnp.sqrt(seen.squares[name] / seen.finite)
        guess = jnp.where(size > 0, size, 1), 0 * seen.finite
        levels[name], error = (x.astype(dtype) for x in start.noise.get(name, guess))
        units[name] = _unit(levels[name], levels[name], error)
    population = Population(basis, units, start.random)
    theta = population.flat(Parts(layout.flatten(start.unknowns), factor, levels))
    return population, theta, _box(start, layout, theta)
