"""`plot.diagnostics`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, PyTree
from scipy.special import ndtri

from optsolve._fits.data import Model
from optsolve._fits.fit import Fit
from optsolve._fits.goodness import data_of, residuals_of
from optsolve._solution import check_concrete
from optsolve.plot._figure import PLAIN, SOLVED, panels_for
from optsolve.plot._horizontal import horizontal, names_in, per_observation
from optsolve.plot._observations import Points

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEWEST_PANELS = 4


class _Axis(NamedTuple):
    label: str
    values: np.ndarray


def _quantiles(values: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Where each would be among as many standard normal draws."""
    found, ranks = np.zeros(values.shape), values[shown].argsort().argsort()
    found[shown] = ndtri((ranks + 0.5) / max(len(ranks), 1))
    return found


def _views(
    found: dict[str, Any], points: Points, along: _Axis | None
) -> list[tuple[_Axis, _Axis, float]]:
    """Each panel's axes, and the slope of the line that its points should follow."""
    mixed, observed = "population" in found, _Axis("observed", points.y)
    own = _Axis("individual prediction" if mixed else "prediction", found["predicted"])
    weighted, slope = _Axis("weighted residual", found.get("weighted", points.y)), 1
    if "weighted" not in found:
        weighted = _Axis("residual", points.y - own.values)
        slope = weighted.values[points.shown].std()
    best = weighted
    if "conditional" in found:
        best = _Axis("conditional residual", found["conditional"])
    normal = _Axis("normal quantile", _quantiles(best.values, points.shown))
    views = [(own, observed, 1), (own, weighted, 0), (normal, best, slope)]
    views += [] if along is None else [(along, best, 0)]
    if not mixed:
        return views
    typical = _Axis("population prediction", found["population"])
    return [(typical, observed, 1), *views, (typical, best, 0)]


def diagnostics(
    model: Model,
    x: PyTree,
    y: ArrayLike,
    fit: Fit,
    *,
    mask: ArrayLike | None = None,
    axes: "Sequence[Axes] | None" = None,
    along: str | int | None = None,
    sigma: PyTree = None,
    below: ArrayLike | None = None,
    above: ArrayLike | None = None,
) -> "Figure":
    """Draw a fit's goodness of fit, and return the figure.

    Observations are drawn against predictions, and weighted `residuals` against
    predictions, normal quantiles and `along`. A `MixedFit` adds the population's
    predictions, and has conditional residuals where it can. If the model is right, the
    points follow each line, with no trend or funnel. With your own `noise` the
    residuals are not weighted.

    A censored point is a triangle: at its limit, or at its expected residual.

    Args:
        axes: Matplotlib axes to draw on, instead of a new figure: at least four. A
            `MixedFit` fills six.
        along: As for `plot.fits`. The other arguments are as given to the fit.
    """
    check_concrete(fit, "plot.diagnostics")
    data = data_of(fit, model, x, y, sigma, mask, below, above)
    points, across = Points.of(data), None
    if (place := horizontal(data.x, points.y.shape, along)) is not None:
        column = per_observation(data.x, points.y.shape)[place]
        across = _Axis(names_in(data.x)[place] or "x", column)
    found = residuals_of(points.only_shown(data), fit)
    views = _views({name: np.asarray(x) for name, x in found.items()}, points, across)
    views = views if axes is None else views[: max(np.size(axes), _FEWEST_PANELS)]  # pyright: ignore[reportArgumentType]
    figure, panels = panels_for(axes, len(views))
    for ax, (across, up, slope) in zip(panels, views, strict=True):
        points.draw(ax, across.values, up.values, color=SOLVED, alpha=0.5)
        middle = np.median(across.values[points.shown]) if points.shown.any() else 0
        ax.axline((middle, slope * middle), slope=slope, color="black", linewidth=0.5)
        ax.set_xlabel(across.label, **PLAIN)
        ax.set_ylabel(up.label)
    return figure
