"""What a fit assumes of its observations: their likelihood, and a new one's noise."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from optsolve._jax.closure import is_tracer
from optsolve._linear.vectors import Scalar, Vector
from optsolve._problem.layout import Layout
from optsolve._problem.losses import robust_residual


class Noise(eqx.Module):
    """Its methods see one fit, never a batch."""

    @property
    def is_estimated(self) -> bool:
        """Whether its size is estimated apart from the parameters, as Student did."""
        return False

    @property
    def parameters(self) -> int:
        """Those of its own that were estimated, and that `rank` does not count."""
        return int(self.is_estimated)

    @abc.abstractmethod
    def log_likelihood(self, fun: PyTree, observations: Int[Array, ""]) -> Scalar: ...

    def check_prediction(self, sigma: Any) -> None:
        raise ValueError(
            "This needs normal noise, but the fit has a likelihood of your own. Draw "
            "new observations from that instead."
        )

    def variance(
        self, fun: PyTree, dof: Int[Array, ""], predicted: Vector, sigma: Vector | None
    ) -> Vector:
        """Of new observations, if `check_prediction` allows them."""
        raise NotImplementedError


class GivenLikelihood(Noise):
    """The fit's `fun` is minus the log likelihood."""

    def log_likelihood(self, fun: PyTree, observations: Int[Array, ""]) -> Scalar:
        return -fun


class _OfSigma(Noise):
    """Normal noise, in proportion to the `sigma` that the fit was given."""

    sigma: Scalar | None  # NaN unless all observations have the same

    @abc.abstractmethod
    def relative_variance(self, fun: PyTree, dof: Int[Array, ""]) -> Scalar:
        """The noise's variance over `sigma**2`."""

    def check_prediction(self, sigma: Any) -> None:
        known = self.sigma is not None and not is_tracer(self.sigma)
        if sigma is None and known and np.isnan(jax.device_get(self.sigma)).any():
            raise ValueError(
                "The observations differ in `sigma`, so the fit cannot know a new "
                "one's. Pass `sigma` here too."
            )

    def variance(
        self, fun: PyTree, dof: Int[Array, ""], predicted: Vector, sigma: Vector | None
    ) -> Vector:
        sigma = self.sigma if sigma is None else sigma
        weight = 1 if sigma is None else jnp.square(sigma.astype(predicted.dtype))
        return self.relative_variance(fun, dof).astype(predicted.dtype) * weight


class NormalLikelihood(_OfSigma, GivenLikelihood):
    level: Scalar | None  # what `sigma` is multiplied by, if that was estimated

    @property
    def parameters(self) -> int:
        return int(self.level is not None)

    def relative_variance(self, fun: PyTree, dof: Int[Array, ""]) -> Scalar:
        return jnp.ones_like(fun) if self.level is None else jnp.square(self.level)


class NormalNoise(_OfSigma):
    """The fit's `fun` holds residuals, divided by `sigma`."""

    log_sigma: Scalar | None  # summed over the observations
    f_scale: Any
    loss: str = eqx.field(static=True)
    absolute: bool = eqx.field(static=True)

    @property
    def is_estimated(self) -> bool:
        return not self.absolute

    def residuals(self, fun: PyTree) -> Float[Array, " m"]:
        """Those whose squares the fit minimised."""
        return robust_residual(Layout.of(fun).flatten(fun), self.loss, self.f_scale)

    def relative_variance(self, fun: PyTree, dof: Int[Array, ""]) -> Scalar:
        squares = jnp.square(self.residuals(fun)).sum()
        if self.absolute:
            return jnp.ones_like(squares)
        mean = squares / jnp.maximum(dof, 1).astype(squares.dtype)
        return jnp.where(dof > 0, mean, np.inf)

    def log_likelihood(self, fun: PyTree, observations: Int[Array, ""]) -> Scalar:
        squares = jnp.square(self.residuals(fun)).sum()
        if self.loss != "linear":  # it is no normal likelihood that was maximised
            return jnp.full_like(squares, np.nan)
        count = observations.astype(squares.dtype)
        misfit = squares if self.absolute else count * (jnp.log(squares / count) + 1)
        total = -(misfit + count * float(np.log(2 * np.pi))) / 2
        if self.log_sigma is None:
            return total
        return total - self.log_sigma.astype(total.dtype)


class ResidualNoise(GivenLikelihood):
    """A population's, with an additive level, a proportional one, or both."""

    levels: dict[str, Array]

    def check_prediction(self, sigma: Any) -> None:
        if sigma is not None:
            raise ValueError("`sigma` would be ignored: this fit has its `noise`.")

    def variance(
        self, fun: PyTree, dof: Int[Array, ""], predicted: Vector, sigma: Vector | None
    ) -> Vector:
        levels = {name: x.astype(predicted.dtype) for name, x in self.levels.items()}
        return jnp.square(noise_sd(levels, predicted))


def noise_sd(levels: dict[str, Any], mean: Array) -> Array:
    if "proportional" not in levels:
        return levels["additive"]
    if "additive" not in levels:
        return levels["proportional"] * jnp.abs(mean)
    proportional = levels["proportional"] * mean
    return jnp.sqrt(levels["additive"] ** 2 + jnp.square(proportional))
