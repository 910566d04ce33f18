"""The one loop. Each pass evaluates the function once, for a method or the certificate.

A method proposes points until its own estimate of the error is within tolerance, or it
stalls. Then the certificate probes the best point. A point that it refuses goes back to
the method, or on to the next stage.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import (
    any_lane,
    if_any,
    select,
    unless,
    when,
    while_loop,
)
from optsolve._batching.held import static_if_held
from optsolve._certificate.findings import Candidate, Examiner, Probe
from optsolve._certificate.verdict import SUCCESS_AT_KINK, examiner_for
from optsolve._driver.checkpointed import checkpointed_loop
from optsolve._driver.progress import Progress
from optsolve._driver.run import (
    NO_CULPRIT,
    SEEKING,
    STARTING,
    Answer,
    Code,
    Finished,
    Run,
    Slot,
    State,
    culprit_in,
)
from optsolve._driver.stages import (
    DIVERGED,
    NONFINITE,
    NONFINITE_INPUT,
    Stages,
    has_failed,
    is_stuck,
)
from optsolve._jax.fusion import once
from optsolve._jax.packing import packed
from optsolve._linear.system import constant
from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    bump,
    count,
    norm,
    stack,
)
from optsolve._methods.method import (
    STUCK,
    Context,
    Method,
    Proposal,
    Stage,
    Turn,
    model_of,
)
from optsolve._models.model import Local, Model
from optsolve._problem.problem import Evaluation, Problem
from optsolve._solution import RUNNING, History

# A loop that is differentiated needs a limit on its passes, and probes are not steps.
_PASSES_PER_STEP, _SPARE_PASSES = 8, 32

Observer = Callable[[Int[Array, ""], Scalar], None]


class Loop(NamedTuple):
    context: Context
    stages: Stages
    observe: Observer | None = None
    unrecorded: Any = 0  # evaluations from before it was resumed

    def _examiner(self, method: Method) -> Examiner:
        return examiner_for(method.model(self.context.problem), self.context.tolerance)

    @property
    def _first_model(self) -> Model:
        """It says what each evaluation comes with."""
        return model_of(self.stages.methods[0], self.context)

    def _evaluate(self, run: Run) -> Evaluation:
        """The one place where a solve calls the user's function."""
        problem, y, last = self.context.problem, run.asked, run.answer

        def at(problem: Problem, y: Vector) -> Evaluation:
            model = model_of(
                self.stages.methods[0], self.context._replace(problem=problem)
            )
            return model.evaluate(y, run.asks_first_probe)

        if not self.context.unrolled:
            return at(problem, y)
        # Look first, so that no NaN enters the computation that is differentiated.
        look = at(constant(problem), lax.stop_gradient(y))._replace(extras=[])
        finite = stack([all_finite(x) for x in jax.tree.leaves(look)]).all()
        seen = at(problem, jnp.where(finite, y, last.y))
        return seen._replace(y=jnp.where(all_finite(y), y, last.y), usable=finite)

    def begin(self, refused: Any) -> Run:
        problem, y0 = self.context.problem, self.context.y0
        blank = self._first_model.blank(y0)
        starts = [method.start(self.context) for method in self.stages.methods]

        def slot(method: Method, start: tuple[Array, Any]) -> Slot:
            shapes = jax.eval_shape(lambda: model_of(method, self.context).at(blank))
            here = jax.tree.map(lambda x: lax.full_like(x, 0), shapes)
            here = here._replace(y=y0, merit=here.merit + jnp.inf)
            return Slot(here, start[1], self._examiner(method).blank(y0))

        return Run(
            trial=problem.project(starts[0][0]),
            probe=y0,
            phase=jnp.asarray(STARTING),
            stage=count(),
            ending=jnp.asarray(RUNNING),
            failure=jnp.asarray(RUNNING),
            code=jnp.asarray(refused),
            answer=Answer(*blank[:3]),
            progress=Progress.begin(y0),
            slots=tuple(map(slot, self.stages.methods, starts)),
            evaluations=count(),
            steps=count(-1),
            jacobians=count(),
            culprit=jnp.asarray(NO_CULPRIT),
            curvature=blank.curvature,
            history=None,
        )

    def _modelled(self, index: int, run: Run, seen: Evaluation) -> tuple[Local, Any]:
        """The model at `seen`, and how many Jacobians it took for itself."""
        model = model_of(self.stages.methods[index], self.context)
        damped = self.stages.read(run.stage, lambda stage: stage.damped)
        may_reuse = ~damped & (run.phase == SEEKING)
        there, taken = model.updated(seen, run.slots[index].here, may_reuse)
        if seen.usable is not None:
            there = there._replace(merit=jnp.where(seen.usable, there.merit, jnp.inf))
        return there, taken

    def _counted(self, run: Run, evaluations: Any, jacobians: Any) -> Run:
        """`jacobians` are those that did not come with an evaluation."""
        run = run._replace(jacobians=bump(run.jacobians, jacobians))
        brought = evaluations if self._first_model.derivative else 0
        return run._replace(
            evaluations=bump(run.evaluations, evaluations),
            jacobians=bump(run.jacobians, brought),
        )

    def _turn(self, index: int, run: Run, seen: Evaluation, there: Local) -> Turn:
        here = run.slots[index].here
        slack = MANY_ROUNDINGS * self.context.problem.epsilon * jnp.abs(there.merit)
        return Turn(
            seen,
            there,
            here,
            fresh=run.phase == STARTING,
            damped=self.stages.read(run.stage, lambda stage: stage.damped),
            extent=run.progress.extent,
            first_objective=run.progress.first_objective,
            no_worse=there.merit <= here.merit + slack,
        )

    def _ending(self, run: Run, turn: Turn, proposal: Proposal, here: Local) -> Code:
        """Why the method must stop, given a `run` whose progress is up to date."""
        patience = self.stages.read(run.stage, lambda stage: stage.patience)
        stuck = run.progress.has_stalled(patience, run.steps)
        stuck |= self.stages.is_spent(run)
        stuck |= proposal.ending == STUCK
        ending = jnp.where(turn.there.finite, STUCK, NONFINITE)
        ending = jnp.where(stuck, ending, RUNNING)
        ending = jnp.where(run.progress.overflows(here), DIVERGED, ending)
        return jnp.where(proposal.ending >= 0, proposal.ending, ending)

    def _recorded(self, run: Run, answer: Answer) -> Run:
        """`run`, a step later."""
        steps, history = run.steps + 1, run.history
        objective = self.context.problem.objective(answer.value)
        if history is not None:
            entry = steps - self.unrecorded
            history = History(
                history.objective.at[entry].set(objective),
                history.step_size.at[entry].set(norm(answer.y - run.answer.y)),
            )
        if self.observe is not None:
            self.observe(steps, objective)
        return run._replace(answer=answer, steps=steps, history=history)

    def _seek(
        self, index: int, run: Run, seen: Evaluation, there: Local, taken: Any
    ) -> Run:
        """Tell the method of a point, and take its proposal for the next."""
        method, first = self.stages.methods[index], run.steps < 0
        turn = self._turn(index, run, seen, there)
        proposal, state = method.step(self.context, turn, run.slots[index].state)
        here = select(proposal.accepted, there, turn.here)
        progress = run.progress.after(model_of(method, self.context), turn, proposal)
        run = run._replace(progress=progress).with_slot(index, here=here, state=state)
        unusable = first & ~there.finite & method.starts_at_y0
        ending = self._ending(run, turn, proposal, here)
        ending = once(jnp.where(unusable, NONFINITE_INPUT, ending))
        # A bracket's width bounds the error of its best end, whichever that is.
        believed = proposal.accepted | (not method.starts_at_y0)
        believed &= proposal.error <= progress.bar
        answer = select(proposal.accepted | first, Answer(*seen[:3]), run.answer)
        return self._recorded(self._counted(run, 1, taken), answer)._replace(
            trial=self.context.problem.project(proposal.trial),
            phase=(believed | (ending != RUNNING)).astype(np.int32),
            ending=ending,
            culprit=when(unusable, partial(culprit_in, seen), run.culprit),
        )

    def _certify(self, index: int, run: Run, probe: Probe) -> Run:
        """Tell the certificate of a probe, and act on its findings once it is done."""
        method, slot = self.stages.methods[index], run.slots[index]
        candidate = Candidate(
            slot.here,
            run.answer.value,
            is_stuck(run.ending),
            run.progress.extent,
            self.context.y0,
            run.progress.first_objective,
            method.report(slot.state),
        )
        candidate, probe, context = constant((candidate, probe, self.context))
        tolerance = method.tolerance_at(context.tolerance, candidate.here)
        examiner = examiner_for(method.model(context.problem), tolerance)
        findings, probes = examiner.examine(candidate, probe, slot.probes)
        point = self.context.problem.project(findings.point)
        run = run._replace(probe=point, phase=run.phase + 1)
        run = self._counted(run, probe.count > 0, 0).with_slot(index, probes=probes)
        done = once(findings.done | has_failed(run.ending))
        return select(done, self.stages.conclude(method, run, findings), run)

    def _pass(self, index: int, run: Run, seen: Evaluation, mine: Flag) -> Run:
        """`mine` says whether the solve is under way, with this method."""
        seeking, there = mine & (run.phase <= 0), None
        if self._examiner(self.stages.methods[index]).reads_model:
            there = self._modelled(index, run, seen)
            modelled = lambda: there
        else:  # a probe then needs no factorisation
            modelled = partial(self._modelled, index, run, seen)
        seek = lambda: self._seek(index, run, seen, *modelled())
        sought = unless(~seeking, seek, run)
        # In a batch the certificate waits for the rest, and so runs once for them all.
        asking = once(mine & (sought.phase > 0))
        ready = asking & ~any_lane(mine & ~asking)
        probe = Probe(sought.phase - 1, seen, there and there[0])
        return when(ready, partial(self._certify, index, sought, probe), sought)

    def advance(self, last: Any, run: Run) -> Run:
        return self.told(run, self._evaluate(run), run.goes_on(last))

    def told(self, run: Run, seen: Evaluation, active: Flag) -> Run:
        """`run`, after the evaluation that it asked for, if it is `active`."""
        if len(self.stages.stages) > 1:
            run = run._replace(stage=static_if_held(run.stage))
        kept = select(
            run.asks_first_probe | active & (run.phase <= 0),
            seen.curvature,
            run.curvature,
        )
        run, stage = run._replace(curvature=kept), run.stage
        if len(self.stages.methods) == 1:
            return self._pass(0, run, seen, active)
        for index, method in enumerate(self.stages.methods):
            mine = active & self.stages.read(stage, lambda s, m=method: s.method is m)
            run = if_any(
                mine, partial(self._pass, index, run, seen, mine), lambda r=run: r
            )
        return run

    def finish(self, run: Run, max_steps: int | None) -> Run:
        """Go on to the end, or for `max_steps` more steps."""
        last = None if max_steps is None else jnp.maximum(run.steps, 0) + max_steps

        going, advance = lambda run: run.goes_on(last), partial(self.advance, last)
        if checkpoints := self.context.unrolled:
            assert max_steps is not None
            passes = _PASSES_PER_STEP * max_steps + _SPARE_PASSES
            return checkpointed_loop(going, advance, run, passes, checkpoints)
        inputs = self.context.problem, self.context.tolerance
        return while_loop(lambda run: any_lane(going(run)), advance, run, inputs)


