"""Newton-type methods for residuals: they differ only in how they shorten a step."""

from typing import Any, ClassVar

import equinox as eqx
import lineax as lx
from jaxtyping import PyTree

from optsolve._iteration.method import Context, Norm
from optsolve._iteration.trust_region import TrustRegionMethod
from optsolve._linear.choice import is_default, is_iterative
from optsolve._linear.kernels import SMALL
from optsolve._linear.krylov import handles_rectangles
from optsolve._linear.lu import LU
from optsolve._linear.qr import QR
from optsolve._linear.sparse import SparseLU
from optsolve._linear.vectors import Scalar, Vector
from optsolve._models import steps
from optsolve._models.dense import ByGivenSolver, ByLU, ByQR
from optsolve._models.large import ByKrylov, BySparseLU
from optsolve._models.model import Model, Modeller
from optsolve._problem.problem import Kind, Problem


class ResidualMethod(TrustRegionMethod):
    linear_solver: eqx.AbstractVar[lx.AbstractLinearSolver | None]

    def solves_square(self, problem: Problem) -> bool:
        """Whether steps solve `J s = -r` as it stands, not by least squares."""
        square = self.kind == "root" and problem.outputs == problem.size
        return square and not handles_rectangles(self.linear_solver)

    def modeller(self, problem: Problem) -> Modeller:
        solver, square = self.linear_solver, self.solves_square(problem)
        if solver is not None and is_iterative(solver):
            return ByKrylov(problem, solver, square)
        if problem.is_sparse:
            return BySparseLU(problem, square)
        if isinstance(solver, SparseLU):
            raise ValueError("`linear_solver=SparseLU()` needs `jacobian=Sparse()`.")
        usual = is_default(solver) or isinstance(solver, LU | QR | lx.LU | lx.QR)
        if solver is not None and not usual:
            return ByGivenSolver(problem, solver)
        # Holding unknowns at their bounds leaves more equations than free unknowns.
        by_lu = square and not problem.bounded and not isinstance(solver, QR | lx.QR)
        return ByLU(problem, self.wants_reuse(problem) > 0) if by_lu else ByQR(problem)

    def wants_reuse(self, problem: Problem) -> float:
        """`reuse_below`, where the model allows it."""
        return 0.0

    def reuse_below(self, problem: Problem) -> float:
        reusable = isinstance(self.modeller(problem), ByLU | BySparseLU)
        return (
            self.wants_reuse(problem)
            if reusable and self.solves_square(problem)
            else 0.0
        )

    def forms_matrix(self, problem: Problem) -> bool:
        return isinstance(self.modeller(problem), ByLU | ByQR)

    def krylov(self, problem: Problem) -> tuple[lx.AbstractLinearSolver, bool] | None:
        modeller = self.modeller(problem)
        if isinstance(modeller, ByKrylov):
            return modeller.solver, not modeller.square
        return None

    def wants_derivative(self, problem: Problem) -> bool:
        # A small Jacobian costs little more than the value, and most steps are taken.
        cheap = problem.size <= SMALL and not self.reuse_below(problem)
        return cheap and self.forms_matrix(problem)

    def restricted_step(
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        return steps.dogleg(self.modeller(context.problem), model, radius), damping


class Dogleg(ResidualMethod):
    """Powell's dogleg: Gauss-Newton steps, bent downhill to fit a trust region.

    It needs one factorisation a step, so it suits many unknowns.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    linear_solver: lx.AbstractLinearSolver | None = None
    verbose: Any = False
    kind: ClassVar[Kind] = "least_squares"


class GaussNewton(Dogleg):
    """Gauss-Newton steps, shortened when they fail to reduce the residual."""

    def restricted_step(
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        if context.problem.bounded:  # a clipped Gauss-Newton step may not go downhill
            return super().restricted_step(context, model, radius, damping)
        return steps.shortened(model, radius), damping


class LevenbergMarquardt(Dogleg):
    """Levenberg-Marquardt in Moré's (1978) scaled trust-region form, as in MINPACK.

    The first choice for fitting. A Krylov `linear_solver` makes it matrix-free.
    """

    def restricted_step(
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        modeller = self.modeller(context.problem)
        return steps.levenberg_marquardt(
            modeller, model, radius, damping, 0.1, context.unrolled > 0
        )


class IndirectLevenbergMarquardt(ResidualMethod):
    """`LevenbergMarquardt`, with control over how the damping is found.

    Args:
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
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        accuracy = getattr(self.root_finder, "rtol", None) or 0.01
        modeller = self.modeller(context.problem)
        return steps.levenberg_marquardt(
            modeller, model, radius, damping, accuracy, context.unrolled > 0
        )
