"""Weighing a step of SQP as evidence that the KKT conditions hold where it starts."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from optsolve._iteration.convergence import (
    ROOT_MARGIN,
    Evidence,
    is_flat,
    is_unimportant,
    noise_share,
    overflows_soon,
    remaining_error,
)
from optsolve._iteration.sequential.merit import Search
from optsolve._iteration.sequential.penalty import Penalty, spans, variation
from optsolve._iteration.tolerance import Tolerance
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    bump,
    count,
    dot,
    matvec,
    tiny,
    vecmat,
)
from optsolve._models.constrained.basis import Matrix, rounding
from optsolve._models.constrained.lagrangian import Local, Step
from optsolve._models.constrained.program import Rows
from optsolve._problem.problem import Problem
from optsolve._solution import RESULTS, outcome

# The Hessian counts as the Lagrangian's if its duals are off by less than this share.
_STALE_DUALS = 0.25
# A step that leaves this share of the violation is blocked by too soft a penalty.
_BLOCKED = 0.9
# Corrections that shrink more slowly than this are not converging.
_NO_PROGRESS = 0.99
# So many steps that show no progress, or searches that find none, are a stall.
STRIKES = 4
# An unknown that keeps growing by this share with each step is on its way out.
_OUTWARD = 0.01


class Planned(NamedTuple):
    """A step, and what it was computed from."""

    at: Local
    hessian: Matrix
    duals: Rows  # that `hessian` was formed with
    is_exact: Flag  # whether `hessian` is all of the Lagrangian's
    size: Vector
    penalty: Penalty
    step: Step
    search: Search

    @property
    def is_elastic(self) -> Flag:
        return (jnp.abs(self.step.side) == 2).any()

    @property
    def is_blocked(self) -> Flag:
        return self.leaves_violated(_BLOCKED)

    @property
    def outward(self) -> Array:
        return self.step.direction * self.at.y > _OUTWARD * self.at.y**2

    @property
    def force(self) -> Vector:
        """The Lagrangian's gradient."""
        return self.at.gradient + vecmat(self.step.duals, self.at.jacobian)

    def leaves_violated(self, share: float) -> Flag:
        at, units = self.at, self.penalty.units
        after = dot(units, at.violation(at.values + self.search.change))
        return self.is_elastic & (after > share * dot(units, at.violation(at.values)))


class Record(NamedTuple):
    """What the verdict remembers from one step to the next."""

    typical: Vector  # the largest that each unknown has been
    first: Scalar  # the objective at the start
    error: Scalar  # of the step, in tolerances
    strikes: Int[Array, ""]
    faint: Flag  # whether the merit function may be too noisy to judge the step
    near: Flag  # whether the point is at the floor, if no better one can be found
    noisy: Flag  # the same, if even a full search finds none
    feasible: Flag
    leaving: Flag  # whether an unknown is going further out than it has been
    fading: Flag  # whether that is towards an asymptote

    @classmethod
    def begin(cls, y: Vector) -> "Record":
        zero, flags = jnp.zeros((), y.dtype), [jnp.array(False)] * 6
        return cls(jnp.abs(y), zero + jnp.nan, zero + jnp.inf, count(), *flags)


def _is_trusted(plan: Planned) -> Flag:
    """Whether the model is the problem's own, and `y` is on its active bounds."""
    at, step, eps = plan.at, plan.step, rounding(plan.size.dtype)
    scale = spans(at, plan.size)
    sizes = dot(jnp.maximum(jnp.abs(plan.duals), jnp.abs(step.duals)), scale)
    allowed = _STALE_DUALS * sizes + eps**0.5 * variation(at, plan.hessian, plan.size)
    current = dot(jnp.abs(step.duals - plan.duals), scale) <= allowed
    current |= (at.gradient == 0).all() & ~plan.is_elastic  # duals of zero will do
    off = at.is_bound & (step.side != 0) & (at.values != at.limits(step.side))
    return step.solved & plan.is_exact & current & ~off.any()


def _gaps(plan: Planned) -> Rows:
    """Each row's distance from where it should be, beyond its rounding."""
    at, side = plan.at, plan.step.side
    gaps = jnp.where(
        side == 0, at.violation(at.values), jnp.abs(at.limits(side) - at.values)
    )
    return gaps - rounding(gaps.dtype) * at.terms


def _is_explained(plan: Planned, tolerance: Tolerance, typical: Vector) -> Flag:
    """Whether errors in the last quarter of the digits explain the KKT residual.

    Where minima form a continuum, the Newton step is noise over noise and says nothing.
    """
    at, basis, duals = plan.at, plan.step.basis, plan.step.duals
    share = tolerance.problem.epsilon**0.75
    blur = share * jnp.abs(at.y) + tolerance.floor(jnp.zeros_like(at.y), typical)
    terms = jnp.abs(at.gradient) + vecmat(jnp.abs(duals), jnp.abs(at.jacobian))
    noise = matvec(jnp.abs(plan.hessian), blur) + share * terms
    slopes = jnp.abs(matvec(basis.directions, plan.force))
    level = basis.active | (slopes <= matvec(jnp.abs(basis.directions), noise))
    return (
        level.all()
        & (_gaps(plan) <= at.moved_by(blur) + share * jnp.abs(at.values)).all()
    )


