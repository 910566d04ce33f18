"""Newton's method for minima, in a trust region (Nocedal and Wright, 4.3)."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float, PyTree

from optsolve._iteration.convergence import (
    faintness,
    has_run_away,
    is_flat,
    reaches_zero,
)
from optsolve._iteration.method import Context, Norm
from optsolve._iteration.trust_region import TrustRegionMethod
from optsolve._linear.direct import Factors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    largest,
    mask,
    matvec,
    norm,
    tiny,
    vecmat,
)
from optsolve._models.model import Model, Modeller, longest_so_far
from optsolve._problem.problem import Kind, Point, Problem


class _Spectral(Factors):
    vectors: Float[Array, "n n"]
    inverses: Vector

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        return matvec(self.vectors, self.inverses * vecmat(vector, self.vectors))


class _Curvature(NamedTuple):
    """All in the scaled, free unknowns."""

    hessian: Float[Array, "n n"]
    gradient: Vector
    values: Vector  # the eigenvalues, least first
    vectors: Float[Array, "n n"]

    def step(self, shift: Any, inverses: Vector) -> Vector:
        matrix = self.hessian + shift * jnp.eye(len(inverses), dtype=inverses.dtype)
        factors = _Spectral(self.vectors, inverses)
        return -solve_factorised(
            lx.MatrixLinearOperator(matrix), factors, self.gradient
        )


class ByHessian(Modeller):
    """The quadratic model of an objective. Decreases are in the objective's units."""

    def linearise(self, point: Point, previous: Model | None) -> Model:
        problem, y, gradient = self.problem, point.y, point.derivative
        assert gradient is not None
        hessian = problem.hessian(y)
        finite = all_finite(hessian) & all_finite(gradient)
        free = problem.free(y, gradient)
        if free is not None:
            hessian = jnp.where(free[:, None] & free[None], hessian, 0)
        hessian = jnp.where(finite, hessian, 0)
        lengths, scale = longest_so_far(self._lengths(hessian), previous)
        scaled = hessian / scale[:, None] / scale[None]
        values, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
        data = _Curvature(scaled, mask(free, gradient) / scale, values, vectors)

        # A direction flat to rounding takes no step; one that slopes, a long one.
        least = 4 * problem.epsilon * len(y) * largest(values) + tiny(y.dtype)
        parts = lax.stop_gradient(vecmat(data.gradient, vectors))
        noise = matvec(jnp.abs(hessian), self.problem.spacing(y)) / scale
        noise = 4 * (problem.epsilon * norm(data.gradient) + norm(noise))
        flat = (jnp.abs(values) <= least) & (jnp.abs(parts) <= noise)
        newton = data.step(0, jnp.where(flat, 0, 1 / jnp.maximum(values, least)))
        saddle = values[0] < -(problem.epsilon**0.5) * largest(values)
        overflowed = (newton == 0).all() & (~flat & (parts != 0)).any()
        newton = jnp.where(saddle | overflowed, jnp.inf, mask(free, newton / scale))
        solved = (data.gradient == 0).all() & ~saddle
        return Model(
            y=y,
            level=point.value,
            gradient=gradient,
            newton=newton,
            decrement=jnp.where(saddle, jnp.inf, jnp.abs(dot(gradient, newton)) / 2),
            noise=4 * problem.epsilon * jnp.abs(point.value),
            solved=point.value == 0 if problem.seeks_zero else solved,
            finite=finite,
            data=data,
            lengths=lengths,
            scale=scale,
        )

    def _lengths(self, hessian: Float[Array, "n n"]) -> Vector:
        """Square roots of the diagonal, raised where a row's other entries dwarf it."""
        hessian = jnp.abs(lax.stop_gradient(hessian))
        own = jnp.sqrt(jnp.diagonal(hessian))
        return jnp.maximum(
            own, 1e-2 * jnp.sqrt(own * divide(hessian, own[None]).max(1))
        )

    @property
    def seeks_zero(self) -> bool:
        return False

    def level(self, point: Point) -> Scalar:
        return point.value

    def decrease(self, model: Model, level: Scalar) -> Scalar:
        return model.level - level

    def slope(self, model: Model, step: Vector, base: Model) -> Scalar:
        return -dot(model.gradient, step)

    def image(self, model: Model, step: Vector) -> Vector:
        return matvec(model.data.hessian, model.scale * step)

    def predict(self, model: Model, step: Vector) -> tuple[Scalar, Scalar]:
        slope = self.slope(model, step, model)
        return slope - dot(model.scale * step, self.image(model, step)) / 2, slope

    def distance(self, model: Model) -> Scalar:
        return jnp.sqrt(model.decrement)

    def faint(self, model: Model, first_level: Scalar) -> Scalar:
        size = jnp.minimum(jnp.abs(model.level), jnp.abs(first_level - model.level))
        short = self.problem.epsilon * jnp.square(model.scale * model.y).min()
        return faintness(self.problem) * size + 16 * model.noise + short

    def first_radius(self, model: Model) -> Scalar:
        free = mask(self.problem.free(model.y, model.gradient), model.gradient)
        radius = jnp.maximum(norm(model.scale * model.y) / 2, norm(free / model.scale))
        return jnp.where(radius > 0, radius, norm(model.scale))

    def is_stationary(self, model: Model) -> Flag:
        free = mask(self.problem.free(model.y, model.gradient), model.gradient)
        length = jnp.maximum(
            jnp.abs(model.y), jnp.sqrt(jnp.abs(model.level)) / model.scale
        )
        return is_flat(self.problem, model.level, free, length)

    def is_root(self, model: Model, loose: Vector, first_level: Scalar) -> Flag:
        free = mask(self.problem.free(model.y, model.gradient), model.gradient)
        return reaches_zero(model.level, free, loose)

    def is_blind(self, model: Model) -> Flag:
        return jnp.asarray(False)

    def has_diverged(self, model: Model) -> Flag:
        return self.is_extreme(model)

    def is_extreme(self, model: Model) -> Flag:
        return has_run_away(model.y) | has_run_away(jnp.minimum(model.level, 0)[None])


class TrustRegionNewton(TrustRegionMethod):
    """Newton's method on the exact Hessian. It takes few steps, and leaves saddles."""

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"

    def modeller(self, problem: Problem) -> Modeller:
        return ByHessian(problem)

    def wants_derivative(self, problem: Problem) -> bool:
        return True

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def restricted_step(
        self, context: Context, model: Model, radius: Scalar, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        data: _Curvature = model.data
        parts = lax.stop_gradient(vecmat(data.gradient, data.vectors)) / radius
        lowest = jnp.minimum(data.values[0], 0)
        gaps = data.values - lowest

        def improve(_: Any, extra: Scalar) -> Scalar:
            # Newton's method on the reciprocal length climbs to its root from below.
            step = divide(parts, gaps + extra)
            length = norm(step)
            rate = dot(step, divide(step, gaps + extra))
            return jnp.maximum(extra + divide((length - 1) * length**2, rate), extra)

        extra = lax.fori_loop(
            0, 8, improve, jnp.maximum((jnp.abs(parts) - gaps).max(), 0)
        )
        step = data.step(extra - lowest, divide(1, gaps + extra)) / radius
        # With no slope along the most negative curvature, go that way for the rest.
        room = 1 - lax.stop_gradient(dot(step, step))
        hard = (lowest < 0) & (room > 0.01)
        step += jnp.sqrt(jnp.where(hard, room, 0)) * data.vectors[:, 0]
        free = context.problem.free(model.y, model.gradient)
        return mask(free, step * (radius / model.scale)), damping
