"""`plot.convergence`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optsolve._solution import Solution, check_concrete
from optsolve.plot._figure import FAILED, SOLVED, panels_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CURVES = 200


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
    groups = [(solved, SOLVED, "successful"), (~solved, FAILED, "failed")]
    figure, panels = panels_for(axes, 2)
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
