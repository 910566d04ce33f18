"""A step of SQP, and what it says of how the iteration is going."""

from typing import NamedTuple

import jax.numpy as jnp

from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    MANY_ROUNDINGS,
    Flag,
    Matrix,
    Scalar,
    Vector,
    dot,
    matvec,
    stack,
)
from optsolve._methods.method import ROOT_MARGIN
from optsolve._methods.sequential.merit import Search
from optsolve._methods.sequential.penalty import Penalty, spans, variation
from optsolve._methods.sequential.subproblem import Step
from optsolve._problem.tolerance import Tolerance, noise_share
from optsolve._programmes.basis import rounding
from optsolve._programmes.kkt import OUTWARD, FirstOrder, Multipliers
from optsolve._programmes.program import Rows
from optsolve._programmes.scaling import geometric_columns

# The Hessian counts as the Lagrangian's if its duals are off by less than this share.
_STALE_DUALS = 0.25
# A step that leaves this share of the violation is blocked by too soft a penalty.
_BLOCKED = 0.9
_ROUGHLY = 8  # a size need be right only to this factor


class Plan(NamedTuple):
    """A step, and what it was computed from."""

    at: FirstOrder
    hessian: Matrix  # the Lagrangian's, or Gauss and Newton's part of it
    duals: Rows  # that `hessian` was formed with
    is_exact: Flag  # whether the step came from all of the Lagrangian's
    size: Vector
    penalty: Penalty
    step: Step
    search: Search

    @property
    def is_elastic(self) -> Flag:
        return (jnp.abs(self.step.side) == 2).any()

    @property
    def is_blocked(self) -> Flag:
        return self._leaves_violated(_BLOCKED)

    def _leaves_violated(self, share: float) -> Flag:
        at, units = self.at, self.penalty.units
        after = dot(units, at.violation(at.values + self.search.change))
        return self.is_elastic & (after > share * dot(units, at.violation(at.values)))

    @property
    def is_current(self) -> Flag:
        """Whether the step came from the Lagrangian of its own duals."""
        at, new, scale = self.at, self.step.duals, spans(self.at, self.size)
        sizes = dot(jnp.maximum(jnp.abs(self.duals), jnp.abs(new)), scale)
        unseen = rounding(scale.dtype) ** 0.5 * variation(at, self.hessian, self.size)
        close = dot(jnp.abs(new - self.duals), scale) <= _STALE_DUALS * sizes + unseen
        close |= (at.gradient == 0).all() & ~self.is_elastic  # zeros will do
        return self.is_exact & close

    @property
    def multipliers(self) -> Multipliers:
        at, step = self.at, self.step
        off_bounds = at.is_bound & (at.gaps(step.side) != 0)
        is_newton = step.solved & step.is_newton & self.is_current & ~off_bounds.any()
        # Where the duals are infinite, no penalty quite closes the gap.
        is_newton &= ~self.is_elastic | self.penalty.is_rigid
        return Multipliers(
            jnp.where(step.solved, step.duals, 0),
            jnp.where(step.solved, step.side, 0),
            self.hessian,
            step.direction,
            self.search.slope,
            is_newton,
            step.is_flat,
        )

    def is_tight(self, tolerance: Tolerance) -> Flag:
        """Users judge feasibility by the constraints' values, as they judge a root."""
        at = self.at
        allowed = ROOT_MARGIN * at.moved_by(tolerance.at(at.y))
        allowed += rounding(allowed.dtype) * at.terms
        return (at.gaps(self.step.side) <= allowed).all() & ~self.is_elastic

    def is_negligible(self, tolerance: Tolerance, extent: Vector) -> Flag:
        """Whether the merit function may be too noisy to judge the step."""
        y = self.at.y
        noise = noise_share(tolerance.problem) * jnp.abs(y)
        short = tolerance.floor(y, extent, self.at.coupling) + noise
        slight = self.search.slope <= FEW_ROUNDINGS * self.search.rounding
        return slight | (jnp.abs(self.step.direction) <= short).all()

    def is_feasible(self, tolerance: Tolerance, extent: Vector) -> Flag:
        at = self.at
        allowed = at.moved_by(
            tolerance.floor(jnp.zeros_like(at.y), extent, at.coupling)
        )
        allowed += noise_share(tolerance.problem) * at.terms
        return (at.violation(at.values) <= allowed).all()

    def minimises_violation(self, negligible: Flag) -> Flag:
        """Whether no step can lower the violation, however much it costs."""
        all_of_it = 1 - rounding(self.size.dtype) ** 0.5
        idle = negligible | self._leaves_violated(all_of_it)
        return self.is_blocked & self.penalty.is_rigid & idle

    def has_left(self, start: Vector, ratio: float) -> Flag:
        """Whether an unknown is `ratio` times its first size, and still going."""
        y = self.at.y
        leaving = self.step.direction * y > OUTWARD * y**2
        return ((jnp.abs(y) > ratio * start) & leaving).any()

    def is_swamped(self, first_objective: Scalar, epsilon: float) -> Flag:
        """Whether it runs down a straight slope, which the rounding of the objective's
        curved terms is about to hide."""
        at, size = self.at, jnp.abs(self.at.y)
        noise = (
            MANY_ROUNDINGS * epsilon * dot(size, matvec(jnp.abs(self.hessian), size))
        )
        return noise > jnp.abs(first_objective - at.objective)


def natural_sizes(at: FirstOrder, hessian: Matrix) -> Vector:
    """For unknowns that start at zero: one, unless the problem is in other units.

    The distances to the limits, and the slopes beside the curvatures, are scaled as one
    more column, whose unknown is one.
    """
    ways = jnp.abs(stack([at.values - at.lower, at.values - at.upper]))
    ways = jnp.where(ways > 0, ways, jnp.inf).min(0)
    curvatures, slopes = jnp.abs(jnp.diagonal(hessian)), jnp.abs(at.gradient)
    rows = [jnp.abs(at.jacobian), jnp.diag(curvatures), slopes[None]]
    ends = jnp.concatenate([ways, slopes, jnp.zeros_like(slopes[:1])])
    sizes = jnp.concatenate([jnp.concatenate(rows), ends[:, None]], axis=1)
    columns = geometric_columns(sizes)
    # A row relates two columns only if it has an entry in both.
    present = (sizes > 0) & (sizes < jnp.inf)
    related = (present & (present.sum(1, keepdims=True) > 1)).any(0)
    natural = jnp.where(related[:-1] & related[-1], columns[:-1] / columns[-1], 1)
    return jnp.clip(1, natural / _ROUGHLY, natural * _ROUGHLY)
