"""The trust region: accept or reject a step, resize, and notice a lack of progress.

A method supplies only the local model, and the step to take when the Newton step is too
long. A small square system starts with no region at all. A quick pass takes the Newton
step, or backtracks along it, and the safeguards begin only where that will not do.
"""

import abc
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select, unless, when
from optsolve._iteration import convergence
from optsolve._iteration.acceptance import (
    POOR,
    Comparison,
    Outcome,
    Step,
    compare,
    next_radius,
    refine,
)
from optsolve._iteration.convergence import PROGRESS_TO_ROOT, Evidence, Past, Travel
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    bump,
    count,
    dot,
    length,
    norm,
)
from optsolve._models.model import Linearisation, Model, without_zeros
from optsolve._models.steps import Region
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, to_code

# Steps without progress before giving up, in general and at the rounding floor. A fit
# that is held back may be on a kink, which shows once the region halves to that floor.
_PATIENCE, _PATIENCE_AT_FLOOR, _PATIENCE_FOR_KINK = 12, 3, 36
_MOST_RETREATS = 3  # along Newton steps, before it is worth bending them
_CLOSER = 0.9  # a Newton correction that shrinks to this share is progress
_OVERHANG = 1.1  # a Newton step may exceed the radius by this factor, as in MINPACK


class _Safeguards(NamedTuple):
    step: Step  # under trial
    radius: Scalar  # infinite until there is a region
    past: Past
    least_merit: Scalar
    least_distance: Scalar
    idle: Int[Array, ""]  # steps since the last real progress
    on_kink: Flag


class _State(NamedTuple):
    here: Linearisation  # at the accepted point; all zeros before the first
    error: Scalar  # the size of its Newton step, in tolerances
    stale: Flag  # whether its Jacobian is from an earlier point
    first: Flag
    travel: tuple[Travel, Vector] | None  # with the optimality condition at `here`
    share: Scalar  # of the Newton step that a quick pass is trying
    retreats: Int[Array, ""]  # that quick passes have made
    safeguards: _Safeguards


class _Trial(NamedTuple):
    """The point just evaluated."""

    there: Linearisation  # at the accepted point instead, if only a Jacobian was due
    comparison: Comparison
    condition: Array  # the residual, or a minimiser's projected gradient
    refreshed: Flag  # whether a Jacobian was taken for it


def _like(template: Linearisation, here: Linearisation) -> Linearisation:
    """`here`, without the fields that `template` leaves for later."""
    pairs = zip(template, here, strict=True)
    return Linearisation._make(None if a is None else b for a, b in pairs)


