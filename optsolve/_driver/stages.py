"""What follows the certificate's findings: the end, more steps, or a new start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from optsolve._certificate.findings import Findings
from optsolve._certificate.verdict import verdict
from optsolve._driver.run import SEEKING, STARTING, Code, Run
from optsolve._jax.fusion import once
from optsolve._linear.vectors import Flag, bump
from optsolve._methods.method import STUCK, Context, Method, Stage
from optsolve._solution import RESULTS, RUNNING, to_code

DIVERGED = to_code(RESULTS.nonlinear_divergence)
NONFINITE = to_code(RESULTS.nonfinite)
NONFINITE_INPUT = to_code(RESULTS.nonfinite_input)
_UNBOUNDED = to_code(RESULTS.unbounded)
# After a refusal, the method's estimate must fall by this factor before it is believed.
_DISTRUST = 8


def is_stuck(ending: Code) -> Flag:
    """Whether the method ran out of steps to try, which it may do at a solution."""
    return (ending == STUCK) | (ending == NONFINITE)


def has_failed(ending: Code) -> Flag:
    """Whether the method itself knows that there is no solution to certify."""
    return (ending > 0) & (ending != NONFINITE)


class Stages(NamedTuple):
    context: Context
    stages: list[Stage]

    @property
    def methods(self) -> list[Method]:
        return list({id(stage.method): stage.method for stage in self.stages}.values())

    def read(self, index: Int[Array, ""], field: Callable[[Stage], Any]) -> Array:
        """A flag or a count of the stage with that index, or of the last."""
        *earlier, last = (np.asarray(field(stage)) for stage in self.stages)
        found = jnp.asarray(last, bool if last.dtype == bool else np.int32)
        for place, value in enumerate(earlier):
            if value != last:
                found = jnp.where(index == place, value.astype(found.dtype), found)
        return found

    def is_spent(self, run: Run) -> Flag:
        return run.steps >= self.read(run.stage, lambda stage: stage.most_steps)

    def _code(self, method: Method, run: Run, findings: Findings) -> Code:
        """How the stage ends, or `RUNNING` if its point is refused but it can go on."""
        stuck, progress = is_stuck(run.ending), run.progress
        failure = jnp.where(run.ending == NONFINITE, NONFINITE, findings.failure)
        failure = failure if method.refusal is None else to_code(method.refusal)
        code = verdict(findings, stuck, jnp.where(stuck, failure, RUNNING))
        problem, y0 = self.context.problem, self.context.y0
        fall = progress.fall(problem, run.answer.value)
        # Under constraints the objective may have to rise.
        descends = not (problem.seeks_zero or method.takes_constraints)
        limit = fall if descends else jnp.inf
        ran_away = progress.ran_away(y0, run.answer.y, findings.hidden, limit)
        runaway = DIVERGED
        if method.takes_constraints:
            runaway = jnp.where(progress.still_falls(fall), _UNBOUNDED, DIVERGED)
        code = jnp.where(ran_away & (code != RUNNING), runaway, code)
        return jnp.where(has_failed(run.ending), run.ending, code)

    def conclude(self, method: Method, run: Run, findings: Findings) -> Run:
        code, progress = once(self._code(method, run, findings)), run.progress
        hopeless = (code == DIVERGED) | (code == _UNBOUNDED) | (code == NONFINITE_INPUT)
        failed = (code > 0) & ~hopeless
        # A method starts again off a saddle or after a stall, while that leads lower.
        retries = self.read(run.stage, lambda s: s.retries) & ~self.is_spent(run)
        again = findings.improvable | failed & retries
        again &= progress.gained & ~hopeless & ~has_failed(run.ending)
        again &= method.starts_at_y0
        onward = failed & ~again & (run.stage + 1 < len(self.stages))
        anew = self.read(run.stage + 1, lambda s: s.from_start)
        start = jnp.where(anew, self.context.y0, run.answer.y)
        # A second try from the start explains nothing about the best point.
        was_anew = self.read(run.stage, lambda s: s.from_start)
        code = jnp.where(failed & was_anew, run.failure, code)
        restart = again | onward
        bar = jnp.minimum(progress.least_error, progress.bar) / _DISTRUST
        return run._replace(
            trial=jnp.where(onward, start, jnp.where(again, run.probe, run.trial)),
            phase=jnp.where(restart, STARTING, SEEKING),
            stage=bump(run.stage, onward),
            failure=code,
            code=jnp.where(restart, RUNNING, code),
            progress=progress._replace(
                bar=jnp.where(restart, 1, bar),
                gained=jnp.where(restart, onward, progress.gained),
            ),
        )
