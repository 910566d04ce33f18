"""The stall rule, and telling a solve that has arrived from one that has run away."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._jax.fusion import once
from optsolve._linear.system import constant
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    bump,
    count,
    dot,
    epsilon,
    largest,
    tiny,
)
from optsolve._methods.method import Proposal, Turn
from optsolve._models.model import Local, Model
from optsolve._problem.problem import Problem
from optsolve._problem.tolerance import is_far_out, overflows_soon

# The least share of a residual that is worth removing on the way to a root.
_PROGRESS_TO_ROOT = 1e-3
_CLOSER = 0.5  # an estimated error that falls to this share of its record is progress
# A long run has a long memory to correct, or makes long detours. So patience grows by a
# step for every so many.
_STEPS_PER_PATIENCE = 4
_JAM = 4  # steps that one against a kink counts for
_STEADY = 0.01  # of the whole fall so far, per relative change in `y`


def _pull(model: Model, old: Local, new: Local, share: Scalar) -> Scalar:
    """For a step of that `share` of `y`."""
    if model.problem.seeks_zero and model.of_residuals:
        return old.merit
    if old.gradient is None:
        return jnp.abs(old.merit - new.merit) / share
    return jnp.abs(dot(old.gradient, new.y - old.y)) / share * model.weight(old)


class Progress(NamedTuple):
    least_merit: Scalar  # the records since the method last started
    least_error: Scalar
    idle: Int[Array, ""]  # steps since either was broken
    gained: Flag  # whether starting again has led lower
    bar: Scalar  # the estimated error at which the certificate is next asked
    extent: Vector  # the largest that each unknown has been
    first_objective: Scalar
    # The residual before the last long step, or the slope along it per relative change
    # in `y`.
    pull: Scalar
    arrived: Flag  # whether the method's steps have since shrunk to within tolerance

    @classmethod
    def begin(cls, y: Vector) -> "Progress":
        zero, extent = jnp.zeros((), y.dtype), jnp.abs(lax.stop_gradient(y))
        inf = zero + jnp.inf
        yes = jnp.asarray(True)
        return cls(inf, inf, count(), yes, zero + 1, extent, inf, inf, ~yes)

    def _records(self, problem: Problem, turn: Turn, proposal: Proposal) -> "Progress":
        old, new, error = turn.here.merit, turn.there.merit, proposal.error
        rounding = FEW_ROUNDINGS * problem.epsilon
        worthwhile = _PROGRESS_TO_ROOT if problem.seeks_zero else rounding
        lowered, jammed = new + worthwhile * jnp.abs(new), jnp.asarray(proposal.jammed)
        fell = turn.fresh | (lowered < self.least_merit) & ~jammed
        closer = turn.fresh | (error < _CLOSER * self.least_error)
        idle = jnp.where(jammed, self.idle + _JAM, bump(self.idle, proposal.wasted))
        return self._replace(
            least_merit=jnp.where(fell, new, self.least_merit),
            least_error=jnp.where(closer, error, self.least_error),
            idle=once(jnp.where(fell | closer, 0, idle)),
            gained=self.gained | proposal.accepted & (lowered < old),
        )

    def after(self, model: Model, turn: Turn, proposal: Proposal) -> "Progress":
        model, turn, proposal = constant((model, turn, proposal))
        problem, old, new = model.problem, turn.here, turn.there
        extent = jnp.maximum(self.extent, jnp.where(proposal.accepted, abs(new.y), 0))
        share = largest(new.y - old.y) / largest(extent)
        # No rounding error could make such a step, even at a triple root.
        long = proposal.accepted & old.finite & (share > problem.epsilon ** (1 / 3))
        arrives = (self.least_error > 1) & (proposal.error <= 1) & (proposal.error > 0)
        first = self.first_objective
        first = jnp.where(first == jnp.inf, problem.objective(turn.seen.value), first)
        return self._records(problem, turn, proposal)._replace(
            extent=extent,
            first_objective=first,
            pull=jnp.where(long, _pull(model, old, new, share), self.pull),
            arrived=~long & (self.arrived | arrives) & (not problem.seeks_zero),
        )

    def has_stalled(self, patience: Int[Array, ""], steps: Int[Array, ""]) -> Flag:
        return _STEPS_PER_PATIENCE * (self.idle - patience + 1) > jnp.maximum(steps, 0)

    def overflows(self, here: Local) -> Flag:
        far_out = overflows_soon(largest(self.extent))
        return far_out | overflows_soon(jnp.minimum(here.merit, 0))

    def fall(self, problem: Problem, value: Vector) -> Scalar:
        """The most that the objective can have fallen since the start."""
        objective = problem.objective(value)
        return self.first_objective - objective + problem.epsilon * jnp.abs(objective)

    def still_falls(self, fall: Scalar) -> Flag:
        """Whether the last long step was as steep as those before, unlike on the way
        to an asymptote."""
        return self.pull > _STEADY * fall

    def ran_away(self, y0: Vector, y: Vector, hidden: Scalar, fall: Any) -> Flag:
        """Near a solution the steps shrink before the condition is lost in rounding. On
        the way to an asymptote, or down an endless slope, they are still long."""
        grown = (jnp.abs(y) > 2 * jnp.abs(y0)).any()
        underflowed = self.pull < tiny(y.dtype) / epsilon(y.dtype)
        # `hidden` is the rounding of the stiffest direction, and a method may see
        # through it in a gentler one. Not so far out that any step seems short.
        far = is_far_out(y0, y)
        doubted = ~self.arrived | far | underflowed | (hidden == jnp.inf)
        # A step back into a valley seems steep, but the way along it fell no further.
        pull = jnp.where(far, jnp.fmin(self.pull, fall), self.pull)
        # Far out, that fall was spread over at least this many e-foldings of `y`.
        foldings = -math.log(epsilon(y.dtype)) / 2
        lost = pull < jnp.where(far, foldings, 1) * hidden
        return (grown | underflowed) & doubted & lost
