"""A fitted curve and its uncertainty, by the delta method."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from optsolve._api.entry_points import prepare
from optsolve._api.flatten import flatten
from optsolve._linear.vectors import matmul
from optsolve._methods.gauss_newton import LevenbergMarquardt
from optsolve._statistics.data import Model


@eqx.filter_jit
def curve_with_error(
    model: Model, x: PyTree, params: PyTree, covariance: Float[Array, "n n"]
) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
    """`model(x, params)`, and its standard error at each point."""
    # As a problem, it is flattened like the covariance and knows its derivative modes.
    curve = lambda params, x: model(x, params)
    statement, _ = prepare("least_squares", curve, LevenbergMarquardt(), params, x)
    problem, flat, _ = flatten(statement)
    values, jacobian, _ = problem.with_jacobian(flat)
    variance = (matmul(jacobian, covariance.astype(jacobian.dtype)) * jacobian).sum(1)
    return values, jnp.sqrt(jnp.maximum(variance, 0))
