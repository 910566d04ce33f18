"""Whether a point meets the KKT conditions (Nocedal and Wright, theorem 12.1).

Every row must be within its limits, each row with a multiplier must be on its limit,
and the multipliers must cancel the gradient. All three are measured at the point.
"""

from typing import Any

import jax.numpy as jnp

from optsolve._certificate.findings import STALLED, Candidate, Examiner, Findings, Probe
from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
    Flag,
    Matrix,
    Scalar,
    Vector,
    dot,
    epsilon,
    largest,
    matvec,
    tiny,
    vecmat,
)
from optsolve._models.model import UNIMPORTANT, standard_errors
from optsolve._problem.tolerance import noise_share
from optsolve._programmes.basis import negligible
from optsolve._programmes.kkt import OUTWARD, FirstOrder, Multipliers
from optsolve._programmes.path import Path, Sides
from optsolve._programmes.program import Program, Rows
from optsolve._solution import RESULTS, to_code

_FLAT_NOISE = 8  # roundings of a slope


def _is_feasible(at: FirstOrder, side: Sides, error: Vector, share: float) -> Flag:
    """Whether that `error` in `y`, and that `share` of each row, explain the gaps."""
    return (at.gaps(side) <= at.moved_by(error) + share * at.terms).all()


def _force_terms(at: FirstOrder, hessian: Matrix, duals: Rows) -> Vector:
    """What the rounding in the Lagrangian's gradient is relative to."""
    curved = matvec(jnp.abs(hessian), jnp.abs(at.y))
    return jnp.abs(at.gradient) + curved + vecmat(jnp.abs(duals), jnp.abs(at.jacobian))


def _is_stationary(
    at: FirstOrder, hessian: Matrix, duals: Rows, error: Vector, share: float
) -> Flag:
    """Likewise for the gradient. `error` also says how the unknowns' sizes compare, for
    a solve for the multipliers spreads its rounding over all of them."""
    terms = _force_terms(at, hessian, duals)
    spread = MANY_ROUNDINGS * epsilon(terms.dtype) * largest(terms * error) / error
    allowed = matvec(jnp.abs(hessian), error) + share * terms + spread
    return (jnp.abs(at.force(duals)) <= allowed).all()


def _least_size(program: Program) -> Scalar:
    """The least length that the data suggest. A minimum at zero is judged by it."""
    unconstrained = largest(program.linear) / largest(program.diagonal)
    lengths = jnp.abs(
        jnp.concatenate([program.lower, program.upper, unconstrained[None]])
    )
    least = jnp.where(lengths > 0, lengths, jnp.inf).min()
    return jnp.where(least < jnp.inf, least, 0)


def solves_programme(program: Program, path: Path) -> Flag:
    """Whether `path.x` is the minimum of a programme that differs from this
    equilibrated one only in the last third of the digits."""
    x, duals, share = path.x, path.signed_duals(program), negligible(path.x.dtype)
    gradient = matvec(program.hessian, x) + program.linear
    rows = matvec(program.rows, x), program.rows, program.lower, program.upper
    at = FirstOrder(x, jnp.zeros_like(x[0]), gradient, *rows, program.boxed)
    size = largest(x) + epsilon(x.dtype) * _least_size(program) + tiny(x.dtype) ** 0.5
    error = jnp.full_like(x, MANY_ROUNDINGS * epsilon(x.dtype) * size)
    feasible = _is_feasible(at, path.side, error, share)
    return feasible & _is_stationary(at, program.hessian, duals, error, share)


class ConstrainedMinimum(Examiner):
    """It needs no probe, since the model has the Hessian."""

    def _is_noise(
        self, candidate: Candidate, at: FirstOrder, guess: Multipliers
    ) -> Flag:
        """Whether the noise of `fn`, such as an ODE solve's, would explain a stall."""
        size = jnp.abs(at.objective)
        if self.problem.kind == "least_squares":
            errors = standard_errors(self.problem, guess.decrease / (2 * size))
            return errors <= UNIMPORTANT
        size = jnp.minimum(size, jnp.abs(candidate.first_objective - at.objective))
        sizes = self.tolerance.sizes(candidate.extent, at.coupling)
        effects = jnp.abs(at.force(guess.duals)) * sizes
        return (effects <= noise_share(self.problem) * size).all()

    def _is_rounding(
        self, candidate: Candidate, at: FirstOrder, guess: Multipliers, error: Vector
    ) -> Flag:
        """Where minima form a continuum there is no true Newton step. Then errors in
        the last quarter of the digits must explain what is left of the conditions."""
        epsilon, share = self.problem.epsilon, self.problem.epsilon**0.75
        sizes = self.tolerance.sizes(candidate.extent, at.coupling)
        # The programme gives a flat direction the curvature that makes this its noise.
        idle = (jnp.abs(guess.step) <= _FLAT_NOISE * epsilon**0.5 * sizes).all()
        stationary = _is_stationary(at, guess.hessian, guess.duals, error, share)
        return idle & stationary & _is_feasible(at, guess.side, error, share)

    def _hidden(
        self, candidate: Candidate, at: FirstOrder, guess: Multipliers
    ) -> Scalar:
        """The slope that rounding could hide along a direction with no curvature."""
        epsilon, fall = self.problem.epsilon, candidate.first_objective - at.objective
        terms = dot(_force_terms(at, guess.hessian, guess.duals), jnp.abs(at.y))
        hidden = MANY_ROUNDINGS * epsilon * (terms + fall) + tiny(fall.dtype) / epsilon
        curvature = dot(at.y, matvec(guess.hessian, at.y))
        flat = guess.is_flat | (curvature < epsilon**0.5 * terms)
        return jnp.where(flat & (fall > 0), hidden, 0)

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        at = candidate.here.data
        guess = candidate.multipliers
        tolerance = self.tolerance
        floor = tolerance.floor(at.y, candidate.extent, at.coupling)
        within_floor = jnp.abs(guess.step) <= floor
        error = tolerance.floor(jnp.zeros_like(at.y), candidate.extent, at.coupling)
        feasible = _is_feasible(at, guess.side, error, noise_share(self.problem))
        sound = feasible & guess.is_newton
        noisy = sound & self._is_noise(candidate, at, guess)
        leaving = (guess.step * at.y > OUTWARD * at.y**2) & ~within_floor
        leaving = (leaving & (jnp.abs(at.y) == candidate.extent)).any()
        contradicts = (jnp.abs(guess.side) == 2).any() & ~feasible
        findings = Findings(
            at.y,
            done=jnp.asarray(True),
            accurate=self._is_rounding(candidate, at, guess, error)
            | sound & within_floor.all(),
            at_floor=noisy & ~leaving,
            failure=jnp.where(contradicts, to_code(RESULTS.infeasible), STALLED),
            hidden=jnp.where(
                noisy & leaving, jnp.inf, self._hidden(candidate, at, guess)
            ),
        )
        return findings, memory
