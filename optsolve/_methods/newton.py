"""Newton's method for roots, and its variants that take fewer Jacobians."""

import math
from typing import Any, ClassVar

import lineax as lx
from jaxtyping import PyTree

from optsolve._iteration.method import Norm
from optsolve._iteration.residual_method import ResidualMethod
from optsolve._models.dense import LUModel, SecantModel
from optsolve._models.model import Model
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem

# From this size a Jacobian and its factors cost many times a step with old ones.
_WORTH_REUSING = 64
# A Jacobian is kept while each step cuts the residual to this share. The costlier a new
# one is assumed to be, the slower the convergence that is put up with.
_NEWTON_RATE, _CHORD_RATE, _BROYDEN_RATE = 0.25, 0.55, 0.65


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

    def wants_reuse(self, problem: Problem) -> float:
        return _NEWTON_RATE if problem.size >= _WORTH_REUSING else 0.0


class Chord(Newton):
    """Newton's method with one Jacobian, renewed only when convergence slows.

    `linear_solver`, `kappa` and `cauchy_termination` are as for `Newton`.
    """

    def wants_reuse(self, problem: Problem) -> float:
        return _CHORD_RATE


class Broyden(Newton):
    """Broyden's (1965) method: one true Jacobian, then rank-one updates to it.

    It suits functions whose Jacobian is costly. The true one is taken again whenever a
    step disappoints. `linear_solver`, `kappa` and `cauchy_termination` are as for
    `Newton`.
    """

    def choose_model(self, problem: Problem) -> Model:
        model = super().choose_model(problem)
        return SecantModel(problem, True) if isinstance(model, LUModel) else model

    def wants_reuse(self, problem: Problem) -> float:
        return _BROYDEN_RATE


class UndampedNewton(Newton):
    """Takes every finite step, even uphill, so a minimum of `|r|` cannot hold it."""

    def wants_reuse(self, problem: Problem) -> float:
        return 0.0

    def sufficient_cut(self, share: Any) -> Any:
        return math.inf
