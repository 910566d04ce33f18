"""The quadratic model of an objective, from its exact Hessian."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from optsolve._linear.direct import Factors
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Matrix,
    Scalar,
    Vector,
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
from optsolve._models.model import (
    Derivative,
    Local,
    OfObjective,
    Slope,
    finite_or_worst,
    without_zeros,
)
from optsolve._models.scoring import OfLikelihood
from optsolve._problem.differences import Curvature
from optsolve._problem.problem import Evaluation
from optsolve._problem.tolerance import objective_noise

_SECULAR_STEPS = 8  # Newton's method on the secular equation needs two or three
# Of an unknown, as a share of what its coupling to others suggests.
_LEAST_LENGTH = 0.01
# As an individual's mode crosses a kink, Laplace's approximation jumps by the logarithm
# of a ratio of conditional standard deviations. The true likelihood does not.
_LAPLACE_JUMP = 8


class _Spectral(Factors):
    vectors: Matrix
    inverses: Vector

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        return matvec(self.vectors, self.inverses * vecmat(vector, self.vectors))


class _Scaled(NamedTuple):
    """All in the free unknowns, times `scale`."""

    scale: Vector
    hessian: Matrix
    gradient: Vector
    values: Vector  # the eigenvalues, least first
    vectors: Matrix


def _lengths(hessian: Matrix) -> Vector:
    """Square roots of the diagonal, raised where a row's other entries dwarf it."""
    hessian = jnp.abs(lax.stop_gradient(hessian))
    own = jnp.sqrt(jnp.diagonal(hessian))
    coupled = jnp.sqrt(own * divide(hessian, own[None]).max(1))
    return jnp.maximum(own, _LEAST_LENGTH * coupled)


def _curvatures(data: _Scaled, epsilon: float) -> tuple[Vector, Vector]:
    """The eigenvalues, and their rounding errors.

    As Rayleigh quotients `v . H v`, small ones are not swamped by the largest's error.
    """
    hessian, vectors = lax.stop_gradient(data.hessian), data.vectors
    quotients = lambda h, v: (v * matmul(h, v)).sum(0)
    sizes = quotients(jnp.abs(hessian), jnp.abs(vectors))
    sizes += epsilon * largest(data.values)
    rounding = FEW_ROUNDINGS * epsilon * len(vectors) * sizes
    return quotients(hessian, vectors), rounding + tiny(sizes.dtype)


