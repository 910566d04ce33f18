"""Gauss-Newton methods with one factorisation a step."""

from typing import Any, ClassVar

import lineax as lx
from jaxtyping import PyTree

from optsolve._linear.vectors import Scalar, Vector
from optsolve._methods.method import Norm
from optsolve._methods.residual_method import ResidualMethod
from optsolve._models import steps
from optsolve._models.model import Local, Quadratic
from optsolve._problem.optimality import Kind


class LeastSquaresMethod(ResidualMethod):
    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    linear_solver: lx.AbstractLinearSolver | None = None
    verbose: Any = False
    kind: ClassVar[Kind] = "least_squares"


class Dogleg(LeastSquaresMethod):
    """Powell's (1970) dogleg: Gauss-Newton steps, bent downhill to fit a trust region.

    It needs one factorisation a step, so it suits many unknowns. A Krylov
    `linear_solver` makes it matrix-free.
    """


class GaussNewton(LeastSquaresMethod):
    """Gauss-Newton steps, shortened when they fail to reduce the residual.

    A Krylov `linear_solver` makes it matrix-free.
    """

    def restricted_step(
        self, model: Quadratic, here: Local, region: steps.Region
    ) -> tuple[Vector, Scalar]:
        if model.problem.box is not None:  # a clipped step may not go downhill
            return super().restricted_step(model, here, region)
        return here.newton / region.share(here.newton), region.damping
