"""SQP as a state machine: it is told one evaluation, and proposes the next."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optsolve._batching.control import branch, select, when
from optsolve._iteration.convergence import Evidence
from optsolve._iteration.sequential.evidence import STRIKES, Planned, Record, weigh
from optsolve._iteration.sequential.merit import Search, merit_weights
from optsolve._iteration.sequential.penalty import Penalty, spans, variation
from optsolve._iteration.tolerance import Tolerance
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    bump,
    divide,
    dot,
    largest,
    matvec,
)
from optsolve._models.constrained.basis import FLAT, Basis, Matrix
from optsolve._models.constrained.lagrangian import Local, Trust, subproblem
from optsolve._models.constrained.path import Sides
from optsolve._models.constrained.program import Rows
from optsolve._solution import RESULTS, outcome, to_code

# Radii are in sizes. A step combines several directions, so may be this much longer.
_FIRST_RADIUS, _GROWTH, _SHRINKAGE = 2.0, 3.0, 0.1
# Penalties are set by the slopes here, which say nothing of points this far away.
_WIDEST = 30.0
# After a step shorter than this, a fit's residuals are as small as they will get.
_LOCAL = 0.1
# The first and the last trial on the way off a saddle, in sizes and as a share.
_FIRST_ESCAPE, _LAST_ESCAPE = 0.5, 1e-3
# The penalty rises by these after a blocked step, and after a search that fails.
_STIFFER, _MUCH_STIFFER = 10.0, 1e3

# From the duals, the unknowns' sizes and whether the iteration is local, to the
# Lagrangian's Hessian and whether it is exact.
Curvature = Callable[[Rows, Vector, Flag], tuple[Matrix, Flag]]


class State(NamedTuple):
    search: Search  # a length of zero asks to start afresh from its `y`
    side: Sides
    duals: Rows
    start: Vector  # the size of each unknown at the start; one if it has none
    radius: Scalar
    daring: Scalar  # doubles with each full step down a concave slope
    penalty: Penalty
    record: Record

    @property
    def has_begun(self) -> Flag:
        return self.penalty.first_level > 0

    @property
    def is_elastic(self) -> Flag:
        return (jnp.abs(self.side) == 2).any()

    def size(self, y: Vector) -> Vector:
        return jnp.maximum(jnp.abs(y), self.start)


def begin(y: Vector, rows: int) -> State:
    zero, none, still = (
        jnp.zeros((), y.dtype),
        jnp.zeros(rows, y.dtype),
        jnp.zeros_like(y),
    )
    blank = Local(
        y, zero, still, none, jnp.zeros((rows, len(y)), y.dtype), none, none, False
    )
    basis = Basis(jnp.zeros((len(y), len(y)), y.dtype), jnp.full(len(y), FLAT))
    return State(
        Search.along(blank, still, basis, none),
        jnp.zeros(rows, np.int32),
        none,
        jnp.where(y == 0, 1, jnp.abs(y)),
        zero + _FIRST_RADIUS,
        zero + 1,
        Penalty.unknown(none),
        Record.begin(y),
    )


def _plan(
    curvature: Curvature, at: Local, state: State, least: float
) -> tuple[Planned, Scalar]:
    """The step from an accepted point, and the radius that it was given."""
    last, size = state.search, state.size(at.y)
    moved = largest(last.offset / state.size(last.y))
    shrunk = jnp.clip(moved, _SHRINKAGE * state.radius, state.radius)
    radius = jnp.where(last.was_cut, shrunk, jnp.maximum(state.radius, _GROWTH * moved))
    radius = jnp.clip(radius, least, _WIDEST)
    hessian, exact = curvature(state.duals, size, state.has_begun & (moved < _LOCAL))
    hessian = once(jnp.where(jnp.isfinite(hessian), hessian, 0))
    penalty = once(state.penalty.at(at, hessian, size, state.is_elastic))
    # When the model has failed, steepest descent is still sure to lead down.
    afresh, pull = last.length == 0, dot(jnp.abs(at.gradient), size)
    plain = jnp.where(pull > 0, pull, penalty.level) / (radius * size**2)
    hessian = jnp.where(afresh, jnp.diag(plain), hessian)
    trust = Trust(size, radius, state.daring, penalty.level, penalty.costs(at))
    step = subproblem(at, hessian, trust, state.side, state.duals)
    weights = merit_weights(at, step, last.weights, penalty.least_weights(at, size))
    search = Search.along(at, step.direction, step.basis, once(weights))
    length = jnp.minimum(_GROWTH * radius / largest(step.direction / size), 1)
    search = once(search._replace(length=length))
    known = at, hessian, state.duals, exact & ~afresh, size, penalty
    return Planned(*known, step, search), radius


def _escape(plan: Planned, radius: Scalar) -> Search:
    """The search along a direction of negative curvature."""
    direction = jnp.minimum(radius, _FIRST_ESCAPE) * plan.step.saddle
    # A row with no dual may still block the way, so it must cost what the way gains.
    gain = variation(plan.at, plan.hessian, plan.size)
    weights = jnp.maximum(plan.search.weights, divide(gain, spans(plan.at, plan.size)))
    search = Search.along(plan.at, direction, plan.step.basis, weights)
    fall = -dot(direction, matvec(plan.hessian, direction)) / 2
    return search._replace(slope=jnp.zeros_like(fall), curvature=fall)


def _noise(search: Search, tolerance: Tolerance) -> Scalar:
    """The merit function may be off in a third of its digits, as an ODE solve's is."""
    return search.rounding * tolerance.problem.epsilon ** (-2 / 3)


