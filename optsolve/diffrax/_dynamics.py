"""A solver that follows a vector field until it comes to rest."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from optsolve._batching.control import select
from optsolve._linear.lu import LUFactors
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    count,
    epsilon,
    largest,
    matvec,
    normaliser,
    tiny,
)
from optsolve._methods.method import STUCK, Context, Method, Proposal, Turn
from optsolve._models.dense import LUModel
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, outcome

_MOST_REJECTIONS = 40
# A perturbation at the rounding level needs about this many steps to grow into view.
_STEPS_TO_ESCAPE = 60
_STEPS_AT_NOISE = 8
_NEGLIGIBLE = 1e-3  # of its largest size, below which an unknown is followed loosely


class _Path(NamedTuple):
    interval: Scalar  # the time from the latest state reached to the trial
    error: Scalar  # of the trial, in tolerances
    rejections: Int[Array, ""]
    resting: Int[Array, ""]  # steps spent near an equilibrium without nearing it
    least_rate: Scalar


class _Closeness(NamedTuple):
    within: Flag  # the Newton correction is within tolerance
    rounded: Flag  # every rate is rounding error: the only test if a sum is conserved
    near: Flag  # noise in the vector field can explain what is left


def _fastest_growth(jacobian: Float[Array, "n n"], epsilon: float) -> Scalar:
    """The largest modulus of an eigenvalue whose mode grows, or zero."""
    jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
    scale = normaliser(largest(jacobian.ravel()))
    rates = jnp.linalg.eigvals(scale * jacobian)
    grows = rates.real > epsilon**0.75 * largest(rates)
    return largest(jnp.where(grows, rates, 0)) / scale


def _rosenbrock_step(problem: Problem, at: Point, interval: Scalar) -> tuple[Any, Any]:
    """The next state and its error, by the L-stable third-order method Rodas3."""
    y, rate, jacobian = at
    assert jacobian is not None
    factors = LUFactors.of(2 / interval * jnp.eye(len(y), dtype=y.dtype) - jacobian)
    rate_at = lambda y: problem.function(y)[0]
    k1 = factors.solve(rate)
    k2 = factors.solve(rate + 4 * k1 / interval)
    k3 = factors.solve(rate_at(y + 2 * k1) + (k1 - k2) / interval)
    rough = y + (2 * k1 + k3)
    k4 = factors.solve(rate_at(rough) + (k1 - k2 - 8 / 3 * k3) / interval)
    return rough + k4, k4


def _rested(state: _Path, closeness: _Closeness, rate: Scalar, stable: Flag) -> _Path:
    nearing = (rate < state.least_rate) & stable & ~closeness.rounded
    return state._replace(
        resting=jnp.where(closeness.near & ~nearing, state.resting + 1, 0),
        least_rate=jnp.where(closeness.near, jnp.minimum(rate, state.least_rate), rate),
    )


def _ending(state: _Path, closeness: _Closeness, y: Vector, stable: Flag) -> Array:
    """The certificate is asked only of an equilibrium that the dynamics would keep."""
    blocked = state.rejections >= _MOST_REJECTIONS
    soared = largest(y) > float(jnp.finfo(y.dtype).max) ** 0.3
    poised = closeness.within | closeness.rounded
    poised &= state.resting >= _STEPS_TO_ESCAPE
    failure = outcome(
        (blocked & soared, RESULTS.nonlinear_divergence),
        (blocked, RESULTS.nonfinite),
        (poised, RESULTS.stalled),
    )
    settled = closeness.within | (state.resting >= _STEPS_AT_NOISE)
    return jnp.where(settled & stable, STUCK, failure)


class FollowDynamics(Method):
    """Integrates `y' = fn(y)` with steps that lengthen as the motion dies away.

    A long Rosenbrock step is a Newton step, so the same iteration polishes the root,
    and unlike Newton's it keeps linear conserved quantities. The integrator is not one
    of Diffrax's because each step needs the Jacobian's eigenvalues.
    """

    rtol: Any
    atol: PyTree
    path_rtol: Any
    kind: ClassVar[Kind] = "root"

    def model(self, problem: Problem) -> LUModel:
        return LUModel(problem)

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def start(self, context: Context) -> tuple[Vector, _Path]:
        zero = jnp.zeros((), context.y0.dtype)
        return context.y0, _Path(zero, zero, count(), count(), zero)

    def _closeness(
        self, context: Context, at: Point, newton: Vector, extent: Vector
    ) -> _Closeness:
        y, rate, jacobian = at
        assert jacobian is not None
        epsilon, size = context.problem.epsilons, context.problem.layout.magnitude(y)
        floor = epsilon**1.5 * extent
        noise = matvec(jnp.abs(jacobian), 2 * epsilon * size + floor)
        # A singular Jacobian gives a finite step too, but one that solves nothing.
        solves = jnp.abs(matvec(jacobian, newton) + rate) <= jnp.abs(rate) / 2 + noise
        error = jnp.where(solves.all(), jnp.abs(newton), jnp.inf)
        allowed = context.tolerance.at(y) + floor
        loose = allowed + epsilon**0.5 * size + 16 * epsilon * extent
        rounded = jnp.abs(rate) <= noise
        return _Closeness(
            (error <= allowed).all(), rounded.all(), ((error <= loose) | rounded).all()
        )

    def _interval(self, state: _Path, at: Point, accepted: Flag, rounded: Flag) -> Any:
        factor = jnp.clip(0.9 * state.error ** (-1 / 3), 0.2, 5)
        factor = jnp.where(accepted | (factor < 0.9), factor, 0.2)
        # Longer steps would integrate rounding error into a conserved quantity.
        factor = jnp.where(rounded, jnp.minimum(factor, 1), factor)
        assert at.derivative is not None
        speed = largest(jnp.diagonal(at.derivative))
        first = jnp.where(speed > 0, 0.01 / speed, epsilon(speed.dtype) ** 0.5)
        return jnp.where(state.interval == 0, first, factor * state.interval)

    def _step_error(
        self, context: Context, y: Vector, trial: Vector, miss: Vector, extent: Vector
    ) -> Scalar:
        """In tolerances."""
        size = jnp.maximum(*map(context.problem.layout.magnitude, (y, trial)))
        # An unknown that leaves zero as a high power of the time has the same relative
        # error however short the step. So it borrows a size from the others.
        extent = jnp.where(extent > 0, extent, _NEGLIGIBLE * largest(size))
        allowed = self.path_rtol * (size + _NEGLIGIBLE * extent)
        allowed += context.tolerance.rounding(trial, jnp.maximum(extent, size))
        error = largest(miss / (allowed + tiny(size.dtype)).astype(size.dtype))
        return jnp.where(all_finite(trial), error, jnp.inf)

    def step(
        self, context: Context, turn: Turn, state: _Path
    ) -> tuple[Proposal, _Path]:
        problem = context.problem
        accepted = turn.there.finite & (state.error <= 1)
        here = select(accepted, turn.there, turn.here)
        jacobian = self.model(problem).matrix(here.data)
        at = Point(here.y, here.data.residual, jacobian)
        extent = problem.layout.magnitude(jnp.maximum(turn.extent, jnp.abs(at.y)))
        closeness = self._closeness(context, at, here.newton, extent)
        # A long implicit step damps a growing mode too small for the error estimate to
        # see, and would settle on an unstable equilibrium.
        growth = _fastest_growth(jacobian, problem.epsilon)
        interval = self._interval(state, at, accepted, closeness.rounded)
        interval = jnp.minimum(interval, 0.7 / growth)
        trial, miss = _rosenbrock_step(problem, at, interval)
        state = _rested(state, closeness, largest(at.value), growth == 0)._replace(
            interval=interval,
            error=self._step_error(context, at.y, trial, miss, extent),
            rejections=jnp.where(accepted, 0, state.rejections + 1),
        )
        trial = jnp.where(state.error <= 1, trial, at.y)
        ending = _ending(state, closeness, at.y, growth == 0)
        unknown = jnp.full_like(growth, jnp.inf)
        return Proposal(trial, accepted, unknown, 0, ending), state
