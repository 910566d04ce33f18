"""`likelihood_fit`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from optsolve._api.arguments import accepts
from optsolve._api.compilation import compiled
from optsolve._api.constraints import Constraint, for_a_fit
from optsolve._api.flatten import Statement, call_all
from optsolve._api.solve import Settings, solve
from optsolve._api.unknowns import unwrap_array
from optsolve._fits.data import checked_solver, data_arrays
from optsolve._fits.fit import Fit
from optsolve._fits.front_end import Entry, starting_values
from optsolve._fits.information import failed_if, likelihood_result
from optsolve._fits.intervals import Inference
from optsolve._fits.noise import GivenLikelihood
from optsolve._linear.vectors import Scalar, concatenate_leaves
from optsolve._methods.method import Solver
from optsolve._methods.sequential.sqp import SQP
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._solution import RESULTS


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


def _cost(params: PyTree, args: tuple[Any, PyTree]) -> tuple[Scalar, Array]:
    terms = _terms(params, args)
    return -terms.sum(), terms


_ENTRY = Entry("likelihood_fit", "minimum", _cost, "log_likelihood")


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


@partial(compiled, uses=call_all, in_parts=True)
def _compiled(
    statement: Statement, settings: Settings, inference: Inference
) -> tuple[Fit, Any]:
    solution = solve(statement, settings)
    count = jnp.int32(_count(solution.aux, statement.args[1], inference.sandwich))
    solution = failed_if(solution.aux.size == 0, solution, RESULTS.no_data)
    fit = likelihood_result(
        statement, settings, inference, solution, count, GivenLikelihood()
    )
    return fit, _ENTRY.left(solution, settings)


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
        p0: The parameters to start from, as any pytree, or an earlier fit.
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
        _compiled.with_last(Inference(interval, level, errors)),
        checked_solver(solver, SQP() if constraints else TrustRegionNewton()),
        starting_values(p0, Fit),
        (log_likelihood, data_arrays(data, "data")),
        has_aux=True,
        bounds=bounds,
        max_steps=max_steps,
        throw=throw,
        constraints=for_a_fit(constraints),
    )
