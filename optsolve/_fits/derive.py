"""Functions of the parameters and their errors, by the delta method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from optsolve._api.entry_points import prepare
from optsolve._api.flatten import flatten
from optsolve._fits.fitted import differentiable
from optsolve._linear.vectors import Vector, matmul
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._problem.layout import Layout
from optsolve._problem.problem import check_dense_size, jacobian_rows


class Derived(NamedTuple):
    """What `Fit.derive` returns. Each item is shaped like the function's output."""

    value: PyTree
    stderr: PyTree
    interval: tuple[PyTree, PyTree]


def linearised(
    g: Callable[[PyTree], PyTree], params: PyTree
) -> tuple[Layout, Vector, Float[Array, "m n"]]:
    """`g(params)` as a flat vector, and its Jacobian in the order of a covariance."""
    # As a problem, it is flattened like the fit and knows its derivative modes.
    statement, _ = prepare(
        "least_squares", lambda p, _: g(p), LevenbergMarquardt(), params
    )
    problem, y, rebuild = flatten(statement)
    check_dense_size(
        problem.outputs, problem.size, "Jacobian of `g`", "Derive fewer at a time."
    )
    outputs = differentiable(problem)
    function = lambda y: outputs(y)[0]
    if problem.size > 2 * problem.outputs:
        value, jacobian = function(y), jax.jacrev(function)(y)
    else:
        value, rows = jacobian_rows(function, y)
        jacobian = rows.T
    return Layout.of(rebuild(value, [])[0], value.dtype), value, jacobian


def variances(jacobian: Float[Array, "m n"], covariance: Any) -> Float[Array, " m"]:
    """The diagonal of `J C J^T`. An infinite variance matters only where it is used."""
    covariance = covariance.astype(jacobian.dtype)
    vague = ((jacobian != 0) & jnp.isinf(jnp.diagonal(covariance))[None]).any(1)
    known = jnp.where(jnp.isinf(covariance), 0, covariance)
    total = jnp.maximum((matmul(jacobian, known) * jacobian).sum(1), 0)
    return jnp.where(vague, np.inf, total)
