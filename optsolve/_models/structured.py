"""The model that holds a structured Jacobian, such as a band."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.direct import Factors
from optsolve._linear.krylov import function_operator, loosened
from optsolve._linear.primitive import solve
from optsolve._linear.structured.refinement import unrefined
from optsolve._linear.system import System, constant
from optsolve._linear.vectors import Vector, all_finite, mask
from optsolve._models.inexact import InexactModel
from optsolve._models.model import Linearisation, unit_residual, without_zeros
from optsolve._problem.problem import Point

# Every iterate of CG goes downhill, so a damped step may stop early.
_MOST_CG_STEPS = 200


class _Factorised(NamedTuple):
    residual: Float[Array, " n"]
    jacobian: Any
    factors: Factors


class StructuredModel(InexactModel):
    """The Jacobian is square, so its factors give the Gauss-Newton step as well."""

    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        jacobian = self.problem.structured_jacobian(point.y)
        return self._with(point, jacobian, constant(jacobian).factorise()[0])

    def reuse(self, point: Point, previous: Linearisation) -> Linearisation:
        return self._with(point, previous.data.jacobian, previous.data.factors)

    def _with(self, point: Point, jacobian: Any, factors: Factors) -> Linearisation:
        merit, transposed = self.merit(point), jacobian.T
        here = Linearisation.at(
            point.y,
            merit,
            data=_Factorised(point.value, jacobian, factors),
            gradient=transposed.mv(unit_residual(point, merit)),
            lengths=transposed.magnitudes(jnp.ones_like(point.value)),
        )
        if self.square or self.problem.box is None:
            newton = -self.solve(jacobian, factors, point.value)
            newton = jnp.where(all_finite(newton), newton, 0)
        else:
            slight = self.problem.epsilon**0.75 * without_zeros(here.lengths)
            newton = self.damped_step(here, slight)
        needed = (self.problem.projected(here.y, here.gradient) != 0).any()
        here = self.with_step(here, newton, jacobian.mv(newton), needed)
        return self.summarise(here, point.value, jacobian.magnitudes)

    def image(self, here: Linearisation, step: Vector) -> Float[Array, " n"]:
        return here.data.jacobian.mv(step)

    def damped_step(self, here: Linearisation, weights: Vector) -> Vector:
        """Damping and bounds break the structure, so it preconditions CG instead."""
        free, jacobian = self.problem.free(here.y, here.gradient), here.data.jacobian
        factors, transposed = unrefined(here.data.factors), jacobian.T
        weights, tag = lax.stop_gradient(weights), lx.positive_semidefinite_tag

        def normal(v: Vector) -> Vector:
            return (
                mask(free, transposed.mv(jacobian.mv(mask(free, v)))) + weights**2 * v
            )

        def undamped_inverse(v: Vector) -> Vector:
            return mask(free, factors.solve(factors.solve(mask(free, v), True)))

        tolerance = self.problem.epsilon**0.5
        system = System(
            function_operator(normal, here.y, tag),
            loosened(lx.CG(0, 0, max_steps=_MOST_CG_STEPS), tolerance),
            {"preconditioner": function_operator(undamped_inverse, here.y, tag)},
        )
        return here.merit * solve(system, -mask(free, here.gradient)).value
