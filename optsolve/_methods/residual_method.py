"""A trust region on residuals, and the choice of how to hold their Jacobian."""

from typing import Any

import equinox as eqx
import lineax as lx

from optsolve._linear.choice import is_default, is_iterative
from optsolve._linear.krylov import handles_rectangles
from optsolve._linear.lu import LU
from optsolve._linear.qr import QR
from optsolve._linear.sparse import SparseLU
from optsolve._linear.vectors import Scalar, Vector
from optsolve._methods.trust_region import TrustRegionMethod
from optsolve._models import steps
from optsolve._models.dense import GivenSolverModel, LUModel, QRModel
from optsolve._models.matrix_free import MatrixFreeModel
from optsolve._models.model import Local, Quadratic
from optsolve._models.sparse import SparseModel, StructuredModel
from optsolve._problem.problem import Problem


def _sparse_model(problem: Problem, square: bool, solver: Any) -> Quadratic:
    # A detected band has its entries too, which SuperLU can damp exactly.
    by_choice = square and is_default(solver)
    if problem.is_structured and (by_choice or problem.compression is None):
        return StructuredModel(problem, square)
    return SparseModel(problem, square)


class ResidualMethod(TrustRegionMethod):
    """Its restricted step is the dogleg, unless a subclass has another."""

    linear_solver: eqx.AbstractVar[lx.AbstractLinearSolver | None]

    def model(self, problem: Problem) -> Quadratic:
        solver = self.linear_solver
        square = self.kind == "root" and problem.outputs == problem.size
        square = square and not handles_rectangles(solver)
        if solver is not None and is_iterative(solver):
            if isinstance(solver, lx.LSMR) and problem.preconditioner is not None:
                raise ValueError(
                    '`lineax.LSMR` would ignore `options["preconditioner"]`. Use '
                    "`lineax.Normal(lineax.CG(...))`."
                )
            return MatrixFreeModel(problem, square, solver)
        if problem.is_sparse and (is_default(solver) or isinstance(solver, SparseLU)):
            return _sparse_model(problem, square, solver)
        if problem.compression is not None:
            raise ValueError(
                f"`linear_solver={type(solver).__name__}()` needs a dense Jacobian, "
                "but `jacobian=Sparse()` was given. Leave out one of them."
            )
        if isinstance(solver, SparseLU):
            raise ValueError("`linear_solver=SparseLU()` needs `jacobian=Sparse()`.")
        usual = is_default(solver) or isinstance(solver, LU | QR | lx.LU | lx.QR)
        if solver is not None and not usual:
            return GivenSolverModel(problem, solver)
        # Holding unknowns at their bounds leaves more equations than free unknowns.
        if square and problem.box is None and not isinstance(solver, QR | lx.QR):
            return LUModel(problem)
        return QRModel(problem)

    def forms_matrix(self, problem: Problem) -> bool:
        return isinstance(self.model(problem), LUModel | QRModel)

    def krylov(self, problem: Problem) -> tuple[lx.AbstractLinearSolver, bool] | None:
        model = self.model(problem)
        return (
            (model.solver, not model.square)
            if isinstance(model, MatrixFreeModel)
            else None
        )

    def restricted_step(
        self, model: Quadratic, here: Local, region: steps.Region
    ) -> tuple[Vector, Scalar]:
        return steps.dogleg(model, here, region), region.damping
