"""`plot.profile`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.interpolate import PchipInterpolator

from optsolve._fits.fit import Fit
from optsolve._solution import check_concrete, named_entries
from optsolve.plot._figure import MOST_PANELS, PLAIN, SOLVED, panels_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE_POINTS = 100
_HEADROOM = 1.3  # of the critical value
_WIDEST = 10  # Wald intervals shown, where a profile levels off


def _draw(ax: "Axes", estimate: tuple, values: np.ndarray, roots: np.ndarray) -> None:
    value, stderr, lower, upper, target = estimate
    shown = np.isfinite(values) & (roots <= _HEADROOM * target)
    if stderr > 0:
        near = np.abs(values - value) <= _WIDEST * target * stderr
        shown &= near | (roots >= target)
    # The signed root is smooth through the estimate, and nearly straight.
    signed = np.append(np.copysign(roots, values - value)[shown], 0)
    points, first = np.unique(np.append(values[shown], value), return_index=True)
    if len(points) > 1:
        grid = np.union1d(np.linspace(points[0], points[-1], _CURVE_POINTS), value)
        ax.plot(grid, np.abs(PchipInterpolator(points, signed[first])(grid)), SOLVED)
    if 0 < stderr < np.inf:
        wald = value + target * stderr * np.array([-1, 0, 1])
        ax.plot(wald, [target, 0, target], ":", color="grey")
    ax.axhline(target, color="black", linewidth=0.5)
    limits = [x for x in (lower, upper) if np.isfinite(x)]
    ax.vlines(limits, 0, target, color="black", linewidth=0.5)
    ax.set(ylim=(0, _HEADROOM * target), ylabel="root of the rise in chi-square")


def profile(
    fit: Fit,
    *,
    parameters: Sequence[str] | None = None,
    axes: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Draw each parameter's profile, and return the figure.

    The limits are where it crosses the critical value. The dotted V is Wald's
    approximation: where the two differ, the standard error misleads.

    Args:
        fit: One fit with `interval="profile"`. From a batch, pass `fits[i]`.
        parameters: Names, as in `summary`, for a panel each; the first 12 if `None`.
        axes: Matplotlib axes to draw on, one for each panel, instead of a new figure.
    """
    check_concrete(fit, "plot.profile")
    if not isinstance(fit, Fit) or fit._profile is None:
        raise ValueError('`fit` has no profiles. Fit with `interval="profile"`.')
    if np.ndim(fit.success):
        raise ValueError("`fit` is a batch. Pick one of its fits, as in `fit[0]`.")
    names = [name for name, _ in named_entries(fit._profile.limits[0], 0, "p")]
    chosen = names[:MOST_PANELS] if parameters is None else parameters
    if not chosen or not set(chosen) <= set(names):
        raise ValueError(
            f"`parameters` must be a list from {names}, but is {chosen!r}."
        )
    columns = [dict(named_entries(x, 0, "p")) for x in fit._estimates()]
    values, roots = np.asarray(fit._profile.values), np.asarray(fit._profile.roots)
    figure, panels = panels_for(axes, len(chosen))
    for ax, name in zip(panels, chosen, strict=True):
        estimate = *(float(column[name]) for column in columns), float(fit._width())
        i = names.index(name)
        _draw(ax, estimate, values[:, i], roots[:, i])
        ax.set_xlabel(name, **PLAIN)
    return figure
