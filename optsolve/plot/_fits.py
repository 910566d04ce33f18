"""`plot.fits`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from optsolve._api.compilation import compiled
from optsolve._fits.data import Model, data_arrays
from optsolve._fits.fit import Fit
from optsolve._fits.intervals import checked_level
from optsolve._fits.mixed.fit import MixedFit
from optsolve._solution import RESULT_NAMES, check_concrete, to_code
from optsolve.plot._figure import FAILED, MOST_PANELS, SOLVED, panels_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE_POINTS = 200


def _draw_data(ax: "Axes", x: PyTree, y: np.ndarray, mask: np.ndarray) -> Any:
    """Also gives the `x` to draw a curve at, its abscissae, and their order."""
    leaves, treedef = jax.tree.flatten(x)
    along = [i for i, leaf in enumerate(leaves) if np.shape(leaf) == y.shape]
    if not along:
        raise ValueError(
            f"`x` must hold an array of {len(y)} numbers to plot `y` against, but is "
            f"{eqx.tree_pformat(x)}."
        )
    # A covariate of a long table is repeated in every row.
    varying = [i for i in along if len(np.unique(np.asarray(leaves[i]))) > 1] or along
    points = np.asarray(leaves[varying[0]])
    shown = mask & np.isfinite(points) & np.isfinite(y)
    ax.plot(points[shown], y[shown], "o", color="black", markersize=3, zorder=3)
    if not shown.any():
        ax.set(xticks=[], yticks=[])
        return None
    if len(varying) > 1:  # other predictors are known only at the observations
        known = np.isfinite([leaves[i] for i in along]).all(0)
        for i in along:
            leaves[i] = np.asarray(leaves[i])[known]
        return treedef.unflatten(leaves), points[known], np.argsort(points[known])
    # From the first finite `x`, even a masked one: an ODE may start there.
    start, end = points[np.isfinite(points)].min(), points[shown].max()
    dtype = np.result_type(points.dtype, np.float32)
    grid = np.linspace(start, end, _CURVE_POINTS, dtype=dtype)
    for i in along:
        leaves[i] = grid if i in varying else np.resize(leaves[i], _CURVE_POINTS)
    return treedef.unflatten(leaves), grid, slice(None)


def _draw_band(
    ax: "Axes", g: Any, grid: Any, order: Any, fit: Fit, level: float
) -> None:
    found = fit.derive(g)[:2]
    curve, error = (np.broadcast_to(a, grid.shape)[order] for a in found)
    ax.plot(grid[order], curve, color=SOLVED)
    if np.isfinite(fit.covariance).all():
        margin = float(fit._width(level)) * error
        low, high = curve - margin, curve + margin
        ax.fill_between(grid[order], low, high, color=SOLVED, alpha=0.25, linewidth=0)


def _own_curve(model: Model, x: PyTree, fit: Fit, index: Any, params: PyTree) -> Any:
    return model(x, fit._individual(params, index))


def _draw_fit(
    ax: "Axes", model: Model, data: tuple, fit: Fit, index: int, level: float
) -> None:
    if (curve := _draw_data(ax, *data)) is None or not fit.success:
        return
    x, grid, order = curve
    own = eqx.Partial(_own_curve, model, x, fit, np.asarray(index))
    if not isinstance(fit, MixedFit):
        return _draw_band(ax, own, grid, order, fit, level)
    curves = {"individual": (own, "-"), "population": (eqx.Partial(model, x), "--")}
    for label, (function, style) in curves.items():
        found = np.broadcast_to(_call(function, fit.value), grid.shape)
        ax.plot(grid[order], found[order], style, color=SOLVED, label=label)


@partial(compiled, uses=lambda function, params: function(params))
def _call(function: Any, params: PyTree) -> Any:
    return function(params)


def _remark(fit: Fit) -> str:
    if not fit.success:
        return RESULT_NAMES[int(to_code(fit.result))]
    return "" if np.isfinite(fit.covariance).all() else "infinite stderr"


def _x_of_individual(x: PyTree, index: int, count: int, length: int) -> PyTree:
    """A leaf is shared unless it has a row for each individual."""
    has_rows = any(np.shape(leaf) == (count, length) for leaf in jax.tree.leaves(x))
    leaves, treedef = jax.tree.flatten(x)
    # With as many individuals as observations, the first vector is the shared abscissa.
    vectors = [i for i, leaf in enumerate(leaves) if np.shape(leaf) == (length,)]
    shared = [] if has_rows else vectors[:1]
    return treedef.unflatten(
        leaf[index] if np.shape(leaf)[:1] == (count,) and i not in shared else leaf
        for i, leaf in enumerate(leaves)
    )


def fits(
    model: Model,
    x: PyTree,
    y: ArrayLike,
    fit: Fit,
    *,
    mask: ArrayLike | None = None,
    level: float = 0.95,
    individuals: Sequence[int] | None = None,
    axes: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Draw data, the fitted curve and its confidence band, and return the figure.

    The band is pointwise, and is for the curve, not for new observations. A failed fit
    shows its data and the name of the failure. A `MixedFit` has no band: it shows the
    individual's prediction, and dashed the population's.

    Args:
        model: As given to `curve_fit`.
        x: As given to `curve_fit`. Its first leaf that varies along the observations is
            the horizontal axis. In a batch, a leaf is shared or has a row for each
            individual.
        y: Real observations: a vector, or for a batch a row for each individual.
        fit: From `curve_fit`, one `jax.vmap` of it, `global_fit` or `mixed_fit`.
        mask: True where `y` is observed. NaN is never drawn.
        level: The band's confidence level.
        individuals: Which of a batch to draw, a panel each; the first 12 if `None`.
        axes: Matplotlib axes to draw on, one for each panel, instead of a new figure.
    """
    check_concrete(fit, "plot.fits")
    if not isinstance(fit, Fit):
        raise TypeError("`fit` must be a `Fit`, but is a plain `Solution`.")
    level = checked_level(level)
    x, data, batch = (
        data_arrays(x, "x"),
        np.asarray(data_arrays(y, "y")),
        np.shape(fit.success),
    )
    together = fit._individuals is not None
    if together and batch:
        raise ValueError("`fit` is a batch of populations. Pick one, as in `fit[0]`.")
    rows = (fit._individuals,) if together else batch
    if (
        data.dtype.kind not in "fiu"
        or data.ndim not in (1, 2)
        or data.shape[:-1] != rows
    ):
        raise ValueError(
            "`y` must be a real vector, or for many individuals a row for each, but it "
            f"is {eqx.tree_pformat(y)} and the individuals have shape {rows}."
        )
    observed = np.broadcast_to(np.asarray(True if mask is None else mask), data.shape)
    if not rows:
        figure, [ax] = panels_for(axes, 1)
        _draw_fit(ax, model, (x, data, observed), fit, 0, level)
        ax.set_title(_remark(fit), color=FAILED, fontsize="medium")
        return figure

    chosen = range(len(data))[:MOST_PANELS] if individuals is None else individuals
    if not len(chosen) or not all(-len(data) <= i < len(data) for i in chosen):
        raise ValueError(
            f"`individuals` must pick some of {len(data)} fits, but is {list(chosen)}."
        )
    figure, panels = panels_for(axes, len(chosen))
    for ax, i in zip(panels, chosen, strict=True):
        one, own_x = fit if together else fit[i], _x_of_individual(x, i, *data.shape)
        _draw_fit(ax, model, (own_x, data[i], observed[i]), one, i, level)
        remark = _remark(one)
        title, colour = (f"{i}: {remark}", FAILED) if remark else (str(i), "black")
        ax.set_title(title, color=colour, fontsize="medium")
    if panels[0].get_legend_handles_labels()[1]:
        panels[0].legend(fontsize="small")
    return figure
