"""The trust-region loop: accept or reject, resize, and decide when to stop.

A method supplies only the local model and the step to take when the Newton step is too
long.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select, when
from optsolve._iteration.convergence import (
    PROGRESS_TO_ROOT,
    ROOT_CUT,
    ROOT_MARGIN,
    corrections_fit,
)
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    bump,
    count,
    divide,
    largest,
    length,
)
from optsolve._models.model import Model, Modeller
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, RUNNING, outcome

# Ratios of the actual decrease to the predicted one.
_ACCEPTABLE, _POOR, _GOOD = 1e-4, 0.25, 0.75
_CLOSE, _EXACT = 1e-3, 1e-9  # distances of that ratio from 1
# Steps without progress before giving up, in general and at the rounding floor.
_PATIENCE, _PATIENCE_AT_FLOOR = 12, 3


class _Step(NamedTuple):
    """The step under trial."""

    predicted: Scalar
    slope: Scalar
    length: Scalar
    damping: Scalar
    full: Flag  # whether it is the undamped Newton step


class _State(NamedTuple):
    model: Model
    step: _Step
    radius: Scalar
    error: Scalar  # at `model.y`, in tolerances
    least_distance: Scalar
    first_level: Scalar
    extent: Vector
    idle: Int[Array, ""]  # steps since the last real progress
    stale: Flag  # whether the model's Jacobian is from an earlier point
    first: Flag


class _Judged(NamedTuple):
    model: Model  # the one to go on with
    ratio: Scalar
    unresolved: Flag  # whether the function's own rounding hid the step


def _resized(state: _State, ratio: Scalar) -> Scalar:
    step = state.step
    # The minimum of the parabola through the two values and the first slope.
    shrink = step.slope / (2 * (step.slope - ratio * step.predicted))
    # Against a steep wall the parabola is too timid, unless the overshoot was wild.
    shrink = jnp.where(shrink > 1e-3, jnp.clip(shrink, 0.25, 0.5), 0.1)
    miss = jnp.where(step.full, 1, jnp.abs(ratio - 1))
    grown = step.length * jnp.where(miss < _CLOSE, 8, jnp.full_like(miss, 2))
    grown = jnp.where(miss < _EXACT, 128 * grown, grown)
    grown = jnp.where(step.full | (ratio > _GOOD), grown, state.radius)
    # A poor step from an old Jacobian says nothing about the region.
    shrunk = jnp.where(state.stale, state.radius, shrink * step.length)
    return jnp.where(ratio < _POOR, shrunk, jnp.maximum(grown, state.radius))


class TrustRegionMethod(Method):
    @abc.abstractmethod
    def modeller(self, problem: Problem) -> Modeller: ...

    @abc.abstractmethod
    def restricted_step(
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        """A step of about this length, and its damping. `damping` is a first guess."""

    def reuse_below(self, problem: Problem) -> float:
        """Keep the Jacobian while each step cuts the residual by this factor."""
        return 0.0

    def first_damping(self) -> Any:
        return 0.0

    def checks_finiteness(self) -> bool:
        return True

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        problem = context.problem
        zero, no = jnp.zeros((), y.dtype), jnp.asarray(False)
        value = zero if self.kind == "minimum" else jnp.zeros(problem.outputs, y.dtype)
        point = Point(y, value, None)
        if self.wants_derivative(problem):
            point = Point(y, value, jnp.zeros((*value.shape, len(y)), y.dtype))
        shapes = jax.eval_shape(lambda: self.modeller(problem).linearise(point, None))
        return y, _State(
            model=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
            step=_Step(zero, zero, zero, zero + self.first_damping(), no),
            radius=zero,
            error=zero,
            least_distance=zero + jnp.inf,
            first_level=zero,
            extent=jnp.maximum(jnp.abs(y), jnp.abs(context.y0)),
            idle=count(),
            stale=no,
            first=~no,
        )

    def _judge(
        self, problem: Problem, point: Point, finite: Flag, state: _State, level: Scalar
    ) -> tuple[_Judged, Flag]:
        """What to make of the trial, and whether that took a new Jacobian."""
        modeller, old, step = self.modeller(problem), state.model, state.step
        actual = lax.stop_gradient(modeller.decrease(old, level))
        hopeful = finite & (step.predicted > 0)
        ratio = jnp.where(hopeful, actual / step.predicted, -jnp.inf)
        ratio = jnp.where(state.first & finite, 1, ratio)
        faint = modeller.faint(old, state.first_level)
        by_slope = hopeful & (step.predicted <= faint) & (jnp.abs(actual) <= faint)
        unchanged = finite & (level == old.level) & (step.predicted > 0.01)
        unchanged &= ~state.stale
        promising = finite & ((ratio > _ACCEPTABLE) | by_slope | unchanged)
        judged, at, refresh = _Judged(old, ratio, jnp.asarray(False)), point, promising

        if limit := self.reuse_below(problem):
            reuse = promising & ~state.first & (level <= limit * old.level)
            reused = when(reuse, lambda: modeller.reuse(point, old), old)
            judged = judged._replace(model=reused)
            at = select(promising, point, Point(old.y, old.data.residual, None))
            refresh = ~reuse & (promising | state.stale)

        def by_slopes(new: Model) -> tuple[Scalar, Flag]:
            slope = lax.stop_gradient(modeller.slope(new, point.y - old.y, old))
            # The trapezoid rule gives the decrease without subtracting two costs.
            better = (step.slope + slope) / (2 * step.predicted)
            if modeller.seeks_zero:
                # One equation's rounding can hide the rest; corrections still show.
                closer = modeller.distance(new) < modeller.distance(old)
                better = jnp.where(old.noise >= 1, closer.astype(better.dtype), better)
            # The same value and the same slope, where the model promised much less.
            hidden = unchanged & (jnp.abs(slope - step.slope) <= 0.01 * step.slope)
            return jnp.where(by_slope, better, ratio), hidden

        def relinearise() -> _Judged:
            before = judged.model
            new = modeller.linearise(at, before)
            plain = ratio, judged.unresolved
            better, hidden = when(by_slope | unchanged, lambda: by_slopes(new), plain)
            better = jnp.where(promising & ~new.finite, -jnp.inf, better)
            keep = better > _ACCEPTABLE
            keep = keep | ~promising & state.stale if limit else keep
            if point.derivative is None:
                return _Judged(select(keep, new, before), better, hidden)
            # Branching lets a small solve start its next step before this is judged.
            return _Judged(when(keep, lambda: new, before), better, hidden)

        if point.derivative is not None and self.kind != "minimum":
            return relinearise(), jnp.asarray(False)
        return when(refresh, relinearise, judged), refresh

    def _propose(
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, _Step]:
        problem, modeller = context.problem, self.modeller(context.problem)

        def share_of_radius(step: Vector) -> Scalar:
            return length(step * (model.scale * (1 / radius)))

        share = share_of_radius(model.newton)
        full, decrement = share <= 1.1, lax.stop_gradient(model.decrement)

        def restrict() -> tuple[Vector, _Step]:
            shorten = lambda: self.restricted_step(context, model, radius, damping)
            step, used = (
                when(~full, shorten, (model.newton, damping))
                if problem.bounded
                else shorten()
            )
            share = share_of_radius(step)
            trial = problem.project(model.y + jnp.where(jnp.isfinite(share), step, 0))
            predicted = lax.stop_gradient(modeller.predict(model, trial - model.y))
            return trial, _Step(*predicted, share * radius, used, full)

        if problem.bounded:  # clipping changes what any step should achieve
            return restrict()
        newton = _Step(decrement, 2 * decrement, share * radius, damping, full)
        return when(~full, restrict, (problem.project(model.y + model.newton), newton))

    def _has_converged(
        self, context: Context, state: _State, model: Model, error: Scalar
    ) -> Flag:
        modeller = self.modeller(context.problem)
        within = corrections_fit(error, state.error)
        if not context.problem.seeks_zero:
            return within & ~modeller.is_blind(model)
        if not modeller.seeks_zero:
            allowed = context.tolerance.at(model.y)
            return within & modeller.is_root(model, allowed, model.level)
        cut = (model.level < ROOT_CUT * state.model.level) | (state.model.noise >= 1)
        clear = (error <= ROOT_MARGIN) | (state.error <= 1)
        return within & state.step.full & cut & clear & (model.decrement > 0.5)

    def _verdict_when_stuck(
        self, context: Context, state: _State, finite: Flag, unresolved: Flag
    ) -> Int[Array, ""]:
        modeller, model = self.modeller(context.problem), lax.stop_gradient(state.model)
        others = divide(largest(model.lengths * state.extent), model.lengths)
        loose = context.tolerance.loose(model.y, state.extent, others)
        blind = modeller.is_blind(model)
        if context.problem.seeks_zero:
            passed = modeller.is_root(model, loose, state.first_level)
            passed |= unresolved & modeller.seeks_zero
        else:
            passed = (jnp.abs(model.newton) <= loose).all() | modeller.is_stationary(
                model
            )
        return outcome(
            (modeller.has_diverged(model), RESULTS.nonlinear_divergence),
            (passed & ~blind, RESULTS.successful),
            (~finite, RESULTS.nonfinite),
            (blind | ~all_finite(model.newton), RESULTS.singular),
            otherwise=RESULTS.stalled,
        )

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, first = context.problem, state.first
        modeller = self.modeller(problem)
        level = modeller.level(point)
        finite &= jnp.isfinite(level)
        judged, refreshed = self._judge(problem, point, finite, state, level)
        accepted, model = judged.ratio > _ACCEPTABLE, lax.stop_gradient(judged.model)

        def resize() -> Scalar:
            resized = _resized(state, judged.ratio)
            return when(first, lambda: modeller.first_radius(model), resized)

        usual = state.step.full & (judged.ratio >= _POOR)
        radius = when(~usual, resize, jnp.maximum(2 * state.step.length, state.radius))
        damping = state.step.damping * jnp.where(first, 1, state.radius / radius)
        trial, step = self._propose(context, judged.model, radius, damping)

        actual = lax.stop_gradient(modeller.decrease(state.model, level))
        distance = jnp.minimum(modeller.distance(model), state.least_distance)
        worthwhile = PROGRESS_TO_ROOT if modeller.seeks_zero else 2 * model.noise
        closer = distance < 0.9 * state.least_distance
        if modeller.seeks_zero:  # corrections also shrink towards an infinite slope
            closer &= state.step.full | (model.noise >= 1)
        progress = (actual > worthwhile) | closer
        # A rejection is not idle while the region is still large enough to matter.
        counts = accepted | (
            state.step.predicted <= modeller.faint(model, state.first_level)
        )
        stale = state.stale
        if self.reuse_below(problem):
            stale = (stale | accepted) & ~refreshed
        new = _State(
            model=judged.model,
            step=step,
            radius=radius,
            error=context.tolerance.error(model.newton, model.y),
            least_distance=distance,
            first_level=jnp.where(first, model.level, state.first_level),
            extent=jnp.maximum(state.extent, jnp.abs(model.y)),
            idle=jnp.where(first | accepted & progress, 0, bump(state.idle, counts)),
            stale=stale,
            first=jnp.asarray(False),
        )

        converged = accepted & self._has_converged(context, state, model, new.error)
        code = outcome(
            (first & ~accepted, RESULTS.nonfinite_input),
            (model.solved | converged, RESULTS.successful),
        )
        patience = jnp.where(
            model.decrement <= model.noise, _PATIENCE_AT_FLOOR, _PATIENCE
        )
        stuck = (trial == model.y).all() & ~stale | (new.idle >= patience)
        stuck |= judged.unresolved | modeller.is_extreme(model)
        verdict = lambda: self._verdict_when_stuck(
            context, new, finite, judged.unresolved
        )
        code = when(stuck & (code == RUNNING), verdict, code)
        return Proposal(trial, accepted, code, refreshed), new
