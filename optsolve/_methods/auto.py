"""Solvers made of other solvers."""

from typing import Any

from jaxtyping import PyTree

from optsolve._iteration.method import Norm, Solver, Stage
from optsolve._linear.krylov import default_krylov
from optsolve._methods.exact_hessian import TrustRegionNewton
from optsolve._methods.fixed_point import Anderson
from optsolve._methods.gauss_newton import LevenbergMarquardt
from optsolve._methods.nelder_mead import NelderMead
from optsolve._methods.newton import Newton, UndampedNewton
from optsolve._methods.quasi_newton import BFGS, LBFGS
from optsolve._problem.problem import Problem

_DENSE_JACOBIAN = 2_000**2
_DENSE_HESSIAN = 200
_DENSE_FIXED_POINT = 32


class Auto(Solver):
    """Chooses a method by the kind and size of the problem, and tries a sturdier one if
    that fails. In a batch, only problems that need the second method run it.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False

    def stages(self, problem: Problem) -> list[Stage]:
        if not any(problem.modes) and problem.given_jacobian is None:
            return [
                Stage(Anderson() if problem.kind == "fixed_point" else NelderMead())
            ]
        if problem.kind == "minimum":
            return self._for_minimum(problem)
        stages = self._for_residual(problem)
        large = problem.size > _DENSE_FIXED_POINT and not problem.is_sparse
        if problem.kind == "fixed_point" and large:
            newton = next(s for s in stages if isinstance(s.method, Newton))
            return [Stage(Anderson(), most_steps=150), newton]
        return stages

    def _for_minimum(self, problem: Problem) -> list[Stage]:
        if problem.size > _DENSE_HESSIAN:
            return [Stage(LBFGS())]
        if not problem.modes.forward:  # second derivatives may not exist
            return [Stage(BFGS())]
        return [
            Stage(BFGS(), most_steps=100 + 20 * problem.size),
            Stage(TrustRegionNewton()),
        ]

    def _for_residual(self, problem: Problem) -> list[Stage]:
        square = problem.seeks_zero and problem.size == problem.outputs
        large = (
            problem.size**2 * max(problem.outputs, problem.size)
            > _DENSE_JACOBIAN**1.5 * 4
        )
        if (large or problem.preconditioner is not None) and not problem.is_sparse:
            krylov = default_krylov(problem.size, problem.dtype, definite=not square)
            method = Newton if square else LevenbergMarquardt
            return [Stage(method(linear_solver=krylov))]
        if square:
            wander = Stage(UndampedNewton(), restart=True, most_steps=100)
            last = Stage(LevenbergMarquardt(), restart=True)
            return [
                *Newton().stages(problem),
                *([] if problem.is_sparse else [wander]),
                last,
            ]
        if problem.size > _DENSE_HESSIAN or not problem.modes.forward:
            return [Stage(LevenbergMarquardt())]
        return [Stage(LevenbergMarquardt(), most_steps=150), Stage(TrustRegionNewton())]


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