class TrustRegionMethod(Method):
    @abc.abstractmethod
    def model(self, problem: Problem, differentiable: bool = False) -> Model: ...

    @abc.abstractmethod
    def restricted_step(
        self, model: Model, here: Linearisation, region: Region
    ) -> tuple[Vector, Scalar]:
        """A step to about the edge of the region, and its damping."""

    def reuse_below(self, problem: Problem) -> float:
        """Keep the Jacobian while each step cuts the residual by this factor."""
        return 0.0

    def first_damping(self) -> Any:
        return 0.0

    def sufficient_cut(self, share: Scalar) -> Any:
        """What may be left of the residual, after this share of a Newton step."""
        return 1 - POOR * share

    def has_quick_pass(self, problem: Problem) -> bool:
        square = self.model(problem).is_square and problem.box is None
        return square and (
            self.wants_derivative(problem) or self.reuse_below(problem) > 0
        )

    def checks_finiteness(self) -> bool:
        return True

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        problem, model = context.problem, self.model(context.problem)
        zero, inf, no = (
            jnp.zeros((), y.dtype),
            jnp.full((), jnp.inf, y.dtype),
            jnp.asarray(False),
        )
        point = self.blank_point(problem, y)
        shapes = jax.eval_shape(lambda: model.linearise(point, None))
        here = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        # A root's rounding error does not grow with `y` as these conditions' does.
        may_run_away = problem.kind == "fixed_point" or not model.of_residuals
        past = Past(
            zero, jnp.maximum(jnp.abs(y), jnp.abs(context.y0)), jnp.zeros_like(y)
        )
        step = Step(zero + 1, zero + 2, zero, zero + self.first_damping(), ~no)
        safeguards = _Safeguards(step, inf, past, inf, inf, count(), no)
        travel = (Travel.begin(y), jnp.zeros_like(y)) if may_run_away else None
        return y, _State(here, zero, no, ~no, travel, zero + 1, count(), safeguards)

    def _look(self, model: Model, point: Point, finite: Flag, state: _State) -> _Trial:
        """Compare the trial with the accepted point, and linearise if promising."""
        old, step, limit = (
            state.here,
            state.safeguards.step,
            self.reuse_below(model.problem),
        )
        comparison = compare(model, old, step, point, finite, state.first)
        condition = point.value
        if not model.of_residuals:
            assert point.derivative is not None
            condition = model.problem.projected(point.y, point.derivative)
        trial = partial(
            _Trial, comparison=comparison, condition=lax.stop_gradient(condition)
        )
        if point.derivative is not None and model.of_residuals:
            return trial(model.linearise(point, old), refreshed=jnp.asarray(False))
        refresh = promising = comparison.is_promising(
            model, old, step, state.safeguards.past
        )
        otherwise = old
        if limit:
            reuse = promising & ~state.first & (comparison.merit <= limit * old.merit)
            refresh = ~reuse & (promising | state.stale)
            otherwise = when(reuse, lambda: model.reuse(point, old), old)
            point = select(promising, point, Point(old.y, old.data.residual, None))
        return trial(
            when(refresh, lambda: model.linearise(point, old), otherwise),
            refreshed=refresh,
        )

    def _without_region(
        self, model: Model, point: Point, state: _State
    ) -> tuple[Flag, Flag, Linearisation, _State]:
        """A Newton step, or a retreat along the last one."""
        there, bar = (
            model.linearise(point, state.here),
            self.sufficient_cut(state.share),
        )
        fell = state.first | there.solved | (there.merit < bar * state.here.merit)
        fell &= there.finite
        may_retreat = ~state.first & (state.retreats < _MOST_RETREATS)
        fine = jnp.where(fell, _is_regular(there), may_retreat)
        fine &= jnp.isinf(state.safeguards.radius)
        fine, accepted = once((fine, fine & fell))
        share = jnp.where(accepted, 1, POOR * state.share)
        retreats = bump(state.retreats, ~accepted)
        return fine, accepted, there, state._replace(share=share, retreats=retreats)

    def _with_old_jacobian(
        self, model: Model, point: Point, state: _State
    ) -> tuple[Flag, Flag, Linearisation, _State]:
        """A full step that is shorter than the last, and so inside the region."""
        old, guards = state.here, state.safeguards
        step, radius, past, *_ = guards
        bar = self.reuse_below(model.problem) * old.merit
        fell = ~state.first & step.full & (model.merit(point) <= bar)
        there = unless(~fell, lambda: model.reuse(point, old), old)
        fixed = lax.stop_gradient(there)
        size = norm(without_zeros(past.longest) * fixed.newton)
        fine = once(fell & there.finite & _is_regular(there) & (size <= step.length))
        after = guards._replace(
            step=Step(fixed.decrement, 2 * fixed.decrement, size, *step[3:]),
            radius=jnp.maximum(2 * step.length, radius),
            past=past._replace(typical=jnp.maximum(past.typical, jnp.abs(fixed.y))),
            idle=count(),
        )
        guards = select(fine, after, guards)
        return (
            fine,
            fine,
            there,
            state._replace(stale=state.stale | fine, safeguards=guards),
        )

    def quick_pass(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Flag, Proposal, _State]:
        model, old = self.model(context.problem, context.unrolled > 0), state.here
        look = (
            self._with_old_jacobian
            if point.derivative is None
            else self._without_region
        )
        fine, accepted, there, new = look(model, point, state)
        here = select(accepted, there, old)
        new = _moved_to(context, model, new, here, point.value, accepted)
        new = new._replace(first=state.first & ~fine)
        errors = state.error, once(new.error)
        error = once(
            convergence.newton_error(model, here, old, errors, state.share == 1)
        )
        evidence = Evidence(
            error, diverging=(error <= 1) & _ran_away(context, model, new, here)
        )
        return fine, Proposal(here.y + new.share * here.newton, accepted, evidence), new

    def _propose(
        self, model: Model, here: Linearisation, region: Region
    ) -> tuple[Vector, Step]:
        problem, (radius, scale, damping) = model.problem, region
        share_of_radius = lambda step: length(step * (scale * (1 / radius)))
        share = share_of_radius(here.newton)
        full, decrement = share <= _OVERHANG, lax.stop_gradient(here.decrement)
        shorten = lambda: self.restricted_step(model, here, region)

        def measured(step: Vector, damping: Scalar) -> tuple[Vector, Step]:
            share = share_of_radius(step)
            trial = problem.project(here.y + jnp.where(jnp.isfinite(share), step, 0))
            predicted = lax.stop_gradient(model.predict(here, trial - here.y))
            return trial, Step(*predicted, share * radius, damping, full)

        if problem.box is not None:  # clipping changes what any step should achieve
            return measured(*when(~full, shorten, (here.newton, damping)))
        step = Step(decrement, 2 * decrement, share * radius, damping, full)
        newton = problem.project(here.y + here.newton), step
        return when(~full, lambda: measured(*shorten()), newton)

    def _choose(
        self, context: Context, model: Model, trial: _Trial, state: _State
    ) -> tuple[Linearisation, Linearisation, Outcome, Flag]:
        """The points accepted before and now, how the step went, and `on_kink`."""
        old, guards = model.complete(state.here), state.safeguards
        there = model.complete(trial.there)
        found = refine(
            model,
            context.tolerance,
            old,
            there,
            guards.step,
            guards.past,
            trial.comparison,
            state.stale,
        )
        renewed = state.stale & (there.y == old.y).all()
        here = select(found.accepted | renewed, there, old)
        here, on_kink = _at_kink(model, here, (old, there), state, found)
        return old, here, found, on_kink

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        model = self.model(context.problem, context.unrolled > 0)
        trial = self._look(model, point, finite, state)
        old, here, found, on_kink = self._choose(context, model, trial, state)

        fixed = lax.stop_gradient(here)
        past, region = _resize(model, fixed, state, found)
        target, step = self._propose(model, here, region)
        progress = _progress(model, old, fixed, region.scale, state.safeguards, found)
        new = _moved_to(context, model, state, here, trial.condition, found.accepted)
        if self.reuse_below(model.problem):
            new = new._replace(stale=(state.stale | found.accepted) & ~trial.refreshed)
        new = new._replace(
            safeguards=_Safeguards(step, region.radius, past, *progress, on_kink)
        )
        evidence = _evidence(
            context, model, (state, new), (old, fixed), found, (target == here.y).all()
        )
        return Proposal(target, found.accepted, evidence, trial.refreshed), new


