"""Newton's method for minima, in a trust region (Nocedal and Wright, 4.3)."""

from typing import Any, ClassVar

from jaxtyping import PyTree

from optsolve._linear.vectors import Scalar, Vector
from optsolve._methods.method import Norm
from optsolve._methods.trust_region import TrustRegionMethod
from optsolve._models.hessian import HessianModel
from optsolve._models.model import Local, Quadratic
from optsolve._models.steps import Region
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem


class TrustRegionNewton(TrustRegionMethod):
    """Newton's method on the exact Hessian. It takes few steps, and leaves saddles."""

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"

    def model(self, problem: Problem) -> Quadratic:
        return HessianModel(problem)

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def restricted_step(
        self, model: HessianModel, here: Local, region: Region
    ) -> tuple[Vector, Scalar]:
        return model.restricted_step(here, region.radius), region.damping
