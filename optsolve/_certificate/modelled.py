"""Whether a point is a minimum, given a quadratic model such as a fit has.

One probe usually shows that the model is right, and then its Newton step is the error.
Where it is not, as at a saddle or a kink, the probes go on as for any minimum.
"""

from typing import Any, ClassVar

import jax.numpy as jnp

from optsolve._certificate.findings import (
    SINGULAR,
    STALLED,
    Candidate,
    Findings,
)
from optsolve._certificate.minima import GENERIC, Analysis, Minimum, Record
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    dot,
    largest,
    vecmat,
)
from optsolve._models.model import UNIMPORTANT, Local, standard_errors

_MODEL_MISS = 0.25  # of a probe. At a saddle the model's miss is more than all of it
# An unknown that has grown by this factor, and no longer has any effect, has run off.
_RUN_OFF = 100


class ModelledMinimum(Minimum):
    rows: ClassVar[int] = 3

    def _least_sizes(self, candidate: Candidate) -> Vector:
        if not self.model.of_residuals:
            return super()._least_sizes(candidate)
        sizes = self.tolerance.sizes(candidate.extent)
        return jnp.fmin(candidate.here.merit / candidate.here.lengths, sizes)

    def _changes(
        self, candidate: Candidate, there: Local, reach: Vector
    ) -> list[Vector]:
        modelled = (candidate.here.newton - there.newton) / reach
        return [*super()._changes(candidate, there, reach), modelled]

    def _analysis(
        self, candidate: Candidate, record: Record, slope: Vector, reach: Vector
    ) -> Analysis:
        found = super()._analysis(candidate, record, slope, reach)
        by_model = candidate.here.newton / reach - vecmat(found.shares, record.rows[2])
        spanned = record.filled >= self._directions(candidate)
        against = self.quadratic.step_against(candidate.here, found.unexplained / reach)
        return found._replace(
            remainder=jnp.where(spanned, found.remainder, by_model),
            along_kink=against / reach,
        )

    def _lead(
        self, candidate: Candidate, record: Record, found: Analysis, kink: Flag
    ) -> tuple[Vector, Any]:
        # A stall may be on a kink, which the Newton step crosses. Otherwise look where
        # the model has missed.
        crossing = candidate.stuck & (record.filled == 0) | kink
        miss = (record.rows[2] - record.rows[0]).sum(0)
        lead = jnp.where(crossing, found.remainder, miss)
        lead = jnp.where(kink, found.along_kink, lead)
        return jnp.where(jnp.isfinite(lead), lead, 0), jnp.where(crossing, 0, GENERIC)

    def _error(self, candidate: Candidate, correction: Vector) -> Scalar:
        return self.quadratic.error(self.tolerance, candidate.here, correction)

    def _findings(
        self, candidate: Candidate, record: Record, found: Analysis, reach: Vector
    ) -> Findings:
        findings = super()._findings(candidate, record, found, reach)
        right = largest((record.rows[2] - record.rows[0]).ravel()) <= _MODEL_MISS
        conclusive = jnp.where(candidate.stuck, findings.at_kink, right)
        enough = (record.filled == 1) & conclusive
        return findings._replace(done=findings.done | enough)

    def _of_a_fit(
        self, candidate: Candidate, found: Analysis, findings: Findings
    ) -> Findings:
        """A fit's error may also be judged in its standard errors."""
        here, kink = candidate.here, findings.at_kink
        rounding = self.quadratic.rounding(here)
        errors = lambda decrement: standard_errors(self.problem, decrement - rounding)
        # The kinks of an ODE solve are small, and there are always more. The share of a
        # probe that cancels the slope says how much larger the jump is.
        jump = here.decrement / jnp.square(largest(found.shares))
        matters = kink & (errors(jump) > UNIMPORTANT**2) & (rounding < 1)
        left = -dot(found.unexplained, found.along_kink) / here.merit
        smooth = self.quadratic.within_bounds(here)[1]
        unimportant = errors(jnp.where(matters, left, smooth)) <= UNIMPORTANT
        # With unknowns to spare, rounding alone makes long steps among exact fits.
        exact = (rounding >= 1) & (self.problem.outputs < self.problem.size)
        hidden = jnp.where(exact, 0, findings.hidden)
        constant = (here.lengths == 0).all() & (here.merit > 0)
        constant &= self._directions(candidate) > 0
        return findings._replace(
            accurate=findings.accurate & ~constant,
            at_floor=(findings.at_floor | unimportant) & ~constant,
            improvable=findings.improvable & (~kink | matters),
            at_kink=matters,
            failure=jnp.where(constant, SINGULAR, STALLED),
            hidden=jnp.where(self._has_run_off(candidate), jnp.inf, hidden),
        )

    def _has_run_off(self, candidate: Candidate) -> Flag:
        """Whether a parameter has left for a plateau, as a rate may."""
        here, size = candidate.here, jnp.abs(candidate.here.y)
        start = jnp.where(
            candidate.y0 == 0, largest(candidate.y0), jnp.abs(candidate.y0)
        )
        useless = here.lengths * size <= self.problem.epsilon * here.merit
        lost = useless & (size > _RUN_OFF * start) & (start > 0)
        if (box := self.problem.box) is not None:  # a bound ends it, if it is near
            lost &= box.free(here.y, here.gradient) & ~(box.widths <= _RUN_OFF * size)
        return lost.any()

    def _completed(
        self, candidate: Candidate, found: Analysis, findings: Findings, step: Vector
    ) -> Findings:
        """On a kink, the next conjugate step runs along it to the model's minimum."""
        findings = findings._replace(
            point=jnp.where(findings.at_kink, step, findings.point),
            improvable=findings.improvable | findings.at_kink & (largest(step) > 1),
        )
        if not self.model.of_residuals:
            return findings
        return self._of_a_fit(candidate, found, findings)
