"""`simulate`, and what it shares with the other functions of a finished fit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from optsolve._api.arrays import with_floats
from optsolve._api.compilation import compiled
from optsolve._fits.data import Data, Model, check_model, checked_data, data_arrays
from optsolve._fits.fit import Fit
from optsolve._fits.individuals import for_each, individual
from optsolve._fits.missing import without_gaps
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.normal import Flat, flat_sigma
from optsolve._fits.residuals import call_functions, like_y, predict, with_float_x
from optsolve._linear.vectors import matvec
from optsolve._problem.layout import Layout
from optsolve._solution import check_single


def check_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"`fit` must be the result of a fit, but is a `{type(fit).__name__}`. Pass "
            "the whole result, not its `value`."
        )
    check_single(fit, "fit")


def check_key(key: Any) -> None:
    if not eqx.is_array(key) or isinstance(key, np.generic):
        raise TypeError(f"`key` must come from `jax.random.key(seed)`, but is {key!r}.")


def _first(data: Data, fit: Fit) -> PyTree:
    one = data if fit._individuals is None else individual(data)
    return call_functions(one, fit._individual(fit.value, 0))


def _with_float_data(data: Data, fit: Fit) -> Data:
    return with_floats(lambda data: _first(data, fit) and None, data)


def call_once(data: Data, fit: Fit, *_: Any) -> PyTree:
    """The user's functions, for one individual."""
    return _first(_with_float_data(data, fit), fit)


def over_individuals(function: Callable[..., Any], data: Data, fit: Fit) -> Any:
    """`function(data, index)` of each, or of the one, without gaps."""
    data = _with_float_data(data, fit)
    one = lambda data, index: function(without_gaps(data), index)
    if fit._individuals is None:
        return one(data, 0)
    count = len(jax.tree.leaves(data.y)[0])
    return for_each(one, data, jnp.arange(count, dtype=np.int32))


def noise_size(
    fit: Fit, data: Data, params: PyTree, layout: Layout, mean: Flat
) -> Flat:
    """The standard deviations; or with a covariance matrix, what multiplies it."""
    sigma = flat_sigma(data, params, layout, mean)
    sigma = sigma if data.factor is None else jnp.ones_like(mean)
    variance = fit._noise.variance(fit.fun, fit.dof, mean, sigma)
    return jnp.broadcast_to(jnp.sqrt(variance), mean.shape)


def simulated(data: Data, fit: Fit, key: PRNGKeyArray) -> PyTree:
    """New observations like `data.y`."""

    def one(data: Data, index: Any) -> PyTree:
        keys = jax.random.split(jax.random.fold_in(key, index))
        if isinstance(fit, MixedFit):
            factor = fit._variation.factor
            draws = jax.random.normal(keys[0], factor.shape[:1], factor.dtype)
            params = fit._with_effects(fit.value, matvec(factor, draws))
        else:
            params = fit._individual(fit.value, index)
        predicted = predict(data, params)
        layout = Layout.of(predicted)
        mean = layout.flatten(predicted)
        noise = jax.random.normal(keys[1], mean.shape, mean.dtype)
        if data.factor is not None:
            parts = noise.reshape(-1, len(data.factor))
            noise = jax.vmap(partial(matvec, data.factor.astype(mean.dtype)))(parts)
        drawn = mean + noise_size(fit, data, params, layout, mean) * noise.ravel()
        return like_y(data, layout.unflatten(jnp.where(fit.success, drawn, np.nan)))

    return over_individuals(one, data, fit)


_compiled = compiled(simulated, uses=call_once)


def _count(x: PyTree, fit: Fit) -> int | None:
    if not isinstance(fit, MixedFit):
        return fit._individuals
    lengths = {len(leaf) for leaf in jax.tree.leaves(x) if np.ndim(leaf)}
    if len(lengths) != 1:
        raise ValueError(
            "`x` must have a leading axis of individuals on every array, but is "
            f"{eqx.tree_pformat(x)}. Repeat what they share, as with `np.tile(times, "
            "(count, 1))`."
        )
    return lengths.pop()


def _blank_y(model: Model, x: PyTree, fit: Fit) -> PyTree:
    count, params = _count(x, fit), eqx.filter_eval_shape(fit._individual, fit.value, 0)
    rows = () if count is None else (count,)

    def output(x: PyTree, params: PyTree) -> PyTree:
        x = x if count is None else individual(Data(model, x, np.zeros((count, 1)))).x
        return jax.tree.map(jnp.asarray, with_float_x(model, x, params))

    zeros = lambda like: np.zeros(rows + like.shape, like.dtype)
    return jax.tree.map(zeros, eqx.filter_eval_shape(output, x, params))


def simulate(
    model: Model, x: PyTree, fit: Fit, key: PRNGKeyArray, *, sigma: PyTree = None
) -> PyTree:
    """Draw new observations from a fit, with new noise; from a `MixedFit`, of new
    individuals too. The estimates are taken as the truth. A failed fit gives NaN.

    Args:
        model: As given to the fit.
        x: Where to simulate. For a `MixedFit` every array has a leading axis of
            individuals, of any length. A global fit keeps its own individuals.
        fit: One fit with normal noise. For a batch, use `jax.vmap`.
        key: From `jax.random.key`. `jax.vmap` over keys gives many data sets.
        sigma: As given to the fit. It is needed if it was a function, or differed
            between the observations.
    """
    check_model(model)
    check_fit(fit)
    check_key(key)
    fit._noise.check_prediction(sigma)
    x = data_arrays(x, "x")
    data = checked_data(model, x, _blank_y(model, x, fit), sigma)
    return _compiled(data, fit, key)
