"""Pictures of solves and fits. These need Matplotlib, from the `plot` extra."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree
from scipy import special

from optsolve._extras import require
from optsolve._solution import RESULT_NAMES, Solution, to_code
from optsolve._statistics.bands import curve_with_error
from optsolve._statistics.data import Model, data_arrays
from optsolve._statistics.fit import Fit
from optsolve._statistics.summary import check_concrete

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["convergence", "fits"]

_MOST_CURVES = 200
_MOST_PANELS = 12
_CURVE_POINTS = 200
_SOLVED, _FAILED = "C0", "C3"


def _panels(
    axes: "Axes | Sequence[Axes] | None", count: int, columns: int
) -> tuple["Figure", list["Axes"]]:
    if axes is not None:
        given = list(np.ravel(np.asarray(axes, object)))
        if len(given) < count:
            raise ValueError(f"`axes` must hold {count} axes, but holds {len(given)}.")
        return given[0].figure, given[:count]
    pyplot = require("matplotlib.pyplot", "plot", "`optsolve.plot`")
    rows, (width, height) = (
        -(-count // columns),
        (4.5, 3.3) if count < 3 else (2.8, 2.2),
    )
    figure = pyplot.figure(
        figsize=(width * columns, height * rows), layout="constrained"
    )
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def convergence(
    solution: Solution, *, axes: "Sequence[Axes] | None" = None
) -> "Figure":
    """Draw the objective and the step size against the step, and return the figure.

    A rejected step has size zero, and is left out of the second panel.

    Args:
        solution: From a solve with `history=True`. For a batch, up to 200 successes and
            200 failures are drawn, the failures in red.
        axes: Two Matplotlib axes to draw on, instead of a new figure.
    """
    check_concrete(solution, "plot.convergence")
    if solution.history is None:
        raise ValueError("`solution` has no history. Solve with `history=True`.")
    solved = np.ravel(solution.success)
    groups = [(solved, _SOLVED, "successful"), (~solved, _FAILED, "failed")]
    figure, panels = _panels(axes, 2, 2)
    labels = "objective", "step size"
    for ax, record, label in zip(panels, solution.history, labels, strict=True):
        record = np.asarray(record).reshape(len(solved), record.shape[-1])
        logarithmic = (record > 0).any() and not (record < 0).any()
        for chosen, colour, name in groups:
            curves = record[chosen][:_MOST_CURVES]
            for i, curve in enumerate(curves):
                [steps] = np.nonzero(curve > 0 if logarithmic else np.isfinite(curve))
                ax.plot(
                    steps,
                    curve[steps],
                    ".-" if len(solved) == 1 else "-",
                    color=colour,
                    alpha=max(len(curves) ** -0.5, 0.15),
                    label=None if i else f"{chosen.sum()} {name}",
                )
        ax.set(xlabel="step", ylabel=label, yscale="log" if logarithmic else "linear")
        ax.locator_params(axis="x", integer=True)
    if len(solved) > 1:
        for line in panels[0].legend().get_lines():
            line.set_alpha(1)
    return figure


def _half_width(fit: Fit, level: float) -> float:
    """Of a confidence interval, in standard errors."""
    tail = (1 + level) / 2
    if fit._absolute_sigma:
        return float(special.ndtri(tail))
    return float(special.stdtrit(int(fit.dof), tail))


def _draw_fit(
    ax: "Axes", model: Model, x: PyTree, y: Any, mask: Any, fit: Fit, level: float
) -> None:
    leaves, treedef = jax.tree.flatten(x)
    along = [i for i, leaf in enumerate(leaves) if np.shape(leaf) == y.shape]
    if not along:
        raise ValueError(
            f"`x` must hold an array of {len(y)} numbers to plot `y` against, but is "
            f"{eqx.tree_pformat(x)}."
        )
    points = np.asarray(leaves[along[0]])
    shown = mask & np.isfinite(points) & np.isfinite(y)
    ax.plot(points[shown], y[shown], "o", color="black", markersize=3, zorder=3)
    if not shown.any():
        ax.set(xticks=[], yticks=[])
    if not fit.success or not shown.any():
        return
    if len(along) == 1:
        # From the first finite `x`, even a masked one: an ODE may start there.
        start, end = points[np.isfinite(points)].min(), points[shown].max()
        dtype = np.result_type(points.dtype, np.float32)
        grid = leaves[along[0]] = np.linspace(start, end, _CURVE_POINTS, dtype=dtype)
        order = slice(None)
    else:  # other predictors vary too, and are known only at the observations
        known = np.isfinite([leaves[i] for i in along]).all(0)
        for i in along:
            leaves[i] = np.asarray(leaves[i])[known]
        grid, order = points[known], np.argsort(points[known])
    found = curve_with_error(
        model, treedef.unflatten(leaves), fit.value, fit.covariance
    )
    curve, error = (np.broadcast_to(a, grid.shape)[order] for a in found)
    ax.plot(grid[order], curve, color=_SOLVED)
    if np.isfinite(fit.covariance).all():
        margin = _half_width(fit, level) * error
        low, high = curve - margin, curve + margin
        ax.fill_between(grid[order], low, high, color=_SOLVED, alpha=0.25, linewidth=0)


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
    shows its data and the name of the failure.

    Args:
        model: As given to `curve_fit`.
        x: As given to `curve_fit`. Its first leaf that runs along the observations is
            the horizontal axis. In a batch, a leaf is shared or has a row for each
            individual.
        y: Real observations: a vector, or for a batch a row for each individual.
        fit: From `curve_fit`, or from one `jax.vmap` of it.
        mask: True where `y` is observed. NaN is never drawn.
        level: The band's confidence level.
        individuals: Which of a batch to draw, a panel each; the first 12 if `None`.
        axes: Matplotlib axes to draw on, one for each panel, instead of a new figure.
    """
    check_concrete(fit, "plot.fits")
    if not isinstance(fit, Fit):
        raise TypeError("`fit` must come from `curve_fit`, but is a plain `Solution`.")
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, but got {level}.")
    x, data, batch = (
        data_arrays(x, "x"),
        np.asarray(data_arrays(y, "y")),
        np.shape(fit.success),
    )
    real = data.dtype.kind in "fiu"
    if not real or data.ndim not in (1, 2) or data.shape[:-1] != batch:
        raise ValueError(
            "`y` must be a real vector, or for one `jax.vmap` of fits a row for each, "
            f"but it is {eqx.tree_pformat(y)} and the fits have shape {batch}."
        )
    observed = np.broadcast_to(np.asarray(True if mask is None else mask), data.shape)
    if not batch:
        figure, [ax] = _panels(axes, 1, 1)
        _draw_fit(ax, model, x, data, observed, fit, level)
        ax.set_title(_remark(fit), color=_FAILED, fontsize="medium")
        return figure

    chosen = range(len(data))[:_MOST_PANELS] if individuals is None else individuals
    if not len(chosen) or not all(-len(data) <= i < len(data) for i in chosen):
        raise ValueError(
            f"`individuals` must pick some of {len(data)} fits, but is {list(chosen)}."
        )
    columns = len(chosen) if len(chosen) < 4 else math.ceil(len(chosen) ** 0.5)
    figure, panels = _panels(axes, len(chosen), columns)
    for ax, i in zip(panels, chosen, strict=True):
        one = jax.tree.map(lambda leaf, i=i: leaf[i], fit)
        own_x = _x_of_individual(x, i, *data.shape)
        _draw_fit(ax, model, own_x, data[i], observed[i], one, level)
        remark = _remark(one)
        title, colour = (f"{i}: {remark}", _FAILED) if remark else (str(i), "black")
        ax.set_title(title, color=colour, fontsize="medium")
    return figure
