"""`plot.fits`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from optsolve._api.compilation import compiled
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.fit import Fit
from optsolve._fits.intervals import checked_level
from optsolve._fits.missing import without_gaps
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.residuals import call_functions, predict, with_float_x
from optsolve._fits.simulate import noise_size
from optsolve._problem.layout import Layout
from optsolve._solution import RESULT_NAMES, check_concrete, to_code
from optsolve.plot._figure import FAILED, MOST_PANELS, PLAIN, SOLVED, panels_for
from optsolve.plot._horizontal import names_in, per_observation, required, varies
from optsolve.plot._observations import Points

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE_POINTS = 200


def _grid(known: np.ndarray, end: Any) -> np.ndarray:
    """Even steps and even ratios together, so that it suits either kind of axis. It
    begins at the first finite `x`, even a masked one: an ODE may start there."""
    start, positive = known.min(), known[(known > 0) & (known <= end)]
    even = np.linspace(start, end, _CURVE_POINTS)
    ratios = np.geomspace(positive.min(), end, _CURVE_POINTS) if len(positive) else even
    grid = np.sort(np.append(even, ratios)).clip(start, end)
    return grid.astype(np.result_type(known.dtype, np.float32))


class _Curve(NamedTuple):
    x: PyTree
    across: np.ndarray
    order: Any  # picks the points to draw, from left to right
    style: dict[str, str]


def _curve(data: Data, place: int, points: Points) -> _Curve:
    columns = per_observation(data.x, points.y.shape)
    leaves, treedef = jax.tree.flatten(data.x)
    across = columns.pop(place)
    if any(map(varies, columns.values())):  # those are known only at the observations
        known, order = across[points.shown], np.argsort(across, kind="stable")
        between = (known.min() < across) & (across < known.max())
        # A row without an observation, such as a dose, breaks the line.
        order = order[(points.shown | between & ~np.isin(across, known))[order]]
        across = np.where(points.shown, across, np.nan)
        single = len(np.unique(known)) == len(known)
        style = {"marker": "_"} | ({} if single else {"linestyle": "none"})
        return _Curve(without_gaps(points.only_shown(data)).x, across, order, style)
    grid = _grid(across[np.isfinite(across)], across[points.shown].max())
    leaves[place] = grid
    for i, column in columns.items():
        leaves[i] = np.resize(column[points.shown], len(grid))
    return _Curve(treedef.unflatten(leaves), grid, slice(None), {})


_prediction = compiled(with_float_x, uses=with_float_x)


def _own_curve(model: Model, x: PyTree, fit: Fit, index: Any, params: PyTree) -> Any:
    return with_float_x(model, x, fit._individual(params, index))


def _draw_curve(
    ax: "Axes", model: Model, curve: _Curve, fit: Fit, index: int, level: float
) -> None:
    picked = lambda a: np.broadcast_to(a, curve.across.shape)[curve.order]
    across = picked(curve.across)
    style: dict[str, Any] = {"color": SOLVED, **curve.style}
    if isinstance(fit, MixedFit):
        lines = [("individual", fit._individual(fit.value, index), "-")]
        for label, params, dashes in [*lines, ("population", fit.value, "--")]:
            found = picked(_prediction(model, curve.x, params))
            dashed: dict[str, Any] = {"linestyle": dashes, **style}
            ax.plot(across, found, label=label, **dashed)
        return
    own = eqx.Partial(_own_curve, model, curve.x, fit, np.asarray(index))
    value, error = map(picked, fit.derive(own)[:2])
    ax.plot(across, value, **style)
    if np.isfinite(fit.covariance).all():
        margin = float(fit._width(level)) * error
        band = (
            ax.vlines if "linestyle" in style else partial(ax.fill_between, linewidth=0)
        )
        band(across, value - margin, value + margin, color=SOLVED, alpha=0.25)


@partial(compiled, uses=lambda data, fit, params: call_functions(data, params))
def _noise(data: Data, fit: Fit, params: PyTree) -> Any:
    data = without_gaps(data)
    layout = Layout.of(predicted := predict(data, params))
    size = noise_size(fit, data, params, layout, layout.flatten(predicted))
    return size if data.factor is None else size * (data.factor**2).sum(1) ** 0.5


def _draw(
    ax: "Axes", data: Data, place: int, fit: Fit, index: int, level: float
) -> None:
    across, points = np.asarray(jax.tree.leaves(data.x)[place]), Points.of(data)
    points = points._replace(shown=points.shown & np.isfinite(across))
    points.draw(ax, across, points.y, color="black", zorder=3)
    if not points.shown.any():
        ax.set(xticks=[], yticks=[])
    elif fit.success:
        _draw_curve(ax, data.model, _curve(data, place, points), fit, index, level)
        if any(x is not None for x in (data.sigma, data.sigma_of, data.covariance)):
            params = fit._individual(fit.value, index)
            sd = np.asarray(_noise(points.only_shown(data), fit, params))
            exact = points.shown & ~points.below & ~points.above
            ends = (points.y - sd)[exact], (points.y + sd)[exact]
            ax.vlines(across[exact], *ends, color="black", linewidth=0.5)


def _row(data: Data, index: int) -> Data:
    """One individual's. A leaf of `x` is shared unless it has a row for each."""
    shape, (leaves, treedef) = np.shape(data.y), jax.tree.flatten(data.x)
    columns = per_observation(data.x, shape)
    own = lambda x: np.asarray(x)[index] if np.shape(x)[:1] == shape[:1] else x
    x = [columns[i][index] if i in columns else own(x) for i, x in enumerate(leaves)]
    lists = {k: [np.broadcast_to(x[0], shape)[index]] for k, x in data.lists.items()}
    y = np.asarray(data.y)[index]
    return dataclasses.replace(data, x=treedef.unflatten(x), y=y, **lists)


