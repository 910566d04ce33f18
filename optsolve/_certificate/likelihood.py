"""Whether a point maximises a likelihood whose evaluation holds solves of its own.

Those leave more noise in the gradient than a probe for curvature could stand. But the
Hessian is at hand, and the Newton decrement is the squared error in standard errors.
The one probe is evaluated afresh, in case the warm starts had led onto a lesser peak.
"""

from typing import Any

import jax.numpy as jnp

from optsolve._certificate.findings import STALLED, Candidate, Examiner, Findings, Probe
from optsolve._solution import RESULTS, to_code

_NEGLIGIBLE = 0.005  # the decrease over a tenth of a standard error
# A correction is small beside these shares of the unknown or its least standard error.
_OF_SIZE, _OF_ERROR = 0.01, 0.1


class MaximumLikelihood(Examiner):
    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        here, model = candidate.here, self.quadratic
        # As a parameter runs away, its standard error outgrows the steps that it takes.
        small = jnp.maximum(_OF_SIZE * jnp.abs(here.y), _OF_ERROR / here.data.scale)
        settled, flat = (
            (jnp.abs(here.newton) <= small).all(),
            here.decrement <= _NEGLIGIBLE,
        )
        gain = here.merit - probe.seen.value[0]
        findings = Findings(
            here.y + jnp.where(settled, here.newton, 0),
            done=(probe.count > 0) | ~(settled & flat),
            accurate=settled & (model.error(self.tolerance, here, here.newton) <= 1),
            at_floor=settled & flat,
            improvable=(probe.count > 0)
            & (gain > 4 * _NEGLIGIBLE + model.rounding(here)),
            failure=jnp.where(flat, to_code(RESULTS.nonlinear_divergence), STALLED),
        )
        return findings, memory