def _is_regular(here: Linearisation) -> Flag:
    return all_finite(here.newton) & jnp.logical_not(here.underflowing)


def _moved_to(
    context: Context,
    model: Model,
    state: _State,
    here: Linearisation,
    condition: Array,
    accepted: Flag,
) -> _State:
    """`state` at `here`. `condition` is the trial's, which is `here` if `accepted`."""
    travel, y = state.travel, lax.stop_gradient(here.y)
    if travel is not None:
        size = jnp.maximum(state.safeguards.past.typical, jnp.abs(y))
        step = jnp.where(state.first, 0, y - lax.stop_gradient(state.here.y))
        record = travel[0].after(
            model.problem, step, travel[1], size, not model.of_residuals
        )
        travel = record, select(accepted, lax.stop_gradient(condition), travel[1])
    error = context.tolerance.error(here.newton, y)
    return state._replace(
        here=_like(state.here, here),
        error=error,
        first=jnp.asarray(False),
        travel=travel,
    )


def _ran_away(
    context: Context, model: Model, state: _State, here: Linearisation
) -> Flag:
    if state.travel is None:
        return jnp.asarray(False)
    rounding = model.problem.epsilon
    if not model.of_residuals:
        rounding = dot(here.data.rounding * here.data.scale, jnp.abs(here.y))
    return state.travel[0].ran_away(model.problem, context.y0, here.y, rounding)


def _at_kink(
    model: Model,
    here: Linearisation,
    sides: tuple[Linearisation, Linearisation],
    state: _State,
    found: Outcome,
) -> tuple[Linearisation, Flag]:
    """`here`, turned along any kink between the two sides, and if it is on one."""
    problem, on_kink = model.problem, state.safeguards.on_kink
    if problem.seeks_zero or not model.of_residuals:
        return here, on_kink

    def turned() -> tuple[Linearisation, Flag]:
        beyond = select(found.accepted, *sides)
        matters = convergence.kink_matters(
            problem, jnp.maximum(*(x.decrement for x in sides))
        )
        left = convergence.is_long(problem, here.y - state.here.y, here.y)
        along = select(found.at_kink, model.along_kink(here, beyond), here)
        return along, found.at_kink & matters | on_kink & ~left

    return when(found.at_kink | on_kink, turned, (here, on_kink))


