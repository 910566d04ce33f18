"""What `mixed_fit` returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from optsolve._api.unknowns import split_unknowns
from optsolve._fits.fit import Fit, Uncertainty, estimate_columns
from optsolve._fits.mixed.population import Random
from optsolve._fits.mixed.subject import noise_sd
from optsolve._fits.noise import GivenLikelihood
from optsolve._linear.vectors import Vector
from optsolve._problem.layout import Layout
from optsolve._solution import (
    RESULTS,
    Solution,
    check_concrete,
    frame,
    named_entries,
    to_code,
)

if TYPE_CHECKING:
    import pandas


class ResidualNoise(GivenLikelihood):
    levels: dict[str, Array]  # empty for a density of the user's

    def check_prediction(self, sigma: Any) -> None:
        if not self.levels:
            super().check_prediction(sigma)
        if sigma is not None:
            raise ValueError("`sigma` would be ignored: a `MixedFit` has its `noise`.")

    def variance(
        self, fun: PyTree, dof: Int[Array, ""], predicted: Vector, sigma: Vector | None
    ) -> Vector:
        levels = {name: x.astype(predicted.dtype) for name, x in self.levels.items()}
        return jnp.square(noise_sd(levels, predicted))


class Variation(NamedTuple):
    """Over the flat effects. A pair is an estimate and its standard error."""

    spread: tuple[Float[Array, " k"], Float[Array, " k"]]
    correlation: tuple[Float[Array, "k k"], Float[Array, "k k"]]
    noise_stderr: dict[str, Array]
    effects: tuple[Float[Array, "individuals k"], Float[Array, "individuals k"]]
    shrinkage: Float[Array, " k"]
    observed: Bool[Array, " individuals"]
    failed: Bool[Array, " individuals"]


class MixedFit(Fit):
    """A `Fit` of a population's typical parameters, with how its individuals vary.

    `value`, `stderr`, `interval`, `covariance` and `derive` cover the parameters of
    `p0`, and allow for the uncertainty of the rest. `rank`, and so `aic` and `bic`,
    also count spreads, correlations and noise levels. `derive(g, predict=True)` adds
    the noise, but not the spread between individuals.

    Attributes:
        spread: The effects' standard deviations, shaped like `random`.
        spread_stderr: Their standard errors.
        effect_correlation: The effects' correlation matrix, in the order of
            `jax.tree.leaves(spread)`.
        noise: A dict of `"additive"` and `"proportional"` standard deviations, as far
            as the model has them.
        noise_stderr: Their standard errors.
        effects: Each individual's most probable effects, shaped like `random` with a
            leading axis. Zero for an individual with no observations.
        effect_stderr: Their conditional standard deviations, given the population.
        shrinkage: One less the standard deviation of `effects` over `spread`, among the
            observed individuals. Near 1, the data say little about an individual.
        stats: Also `failed_individual`: after a failure, the first individual whose
            mode could not be found at the last trial, and otherwise -1.
    """

    _variation: Variation
    _random: Random = eqx.field(static=True)

    def __init__(
        self,
        solution: Solution,
        uncertainty: Uncertainty,
        level: float,
        variation: Variation,
        random: Random,
    ):
        super().__init__(solution, uncertainty, level)
        self._variation, self._random = variation, random

    @property
    def spread(self) -> PyTree:
        return self._random.unflatten(self._variation.spread[0])

    @property
    def spread_stderr(self) -> PyTree:
        return self._random.unflatten(self._variation.spread[1])

    @property
    def effect_correlation(self) -> Float[Array, "k k"]:
        return self._variation.correlation[0]

    @property
    def noise(self) -> dict[str, Array]:
        assert isinstance(self._noise, ResidualNoise)
        return dict(self._noise.levels)

    @property
    def noise_stderr(self) -> dict[str, Array]:
        return dict(self._variation.noise_stderr)

    @property
    def effects(self) -> PyTree:
        return self._random.unflatten(self._variation.effects[0])

    @property
    def effect_stderr(self) -> PyTree:
        return self._random.unflatten(self._variation.effects[1])

    @property
    def shrinkage(self) -> PyTree:
        return self._random.unflatten(self._variation.shrinkage)

    @property
    def _individuals(self) -> int:
        return self._variation.observed.shape[-1]

    def _individual(self, params: PyTree, index: Any) -> PyTree:
        unknowns, others = split_unknowns(params)
        layout = Layout.of(unknowns)
        effects = self._random.scattered(self._variation.effects[0][index])
        flat = layout.flatten(unknowns) + effects.astype(layout.dtype)
        return eqx.combine(layout.unflatten(flat), others)

    def _effect_names(self) -> list[str]:
        axes = np.ndim(self.success)
        names = [name for name, _ in named_entries(self._stderr, axes, "p")]
        return [names[i] for i in self._random.places]

    def _columns(self, axes: int) -> Iterator[tuple[str, np.ndarray]]:
        yield from super()._columns(axes)
        spreads = np.moveaxis(np.asarray(self._variation.spread), -1, 0)
        pairs = zip(self._effect_names(), spreads, strict=True)
        rest = {f"{name}_spread": x for name, x in pairs}
        rest |= {f"{k}_noise": (x, self.noise_stderr[k]) for k, x in self.noise.items()}
        for name, pair in rest.items():
            yield from estimate_columns([{name: np.asarray(x)} for x in pair], axes)

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each individual, with columns for each parameter that varies.

        `rate` is the individual's own value, `rate_effect` its distance from the
        typical one, and `rate_stderr`, `rate_lower` and `rate_upper` are conditional on
        the population. A batch of fits gives a row for each population instead.
        """
        check_concrete(self, "to_frame")
        if np.ndim(self.success):
            return super().to_frame()
        variation, width = self._variation, float(self._width())
        effects, errors = (np.asarray(x).T for x in variation.effects)
        typical, columns = dict(named_entries(self.value, 0, "p")), []
        for name, effect, error in zip(
            self._effect_names(), effects, errors, strict=True
        ):
            own = typical[name] + effect
            found = own, error, own - width * error, own + width * error
            columns += estimate_columns([{name: x} for x in found], 1)
            columns.append((f"{name}_effect", effect))
        codes = np.where(
            variation.observed, to_code(self.result), to_code(RESULTS.no_data)
        )
        table = frame(codes, columns)
        return (
            table if self.success else table.assign(failed=np.asarray(variation.failed))
        )

    __repr__ = Solution.__repr__
