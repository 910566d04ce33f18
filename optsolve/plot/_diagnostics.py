"""`plot.diagnostics`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from optsolve._api.compilation import compiled
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.individuals import (
    call_first,
    for_each,
    with_float_data,
    without_any_gaps,
)
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.noise import noise_sd
from optsolve._fits.residuals import predict
from optsolve._solution import check_concrete
from optsolve.plot._figure import SOLVED, panels_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@partial(compiled, uses=lambda data, fit: call_first(data, fit.value))
def _predictions(data: Data, fit: MixedFit) -> Any:
    def both(data: Data, index: Any) -> Any:
        return predict(data, fit.value) + predict(
            data, fit._individual(fit.value, index)
        )

    data = without_any_gaps(with_float_data(data, fit.value))
    return for_each(both, data, jnp.arange(fit._individuals))


def diagnostics(
    model: Model,
    x: PyTree,
    y: ArrayLike,
    fit: MixedFit,
    *,
    mask: ArrayLike | None = None,
    axes: "Sequence[Axes] | None" = None,
) -> "Figure":
    """Draw a mixed fit's goodness of fit, and return the figure.

    Two panels show observations against the population's predictions and against the
    individuals'. Two show the individual weighted residuals, against the prediction and
    against normal quantiles. With your own `noise` the residuals are not weighted.

    Args:
        model: As given to `mixed_fit`.
        x: As given to `mixed_fit`.
        y: One array of observations, with a row for each individual.
        fit: From `mixed_fit`.
        mask: True where `y` is observed. NaN is never drawn.
        axes: Four Matplotlib axes to draw on, instead of a new figure.
    """
    from scipy.stats import probplot  # slow to import

    check_concrete(fit, "plot.diagnostics")
    if not isinstance(fit, MixedFit) or np.ndim(fit.success):
        raise TypeError("`fit` must be one result of `mixed_fit`.")
    data = checked_data(model, x, y, None, mask)
    if np.shape(data.y)[:1] != (fit._individuals,) or not eqx.is_array(data.y):
        raise ValueError(
            f"`y` must be one array with a row for each of {fit._individuals} "
            f"individuals, but is {eqx.tree_pformat(y)}."
        )
    shown = np.isfinite(data.y) & np.asarray(data.mask[0] if data.mask else True)
    arrays = data.y, *_predictions(data, fit)
    observed, typical, own = (np.asarray(a)[shown] for a in arrays)
    sd = noise_sd(fit.noise, jnp.asarray(own)) if fit.noise else 1
    weighted = (observed - own) / np.asarray(sd)
    residual = "weighted residual" if fit.noise else "residual"
    views = [
        ("population prediction", typical, "observed", observed, 1),
        ("individual prediction", own, "observed", observed, 1),
        ("individual prediction", own, residual, weighted, 0),
    ]
    quantiles, ordered = probplot(weighted, fit=False)
    views.append(("normal quantile", quantiles, residual, ordered, weighted.std()))
    figure, panels = panels_for(axes, len(views))
    for ax, (xlabel, across, ylabel, up, slope) in zip(panels, views, strict=True):
        ax.plot(across, up, ".", color=SOLVED, alpha=0.5, markersize=4)
        ax.axline((0, 0), slope=slope, color="black", linewidth=0.5)
        ax.set(xlabel=xlabel, ylabel=ylabel)
    return figure
