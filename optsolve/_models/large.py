"""Trust-region models for sparse and matrix-free Jacobians."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.krylov import function_operator, innermost, loosened
from optsolve._linear.primitive import solve, solve_factorised
from optsolve._linear.sparse import SparseFactors, SparseMatrix
from optsolve._linear.system import System
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    divide,
    dot,
    largest,
    mask,
    norm,
    normaliser,
    probe,
)
from optsolve._models.model import Model, Modeller, unit_residual
from optsolve._problem.problem import Point


def _shrink_rate(model: Model, step: Vector) -> Scalar:
    """Jensen's lower bound on what `damped` reports, which needs no extra solve."""
    length = norm(model.scale * step)
    return divide(length, -dot(model.gradient, step)) * (length / model.level)


def _with_step(model: Model, newton: Vector, image: Array, needed: Flag) -> Model:
    """`model` with its Newton step. A solve that got nowhere bounds no error."""
    unit = divide(1, model.level)
    decrement = -dot((2 * model.data.residual + image) * unit, image * unit)
    failed = needed & (newton == 0).all()
    return model._replace(
        newton=jnp.where(failed, jnp.inf, newton), decrement=decrement
    )


class _Entries(NamedTuple):
    residual: Float[Array, " m"]
    jacobian: SparseMatrix


def _solve_sparse(matrix: SparseMatrix, vector: Array) -> Array:
    return solve_factorised(matrix.operator(), SparseFactors(matrix), vector)


class BySparseLU(Modeller):
    square: bool = eqx.field(static=True)  # solve `J s = -r`, not its least squares

    def linearise(self, point: Point, previous: Model | None) -> Model:
        return self._with(point, previous, self.problem.sparse_jacobian(point.y))

    def reuse(self, point: Point, previous: Model) -> Model:
        return self._with(point, previous, previous.data.jacobian)

    def _with(
        self, point: Point, previous: Model | None, jacobian: SparseMatrix
    ) -> Model:
        level, sizes = self.level(point), jacobian.with_values(jnp.abs(jacobian.values))
        model = self.build(
            point,
            previous,
            level,
            sizes(self.problem.spacing(point.y)),
            jacobian.T(unit_residual(point, level)),
            sizes.T(jnp.ones_like(point.value)),
            newton=None,
            decrement=None,
            data=_Entries(point.value, jacobian),
        )
        if self.square:
            newton = -_solve_sparse(jacobian, point.value)
        else:
            # The slightest damping keeps a rank-deficient system solvable.
            slight = jnp.full_like(level, self.problem.epsilon**1.5)
            newton = self.damped(model, slight)[0]
        free = self.problem.free(model.y, model.gradient)
        needed = (mask(free, model.gradient) != 0).any()
        return _with_step(model, newton, jacobian(newton), needed)

    def is_blind(self, model: Model) -> Flag:
        return (model.data.jacobian.values == 0).all()

    def image(self, model: Model, step: Vector) -> Float[Array, " m"]:
        return model.data.jacobian(step)

    def damped(self, model: Model, damping: Scalar) -> tuple[Vector, Scalar]:
        residual, jacobian = model.data
        free = self.problem.free(model.y, model.gradient)
        if free is not None:
            jacobian = jacobian.with_values(
                mask(free[jacobian.columns], jacobian.values)
            )
        stacked = jacobian.above_diagonal(jnp.sqrt(damping) * model.scale)
        step = -_solve_sparse(stacked, jnp.pad(residual, (0, len(model.y))))
        return mask(free, step), _shrink_rate(model, step)


class _Inexact(NamedTuple):
    residual: Float[Array, " m"]
    gain: Scalar  # the typical length of a column of the Jacobian
    forcing: Scalar  # the relative accuracy asked of the linear solves
    remaining: Scalar  # `|J^T r|` or `|r|`: what the forcing term follows


