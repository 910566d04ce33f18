"""Running a solver that only says where to go next, with no safeguard of its own."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from optsolve._batching.control import select
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    largest,
)
from optsolve._methods.method import (
    STUCK,
    Context,
    Method,
    Proposal,
    Solver,
    Stage,
    Turn,
)
from optsolve._models.model import Model, Residual, Slope
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, RUNNING, to_code

# Steps without progress before a stall: momentum makes long detours. A step of a few
# roundings counts for `_CREEP` of them.
_PATIENCE, _CREEP = 30, 8
_FADING = 0.9  # of the remembered gain, at each step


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
        return [Stage(_Stepping(self), _PATIENCE)]  # pyright: ignore[reportCallIssue]


class _SteppingState(NamedTuple):
    solver: PyTree
    y: Vector  # the last finite point
    condition: Vector  # the projected gradient there, or a fixed point's residual
    gain: Scalar  # the most that `y` has lately had to move per unit of the condition
    least_error: Scalar


def _has_risen(problem: Problem, turn: Turn, share: float) -> Flag:
    """Whether the first objective is less than that `share` of the rise since."""
    first = turn.first_objective
    rise = problem.objective(turn.seen.value) - first
    return turn.there.finite & (rise * share > jnp.abs(first)) & (first != 0)


class _Stepping(Method):
    solver: AbstractSolver
    rtol: None = None
    atol: None = None

    @property
    def kind(self) -> Kind:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.kind

    def model(self, problem: Problem) -> Model:
        if self.kind == "fixed_point":
            return Residual(problem)
        return Slope(problem, "gradient" if self.kind == "minimum" else "jacobian")

    def forms_matrix(self, problem: Problem) -> bool:
        return self.kind in ("root", "least_squares")

    def _first_state(self, y: Vector) -> _SteppingState:
        zero = jnp.zeros((), y.dtype)
        own = jax.tree.map(jnp.asarray, self.solver.init(y))
        return _SteppingState(own, y, jnp.zeros_like(y), zero, zero + jnp.inf)

    def start(self, context: Context) -> tuple[Vector, _SteppingState]:
        return context.y0, self._first_state(context.y0)

    def _estimate(
        self, context: Context, y: Vector, condition: Vector, last: _SteppingState
    ) -> tuple[Scalar, Scalar]:
        """The error in tolerances, by the last step's secant, and its gain."""
        gain = divide(largest(y - last.y), largest(condition - last.condition))
        # A step along a stiff direction hides how far a slow one has left to go.
        gain = jnp.maximum(gain, _FADING * last.gain)
        error = context.tolerance.error(gain * condition, y)
        return jnp.where(gain > 0, error, jnp.inf), gain

    def _proposed(
        self, problem: Problem, turn: Turn, state: _SteppingState
    ) -> tuple[Vector, PyTree]:
        seen, there = turn.seen, turn.there
        point = Point(seen.y, seen.value, seen.jacobian)
        if self.kind == "minimum":
            point = Point(seen.y, problem.objective(seen.value), there.gradient)
        y, own = self.solver.step(point, state.solver)
        own = jax.tree.map(
            lambda a, b: jnp.asarray(a).astype(b.dtype), own, state.solver
        )
        back = (seen.y + state.y) / 2
        return jnp.where(there.finite, y.astype(seen.y.dtype), back), own

    def _ending(self, problem: Problem, turn: Turn, stuck: Flag) -> Any:
        ending = jnp.where(turn.there.finite & stuck, STUCK, RUNNING)
        soared = _has_risen(problem, turn, problem.epsilon**2)
        return jnp.where(soared, to_code(RESULTS.nonlinear_divergence), ending)

    def _wasted(self, context: Context, turn: Turn, last: Vector) -> Any:
        y, rounding = turn.seen.y, context.tolerance.rounding(turn.seen.y, turn.extent)
        # A fixed point's step is its residual, which is not noise until the last bits.
        bits = 0.5 if turn.there.gradient is None else FEW_ROUNDINGS
        wasted = jnp.where((jnp.abs(y - last) <= bits * rounding).all(), _CREEP, 1)
        # Half way to a divergence, wait and see.
        problem = context.problem
        return jnp.where(_has_risen(problem, turn, problem.epsilon), 0, wasted)

    def step(
        self, context: Context, turn: Turn, state: _SteppingState
    ) -> tuple[Proposal, _SteppingState]:
        problem, there, condition = context.problem, turn.there, turn.seen.value
        if there.gradient is not None:
            condition = problem.projected(there.y, there.gradient)
            # A fresh start leads off a saddle.
            state = select(turn.fresh, self._first_state(there.y), state)
        trial, own = self._proposed(problem, turn, state)
        error, gain = self._estimate(context, there.y, condition, state)
        # Between merits that differ only by rounding, the error decides.
        better = turn.no_worse & (error < state.least_error) | (error <= 1)
        accepted = turn.deciding(better | (there.merit < turn.here.merit))[0]
        stuck = ~all_finite(trial) | accepted & (condition == 0).all()
        proposal = Proposal(
            trial,
            accepted,
            jnp.where(accepted, error, jnp.inf),
            self._wasted(context, turn, state.y),
            self._ending(problem, turn, stuck),
        )
        least = jnp.fmin(error, state.least_error)
        new = _SteppingState(own, there.y, lax.stop_gradient(condition), gain, least)
        return proposal, select(there.finite, new, state)
