"""Measuring the error of a method that has no Jacobian of its optimality condition.

Such a method cannot trust its own step as the error: it is short in any direction that
the method has not explored. So when it believes itself done, or is stuck, we evaluate
the condition `c` at a few points close by. The differences are products with its
Jacobian `C`, and conjugate residuals on them solve `C e = -c` for the error `e`.

Lengths are in units of the rounding floor, so the units of `y` do not matter. Probes go
through the driver like any other trial, and are never accepted.
"""

import abc
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select, unless
from optsolve._iteration import convergence
from optsolve._iteration.convergence import Evidence, Travel
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    count,
    divide,
    dot,
    largest,
    mask,
    norm,
    tiny,
)
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, to_code

# The second probe sees a slow mode that a fast one hid. A stall leaves the probes as
# the only evidence, so it gets more.
_PROBES_AT_CONVERGENCE, _PROBES_AT_STALL = 2, 6
_FIRST_BAR = 0.5  # of a tolerance: a claim is then seldom refuted by a near miss


class Seen(NamedTuple):
    y: Vector
    condition: Vector  # the projected gradient, or a fixed point's residual
    objective: Scalar


class Move(NamedTuple):
    """A method's own reply to an evaluation."""

    trial: Vector
    accepted: Flag
    error: Scalar  # as the method estimates it, in tolerances
    stuck: Flag
    diverging: Flag
    gained: Flag  # whether the objective fell by more than its rounding


class _Probes(NamedTuple):
    """Conjugate residuals, in scaled units."""

    count: Int[Array, ""]  # sent so far; zero while the method is moving
    unexplained: Vector  # `c + C error`
    error: Vector
    direction: Vector
    image: Vector  # `C direction`, of unit length
    weakest: Scalar  # the least and the most that `C` has stretched a probe
    strongest: Scalar

    @classmethod
    def begin(cls, condition: Vector) -> "_Probes":
        zeros, zero = jnp.zeros_like(condition), jnp.zeros((), condition.dtype)
        return cls(count(), condition, zeros, zeros, zeros, zero + jnp.inf, zero)

    def after(self, step: Vector, change: Vector, rounding: Any) -> "_Probes":
        """`rounding` maps the strongest stretch to the condition's rounding error."""
        strongest = jnp.maximum(self.strongest, norm(change) / norm(step))
        noise, overlap = rounding(strongest), dot(change, self.image)
        step, change = step - overlap * self.direction, change - overlap * self.image
        # A change within the noise shows only that the slope is no larger than that.
        size = jnp.maximum(norm(change), noise) + tiny(step.dtype)
        direction, image = step / size, change / size
        share = -dot(self.unexplained, image)
        return _Probes(
            self.count,
            self.unexplained + share * image,
            self.error + share * direction,
            direction,
            image,
            jnp.minimum(self.weakest, size / norm(step)),
            strongest,
        )

    def whole_error(self, noise: Scalar) -> Vector:
        """What is unexplained is at least as far off as the weakest probe says."""
        size = norm(self.unexplained)
        beyond_noise = divide(jnp.maximum(size - noise, 0), size)
        return (
            jnp.abs(self.error)
            + jnp.abs(self.unexplained) * beyond_noise / self.weakest
        )


class Track(NamedTuple):
    """What is remembered of the accepted points."""

    best: Seen
    first_objective: Scalar
    typical: Vector  # the largest that each unknown has been
    travel: Travel
    first: Flag  # whether no finite point has been seen


class _Claim(NamedTuple):
    """The method's belief, which the probes are checking."""

    trial: Vector  # where it would have gone on
    error: Scalar
    stuck: Flag
    bar: Scalar  # the error below which it is next believed
    restarted: Flag  # whether it has been stuck before, and gained nothing since


class State(NamedTuple):
    own: Any
    track: Track
    claim: _Claim
    probes: _Probes


def _of_gradient(
    problem: Problem, state: State, floor: Vector, evidence: Evidence
) -> Evidence:
    """Add what only a gradient shows: noise, a kink, a minimum that is no root."""
    (y, gradient, objective), first_objective, typical, travel, _ = state.track
    gain = jnp.minimum(jnp.abs(objective), first_objective - objective)
    lengths = jnp.where(typical == 0, largest(typical), typical)
    flat = (gain > 0) & convergence.is_flat(problem, gain, gradient, lengths)
    kink = travel.met_kink(
        norm(gradient * floor), state.probes.strongest, largest(y / floor)
    )
    return evidence._replace(
        at_floor=evidence.at_floor | evidence.exhausted & flat,
        spurious=problem.seeks_zero
        and ~convergence.reaches_zero(objective, gradient, floor),
        at_kink=state.claim.stuck & kink & ~flat,
    )


