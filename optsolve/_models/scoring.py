"""Fisher's scoring: the model of minus a log likelihood by its expected information.

The problem's first extra output is a vector of *working residuals* `r`. Their Jacobian
`J` is made so that `J^T r` is the gradient and `J^T J` the information. So the steps
are those of a least-squares model, with first derivatives only and no normal equations.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from optsolve._linear.vectors import MANY_ROUNDINGS, Flag, Scalar, Vector, dot
from optsolve._models.model import (
    Derivative,
    Local,
    OfObjective,
    Quadratic,
    Slope,
    finite_or_worst,
)
from optsolve._problem.differences import Curvature
from optsolve._problem.optimality import LeastSquares
from optsolve._problem.problem import Evaluation, Problem
from optsolve._problem.tolerance import Tolerance

# The fall in minus a log likelihood over one standard error, within which it is
# quadratic, so that the slopes judge a step better than noisy values do.
_WITHIN_ERRORS = 0.5


class OfLikelihood(OfObjective):
    """A model whose `merit` is minus a log likelihood, and so has natural units."""

    def in_errors(self, decrease: Scalar) -> Any:
        return jnp.sqrt(2 * jnp.maximum(decrease, 0))

    def error(self, tolerance: Tolerance, here: Local, correction: Vector) -> Scalar:
        """Against the root of `rtol`, as a number of standard errors."""
        rtol = jnp.asarray(tolerance.rtol, here.y.dtype).min()
        return jnp.sqrt(2 * here.decrement / rtol)

    def rounding(self, here: Local) -> Scalar:
        return MANY_ROUNDINGS * self.problem.epsilon * jnp.abs(here.merit)

    def noise(self, here: Local, first_merit: Scalar) -> Scalar:
        return _WITHIN_ERRORS + self.rounding(here)


def working_problem(problem: Problem) -> Problem:
    """Least squares in the working residuals. The cost becomes the first extra."""
    closed = problem.function.jaxpr
    cost, working, *rest = closed.jaxpr.outvars
    swapped = closed.replace(jaxpr=closed.jaxpr.replace(outvars=[working, cost, *rest]))
    function = dataclasses.replace(problem.function, jaxpr=swapped)
    return dataclasses.replace(
        problem, function=function, optimality=LeastSquares(problem.box)
    )


def _swapped(seen: Evaluation) -> Evaluation:
    return seen._replace(value=seen.extras[0], extras=[seen.value, *seen.extras[1:]])


class ScoringModel(OfLikelihood):
    """Its `data` is the `Local` of the `working` model."""

    working: Quadratic

    @property
    def derivative(self) -> Derivative:
        return self.working.derivative

    @property
    def _differences(self) -> bool:
        """Whether the answer brings the observed information, for the fit's errors."""
        costly = self.problem.is_costly and not self.differentiable
        return costly and self.derivative == "jacobian"

    def evaluate(self, y: Vector, answer: Flag) -> Evaluation:
        def with_gradient(y: Vector) -> Evaluation:
            seen = self.working.evaluate(y, answer)
            gradient = Slope(self.working.problem).gradient_in(seen)
            return _swapped(seen)._replace(gradient=gradient)

        if not self._differences:
            return _swapped(self.working.evaluate(y, answer))
        return self.problem.with_curvature(with_gradient, y, jnp.where(answer, 2, 0))

    def blank(self, y: Vector) -> Evaluation:
        curvature = Curvature.blank(y) if self._differences else None
        return _swapped(self.working.blank(y))._replace(curvature=curvature)

    def at(self, seen: Evaluation) -> Local:
        own = self.working.at(_swapped(seen))
        return own._replace(
            merit=finite_or_worst(seen.value[0], own.merit),
            gradient=own.gradient * own.merit,
            decrement=own.decrement * own.merit**2 / 2,
            data=own,
        )

    def image(self, here: Local, step: Vector) -> Float[Array, " k"]:
        return self.working.image(here.data, step)

    def predict(self, here: Local, step: Vector) -> tuple[Scalar, Scalar]:
        slope, image = self.slope(here, step, here), self.image(here, step)
        return slope - dot(image, image) / 2, slope

    def damped(
        self, here: Local, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        return self.working.damped(here.data, scale, damping)

    def within_bounds(self, here: Local, variance: Any = None) -> tuple[Vector, Scalar]:
        squares = here.data.merit**2
        step, share = self.working.within_bounds(here.data, 1 / squares)
        return step, share * squares / 2

    def region_scale(self, here: Local, before: Vector, fresh: Flag) -> Vector:
        return self.working.region_scale(here.data, before, fresh)

    def first_radius(self, here: Local, scale: Vector) -> Any:
        return self.working.first_radius(here.data, scale)
