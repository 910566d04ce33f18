"""`residuals`: how far each observation is from what a fit predicts."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from optsolve._api.compilation import compiled
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.derive import linearised
from optsolve._fits.fit import Fit
from optsolve._fits.individuals import count_individuals
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.noise import GivenLikelihood
from optsolve._fits.normal import Flat, Observed
from optsolve._fits.residuals import like_y, predict_observed
from optsolve._fits.simulate import call_once, check_fit, noise_size, over_individuals
from optsolve._linear.vectors import Matrix, matmul, matvec, vecmat
from optsolve._problem.layout import Layout

_ROOT_STEPS = 40  # each halves the root's excess, and then doubles its digits


def _square_root(matrix: Matrix) -> Matrix:
    """By Denman and Beavers's iteration. Unlike eigenvectors, it has a derivative where
    eigenvalues repeat."""

    def improve(_: Any, pair: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        root, inverse = pair
        better = (root + jnp.linalg.inv(inverse)) / 2
        return better, (inverse + jnp.linalg.inv(root)) / 2

    start = matrix, jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.fori_loop(0, _ROOT_STEPS, improve, start)[0]


def _conditional(
    slopes: Matrix, effects: Array, factor: Matrix, weighted: Flat
) -> Flat:
    """The model is linearised in the effects at their mode. In units of the noise the
    observations then have covariance `I + A A^T`, whose symmetric root whitens them
    whatever their order. With `S^2 = I + A^T A` its inverse is `I - A (S + S^2)^-1
    A^T`.
    """
    errors, a = weighted + matvec(slopes, effects), matmul(slopes, factor)
    square = jnp.eye(len(factor), dtype=a.dtype) + matmul(a.T, a)
    inner = jnp.linalg.solve(_square_root(square) + square, vecmat(errors, a))
    return errors - matvec(a, inner)


def _of_one(fit: Fit, data: Data, index: Any) -> dict[str, PyTree]:
    params = fit._individual(fit.value, index)
    predicted = predict_observed(data, params)
    layout = Layout.of(predicted)
    observed, flat = Observed.of(data, layout), layout.flatten
    found = {"predicted": observed.where_seen(flat(predicted), 1)}
    if isinstance(fit, MixedFit):
        found["population"] = flat(predict_observed(data, fit.value))
    if type(fit._noise) is not GivenLikelihood:
        sd = noise_size(fit, data, params, layout, found["predicted"])
        sd = observed.where_seen(sd, 1)
        weighted = observed.where_seen(observed.expected_errors(found["predicted"], sd))
        if data.factor is not None:
            parts, factor = weighted.reshape(-1, len(data.factor)).T, data.factor
            weighted = lax.linalg.triangular_solve(
                factor.astype(sd.dtype), parts, left_side=True, lower=True
            ).T.ravel()
        found["weighted"] = weighted
        if isinstance(fit, MixedFit):
            effects = fit._people.effects[0][index].astype(sd.dtype)
            at = lambda x: flat(predict_observed(data, fit._with_effects(fit.value, x)))
            slopes = observed.where_seen(linearised(at, effects)[2].T).T / sd[:, None]
            factor = fit._variation.factor.astype(sd.dtype)
            found["conditional"] = _conditional(slopes, effects, factor, weighted)
    shaped = lambda x: like_y(data, layout.unflatten(observed.where_seen(x, np.nan)))
    return {name: shaped(x) for name, x in found.items()}


@partial(compiled, uses=call_once)
def residuals_of(data: Data, fit: Fit) -> dict[str, PyTree]:
    return over_individuals(partial(_of_one, fit), data, fit)


def data_of(fit: Fit, *given: Any) -> Data:
    """`checked_data(*given)`, which must be of the individuals of `fit`."""
    check_fit(fit)
    data, sigma = checked_data(*given), given[3]
    if fit._individuals is not None and count_individuals(data) != fit._individuals:
        raise ValueError(
            f"`y` must have a row for each of the {fit._individuals} individuals, "
            f"but is {eqx.tree_pformat(data.y)}. For others, use `fit_individuals`."
        )
    if sigma is not None or type(fit._noise) is not GivenLikelihood:
        fit._noise.check_prediction(sigma)
    return data


def residuals(
    model: Model,
    x: PyTree,
    y: PyTree,
    fit: Fit,
    *,
    mask: PyTree = None,
    sigma: PyTree = None,
    below: PyTree = None,
    above: PyTree = None,
) -> dict[str, PyTree]:
    """A fit's predictions and weighted residuals, each shaped like `y`.

    | Key | Holds | NONMEM's name |
    |---|---|---|
    | `"predicted"` | The model at each individual's own parameters | IPRED |
    | `"weighted"` | `y` less that, over the noise's standard deviation | IWRES |
    | `"population"` | For a `MixedFit`, the model at the typical values | PRED |
    | `"conditional"` | And residuals that allow for the effects, so that they are standard normal (Hooker, Staatz and Karlsson, 2007) | CWRES |

    Masked entries are NaN. A censored residual is its expected value, given the limit.
    A fit with a density of your own has the predictions only. The arguments are those
    that the fit was given. For a batch of fits, use `jax.vmap`.
    """  # noqa: E501
    return residuals_of(data_of(fit, model, x, y, sigma, mask, below, above), fit)
