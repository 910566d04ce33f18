"""The verdict on a point.

A solve succeeds when the error in `y`, as measured at the point, is within
`atol + rtol * |y|`. If the method can get no closer, it also succeeds at the floor that
rounding and the noise of `fn` allow.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from optsolve._certificate.compass import Compass
from optsolve._certificate.constrained import ConstrainedMinimum
from optsolve._certificate.findings import Candidate, Examiner, Findings, Probe
from optsolve._certificate.likelihood import MaximumLikelihood
from optsolve._certificate.minima import Minimum
from optsolve._certificate.modelled import ModelledMinimum
from optsolve._certificate.roots import FixedPoint, Root, vanishes, widest_changes
from optsolve._linear.vectors import Flag, Vector
from optsolve._models.constrained import Constrained
from optsolve._models.model import Model, Quadratic, Residual, Slope, Unverified
from optsolve._models.scoring import OfLikelihood
from optsolve._problem.tolerance import Tolerance
from optsolve._solution import SUCCESS

# A success that has no implicit derivative. Users see it as any other.
SUCCESS_AT_KINK = np.int32(-3)


class _MinimumOfZero(Examiner):
    """A root that was sought as a minimum of `|r|`."""

    minimum: Examiner

    @property
    def reads_model(self) -> bool:
        return self.minimum.reads_model

    def blank(self, y: Vector) -> Any:
        return self.minimum.blank(y), jnp.zeros(self.problem.outputs, y.dtype)

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        found, own = self.minimum.examine(candidate, probe, memory[0])
        changes = widest_changes(candidate, probe, memory[1])
        holds = vanishes(candidate, changes)
        found = found._replace(
            accurate=found.accurate & holds, at_floor=found.at_floor & holds
        )
        return found, (own, changes)


class _Vouched(Examiner):
    """For `External(verify=False)`, whose user vouches for the answer."""

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        return Findings(candidate.here.y, jnp.asarray(True), True, True), memory


def examiner_for(model: Model, tolerance: Tolerance) -> Examiner:
    """The test of the problem's condition that costs least, given what is at hand."""
    problem = model.problem
    if isinstance(model, Unverified):
        return _Vouched(model, tolerance)
    if isinstance(model, Constrained):
        return ConstrainedMinimum(model, tolerance)
    if isinstance(model, OfLikelihood):
        return MaximumLikelihood(model, tolerance)
    if problem.seeks_zero and model.of_residuals:
        iterated = problem.kind == "fixed_point" and isinstance(model, Residual)
        return (FixedPoint if iterated else Root)(model, tolerance)
    if isinstance(model, Quadratic):
        minimum = ModelledMinimum(model, tolerance)
    else:
        minimum = (Minimum if isinstance(model, Slope) else Compass)(model, tolerance)
    return _MinimumOfZero(model, tolerance, minimum) if problem.seeks_zero else minimum


def verdict(findings: Findings, stuck: Flag, otherwise: Any) -> Int[Array, ""]:
    """A success, or the code `otherwise`."""
    solved = findings.accurate | stuck & findings.at_floor
    return jnp.where(
        solved, jnp.where(findings.at_kink, SUCCESS_AT_KINK, SUCCESS), otherwise
    )
