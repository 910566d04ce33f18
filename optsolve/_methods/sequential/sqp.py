"""Sequential quadratic programming (Nocedal and Wright, chapter 18)."""

from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from optsolve._batching.control import branch
from optsolve._linear.vectors import Flag, Matrix, Vector, matmul
from optsolve._methods.method import Context, Method, Proposal, Turn
from optsolve._methods.sequential.machine import Iterate, advance, begin
from optsolve._models.constrained import Constrained
from optsolve._problem.lagrangian import (
    constraint_values,
    hessian,
    weighted_constraints,
)
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem
from optsolve._programmes.kkt import Multipliers
from optsolve._programmes.program import Rows, check_program_size
from optsolve._solution import RESULTS, to_code


def _curvature(
    problem: Problem, y: Vector, duals: Rows, local: Flag
) -> tuple[Matrix, Flag]:
    def gauss_newton() -> Matrix:
        jacobian = problem.with_jacobian(y)[1]
        return matmul(jacobian.T, jacobian)

    whole = partial(hessian, problem, y)
    if problem.kind == "minimum":
        matrix, exact = whole(), jnp.array(True)
    else:  # far from a fit, the curvature of the large residuals only misleads
        matrix, exact = branch(local, whole, gauss_newton), local
    if count := Constrained(problem).constraints:
        matrix += hessian(weighted_constraints(problem, duals[:count], y), y)
    return (matrix + matrix.T) / 2, exact


class SQP(Method):
    """Minimises under `constraints`, by a quadratic programme at each step.

    It uses the exact Hessian of the Lagrangian, or differences of gradients if `fn` has
    no second derivatives. For least squares it starts with Gauss-Newton steps. The
    start may be infeasible, and constraints may be redundant. `fn` and the constraints
    are evaluated within `bounds` only, but constraints hold only at the end.

    It is dense: meant for up to a few hundred unknowns, and refuses more than 2,000.
    Like any local method it finds a nearby minimum, and `RESULTS.infeasible` means that
    the violation has a local minimum above zero.
    """

    rtol: Any = None
    atol: PyTree = None
    kind: ClassVar[Kind] = "minimum"
    retries: ClassVar[bool] = True
    takes_constraints: ClassVar[bool] = True

    def check(self, problem: Problem) -> None:
        if problem.seeks_zero:
            raise TypeError(
                "`solver` is `SQP`, which seeks minima. For a root under constraints, "
                "call `least_squares` and check `fun`."
            )
        check_program_size(problem.size, self.model(problem).constraints)
        if problem.constraints is not None and not any(
            constraint_values(problem).modes
        ):
            raise TypeError(
                "A function in `constraints` cannot be differentiated: it calls the "
                "host through a callback, or mixes a `custom_vjp` with a `while_loop`. "
                "Give it a `jax.custom_jvp`."
            )

    def model(self, problem: Problem) -> Constrained:
        return Constrained(problem)

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def report(self, state: Iterate) -> Multipliers:
        return state.multipliers

    def start(self, context: Context) -> tuple[Vector, Iterate]:
        return context.y0, begin(context.y0, self.model(context.problem).rows)

    def step(
        self, context: Context, turn: Turn, state: Iterate
    ) -> tuple[Proposal, Iterate]:
        at = turn.there.data
        curvature = partial(_curvature, context.problem, at.y)
        proposal, state = advance(curvature, context.tolerance, turn, state)
        crossed = (at.lower > at.upper) | (at.lower == np.inf) | (at.upper == -np.inf)
        ending = jnp.where(crossed.any(), to_code(RESULTS.infeasible), proposal.ending)
        return proposal._replace(ending=ending), state
