"""A least-squares method, taking its steps on a likelihood's working residuals."""

import dataclasses
from typing import Any, ClassVar

from jaxtyping import PyTree

from optsolve._linear.vectors import Scalar, Vector
from optsolve._methods.auto import Auto, unwrapped
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Norm, Solver
from optsolve._methods.multistart import Multistart
from optsolve._methods.residual_method import ResidualMethod
from optsolve._methods.trust_region import TrustRegionMethod
from optsolve._models.model import Local
from optsolve._models.scoring import ScoringModel, working_problem
from optsolve._models.steps import Region
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem


class Scoring(TrustRegionMethod):
    method: ResidualMethod
    rtol: Any
    atol: PyTree
    norm: Norm
    verbose: Any

    kind: ClassVar[Kind] = "minimum"

    def model(self, problem: Problem) -> ScoringModel:
        return ScoringModel(problem, self.method.model(working_problem(problem)))

    def forms_matrix(self, problem: Problem) -> bool:
        return self.method.forms_matrix(working_problem(problem))

    def first_damping(self) -> Any:
        return self.method.first_damping()

    def restricted_step(
        self, model: ScoringModel, here: Local, region: Region
    ) -> tuple[Vector, Scalar]:
        return self.method.restricted_step(model.working, here.data, region)


def by_scoring(solver: Solver, constrained: bool) -> Solver:
    """What a least-squares `solver` becomes for a likelihood. A minimiser stays."""
    solver = unwrapped(solver)
    if isinstance(solver, Multistart):
        local = solver.local("least_squares", constrained)
        return dataclasses.replace(solver, solver=by_scoring(local, constrained))
    given: list[Any] = [
        getattr(solver, x, None) for x in ("rtol", "atol", "norm", "verbose")
    ]
    if isinstance(solver, Auto) and not constrained:
        return Scoring(LevenbergMarquardt(), *given)
    fits = isinstance(solver, ResidualMethod) and solver.kind == "least_squares"
    return Scoring(solver, *given) if fits else solver  # pyright: ignore[reportArgumentType]
