"""How the implicit rule solves its linear system: as the forward solver did."""

from typing import Literal, NamedTuple

import lineax as lx

from optsolve._linear.choice import is_default, is_iterative
from optsolve._linear.krylov import default_krylov, handles_rectangles
from optsolve._linear.lu import LUFactors
from optsolve._linear.sparse import SparseLU
from optsolve._methods.method import Stage
from optsolve._problem.problem import Problem

# A solver that held no matrix still gets a dense adjoint up to this many unknowns.
_ALWAYS_DENSE = 400


class Plan(NamedTuple):
    form: Literal["dense", "sparse", "structured", "free"]
    solver: lx.AbstractLinearSolver | None  # `None` is our own choice
    on_gradient: bool  # whether the condition is `gradient = 0`, not `residual = 0`
    factors: LUFactors | None = None  # that the solve ended with

    @property
    def pseudoinverse(self) -> bool:
        """Whether the user asked for an answer even where the Jacobian is singular."""
        return self.solver is not None and not self.solver.assume_full_rank()


def plan_for(
    problem: Problem,
    stages: list[Stage],
    requested: lx.AbstractLinearSolver | None,
    factors: LUFactors | None = None,
) -> Plan:
    square = problem.seeks_zero and problem.outputs == problem.size
    square = square and not problem.may_freeze
    if requested is not None and not is_default(requested):
        if isinstance(requested, SparseLU) and problem.compression is not None:
            return Plan("sparse", requested, not problem.seeks_zero)
        if not is_iterative(requested):
            return Plan("dense", requested, not problem.seeks_zero)
        takes_residual = square or (
            problem.seeks_zero and handles_rectangles(requested)
        )
        return Plan("free", requested, not takes_residual or problem.may_freeze)
    for stage in stages:
        if found := stage.method.krylov(problem):
            solver, normal = found
            if normal or not square:
                return Plan(
                    "free", default_krylov(problem.size, problem.epsilon, True), True
                )
            return Plan("free", solver, False)
    if problem.is_structured and square:
        return Plan("structured", None, False)
    given_entries = problem.is_sparse and not problem.is_structured
    if problem.compression is not None or (given_entries and problem.seeks_zero):
        return Plan("sparse", None, not problem.seeks_zero)
    if problem.size <= _ALWAYS_DENSE or stages[0].method.forms_matrix(problem):
        return Plan("dense", None, not problem.seeks_zero, factors if square else None)
    return Plan(
        "free", default_krylov(problem.size, problem.epsilon, not square), not square
    )
