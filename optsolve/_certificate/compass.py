"""Whether a point is a minimum or a root, from values alone.

A step each way along each axis must find nothing lower.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optsolve._certificate.findings import Candidate, Examiner, Findings, Probe
from optsolve._linear.vectors import FEW_ROUNDINGS, Flag, Scalar, Vector, bump, count
from optsolve._problem.tolerance import is_far_out

# A probe that finds the same value, to rounding, is tried again this much further out.
_FURTHER = 64


class Compass(Examiner):
    def blank(self, y: Vector) -> Any:
        return count(), jnp.zeros((), y.dtype), jnp.zeros((), y.dtype)

    def _rounding(self, candidate: Candidate) -> Scalar:
        return FEW_ROUNDINGS**2 * self.problem.epsilon * jnp.abs(candidate.here.merit)

    def _compared(self, candidate: Candidate, probe: Probe) -> tuple[Flag, Flag, Flag]:
        """Whether the probe is lower, whether it is level, and if it shows a jump."""
        here, problem = candidate.here, self.problem
        merit, rounding = self.model.at(probe.seen).merit, self._rounding(candidate)
        moved = (probe.count > 0) & (probe.seen.y != here.y).any()
        # The sign also changes at a pole or a jump, but there one side is no further
        # from zero.
        scalar_root = problem.seeks_zero and problem.size == 1
        return (
            moved & (merit < here.merit - rounding),
            moved & (merit <= here.merit + rounding),
            scalar_root & moved & (merit < 2 * here.merit),
        )

    def _hidden(self, candidate: Candidate, probe: Probe, level: Flag) -> Scalar:
        """The most slope that a shortest probe could miss. If it undoes the whole fall,
        a valley of any slope could pass between the axes."""
        there = self.problem.objective(probe.seen.value)
        undone = jnp.isfinite(there) & (there > candidate.first_objective)
        between_axes = jnp.where(undone & (self.problem.size > 1), jnp.inf, 0)
        return jnp.where(level, self._rounding(candidate), between_axes)

    def _step(self, candidate: Candidate, direction: Any, stretch: Scalar) -> Vector:
        """Up an axis for an even `direction`, and down it for the next."""
        floor = self.tolerance.floor(candidate.here.y, candidate.extent)
        reach = FEW_ROUNDINGS * stretch * floor
        axis = jnp.arange(self.problem.size, dtype=np.int32) == direction // 2
        return jnp.where(axis, jnp.where(direction % 2 == 0, reach, -reach), 0)

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        (direction, stretch, hidden), y = memory, candidate.here.y
        problem = self.problem
        lower, level, jumps = self._compared(candidate, probe)
        missed = jnp.where(stretch == 1, self._hidden(candidate, probe, level), 0)
        hidden = jnp.where(probe.count == 0, 0, jnp.maximum(hidden, missed))
        further = level & (stretch < problem.epsilon**-0.75) & (not problem.seeks_zero)
        direction = jnp.where(probe.count == 0, 0, bump(direction, ~further))
        stretch = jnp.where(further, _FURTHER * stretch, 1)
        step = self._step(candidate, direction, stretch)
        refuted = lower | jumps
        findings = Findings(
            jnp.where(lower, probe.seen.y, y + step),
            done=refuted | (direction == 2 * problem.size),
            accurate=~refuted,
            at_floor=~refuted,
            # Nearer, values alone cannot tell a fading slope from a flat direction.
            hidden=jnp.where(is_far_out(candidate.y0, y), hidden, 0),
        )
        return findings, (direction, stretch, hidden)
