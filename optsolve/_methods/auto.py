"""Solvers made of other solvers."""

from typing import Any

from jaxtyping import PyTree

from optsolve._iteration.method import Norm, Solver, Stage
from optsolve._linear.krylov import default_krylov
from optsolve._methods.fixed_point import Anderson
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.nelder_mead import NelderMead
from optsolve._methods.newton import Newton, UndampedNewton
from optsolve._methods.quasi_newton import BFGS, LBFGS
from optsolve._methods.sqp import SQP
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._problem.problem import Problem

# The sizes up to which a dense factorisation beats the alternative: operations for a
# Jacobian, and unknowns for a Hessian and for a fixed point.
_DENSE_JACOBIAN = 4 * 2_000**3
_DENSE_HESSIAN = 200
_DENSE_FIXED_POINT = 32
# A method that has not converged in about this many steps is unlikely to.
_FAIR_TRY, _WANDER = 150, 100
# Undamped steps find a root's basin by chance, which takes longer in more dimensions.
_WANDER_PER_ENTRY = 10  # of the Jacobian
# It also checks a success, since only the Hessian tells a minimum from a saddle.
_EXACT = Stage(TrustRegionNewton(), second_opinion=True)


class Auto(Solver):
    """Chooses a method by the kind and size of the problem, and tries a sturdier one if
    that fails. In a batch, only problems that need the second method run it.

    The steps of all the methods count towards `max_steps`. Each adds to the compile
    time.

    | Problem | Methods, in turn |
    |---|---|
    | Square system | `Newton`; Newton with no trust region; `LevenbergMarquardt` |
    | Least squares | `LevenbergMarquardt`; up to 200 unknowns, `TrustRegionNewton` |
    | Either, from about 3,000 unknowns | The first method, matrix-free |
    | Fixed point | Up to 32 unknowns, as a root. Beyond, `Anderson`; `Newton` |
    | Minimum | Up to 200 unknowns, `BFGS`; `TrustRegionNewton`. Beyond, `LBFGS` |
    | With constraints | `SQP` |
    | `fn` has no derivatives | `NelderMead`, or `Anderson` for a fixed point |

    `TrustRegionNewton` also runs after a success, to see that it is no saddle.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False

    def stages(self, problem: Problem) -> list[Stage]:
        if problem.constraints is not None:
            return [Stage(SQP())]
        if not any(problem.modes) and problem.given_jacobian is None:
            return (
                Anderson() if problem.kind == "fixed_point" else NelderMead()
            ).stages(problem)
        if problem.kind == "minimum":
            return self._for_minimum(problem)
        stages = self._for_residual(problem)
        large = problem.size > _DENSE_FIXED_POINT and not problem.is_sparse
        if problem.kind == "fixed_point" and large:
            newton = next(s for s in stages if isinstance(s.method, Newton))
            [anderson] = Anderson().stages(problem)
            return [anderson._replace(most_steps=_FAIR_TRY), newton]
        return stages

    def _for_minimum(self, problem: Problem) -> list[Stage]:
        if problem.size > _DENSE_HESSIAN:
            return [Stage(LBFGS())]
        if not problem.modes.forward:  # second derivatives may not exist
            return [Stage(BFGS())]
        return [
            Stage(BFGS(), most_steps=100 + 20 * problem.size),
            _EXACT,
        ]

    def _for_residual(self, problem: Problem) -> list[Stage]:
        square = problem.seeks_zero and problem.size == problem.outputs
        large = problem.size**2 * max(problem.outputs, problem.size) > _DENSE_JACOBIAN
        if (large or problem.preconditioner is not None) and not problem.is_sparse:
            krylov = default_krylov(problem.size, problem.dtype, definite=not square)
            method = Newton if square else LevenbergMarquardt
            return [Stage(method(linear_solver=krylov))]
        if square:
            wander = Stage(
                UndampedNewton(),
                restart=True,
                most_steps=_WANDER,
                wanted_steps=_WANDER_PER_ENTRY * problem.size**2,
            )
            last = Stage(LevenbergMarquardt(), restart=True)
            return [
                Stage(Newton()),
                *([] if problem.is_sparse else [wander]),
                last,
            ]
        if problem.size > _DENSE_HESSIAN or not problem.modes.forward:
            return [Stage(LevenbergMarquardt())]
        return [Stage(LevenbergMarquardt(), most_steps=_FAIR_TRY), _EXACT]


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
