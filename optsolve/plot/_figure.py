"""What the plots share."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optsolve._extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SOLVED, FAILED = "C0", "C3"
MOST_PANELS = 12
PLAIN: dict[str, Any] = {"parse_math": False}  # for text that holds a user's names


def panels_for(
    axes: "Axes | Sequence[Axes] | None", count: int
) -> tuple["Figure", list["Axes"]]:
    if axes is not None:
        given = list(np.ravel(np.asarray(axes, object)))
        if len(given) < count:
            raise ValueError(f"`axes` must hold {count} axes, but holds {len(given)}.")
        return given[0].figure, given[:count]
    pyplot = require("matplotlib.pyplot", "plot", "`optsolve.plot`")
    columns = count if count < 4 else math.ceil(count**0.5)
    rows = -(-count // columns)
    width, height = (4.5, 3.3) if count < 3 else (2.8, 2.2)
    figure = pyplot.figure(
        figsize=(width * columns, height * rows), layout="constrained"
    )
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
