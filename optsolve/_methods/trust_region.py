"""The trust region (Nocedal and Wright, chapter 4).

A method supplies only the model, and the step to take when the Newton step is too long.
A step is judged by the ratio of the actual decrease to the predicted one.
"""

import abc
from typing import Any

import jax.numpy as jnp
from jax import lax

from optsolve._batching.control import when
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    largest,
    length,
)
from optsolve._methods.method import (
    STUCK,
    Context,
    Method,
    Proposal,
    Turn,
    is_jammed,
    model_of,
    remaining_error,
    with_root_margin,
)
from optsolve._models.model import UNIMPORTANT, Local, Quadratic, without_zeros
from optsolve._models.steps import Region
from optsolve._problem.problem import Problem
from optsolve._solution import RUNNING

ACCEPTABLE, POOR, GOOD = 1e-4, 0.25, 0.75  # ratios, as in MINPACK
_COLLAPSED = 1e-3  # of the largest that an unknown has been
_OVERHANG = 1.1  # a Newton step may exceed the radius by this factor, as there
# A damped step whose ratio is within these of 1 is far from the model's limits, and the
# region grows by these factors instead of doubling.
_GROWTH = (1e-3, 8.0), (1e-9, 1024.0)
# A rejected step is cut to between these shares, or to `_RETREAT` after a wild miss.
_LEAST_CUT, _MOST_CUT, _RETREAT, _WILD = 0.25, 0.5, 0.1, 1e-3


def estimated_error(context: Context, model: Quadratic, turn: Turn) -> Scalar:
    """At the point just evaluated, from its Newton correction and the last one."""
    previous, latest = (
        model.error(context.tolerance, x, x.newton) for x in (turn.here, turn.there)
    )
    previous = jnp.where(turn.here.finite, previous, jnp.inf)
    error = remaining_error(previous, latest)
    return once(
        with_root_margin(previous, error) if model.problem.seeks_zero else error
    )


def is_closer(context: Context, turn: Turn) -> Flag:
    """Whether the Newton correction has shrunk. That judges a step once the rounding of
    one large residual hides the fall of the others."""
    old, new = (context.tolerance.error(x.newton, x.y) for x in (turn.here, turn.there))
    return new < old


def is_polished(context: Context, turn: Turn) -> Flag:
    """Whether a correction in the last half of the digits has shrunk further."""
    tolerance, there = context.tolerance, turn.there
    rtol = jnp.asarray(tolerance.rtol, there.y.dtype).max()
    error = tolerance.error(there.newton, there.y) * rtol
    last_half = error <= FEW_ROUNDINGS * context.problem.epsilon**0.5
    return last_half & is_closer(context, turn)


def _is_recovering(turn: Turn) -> Flag:
    """Whether an unknown that collapsed towards zero is on its way back. Its first
    steps gain next to nothing, however fast it grows."""
    old, new = jnp.abs(turn.here.y), jnp.abs(turn.there.y)
    return ((new > _OVERHANG * old) & (new < _COLLAPSED * turn.extent)).any()


def _is_spent(model: Quadratic, turn: Turn) -> Any:
    """Whether the fit creeps along a valley that leaves the bounds, at a slope that
    would gain nothing of importance all the way across them."""
    if (box := model.problem.box) is None:
        return False
    old = lax.stop_gradient(model.complete(turn.here))
    step, target = turn.there.y - old.y, old.y + old.newton
    across = model.slope(old, step, old) / largest(step / box.widths)
    leaves = (box.project(target) != target).any()
    return ~turn.fresh & leaves & (model.in_errors(jnp.abs(across)) < UNIMPORTANT)


def _trial(model: Quadratic, here: Local, step: Vector) -> Vector:
    """Clipped to the bounds, or cut short at the first, whichever promises more."""
    problem = model.problem
    clipped = problem.project(here.y + step)
    if problem.box is None:
        return clipped
    cut = problem.project(problem.box.truncated(here.y, step))
    gain = lambda y: lax.stop_gradient(model.predict(here, y - here.y)[0])
    return jnp.where(gain(cut) > gain(clipped), cut, clipped)


