"""Levenberg-Marquardt in Moré's (1978) scaled trust-region form, as in MINPACK."""

from typing import Any, ClassVar

import lineax as lx
from jaxtyping import PyTree

from optsolve._linear.vectors import Scalar, Vector
from optsolve._methods.gauss_newton import LeastSquaresMethod
from optsolve._methods.method import Norm
from optsolve._methods.residual_method import ResidualMethod
from optsolve._models import steps
from optsolve._models.model import Local, Quadratic
from optsolve._problem.optimality import Kind

# How closely a damped step matches the radius: MINPACK's, and Optimistix's default.
_ACCURACY, _INDIRECT_ACCURACY = 0.1, 0.01


class LevenbergMarquardt(LeastSquaresMethod):
    """Levenberg-Marquardt in Moré's (1978) scaled trust-region form, as in MINPACK.

    The first choice for fitting. A Krylov `linear_solver` makes it matrix-free.
    """

    def restricted_step(
        self, model: Quadratic, here: Local, region: steps.Region
    ) -> tuple[Vector, Scalar]:
        return steps.levenberg_marquardt(model, here, region, _ACCURACY)


class IndirectLevenbergMarquardt(ResidualMethod):
    """`LevenbergMarquardt`, with control over how the damping is found.

    Args:
        linear_solver: As for `LevenbergMarquardt`.
        lambda_0: The first damping to try.
        root_finder: Its `rtol` says how closely a step must match the trust radius.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    lambda_0: Any = 1.0
    linear_solver: lx.AbstractLinearSolver | None = None
    root_finder: Any = None
    verbose: Any = False
    kind: ClassVar[Kind] = "least_squares"

    def first_damping(self) -> Any:
        return self.lambda_0

    def restricted_step(
        self, model: Quadratic, here: Local, region: steps.Region
    ) -> tuple[Vector, Scalar]:
        accuracy = getattr(self.root_finder, "rtol", None) or _INDIRECT_ACCURACY
        return steps.levenberg_marquardt(model, here, region, accuracy)
