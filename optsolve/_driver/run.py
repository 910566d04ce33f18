"""What the loop carries from pass to pass, and what it hands back."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from optsolve._certificate.verdict import SUCCESS_AT_KINK
from optsolve._driver.progress import Progress
from optsolve._jax.packing import Packed
from optsolve._linear.lu import LUFactors
from optsolve._linear.vectors import Flag, Vector, count, stack
from optsolve._models.model import Local
from optsolve._problem.differences import Curvature
from optsolve._problem.problem import Evaluation
from optsolve._solution import RESULTS, RUNNING, SUCCESS, History, to_code

Code = Int[Array, ""]

# What an evaluation is for: to start a method, or for its step. At 1 the certificate is
# yet to be asked, and from 2 the phase counts its probes.
STARTING, SEEKING = np.int32(-1), np.int32(0)
OUT_OF_STEPS = to_code(RESULTS.nonlinear_max_steps_reached)
NO_CULPRIT = np.array([-1, -1], np.int32)


class Answer(NamedTuple):
    y: Vector
    value: Float[Array, " m"]
    extras: list[Array]


class Slot(NamedTuple):
    """What is kept for one method."""

    here: Local  # its model at the best point
    state: Any
    probes: Any  # the certificate's memory


class Run(NamedTuple):
    """Everything needed to resume a solve."""

    trial: Vector  # the method's next point
    probe: Vector  # the certificate's
    phase: Int[Array, ""]
    stage: Int[Array, ""]
    ending: Code  # why the method stopped; `RUNNING` if it believes itself done
    failure: Code  # of the last stage that went on from the best point
    code: Code
    answer: Answer
    progress: Progress
    slots: tuple[Slot, ...]
    evaluations: Int[Array, ""]
    steps: Int[Array, ""]  # -1 before the first evaluation, which is not a step
    jacobians: Int[Array, ""]
    culprit: Int[Array, " 2"]
    curvature: Curvature | None  # of the latest trial or first probe, if it has one
    history: History | None

    @property
    def asked(self) -> Vector:
        """The point to evaluate next."""
        return jnp.where(self.phase > 0, self.probe, self.trial)

    @property
    def asks_first_probe(self) -> Flag:
        return (self.phase == 2) & (self.code == RUNNING)

    def goes_on(self, last_step: Any) -> Flag:
        going = self.code == RUNNING
        if last_step is None:
            return going
        return going & ((self.steps < last_step) | (self.phase > 0))

    @property
    def result(self) -> Code:
        code = jnp.where(self.code == RUNNING, OUT_OF_STEPS, self.code)
        return jnp.where(code == SUCCESS_AT_KINK, SUCCESS, code)

    def with_slot(self, index: int, **changes: Any) -> "Run":
        slots = list(self.slots)
        slots[index] = slots[index]._replace(**changes)
        return self._replace(slots=tuple(slots))


class State(NamedTuple):
    """A `Solution`'s."""

    run: Packed[Run] | None
    # Apart from the run, so that raising an error keeps none of that alive.
    culprit: Int[Array, " 2"]
    curvature: Any = None  # for a fit's errors: a `Curvature`, or `factor_columns`


class Finished(NamedTuple):
    answer: Answer
    code: Code
    at_kink: Any
    steps: Int[Array, ""]
    evaluations: Int[Array, ""]
    jacobians: Int[Array, ""]
    history: History | None
    state: State
    report: Any = None  # the first method's
    factors: LUFactors | None = None  # of the Jacobian at the answer


def _first_not_finite(x: Array | None) -> Int[Array, ""]:
    if x is None:
        return count(-1)
    bad = ~jnp.isfinite(x).ravel()
    return jnp.where(bad.any(), lax.argmax(bad, 0, np.int32), -1)


def culprit_in(seen: Evaluation) -> Int[Array, " 2"]:
    """The output that is not finite, and the unknown if it is a slope that is not."""
    output, size = _first_not_finite(seen.value), count(len(seen.y))
    entry = _first_not_finite(seen.gradient if seen.jacobian is None else seen.jacobian)
    in_slope = (output < 0) & (entry >= 0)
    output = jnp.where(in_slope, lax.div(entry, size), output)
    return stack([output, jnp.where(in_slope, lax.rem(entry, size), -1)])
