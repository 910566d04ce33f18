"""Running a solver that only says where to go next, with no safeguard of its own."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from optsolve._batching.control import select
from optsolve._iteration.convergence import PROGRESS_TO_ROOT, overflows_soon
from optsolve._iteration.method import Context, Solver, Stage
from optsolve._iteration.probing import Move, ProbedMethod, Seen, Track
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    bump,
    count,
    divide,
    largest,
)
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem

# Steps without progress before a stall. Momentum makes long detours, so a run gets a
# third of its length if that is more. A step of a few roundings counts for `_CREEP`.
_PATIENCE, _CREEP = 40, 8
_MOST_RETREATS = 20  # halvings of a step that led to a non-finite point
# Of the remembered gain, at each step. An error that falls to this share is progress.
_FADING = 0.9


class AbstractSolver(Solver):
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

    kind: eqx.AbstractClassVar[Kind]

    def init(self, y: Vector) -> PyTree:
        """The first state, a pytree of arrays, given the start as a flat vector."""
        return None

    @abc.abstractmethod
    def step(self, point: Point, state: PyTree) -> tuple[Vector, PyTree]:
        """The next `y` to evaluate, and the next state.

        Both are discarded if `point` is not finite.
        """

    def stages(self, problem: Problem) -> list[Stage]:
        return [Stage(_Stepping(self))]  # pyright: ignore[reportCallIssue]


class _Progress(NamedTuple):
    objective: Scalar  # when it last fell by a worthwhile amount
    error: Scalar  # likewise
    idle: Int[Array, ""]  # steps since either did
    steps: Int[Array, ""]


class _State(NamedTuple):
    solver: PyTree
    last: Seen
    gain: Scalar  # the most that `y` has lately had to move per unit of the condition
    progress: _Progress
    retreats: Int[Array, ""]  # from non-finite points, in a row


def _rounding(problem: Problem, objective: Scalar) -> Scalar:
    return FEW_ROUNDINGS**2 * problem.epsilon * jnp.abs(objective)


def _is_diverging(
    problem: Problem,
    track: Track,
    last: Seen,
    seen: Seen,
    progress: _Progress,
    halted: Flag,
) -> Flag:
    """Whether the objective has risen from the start, with no solution in sight."""
    start = track.first_objective
    soared = seen.objective - start > jnp.abs(start) / problem.epsilon
    ended_higher = halted & (
        last.objective > start + _rounding(problem, seen.objective)
    )
    rose = ~track.first & (soared & (progress.idle > _CREEP) | ended_higher)
    was_close = progress.error <= 1 / problem.epsilon**0.25
    return overflows_soon(seen.y) | rose & ~was_close


class _Stepping(ProbedMethod):
    solver: AbstractSolver
    rtol: None = None
    atol: None = None

    @property
    def kind(self) -> Kind:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.kind

    def wants_derivative(self, problem: Problem) -> bool:
        return self.uses_gradient

    def forms_matrix(self, problem: Problem) -> bool:
        return self.kind in ("root", "least_squares")

    def begin(self, context: Context, y: Vector) -> _State:
        zero, own = (
            jnp.zeros((), y.dtype),
            jax.tree.map(jnp.asarray, self.solver.init(y)),
        )
        last = Seen(jax.lax.stop_gradient(y), jnp.zeros_like(y), zero + jnp.inf)
        progress = _Progress(last.objective, last.objective, count(), count())
        return _State(own, last, zero, progress, count())

    def _progress(
        self, context: Context, track: Track, state: _State, seen: Seen, error: Scalar
    ) -> _Progress:
        problem, old = context.problem, state.progress
        # A fixed point's step is its residual, which is not noise until the last bits.
        bits = FEW_ROUNDINGS if self.uses_gradient else 0.5
        noise = bits * context.tolerance.rounding(seen.y, track.typical)
        creeping = (jnp.abs(seen.y - state.last.y) <= noise).all() & ~track.first
        worthwhile = (
            PROGRESS_TO_ROOT
            if problem.seeks_zero
            else FEW_ROUNDINGS**2 * problem.epsilon
        )
        fell = seen.objective < old.objective - worthwhile * jnp.abs(seen.objective)
        fell, closer = fell & ~creeping, error < _FADING * old.error
        # A flattening gradient is no progress towards a root.
        progressed = (
            fell if self.uses_gradient and problem.seeks_zero else fell | closer
        )
        return _Progress(
            jnp.where(fell, seen.objective, old.objective),
            jnp.where(closer, error, old.error),
            jnp.where(progressed, 0, bump(old.idle, jnp.where(creeping, _CREEP, 1))),
            old.steps + 1,
        )

    def _estimate(
        self, context: Context, seen: Seen, state: _State
    ) -> tuple[Scalar, Scalar]:
        """The error in tolerances, by the last step's secant, and its gain."""
        step, change = seen.y - state.last.y, seen.condition - state.last.condition
        # A step along a stiff direction hides how far a slow one has left to go.
        gain = jnp.maximum(divide(largest(step), largest(change)), _FADING * state.gain)
        error = context.tolerance.error(gain * seen.condition, seen.y)
        return jnp.where(gain > 0, error, jnp.inf), gain

    def move(
        self, context: Context, point: Point, finite: Flag, track: Track, own: _State
    ) -> tuple[Move, _State]:
        problem, seen = context.problem, self.see(context.problem, point)
        proposed, solver = self.solver.step(point, own.solver)
        solver = jax.tree.map(
            lambda a, b: jnp.asarray(a).astype(b.dtype), solver, own.solver
        )
        retreat = (point.y + own.last.y) / 2
        trial = jnp.where(finite, proposed.astype(seen.y.dtype), retreat)
        error, gain = self._estimate(context, seen, own)
        progress = self._progress(context, track, own, seen, error)
        new = select(
            finite,
            _State(solver, seen, gain, progress, count()),
            own._replace(retreats=own.retreats + 1),
        )

        # Between objectives that differ only by rounding, the error decides.
        noise = _rounding(problem, seen.objective)
        bar = track.best.objective + jnp.where(
            progress.error < own.progress.error, noise, -noise
        )
        accepted = finite & ((seen.objective < bar) | (error <= 1))
        stuck = new.progress.idle >= jnp.maximum(_PATIENCE, progress.steps // 3)
        stuck |= finite & ~all_finite(trial) | (new.retreats >= _MOST_RETREATS)
        diverging = _is_diverging(
            problem, track, own.last, seen, new.progress, stuck | ~finite
        )
        return Move(trial, accepted, error, stuck, diverging, jnp.asarray(False)), new
