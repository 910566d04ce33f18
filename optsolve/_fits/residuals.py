"""The weighted residuals of a model, and the errors of a fit that minimises them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from optsolve._api.arrays import is_integer, with_floats
from optsolve._api.flatten import Statement
from optsolve._api.unknowns import unwrap_array
from optsolve._fits.covariance import Covariance, from_jacobian
from optsolve._fits.data import Data, broadcasts
from optsolve._fits.fitted import Errors, Fitted, differentiable
from optsolve._fits.missing import only_observed
from optsolve._fits.noise import NormalNoise
from optsolve._jax.closure import trace
from optsolve._jax.precision import without_wraps
from optsolve._linear.vectors import Scalar, epsilon, norm, normaliser
from optsolve._problem.layout import is_complex, real_dtype
from optsolve._problem.losses import robust_residual
from optsolve._problem.problem import jacobian_rows
from optsolve._solution import Solution


def call_on(function: Callable[..., Any], *args: PyTree) -> PyTree:
    """`function(..., x, params)`, in which no integer of `x` overflows."""
    if not any(map(is_integer, jax.tree.leaves(x := args[-2]))):
        return function(*args)
    return without_wraps(trace(lambda: function(*args)), x)()


def predict(data: Data, params: PyTree) -> list[Array]:
    """The model's output for each leaf of `y`, in a dtype that holds both."""
    out = call_on(data.model, data.x, params)
    if out is None:
        raise TypeError("`model` returned `None`. Does it lack a `return`?")
    if type(out) in (list, tuple) and type(data.y) in (list, tuple):
        out = type(data.y)(out)
    leaves, treedef = jax.tree.flatten(data.y)
    mismatch = lambda: ValueError(
        f"`model` must return a pytree like `y`, which is {eqx.tree_pformat(data.y)}, "
        f"but it returned {eqx.tree_pformat(out)}. To fit each row of `y` on its own, "
        "use `jax.vmap`."
    )
    try:
        parts = [jnp.asarray(unwrap_array(x)) for x in treedef.flatten_up_to(out)]
    except (TypeError, ValueError) as error:
        raise mismatch() from error
    pairs = list(zip(parts, leaves, strict=True))
    if not all(broadcasts(x.shape, y.shape) for x, y in pairs):
        raise mismatch()
    with jax.numpy_dtype_promotion("standard"):
        return [
            jnp.broadcast_to(x, y.shape).astype(jnp.result_type(x, y)) for x, y in pairs
        ]


def with_float_x(function: Callable[..., Any], *args: PyTree) -> PyTree:
    """`function(..., x, params)`, with floats for integers in its arithmetic."""
    *before, x, params = args

    def use(x: PyTree) -> None:
        function(*before, x, params)

    return function(*before, with_floats(use, x), params)


def like_y(data: Data, leaves: list[Array]) -> PyTree:
    return jax.tree.structure(data.y).unflatten(leaves)


def call_functions(data: Data, params: PyTree) -> PyTree:
    """Each of the user's functions, called once."""
    mean = like_y(data, predict(data, params))
    sigma = data.sigma_of and data.sigma_of(mean, data.x, params)
    return mean, sigma, data.density and data.density(mean, mean, data.x, params)


def predict_observed(data: Data, params: PyTree) -> list[Array]:
    """`predict`, with zeros where `y` is masked."""
    model = lambda: predict(data, params)
    return model() if data.mask is None else only_observed(model, data.mask)


def _weighted(error: Array, sigma: Array) -> Array:
    sigma = jnp.broadcast_to(sigma, error.shape).astype(real_dtype(error.dtype))
    return error / jnp.where(sigma > 0, sigma, np.nan).astype(error.dtype)


def residuals(params: PyTree, data: Data) -> PyTree:
    predicted = predict_observed(data, params)
    observed, treedef = jax.tree.flatten(data.y)
    errors = [x - y.astype(x.dtype) for x, y in zip(predicted, observed, strict=True)]
    if data.factor is not None:
        factor = data.factor.astype(errors[0].dtype)
        errors = [jax.scipy.linalg.solve_triangular(factor, errors[0], lower=True)]
    return treedef.unflatten(
        map(_weighted, errors, data.sigma) if data.sigma else errors
    )


def count_observations(data: Data, fun: PyTree = None) -> Int[Array, ""]:
    """Where the residual `fun` is complex, one counts twice."""
    counts = [np.int32(y.size) for y in jax.tree.leaves(data.y)]
    if data.mask is not None:
        counts = [mask.sum(dtype=np.int32) for mask in data.mask]
    if fun is not None:
        pairs = zip(counts, jax.tree.leaves(fun), strict=True)
        counts = [n * (1 + is_complex(r)) for n, r in pairs]
    return jnp.asarray(sum(counts), np.int32)


