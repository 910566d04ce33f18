"""Whether a point is a minimum or a root, from values alone.

A step each way along each axis must find nothing lower.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optsolve._certificate.findings import Candidate, Examiner, Findings, Probe
from optsolve._linear.vectors import FEW_ROUNDINGS, Flag, Vector, bump, count

# A probe that finds the same value, to rounding, is tried again this much further out.
_FURTHER = 64


class Compass(Examiner):
    def blank(self, y: Vector) -> Any:
        return count(), jnp.zeros((), y.dtype)

    def _compared(self, candidate: Candidate, probe: Probe) -> tuple[Flag, Flag, Flag]:
        """Whether the probe is lower, whether it is level, and if it shows a jump."""
        here, problem = candidate.here, self.problem
        merit = self.model.at(probe.seen).merit
        moved = (probe.count > 0) & (probe.seen.y != here.y).any()
        rounding = FEW_ROUNDINGS**2 * problem.epsilon * jnp.abs(here.merit)
        # The sign also changes at a pole or a jump, but there one side is no further
        # from zero.
        scalar_root = problem.seeks_zero and problem.size == 1
        return (
            moved & (merit < here.merit - rounding),
            moved & (merit <= here.merit + rounding),
            scalar_root & moved & (merit < 2 * here.merit),
        )

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        (direction, stretch), y, problem = memory, candidate.here.y, self.problem
        lower, level, jumps = self._compared(candidate, probe)
        further = level & (stretch < problem.epsilon**-0.75) & (not problem.seeks_zero)
        direction = jnp.where(probe.count == 0, 0, bump(direction, ~further))
        stretch = jnp.where(further, _FURTHER * stretch, 1)
        reach = FEW_ROUNDINGS * stretch * self.tolerance.floor(y, candidate.extent)
        axis = jnp.arange(problem.size, dtype=np.int32) == direction // 2
        step = jnp.where(axis, jnp.where(direction % 2 == 0, reach, -reach), 0)
        refuted = lower | jumps
        findings = Findings(
            jnp.where(lower, probe.seen.y, y + step),
            done=refuted | (direction == 2 * problem.size),
            accurate=~refuted,
            at_floor=~refuted,
        )
        return findings, (direction, stretch)
