"""How large an error in `y` is allowed: by the user, and by rounding."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    MANY_ROUNDINGS,
    Scalar,
    Vector,
    largest,
    tiny,
)
from optsolve._problem.problem import Problem


class Tolerance(eqx.Module):
    """`typical`, below, is the largest that each unknown has been."""

    rtol: Any
    atol: Any
    problem: Problem
    norm: Callable[[Any], Scalar] | None = eqx.field(static=True)

    def at(self, y: Vector) -> Vector:
        allowed = self.atol + self.rtol * self.problem.layout.magnitude(y)
        return lax.stop_gradient(allowed + tiny(y.dtype))

    def error(self, correction: Vector, y: Vector) -> Scalar:
        """The size of `correction`, in tolerances."""
        scaled = lax.stop_gradient(correction) / self.at(y)
        if self.norm is None:
            return largest(scaled)
        size = self.norm(self.problem.layout.unflatten(scaled))
        return jnp.asarray(size).astype(y.dtype)

    def rounding(self, y: Vector, typical: Vector) -> Vector:
        """How far rounding alone moves the unknowns."""
        own = FEW_ROUNDINGS * self.problem.spacing(y)
        return lax.stop_gradient(own + self.problem.epsilons * typical)

    def borrowed_size(self, typical: Vector) -> Vector:
        """A guess at `floor`'s `others`, for a method without a Jacobian.

        It depends on units, so it is only for an unknown that has none of its own: one
        that began at zero and has moved no further than rounding could take it.
        """
        most = largest(typical)
        unmoved = typical <= MANY_ROUNDINGS * self.problem.epsilon * most
        return jnp.where((self.atol == 0) & unmoved, most, 0)

    def floor(self, y: Vector, typical: Vector, others: Any = 0) -> Vector:
        """The error that rounding can explain: half the digits, as at a double root.

        An unknown that should be zero is moved by the rounding of the others. `others`
        is their size in its own units.
        """
        epsilons = self.problem.epsilons
        half = FEW_ROUNDINGS * epsilons**0.5 * self.problem.layout.magnitude(y)
        near_zero = epsilons**0.75 * typical + FEW_ROUNDINGS**2 * epsilons * (
            typical + others
        )
        return lax.stop_gradient(self.at(y) + half + near_zero)