def _set_logarithmic(ax: "Axes", across: np.ndarray) -> None:
    """A zero, such as a control's dose, stays in view."""
    sizes = np.abs(across[across != 0])
    if (across > 0).all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=sizes.min() if len(sizes) else 1)


def _remark(fit: Fit) -> str:
    if not fit.success:
        return RESULT_NAMES[int(to_code(fit.result))]
    return "" if np.isfinite(fit.covariance).all() else "infinite stderr"


def _chosen(fit: Fit, y: np.ndarray, individuals: Any, labels: Any) -> dict[int, str]:
    """The title of each panel."""
    batch, together = np.shape(fit.success), fit._individuals is not None
    if together and batch:
        raise ValueError("`fit` is a batch of populations. Pick one, as in `fit[0]`.")
    rows = (fit._individuals,) if together else batch
    if y.ndim > 2 or y.shape[:-1] != rows:
        raise ValueError(
            "`y` must be a real vector, or for many individuals a row for each, but it "
            f"has shape {y.shape} and the individuals have shape {rows}."
        )
    count = len(y) if rows else 1
    names = list(range(count)) if rows else [""]
    if labels is not None:
        names = [labels] if isinstance(labels, str) else list(labels)
    if len(names) != count:
        raise ValueError(
            f"`labels` must name all {count} individuals, but has {len(names)}."
        )
    chosen = range(count)[:MOST_PANELS] if individuals is None else individuals
    if not len(chosen) or not all(-count <= i < count for i in chosen):
        raise ValueError(
            f"`individuals` must pick some of {count} fits, but is {list(chosen)}."
        )
    return {int(i): str(names[i]) for i in chosen}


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
    along: str | int | None = None,
    labels: Sequence[Any] | None = None,
    log_x: bool = False,
    sigma: PyTree = None,
    below: ArrayLike | None = None,
    above: ArrayLike | None = None,
) -> "Figure":
    """Draw data, the fitted curve and its confidence band, and return the figure.

    The band is pointwise, and is for the curve, not for new observations. A failed fit
    shows its data and the name of the failure. A `MixedFit` has no band: it shows the
    individual's prediction, and dashed the population's. If other entries of `x` vary
    too, the model is known at the observations only, and is marked there.

    Args:
        model: As given to the fit.
        x: As given to the fit. In a batch, a leaf is shared or has a row for each
            individual.
        y: Real observations: a vector, or for a batch a row for each individual.
        fit: From `curve_fit`, one `jax.vmap` of it, `global_fit`, `mixed_fit` or
            `fit_individuals`.
        mask: True where `y` is observed. NaN is never drawn.
        level: The band's confidence level.
        individuals: Which of a batch to draw, a panel each; the first 12 if `None`.
        axes: Matplotlib axes to draw on, one for each panel, instead of a new figure.
        along: The key or index of the entry of `x` on the horizontal axis. It is needed
            if several vary along the observations.
        labels: A title for each individual, such as the keys from `group`.
        log_x: Make that axis logarithmic.
        sigma: As given to the fit. Each point then has a bar of one standard deviation.
        below: As given to the fit. Such a point is a triangle at its limit.
        above: Likewise.
    """
    check_concrete(fit, "plot.fits")
    if not isinstance(fit, Fit):
        raise TypeError("`fit` must be a `Fit`, but is a plain `Solution`.")
    level = checked_level(level)
    data = checked_data(model, x, y, sigma, mask, below, above)
    if sigma is not None:
        fit._noise.check_prediction(sigma)
    points = Points.of(data)
    titles, shape = _chosen(fit, points.y, individuals, labels), points.y.shape
    place = required(data.x, shape, along)
    across = per_observation(data.x, shape)[place][points.shown]
    figure, panels = panels_for(axes, len(titles))
    for ax, (i, title) in zip(panels, titles.items(), strict=True):
        one = fit[i] if np.ndim(fit.success) else fit
        if log_x:
            _set_logarithmic(ax, across[np.isfinite(across)])
        _draw(ax, _row(data, i) if len(shape) > 1 else data, place, one, i, level)
        title = ": ".join(filter(None, [title, remark := _remark(one)]))
        colour = FAILED if remark else "black"
        ax.set_title(title, color=colour, fontsize="medium", **PLAIN)
        if name := names_in(data.x)[place]:
            ax.set_xlabel(name, **PLAIN)
    if panels[0].get_legend_handles_labels()[1]:
        panels[0].legend(fontsize="small")
    return figure
