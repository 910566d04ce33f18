"""How large an error in `y` is allowed: by the user, by rounding, and by noise.

No test anywhere compares `fn` with an absolute number, so multiplying it by a constant
changes no verdict.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    MANY_ROUNDINGS,
    Flag,
    Matrix,
    Scalar,
    Vector,
    divide,
    epsilon,
    largest,
    mask,
    matvec,
    tiny,
)
from optsolve._problem.problem import Problem

# An adaptive ODE solve is far noisier than rounding, but seldom more than this.
_MOST_NOISE = 1e-4


def noise_share(problem: Problem) -> float:
    """A relative change in the objective that may be the function's own noise."""
    return min(problem.epsilon ** (1 / 3), _MOST_NOISE)


def objective_noise(problem: Problem, value: Scalar, first: Scalar) -> Scalar:
    """That change itself. Using the gain since `first` keeps out an added constant."""
    size = jnp.minimum(jnp.abs(value), jnp.abs(first - value))
    rounding = MANY_ROUNDINGS * problem.epsilon * jnp.abs(value)
    return noise_share(problem) * size + rounding


def overflows_soon(x: Any) -> Flag:
    return jnp.abs(x) > float(jnp.finfo(x.dtype).max) ** 0.9


def is_far_out(y0: Vector, y: Vector) -> Flag:
    """Whether the start is lost in the second half of the digits of `y`."""
    start = jnp.where(largest(y0) > 0, largest(y0), 1)
    return epsilon(y.dtype) ** 0.5 * largest(y) > start


class Tolerance(eqx.Module):
    """`extent`, below, is the largest that each unknown has been."""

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

    def rounding(self, y: Vector, extent: Vector) -> Vector:
        """How far rounding alone moves the unknowns."""
        own = FEW_ROUNDINGS * self.problem.spacing(y)
        return lax.stop_gradient(own + self.problem.epsilons * extent)

    def sizes(self, extent: Vector, coupling: Matrix | None = None) -> Vector:
        """`extent`, but an unknown that has no size of its own borrows the largest.

        That depends on units, so it is only for one that began at zero and has moved
        no further than the rounding of the others could take it. If the rows of
        `coupling` say how that rounding reaches it, it borrows no more than they allow.
        """
        most = largest(extent)
        unmoved = extent <= MANY_ROUNDINGS * self.problem.epsilon * most
        borrowed = jnp.where(most > 0, most, 1)
        if coupling is not None:
            rows = matvec(jnp.abs(coupling), mask(~unmoved, extent))
            reached = divide(rows[:, None], jnp.abs(coupling)).max(0)
            borrowed = jnp.where(reached > 0, jnp.minimum(reached, borrowed), borrowed)
        return jnp.where((self.atol == 0) & unmoved, borrowed, extent)

    def floor(
        self, y: Vector, extent: Vector, coupling: Matrix | None = None
    ) -> Vector:
        """The error that rounding can explain: half the digits, as at a double root.

        An unknown near zero has no digits of its own, and keeps those of its size.
        """
        epsilons, size = self.problem.epsilons, self.problem.layout.magnitude(y)
        half = FEW_ROUNDINGS * epsilons**0.5 * size
        near_zero = epsilons**0.75 * self.sizes(extent, coupling)
        return lax.stop_gradient(self.at(y) + half + near_zero)