def _is_feasible(plan: Planned, within: Vector) -> Flag:
    at = plan.at
    allowed = at.moved_by(within) + rounding(within.dtype) * at.terms
    return (at.violation(at.values) <= allowed).all()


def _is_noise(plan: Planned, problem: Problem, first: Scalar) -> Flag:
    """Whether the noise of `fn`, such as an ODE solve's, would explain a stall."""
    at, size = plan.at, jnp.abs(plan.at.objective)
    if problem.kind == "least_squares":
        stationary = is_unimportant(problem, plan.search.slope / (2 * size))
    else:
        size = jnp.minimum(size, jnp.abs(first - at.objective))
        stationary = is_flat(problem, size, plan.force, plan.size)
    closed = (_gaps(plan) <= noise_share(problem) * at.terms).all()
    return stationary & closed & plan.step.is_newton & ~plan.is_elastic


def _is_fading(plan: Planned, epsilon: float, floor: Vector, explained: Flag) -> Flag:
    """Whether the step is long, although the slope is about to be lost from sight."""
    pull = jnp.abs(plan.at.gradient) * plan.size
    underflows = (pull > 0) & (pull * epsilon < tiny(pull.dtype))
    long = plan.outward & (jnp.abs(plan.step.direction) > floor)
    return (long & (explained | underflows)).any()


def _record(plan: Planned, tolerance: Tolerance, last: Record) -> Record:
    at, problem, length = plan.at, tolerance.problem, jnp.abs(plan.step.direction)
    typical = jnp.maximum(last.typical, jnp.abs(at.y))
    floor, error = (
        tolerance.floor(at.y, typical),
        tolerance.error(plan.step.direction, at.y),
    )
    faint = plan.search.slope <= FEW_ROUNDINGS * plan.search.rounding
    faint |= (length <= floor + noise_share(problem) * jnp.abs(at.y)).all()
    explained, feasible = (
        _is_explained(plan, tolerance, typical),
        _is_feasible(plan, floor),
    )
    # Where the duals are infinite, no penalty quite closes the gap.
    short = (length <= floor).all() & (
        ~plan.is_elastic | plan.penalty.is_rigid & feasible
    )
    idle = (faint | explained) & (~plan.is_blocked | plan.penalty.is_rigid)
    strikes = bump(last.strikes, idle & ~(error < _NO_PROGRESS * last.error))
    first = jnp.where(jnp.isnan(last.first), at.objective, last.first)
    leaving = (plan.outward & (jnp.abs(at.y) == typical)).any()
    return Record(
        typical,
        first,
        error,
        strikes=jnp.where(idle | ~plan.is_exact, strikes, 0),
        faint=faint,
        near=_is_trusted(plan) & (plan.step.is_newton & short | explained),
        noisy=_is_trusted(plan) & _is_noise(plan, problem, first) & ~leaving,
        feasible=feasible,
        leaving=leaving,
        fading=last.leaving
        & leaving
        & _is_fading(plan, problem.epsilon, floor, explained),
    )


def weigh(
    plan: Planned, tolerance: Tolerance, start: Vector, last: Record
) -> tuple[Evidence, Record]:
    """`start` is the size of each unknown at the start."""
    at, step, penalty, eps = plan.at, plan.step, plan.penalty, tolerance.problem.epsilon
    record = _record(plan, tolerance, last)
    # Users judge feasibility by the constraints' values, as they judge a root.
    tight = (_gaps(plan) <= ROOT_MARGIN * at.moved_by(tolerance.at(at.y))).all()
    undamped = _is_trusted(plan) & step.is_newton & ~plan.is_elastic & tight
    stuck = record.faint | plan.leaves_violated(1 - eps**0.5)
    infeasible = plan.is_blocked & penalty.is_rigid & ~record.feasible & stuck
    # So far out that the start is lost in rounding twice over, and still going.
    gone = (jnp.abs(at.y) * eps**2 > start).any() & record.leaving
    gone |= overflows_soon(jnp.minimum(at.objective, 0))
    unbounded = gone & record.feasible & (at.objective * eps < -penalty.first_level)
    stalled = record.strikes >= STRIKES
    evidence = Evidence(
        error=jnp.where(undamped, remaining_error(last.error, record.error), jnp.inf),
        at_floor=record.near & ((record.strikes > 0) | (record.error == 0))
        | record.noisy & stalled,
        diverging=record.fading | gone & ~unbounded,
        exhausted=infeasible | gone | stalled,
        failure=outcome(
            (gone, RESULTS.unbounded),
            (infeasible, RESULTS.infeasible),
            otherwise=RESULTS.stalled,
        ),
    )
    return evidence.typed(at.y), record
