"""A constrained problem near one point, and a guess at its multipliers there."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optsolve._linear.vectors import Flag, Matrix, Scalar, Vector, matvec, vecmat
from optsolve._programmes.path import Sides
from optsolve._programmes.program import Rows

OUTWARD = 0.01  # an unknown whose correction adds this share to it is on its way out


class FirstOrder(eqx.Module):
    """The objective and the rows `lower <= values <= upper`, to first order at `y`."""

    y: Vector
    objective: Scalar
    gradient: Vector
    values: Rows
    jacobian: Float[Array, "m n"]
    lower: Rows
    upper: Rows
    boxed: bool = eqx.field(static=True)  # whether the last `n` rows are the bounds

    @property
    def is_bound(self) -> np.ndarray:
        rows, size = self.jacobian.shape
        return np.arange(rows) >= rows - self.boxed * size

    def limits(self, side: Sides) -> Rows:
        return jnp.where(side < 0, self.lower, self.upper)

    def violation(self, values: Rows) -> Rows:
        return jnp.maximum(jnp.maximum(self.lower - values, values - self.upper), 0)

    def gaps(self, side: Sides) -> Rows:
        """Each row's distance from the limit that `side` names, or its violation."""
        held = jnp.abs(self.limits(side) - self.values)
        return jnp.where(side == 0, self.violation(self.values), held)

    def force(self, duals: Rows) -> Vector:
        """The Lagrangian's gradient."""
        return self.gradient + vecmat(duals, self.jacobian)

    def moved_by(self, change: Vector) -> Rows:
        """The most that changes of this size in the unknowns do to each row."""
        return matvec(jnp.abs(self.jacobian), change)

    @property
    def coupling(self) -> Matrix:
        """What relates the unknowns' sizes to each other."""
        return jnp.concatenate([self.jacobian, self.gradient[None]])

    @property
    def terms(self) -> Rows:
        """What the rounding in `values` is relative to."""
        return self.moved_by(jnp.abs(self.y)) + jnp.abs(self.values)


class Multipliers(NamedTuple):
    """With `y`, a guess at a KKT point, and the quadratic programme that gave it."""

    duals: Rows  # each of the sign that its side allows
    side: Sides
    hessian: Matrix  # the Lagrangian's
    step: Vector
    decrease: Scalar  # that is predicted for `step`
    is_newton: Flag  # whether `step` is the true Newton correction
    is_flat: Flag  # whether some feasible direction has no curvature
