"""`plot.predictive_check`."""

from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from optsolve._api.compilation import compiled
from optsolve._fits.data import Data, Model
from optsolve._fits.fit import Fit
from optsolve._fits.goodness import data_of
from optsolve._fits.simulate import call_once, check_key, simulated
from optsolve._solution import check_concrete
from optsolve.plot._figure import PLAIN, SOLVED, panels_for
from optsolve.plot._horizontal import names_in, per_observation, required
from optsolve.plot._observations import Points

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_REPLICATES = 400  # ten lie beyond each edge of a band
_PERCENTILES, _BAND = (10, 50, 90), (2.5, 97.5)
_MOST_BINS, _FEWEST_POINTS = 16, 20  # so that a bin has points beyond its percentiles


@partial(compiled, uses=call_once)
def _replicates(data: Data, fit: Fit, key: PRNGKeyArray) -> Array:
    return lax.map(partial(simulated, data, fit), jax.random.split(key, _REPLICATES))


def _bins(across: np.ndarray) -> np.ndarray:
    """One for each nominal time if there are few, or else equally full. Equal values
    stay together."""
    values, bins = np.unique(across, return_inverse=True)
    count = int(np.clip(len(across) // _FEWEST_POINTS, 1, _MOST_BINS))
    if len(values) <= _MOST_BINS and np.bincount(bins).min() >= _FEWEST_POINTS / 2:
        return bins
    edges = np.quantile(across, np.arange(1, count) / count, method="inverted_cdf")
    return np.unique(np.searchsorted(edges, across), return_inverse=True)[1]


def _percentiles(values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Entries of the data, so that a censored one needs no value. Bins come last."""
    each = partial(np.percentile, q=_PERCENTILES, axis=-1, method="nearest")
    return np.stack([each(values[..., bins == i]) for i in range(bins.max() + 1)], -1)


def predictive_check(
    model: Model,
    x: PyTree,
    y: ArrayLike,
    fit: Fit,
    key: PRNGKeyArray,
    *,
    mask: ArrayLike | None = None,
    along: str | int | None = None,
    sigma: PyTree = None,
    below: ArrayLike | None = None,
    above: ArrayLike | None = None,
    axes: "Axes | None" = None,
) -> "Figure":
    """Draw a visual predictive check, and return the figure.

    Lines join the 10th, 50th and 90th percentiles of the observations, in bins along
    the horizontal axis. Each band holds that percentile in 95% of 400 studies that are
    simulated at the same `x`. If the model is right, a line leaves its band in about
    one bin of twenty. A percentile that falls among censored values is not drawn.

    Args:
        key: From `jax.random.key`.
        along: As for `plot.fits`.
        axes: One Matplotlib axes to draw on, instead of a new figure. The other
            arguments are as given to the fit.
    """
    check_concrete(fit, "plot.predictive_check")
    data = data_of(fit, model, x, y, sigma, mask, below, above)
    fit._noise.check_prediction(sigma)
    check_key(key)
    points = Points.of(data)
    place = required(data.x, points.y.shape, along)
    across = per_observation(data.x, points.y.shape)[place]
    shown = points.shown & np.isfinite(across)
    if not fit.success or not shown.any():
        raise ValueError("`fit` must have succeeded, and `y` must hold an observation.")
    drawn = np.asarray(_replicates(points.only_shown(data), fit, key))[:, shown]
    points, across = points.at(shown), across[shown]
    bins = _bins(across)
    centres = [np.median(across[bins == i]) for i in range(bins.max() + 1)]
    ranked = np.select([points.below, points.above], [-np.inf, np.inf], points.y)
    bands = np.percentile(_percentiles(drawn, bins), _BAND, axis=1)
    figure, [ax] = panels_for(axes, 1)
    for i, line in enumerate(_percentiles(ranked, bins)):
        median, line = _PERCENTILES[i] == 50, np.where(np.isinf(line), np.nan, line)
        colour, name = (SOLVED, "median") if median else ("grey", "10% and 90%")
        label = lambda kind, name=name, i=i: f"{kind} {name}" if i < 2 else None
        ax.plot(
            centres,
            line,
            ".-" if median else ".--",
            color="black",
            label=label("observed"),
            zorder=3,
        )
        ax.fill_between(
            centres, *bands[:, i], color=colour, alpha=0.3, label=label("simulated")
        )
    points.draw(ax, across, points.y, color="grey", alpha=0.25, zorder=0)
    ax.set_xlabel(names_in(data.x)[place] or "x", **PLAIN)
    ax.set_ylabel("observed")
    ax.legend(fontsize="small")
    return figure
