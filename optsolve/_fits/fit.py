"""What every fit returns."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from optsolve._api.arguments import Bounds, accepts
from optsolve._api.compilation import compiled
from optsolve._api.flatten import flat_like
from optsolve._api.unknowns import spread_over
from optsolve._fits.covariance import safe_sqrt
from optsolve._fits.data import argument_names
from optsolve._fits.derive import Derived, linearised, variances
from optsolve._fits.intervals import critical_value, wald
from optsolve._fits.noise import Noise
from optsolve._fits.profile import Profile
from optsolve._solution import Solution, named_entries


class Uncertainty(NamedTuple):
    covariance: Float[Array, "n n"]
    stderr: PyTree  # `None` at the leaves of `p0` that ride along
    rank: Int[Array, ""]
    observations: Int[Array, ""]
    noise: Noise
    profile: Profile | None
    bounds: Bounds | None


class Fit(Solution):
    """A `Solution` with the uncertainty of its parameters.

    `fun` holds the residuals `(model(x, value) - y) / sigma`, zero where masked, or for
    a likelihood minus its logarithm. Intervals and criteria are computed when read.

    For least squares `covariance` is `s² (JᵀJ)⁻¹`, from an orthogonal factorisation of
    the Jacobian `J` of those residuals. `s²` is their sum of squares over `dof`, or 1
    with `absolute_sigma=True`. These cases are special:

    - **An active bound** does not change `stderr`, as in SciPy. Wald's interval is cut
      off at a bound, and its level does not hold there. Use a profile, or freeze the
      parameter and fit again.
    - **A frozen parameter** does not count in `rank`. The other errors are conditional
      on its value.
    - **A parameter that the data cannot identify** has an infinite row and column of
      `covariance`. The fit can still succeed, but its derivatives are an error or NaN.
    - **A robust loss** weights each row of `J` by the root of the loss's curvature, and
      `s²` sums the loss, as in SciPy. Outliers still inflate `s²`, unless
      `errors="sandwich"`.
    - **With `dof == 0`** the errors are infinite, unless `absolute_sigma=True`.
    - **A complex parameter's** `stderr` holds the errors of its two parts as one
      complex number. `sigma` applies to each part of a complex observation.

    Attributes:
        covariance: Over the parameters, flattened in the order of `jax.tree.leaves`. A
            complex leaf gives its real parts, then its imaginary parts.
        correlation: In the same order; NaN beside a zero or infinite standard error.
        stderr: Standard errors, shaped like `p0`: zero for a frozen parameter, infinite
            for one that the data cannot identify, and NaN if the fit failed.
        interval: `(lower, upper)`, each shaped like `p0`, at the fit's `level`.
        rank: How many combinations of the parameters the data determine. Zero if the
            fit failed.
        dof: The number of observations, less `rank`. A complex one counts twice.
        log_likelihood: At the estimates, with all its constants. NaN if the fit failed,
            or has a robust loss.
        aic: Akaike's criterion. It counts `rank` parameters, and one more for a noise
            level that least squares estimated.
        bic: Schwarz's criterion, with the same count.
    """

    covariance: Float[Array, "n n"]
    rank: Int[Array, ""]
    dof: Int[Array, ""]
    _stderr: PyTree
    _noise: Noise
    _profile: Profile | None
    _bounds: tuple[PyTree, PyTree] | None  # each like `_stderr`
    _level: float = eqx.field(static=True)
    _root_name: ClassVar[str] = "p"

    def __init__(self, solution: Solution, uncertainty: Uncertainty, level: float):
        for field in dataclasses.fields(solution):
            setattr(self, field.name, getattr(solution, field.name))
        self.covariance, self._stderr, self.rank, observations = uncertainty[:4]
        self.dof, self._level = observations - self.rank, level
        self._noise, self._profile = uncertainty.noise, uncertainty.profile
        self._bounds = _like_estimates(uncertainty.bounds, self._stderr)

    @property
    def stderr(self) -> PyTree:
        return eqx.combine(self._stderr, self.value)

    def _width(self, level: float | None = None) -> Array:
        dof = self.dof if self._noise.is_estimated else None
        return critical_value(level or self._level, dof, self.covariance.dtype)

    @property
    def interval(self) -> tuple[PyTree, PyTree]:
        sides = wald(self.value, self._stderr, self._width())
        if self._bounds is not None:
            sides = [jax.tree.map(_within, side, *self._bounds) for side in sides]
        profiled = sides if self._profile is None else self._profile.limits
        lower, upper = (
            eqx.combine(*pair, self.value) for pair in zip(profiled, sides, strict=True)
        )
        return lower, upper

    @property
    def correlation(self) -> Float[Array, "n n"]:
        variance = jnp.diagonal(self.covariance, axis1=-2, axis2=-1)
        usable = jnp.isfinite(variance) & (variance > 0)
        inverse = jax.lax.rsqrt(jnp.where(usable, variance, 1))
        both = usable[..., None] & usable[..., None, :]
        known = jnp.where(both, self.covariance, 0)
        scaled = known * inverse[..., None] * inverse[..., None, :]
        return jnp.where(both, jnp.clip(scaled, -1, 1), np.nan)

    @property
    def log_likelihood(self) -> Float[Array, ""]:
        return _log_likelihoods(self)

    def _criterion(self, penalty: Any) -> Float[Array, ""]:
        found = self.log_likelihood
        count = (self.rank + self._noise.parameters).astype(found.dtype)
        return penalty * count - 2 * found

    @property
    def aic(self) -> Float[Array, ""]:
        return self._criterion(2)

    @property
    def bic(self) -> Float[Array, ""]:
        count = (self.dof + self.rank).astype(self.log_likelihood.dtype)
        return self._criterion(jnp.log(jnp.where(count > 0, count, np.nan)))

    def derive(
        self, g: Callable[[PyTree], PyTree], predict: bool = False, sigma: PyTree = None
    ) -> Derived:
        """The `value`, `stderr` and `interval` of `g(params)`, by the delta method.

        For a curve, `g = lambda p: model(grid, p)` gives a pointwise confidence band.
        A batch of fits gives a batch of results.

        Args:
            g: A function of one fit's parameters, returning any pytree of arrays.
            predict: Add the noise of a new observation, for a prediction band.
            sigma: That observation's `sigma`. It is needed only if the fitted
                observations differed in theirs; under `jit`, the errors are then NaN
                without it.
        """
        if not callable(g) or not accepts(g, 1):
            raise TypeError(
                "`g` must be a function of the parameters alone, such as "
                f"`lambda p: model(x, p)`, but got {g!r}."
            )
        if predict:
            self._noise.check_prediction(sigma)
        elif sigma is not None:
            raise ValueError("`sigma` would be ignored without `predict=True`.")
        with argument_names("g"):
            value, stderr = _derive_all(self, g, bool(predict), sigma)
        return Derived(value, stderr, wald(value, stderr, self._width()))

    def _variances(self, jacobian: Float[Array, "m n"]) -> Float[Array, " m"]:
        return variances(jacobian, self.covariance)

    @property
    def _individuals(self) -> int | None:
        """How many, if this is one fit of a whole population."""
        return None

    def _individual(self, params: PyTree, index: Any) -> PyTree:
        """One individual's parameters, from a pytree like `value`."""
        return params

    def _covered(self) -> PyTree:
        """The leaves of `stderr` that `covariance` runs over."""
        return self._stderr

    def _estimates(self) -> tuple[PyTree, ...]:
        """What a report lists: values, standard errors, lower and upper limits."""
        return self.value, self.stderr, *self.interval

    def _columns(self, axes: int) -> Iterator[tuple[str, np.ndarray]]:
        yield from estimate_columns(self._estimates(), axes)
        if self._bounds is not None and not self._individuals:
            gaps = jax.tree.map(_gap, self.interval, self._bounds)
            for side, tree in zip(("lower", "upper"), gaps, strict=True):
                for name, column in named_entries(tree, axes, "p"):
                    yield f"{name}_{side}_is_bound", column == 0

    __repr__ = Solution.__repr__


