"""Whether a point maximises a likelihood, given a model of its curvature.

Solves inside an evaluation leave more noise in the gradient than a probe for curvature
could stand. But the Newton decrement is half the squared error in standard errors. The
one probe is evaluated afresh, in case warm starts had led onto a lesser peak.
"""

from typing import Any

import jax.numpy as jnp

from optsolve._certificate.findings import STALLED, Candidate, Examiner, Findings, Probe
from optsolve._models.model import UNIMPORTANT, without_zeros
from optsolve._solution import RESULTS, to_code

_NEGLIGIBLE = UNIMPORTANT**2 / 2  # a decrease
# A correction is small beside these shares of the unknown or its least standard error.
_OF_SIZE, _OF_ERROR = 0.01, UNIMPORTANT


class MaximumLikelihood(Examiner):
    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        here, model = candidate.here, self.quadratic
        # As a parameter runs away, its standard error outgrows the steps that it takes.
        small = jnp.maximum(
            _OF_SIZE * jnp.abs(here.y), _OF_ERROR / without_zeros(here.lengths)
        )
        step, decrement = model.within_bounds(here)
        ended = (box := self.problem.box) is not None and jnp.isfinite(
            jnp.where(step > 0, box.upper, box.lower)
        )
        settled = ((jnp.abs(step) <= small) | ended).all()
        flat, gain = decrement <= _NEGLIGIBLE, here.merit - probe.seen.value[0]
        findings = Findings(
            here.y,
            done=(probe.count > 0) | ~(settled & flat),
            accurate=settled & (model.error(self.tolerance, here, here.newton) <= 1),
            at_floor=settled & flat,
            improvable=(probe.count > 0) & (gain > _NEGLIGIBLE + model.rounding(here)),
            failure=jnp.where(flat, to_code(RESULTS.nonlinear_divergence), STALLED),
        )
        return findings, memory
