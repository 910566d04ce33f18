"""A line search on the l1 merit function, along an arc that follows the constraints.

A straight step leaves a curved constraint, and the merit function may reject it however
good it is (the Maratos effect). So a rejected point is first pulled back onto the
working set, and shorter steps then follow the parabola through that second-order
correction (Nocedal and Wright, section 15.6).
"""

from typing import NamedTuple

import jax.numpy as jnp

from optsolve._linear.vectors import Flag, Scalar, Vector, divide, dot, largest, matvec
from optsolve._methods.sequential.subproblem import Step
from optsolve._programmes.basis import Basis, rounding
from optsolve._programmes.kkt import FirstOrder
from optsolve._programmes.program import Rows

_ARMIJO = 1e-4
# A weight equal to its dual would make the merit function only just exact.
_ABOVE_DUAL = 1.25
# At least this share of the gain in feasibility must be left as a gain in merit.
_KEPT_GAIN = 0.1
# An old weight is remembered, against cycling, up to this multiple of the new one.
_MEMORY = 100
_SHORTEST_CUT, _LONGEST_CUT = 0.1, 0.5
# A function that is not finite at a full step is often so only on the bound it reached.
_OFF_THE_BOUND = 0.9


def merit_weights(at: FirstOrder, step: Step, previous: Rows, floor: Rows) -> Rows:
    """The cost of each row's violation, for which `step` leads downhill.

    The convex model's prices always suffice, but the added curvature inflates them,
    which would stall progress along the constraints. So go from the problem's own duals
    towards them only as far as is needed, and then follow Powell in forgetting slowly.
    """
    violated = jnp.abs(step.side) == 2  # these must cost what they did in the model
    most = jnp.where(
        violated, step.prices, jnp.maximum(_ABOVE_DUAL * step.prices, floor)
    )
    least = jnp.where(
        violated, most, jnp.clip(_ABOVE_DUAL * jnp.abs(step.duals), floor, most)
    )
    after = at.violation(at.values + matvec(at.jacobian, step.direction))
    gain = (1 - _KEPT_GAIN) * (at.violation(at.values) - after)
    lacking = dot(at.gradient, step.direction) - dot(least, gain)
    share = jnp.clip(divide(lacking, dot(most - least, gain)), 0, 1)
    needed = least + share * (most - least)
    weights = jnp.clip((previous + needed) / 2, needed, _MEMORY * needed)
    return jnp.where(at.is_bound, 0, jnp.where(violated, needed, weights))


class Search(NamedTuple):
    """The points `y + length * direction + length^2 * bend`."""

    y: Vector
    objective: Scalar
    values: Rows
    direction: Vector
    change: Rows  # in `values` along `direction`, to first order
    basis: Basis
    weights: Rows
    slope: Scalar  # the merit function should fall by `length * slope`,
    curvature: Scalar  # and by `length^2 * curvature`
    rounding: Scalar  # of the merit function
    length: Scalar
    bend: Vector
    corrected: Flag
    was_cut: Flag

    @classmethod
    def along(
        cls, at: FirstOrder, direction: Vector, basis: Basis, weights: Rows
    ) -> "Search":
        change = matvec(at.jacobian, direction)
        gain = at.violation(at.values) - at.violation(at.values + change)
        slope = dot(weights, gain) - dot(at.gradient, direction)
        terms = jnp.abs(at.objective) + dot(jnp.abs(at.gradient), jnp.abs(at.y))
        error = rounding(slope.dtype) * (terms + dot(weights, at.terms))
        zero, no = jnp.zeros_like(slope), jnp.array(False)
        line = at.y, at.objective, at.values, direction, change, basis, weights
        return cls(*line, slope, zero, error, zero + 1, jnp.zeros_like(at.y), no, no)

    @property
    def offset(self) -> Vector:
        return self.length * (self.direction + self.length * self.bend)

    @property
    def predicted(self) -> Scalar:
        return self.length * (self.slope + self.length * self.curvature)

    def decrease(self, at: FirstOrder) -> Scalar:
        gain = at.violation(self.values) - at.violation(at.values)
        return self.objective - at.objective + dot(self.weights, gain)

    def suffices(self, decrease: Scalar) -> Flag:
        # Leaving a saddle undoes a solution, so that gain must be more than rounding.
        least = jnp.where(self.curvature > 0, self.rounding, 0)
        return decrease > jnp.maximum(_ARMIJO * self.predicted, least)

    def after_rejection(self, at: FirstOrder, finite: Flag, size: Vector) -> "Search":
        """Correct the step if that has not been tried and may help, or else cut it."""
        linear = self.values + self.length * self.change
        gaps = self.basis.gather(linear - at.values)
        pull = self.basis.step(jnp.zeros_like(gaps), gaps)
        strayed = dot(self.weights, at.violation(at.values) - at.violation(linear))
        decrease = self.decrease(at)
        # Doubling what is won back gives the correction the benefit of the doubt.
        hope = decrease + 2 * strayed - dot(at.gradient, pull)
        short = largest(pull / size) < largest(self.offset / size)
        correct = finite & ~self.corrected & short & self.suffices(hope)
        # The minimum of the parabola with the predicted slope and the decrease seen.
        cut = self.predicted / (2 * (self.predicted - decrease))
        cut = jnp.clip(
            jnp.where(finite & (cut > 0), cut, 0), _SHORTEST_CUT, _LONGEST_CUT
        )
        cut = jnp.where(~finite & (self.length == 1), _OFF_THE_BOUND, cut)
        return self._replace(
            length=jnp.where(correct, 1, cut) * self.length,
            bend=jnp.where(correct, pull / self.length**2, self.bend),
            corrected=self.corrected | correct,
            was_cut=self.was_cut | ~correct,
        )