class ByKrylov(Modeller):
    """Products with the Jacobian alone, and steps only as accurate as they need be."""

    solver: lx.AbstractLinearSolver
    square: bool = eqx.field(static=True)

    def _forcing(self, remaining: Scalar, previous: Model | None) -> Scalar:
        """Eisenstat and Walker's (1996) second choice, with their safeguard."""
        if previous is None:
            return jnp.full_like(remaining, 0.01)
        rate = divide(remaining, previous.data.remaining, 1)
        forcing = 0.9 * jnp.maximum(rate, previous.data.forcing) ** 2
        return jnp.clip(forcing, self.problem.epsilon**0.5, 0.01)

    def linearise(self, point: Point, previous: Model | None) -> Model:
        problem, y, level = self.problem, point.y, self.level(point)
        push = problem.jacobian_operator(y).mv
        signs = probe(len(y), y.dtype)
        gain = norm(push(signs)) / norm(signs)
        # Without reverse mode there is no gradient, and the dogleg is a straight line.
        gradient, remaining = jnp.zeros_like(y), level
        if (
            problem.modes.reverse
            or problem.given_jacobian is not None
            or not self.square
        ):
            gradient = problem.transposed_jacobian(y)(unit_residual(point, level))
        if not self.square:
            remaining = level * norm(mask(problem.free(y, gradient), gradient))
        model = self.build(
            point,
            previous,
            level,
            2 * jnp.abs(push(signs * self.problem.spacing(y))),
            gradient,
            jnp.full_like(y, gain),
            newton=None,
            decrement=None,
            data=_Inexact(
                point.value, gain, self._forcing(remaining, previous), remaining
            ),
        )
        if self.square:
            newton = self._solve(model, push, -point.value, problem.tags)
        else:
            newton = self.damped(model, jnp.zeros_like(level))[0]
        return _with_step(model, newton, push(newton), remaining > 0)

    def _solve(
        self,
        model: Model,
        multiply: Callable[[Array], Array],
        vector: Array,
        tags: Any,
        power: int = 1,
    ) -> Vector:
        # Lineax holds the solution's change to the same tolerance: make it order one.
        unit, size = normaliser(model.data.gain) ** power, normaliser(largest(vector))
        solver = self.solver if self.square else innermost(self.solver)
        if isinstance(solver, lx.CG) and not tags:
            tags = lx.positive_semidefinite_tag
        operator = function_operator(lambda v: unit * multiply(v), model.y, tags)
        solver = loosened(solver, model.data.forcing)
        system = System(operator, solver, self.problem.krylov_options(solver, model.y))
        return solve(system.factorised(), size * vector).value * (unit / size)

    def is_blind(self, model: Model) -> Flag:
        return model.data.gain == 0

    def slope(self, model: Model, step: Vector, base: Model) -> Scalar:
        rate = dot(model.data.residual / base.level, self.image(model, step))
        return -2 * rate / base.level

    def image(self, model: Model, step: Vector) -> Float[Array, " m"]:
        return self.problem.jacobian_operator(model.y).mv(step)

    def damped(self, model: Model, damping: Scalar) -> tuple[Vector, Scalar]:
        free = self.problem.free(model.y, model.gradient)
        push = self.problem.jacobian_operator(model.y).mv
        weights = lax.stop_gradient(jnp.sqrt(damping) * model.scale)
        if isinstance(self.solver, lx.LSMR):
            stacked = lambda v: jnp.concatenate([push(mask(free, v)), weights * v])
            target = -jnp.pad(model.data.residual, (0, len(model.y)))
            step = self._solve(model, stacked, target, ())
        else:
            pull = self.problem.transposed_jacobian(model.y)
            normal = lambda v: mask(free, pull(push(mask(free, v)))) + weights**2 * v
            target = -model.level * mask(free, model.gradient)
            step = self._solve(model, normal, target, lx.positive_semidefinite_tag, 2)
        return mask(free, step), _shrink_rate(model, step)
