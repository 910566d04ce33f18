"""The model that holds a sparse Jacobian."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from optsolve._linear.sparse import SparseFactors, SparseMatrix
from optsolve._linear.vectors import Vector, mask
from optsolve._models.inexact import InexactModel
from optsolve._models.model import Linearisation, unit_residual, without_zeros
from optsolve._problem.problem import Point


class _Entries(NamedTuple):
    residual: Float[Array, " m"]
    jacobian: SparseMatrix


class SparseModel(InexactModel):
    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        return self._with(point, self.problem.sparse_jacobian(point.y))

    def reuse(self, point: Point, previous: Linearisation) -> Linearisation:
        return self._with(point, previous.data.jacobian)

    def _solve(self, matrix: SparseMatrix, vector: Array) -> Array:
        return self.solve(matrix.operator(), SparseFactors(matrix), vector)

    def _with(self, point: Point, jacobian: SparseMatrix) -> Linearisation:
        merit, sizes = self.merit(point), jacobian.with_values(jnp.abs(jacobian.values))
        here = Linearisation.at(
            point.y,
            merit,
            data=_Entries(point.value, jacobian),
            gradient=jacobian.T(unit_residual(point, merit)),
            lengths=sizes.T(jnp.ones_like(point.value)),
        )
        if self.square:
            newton = -self._solve(jacobian, point.value)
        else:
            # The slightest damping keeps a rank-deficient system solvable.
            slight = self.problem.epsilon**0.75 * without_zeros(here.lengths)
            newton = self.damped_step(here, slight)
        needed = (self.problem.projected(here.y, here.gradient) != 0).any()
        here = self.with_step(here, newton, jacobian(newton), needed)
        return self.summarise(here, point.value, sizes)

    def image(self, here: Linearisation, step: Vector) -> Float[Array, " m"]:
        return here.data.jacobian(step)

    def damped_step(self, here: Linearisation, weights: Vector) -> Vector:
        residual, jacobian = here.data
        free = self.problem.free(here.y, here.gradient)
        if free is not None:
            jacobian = jacobian.with_values(
                mask(free[jacobian.columns], jacobian.values)
            )
        stacked = jacobian.above_diagonal(weights)
        return mask(free, -self._solve(stacked, jnp.pad(residual, (0, len(here.y)))))