def sigma_summary(data: Data, fun: PyTree) -> tuple[Scalar | None, Scalar | None]:
    """The sum of the logarithms of `sigma`, and its one value, or else NaN."""
    if data.factor is not None:
        weight = 1 + is_complex(jax.tree.leaves(fun)[0])
        log_sigma = weight * jnp.log(jnp.diagonal(data.factor)).sum()
        return log_sigma, jnp.full_like(log_sigma, np.nan)
    if not data.sigma:
        return None, None
    masks, sigma, used = data.mask or [True] * len(data.sigma), [], []
    for r, *given in zip(jax.tree.leaves(fun), data.sigma, masks, strict=True):
        own, mask = (jnp.broadcast_to(x, r.shape).ravel() for x in given)
        sigma += [own.astype(float)] * (1 + is_complex(r))
        used += [mask] * (1 + is_complex(r))
    sigma, used = jnp.concatenate(sigma), jnp.concatenate(used)
    most = sigma.max(where=used, initial=0)
    common = jnp.where(((sigma == most) | ~used).all(), most, np.nan)
    return jnp.log(sigma).sum(), common  # a masked one is 1


def noise_of(statement: Statement, fun: PyTree, absolute: bool) -> NormalNoise:
    log_sigma, common = sigma_summary(statement.args, fun)
    return NormalNoise(common, log_sigma, statement.f_scale, statement.loss, absolute)


def normal_costs(
    noise: NormalNoise, fit: Solution, dof: Array, other: Solution
) -> Array:
    """Half of each term of the chi-square of `other`, at the noise level of `fit`."""
    squares = jnp.square(noise.residuals(other.fun))
    return squares / (2 * noise.relative_variance(fit.fun, dof))


class LeastSquares(Fitted):
    """Its problem gives the residuals before any robust loss."""

    f_scale: Any
    observations: Int[Array, ""]
    loss: str = eqx.field(static=True)
    absolute_sigma: bool = eqx.field(static=True)
    sandwich: bool = eqx.field(static=True)
    residual: Any = eqx.field(default=None, kw_only=True)  # given with a `curvature`

    def under_loss(self, residual: Array) -> tuple[Array, Array, Array | None]:
        """The robust residuals, the loss's slopes and the roots of its curvatures.

        SciPy weights each observation by the last, too.
        """
        if self.loss == "linear":
            return residual, residual, None
        robust = partial(robust_residual, loss=self.loss, f_scale=self.f_scale)
        slope = jax.grad(lambda r: jnp.square(robust(r)).sum() / 2)
        slopes, curvature = jax.jvp(slope, (residual,), (residual * 0 + 1,))
        weights = jnp.sqrt(jnp.maximum(curvature, epsilon(residual.dtype)))
        return robust(residual), slopes, weights

    def noise_level(self, robust: Array, rank: Array) -> tuple[Scalar, Scalar, Array]:
        """As `Covariance.scaled` takes it."""
        dof, unit = self.observations - rank, normaliser(norm(robust.ravel()))
        squares = jnp.square(robust * unit).sum()
        return squares / jnp.maximum(dof, 1).astype(squares.dtype), unit, dof > 0

    def covariance(
        self, residual: Float[Array, " m"], columns: Float[Array, "n _"]
    ) -> Covariance:
        robust, slopes, weights = self.under_loss(residual)
        weighted = columns if weights is None else columns * weights[None]
        found = from_jacobian(weighted, self.free, rows=len(residual))
        if self.absolute_sigma and not self.sandwich:
            return found
        variance, unit, known = self.noise_level(robust, found.rank)
        if self.sandwich:
            found = found.sandwich(columns * (slopes * unit)[None])
            variance = jnp.ones_like(variance)
        return found.scaled(variance, unit, known)

    def errors(self, live: list[bool] | None) -> Errors:
        plain = self.loss == "linear" and not self.sandwich
        if live is None and plain and isinstance(self.curvature, Array):
            residual, columns = self.residual, self.curvature
        elif live is None:
            residual, jacobian, _ = self.problem.with_jacobian(self.y)
            columns = jacobian.T
        else:
            outputs = differentiable(self.problem, live)
            residual, columns = jacobian_rows(lambda y: outputs(y)[0], self.y)
        found = self.covariance(residual, columns)
        return Errors(found.dense, found.stderr, found.rank)