def _resize(
    model: Model, here: Linearisation, state: _State, found: Outcome
) -> tuple[Past, Region]:
    step, radius, past, *_, idle, _ = state.safeguards
    opening = jnp.isinf(radius)
    past = Past(
        jnp.where(opening, here.merit, past.first_merit),
        jnp.maximum(past.typical, jnp.abs(here.y)),
        model.region_lengths(here, past.longest),
    )
    scale = without_zeros(past.longest)

    def resized() -> Scalar:
        # A full step that was refused shows where the region should end.
        newton = length(scale * here.newton)
        first = model.first_radius(here, scale)
        refused = ~state.first & ~state.stale & ~found.accepted
        first = jnp.where(refused, jnp.fmin(first, POOR * newton), first)
        later = next_radius(step, radius, found.ratio, state.stale, idle > 0)
        # A step along a kink owes nothing to those that tried to cross it.
        later = jnp.where(found.at_kink, jnp.fmax(later, newton), later)
        return jnp.where(opening, first, later)

    usual = step.full & (found.ratio >= POOR) & ~opening & ~found.at_kink
    new = when(~usual, resized, jnp.maximum(2 * step.length, radius))
    damping = step.damping * jnp.where(opening, 1, radius / new)
    return past, Region(new, scale, damping)


def _progress(
    model: Model,
    old: Linearisation,
    here: Linearisation,
    scale: Vector,
    guards: _Safeguards,
    found: Outcome,
) -> tuple[Scalar, Scalar, Int[Array, ""]]:
    """The least merit and distance so far, and the steps since real progress."""
    to_root = model.problem.seeks_zero and model.of_residuals
    distance = jnp.minimum(model.distance(here, scale), guards.least_distance)
    closer = distance < _CLOSER * guards.least_distance
    if to_root:  # corrections also shrink towards an infinite slope
        closer &= guards.step.full | (here.noise >= 1)
    worthwhile = PROGRESS_TO_ROOT if to_root else 2 * here.noise
    # A noisy function goes up and down, so only a new record is a gain.
    least = jnp.minimum(old.merit, guards.least_merit)
    least = jnp.where(jnp.isinf(guards.radius), here.merit, least)
    gain = model.decrease(here._replace(merit=least), here.merit)
    progress = found.accepted & ((gain > worthwhile) | closer)
    # A rejection is not idle while the region is still large enough to matter.
    idle = bump(guards.idle, found.accepted | found.negligible)
    return (
        lax.stop_gradient(least),
        distance,
        jnp.where(progress | jnp.isinf(guards.radius), 0, idle),
    )


def _patience(model: Model, here: Linearisation) -> Int[Array, ""]:
    patience = _PATIENCE
    if model.of_residuals and not model.problem.seeks_zero:
        held_back = convergence.kink_matters(model.problem, here.decrement)
        patience = jnp.where(held_back, _PATIENCE_FOR_KINK, patience)
    return jnp.where(here.decrement <= here.noise, _PATIENCE_AT_FLOOR, patience)


def _evidence(
    context: Context,
    model: Model,
    states: tuple[_State, _State],
    points: tuple[Linearisation, Linearisation],
    found: Outcome,
    standing_still: Flag,
) -> Evidence:
    """`states` and `points` are those before the evaluation and after it."""
    (before, state), (old, here) = states, points
    guards, errors = state.safeguards, (before.error, state.error)
    error = convergence.newton_error(
        model, here, old, errors, before.safeguards.step.full
    )
    error = jnp.where(found.accepted, error, jnp.inf)
    stuck = standing_still & ~state.stale | found.unresolved
    exhausted = stuck | (guards.idle >= _patience(model, here))
    exhausted |= convergence.is_extreme(model, here)
    to_root = model.problem.seeks_zero and model.of_residuals
    seen = Evidence(
        error,
        at_floor=found.unresolved & to_root,
        exhausted=exhausted,
        at_kink=guards.on_kink,
        failure=jnp.where(
            found.finite, to_code(RESULTS.stalled), to_code(RESULTS.nonfinite)
        ),
    ).typed(error)

    def weighed() -> Evidence:
        away = seen._replace(diverging=_ran_away(context, model, state, here))
        return convergence.weigh_linearisation(
            model, here, guards.past, context.tolerance, context.y0, away
        )

    return (
        when(exhausted | (error <= 1), lambda: weighed().typed(error), seen)
        .refusing(before.first & ~found.accepted, RESULTS.nonfinite_input)
        .typed(error)
    )
