"""What the certificate is asked, and what it finds."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from optsolve._linear.vectors import Flag, Scalar, Vector
from optsolve._models.model import Local, Model, Quadratic
from optsolve._problem.problem import Evaluation, Problem
from optsolve._problem.tolerance import Tolerance
from optsolve._solution import RESULTS, to_code

STALLED, SINGULAR = to_code(RESULTS.stalled), to_code(RESULTS.singular)


class Candidate(NamedTuple):
    """A point that may be a solution. Nothing in it says how it was reached."""

    here: Local
    value: Float[Array, " m"]
    stuck: Flag  # whether no closer point is to be had, so that the floor will do
    # What gives the unknowns and the objective a size: the largest that each unknown
    # has been, and the start.
    extent: Vector
    y0: Vector
    first_objective: Scalar
    multipliers: Any  # of the constraints, if the method takes any


class Probe(NamedTuple):
    """The latest point that the certificate asked for."""

    count: Int[Array, ""]  # zero before the first, when the rest means nothing
    seen: Evaluation
    there: Any  # its `Local`, if the examiner `reads_model`


class Findings(NamedTuple):
    point: Vector  # to probe next; or once `done`, to start again from
    done: Flag
    accurate: Any  # whether the error is within tolerance
    at_floor: Any  # whether rounding, noise or a kink explains it
    improvable: Any = False  # whether `point` may be better, even so
    at_kink: Any = False  # whether the gradient jumps here, instead of vanishing
    failure: Any = STALLED  # what to call it if the point is no solution
    # If the condition did not change measurably in some direction, the most that it
    # could be there unseen, per relative change in `y`. Otherwise zero.
    hidden: Any = 0.0


class Examiner(eqx.Module):
    """Tests one kind of optimality condition, by probing the function near the point.

    It is told one probe at a time, since the driver alone calls the function.
    """

    model: Model
    tolerance: Tolerance

    @property
    def problem(self) -> Problem:
        return self.model.problem

    @property
    def quadratic(self) -> Quadratic:
        assert isinstance(self.model, Quadratic)
        return self.model

    @property
    def reads_model(self) -> bool:
        return False

    def blank(self, y: Vector) -> Any:
        """Zeros, in the shape of what it remembers between probes."""

    @abc.abstractmethod
    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        """The findings so far, which count only once they are `done`."""

    def within_bounds(self, y: Vector, step: Vector) -> Vector:
        """`y + step`, turned back in each unknown that is on a bound."""
        if self.problem.box is None:
            return y + step
        return y + jnp.where(self.problem.project(y + step) == y, -step, step)
