"""Local models for the trust-region loop, and what the models of `|r|` share."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from optsolve._batching.control import when
from optsolve._iteration.convergence import faintness, has_run_away, is_flat
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    largest,
    mask,
    norm,
    tiny,
)
from optsolve._problem.problem import Point, Problem


class Model(NamedTuple):
    """What is known at an accepted point. Before the first, it is all zeros."""

    y: Vector
    level: Scalar  # `|r|`, or a minimiser's objective
    gradient: Vector  # of `level`
    newton: Vector  # the undamped step, which is also the estimated error
    decrement: Scalar  # the decrease predicted for it
    lengths: Vector  # of the Jacobian's columns
    scale: Vector  # the trust region is a ball in `scale * step`
    noise: Scalar  # the rounding error of a decrease
    solved: Flag  # whether every residual is at its rounding level
    finite: Flag
    data: Any


def unit_residual(point: Point, level: Scalar) -> Float[Array, " m"]:
    return point.value * (1 / jnp.where(level > 0, level, 1))


def longest_so_far(lengths: Vector, previous: Model | None) -> tuple[Vector, Vector]:
    """The running maximum of the lengths (Moré, 1978), and it with no zeros."""
    if previous is not None:
        lengths = jnp.maximum(lengths, previous.lengths)
    longest = lengths.max()
    return lengths, jnp.where(lengths > 0, lengths, jnp.where(longest > 0, longest, 1))


def _scale_by_size(y: Vector, level: Scalar, lengths: Vector) -> Vector:
    """Measure each unknown against its size at the start.

    Far from a root, scaling by the Jacobian lets the unknowns that matter least take
    wild steps. One that starts near zero is given the distance it would have to move.
    """
    needed, most = divide(level, lengths, jnp.inf), largest(y)
    sizes = jnp.maximum(
        jnp.abs(y), jnp.minimum(needed, jnp.where(most > 0, most, jnp.inf))
    )
    sizes = jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 1)
    effect = (lengths * sizes).max()
    return jnp.where(effect > 0, effect, 1) / sizes


class Modeller(eqx.Module):
    """Builds models. Here a decrease is that of `|r|^2`, as a share of it."""

    problem: Problem

    @abc.abstractmethod
    def linearise(self, point: Point, previous: Model | None) -> Model: ...

    @abc.abstractmethod
    def image(self, model: Model, step: Vector) -> Float[Array, " k"]:
        """A vector as long as `J step`."""

    def reuse(self, point: Point, previous: Model) -> Model:
        """The model at `point` without a new Jacobian."""
        return self.linearise(point, previous)

    def damped(self, model: Model, damping: Scalar) -> tuple[Vector, Scalar]:
        """The minimiser of `|r + J s|^2 + damping |scale s|^2`, and the relative rate
        at which more damping shortens it."""
        raise TypeError(f"`{type(self).__name__}` has no damped step.")

    @property
    def seeks_zero(self) -> bool:
        """Whether `level` is a residual norm that has to vanish."""
        return self.problem.seeks_zero

    def level(self, point: Point) -> Scalar:
        return norm(point.value)

    def decrease(self, model: Model, level: Scalar) -> Scalar:
        share = level / model.level
        return (1 - share) * (1 + share)

    def slope(self, model: Model, step: Vector, base: Model) -> Scalar:
        """The rate of decrease along `step` at `model`, in the units of `base`."""
        rate = dot(model.gradient, step) / base.level
        return -2 * rate * (model.level / base.level)

    def predict(self, model: Model, step: Vector) -> tuple[Scalar, Scalar]:
        """The predicted decrease, without subtracting costs, and its linear part."""
        slope = self.slope(model, step, model)
        image = self.image(model, step) / model.level
        return slope - dot(image, image), slope

    def distance(self, model: Model) -> Scalar:
        """A measure of the error that, unlike `decrement`, compares between points."""
        if self.seeks_zero:
            return largest(model.scale * model.newton)
        return jnp.sqrt(jnp.abs(model.decrement)) * model.level

    def faint(self, model: Model, first_level: Scalar) -> Scalar:
        """The decrease below which values may be noise."""
        return faintness(self.problem) + model.noise

    def first_radius(self, model: Model) -> Scalar:
        """As far as `y` is from zero, or as a well-conditioned step would need."""
        # For a root, `scale` follows sums down the columns, which exceed their lengths.
        needed = model.level * (len(model.y) ** 0.5 if self.seeks_zero else 1)
        return jnp.maximum(norm(model.scale * model.y), needed)

    def is_extreme(self, model: Model) -> Flag:
        """Whether `has_diverged` is worth asking."""
        vanishing = model.level < tiny(model.y.dtype) / self.problem.epsilon
        return vanishing | has_run_away(model.y)

    def has_diverged(self, model: Model) -> Flag:
        """Running away, or about to take an underflow for a root, as with `exp(y)`."""
        long = largest(model.newton) > faintness(self.problem) * largest(model.y)
        return self.is_extreme(model) & long & (dot(model.newton, model.y) > 0)

    def is_blind(self, model: Model) -> Flag:
        """Whether no unknown has any effect, as on a plateau of underflow."""
        return (model.gradient == 0).all()

    def is_stationary(self, model: Model) -> Flag:
        """The looser test, for when no more progress is possible."""
        free = self.problem.free(model.y, model.gradient)
        length = jnp.maximum(jnp.abs(model.y), model.level / model.scale)
        flat = is_flat(self.problem, model.level, mask(free, model.gradient), length)
        return flat | (model.decrement <= faintness(self.problem) ** 2 + model.noise)

    def is_root(self, model: Model, loose: Vector, first_level: Scalar) -> Flag:
        """The looser test. A short correction alone is also seen next to a pole."""
        fell = self.problem.epsilon**0.5 * first_level + dot(model.lengths, loose)
        close = (jnp.abs(model.newton) <= loose).all()
        return close & (model.decrement > 0.5) & (model.level <= fell)

    def build(
        self,
        point: Point,
        previous: Model | None,
        level: Scalar,
        rounding: Float[Array, " m"],
        gradient: Vector,
        lengths: Vector,
        **fields: Any,
    ) -> Model:
        """`rounding` is each residual's rounding level, `|J| spacing(y)`."""
        rounding, lengths, y = lax.stop_gradient((rounding, lengths, point.y))
        if self.problem.kind == "fixed_point":
            rounding = rounding + self.problem.spacing(y)
        finite = all_finite(gradient + lengths + level)
        per_level = 1 / jnp.where(level > 0, level, 1)
        weights = jnp.abs(lax.stop_gradient(point.value)) * per_level
        noise = 4 * (self.problem.epsilon + dot(weights, rounding) * per_level)
        if not self.seeks_zero:
            lengths, scale = longest_so_far(lengths, previous)
        elif previous is None:
            scale = _scale_by_size(y, level, lengths)
        else:
            first = previous.scale[0] == 0
            scale = when(
                first, lambda: _scale_by_size(y, level, lengths), previous.scale
            )
        solved = (jnp.abs(point.value) <= rounding).all()
        return Model(
            y=point.y,
            level=level,
            gradient=gradient,
            lengths=lengths,
            scale=scale,
            noise=noise,
            solved=solved,
            finite=finite,
            **fields,
        )
