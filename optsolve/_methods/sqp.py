"""Sequential quadratic programming (Nocedal and Wright, chapter 18)."""

from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from optsolve._batching.control import branch
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._iteration.sequential.machine import State, advance, begin
from optsolve._jax.fusion import once
from optsolve._linear.vectors import Flag, Vector, all_finite, matmul
from optsolve._models.constrained.basis import Matrix
from optsolve._models.constrained.lagrangian import Local
from optsolve._models.constrained.program import Rows, check_program_size
from optsolve._problem.lagrangian import (
    constraint_values,
    hessian,
    weighted_constraints,
)
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS


def _count(problem: Problem) -> int:
    return 0 if problem.constraints is None else len(problem.constraints.lower)


def _is_boxed(problem: Problem) -> bool:
    """The subproblem needs a row, so with no other it gets bounds that are infinite."""
    return problem.box is not None or _count(problem) == 0


def _local(problem: Problem, point: Point) -> Local:
    (y, objective, gradient), box, blocks = point, problem.box, []
    assert gradient is not None
    if problem.constraints is not None and _count(problem):
        values, jacobian, _ = constraint_values(problem).with_jacobian(y)
        blocks.append(
            (values, jacobian, problem.constraints.lower, problem.constraints.upper)
        )
    if _is_boxed(problem):
        free = jnp.full_like(y, np.inf)
        limits = (-free, free) if box is None else (box.lower, box.upper)
        blocks.append((y, np.eye(len(y), dtype=y.dtype), *limits))
    rows = once([jnp.concatenate(parts) for parts in zip(*blocks, strict=True)])
    return Local(y, objective, gradient, *rows, boxed=_is_boxed(problem))


def _curvature(
    problem: Problem, y: Vector, duals: Rows, size: Vector, local: Flag
) -> tuple[Matrix, Flag]:
    def gauss_newton() -> Matrix:
        jacobian = problem.with_jacobian(y)[1]
        return matmul(jacobian.T, jacobian)

    whole = partial(hessian, problem, y, size)
    if problem.kind == "minimum":
        matrix, exact = whole(), jnp.array(True)
    else:  # far from a fit, the curvature of the large residuals only misleads
        matrix, exact = branch(local, whole, gauss_newton), local
    if count := _count(problem):
        matrix += hessian(weighted_constraints(problem, duals[:count], y), y, size)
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
    takes_constraints: ClassVar[bool] = True

    def check(self, problem: Problem) -> None:
        if problem.seeks_zero:
            raise TypeError(
                "`solver` is `SQP`, which seeks minima. For a root under constraints, "
                "call `least_squares` and check `fun`."
            )
        check_program_size(problem.size, _count(problem))
        if problem.constraints is not None and not any(
            constraint_values(problem).modes
        ):
            raise TypeError(
                "A function in `constraints` cannot be differentiated: it calls the "
                "host through a callback, or mixes a `custom_vjp` with a `while_loop`. "
                "Give it a `jax.custom_jvp`."
            )

    def wants_derivative(self, problem: Problem) -> bool:
        return True

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def start(self, context: Context, y: Vector) -> tuple[Vector, State]:
        problem = context.problem
        return y, begin(y, _count(problem) + _is_boxed(problem) * len(y))

    def advance(
        self, context: Context, point: Point, finite: Flag, state: State
    ) -> tuple[Proposal, State]:
        at = _local(context.problem, point)
        finite &= all_finite(at.values) & all_finite(at.jacobian)
        finite &= ~(jnp.isnan(at.lower) | jnp.isnan(at.upper)).any()
        curvature = partial(_curvature, context.problem, point.y)
        trial, accepted, evidence, state = advance(
            curvature, context.tolerance, at, finite, state
        )
        crossed = (at.lower > at.upper) | (at.lower == np.inf) | (at.upper == -np.inf)
        evidence = evidence.refusing(crossed.any(), RESULTS.infeasible)
        return Proposal(trial, accepted, evidence), state
