"""The likelihood of normal observations, which may be censored and of any spread."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Bool, Float, PyTree

from optsolve._api.flatten import flat_like
from optsolve._fits.data import Data, for_each_leaf
from optsolve._fits.residuals import call_on, like_y, predict_observed
from optsolve._linear.vectors import Scalar, epsilon, tiny
from optsolve._problem.layout import Layout, is_complex

Flat = Float[Array, " m"]

_LOG_ROOT_TAU = float(np.log(2 * np.pi) / 2)
# Of Newton's method for the level of the noise. Each of the last doubles the orders of
# derivative that are exact, and adds one.
_LEVEL_STEPS, _DIFFERENTIATED_STEPS = 10, 2
_TAIL, _TAIL_TERMS = 6, 18  # so far out, so many terms reach the rounding of float64


@jax.custom_jvp
def _inverse_mills(w: Array) -> tuple[Array, Array]:
    """The normal density over the probability below `w`, and that plus `w`.

    In the lower tail both would cancel, so there the sum is Laplace's continued
    fraction (Abramowitz and Stegun, 26.2.14).
    """
    ratio = jnp.exp(-jnp.square(w) / 2 - _LOG_ROOT_TAU - log_ndtr(w))
    x, excess = jnp.maximum(-w, _TAIL), 0
    for term in range(_TAIL_TERMS, 0, -1):
        excess = term / (x + excess)
    far = w < -_TAIL
    return jnp.where(far, excess - w, ratio), jnp.where(far, excess, ratio + w)


@_inverse_mills.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (ratio, excess), [change] = _inverse_mills(*primals), tangents
    return (ratio, excess), (-ratio * excess * change, (1 - ratio * excess) * change)


@jax.custom_jvp
def _log_probability(w: Array) -> Array:
    """Below `w`. A poor start lies far out, where JAX 0.10's derivatives are noise."""
    return log_ndtr(w)


_log_probability.defjvps(lambda change, _, w: _inverse_mills(w)[0] * change)


def _hazard(w: Array) -> tuple[Array, Array]:
    """The slope of `_log_probability`, and minus its curvature."""
    slope, excess = _inverse_mills(w)
    return slope, jnp.maximum(slope * excess, tiny(w.dtype))


class Observed(NamedTuple):
    """Flat. Masked entries hold harmless numbers."""

    y: Flat
    mask: Bool[Array, " m"] | None
    side: Flat | None  # 1 where the value lies below `y`, -1 above, and 0 at it

    @classmethod
    def of(cls, data: Data, layout: Layout) -> "Observed":
        flat = lambda leaves: flat_like(leaves, layout)
        mask = None if data.mask is None else flat(data.mask) != 0
        side = None if data.below is None else flat(data.below) - flat(data.above)
        return cls(layout.flatten(jax.tree.leaves(data.y)), mask, side)

    def where_seen(self, x: Array, otherwise: Any = 0) -> Array:
        if self.mask is None:
            return x
        return jnp.where(jnp.broadcast_to(self.mask, x.shape), x, otherwise)

    def costs(self, mean: Flat, sd: Array) -> Flat:
        """Minus the log of each density, or of each censored one's probability."""
        z = (self.y - mean) * (1 / sd)
        costs = jnp.square(z) / 2 + jnp.log(sd) + _LOG_ROOT_TAU
        if self.side is not None:
            costs = jnp.where(self.side == 0, costs, -_log_probability(self.side * z))
        return self.where_seen(costs)

    def expected_errors(self, mean: Flat, sd: Array) -> Flat:
        """`(y - mean) / sd`; for a censored one, its expected value."""
        z = (self.y - mean) / sd
        if self.side is None:
            return z
        return jnp.where(self.side == 0, z, -self.side * _hazard(self.side * z)[0])

    def weights(self, mean: Flat, sd: Array) -> tuple[Array, Array, Array]:
        """Two working residuals for each observation, and their slopes in its mean and
        in its `sd`. Those give the gradient and the information of the cost.

        An exact one has information `1 / sd^2` on its mean and `2 / sd^2` on `sd`. A
        censored one has the curvature of its own term, in its standardised limit.
        """
        z, one = (self.y - mean) / sd, jnp.ones_like(mean)
        rows = [[-z, (1 - z**2) / 2**0.5], [one, 0 * one], [0 * one, 2**0.5 * one]]
        found = jnp.stack(list(map(jnp.stack, rows)))
        if self.side is not None:
            slope, curvature = _hazard(self.side * z)
            # Far past its limit one says nothing, and a root's derivatives overflow.
            telling = curvature > epsilon(z.dtype) ** 2
            root = jnp.sqrt(jnp.where(telling, curvature, 1))
            own = jnp.stack([self.side * slope / root, root, root * z])
            own = jnp.where(telling[None], own, 0)
            own = jnp.stack([own, 0 * own], axis=1)
            found = jnp.where(jnp.broadcast_to(self.side == 0, own.shape), found, own)
        residuals, in_mean, in_sd = self.where_seen(found)
        sd = jnp.broadcast_to(sd, residuals.shape)
        return residuals, in_mean / sd, in_sd / sd

    def working_residuals(self, mean: Flat, sd: Array) -> Float[Array, "2 m"]:
        """Those of `weights`, with its slopes as their derivative."""
        fixed = lax.stop_gradient((self, mean, sd))
        residuals, in_mean, in_sd = Observed.weights(*fixed)
        moved = lambda x, at: jnp.broadcast_to(x - at, residuals.shape)
        return residuals + in_mean * moved(mean, fixed[1]) + in_sd * moved(sd, fixed[2])

    def likeliest_level(self, mean: Flat, sd: Array) -> Scalar:
        """The multiple of `sd` that costs least.

        In its reciprocal `t` the cost is convex (Olsen, 1978): `-count log t` and a
        rest. Each step takes the rest as a parabola, and so stays positive.
        """
        assert self.side is not None
        side, errors = self.side, self.where_seen((self.y - mean) / sd)
        count = self.where_seen(side == 0, False).sum().astype(errors.dtype)

        def improve(errors: Flat, t: Scalar) -> Scalar:
            slope, curvature = _hazard(side * errors * t)
            a = (jnp.where(side == 0, 1, curvature) * errors**2).sum()
            b = -(side * errors * (slope + curvature * side * errors * t)).sum()
            return (jnp.sqrt(b**2 + 4 * a * count) - b) / (2 * a)

        fixed = lax.stop_gradient(errors)
        t = lax.rsqrt(jnp.square(fixed).mean())
        t = lax.fori_loop(0, _LEVEL_STEPS, lambda _, t: improve(fixed, t), t)
        polish = lambda _, t: improve(errors, t)
        return 1 / lax.fori_loop(0, _DIFFERENTIATED_STEPS, polish, t)


