"""Fixed-point iteration for as long as every step shrinks the residual.

Watching for stalls and divergence takes a dozen passes over `y`, which costs more than
a layer of a network does. This stage can only succeed, or hand on its best point.
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from optsolve._batching.control import when
from optsolve._iteration.convergence import PROGRESS_TO_ROOT, beyond_rounding
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._linear.vectors import Flag, Scalar, Vector
from optsolve._problem.problem import Kind, Point, Problem
from optsolve._solution import RESULTS, outcome


class _Previous(NamedTuple):
    residual: Vector
    level: Scalar


class EasyIteration(Method):
    share: Any  # of the residual that a step moves by
    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "fixed_point"

    def wants_derivative(self, problem: Problem) -> bool:
        return False

    def checks_finiteness(self) -> bool:
        return True

    def start(self, context: Context, y: Vector) -> tuple[Vector, _Previous]:
        return y, _Previous(jnp.zeros_like(y), jnp.asarray(jnp.inf, y.dtype))

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _Previous
    ) -> tuple[Proposal, _Previous]:
        y, residual = lax.stop_gradient((point.y, point.value))
        level = jnp.abs(residual).sum()
        rate = level / state.level
        contracting = rate < 1 - PROGRESS_TO_ROOT
        tolerance = context.tolerance
        error = tolerance.error(residual, y) * self.share / (1 - rate)

        def holds_for_each_unknown() -> Flag:
            # A fast unknown can hide a slow one, so extrapolate each at its own rate.
            pace = self.share * jnp.abs(state.residual)
            change = residual - state.residual
            change, size = beyond_rounding(context.problem, y, change, residual)
            left = jnp.where(size == 0, 0, size * (pace / change))
            return tolerance.error(left.astype(y.dtype), y) <= 0.5

        first = jnp.isinf(state.level)
        close = contracting & ~first & (error <= 0.5)
        converged = when(close, holds_for_each_unknown, jnp.asarray(False))
        code = outcome(
            (first & ~jnp.isfinite(level), RESULTS.nonfinite_input),
            (converged, RESULTS.successful),
            (~contracting, RESULTS.stalled),
        )
        trial = (point.y + self.share * point.value).astype(y.dtype)
        return Proposal(trial, rate < 1, code), _Previous(residual, level)
