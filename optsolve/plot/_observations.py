"""The data of a plot, and how they are marked."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import numpy as np

from optsolve._fits.data import Data

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Points(NamedTuple):
    """Arrays like `y`."""

    y: np.ndarray
    shown: np.ndarray
    below: np.ndarray
    above: np.ndarray

    @classmethod
    def of(cls, data: Data) -> "Points":
        if not eqx.is_array(data.y) or np.iscomplexobj(data.y) or not data.y.ndim:
            raise ValueError(
                f"`y` must be one real array, but is {eqx.tree_pformat(data.y)}."
            )
        y = np.asarray(data.y)
        flags = lambda x, default: np.broadcast_to(x[0] if x else default, y.shape)
        shown = np.isfinite(y) & flags(data.mask, True)
        return cls(y, shown, flags(data.below, False), flags(data.above, False))

    def only_shown(self, data: Data) -> Data:
        return dataclasses.replace(data, mask=[self.shown])

    def at(self, index: Any) -> "Points":
        return Points(*(x[index] for x in self))

    def draw(self, ax: "Axes", across: Any, up: Any, **style: Any) -> None:
        """A censored one is a hollow triangle that points to where its value lies."""
        exact = self.shown & ~self.below & ~self.above
        ax.plot(across[exact], up[exact], "o", markersize=3, **style)
        for censored, marker in (self.below, "v"), (self.above, "^"):
            if (chosen := censored & self.shown).any():
                hollow = {"markerfacecolor": "none", "markersize": 4}
                ax.plot(across[chosen], up[chosen], marker, **hollow, **style)
