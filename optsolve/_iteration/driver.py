"""The driver: it evaluates, counts, keeps the answer, and moves from stage to stage."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from optsolve._batching.control import (
    any_lane,
    each_lane,
    if_any,
    select,
    when,
    while_loop,
)
from optsolve._batching.scheduled import scheduled
from optsolve._iteration.checkpointed import checkpointed_loop
from optsolve._iteration.convergence import SUCCESS_AT_KINK, is_long, judge
from optsolve._iteration.method import Context, Method, Proposal, Stage
from optsolve._jax.fusion import once
from optsolve._jax.packing import Packed, packed
from optsolve._linear.vectors import Flag, Scalar, Vector, all_finite, bump, count, norm
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, RUNNING, SUCCESS, History, to_code

_WAITING = np.int32(-2)
OUT_OF_STEPS = to_code(RESULTS.nonlinear_max_steps_reached)
NO_CULPRIT = np.int32(-1), np.int32(-1)
_DIVERGED = to_code(RESULTS.nonlinear_divergence)
_RETRY = [to_code(x) for x in (RESULTS.stalled, RESULTS.singular, RESULTS.nonfinite)]

Observer = Callable[[Int[Array, ""], Scalar], None]


class Answer(NamedTuple):
    y: Vector
    value: Float[Array, " m"]
    extras: list[Array]


class _Attempt(NamedTuple):
    """How far one stage has got."""

    trial: Vector
    state: Any
    answer: Answer
    code: Int[Array, ""]
    evaluations: Int[Array, ""]
    # The output that was not finite at the start, and the unknown if it was a slope.
    culprit: tuple[Any, Any] = NO_CULPRIT


class Run(NamedTuple):
    """Everything needed to resume a solve."""

    attempts: tuple[Packed[_Attempt], ...]
    evaluations: Int[Array, ""]
    jacobians: Int[Array, ""]
    # Apart from the attempts, so that raising an error keeps none of them alive.
    culprit: Int[Array, " 2"]

    def first_state(self) -> Any:
        return self.attempts[0].unpacked().state


class Finished(NamedTuple):
    answer: Answer
    code: Int[Array, ""]
    run: Run
    history: History | None
    at_kink: Any = False


class _Carry(NamedTuple):
    attempt: _Attempt
    jacobians: Int[Array, ""]
    history: History | None


def _evaluate(
    problem: Problem, method: Method, y: Vector, thorough: bool = False
) -> tuple[Answer, Point, Flag]:
    """The one place where a solve calls the user's function."""
    derivative = None
    if not method.wants_derivative(problem):
        value, extras = problem.function(y)
    elif method.kind == "minimum":
        value, derivative, extras = problem.with_gradient(y)
    else:
        value, derivative, extras = problem.with_jacobian(y)
    value = once(value)
    # Stored as forward mode gives it, a column after another.
    derivative = None if derivative is None else once(derivative.T).T
    seen = problem.objective(value) if method.kind == "minimum" else value
    finite = all_finite(y)
    if thorough or not method.checks_finiteness():
        finite &= all_finite(seen) & (derivative is None or all_finite(derivative))
    return Answer(y, value, extras), Point(y, seen, derivative), finite


def _evaluate_differentiably(
    problem: Problem, method: Method, y: Vector, fallback: Vector
) -> tuple[Answer, Point, Flag]:
    """Look first, so that no NaN enters the computation that is differentiated."""
    fixed_problem, fixed_y = lax.stop_gradient((problem, y))
    *_, finite = _evaluate(fixed_problem, method, fixed_y, thorough=True)
    answer, point, _ = _evaluate(problem, method, jnp.where(finite, y, fallback))
    return answer, point._replace(y=jnp.where(all_finite(y), y, fallback)), finite


def _culprit(point: Point) -> tuple[Int[Array, ""], Int[Array, ""]]:
    def first(x: Array) -> Int[Array, ""]:
        bad = ~jnp.isfinite(x).ravel()
        return jnp.where(bad.any(), lax.argmax(bad, 0, np.int32), -1)

    output = first(point.value)
    if point.derivative is None:
        return output, count(-1)
    entry, size = first(point.derivative), len(point.y)
    in_slope = (output < 0) & (entry >= 0)
    return jnp.where(in_slope, entry // size, output), jnp.where(
        in_slope, entry % size, -1
    )