class ProbedMethod(Method):
    """A minimiser that uses gradients, or an iteration on a fixed point's residual."""

    @abc.abstractmethod
    def begin(self, context: Context, y: Vector) -> Any:
        """The method's own first state."""

    @abc.abstractmethod
    def move(
        self, context: Context, point: Point, finite: Flag, track: Track, own: Any
    ) -> tuple[Move, Any]: ...

    def restart(
        self, context: Context, track: Track, own: Any
    ) -> tuple[Vector, Any] | None:
        """A fresh start from the best point, if the method may have stalled itself."""
        return None

    @property
    def uses_gradient(self) -> bool:
        return self.kind != "fixed_point"

    def see(self, problem: Problem, point: Point) -> Seen:
        y, value, derivative = lax.stop_gradient(point)
        if derivative is None:
            return Seen(y, value, norm(value))
        if self.kind != "minimum":
            value, derivative = (
                dot(value, value) / 2,
                (value[:, None] * derivative).sum(0),
            )
        return Seen(y, problem.projected(y, derivative), value)

    def start(self, context: Context, y: Vector) -> tuple[Vector, State]:
        zero, zeros, no = jnp.zeros((), y.dtype), jnp.zeros_like(y), jnp.asarray(False)
        fixed = lax.stop_gradient(y)
        track = Track(
            Seen(fixed, zeros, zero + jnp.inf),
            zero,
            jnp.abs(fixed),
            Travel.begin(y),
            ~no,
        )
        claim = _Claim(y, zero, no, zero + _FIRST_BAR, no)
        return y, State(self.begin(context, y), track, claim, _Probes.begin(zeros))

    def _tracked(
        self, problem: Problem, track: Track, seen: Seen, accepted: Flag, finite: Flag
    ) -> Track:
        best = select(accepted, seen, track.best)
        typical = jnp.maximum(track.typical, jnp.abs(best.y))
        step = best.y - track.best.y
        travel = track.travel.after(
            problem, step, track.best.condition, typical, self.uses_gradient
        )
        first_objective = jnp.where(track.first, seen.objective, track.first_objective)
        return Track(best, first_objective, typical, travel, track.first & ~finite)

    def _floor(self, context: Context, track: Track) -> Vector:
        y, condition, objective = track.best
        others = context.tolerance.borrowed_size(track.typical)
        if self.uses_gradient:
            # The guess is wrong if a move of that size would change the value.
            effect = jnp.abs(condition) * others
            span = jnp.abs(objective) + track.first_objective - objective
            others = mask(
                (effect > 0)
                & (effect <= MANY_ROUNDINGS * context.problem.epsilon * span),
                others,
            )
        return context.tolerance.floor(y, track.typical, others)

    def _rounding(
        self, problem: Problem, resolution: Scalar, strongest: Scalar
    ) -> Scalar:
        """Of the scaled condition, if the largest scaled unknown is `resolution`."""
        return (
            2
            * problem.epsilon
            * resolution
            * (strongest + float(not self.uses_gradient))
        )

    def _probed(
        self, context: Context, state: State, seen: Seen, floor: Vector
    ) -> tuple[_Probes, Scalar]:
        """The probes after `seen`, and the scaled condition's rounding error."""
        best, probes = state.track.best, state.probes
        weights = floor if self.uses_gradient else 1 / floor
        # An unknown that a bound holds has no condition, wherever the probe lands.
        change = seen.condition - best.condition
        change = (
            change if context.problem.box is None else mask(best.condition != 0, change)
        )
        rounding = lambda stretch: self._rounding(
            context.problem, norm(best.y / floor), stretch
        )
        after = probes.after((seen.y - best.y) / floor, weights * change, rounding)
        probes = select(
            probes.count > 0, after, _Probes.begin(weights * best.condition)
        )
        return probes, rounding(probes.strongest)

    def _next_probe(
        self, problem: Problem, y: Vector, unexplained: Vector, floor: Vector
    ) -> Vector:
        # Downhill, so that it crosses any kink that is in the way.
        downhill = -unexplained if self.uses_gradient else unexplained
        step = floor * divide(downhill, largest(downhill))
        return y + jnp.where(problem.project(y + step) == y, -step, step)

    def _evidence(
        self, context: Context, state: State, floor: Vector, noise: Scalar, final: Flag
    ) -> Evidence:
        """`final` says that a stall will not be answered by a fresh start."""
        problem, tolerance, claim, track = (
            context.problem,
            context.tolerance,
            state.claim,
            state.track,
        )
        y, error = track.best.y, state.probes.whole_error(noise)
        # With many unknowns a few probes may miss a slow direction, unless the method,
        # or a fresh start of it, agrees.
        agreed = final | (claim.error <= largest(floor / tolerance.at(y)))
        at_floor = largest(error) <= 1 + noise / state.probes.weakest
        at_floor &= agreed | (len(y) <= _PROBES_AT_STALL)
        evidence = Evidence(
            tolerance.error(error * floor, y),
            at_floor=claim.stuck & at_floor,
            exhausted=claim.stuck & final,
        )
        rounding, far = problem.epsilon, track.travel.went_far(problem, y)
        if self.uses_gradient:
            evidence = _of_gradient(problem, state, floor, evidence)
            # The noise is that of the stiffest direction. A method whose own steps
            # have shrunk to within tolerance has seen through it.
            settled = (claim.error <= 1) & ~track.travel.still_moving
            settled &= (track.best.condition != 0).any() & ~far
            rounding = jnp.where(settled, 0, noise * largest(y / floor))
        away = track.travel.ran_away(problem, context.y0, y, rounding)
        failure = jnp.where(
            far, to_code(RESULTS.nonlinear_divergence), evidence.failure
        )
        return evidence._replace(diverging=away, failure=failure)

    def _check(
        self, context: Context, state: State, seen: Seen, finite: Flag
    ) -> tuple[Vector, Evidence, State]:
        """One pass of the probing: the next trial, and the evidence if it has ended."""
        problem, claim, y = context.problem, state.claim, state.track.best.y
        floor = self._floor(context, state.track)
        probes, noise = self._probed(context, state, seen, floor)
        most = jnp.where(claim.stuck, _PROBES_AT_STALL, _PROBES_AT_CONVERGENCE)
        done = (probes.count >= jnp.minimum(most, len(y))) | ~(
            norm(probes.unexplained) > noise
        )
        done |= ~finite
        state = state._replace(
            probes=probes._replace(count=jnp.where(done, 0, probes.count + 1))
        )

        fresh = self.restart(context, state.track, state.own)
        evidence = self._evidence(
            context, state, floor, noise, claim.restarted | (fresh is None)
        )
        # A probe that is not finite shows nothing.
        blank = Evidence(
            exhausted=evidence.exhausted, failure=to_code(RESULTS.nonfinite)
        )
        evidence = select(finite, evidence.typed(noise), blank.typed(noise))
        evidence = select(done, evidence, Evidence().typed(noise))
        # If the solve goes on, the claim was wrong.
        trial, own = claim.trial, state.own
        if fresh is not None:
            trial, own = select(done & claim.stuck, fresh, (trial, own))
        bar = jnp.where(
            done & ~claim.stuck, claim.error / jnp.fmax(evidence.error, 2), claim.bar
        )
        claim = claim._replace(bar=bar, restarted=claim.restarted | done & claim.stuck)
        trial = jnp.where(
            done, trial, self._next_probe(problem, y, probes.unexplained, floor)
        )
        return trial, evidence, state._replace(own=own, claim=claim)

    def has_quick_pass(self, problem: Problem) -> bool:
        return True

    def quick_pass(
        self, context: Context, point: Point, finite: Flag, state: State
    ) -> tuple[Flag, Proposal, State]:
        """The method's own move. Only what it claims is left for `advance` to check."""
        probing, (own, track, claim, probes) = state.probes.count > 0, state
        seen, no = self.see(context.problem, point), jnp.asarray(False)
        waiting = Move(claim.trial, no, claim.error, claim.stuck, no, no), own
        moved = partial(self.move, context, point, finite, track, own)
        move, own = unless(probing, moved, waiting)
        # A condition of exactly zero leaves a method no step to take.
        stuck = move.stuck | move.accepted & (seen.condition == 0).all()
        claim = _Claim(
            move.trial, move.error, stuck, claim.bar, claim.restarted & ~move.gained
        )
        track = self._tracked(context.problem, track, seen, move.accepted, finite)
        checking = probing | stuck | move.accepted & (move.error <= claim.bar)
        fine = once((~checking | move.diverging) & ~track.first)
        proposal = Proposal(
            move.trial, move.accepted, Evidence(diverging=move.diverging)
        )
        return fine, proposal, State(own, track, claim, probes)

    def advance(
        self, context: Context, point: Point, finite: Flag, state: State
    ) -> tuple[Proposal, State]:
        seen, probing = self.see(context.problem, point), state.probes.count > 0
        trial, evidence, new = self._check(context, state, seen, finite | ~probing)
        evidence = evidence.refusing(state.track.first, RESULTS.nonfinite_input)
        return Proposal(trial, jnp.asarray(False), evidence), new
