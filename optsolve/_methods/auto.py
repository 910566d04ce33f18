"""Solvers made of other solvers."""

from typing import Any

from jaxtyping import PyTree

from optsolve._linear.krylov import default_krylov
from optsolve._methods.fixed_point import Anderson
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Method, Norm, Solver, Stage
from optsolve._methods.nelder_mead import NelderMead
from optsolve._methods.newton import Newton
from optsolve._methods.quasi_newton import BFGS, LBFGS
from optsolve._methods.sequential.sqp import SQP
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._problem.problem import Problem

# The sizes up to which a dense factorisation beats the alternative: operations for a
# Jacobian, and unknowns for a Hessian and for a fixed point.
_DENSE_JACOBIAN = 4 * 2_000**3
_DENSE_HESSIAN = 200
_DENSE_FIXED_POINT = 32
# A method that has not converged in about this many steps is unlikely to.
_FAIR_TRY = 150


class Auto(Solver):
    """Chooses a method by the kind and size of the problem, and tries a sturdier one if
    that fails. In a batch, only problems that need the second method run it.

    The steps of all the methods count towards `max_steps`. Each adds to the compile
    time.

    | Problem | Methods, in turn |
    |---|---|
    | Square system | `Newton` |
    | Least squares | `LevenbergMarquardt`; up to 200 unknowns, `TrustRegionNewton` |
    | Either, from about 3,000 unknowns | The first method, matrix-free |
    | Fixed point | Up to 32 unknowns, as a root. Beyond, `Anderson`; `Newton` |
    | Minimum | Up to 200 unknowns, `BFGS`; `TrustRegionNewton`. Beyond, `LBFGS` |
    | With constraints | `SQP` |
    | `fn` has no derivatives | `NelderMead`, or `Anderson` for a fixed point |
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False

    def stages(self, problem: Problem) -> list[Stage]:
        if problem.constraints is not None:
            return SQP().stages(problem)
        if not any(problem.modes) and problem.given_jacobian is None:
            method = Anderson if problem.kind == "fixed_point" else NelderMead
            return method().stages(problem)
        if problem.kind == "minimum":
            if problem.size > _DENSE_HESSIAN:
                return LBFGS().stages(problem)
            return _then_exact(BFGS(), problem, 100 + 20 * problem.size)
        stages = self._for_residual(problem)
        large = problem.size > _DENSE_FIXED_POINT and not problem.is_sparse
        if problem.kind == "fixed_point" and large:
            [anderson] = Anderson().stages(problem)
            return [anderson._replace(most_steps=_FAIR_TRY), *stages]
        return stages

    def _for_residual(self, problem: Problem) -> list[Stage]:
        square = problem.seeks_zero and problem.size == problem.outputs
        large = problem.size**2 * max(problem.outputs, problem.size) > _DENSE_JACOBIAN
        if (large or problem.preconditioner is not None) and not problem.is_sparse:
            krylov = default_krylov(problem.size, problem.epsilon, definite=not square)
            method = Newton if square else LevenbergMarquardt
            return method(linear_solver=krylov).stages(problem)
        if square:
            return Newton().stages(problem)
        return _then_exact(LevenbergMarquardt(), problem, _FAIR_TRY)


def _then_exact(first: Method, problem: Problem, most_steps: int) -> list[Stage]:
    [stage] = first.stages(problem)
    if problem.size > _DENSE_HESSIAN or not problem.modes.forward:
        return [stage]  # second derivatives are too many, or may not exist
    return [stage._replace(most_steps=most_steps), *TrustRegionNewton().stages(problem)]


class _BestSoFar(Solver):
    solver: Solver

    @property
    def rtol(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.rtol

    @property
    def atol(self) -> PyTree:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.atol

    def stages(self, problem: Problem) -> list[Stage]:
        return self.solver.stages(problem)


def unwrapped(solver: Solver) -> Solver:
    return unwrapped(solver.solver) if isinstance(solver, _BestSoFar) else solver


class BestSoFarMinimiser(_BestSoFar):
    """The same as `solver`: every solver returns its best point after a failure."""


class BestSoFarLeastSquares(_BestSoFar):
    """The same as `solver`: every solver returns its best point after a failure."""


class BestSoFarRootFinder(_BestSoFar):
    """The same as `solver`: every solver returns its best point after a failure."""


class BestSoFarFixedPoint(_BestSoFar):
    """The same as `solver`: every solver returns its best point after a failure."""
