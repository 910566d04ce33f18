"""What holds at a solution: the residual that is zero, and which unknowns are free.

The verdict, the implicit derivative and the covariance all read the same `Optimality`.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from optsolve._linear.vectors import Scalar, Vector, divide, dot, norm

Kind = Literal["root", "fixed_point", "least_squares", "minimum"]
Mask = Bool[Array, " n"]
Output = Float[Array, " m"]


class Box(eqx.Module):
    """Bounds on each unknown."""

    lower: Vector
    upper: Vector
    may_freeze: bool = eqx.field(static=True)  # whether `lower == upper` is possible

    @property
    def frozen(self) -> Mask:
        return self.lower == self.upper

    @property
    def widths(self) -> Vector:
        """Infinite for a frozen unknown too, since no step is measured against it."""
        return jnp.where(self.frozen, jnp.inf, self.upper - self.lower)

    def project(self, y: Vector) -> Vector:
        y = jnp.where(y < self.lower, self.lower, y)
        return jnp.where(y > self.upper, self.upper, y)

    def blocks(self, y: Vector, step: Vector) -> Mask:
        """The unknowns that are on a bound, and that `step` would take across it."""
        return (y <= self.lower) & (step < 0) | (y >= self.upper) & (step > 0)

    def truncated(self, y: Vector, step: Vector) -> Vector:
        """`y + step`, cut short at the first bound that it meets on the way."""
        ahead = jnp.where(step > 0, self.upper, self.lower)
        shares = jnp.where(ahead == y, jnp.inf, divide(ahead - y, step, jnp.inf))
        share = lax.stop_gradient(jnp.minimum(jnp.abs(shares).min(), 1))
        return self.project(
            jnp.where(jnp.abs(shares) <= share, ahead, y + share * step)
        )

    def active(self, y: Vector, gradient: Vector) -> tuple[Mask, Mask]:
        """The lower and the upper bounds that `y` is on, and is not drawn away from."""
        return (y <= self.lower) & ~(gradient < 0), (y >= self.upper) & ~(gradient > 0)

    def free(self, y: Vector, gradient: Vector) -> Mask:
        """The unknowns that a step may move: those that no bound is pushing on."""
        at_lower, at_upper = self.active(y, gradient)
        return ~((at_lower | at_upper) & (gradient != 0) | self.frozen)


class Optimality(eqx.Module):
    """Its methods take the problem's flat output, or the function that gives it."""

    box: Box | None
    kind: eqx.AbstractClassVar[Kind]
    seeks_zero: ClassVar[bool] = False  # whether the output itself must vanish

    @abc.abstractmethod
    def condition(self, function: Callable[[Vector], Output], y: Vector) -> Array:
        """What is zero at a solution, in the free unknowns."""

    @abc.abstractmethod
    def active(
        self, y: Vector, condition: Callable[[], Array]
    ) -> tuple[Mask, Mask] | None:
        """The lower and upper bounds that hold a solution, or `None` if none can."""

    def objective(self, output: Output) -> Scalar:
        return dot(output, output) / 2

    def objective_gradient(self, output: Output) -> Output:
        return output

    def merit(self, output: Output) -> Scalar:
        """Orders points as `objective` does, without overflow."""
        return norm(output)

    def rounding(self, through_jacobian: Any, spacing: Any) -> Output:
        """The output's rounding error, given that of `y` and its image under `|J|`."""
        return through_jacobian


class Root(Optimality):
    """`fn(y) = 0`."""

    kind: ClassVar[Kind] = "root"
    seeks_zero: ClassVar[bool] = True

    def condition(self, function: Callable[[Vector], Output], y: Vector) -> Array:
        return function(y)

    def active(
        self, y: Vector, condition: Callable[[], Array]
    ) -> tuple[Mask, Mask] | None:
        # A root that happens to lie on a bound is not held there.
        if self.box is None or not self.box.may_freeze:
            return None
        return self.box.frozen, self.box.frozen


class FixedPoint(Root):
    """The root of `fn(y) - y`."""

    kind: ClassVar[Kind] = "fixed_point"

    def rounding(self, through_jacobian: Any, spacing: Any) -> Output:
        return through_jacobian + spacing  # the subtraction's


class LeastSquares(Optimality):
    """`J^T r = 0`: the gradient of half the sum of squares vanishes."""

    kind: ClassVar[Kind] = "least_squares"

    def condition(self, function: Callable[[Vector], Output], y: Vector) -> Array:
        return jax.grad(lambda y: self.objective(function(y)))(y)

    def active(
        self, y: Vector, condition: Callable[[], Array]
    ) -> tuple[Mask, Mask] | None:
        return None if self.box is None else self.box.active(y, condition())


class Minimum(LeastSquares):
    """The gradient of the one output vanishes."""

    kind: ClassVar[Kind] = "minimum"

    def objective(self, output: Output) -> Scalar:
        return output[0]

    def objective_gradient(self, output: Output) -> Output:
        return jnp.ones_like(output)

    def merit(self, output: Output) -> Scalar:
        return output[0]


OPTIMALITIES = {c.kind: c for c in (Root, FixedPoint, LeastSquares, Minimum)}
