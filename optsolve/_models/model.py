"""A local model: what a trust region needs to know of the problem near one point."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.direct import Factors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    largest,
    norm,
    tiny,
)
from optsolve._problem.problem import Point, Problem


class Linearisation(NamedTuple):
    """What is known at one point. The last fields may wait for `Model.complete`."""

    y: Vector
    merit: Scalar  # `|r|`, or a minimiser's objective
    newton: Vector  # the undamped step, which is also the estimated error
    decrement: Scalar  # the decrease predicted for it
    finite: Flag
    solved: Flag  # whether every residual is at its rounding level
    data: Any  # the model's own
    gradient: Any = None  # of `merit`
    lengths: Any = None  # of the Jacobian's columns
    noise: Any = None  # the rounding error of a decrease
    constant: Any = None  # whether no unknown has any effect, as on a plateau
    consistent: Any = True  # whether the Newton step would remove the residual
    underflowing: Any = False  # whether an equation is about to vanish by underflow

    @classmethod
    def at(
        cls, y: Vector, merit: Scalar, data: Any, gradient: Vector, lengths: Vector
    ) -> "Linearisation":
        """One that still lacks its step and its summary."""
        unknown: Any = None
        return cls(
            y, merit, unknown, unknown, unknown, unknown, data, gradient, lengths
        )


def unit_residual(point: Point, merit: Scalar) -> Float[Array, " m"]:
    return point.value * (1 / jnp.where(merit > 0, merit, 1))


def without_zeros(lengths: Vector) -> Vector:
    """Column lengths as a scale. An unknown with no effect is kept from moving far."""
    longest = lengths.max()
    return jnp.where(lengths > 0, lengths, jnp.where(longest > 0, longest, 1))


def _scale_by_size(here: Linearisation) -> Vector:
    """Measure each unknown against its own size.

    Far from a root, scaling by the Jacobian lets the unknowns that matter least take
    wild steps. One that is near zero is given the distance it would have to move.
    """
    needed, most = divide(here.merit, here.lengths, jnp.inf), largest(here.y)
    needed = jnp.minimum(needed, jnp.where(most > 0, most, jnp.inf))
    sizes = jnp.maximum(jnp.abs(here.y), needed)
    sizes = jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 1)
    effect = (here.lengths * sizes).max()
    return jnp.where(effect > 0, effect, 1) / sizes


class Model(eqx.Module):
    """The Gauss-Newton model `|r + J s|`. Each subclass holds `J` in its own way.

    A decrease is that of `|r|^2`, as a share of it, so that nothing overflows.
    """

    problem: Problem
    # Whether derivatives flow through the steps, as they do for the unrolled adjoint.
    differentiable: bool = eqx.field(static=True, default=False, kw_only=True)
    of_residuals: ClassVar[bool] = True  # otherwise `merit` is an objective

    @abc.abstractmethod
    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        """Before the first accepted point, `previous` is all zeros."""

    @abc.abstractmethod
    def image(self, here: Linearisation, step: Vector) -> Float[Array, " k"]:
        """A vector as long as `J step`."""

    @property
    def is_square(self) -> bool:
        """Whether its Newton step solves `J s = -r` as it stands."""
        return False

    def reuse(self, point: Point, previous: Linearisation) -> Linearisation:
        """The linearisation at `point`, without a new Jacobian."""
        return self.linearise(point, previous)

    def complete(self, here: Linearisation) -> Linearisation:
        """`here`, with the fields that only the safeguards read."""
        return here

    def damped(
        self, here: Linearisation, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        """The minimiser of `|r + J s|^2 + damping |scale s|^2`, and the relative rate
        at which more damping shortens it."""
        raise TypeError(f"`{type(self).__name__}` has no damped step.")

    def along_kink(self, here: Linearisation, beyond: Linearisation) -> Linearisation:
        """`here`, given that the gradient jumps to that of the nearby `beyond`."""
        return here

    def merit(self, point: Point) -> Scalar:
        return norm(point.value)

    def decrease(self, here: Linearisation, merit: Scalar) -> Scalar:
        share = merit / here.merit
        return (1 - share) * (1 + share)

    def slope(self, at: Linearisation, step: Vector, base: Linearisation) -> Scalar:
        """The rate of decrease along `step` at `at`, in the units of `base`."""
        rate = dot(at.gradient, step) / base.merit
        return -2 * rate * (at.merit / base.merit)

    def predict(self, here: Linearisation, step: Vector) -> tuple[Scalar, Scalar]:
        """The predicted decrease, without subtracting costs, and its linear part."""
        slope = self.slope(here, step, here)
        image = self.image(here, step) / here.merit
        return slope - dot(image, image), slope

    def distance(self, here: Linearisation, scale: Vector) -> Scalar:
        """A measure of the error that, unlike `decrement`, compares between points."""
        if self.problem.seeks_zero:
            return largest(scale * here.newton)
        return jnp.sqrt(jnp.abs(here.decrement)) * here.merit

    def region_lengths(self, here: Linearisation, before: Vector) -> Vector:
        """What scales the trust region. `before` is zero until there is one."""
        if self.problem.seeks_zero:
            return jnp.where(before > 0, before, _scale_by_size(here))
        return jnp.maximum(here.lengths, before)  # as in Moré (1978), section 6

    def first_radius(self, here: Linearisation, scale: Vector) -> Scalar:
        """As far as `y` is from zero, or as a well-conditioned step would need."""
        # For a root, `scale` follows sums down the columns, which exceed their lengths.
        needed = here.merit * (len(here.y) ** 0.5 if self.problem.seeks_zero else 1)
        return jnp.maximum(norm(scale * here.y), needed)

    def solve(
        self, operator: Any, factors: Factors, vector: Array, transposed: bool = False
    ) -> Array:
        """With a matrix or operator and its factors, differentiably if need be."""
        if not self.differentiable:
            return factors.solve(vector, transposed)
        if not isinstance(operator, lx.AbstractLinearOperator):
            operator = lx.MatrixLinearOperator(operator)
        return solve_factorised(operator, factors, vector, transposed)

    def rounding(self, y: Vector, multiply_abs: Callable[[Vector], Array]) -> Array:
        """Each residual's rounding level, given products with `|J|`."""
        spacing = self.problem.spacing(y)
        image = multiply_abs(spacing)
        return lax.stop_gradient(self.problem.optimality.rounding(image, spacing))

    def summarise(
        self,
        here: Linearisation,
        residual: Array,
        multiply_abs: Callable[[Vector], Array],
    ) -> Linearisation:
        """Fill in what follows from `here.gradient`, `here.lengths` and `|J|`."""
        merit, lengths, size = lax.stop_gradient(
            (here.merit, here.lengths, abs(residual))
        )
        rounding, epsilon = self.rounding(here.y, multiply_abs), self.problem.epsilon
        # Rounding moves `|r|^2` by `2 r . rounding`, at each end of a step.
        per_merit = 1 / jnp.where(merit > 0, merit, 1)
        here = here._replace(
            lengths=lengths,
            finite=all_finite(here.gradient + lengths + merit),
            solved=(size <= rounding).all(),
            noise=FEW_ROUNDINGS
            * (epsilon + dot(size * per_merit, rounding) * per_merit),
            constant=(lengths == 0).all() if here.constant is None else here.constant,
        )
        if not self.problem.seeks_zero:
            return here
        rows = multiply_abs(jnp.ones_like(here.y))
        underflowing = ((rows > 0) & (rows < tiny(rows.dtype) / epsilon)).any()
        consistent = here.decrement > 0.5
        if (
            not self.is_square
        ):  # each equation is asked, or the largest hides the others
            reach = multiply_abs(2 * jnp.abs(here.newton)) + rounding / epsilon**0.5
            consistent &= ~(size > reach).any()
        return here._replace(consistent=consistent, underflowing=underflowing)