def _next_radius(
    radius: Scalar, taken: Scalar, ratio: Scalar, linear: Scalar
) -> Scalar:
    """The step's length is `taken`, and its slope `linear` times the prediction."""
    # The minimum of the parabola through the two values and the first slope.
    cut = linear / (2 * (linear - ratio))
    # Against a steep wall the parabola is too timid, unless the overshoot was wild.
    cut = jnp.where(cut > _WILD, jnp.clip(cut, _LEAST_CUT, _MOST_CUT), _RETREAT)
    growth = jnp.where(ratio > GOOD, 2, 0).astype(ratio.dtype)
    for within, factor in _GROWTH:
        exact = (jnp.abs(ratio - 1) < within) & (_OVERHANG**2 * taken > radius)
        growth = jnp.where(exact, factor, growth)
    return jnp.where(ratio >= POOR, jnp.maximum(growth * taken, radius), cut * taken)


class TrustRegionMethod(Method):
    @abc.abstractmethod
    def model(self, problem: Problem) -> Quadratic: ...

    @abc.abstractmethod
    def restricted_step(
        self, model: Any, here: Local, region: Region
    ) -> tuple[Vector, Scalar]:
        """A step to about the edge of the region, and its damping."""

    def first_damping(self) -> Any:
        return 0.0

    def start(self, context: Context) -> tuple[Vector, Region]:
        y, zero = context.y0, jnp.zeros((), context.y0.dtype)
        return y, Region(zero, jnp.zeros_like(y), zero + self.first_damping())

    def _ratio(
        self, context: Context, model: Quadratic, turn: Turn
    ) -> tuple[Scalar, Scalar, Flag]:
        """The ratio; the same for the slope alone; and if the step was worth trying."""
        old, new = (
            lax.stop_gradient(model.complete(x)) for x in (turn.here, turn.there)
        )
        step = new.y - old.y
        predicted, slope = model.predict(old, step)
        actual = model.decrease(old, new.merit)
        rounding = model.rounding(old)
        if model.problem.seeks_zero and model.of_residuals:
            actual = jnp.where(is_polished(context, turn), predicted, actual)
        else:
            # Where noise hides the decrease, the trapezoid rule on slopes does not.
            noise = model.noise(old, turn.first_objective)
            hidden = (predicted <= noise) & (jnp.abs(actual) <= model.jump(noise))
            by_slopes = (slope + model.slope(new, step, old)) / 2
            actual = jnp.where(hidden, by_slopes, actual)
        ratio = jnp.where(predicted > 0, actual / predicted, -jnp.inf)
        if model.of_residuals:  # which may be nothing but rounding, before and after
            blind = (rounding >= 1) & (new.merit <= rounding * old.merit)
            ratio = jnp.where(blind & is_closer(context, turn), 1, ratio)
        ratio = jnp.where(new.finite, ratio, -jnp.inf)
        return ratio, slope / predicted, ~(jnp.abs(predicted) <= rounding)

    def _resized(
        self, model: Quadratic, turn: Turn, here: Local, state: Region, ratios: Any
    ) -> Region:
        """Its scale has zeros for the unknowns that have had no effect so far."""
        scale = model.region_scale(here, state.scale, turn.fresh)
        step = turn.there.y - turn.here.y
        taken = length(step * (without_zeros(state.scale) / state.radius))
        taken = jnp.fmin(taken, _OVERHANG) * state.radius
        first = model.first_radius(here, without_zeros(scale))
        radius = jnp.where(
            turn.fresh, first, _next_radius(state.radius, taken, *ratios)
        )
        damping = state.damping * jnp.where(turn.fresh, 1, state.radius / radius)
        return Region(radius, scale, damping)

    def step(
        self, context: Context, turn: Turn, state: Region
    ) -> tuple[Proposal, Region]:
        model = model_of(self, context)
        *ratios, mattered = self._ratio(context, model, turn)
        accepted, here = turn.deciding(ratios[0] > ACCEPTABLE)
        here = model.complete(here)
        state = self._resized(model, turn, lax.stop_gradient(here), state, ratios)
        region = state._replace(scale=without_zeros(state.scale))
        step, damping = when(
            ~(region.share(here.newton) <= _OVERHANG),
            lambda: self.restricted_step(model, here, region),
            (here.newton, region.damping),
        )
        trial = _trial(model, here, jnp.where(jnp.isfinite(step), step, 0))
        jammed = is_jammed(context, turn, turn.here.newton)
        jammed |= accepted & _is_spent(model, turn)
        proposal = Proposal(
            trial,
            accepted,
            jnp.where(accepted, estimated_error(context, model, turn), jnp.inf),
            wasted=accepted & ~_is_recovering(turn) | ~mattered,
            jammed=jammed,
            ending=jnp.where((trial == here.y).all(), STUCK, RUNNING),
        )
        return proposal, state._replace(damping=damping)
