"""`likelihood_fit`."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.arguments import accepts
from optsolve._api.compilation import Staged, arrays_of, compiled, with_stand_in
from optsolve._api.constraints import Constraint, for_a_fit
from optsolve._api.entry_points import can_stage
from optsolve._api.flatten import Statement, call_all, staged_fn
from optsolve._api.solve import Settings, solve
from optsolve._api.unknowns import unwrap_array
from optsolve._fits.covariance import from_hessian
from optsolve._fits.data import checked_solver, data_arrays
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.fitted import (
    Errors,
    Fitted,
    at_solution,
    differentiable,
    errors_of,
)
from optsolve._fits.front_end import Entry
from optsolve._fits.intervals import Inference, critical_value
from optsolve._fits.noise import GivenLikelihood
from optsolve._fits.profile import minimum_of, profile_of
from optsolve._linear.vectors import Scalar, concatenate_leaves, dot
from optsolve._methods.method import Solver
from optsolve._methods.sequential.sqp import SQP
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._problem.lagrangian import constraint_values
from optsolve._problem.problem import check_dense_size, jacobian_rows
from optsolve._solution import RESULTS, Solution, from_code, to_code


def _terms(params: PyTree, args: tuple[Any, PyTree]) -> Array:
    log_likelihood, data = args
    out = jax.tree.map(unwrap_array, log_likelihood(params, data))
    leaves = jax.tree.leaves(out)
    real = lambda x: eqx.is_array_like(x) and not jnp.iscomplexobj(x)
    if not leaves or not all(map(real, leaves)):
        raise TypeError(
            "`log_likelihood` must return a real term for each observation, or their "
            f"sum, but it returned {eqx.tree_pformat(out)}."
        )
    with jax.numpy_dtype_promotion("standard"):
        flat = concatenate_leaves(leaves, jnp.result_type(*leaves, float))
    return flat[0] if len(leaves) == 1 and jnp.ndim(leaves[0]) == 0 else flat


def _cost(params: PyTree, args: tuple[Any, PyTree]) -> Scalar:
    return -_terms(params, args).sum()


def _cost_and_terms(params: PyTree, args: tuple[Any, PyTree]) -> tuple[Scalar, Array]:
    terms = _terms(params, args)
    return -terms.sum(), terms


_ENTRY = Entry("likelihood_fit", "minimum", _cost, "log_likelihood")


class _Likelihood(Fitted):
    """Its problem has the terms of the log likelihood as its auxiliary output."""

    sandwich: bool = eqx.field(static=True)

    def errors(self, live: list[bool] | None) -> Errors:
        problem, y = self.problem, self.y
        check_dense_size(len(y), len(y), "covariance", "Use `minimise`.")
        cost = differentiable(problem, live)
        gradient, hessian = jacobian_rows(jax.grad(lambda y: cost(y)[0][0]), y)
        if problem.constraints is not None:  # the Lagrangian's, along the constraints
            weights = problem.constraints.layout.flatten(self.multipliers)
            values = differentiable(constraint_values(problem))
            pull, bend = jacobian_rows(
                jax.grad(lambda y: dot(weights, values(y)[0])), y
            )
            gradient, hessian = gradient - pull, hessian - bend
        moves = problem.free(y, gradient)
        held = jnp.zeros(len(y), bool) if moves is None else ~moves
        found, saddle = from_hessian(hessian, gradient, y, self.free, held)
        if self.sandwich:
            outputs = differentiable(problem, live, extras=True)
            scores = jacobian_rows(lambda y: outputs(y)[1], y)[1]
            found = found.sandwich(scores.astype(y.dtype))
        return Errors(found.dense, found.stderr, found.rank, saddle)


def _count(terms: Any, data: PyTree, sandwich: bool) -> int:
    """The number of observations, or zero if nothing says."""
    if terms.ndim:
        return terms.size
    if sandwich:
        raise ValueError(
            '`errors="sandwich"` needs `log_likelihood` to return a term for each '
            "observation, but it returned their sum. Leave the sum out."
        )
    lengths = {x.shape[0] for x in jax.tree.leaves(data) if getattr(x, "ndim", 0)}
    return lengths.pop() if len(lengths) == 1 else 0


def _failed_if(failed: Any, solution: Solution, result: RESULTS) -> Solution:
    code = jnp.where(failed, to_code(result), to_code(solution.result))
    return eqx.tree_at(lambda s: s.result, solution, from_code(code))


@partial(compiled, uses=call_all)
def _compiled(
    statement: Statement, settings: Settings, inference: Inference
) -> tuple[Fit, Any]:
    solution = solve(statement, settings)
    problem, y = at_solution(
        dataclasses.replace(statement, fn=_cost_and_terms, has_aux=True), solution
    )
    terms: Any = problem.function.jaxpr.out_avals[1]
    count = _count(terms, statement.args[1], inference.sandwich)
    solution = _failed_if(terms.size == 0, solution, RESULTS.no_data)
    errors = errors_of(
        _Likelihood(problem, y, inference.sandwich, multipliers=solution.multipliers),
        solution.success,
    )
    rank, profile = errors.rank, None
    if errors.saddle is not None:  # a solver with no Hessian can stop at one
        saddle = errors.saddle & solution.success
        solution = _failed_if(saddle, solution, RESULTS.stalled)
        rank = jnp.where(saddle, 0, rank)
    if inference.profile and problem.size:
        profile = profile_of(
            minimum_of(statement, settings, problem, solution, lambda s: s.fun),
            np.arange(problem.size),
            errors.covariance,
            critical_value(inference.level, None, y.dtype),
            problem.layout.unflatten,
        )
    stderr, noise = problem.layout.unflatten(errors.stderr), GivenLikelihood()
    found = Uncertainty(
        errors.covariance,
        stderr,
        rank,
        jnp.int32(count),
        noise,
        profile,
        statement.bounds,
    )
    return Fit(solution, found, inference.level), _ENTRY.left(solution, settings)


def _fit(
    inference: Inference, statement: Statement, settings: Settings
) -> tuple[Fit, Any]:
    log_likelihood, data = statement.args
    own = dataclasses.replace(statement, fn=log_likelihood, args=data)

    def run(staged: Staged) -> tuple[Fit, Any]:
        given = dataclasses.replace(statement, args=(staged, arrays_of(data)))
        return _compiled.staged(given, settings, inference)

    return with_stand_in(
        lambda: staged_fn(own) if can_stage(statement, settings) else None,
        run,
        partial(_compiled, statement, settings, inference),
    )


def likelihood_fit(
    log_likelihood: Callable[[Any, Any], Any],
    p0: PyTree,
    data: PyTree = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    solver: Solver | None = None,
    interval: str = "wald",
    level: float = 0.95,
    errors: str = "model",
    max_steps: int | None = 256,
    throw: bool = True,
    constraints: Sequence[Constraint] | Constraint = (),
) -> Fit:
    """Maximise a likelihood, with standard errors from the observed information.

    A saddle is a failure, and a parameter that takes part in a flat direction has an
    infinite error. Intervals use the normal distribution.

    Args:
        log_likelihood: `log_likelihood(params, data)`, returning a term for each
            observation, or their sum. A sum allows no sandwich, and `bic` and `dof`
            then count the rows of `data`: `bic` is NaN if those do not agree.
        p0: The parameters to start from, as any pytree.
        data: Whatever `log_likelihood` needs: an array, or any pytree.
        bounds: As for `curve_fit`.
        solver: A minimiser; if `None`, `TrustRegionNewton()`, or with constraints
            `SQP()`.
        interval: As for `curve_fit`.
        level: As for `curve_fit`.
        errors: `"model"`, or `"sandwich"` for White's estimate, which holds even if the
            distribution is wrong, as long as the terms are independent.
        max_steps: The most points to try after the first, or `None` for no limit.
        throw: Whether a failure raises an error. If not, read `result` or `success`.
        constraints: As for `curve_fit`.
    """
    if not callable(log_likelihood) or not accepts(log_likelihood, 2):
        raise TypeError(
            "`log_likelihood` must be a function `log_likelihood(params, data)`, but "
            f"got {log_likelihood!r}."
        )
    return _ENTRY.run(
        partial(_fit, Inference(interval, level, errors)),
        checked_solver(solver, SQP() if constraints else TrustRegionNewton()),
        p0,
        (log_likelihood, data_arrays(data, "data")),
        bounds=bounds,
        max_steps=max_steps,
        throw=throw,
        constraints=for_a_fit(constraints),
    )
