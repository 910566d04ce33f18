"""From the maximum of a likelihood to a `Fit`, with errors by its curvature."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from optsolve._api.flatten import Statement
from optsolve._api.solve import Settings
from optsolve._fits.covariance import from_hessian
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.fitted import Errors, Fitted, at_solution, differentiable, errors_of
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.noise import Noise
from optsolve._fits.profile import minimum_of, profile_of
from optsolve._linear.vectors import Flag, Matrix, Vector, dot
from optsolve._problem.differences import Curvature
from optsolve._problem.lagrangian import constraint_values
from optsolve._problem.problem import Problem, check_dense_size, jacobian_rows
from optsolve._solution import RESULTS, Solution, from_code, to_code


def curvature_of(problem: Problem, y: Vector, live: list[bool] | None) -> Curvature:
    if live is None and problem.is_costly:
        return problem.differenced(y)
    cost = differentiable(problem, live)
    gradient, hessian = jacobian_rows(jax.grad(lambda y: cost(y)[0][0]), y)
    return Curvature(gradient, hessian, jnp.zeros_like(y))


def scores_of(problem: Problem, y: Vector, live: list[bool] | None) -> Matrix:
    """The gradients of the terms, which are the last extra output, as columns."""
    outputs = differentiable(problem, live, extras=True)
    return jacobian_rows(lambda y: outputs(y)[-1], y)[1].astype(y.dtype)


def held_by_bounds(problem: Problem, y: Vector, gradient: Vector) -> Bool[Array, " n"]:
    moves = problem.free(y, gradient)
    return jnp.zeros(len(y), bool) if moves is None else ~moves


class _ObservedInformation(Fitted):
    sandwich: bool = eqx.field(static=True)

    def errors(self, live: list[bool] | None) -> Errors:
        problem, y = self.problem, self.y
        check_dense_size(len(y), len(y), "covariance", "Use `minimise`.")
        known = (
            live is None and isinstance(self.curvature, Curvature) and self.curvature
        )
        gradient, hessian, error = known or curvature_of(problem, y, live)
        if problem.constraints is not None:  # the Lagrangian's, along the constraints
            weights = problem.constraints.layout.flatten(self.multipliers)
            values = differentiable(constraint_values(problem))
            pull, bend = jacobian_rows(
                jax.grad(lambda y: dot(weights, values(y)[0])), y
            )
            gradient, hessian = gradient - pull, hessian - bend
        held = held_by_bounds(problem, y, gradient)
        widths = None if problem.box is None else problem.box.widths
        found, saddle = from_hessian(
            hessian, gradient, y, self.free, held, error, widths
        )
        if self.sandwich:
            found = found.sandwich(scores_of(problem, y, live))
        return Errors(found.dense, found.stderr, found.rank, saddle)


def failed_if(failed: Flag | bool, solution: Solution, result: RESULTS) -> Solution:
    code = jnp.where(failed, to_code(result), to_code(solution.result))
    return eqx.tree_at(lambda s: s.result, solution, from_code(code))


def unless_saddle(solution: Solution, errors: Errors) -> tuple[Solution, Errors]:
    """A solver with no Hessian can stop at one."""
    if errors.saddle is None:
        return solution, errors
    saddle = errors.saddle & solution.success
    rank = jnp.where(saddle, 0, errors.rank)
    return failed_if(saddle, solution, RESULTS.stalled), errors._replace(rank=rank)


def likelihood_result(
    statement: Statement,
    settings: Settings,
    inference: Inference,
    solution: Solution,
    count: Int[Array, ""],
    noise: Noise,
) -> Fit:
    """`statement` has the terms of the log likelihood as its last auxiliary output."""
    problem, y = at_solution(statement, solution)
    fitted = _ObservedInformation(
        problem,
        y,
        inference.sandwich,
        multipliers=solution.multipliers,
        curvature=solution.state.curvature,
    )
    solution, errors = unless_saddle(solution, errors_of(fitted, solution.success))
    profile = None
    if inference.profile and problem.size:
        terms = lambda found: -jax.tree.leaves(found.aux)[-1]
        profile = profile_of(
            minimum_of(statement, settings, problem, solution, terms),
            np.arange(problem.size),
            errors.covariance,
            critical_value(inference.level, None, y.dtype),
            problem.layout.unflatten,
        )
    stderr = problem.layout.unflatten(errors.stderr)
    found = errors.covariance, stderr, errors.rank, count, noise, profile
    solution = eqx.tree_at(lambda s: s._aux, solution, None)
    return Fit(solution, Uncertainty(*found, statement.bounds), inference.level)
