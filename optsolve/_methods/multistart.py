"""`Multistart`. The batch of solves is run by `_api/multistart.py`."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from optsolve._methods.auto import Auto
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._methods.method import Solver, Stage
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem


class Multistart(Solver):
    """Solves from `y0` and many other starts, as one batch, and keeps the best success.

    The best root or fixed point is that of the first start to find one, `y0` first.
    `stats["num_agreeing"]` counts the starts that reached the returned point: if it is
    1, try more. The other statistics, and the derivative, are those of the best solve.

    Args:
        solver: The local solver. If `None`, `LevenbergMarquardt()` for least squares
            without constraints, and `Auto()` otherwise.
        starts: A count, or a pytree like `y0` with a leading axis of starts. A count is
            spread over the bounds as a Sobol' sequence, by ratios between positive
            bounds that span over three decades. An unknown without two finite bounds
            starts from `y0` every time.
    """

    solver: Solver | None = None
    starts: int | PyTree = 16

    def __post_init__(self) -> None:
        if isinstance(self.starts, np.integer):
            self.starts = int(self.starts)

    def __check_init__(self) -> None:
        if not isinstance(self.solver, Solver | None):
            raise TypeError(
                "`Multistart(solver=...)` must be an optsolve solver or `None`, but "
                f"got {eqx.tree_pformat(self.solver)}. Give a count as `starts=`."
            )
        if isinstance(self.starts, bool | int | float | None) and not (
            type(self.starts) is int and self.starts > 0
        ):
            raise ValueError(
                "`Multistart(starts=...)` must be a positive integer, or a pytree like "
                f"`y0` with a leading axis, but got {self.starts!r}."
            )

    @property
    def rtol(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return None if self.solver is None else self.solver.rtol

    @property
    def atol(self) -> PyTree:  # pyright: ignore[reportIncompatibleVariableOverride]
        return None if self.solver is None else self.solver.atol

    def local(self, kind: Kind, constraints: Any = ()) -> Solver:
        default = (
            LevenbergMarquardt if kind == "least_squares" and not constraints else Auto
        )
        return default() if self.solver is None else self.solver

    def stages(self, problem: Problem) -> list[Stage]:
        raise TypeError(
            "`Multistart` must be the outermost solver: put the other one inside it."
        )