def _like_estimates(bounds: Bounds | None, like: PyTree) -> Any:
    def spread(bound: Any, x: Any) -> Any:
        xp = np if isinstance(x, np.ndarray) else jnp  # as from `load`
        return xp.broadcast_to(bound, x.shape).astype(x.real.dtype)

    sides = () if bounds is None else (bounds.lower, bounds.upper)
    return tuple(jax.tree.map(spread, side, like) for side in sides) or None


def _within(limit: Array, lower: Array, upper: Array) -> Array:
    return limit if jnp.iscomplexobj(limit) else jnp.clip(limit, lower, upper)


def _gap(limit: Any, bound: Any) -> np.ndarray:
    return np.asarray(limit - np.where(np.isinf(bound), np.nan, bound))


def estimate_columns(trees: Any, axes: int) -> Iterator[tuple[str, np.ndarray]]:
    suffixes = "", "_stderr", "_lower", "_upper"
    for entry in zip(*(named_entries(x, axes, "p") for x in trees), strict=True):
        for (name, column), suffix in zip(entry, suffixes, strict=False):
            yield name + suffix, column


def _for_each(function: Callable[..., Any], fit: Fit, *shared: Any) -> Any:
    one = lambda fit: function(fit, *shared)
    for _ in range(jnp.ndim(fit.success)):
        one = eqx.filter_vmap(one)
    return one(fit)


@eqx.filter_jit
def _log_likelihoods(fits: Fit) -> Float[Array, "..."]:
    def one(fit: Fit) -> Float[Array, ""]:
        found = fit._noise.log_likelihood(fit.fun, fit.dof + fit.rank)
        return jnp.where(fit.success, found, np.nan)

    return _for_each(one, fits)


def _derived(fit: Fit, g: Any, predict: bool, sigma: PyTree) -> tuple[PyTree, PyTree]:
    layout, value, jacobian = linearised(g, fit.value)
    variance = fit._variances(jacobian)
    if sigma is not None:
        sigma = spread_over(sigma, layout.unflatten(value), 1.0, "`sigma`")
        sigma = flat_like(sigma, layout)
    if predict:
        variance += fit._noise.variance(fit.fun, fit.dof, value, sigma)
    return layout.unflatten(value), layout.unflatten(safe_sqrt(variance))


@partial(compiled, uses=lambda fits, g, *_: _for_each(lambda fit: g(fit.value), fits))
def _derive_all(fits: Fit, *arguments: Any) -> tuple[PyTree, PyTree]:
    return _for_each(_derived, fits, *arguments)
