"""Models that hold a sparse or a structured Jacobian."""

import abc

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.krylov import function_operator, loosened
from optsolve._linear.primitive import solve
from optsolve._linear.sparse import SparseFactors, SparseMatrix
from optsolve._linear.structured.refinement import unrefined
from optsolve._linear.system import System, constant
from optsolve._linear.vectors import Scalar, Vector, divide, dot, mask, norm
from optsolve._models.model import Local, Quadratic, finite_or_worst, without_zeros
from optsolve._models.reusable import Linearised, Reusable
from optsolve._problem.problem import Evaluation

# Every iterate of CG goes downhill, so a damped step may stop early.
_MOST_CG_STEPS = 200


class InexactModel(Quadratic):
    """One with no triangular factor. Its `data` has a field `residual`."""

    square: bool = eqx.field(static=True)  # solve `J s = -r`, not its least squares

    @abc.abstractmethod
    def damped_step(self, here: Local, weights: Vector) -> Vector:
        """The minimiser of `|r + J s|^2 + |weights s|^2` in the free unknowns."""

    def damped(
        self, here: Local, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        step = self.damped_step(here, jnp.sqrt(damping) * scale)
        # Jensen's lower bound on the rate needs no second solve.
        length = norm(scale * step)
        return step, divide(length, -dot(here.gradient, step)) * (length / here.merit)

    def with_step(self, here: Local, newton: Vector, image: Array) -> Local:
        """`here` with its Newton step. A solve that got nowhere bounds no error."""
        unit = divide(1, here.merit)
        decrement = -dot((2 * here.data.residual + image) * unit, image * unit)
        left = self.problem.projected(here.y, here.gradient)
        needed = here.merit > 0 if self.square else (left != 0).any()
        newton = jnp.where(needed & (newton == 0).all(), jnp.inf, newton)
        return here._replace(newton=newton, decrement=decrement)


class _Factorising(InexactModel, Reusable):
    def without_step(
        self, y: Vector, data: Linearised, pull: Vector, sums: Vector
    ) -> Local:
        """`pull` is `J^T r`, and `sums` are those of the columns of `|J|`."""
        merit, lengths = norm(data.residual), lax.stop_gradient(sums)
        gradient = divide(pull, merit)
        merit = finite_or_worst(merit, y, lengths)
        return Local(y, merit, gradient, lengths=lengths, data=data)

    def least_squares_step(self, here: Local) -> Vector:
        # The slightest damping keeps a rank-deficient system solvable.
        slight = self.problem.epsilon**0.75 * without_zeros(here.lengths)
        return self.damped_step(here, slight)


class SparseModel(_Factorising):
    """SuperLU keeps the factors, on the host."""

    def linearised(self, seen: Evaluation) -> Linearised:
        return Linearised(seen.value, self.problem.sparse_jacobian(seen.y), None)

    def _solve(self, matrix: SparseMatrix, vector: Array) -> Array:
        return self.solve(matrix.operator(), SparseFactors(matrix), vector)

    def solved(self, y: Vector, data: Linearised) -> Local:
        residual, jacobian, _ = data
        sums = jacobian.with_values(jnp.abs(jacobian.values)).T(jnp.ones_like(residual))
        here = self.without_step(y, data, jacobian.T(residual), sums)
        if self.square:
            newton = -self._solve(jacobian, residual)
        else:
            newton = self.least_squares_step(here)
        return self.with_step(here, newton, jacobian(newton))

    def image(self, here: Local, step: Vector) -> Float[Array, " m"]:
        return here.data.jacobian(step)

    def damped_step(self, here: Local, weights: Vector) -> Vector:
        residual, jacobian, _ = here.data
        free = self.problem.free(here.y, here.gradient)
        if free is not None:
            kept = mask(free[jacobian.columns], jacobian.values)
            jacobian = jacobian.with_values(kept)
        stacked = jacobian.above_diagonal(weights)
        return mask(free, -self._solve(stacked, jnp.pad(residual, (0, len(here.y)))))


class StructuredModel(_Factorising):
    """The Jacobian is square, so its factors give the Gauss-Newton step as well."""

    def linearised(self, seen: Evaluation) -> Linearised:
        jacobian = self.problem.structured_jacobian(seen.y)
        return Linearised(seen.value, jacobian, constant(jacobian).factorise()[0])

    def solved(self, y: Vector, data: Linearised) -> Local:
        residual, jacobian, factors = data
        transposed = jacobian.T
        sums = transposed.magnitudes(jnp.ones_like(residual))
        here = self.without_step(y, data, transposed.mv(residual), sums)
        if self.square or self.problem.box is None:
            newton = -self.solve(jacobian, factors, residual)
            newton = jnp.where(jnp.isfinite(newton).all(), newton, 0)
        else:
            newton = self.least_squares_step(here)
        return self.with_step(here, newton, jacobian.mv(newton))

    def image(self, here: Local, step: Vector) -> Float[Array, " n"]:
        return here.data.jacobian.mv(step)

    def damped_step(self, here: Local, weights: Vector) -> Vector:
        """Damping and bounds break the structure, so it preconditions CG instead."""
        free, jacobian = self.problem.free(here.y, here.gradient), here.data.jacobian
        factors, transposed = unrefined(here.data.factors), jacobian.T
        weights, tag = lax.stop_gradient(weights), lx.positive_semidefinite_tag

        def normal(v: Vector) -> Vector:
            product = transposed.mv(jacobian.mv(mask(free, v)))
            return mask(free, product) + weights**2 * v

        def undamped_inverse(v: Vector) -> Vector:
            return mask(free, factors.solve(factors.solve(mask(free, v), True)))

        tolerance = self.problem.epsilon**0.5
        system = System(
            function_operator(normal, here.y, tag),
            loosened(lx.CG(0, 0, max_steps=_MOST_CG_STEPS), tolerance),
            {"preconditioner": function_operator(undamped_inverse, here.y, tag)},
        )
        return here.merit * solve(system, -mask(free, here.gradient)).value
