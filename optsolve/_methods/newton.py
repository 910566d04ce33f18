"""Newton's method for roots, and its variants that take fewer Jacobians."""

from typing import Any, ClassVar

import lineax as lx
from jaxtyping import PyTree

from optsolve._iteration.method import Norm, Stage
from optsolve._linear.vectors import Vector
from optsolve._methods.custom import AbstractSolver
from optsolve._methods.easy_newton import EasyNewton, newton_step
from optsolve._methods.gauss_newton import ResidualMethod
from optsolve._models.dense import ByLU, BySecant
from optsolve._models.model import Modeller
from optsolve._problem.problem import Kind, Point, Problem

# From this size a Jacobian and its factors cost many times a step with old ones.
_WORTH_REUSING = 48


class Newton(ResidualMethod):
    """Newton's method, with a dogleg trust region that takes over from poor starts.

    A large Jacobian is reused while steps converge quickly. A Krylov `linear_solver`
    makes the method matrix-free. `kappa` and `cauchy_termination` are accepted for
    Optimistix's sake; the shared stopping rule replaces both.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    kappa: float = 0.01
    linear_solver: lx.AbstractLinearSolver | None = None
    cauchy_termination: bool = True
    verbose: Any = False
    kind: ClassVar[Kind] = "root"

    def stages(self, problem: Problem) -> list[Stage]:
        cheap = problem.size < _WORTH_REUSING and problem.is_straight_line
        if type(self) is Newton and cheap and isinstance(self.modeller(problem), ByLU):
            return [Stage(EasyNewton()), Stage(self)]
        return [Stage(self)]

    def wants_reuse(self, problem: Problem) -> float:
        return 0.25 if problem.size >= _WORTH_REUSING else 0.0


class Chord(Newton):
    """Newton's method with one Jacobian, renewed only when convergence slows."""

    def wants_reuse(self, problem: Problem) -> float:
        return 0.55


class Broyden(Newton):
    """Broyden's (1965) method: one true Jacobian, then rank-one updates to it.

    It suits functions whose Jacobian is costly. The true one is taken again whenever a
    step disappoints.
    """

    def modeller(self, problem: Problem) -> Modeller:
        modeller = super().modeller(problem)
        return BySecant(problem, True) if isinstance(modeller, ByLU) else modeller

    def wants_reuse(self, problem: Problem) -> float:
        return 0.65


class UndampedNewton(AbstractSolver):
    """Takes every Newton step, even uphill, so a minimum of `|r|` cannot hold it."""

    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "root"

    def step(self, point: Point, state: None) -> tuple[Vector, None]:
        return point.y + newton_step(point), state
