"""How well a trust-region step did, and what that says about the radius.

The measure is the ratio of the actual decrease to the predicted one (Nocedal and
Wright, 4.1). Where noise hides the actual decrease, slopes stand in for values.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from optsolve._batching.control import when
from optsolve._iteration.convergence import Past, noise_share, objective_noise
from optsolve._iteration.tolerance import Tolerance
from optsolve._linear.vectors import Flag, Scalar, Vector, divide
from optsolve._models.model import Linearisation, Model, without_zeros
from optsolve._problem.problem import Point

ACCEPTABLE, POOR, GOOD = 1e-4, 0.25, 0.75  # MINPACK's
# A damped step whose ratio is within these of 1 is far from the model's limits, and the
# region grows by these factors instead of doubling.
_GROWTH = (1e-3, 8.0), (1e-9, 1024.0)
# A rejected step is cut to between these shares, or to `_RETREAT` after a wild miss.
_LEAST_CUT, _MOST_CUT, _RETREAT, _WILD = 0.25, 0.5, 0.1, 1e-3
# Any function that is not quantised shows a decrease, or a change of slope, this large.
_VISIBLE = 0.01
# A step that overshoots, though it asks only this share of the Newton step's decrease,
# has met more curvature than the model has.
_TIMID = 1e-3


class Step(NamedTuple):
    predicted: Scalar  # decrease
    slope: Scalar  # its linear part
    length: Scalar
    damping: Scalar
    full: Flag  # whether it is the undamped Newton step


def _noise(model: Model, here: Linearisation, past: Past) -> Scalar:
    """The decrease below which values may be noise."""
    if model.of_residuals:
        return noise_share(model.problem) + here.noise
    shortest = model.problem.epsilon * jnp.square(here.data.scale * here.y).min()
    return objective_noise(model.problem, here.merit, past.first_merit) + shortest


class Comparison(NamedTuple):
    """A trial point against the accepted one, by values alone."""

    y: Vector
    merit: Scalar
    finite: Flag
    actual: Scalar  # decrease
    ratio: Scalar

    def is_noise(self, noise: Scalar, step: Step) -> Flag:
        small = (step.predicted <= noise) & (jnp.abs(self.actual) <= noise)
        return self.finite & (step.predicted > 0) & small

    def is_unchanged(self, step: Step) -> Flag:
        return self.finite & (self.actual == 0) & (step.predicted > _VISIBLE)

    def is_promising(
        self, model: Model, old: Linearisation, step: Step, past: Past
    ) -> Flag:
        """Whether the point may be accepted, once its slope is known."""
        noise = _noise(model, model.complete(old), past)
        return (
            (self.ratio > ACCEPTABLE)
            | self.is_noise(noise, step)
            | self.is_unchanged(step)
        )


def compare(
    model: Model,
    old: Linearisation,
    step: Step,
    point: Point,
    finite: Flag,
    first: Flag,
) -> Comparison:
    merit = model.merit(point)
    finite &= jnp.isfinite(merit)
    actual = lax.stop_gradient(model.decrease(old, merit))
    ratio = jnp.where(step.predicted > 0, actual / step.predicted, -jnp.inf)
    ratio = jnp.where(finite, jnp.where(first, 1, ratio), -jnp.inf)
    return Comparison(point.y, merit, finite, actual, ratio)


class Outcome(NamedTuple):
    ratio: Scalar
    finite: Flag
    negligible: Flag  # whether the predicted decrease was within the noise
    unresolved: Flag  # whether the function's own rounding hid the step
    at_kink: Flag  # whether the gradient jumped within the rounding floor

    @property
    def accepted(self) -> Flag:
        return self.ratio > ACCEPTABLE


def refine(
    model: Model,
    tolerance: Tolerance,
    old: Linearisation,
    there: Linearisation,
    step: Step,
    past: Past,
    comparison: Comparison,
    stale: Flag,
) -> Outcome:
    """The comparison, now that the slope at the trial point is known."""
    old, there = lax.stop_gradient((old, there))
    noise, rounding, no = _noise(model, old, past), old.noise, jnp.asarray(False)
    if model.problem.seeks_zero and model.of_residuals:
        # An equation that was exactly zero has a rounding error at the trial only.
        rounding = jnp.fmax(rounding, there.noise * divide(there.merit, old.merit) ** 2)
    is_noise = comparison.is_noise(jnp.maximum(noise, rounding), step)
    unchanged = comparison.is_unchanged(step) & ~stale

    def by_slopes() -> tuple[Scalar, Flag, Flag]:
        slope = model.slope(there, there.y - old.y, old)
        # The trapezoid rule gives the decrease without subtracting two costs.
        ratio, at_kink = (step.slope + slope) / (2 * step.predicted), no
        if model.problem.seeks_zero and model.of_residuals:
            # One equation's rounding can hide the rest; corrections still show.
            scale = without_zeros(past.longest)
            closer = model.distance(there, scale) < model.distance(old, scale)
            ratio = jnp.where(rounding >= 1, closer.astype(ratio.dtype), ratio)
        elif model.of_residuals:
            overshot = (
                is_noise & (slope < 0) & (step.predicted < _TIMID * old.decrement)
            )
            ratio = jnp.where(overshot, jnp.minimum(ratio, POOR / 2), ratio)
            floor = tolerance.floor(old.y, past.typical)
            at_kink = overshot & (jnp.abs(there.y - old.y) <= floor).all()
        # The same value and the same slope, where the model promised much less.
        unresolved = unchanged & (jnp.abs(slope - step.slope) <= _VISIBLE * step.slope)
        return (
            jnp.where(is_noise, ratio, comparison.ratio),
            unresolved,
            at_kink & there.finite,
        )

    ratio, *flags = when(is_noise | unchanged, by_slopes, (comparison.ratio, no, no))
    ratio = jnp.where(there.finite, ratio, -jnp.inf)
    return Outcome(ratio, comparison.finite, step.predicted <= noise, *flags)


def next_radius(
    step: Step, radius: Scalar, ratio: Scalar, stale: Flag, idling: Flag
) -> Scalar:
    # The minimum of the parabola through the two values and the first slope.
    cut = step.slope / (2 * (step.slope - ratio * step.predicted))
    # Against a steep wall the parabola is too timid, unless the overshoot was wild.
    cut = jnp.where(cut > _WILD, jnp.clip(cut, _LEAST_CUT, _MOST_CUT), _RETREAT)
    # After a setback, a model that is exact may only be so as far as a kink.
    miss = jnp.where(step.full | idling, 1, jnp.abs(ratio - 1))
    growth = jnp.full_like(ratio, 2)
    for within, factor in _GROWTH:
        growth = jnp.where(miss < within, factor, growth)
    grown = jnp.where(step.full | (ratio > GOOD), growth * step.length, radius)
    # A poor step from an old Jacobian says nothing about the region.
    shrunk = jnp.where(stale, radius, cut * step.length)
    return jnp.where(ratio < POOR, shrunk, jnp.maximum(grown, radius))