def _accept(
    curvature: Curvature, tolerance: Tolerance, at: Local, state: State
) -> tuple[State, Evidence]:
    plan, radius = _plan(curvature, at, state, tolerance.problem.epsilon**0.5)
    evidence, record = once(weigh(plan, tolerance, state.start, state.record))
    step, search = plan.step, plan.search
    # A stationary point, of the objective or of the violation, may be a saddle.
    settled = record.near | (evidence.error <= 1) | evidence.exhausted
    escapes = (settled | plan.is_blocked & record.faint) & (step.saddle != 0).any()
    escapes &= evidence.failure != to_code(RESULTS.unbounded)
    search = when(escapes, lambda: _escape(plan, radius), search)
    escapes &= search.curvature > 0
    nothing = Evidence(diverging=evidence.diverging).typed(at.y)

    broken = ~step.solved | (search.slope < -_noise(search, tolerance))
    still = jnp.zeros_like(at.y)
    afresh = search._replace(
        direction=still,
        weights=state.search.weights,
        length=0 * radius,
        was_cut=jnp.array(True),
    )
    record = record._replace(
        near=record.near | (evidence.error <= 1),
        faint=record.faint & ~escapes,
        strikes=bump(record.strikes, broken & (state.search.length == 0)),
    )
    state = State(
        select(broken, afresh, search),
        jnp.where(broken, 0, step.side),
        jnp.where(broken, 0, step.duals),
        state.start,
        radius,
        jnp.where((step.saddle != 0).any() & ~escapes, 2 * state.daring, 1),
        plan.penalty.stiffer(plan.is_blocked, _STIFFER),
        record,
    )
    return state, select(escapes & ~broken, nothing, evidence)


def _reject(
    tolerance: Tolerance, at: Local, finite: Flag, state: State
) -> tuple[State, Evidence]:
    record, escaping = state.record, state.search.curvature > 0
    search = state.search.after_rejection(at, finite, state.size(state.search.y))
    spent = (jnp.abs(search.offset) <= tolerance.at(search.y)).all()
    spent |= ~(
        search.length > jnp.where(escaping, _LAST_ESCAPE, tolerance.problem.epsilon)
    )
    spent |= record.near & ~escaping & (search.slope <= _noise(search, tolerance))
    too_soft = state.is_elastic & ~state.penalty.is_rigid
    strikes = bump(record.strikes, spent & ~too_soft)
    evidence = Evidence(
        at_floor=spent & (record.near | record.noisy),
        exhausted=spent & (strikes >= STRIKES - 1),
        failure=outcome(
            (~finite, RESULTS.nonfinite),
            (state.is_elastic, RESULTS.infeasible),
            otherwise=RESULTS.stalled,
        ),
    )
    state = state._replace(
        search=search._replace(
            length=jnp.where(spent, 0, search.length), was_cut=search.was_cut | spent
        ),
        daring=jnp.ones_like(state.daring),
        penalty=state.penalty.stiffer(spent & too_soft, _MUCH_STIFFER),
        record=record._replace(strikes=strikes),
    )
    return state, evidence.typed(at.y).refusing(
        ~state.has_begun, RESULTS.nonfinite_input
    )


def advance(
    curvature: Curvature, tolerance: Tolerance, at: Local, finite: Flag, state: State
) -> tuple[Vector, Flag, Evidence, State]:
    """The next point; whether `at` is accepted; the evidence; and the new state."""
    search = state.search
    decrease = search.decrease(at)
    good = search.suffices(decrease) | state.record.faint & (
        decrease >= -_noise(search, tolerance)
    )
    good &= ~state.penalty.strays(at, search.values)
    accepted = once(finite & (good | ~state.has_begun | (search.length == 0)))
    state, evidence = branch(
        accepted,
        lambda: _accept(curvature, tolerance, at, state),
        lambda: _reject(tolerance, at, finite, state),
    )
    search = state.search
    trial = search.y + jnp.where(search.length == 0, 0, search.offset)
    if at.boxed:  # a full step lands on its bounds exactly
        lands = (state.side != 0) & (search.length == 1) & (search.curvature == 0)
        trial = jnp.where(
            lands[-len(trial) :], at.limits(state.side)[-len(trial) :], trial
        )
    return trial, accepted, evidence, state
