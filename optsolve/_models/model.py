"""What is known of the problem near one point: a value, a gradient, or a quadratic."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.direct import Factors
from optsolve._linear.lu import LUFactors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    divide,
    dot,
    largest,
    norm,
    vecmat,
)
from optsolve._problem.problem import Evaluation, Problem
from optsolve._problem.tolerance import Tolerance, noise_share

# With fewer degrees of freedom than this a standard error is itself in doubt.
_FEW_DEGREES = 16
# A step of this many standard errors changes no conclusion drawn from a fit.
UNIMPORTANT = 0.25
# An unknown that has little effect would leap from bound to bound, onto a plateau. So
# until a step is known to be safe it goes this share of the way, and the unknown's
# scale keeps this share of what it was before.
_OF_WIDTH, _REMEMBERED = 0.1, 0.5

Derivative = Literal["gradient", "jacobian"] | None


class Local(NamedTuple):
    """A model at one point. It leaves as `None` what it does not know."""

    y: Vector
    merit: Scalar  # `|r|` or the objective; infinite if anything here is not finite
    gradient: Any = None  # of `merit`
    newton: Any = None  # the step to the model's solution, and so the estimated error
    decrement: Any = None  # the decrease that is predicted for that step
    lengths: Any = None  # of the Jacobian's columns
    data: Any = None  # the model's own

    @property
    def finite(self) -> Flag:
        return self.merit < jnp.inf


def finite_or_worst(merit: Scalar, *others: Array) -> Scalar:
    """`merit`, or infinity unless it and all of `others` are finite."""
    # Zero times a finite number is zero, so this sum cannot overflow.
    spoilt = 0 * merit + sum(0 * lax.stop_gradient(x) for x in others)
    return jnp.where(jnp.isnan(spoilt).any(), jnp.inf, lax.stop_gradient(merit))


def without_zeros(lengths: Vector) -> Vector:
    """Column lengths as a scale. An unknown with no effect is kept from moving far."""
    longest = largest(lengths)
    return jnp.where(lengths > 0, lengths, jnp.where(longest > 0, longest, 1))


def _degrees(problem: Problem) -> int:
    return max(problem.outputs - problem.size, _FEW_DEGREES)


def standard_errors(problem: Problem, decrement: Scalar) -> Scalar:
    """The length, in a fit's errors, of a step that removes this share of `|r|^2`."""
    return jnp.sqrt(jnp.maximum(decrement, 0) * _degrees(problem))


class Model(eqx.Module):
    """The value alone."""

    of_residuals: ClassVar[bool] = False  # whether a method reads more than the merit

    problem: Problem
    # Whether derivatives flow through the steps, as they do for the unrolled adjoint.
    differentiable: bool = eqx.field(static=True, default=False, kw_only=True)

    @property
    def derivative(self) -> Derivative:
        """What each evaluation should come with."""
        return None

    def evaluate(self, y: Vector, answer: Flag) -> Evaluation:
        """`answer` says that `y` is as good as the answer, if that is certified."""
        return self.problem.evaluate(y, self.derivative)

    def blank(self, y: Vector) -> Evaluation:
        return self.problem.blank(y, self.derivative)

    def at(self, seen: Evaluation) -> Local:
        merit = self.problem.optimality.merit(seen.value)
        return Local(seen.y, finite_or_worst(merit, seen.y))

    def updated(self, seen: Evaluation, last: Local, wanted: Flag) -> tuple[Local, Any]:
        """`at(seen)`, and how many Jacobians it took for itself.

        Where `wanted`, a model may do with the Jacobian of `last` instead.
        """
        return self.at(seen), 0

    def exact_factors(self, here: Local) -> LUFactors | None:
        """Those of the true Jacobian at `here`, if it holds them."""

    def factor_columns(self, here: Local) -> Float[Array, "n n"] | None:
        """Columns with the same products as those of the Jacobian, if it holds them."""

    def weight(self, here: Local) -> Any:
        """What turns the gradient of `merit` into that of the objective."""
        return 1


class Unverified(Model):
    """The value, of a problem that `fn` states only in part."""


class Residual(Model):
    """Likewise, for a method that steps along the residual."""

    of_residuals: ClassVar[bool] = True


class Slope(Model):
    """The objective and its gradient. The objective of residuals is `|r|^2 / 2`."""

    through: Derivative = eqx.field(static=True, default="gradient")

    @property
    def derivative(self) -> Derivative:
        return self.through

    def at(self, seen: Evaluation) -> Local:
        gradient, objective = self.gradient_in(seen), self.problem.objective(seen.value)
        return Local(seen.y, finite_or_worst(objective, seen.y, gradient), gradient)

    def gradient_in(self, seen: Evaluation) -> Vector:
        if seen.gradient is not None:
            return seen.gradient
        if seen.jacobian is not None:
            return vecmat(seen.value, seen.jacobian)
        return self.problem.with_gradient(seen.y)[1]


