"""General constraints, and the KKT conditions as an `Optimality`."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from optsolve._jax.closure import Closure
from optsolve._linear.vectors import Vector
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Mask, Minimum

Rows = Float[Array, " m"]


class Constraints(eqx.Module):
    """`lower <= values <= upper`, where `function(y)` is `(values, [])`."""

    function: Closure
    lower: Rows
    upper: Rows
    layout: Layout = eqx.field(static=True)  # of the values, as the user returns them

    def gaps(self, values: Rows, side: Int[Array, " m"]) -> Rows:
        """How far each value is above the limit that `side` names, if it names one."""
        return jnp.where(
            side == 0, 0, values - jnp.where(side < 0, self.lower, self.upper)
        )


class KKT(Minimum):
    """The Lagrangian is stationary, in the unknowns and the duals together.

    That is a saddle, but its conditions and its derivatives are those of a minimum.
    Where constraints and bounds are dependent, only the solver knows an independent
    set of them, so it says which are held.
    """

    side: Int[Array, " n"]  # negative at a lower bound, and positive at an upper one

    def active(self, y: Vector, condition: Callable[[], Array]) -> tuple[Mask, Mask]:
        return self.side < 0, self.side > 0
