"""A constrained answer, differentiated as a stationary point of its Lagrangian."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._derivatives.adjoints import ImplicitAdjoint
from optsolve._driver.run import Answer, Finished
from optsolve._methods.method import Stage
from optsolve._problem.lagrangian import kkt_problem
from optsolve._problem.problem import Problem


def check_constrained(
    stages: list[Stage], name: str, problem: Problem, adjoint: Any
) -> None:
    able = all(stage.method.takes_constraints for stage in stages)
    if problem.constraints is not None and not able:
        raise TypeError(
            f"`solver` is `{name}`, which would ignore `constraints`. Pass "
            "`optsolve.SQP()` or `optsolve.Auto()`."
        )
    if able and not isinstance(adjoint, ImplicitAdjoint):
        raise ValueError(
            "`adjoint=RecursiveCheckpointAdjoint()` cannot follow `SQP`, whose steps "
            "choose active sets. Use `ImplicitAdjoint()`."
        )


def no_multipliers(problem: Problem) -> tuple[PyTree, ...]:
    constraints = problem.constraints
    if constraints is None:
        return ()
    return constraints.layout.unflatten(jnp.zeros_like(constraints.lower))


def with_multipliers(
    problem: Problem,
    finished: Finished,
    differentiable: Callable[[Problem, Answer], Answer],
) -> tuple[Answer, tuple[PyTree, ...]]:
    """`differentiable` gives an answer to a problem its derivative."""
    constraints, (y, value, extras) = problem.constraints, finished.answer
    if constraints is None:
        return differentiable(problem, finished.answer), ()
    duals = finished.report.duals[: len(constraints.lower)]
    kkt, z, split = kkt_problem(problem, y, duals, finished.report.side)
    # At a solution the Lagrangian is the objective.
    stationary = Answer(z, problem.objective(value)[None], [value, *extras])
    z, minimum, (value, *extras) = differentiable(kkt, stationary)
    y, duals = split(z)
    answer = Answer(y, minimum if problem.kind == "minimum" else value, extras)
    return answer, constraints.layout.unflatten(0 - duals)