def drive(
    context: Context,
    stages: list[Stage],
    *,
    max_steps: int | None,
    refused: Any = RUNNING,
    resume: State | None = None,
    history: bool = False,
    observe: Observer | None = None,
) -> Finished:
    """Run `stages` in turn, unless `refused` is already a result code."""
    loop, y0 = Loop(context, Stages(context, stages), observe), context.y0
    if resume is None or resume.run is None:
        run = loop.begin(refused)
    else:
        run = resume.run.unpacked()
        loop = loop._replace(unrecorded=run.steps + 1)
    if history:
        assert max_steps is not None
        unwritten = jnp.full(max_steps + (resume is None), np.nan, y0.dtype)
        run = run._replace(history=History(unwritten, unwritten))
    run = loop.finish(run, max_steps)
    y = jnp.where(all_finite(run.answer.value), run.answer.y, y0)
    (method, *others), slot = loop.stages.methods, run.slots[0]
    model = method.model(context.problem)
    curvature = run.curvature or (None if others else model.factor_columns(slot.here))
    return Finished(
        run.answer._replace(y=y),
        run.result,
        run.code == SUCCESS_AT_KINK,
        jnp.maximum(run.steps, 0),
        run.evaluations,
        run.jacobians,
        run.history,
        State(packed(run._replace(history=None)), run.culprit, curvature),
        method.report(slot.state),
        None if others else model.exact_factors(slot.here),
    )
