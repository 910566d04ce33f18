"""The model that only multiplies by the Jacobian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.krylov import function_operator, innermost, loosened
from optsolve._linear.primitive import solve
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
from optsolve._models.model import Local, finite_or_worst, unit_residual
from optsolve._models.sparse import InexactModel
from optsolve._problem.problem import Evaluation

# The loosest relative accuracy of a linear solve: enough for its step to be the error.
_LOOSEST_FORCING = 0.01


class _Products(NamedTuple):
    residual: Float[Array, " m"]
    gain: Scalar  # the typical length of a column of the Jacobian
    forcing: Scalar  # the relative accuracy asked of the linear solves
    remaining: Scalar  # `|J^T r|` or `|r|`: what the forcing term follows


class MatrixFreeModel(InexactModel):
    """Krylov steps, only as accurate as they need be."""

    solver: lx.AbstractLinearSolver

    def _forcing(self, remaining: Scalar, last: Local | None) -> Scalar:
        """Eisenstat and Walker's (1996) second choice, with their safeguard."""
        if last is None:
            return jnp.full_like(remaining, _LOOSEST_FORCING)
        rate = divide(remaining, last.data.remaining, 1)
        forcing = 0.9 * jnp.maximum(rate, last.data.forcing) ** 2
        return jnp.clip(forcing, self.problem.epsilon**0.5, _LOOSEST_FORCING)

    def _gradient(self, seen: Evaluation, merit: Scalar) -> Vector:
        problem = self.problem
        transposable = problem.modes.reverse or problem.given_jacobian is not None
        if transposable or not self.square:
            return problem.transposed_jacobian(seen.y)(unit_residual(seen, merit))
        return jnp.zeros_like(seen.y)  # the dogleg is then a straight line

    def at(self, seen: Evaluation, last: Local | None = None) -> Local:
        problem, y, merit = self.problem, seen.y, norm(seen.value)
        push, signs = problem.jacobian_operator(y).mv, probe(len(y), y.dtype)
        gain, gradient = norm(push(signs)) / norm(signs), self._gradient(seen, merit)
        remaining = merit * (1 if self.square else norm(problem.projected(y, gradient)))
        data = _Products(seen.value, gain, self._forcing(remaining, last), remaining)
        merit = finite_or_worst(merit + 0 * gain, y, gradient)
        here = Local(y, merit, gradient, lengths=jnp.full_like(y, gain), data=data)
        if self.square:
            newton = self._solve(here, push, -seen.value, problem.tags)
        else:
            newton = self.damped_step(here, jnp.zeros_like(y))
        return self.with_step(here, newton, push(newton))

    def updated(self, seen: Evaluation, last: Local, wanted: Flag) -> tuple[Local, Any]:
        return self.at(seen, last), 1

    def _solve(
        self,
        here: Local,
        multiply: Callable[[Array], Array],
        vector: Array,
        tags: Any,
        power: int = 1,
    ) -> Vector:
        # Lineax holds the solution's change to the same tolerance: make it order one.
        unit, size = normaliser(here.data.gain) ** power, normaliser(largest(vector))
        solver = self.solver if self.square else innermost(self.solver)
        if isinstance(solver, lx.CG) and not tags:
            tags = lx.positive_semidefinite_tag
        operator = function_operator(lambda v: unit * multiply(v), here.y, tags)
        solver = loosened(solver, here.data.forcing)
        system = System(operator, solver, self.problem.krylov_options(here.y))
        return solve(system.factorised(), size * vector).value * (unit / size)

    def slope(self, at: Local, step: Vector, base: Local) -> Scalar:
        rate = dot(at.data.residual / base.merit, self.image(at, step))
        return -2 * rate / base.merit

    def image(self, here: Local, step: Vector) -> Float[Array, " m"]:
        return self.problem.jacobian_operator(here.y).mv(step)

    def damped_step(self, here: Local, weights: Vector) -> Vector:
        free = self.problem.free(here.y, here.gradient)
        weights = lax.stop_gradient(weights)
        push = self.problem.jacobian_operator(here.y).mv
        if isinstance(self.solver, lx.LSMR):
            stacked = lambda v: jnp.concatenate([push(mask(free, v)), weights * v])
            target = -jnp.pad(here.data.residual, (0, len(here.y)))
            return mask(free, self._solve(here, stacked, target, ()))
        pull = self.problem.transposed_jacobian(here.y)
        normal = lambda v: mask(free, pull(push(mask(free, v)))) + weights**2 * v
        target = -here.merit * mask(free, here.gradient)
        return mask(
            free, self._solve(here, normal, target, lx.positive_semidefinite_tag, 2)
        )