class _Quick(NamedTuple):
    """A pass without safeguards, and the evaluation in case it needs them."""

    seen: tuple[Answer, Point, Flag]
    fine: Flag
    after: _Carry

    def transposed(self) -> "_Quick":
        """A loop carries a Jacobian by columns, which is how it is computed."""
        answer, point, finite = self.seen
        point = point._replace(derivative=jax.tree.map(jnp.transpose, point.derivative))
        return self._replace(seen=(answer, point, finite))


class _Loop(NamedTuple):
    """The body of a stage's loop."""

    context: Context
    method: Method
    observe: Observer | None
    before: Int[Array, ""]  # evaluations made by earlier stages
    keep_going: Callable[[_Carry], Flag]

    @property
    def nests(self) -> bool:
        """Whether quick passes get a loop of their own."""
        plain = not self.context.unrolled and self.observe is None
        return plain and self.method.has_quick_pass(self.context.problem)

    def evaluate(self, attempt: _Attempt) -> tuple[Answer, Point, Flag]:
        problem = self.context.problem
        if self.context.unrolled:
            return _evaluate_differentiably(
                problem, self.method, attempt.trial, attempt.answer.y
            )
        return _evaluate(problem, self.method, attempt.trial)

    def record(
        self, carry: _Carry, answer: Answer, proposal: Proposal, state: Any
    ) -> _Carry:
        problem, attempt, history = self.context.problem, carry.attempt, carry.history
        answer = select(
            proposal.accepted | (attempt.evaluations == 0), answer, attempt.answer
        )
        if history is not None:
            index = self.before + attempt.evaluations
            # A quick pass may have taken the step already.
            step = jnp.fmax(norm(answer.y - attempt.answer.y), history.step_size[index])
            entry = problem.objective(answer.value), step
            history = History(
                *(h.at[index].set(x) for h, x in zip(history, entry, strict=True))
            )
        jacobians = bump(carry.jacobians, proposal.jacobians) + int(
            self.method.wants_derivative(problem)
        )
        trial, code = problem.project(proposal.trial), judge(proposal.evidence)
        return _Carry(
            _Attempt(
                trial, state, answer, code, attempt.evaluations + 1, attempt.culprit
            ),
            jacobians,
            history,
        )

    def advance(self, carry: _Carry, seen: tuple[Answer, Point, Flag]) -> _Carry:
        answer, point, finite = seen
        reply = self.method.advance(self.context, point, finite, carry.attempt.state)
        carry = self.record(carry, answer, *reply)
        refused = carry.attempt.code == to_code(RESULTS.nonfinite_input)
        culprit = when(refused, partial(_culprit, point), carry.attempt.culprit)
        return carry._replace(attempt=carry.attempt._replace(culprit=culprit))

    def quick_pass(self, carry: _Carry) -> _Quick:
        seen = answer, point, finite = self.evaluate(carry.attempt)
        state = carry.attempt.state
        fine, *reply = self.method.quick_pass(self.context, point, finite, state)
        after = self.record(carry, answer, *reply)
        # An evaluation that is left to `advance` is counted there.
        attempt = after.attempt._replace(
            trial=jnp.where(fine, after.attempt.trial, carry.attempt.trial),
            code=jnp.where(fine, after.attempt.code, carry.attempt.code),
            evaluations=bump(carry.attempt.evaluations, fine),
        )
        jacobians = jnp.where(fine, after.jacobians, carry.jacobians)
        return _Quick(seen, fine, _Carry(attempt, jacobians, after.history))

    def quick_passes(self, carry: _Carry) -> _Quick:
        """Their own loop carries none of the state that they leave alone."""
        if not self.nests:
            return self.quick_pass(carry)
        y, yes = carry.attempt.answer.y, jnp.asarray(True)
        point = self.method.blank_point(self.context.problem, y)
        first = _Quick((carry.attempt.answer, point, yes), yes, carry)
        goes_on = lambda last: last.fine & self.keep_going(last.after)

        def again(last: _Quick) -> _Quick:
            new = self.quick_pass(last.after).transposed()
            # A lane that waits for `advance` keeps its trial, so sees the same again.
            return select(each_lane(goes_on(last)), new, last._replace(seen=new.seen))

        last = while_loop(
            lambda last: any_lane(goes_on(last)),
            again,
            first.transposed(),
            like=self.context.problem,
        )
        return last.transposed()

    def __call__(self, carry: _Carry) -> _Carry:
        index = self.before + carry.attempt.evaluations
        if self.method.has_quick_pass(self.context.problem):
            seen, fine, carry = self.quick_passes(carry)
            given = carry, seen
            if self.context.unrolled:
                # Other lanes run `advance` too, and must take no NaN back from it.
                wanted = ~fine & self.keep_going(carry)
                given = select(wanted, given, lax.stop_gradient(given))
            carry = when(~fine, partial(self.advance, *given), carry)
        else:
            carry = self.advance(carry, self.evaluate(carry.attempt))
        if self.observe is not None:
            self.observe(
                index, self.context.problem.objective(carry.attempt.answer.value)
            )
        return carry


