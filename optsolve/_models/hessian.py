"""The quadratic model of an objective, from its exact Hessian."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.direct import Factors
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    largest,
    mask,
    matmul,
    matvec,
    norm,
    tiny,
    vecmat,
)
from optsolve._models.model import Linearisation, Model, without_zeros
from optsolve._problem.problem import Point

Matrix = Float[Array, "n n"]

_SECULAR_STEPS = 8  # Newton's method on the secular equation needs two or three
# Of an unknown, as a share of what its coupling to others suggests.
_LEAST_LENGTH = 0.01


class _Spectral(Factors):
    vectors: Matrix
    inverses: Vector

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        return matvec(self.vectors, self.inverses * vecmat(vector, self.vectors))


class _Curvature(NamedTuple):
    """All in the free unknowns, times `scale`."""

    scale: Vector
    hessian: Matrix
    gradient: Vector
    values: Vector  # the eigenvalues, least first
    vectors: Matrix
    rounding: Vector  # of the gradient


def _lengths(hessian: Matrix) -> Vector:
    """Square roots of the diagonal, raised where a row's other entries dwarf it."""
    hessian = jnp.abs(lax.stop_gradient(hessian))
    own = jnp.sqrt(jnp.diagonal(hessian))
    coupled = jnp.sqrt(own * divide(hessian, own[None]).max(1))
    return jnp.maximum(own, _LEAST_LENGTH * coupled)


def _curvatures(data: _Curvature, epsilon: float) -> tuple[Vector, Vector]:
    """The eigenvalues, and their rounding errors.

    As Rayleigh quotients `v . H v`, small ones are not swamped by the largest's error.
    """
    hessian, vectors = lax.stop_gradient(data.hessian), data.vectors
    quotients = lambda h, v: (v * matmul(h, v)).sum(0)
    sizes = quotients(jnp.abs(hessian), jnp.abs(vectors)) + epsilon * largest(
        data.values
    )
    rounding = FEW_ROUNDINGS * epsilon * len(vectors) * sizes
    return quotients(hessian, vectors), rounding + tiny(sizes.dtype)


class HessianModel(Model):
    """Decreases are in the objective's units."""

    of_residuals: ClassVar[bool] = False

    def _step(self, data: _Curvature, shift: Any, inverses: Vector) -> Vector:
        matrix = data.hessian + shift * jnp.eye(len(inverses), dtype=inverses.dtype)
        return -self.solve(matrix, _Spectral(data.vectors, inverses), data.gradient)

    def _newton(self, data: _Curvature) -> tuple[Vector, Scalar, Flag, Flag]:
        """The step, its decrease, if this is a saddle, and if a direction is flat."""
        epsilon = self.problem.epsilon
        values, least = _curvatures(data, epsilon)
        parts = lax.stop_gradient(vecmat(data.gradient, data.vectors))
        noise = vecmat(data.rounding, jnp.abs(data.vectors)) + epsilon * norm(parts)
        straight = values <= least
        flat = straight & (jnp.abs(parts) <= FEW_ROUNDINGS * noise)
        step = self._step(data, 0, jnp.where(flat, 0, 1 / jnp.maximum(values, least)))
        saddle = data.values[0] < -(epsilon**0.5) * largest(values)
        overflowed = (step == 0).all() & (~flat & (parts != 0)).any()
        decrease = jnp.abs(dot(data.gradient, step)) / 2
        # Along a slope with no curvature, the model's minimum is infinitely far.
        endless = saddle | overflowed | (straight & ~flat).any()
        return (
            jnp.where(endless, jnp.inf, step / data.scale),
            jnp.where(saddle | overflowed, jnp.inf, decrease),
            saddle,
            flat.any(),
        )

    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        problem, (y, value, gradient) = self.problem, point
        assert gradient is not None
        hessian, free = problem.hessian(y), problem.free(y, gradient)
        finite = all_finite(hessian) & all_finite(gradient)
        hessian = jnp.where(
            finite if free is None else finite & free[:, None] & free[None], hessian, 0
        )
        lengths = _lengths(hessian)
        lengths = (
            lengths if previous is None else jnp.maximum(lengths, previous.lengths)
        )
        scale = without_zeros(lengths)
        scaled = hessian / scale[:, None] / scale[None]
        data = _Curvature(
            scale,
            scaled,
            mask(free, gradient) / scale,
            *jnp.linalg.eigh(lax.stop_gradient(scaled)),
            rounding=lax.stop_gradient(
                matvec(jnp.abs(hessian), problem.spacing(y)) / scale
            ),
        )
        newton, decrement, saddle, flat = self._newton(data)
        # A slope that is called flat may be several times the rounding error.
        hidden = jnp.where(flat, FEW_ROUNDINGS**2 * data.rounding, data.rounding)
        return Linearisation(
            y,
            value,
            newton=mask(free, newton),
            decrement=decrement,
            finite=finite,
            solved=value == 0
            if problem.seeks_zero
            else (data.gradient == 0).all() & ~saddle,
            data=data._replace(rounding=hidden),
            gradient=gradient,
            lengths=lengths,
            noise=FEW_ROUNDINGS * problem.epsilon * jnp.abs(value),
            constant=jnp.asarray(False),
        )

    def restricted_step(self, here: Linearisation, radius: Scalar) -> Vector:
        """The model's minimum within the radius (Nocedal and Wright, section 4.3)."""
        data: _Curvature = here.data
        parts = lax.stop_gradient(vecmat(data.gradient, data.vectors)) / radius
        lowest = jnp.minimum(data.values[0], 0)
        gaps = data.values - lowest

        def improve(_: Any, extra: Scalar) -> Scalar:
            # Newton's method on the reciprocal length climbs to its root from below.
            step = divide(parts, gaps + extra)
            length = norm(step)
            rate = dot(step, divide(step, gaps + extra))
            return jnp.maximum(extra + divide((length - 1) * length**2, rate), extra)

        below = jnp.maximum((jnp.abs(parts) - gaps).max(), 0)
        extra = lax.fori_loop(0, _SECULAR_STEPS, improve, below)
        step = self._step(data, extra - lowest, divide(1, gaps + extra)) / radius
        # The hard case: with no slope along the most negative curvature, go that way.
        room = 1 - lax.stop_gradient(dot(step, step))
        hard = (lowest < 0) & (room > 0.01)
        step += jnp.sqrt(jnp.where(hard, room, 0)) * data.vectors[:, 0]
        return mask(
            self.problem.free(here.y, here.gradient), step * (radius / data.scale)
        )

    def merit(self, point: Point) -> Scalar:
        return point.value

    def decrease(self, here: Linearisation, merit: Scalar) -> Scalar:
        return here.merit - merit

    def slope(self, at: Linearisation, step: Vector, base: Linearisation) -> Scalar:
        return -dot(at.gradient, step)

    def image(self, here: Linearisation, step: Vector) -> Vector:
        return matvec(here.data.hessian, here.data.scale * step)

    def predict(self, here: Linearisation, step: Vector) -> tuple[Scalar, Scalar]:
        slope = self.slope(here, step, here)
        return slope - dot(here.data.scale * step, self.image(here, step)) / 2, slope

    def distance(self, here: Linearisation, scale: Vector) -> Scalar:
        return jnp.sqrt(here.decrement)

    def region_lengths(self, here: Linearisation, before: Vector) -> Vector:
        return here.lengths

    def first_radius(self, here: Linearisation, scale: Vector) -> Scalar:
        radius = jnp.maximum(norm(scale * here.y) / 2, norm(here.data.gradient))
        return jnp.where(radius > 0, radius, norm(scale))