class Quadratic(Model):
    """What a trust region needs. As it stands it is Gauss and Newton's `|r + J s|^2`,
    and each subclass holds `J` in its own way.

    A decrease is then a share of `|r|^2`, so that nothing overflows.
    """

    of_residuals: ClassVar[bool] = True  # otherwise `merit` is an objective

    @abc.abstractmethod
    def at(self, seen: Evaluation) -> Local: ...

    @abc.abstractmethod
    def image(self, here: Local, step: Vector) -> Float[Array, " k"]:
        """A vector as long as `J step`."""

    def step_against(self, here: Local, gradient: Vector) -> Vector:
        """The Newton step, had the gradient been this one. A guess will do."""
        return -self.weight(here) * gradient / jnp.square(without_zeros(here.lengths))

    def complete(self, here: Local) -> Local:
        """`here`, with any fields that were left out since only damping reads them."""
        return here

    def damped(
        self, here: Local, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        """The minimiser of `|r + J s|^2 + damping |scale s|^2`, and the relative rate
        at which more damping shortens it."""
        raise TypeError(f"`{type(self).__name__}` has no damped step.")

    def weight(self, here: Local) -> Any:
        return here.merit

    def error(self, tolerance: Tolerance, here: Local, correction: Vector) -> Scalar:
        return tolerance.error(correction, here.y)

    def decrease(self, here: Local, merit: Scalar) -> Scalar:
        share = merit / here.merit
        return (1 - share) * (1 + share)

    def slope(self, at: Local, step: Vector, base: Local) -> Scalar:
        """The rate of decrease along `step` at `at`, in the units of `base`."""
        return -2 * (dot(at.gradient, step) / base.merit) * (at.merit / base.merit)

    def predict(self, here: Local, step: Vector) -> tuple[Scalar, Scalar]:
        """The predicted decrease, without subtracting costs, and its linear part."""
        slope, image = self.slope(here, step, here), self.image(here, step) / here.merit
        return slope - dot(image, image), slope

    def rounding(self, here: Local) -> Scalar:
        """Of a decrease. Rounding `y` moves the residuals by up to `|J| spacing`."""
        moved = dot(here.lengths, self.problem.spacing(here.y)) / here.merit
        return FEW_ROUNDINGS * (self.problem.epsilon + moved)

    def noise(self, here: Local, first_merit: Scalar) -> Scalar:
        """The decrease that the noise of `fn` could hide."""
        return noise_share(self.problem) + self.rounding(here)

    def jump(self, noise: Scalar) -> Any:
        """The most that the cost may change by, over a step that `noise` hides."""
        return noise

    def region_scale(self, here: Local, before: Vector, fresh: Flag) -> Vector:
        """The trust region is a ball in `scale * step`."""
        if not self.problem.seeks_zero:  # as in Moré (1978), section 6
            least = jnp.where(fresh, 0, before)
            if (box := self.problem.box) is not None:
                share = here.decrement + 1 / _degrees(self.problem)
                wanted = here.merit * jnp.sqrt(share)
                bounded = jnp.fmax(
                    _REMEMBERED * least, wanted / (_OF_WIDTH * box.widths)
                )
                least = jnp.where(box.widths < jnp.inf, bounded, least)
            return jnp.maximum(here.lengths, least)
        # Far from a root that would let the unknowns that matter least take wild steps.
        # So each is measured against its size, or near zero against how far it would
        # have to move.
        most = largest(here.y)
        needed = divide(here.merit, here.lengths, jnp.inf)
        needed = jnp.where(most > 0, jnp.minimum(needed, most), needed)
        sizes = jnp.maximum(jnp.abs(here.y), needed)
        sizes = jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 1)
        return jnp.where(fresh, 1 / sizes, before)

    def first_radius(self, here: Local, scale: Vector) -> Any:
        """As far as `y` is from zero, or as a well-conditioned step would need."""
        if self.problem.seeks_zero:
            return len(scale) ** 0.5
        radius, box = jnp.maximum(norm(scale * here.y), here.merit), self.problem.box
        if box is None:
            return radius
        return jnp.minimum(radius, _OF_WIDTH * (scale * box.widths).min())

    def in_errors(self, decrease: Scalar) -> Any:
        """The length of a step with this decrease, in a fit's standard errors."""
        fits = self.of_residuals and not self.problem.seeks_zero
        return standard_errors(self.problem, decrease) if fits else jnp.inf

    def within_bounds(self, here: Local, variance: Any = None) -> tuple[Vector, Scalar]:
        """The Newton step and its decrease, less what only leaving the bounds gains.

        `variance` is that of a residual, as a share of `|r|^2`.
        """
        return here.newton, here.decrement

    def solve(
        self, operator: Any, factors: Factors, vector: Array, transposed: bool = False
    ) -> Array:
        """With a matrix or operator and its factors, differentiably if need be."""
        if not self.differentiable:
            return factors.solve(vector, transposed)
        if not isinstance(operator, lx.AbstractLinearOperator):
            operator = lx.MatrixLinearOperator(operator)
        return solve_factorised(operator, factors, vector, transposed)


class OfObjective(Quadratic):
    """A model whose `merit` is the objective, in whose units decreases are."""

    of_residuals: ClassVar[bool] = False

    def weight(self, here: Local) -> Any:
        return 1

    def decrease(self, here: Local, merit: Scalar) -> Scalar:
        return here.merit - merit

    def slope(self, at: Local, step: Vector, base: Local) -> Scalar:
        return -dot(at.gradient, step)


def unit_residual(seen: Evaluation, merit: Scalar) -> Float[Array, " m"]:
    return seen.value * (1 / jnp.where(merit > 0, merit, 1))
