"""What `mixed_fit` returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from optsolve._api.unknowns import split_unknowns
from optsolve._fits.covariance import safe_sqrt
from optsolve._fits.fit import Fit, Uncertainty, estimate_columns
from optsolve._fits.mixed.effects import Random
from optsolve._fits.mixed.marginal import Approximation
from optsolve._linear.vectors import divide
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


class Variation(NamedTuple):
    """Over the flat effects. A pair is an estimate and its standard error."""

    factor: Float[Array, "k k"]  # of their covariance: lower triangular
    spread: tuple[Float[Array, " k"], Float[Array, " k"]]
    correlation: tuple[Float[Array, "k k"], Float[Array, "k k"]]
    noise_stderr: dict[str, Array]


class Individuals(NamedTuple):
    effects: tuple[Float[Array, "individuals k"], Float[Array, "individuals k"]]
    observed: Bool[Array, " individuals"]
    failed: Bool[Array, " individuals"]


@jax.jit
def _shrinkage(people: Individuals, spread: Float[Array, "*batch k"]) -> Array:
    scaled = divide(people.effects[0], spread[..., None, :])
    return 1 - safe_sqrt(scaled.var(-2, ddof=1, where=people.observed[..., None]))


class MixedFit(Fit):
    """A `Fit` of a population's typical parameters, with how its individuals vary.

    `value`, `stderr`, `interval`, `covariance` and `derive` cover the parameters of
    `p0`, and allow for the uncertainty of the rest. `rank`, and so `aic` and `bic`,
    also count spreads, correlations and noise levels. `derive(g, predict=True)` adds
    the noise, but not the spread between individuals.

    Attributes:
        spread: The effects' standard deviations, shaped like `random`. A shared
            one is a scalar.
        spread_stderr: Their standard errors.
        effect_correlation: The effects' correlation matrix, in the order of
            `jax.tree.leaves(effects)`.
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
    _people: Individuals
    _random: Random = eqx.field(static=True)
    _how: Approximation = eqx.field(static=True)

    def __init__(
        self,
        solution: Solution,
        uncertainty: Uncertainty,
        level: float,
        variation: Variation,
        people: Individuals,
        random: Random,
        how: Approximation,
    ):
        super().__init__(solution, uncertainty, level)
        self._variation, self._people = variation, people
        self._random, self._how = random, how

    @property
    def spread(self) -> PyTree:
        return self._random.unflatten(self._variation.spread[0], pooled=True)

    @property
    def spread_stderr(self) -> PyTree:
        return self._random.unflatten(self._variation.spread[1], pooled=True)

    @property
    def effect_correlation(self) -> Float[Array, "k k"]:
        return self._variation.correlation[0]

    @property
    def noise(self) -> dict[str, Array]:
        return dict(getattr(self._noise, "levels", {}))

    @property
    def noise_stderr(self) -> dict[str, Array]:
        return dict(self._variation.noise_stderr)

    @property
    def effects(self) -> PyTree:
        return self._random.unflatten(self._people.effects[0])

    @property
    def effect_stderr(self) -> PyTree:
        return self._random.unflatten(self._people.effects[1])

    @property
    def shrinkage(self) -> PyTree:
        return self._random.unflatten(self._flat_shrinkage)

    @property
    def _flat_shrinkage(self) -> Float[Array, " k"]:
        return _shrinkage(self._people, self._variation.spread[0])

    @property
    def _individuals(self) -> int:
        return self._people.observed.shape[-1]

    def _individual(self, params: PyTree, index: Any) -> PyTree:
        return self._with_effects(params, jnp.asarray(self._people.effects[0])[index])

    def _with_effects(self, params: PyTree, effects: Float[Array, " k"]) -> PyTree:
        unknowns, others = split_unknowns(params)
        layout = Layout.of(unknowns)
        effects = self._random.scattered(effects)
        flat = layout.flatten(unknowns) + effects.astype(layout.dtype)
        return eqx.combine(layout.unflatten(flat), others)

    def _effect_names(self) -> list[str]:
        axes = np.ndim(self.success)
        names = [name for name, _ in named_entries(self._stderr, axes, "p")]
        return [names[i] for i in self._random.places]

    def _spread_names(self) -> dict[str, list[int]]:
        """The effects that have each spread. A shared one is named after its array."""
        names, random = self._effect_names(), self._random
        shape = lambda group: random.slot_of(group[0]).shape
        pooled = lambda group: random.slot_of(group[0]).shared and shape(group)
        name = lambda x: names[x[0]].rpartition("[")[0] if pooled(x) else names[x[0]]
        return {name(group): group for group in random.spreads}

    def _columns(self, axes: int) -> Iterator[tuple[str, np.ndarray]]:
        yield from super()._columns(axes)
        spreads = np.moveaxis(np.asarray(self._variation.spread), -1, 0)
        rest = {f"{k}_spread": spreads[x[0]] for k, x in self._spread_names().items()}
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
        people, width = self._people, float(self._width())
        effects, errors = (np.asarray(x).T for x in people.effects)
        typical, columns = dict(named_entries(self.value, 0, "p")), []
        for name, effect, error in zip(
            self._effect_names(), effects, errors, strict=True
        ):
            own = typical[name] + effect
            found = own, error, own - width * error, own + width * error
            columns += estimate_columns([{name: x} for x in found], 1)
            columns.append((f"{name}_effect", effect))
        codes = np.where(
            people.observed, to_code(self.result), to_code(RESULTS.no_data)
        )
        table = frame(codes, columns)
        return table if self.success else table.assign(failed=np.asarray(people.failed))

    __repr__ = Solution.__repr__