def _blank_answer(problem: Problem, y: Vector) -> Answer:
    def blank(aval: Any) -> Array:
        inexact = jnp.issubdtype(aval.dtype, np.inexact)
        return (
            jnp.full(aval.shape, np.nan, aval.dtype)
            if inexact
            else lax.full_like(aval, 0)
        )

    value, *extras = map(blank, problem.function.jaxpr.out_avals)
    return Answer(y, value, extras)


def _begin(context: Context, method: Method, y: Vector, code: Any) -> _Attempt:
    trial, state = method.start(context, y)
    answer = _blank_answer(context.problem, y)
    return _Attempt(
        context.problem.project(trial), state, answer, jnp.asarray(code), count()
    )


class _Standing(NamedTuple):
    """The outcome of the stages so far."""

    best: Answer
    code: Int[Array, ""]
    used: Int[Array, ""]  # evaluations, in this call
    jacobians: Int[Array, ""]
    history: History | None


class _Limits(NamedTuple):
    budget: int | None  # of evaluations, for all stages
    observe: Observer | None


def _iterate(
    context: Context, stage: Stage, limits: _Limits, so_far: _Standing, start: _Attempt
) -> tuple[_Standing, _Attempt]:
    """Run one stage to its end. The standing's answer and code are its own."""
    budget, most = limits.budget, stage.step_limit(limits.budget)
    before = so_far.used - start.evaluations

    def keep_going(carry: _Carry) -> Flag:
        go, done = carry.attempt.code == RUNNING, carry.attempt.evaluations
        go = go if budget is None else go & (before + done < budget)
        return go if most is None else go & (done < most)

    body = _Loop(context, stage.method, limits.observe, before, keep_going)
    carry = _Carry(start, so_far.jacobians, so_far.history)
    if context.unrolled:
        assert budget is not None
        carry = checkpointed_loop(keep_going, body, carry, budget, context.unrolled)
    else:
        like = context.problem, context.tolerance
        # Quick passes leave a finished lane alone, so their caller need not mask it.
        go = (lambda carry: any_lane(keep_going(carry))) if body.nests else keep_going
        carry = while_loop(go, body, carry, like)
    attempt, code = carry.attempt, carry.attempt.code
    if most is not None:
        tired = (code == RUNNING) & (attempt.evaluations >= most)
        code = jnp.where(tired, to_code(RESULTS.stalled), code)
    return _Standing(
        attempt.answer, code, before + attempt.evaluations, *carry[1:]
    ), attempt


def _is_wanted(stage: Stage, code: Int[Array, ""]) -> Flag:
    # From a point that has run away, another method could only run further.
    after = _RETRY + [_DIVERGED] * stage.restart + [SUCCESS] * stage.second_opinion
    return reduce(jnp.logical_or, [code == other for other in after])