class HessianModel(OfObjective):
    @property
    def derivative(self) -> Derivative:
        return "gradient"

    def _step(self, data: _Scaled, shift: Any, inverses: Vector) -> Vector:
        matrix = data.hessian + shift * jnp.eye(len(inverses), dtype=inverses.dtype)
        return -self.solve(matrix, _Spectral(data.vectors, inverses), data.gradient)

    def _newton(self, data: _Scaled, rounding: Vector) -> tuple[Vector, Scalar]:
        """The step and its decrease, given the `rounding` of the scaled gradient."""
        epsilon = self.problem.epsilon
        values, least = _curvatures(data, epsilon)
        parts = lax.stop_gradient(vecmat(data.gradient, data.vectors))
        noise = vecmat(rounding, jnp.abs(data.vectors)) + epsilon * norm(parts)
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
        )

    @property
    def _differences(self) -> bool:
        return not self.differentiable and self.problem.is_costly

    def evaluate(self, y: Vector, answer: Flag) -> Evaluation:
        plain = partial(super().evaluate, answer=answer)
        if not self._differences:
            return plain(y)
        return self.problem.with_curvature(plain, y, jnp.where(answer, 2, 1))

    def blank(self, y: Vector) -> Evaluation:
        curvature = Curvature.blank(y) if self._differences else None
        return super().blank(y)._replace(curvature=curvature)

    def at(self, seen: Evaluation, least_lengths: Any = 0) -> Local:
        here, whole = Slope(self.problem).at(seen), seen.curvature
        if whole is None and self._differences:  # another method says what is evaluated
            hessian = self.problem.differenced(seen.y).hessian
        else:
            hessian = self.problem.hessian(seen.y) if whole is None else whole.hessian
        merit = finite_or_worst(here.merit, hessian)
        free = self.problem.free(here.y, here.gradient)
        kept = True if free is None else free[:, None] & free[None]
        hessian = jnp.where((merit < jnp.inf) & kept, hessian, 0)
        lengths = jnp.maximum(_lengths(hessian), least_lengths)
        scale = without_zeros(lengths)
        scaled = hessian / scale[:, None] / scale[None]
        spectrum = jnp.linalg.eigh(lax.stop_gradient(scaled))
        gradient = mask(free, here.gradient) / scale
        data = _Scaled(scale, scaled, gradient, *spectrum)
        rounding = matvec(jnp.abs(hessian), self.problem.spacing(here.y)) / scale
        newton, decrement = self._newton(data, lax.stop_gradient(rounding))
        return Local(
            here.y, merit, here.gradient, mask(free, newton), decrement, lengths, data
        )

    def updated(self, seen: Evaluation, last: Local, wanted: Flag) -> tuple[Local, Any]:
        return self.at(seen, last.lengths), 0

    def restricted_step(self, here: Local, radius: Scalar) -> Vector:
        """The model's minimum within the radius (Nocedal and Wright, section 4.3)."""
        data: _Scaled = here.data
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

    def step_against(self, here: Local, gradient: Vector) -> Vector:
        data = here.data._replace(gradient=gradient / here.data.scale)
        return self._step(data, 0, divide(1, jnp.abs(data.values))) / data.scale

    def image(self, here: Local, step: Vector) -> Vector:
        return matvec(here.data.hessian, here.data.scale * step)

    def predict(self, here: Local, step: Vector) -> tuple[Scalar, Scalar]:
        slope = self.slope(here, step, here)
        return slope - dot(here.data.scale * step, self.image(here, step)) / 2, slope

    def rounding(self, here: Local) -> Scalar:
        return FEW_ROUNDINGS * self.problem.epsilon * jnp.abs(here.merit)

    def noise(self, here: Local, first_merit: Scalar) -> Scalar:
        shortest = self.problem.epsilon * jnp.square(here.data.scale * here.y).min()
        return objective_noise(self.problem, here.merit, first_merit) + shortest

    def region_scale(self, here: Local, before: Vector, fresh: Flag) -> Vector:
        return here.lengths

    def first_radius(self, here: Local, scale: Vector) -> Scalar:
        radius = jnp.maximum(norm(scale * here.y) / 2, norm(here.data.gradient))
        return jnp.where(radius > 0, radius, norm(scale))


class LikelihoodModel(OfLikelihood, HessianModel):
    """Minus a log likelihood, whose evaluations bring their Hessian with them.

    Its scaled unknowns are in standard errors, more or less.
    """

    def blank(self, y: Vector) -> Evaluation:
        zeros, unknown = jnp.zeros_like(y), jnp.full(1, jnp.nan, y.dtype)
        return Evaluation(y, unknown, [], zeros, None, Curvature.blank(y), zeros)

    def at(self, seen: Evaluation, least_lengths: Any = 0) -> Local:
        # The information gives a scale also where the cost happens not to curve.
        assert seen.information is not None
        informed = jnp.sqrt(seen.information)
        return super().at(seen, jnp.fmax(least_lengths / 2, informed))

    def _newton(self, data: _Scaled, rounding: Vector) -> tuple[Vector, Scalar]:
        """The Hessian is no better than the solves inside an evaluation."""
        epsilon = self.problem.epsilon
        values = jnp.maximum(jnp.abs(data.values), epsilon ** (2 / 3))
        step = self._step(data, 0, 1 / values)
        saddle = data.values[0] < -(epsilon ** (1 / 3))
        decrease = jnp.abs(dot(data.gradient, step)) / 2
        newton = jnp.where(saddle, jnp.inf, step / data.scale)
        return newton, jnp.where(saddle, jnp.inf, decrease)

    def jump(self, noise: Scalar) -> Scalar:
        return noise + _LAPLACE_JUMP

    def first_radius(self, here: Local, scale: Vector) -> Scalar:
        return jnp.maximum(norm(here.data.gradient), 1)
