"""SQP as a state machine: it is told one evaluation, and proposes the next."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optsolve._batching.control import branch, select, when
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Scalar,
    Vector,
    divide,
    dot,
    largest,
    matvec,
)
from optsolve._methods.method import STUCK, Proposal, Turn, remaining_error
from optsolve._methods.sequential.merit import Search, merit_weights
from optsolve._methods.sequential.penalty import Penalty, spans, variation
from optsolve._methods.sequential.plan import Plan, natural_sizes
from optsolve._methods.sequential.subproblem import Trust, subproblem
from optsolve._problem.tolerance import Tolerance, overflows_soon
from optsolve._programmes.basis import FLAT, Basis
from optsolve._programmes.kkt import FirstOrder, Multipliers
from optsolve._programmes.path import Sides
from optsolve._programmes.program import Rows
from optsolve._solution import RESULTS, RUNNING, outcome, to_code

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
# Corrections that shrink more slowly than this are not converging.
_NO_PROGRESS = 0.99

# From the duals and whether the iteration is local, to the Lagrangian's Hessian and
# whether it is exact.
Curvature = Callable[[Rows, Flag], tuple[Matrix, Flag]]


class Iterate(NamedTuple):
    search: Search  # a length of zero asks to start afresh from its `y`
    side: Sides
    duals: Rows
    start: Vector  # the size of each unknown at the start; a guess if it has none
    radius: Scalar
    boldness: Scalar  # doubles with each full step down a concave slope
    penalty: Penalty
    error: Scalar  # the length of the last step, in tolerances
    negligible: Flag  # whether the merit function may be too noisy to judge it
    multipliers: Multipliers

    @property
    def has_begun(self) -> Flag:
        return self.penalty.first_level > 0

    @property
    def is_elastic(self) -> Flag:
        return (jnp.abs(self.side) == 2).any()

    def size(self, y: Vector) -> Vector:
        return jnp.maximum(jnp.abs(y), self.start)


def begin(y: Vector, rows: int) -> Iterate:
    zeros = lambda *shape: jnp.zeros(shape, y.dtype)
    zero, still, square = zeros(), zeros(len(y)), zeros(len(y), len(y))
    none, side, no = zeros(rows), jnp.zeros(rows, np.int32), jnp.array(False)
    blank = FirstOrder(y, zero, still, none, zeros(rows, len(y)), none, none, False)
    return Iterate(
        Search.along(blank, still, Basis(square, jnp.full(len(y), FLAT)), none),
        side,
        none,
        jnp.where(y == 0, 1, jnp.abs(y)),
        zero + _FIRST_RADIUS,
        zero + 1,
        Penalty.unknown(none),
        zero + jnp.inf,
        no,
        Multipliers(none, side, square, still, zero, no, no),
    )


def _radius(state: Iterate, moved: Scalar, least: float) -> Scalar:
    """After a step of `moved` sizes."""
    shrunk = jnp.clip(moved, _SHRINKAGE * state.radius, state.radius)
    grown = jnp.maximum(state.radius, _GROWTH * moved)
    return jnp.clip(jnp.where(state.search.was_cut, shrunk, grown), least, _WIDEST)


def _prepared(
    curvature: Curvature, at: FirstOrder, state: Iterate, least: float
) -> tuple[Iterate, Matrix, Flag]:
    """The state with the radius for a step from `at`; and what `curvature` gives."""
    moved = largest(state.search.offset / state.size(state.search.y))
    local = state.has_begun & (moved < _LOCAL)
    hessian, exact = curvature(state.duals, local)
    hessian = once(jnp.where(jnp.isfinite(hessian), hessian, 0))
    unsized = ~state.has_begun & (at.y == 0)
    sized = lambda: jnp.where(unsized, natural_sizes(at, hessian), state.start)
    state = state._replace(
        start=when(unsized.any(), sized, state.start),
        radius=_radius(state, moved, least),
    )
    return state, hessian, exact


def _plan(at: FirstOrder, state: Iterate, hessian: Matrix, exact: Flag) -> Plan:
    """The step from an accepted point."""
    last, size, radius = state.search, state.size(at.y), state.radius
    penalty = once(state.penalty.at(at, hessian, size, state.is_elastic))
    # When the model has failed, steepest descent is still sure to lead down.
    afresh, pull = last.length == 0, dot(jnp.abs(at.gradient), size)
    plain = jnp.where(pull > 0, pull, penalty.level) / (radius * size**2)
    model = jnp.where(afresh, jnp.diag(plain), hessian)
    trust = Trust(size, radius, state.boldness, penalty.level, penalty.costs(at))
    step = subproblem(at, model, trust, state.side, state.duals)
    weights = merit_weights(at, step, last.weights, penalty.least_weights(at, size))
    search = Search.along(at, step.direction, step.basis, once(weights))
    reach = _GROWTH * radius / largest(step.direction / size)
    search = once(search._replace(length=jnp.minimum(reach, 1)))
    exact &= ~afresh
    return Plan(at, hessian, state.duals, exact, size, penalty, step, search)


def _escape(plan: Plan, radius: Scalar) -> Search:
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


def _ending(
    plan: Plan, tolerance: Tolerance, turn: Turn, start: Vector, negligible: Flag
) -> Array:
    epsilon = tolerance.problem.epsilon
    extent = jnp.maximum(turn.extent, abs(plan.at.y))
    feasible = plan.is_feasible(tolerance, extent)
    # So far out that the start is lost in rounding nearly twice over.
    left = plan.has_left(start, epsilon**-1.75)
    left |= overflows_soon(jnp.minimum(plan.at.objective, 0))
    plunged = left & (plan.at.objective * epsilon < -plan.penalty.first_level)
    swamped = plan.is_swamped(turn.first_objective, epsilon)
    swamped &= plan.has_left(start, epsilon ** (-1 / 3))
    return outcome(
        (feasible & (plunged | swamped), RESULTS.unbounded),
        (left, RESULTS.nonlinear_divergence),
        (plan.minimises_violation(negligible) & ~feasible, RESULTS.infeasible),
    )


def _assess(
    plan: Plan, tolerance: Tolerance, turn: Turn, state: Iterate
) -> tuple[Proposal, Iterate]:
    """What to tell the driver of an accepted point."""
    at, multipliers = plan.at, plan.multipliers
    error = tolerance.error(plan.step.direction, at.y)
    negligible = plan.is_negligible(tolerance, jnp.maximum(turn.extent, abs(at.y)))
    idle = negligible & (~plan.is_blocked | plan.penalty.is_rigid)
    idle &= ~(error < _NO_PROGRESS * state.error) | (error == 0)
    believed = multipliers.is_newton & plan.is_tight(tolerance)
    estimate = jnp.where(believed, remaining_error(state.error, error), jnp.inf)
    # Steps that no longer shrink may be all rounding. The certificate will say.
    estimate = jnp.where(idle & plan.is_current, 0, estimate)
    ending = _ending(plan, tolerance, turn, state.start, negligible)
    state = state._replace(error=error, negligible=negligible, multipliers=multipliers)
    return Proposal(at.y, jnp.array(True), estimate, idle, ending), state


def _accept(
    curvature: Curvature, tolerance: Tolerance, turn: Turn, last: Iterate
) -> tuple[Proposal, Iterate]:
    at = turn.there.data
    last, *curved = _prepared(curvature, at, last, tolerance.problem.epsilon**0.5)
    plan = _plan(at, last, *curved)
    proposal, state = once(_assess(plan, tolerance, turn, last))
    step, curves_down = plan.step, (plan.step.saddle != 0).any()
    # A stationary point, of the objective or of the violation, may be a saddle.
    infeasible = proposal.ending == to_code(RESULTS.infeasible)
    settled = state.negligible & (plan.is_exact | plan.is_blocked) | infeasible
    escapes = curves_down & settled & (infeasible | (proposal.ending == RUNNING))
    search = when(escapes, lambda: _escape(plan, last.radius), plan.search)
    broken = ~step.solved | (search.slope < -_noise(search, tolerance))
    escapes &= (search.curvature > 0) & ~broken
    afresh = search._replace(
        direction=jnp.zeros_like(at.y),
        weights=last.search.weights,
        length=0 * last.radius,
        was_cut=jnp.array(True),
    )
    proposal = proposal._replace(
        error=jnp.where(escapes, jnp.inf, proposal.error),
        wasted=proposal.wasted & ~escapes | broken & (last.search.length == 0),
        ending=jnp.where(escapes, RUNNING, proposal.ending),
    )
    return proposal, state._replace(
        search=select(broken, afresh, search),
        side=jnp.where(broken, 0, step.side),
        duals=jnp.where(broken, 0, step.duals),
        boldness=jnp.where(curves_down & ~escapes, 2 * last.boldness, 1),
        penalty=plan.penalty.stiffer(plan.is_blocked, _STIFFER),
    )


def _reject(
    tolerance: Tolerance, turn: Turn, state: Iterate
) -> tuple[Proposal, Iterate]:
    at, escaping = turn.there.data, state.search.curvature > 0
    size = state.size(state.search.y)
    search = state.search.after_rejection(at, turn.there.finite, size)
    shortest = jnp.where(escaping, _LAST_ESCAPE, tolerance.problem.epsilon)
    spent = (jnp.abs(search.offset) <= tolerance.at(search.y)).all()
    spent |= ~(search.length > shortest)
    spent |= state.negligible & ~escaping & (search.slope <= _noise(search, tolerance))
    too_soft = state.is_elastic & ~state.penalty.is_rigid
    failed = spent & ~too_soft
    # After a true Newton step, or a way off a saddle, there is nothing better to try.
    final = state.multipliers.is_newton | state.negligible
    ending = jnp.where(failed & final, STUCK, RUNNING)
    unknown = jnp.full_like(state.error, jnp.inf)
    return Proposal(at.y, jnp.array(False), unknown, failed, ending), state._replace(
        search=search._replace(
            length=jnp.where(spent, 0, search.length), was_cut=search.was_cut | spent
        ),
        boldness=jnp.ones_like(state.boldness),
        penalty=state.penalty.stiffer(spent & too_soft, _MUCH_STIFFER),
    )


def _suffices(tolerance: Tolerance, at: FirstOrder, state: Iterate) -> Flag:
    search = state.search
    decrease = search.decrease(at)
    unjudged = state.negligible & (search.curvature == 0)
    within_noise = decrease >= -_noise(search, tolerance)
    good = search.suffices(decrease) | unjudged & within_noise
    return good & ~state.penalty.strays(at, search.values)


def advance(
    curvature: Curvature, tolerance: Tolerance, turn: Turn, state: Iterate
) -> tuple[Proposal, Iterate]:
    at, search = turn.there.data, state.search
    length = jnp.where(turn.fresh & state.has_begun, 0, search.length)
    state = state._replace(search=search._replace(length=length))
    good = _suffices(tolerance, at, state) | turn.fresh | (length == 0)
    proposal, state = branch(
        once(turn.there.finite & good),
        lambda: _accept(curvature, tolerance, turn, state),
        lambda: _reject(tolerance, turn, state),
    )
    search = state.search
    trial = search.y + jnp.where(search.length == 0, 0, search.offset)
    if at.boxed:  # a full step lands on its bounds exactly
        lands = (state.side != 0) & (search.length == 1) & (search.curvature == 0)
        bounds = np.s_[-len(trial) :]
        trial = jnp.where(lands[bounds], at.limits(state.side)[bounds], trial)
    return proposal._replace(trial=trial), state
