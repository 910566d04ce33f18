"""The public base class for a solver that only says where to go next."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from optsolve._batching.control import select, when
from optsolve._iteration.convergence import (
    PROGRESS_TO_ROOT,
    Sensitivity,
    beyond_rounding,
    explained_by,
    has_run_away,
    probe_point,
    reaches_zero,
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
    mask,
    norm,
)
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, outcome

_PATIENCE = 40
_MOST_RETREATS = 20


class _Seen(NamedTuple):
    y: Vector
    condition: Float[Array, " m"]  # what vanishes at a solution
    objective: Scalar


class _Estimate(NamedTuple):
    """What the steps so far say about the error."""

    last: _Seen
    sensitivity: Sensitivity
    gain: Scalar  # the most that `y` has lately had to move per unit of the condition


class _Progress(NamedTuple):
    objective: Scalar  # when it last fell by a worthwhile amount
    error: Scalar  # likewise
    idle: Int[Array, ""]  # steps since either did


class _State(NamedTuple):
    own: PyTree
    estimate: _Estimate
    progress: _Progress
    best: _Seen
    first_objective: Scalar
    extent: Vector
    steps: Int[Array, ""]
    retreats: Int[Array, ""]  # from non-finite points, in a row
    probing: Flag  # whether the trial is a probe of a stall


def _loose(context: Context, state: _State) -> Vector:
    others = context.tolerance.borrowed_size(state.extent)
    return context.tolerance.loose(state.best.y, state.extent, others)


def _probe(context: Context, state: _State) -> Vector:
    y, condition, _ = state.best
    downhill = -condition if len(condition) == len(y) else jnp.ones_like(y)
    return probe_point(context.problem, y, downhill, _loose(context, state))


class AbstractSolver(Method):
    """Subclass this to write a solver. Batching, bounds, the stopping rule, recovery
    from non-finite values and implicit derivatives come with it.

    A subclass has fields `rtol` and `atol`, implements `init` and `step`, and sets the
    class variable `kind`, which says what each `Point` holds:

    | `kind` | `point.value` | `point.derivative` |
    |---|---|---|
    | `"minimum"` | the objective | its gradient |
    | `"least_squares"`, `"root"` | the residual | its Jacobian |
    | `"fixed_point"` | `fn(y) - y` | `None` |
    """

    def init(self, y: Vector) -> PyTree:
        """The first state, a pytree of arrays, given the start as a flat vector."""
        return None

    @abc.abstractmethod
    def step(self, point: Point, state: PyTree) -> tuple[Vector, PyTree]:
        """The next `y` to evaluate, and the next state.

        Both are discarded if `point` is not finite.
        """

    def bound_to(self, problem: Problem) -> "AbstractSolver":
        return self

    def wants_derivative(self, problem: Problem) -> bool:
        return self.kind != "fixed_point"

    def forms_matrix(self, problem: Problem) -> bool:
        return self.kind in ("root", "least_squares")

    def _uses_gradient(self, problem: Problem) -> bool:
        return self.kind == "minimum" or not problem.seeks_zero

    def _minimises_to_root(self, problem: Problem) -> bool:
        return self.kind == "minimum" and problem.seeks_zero

    def _see(self, problem: Problem, point: Point) -> _Seen:
        y, value, derivative = lax.stop_gradient(point)
        if not self._uses_gradient(problem):
            return _Seen(y, value, norm(value))
        assert derivative is not None
        if self.kind != "minimum":
            value, derivative = norm(value), (value[:, None] * derivative).sum(0)
        return _Seen(y, mask(problem.free(y, derivative), derivative), value)

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        problem = context.problem
        size = len(y) if self._uses_gradient(problem) else problem.outputs
        zero, condition = jnp.zeros((), y.dtype), jnp.zeros(size, y.dtype)
        seen = _Seen(y, condition, zero + jnp.inf)
        return y, _State(
            own=jax.tree.map(jnp.asarray, self.bound_to(problem).init(y)),
            estimate=_Estimate(seen, Sensitivity.unknown(condition), zero),
            progress=_Progress(seen.objective, seen.objective, count()),
            best=seen,
            first_objective=zero,
            extent=jnp.abs(y),
            steps=count(),
            retreats=count(),
            probing=jnp.asarray(False),
        )

    def _error(
        self, context: Context, seen: _Seen, old: _Estimate
    ) -> tuple[Scalar, _Estimate]:
        """The error at `seen`, in tolerances."""
        tolerance = context.tolerance
        step, change = seen.y - old.last.y, seen.condition - old.last.condition
        gain = jnp.maximum(divide(norm(step), norm(change)), 0.9 * old.gain)
        left = seen.condition
        if self.kind == "fixed_point":
            change, left = beyond_rounding(context.problem, seen.y, change, left)
        sensitivity = old.sensitivity.after(change, tolerance.error(step, seen.y))
        error = sensitivity.error(left)
        if self.kind in ("minimum", "fixed_point"):
            # A step along a stiff direction hides how far a slow one has left to go.
            error = jnp.maximum(error, tolerance.error(gain * seen.condition, seen.y))
        return error, _Estimate(seen, sensitivity, gain)

    def _progress(
        self, context: Context, state: _State, seen: _Seen, error: Scalar, usable: Flag
    ) -> _Progress:
        problem, old = context.problem, state.progress
        step = jnp.abs(seen.y - state.estimate.last.y)
        # A fixed point's step is its residual, which is not noise until the last bits.
        bits = 0.5 if self.kind == "fixed_point" else 4
        noise = bits * context.tolerance.rounding(seen.y, state.extent)
        creeping = (step <= noise).all()
        worthwhile = PROGRESS_TO_ROOT if problem.seeks_zero else 16 * problem.epsilon
        margin = worthwhile * jnp.abs(seen.objective)
        fell = usable & (seen.objective < old.objective - margin) & ~creeping
        closer = usable & (error < 0.9 * old.error)
        # A flattening gradient is no progress towards a root.
        progressed = fell if self._minimises_to_root(problem) else fell | closer
        idle = bump(old.idle, jnp.where(creeping & (state.steps > 4), 8, 1))
        return _Progress(
            jnp.where(fell, seen.objective, old.objective),
            jnp.where(closer, error, old.error),
            jnp.where(progressed, 0, idle),
        )

    def _verdict_of_probe(
        self, context: Context, state: _State, probe: _Seen, finite: Flag
    ) -> Int[Array, ""]:
        _, condition, objective = state.best
        if self._minimises_to_root(context.problem):
            passed = reaches_zero(objective, condition, _loose(context, state))
        else:
            passed = finite & explained_by(condition, probe.condition - condition)
        rose = state.estimate.last.objective > state.first_objective
        return outcome(
            (passed, RESULTS.successful),
            (rose, RESULTS.nonlinear_divergence),
            otherwise=RESULTS.stalled,
        )

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, last = context.problem, state.estimate.last
        seen, first = self._see(problem, point), state.steps == 0
        y, condition, objective = seen
        usable = finite & ~state.probing
        proposed, own = self.bound_to(problem).step(point, state.own)
        as_before = lambda new, old: jnp.asarray(new).astype(old.dtype)
        own = jax.tree.map(as_before, own, state.own)
        trial = jnp.where(finite, proposed.astype(y.dtype), (point.y + last.y) / 2)

        error, estimate = self._error(context, seen, state.estimate)
        converged = usable & ((error <= 0.5) | (condition == 0).all())
        if self._minimises_to_root(problem):
            converged &= reaches_zero(objective, condition, context.tolerance.at(y))
        progress = self._progress(context, state, seen, error, usable)
        # Between objectives that differ only by rounding, the error decides.
        noise = 16 * problem.epsilon * jnp.abs(objective)
        margin = jnp.where(progress.error < state.progress.error, noise, -noise)
        accepted = converged | usable & (objective < state.best.objective + margin)
        best = select(accepted, seen, state.best)
        stuck = progress.idle >= jnp.maximum(_PATIENCE, state.steps // 3)
        new = _State(
            own=select(usable, own, state.own),
            estimate=select(usable, estimate, state.estimate),
            progress=progress,
            best=best,
            first_objective=jnp.where(first, objective, state.first_objective),
            extent=jnp.maximum(state.extent, jnp.abs(best.y)),
            steps=state.steps + 1,
            retreats=jnp.where(finite, 0, state.retreats + 1),
            probing=stuck | finite & ~all_finite(trial),
        )

        start = new.first_objective
        soared = objective - start > jnp.abs(start) / problem.epsilon
        diverged = soared & (progress.idle > 8) | ~finite & (last.objective > start)
        code = outcome(
            (first & ~finite, RESULTS.nonfinite_input),
            (converged, RESULTS.successful),
            (has_run_away(y) | diverged, RESULTS.nonlinear_divergence),
            (new.retreats >= _MOST_RETREATS, RESULTS.nonfinite),
        )
        verdict = lambda: self._verdict_of_probe(context, state, seen, finite)
        trial = when(new.probing, lambda: _probe(context, new), trial)
        return Proposal(trial, accepted, when(state.probing, verdict, code)), new