def _better(problem: Problem, old: _Standing, new: _Standing) -> _Standing:
    """`new`, with the answer and the verdict of whichever stage did better."""
    merits = [problem.optimality.merit(x.best.value) for x in (new, old)]
    lower = (merits[0] <= merits[1]) & (new.code != to_code(RESULTS.nonfinite_input))
    # Only a lower point some way off, as beyond a saddle, overturns a success.
    overturned = lower & is_long(problem, new.best.y - old.best.y, old.best.y)
    stands = (old.code == SUCCESS) & ~overturned
    better = (new.code == SUCCESS) | (new.code == SUCCESS_AT_KINK) | lower & ~stands
    # The verdict describes the point returned, unless more steps could help.
    code = jnp.where(better | (new.code == RUNNING), new.code, old.code)
    return new._replace(best=select(better, new.best, old.best), code=code)


def _fall_back(
    context: Context,
    stage: Stage,
    limits: _Limits,
    so_far: _Standing,
    saved: _Attempt | None,
) -> tuple[_Standing, Packed[_Attempt]]:
    """Run a later stage if those before it failed, and keep the better outcome."""
    wanted = _is_wanted(stage, so_far.code)
    y = context.y0 if stage.restart else so_far.best.y
    begin = partial(_begin, context, stage.method, y)

    def run() -> tuple[_Standing, Packed[_Attempt]]:
        start = begin(jnp.where(wanted, RUNNING, _WAITING))
        if saved is not None:
            start = select(saved.code == _WAITING, start, saved)
        new, attempt = _iterate(context, stage, limits, so_far, start)
        better = _better(context.problem, so_far, new)
        return select(wanted, better, so_far), packed(attempt)

    if context.unrolled:
        return run()
    skip = lambda: (so_far, packed(begin(_WAITING)))
    return if_any(wanted, partial(scheduled, run), skip)


def _first_stage(
    context: Context,
    stage: Stage,
    limits: _Limits,
    refused: Int[Array, ""],
    resume: Run | None,
    history: bool,
) -> tuple[_Standing, Packed[_Attempt], Int[Array, " 2"]]:
    y0, records = context.y0, None
    if resume is None:
        start, jacobians = _begin(context, stage.method, y0, refused), count()
    else:
        start, jacobians = resume.attempts[0].unpacked(), resume.jacobians
    if history:
        records = History(*[jnp.full(limits.budget, np.nan, y0.dtype)] * 2)
    nothing = _Standing(start.answer, start.code, count(), jacobians, records)
    standing, attempt = _iterate(context, stage, limits, nothing, start)
    best = standing.best
    best = best._replace(y=jnp.where(all_finite(best.value), best.y, y0))
    return standing._replace(best=best), packed(attempt), jnp.stack(attempt.culprit)


def _finished(
    standing: _Standing, attempts: list[Packed[_Attempt]], culprit: Array, earlier: Any
) -> Finished:
    best, code, used, jacobians, records = standing
    run = Run(tuple(attempts), used + earlier, jacobians, culprit)
    at_kink = code == SUCCESS_AT_KINK
    code = jnp.where(code == RUNNING, OUT_OF_STEPS, jnp.where(at_kink, SUCCESS, code))
    return Finished(best, code, run, records, at_kink)


def drive(
    context: Context,
    stages: list[Stage],
    *,
    max_steps: int | None,
    refused: Int[Array, ""],
    resume: Run | None = None,
    history: bool = False,
    observe: Observer | None = None,
) -> Finished:
    """Run `stages` in turn, unless `refused` is already a result code.

    Each is scheduled by itself, so a batch pays only for the stages that it needs.
    """
    # The first evaluation is not a step.
    budget = None if max_steps is None else max_steps + (resume is None)
    limits = _Limits(budget, observe)
    first = partial(_first_stage, context, stages[0], limits, refused, resume, history)
    standing, attempt, culprit = first() if context.unrolled else scheduled(first)
    attempts = [attempt]
    for index, stage in enumerate(stages[1:], 1):
        saved = None if resume is None else resume.attempts[index].unpacked()
        standing, attempt = _fall_back(context, stage, limits, standing, saved)
        attempts.append(attempt)
    earlier = 0 if resume is None else resume.evaluations
    return _finished(standing, attempts, culprit, earlier)