def flat_sigma(data: Data, params: PyTree, layout: Layout, mean: Flat) -> Flat | None:
    """`sigma`, if it was given; NaN where it is not positive."""
    given = data.sigma
    if data.sigma_of is not None:
        found = call_on(
            data.sigma_of, like_y(data, layout.unflatten(mean)), data.x, params
        )
        if found is None:
            raise TypeError("`sigma` returned `None`. Does it lack a `return`?")
        given = for_each_leaf(found, data.y, "sigma", 1.0)
    if given is None:
        return None
    flat = flat_like(given, layout)
    return jnp.where(flat > 0, flat, np.nan)


def real_layout(predicted: list[Any], dtype: Any = None) -> Layout:
    if any(map(is_complex, predicted)):
        raise TypeError(
            "Estimated noise, censoring and mixed effects need real observations. Fit "
            "the real and imaginary parts as two leaves of `y`."
        )
    return Layout.of(predicted, dtype)


def moments(data: Data, params: PyTree) -> tuple[Observed, Flat, Flat]:
    """The observations of `data`, which has no gaps; their means; and `sigma`."""
    predicted = predict_observed(data, params)
    layout = real_layout(predicted)
    observed = Observed.of(data, layout)
    mean = observed.where_seen(layout.flatten(predicted), 1)
    sigma = flat_sigma(data, params, layout, mean)
    sigma = jnp.ones_like(mean) if sigma is None else observed.where_seen(sigma, 1)
    return observed, mean, sigma


class Scores(NamedTuple):
    """The auxiliary output of `scored`."""

    working: Array  # the residuals of `Scoring`
    level: Scalar | None
    terms: Array  # of the log likelihood


def scored(
    observed: Observed, mean: Array, sigma: Array, estimates_level: bool
) -> tuple[Scalar, Scores]:
    """Minus the log likelihood. The arrays may have a row for each individual."""
    shape = mean.shape
    observed, mean, sigma = jax.tree.map(jnp.ravel, (observed, mean, sigma))
    level = observed.likeliest_level(mean, sigma) if estimates_level else None
    # The level is the best one for these means, so it adds nothing to the gradient.
    held = sigma if level is None else sigma * lax.stop_gradient(level)
    working = observed.working_residuals(mean, held).reshape(2, *shape)
    costs = observed.costs(mean, sigma if level is None else sigma * level)
    return costs.sum(), Scores(jnp.moveaxis(working, 0, -2).ravel(), level, -costs)
