"""The driver: it evaluates, counts, keeps the answer, and moves from stage to stage."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from optsolve._batching.control import if_any, select, while_loop
from optsolve._batching.scheduled import scheduled
from optsolve._iteration.checkpointed import checkpointed_loop
from optsolve._iteration.method import Context, Method, Stage
from optsolve._jax.fusion import once
from optsolve._linear.vectors import Flag, Scalar, Vector, all_finite, bump, count, norm
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, RUNNING, SUCCESS, History, to_code

_WAITING = np.int32(-2)
OUT_OF_STEPS = to_code(RESULTS.nonlinear_max_steps_reached)
_RETRY = np.array(
    [
        to_code(getattr(RESULTS, name))
        for name in ("stalled", "singular", "nonfinite", "nonlinear_divergence")
    ]
)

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


class Run(NamedTuple):
    """Everything needed to resume a solve."""

    attempts: tuple[_Attempt, ...]
    evaluations: Int[Array, ""]
    jacobians: Int[Array, ""]


class Finished(NamedTuple):
    answer: Answer
    code: Int[Array, ""]
    run: Run
    history: History | None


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
    value, derivative = once((value, derivative))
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


def _pass(
    context: Context,
    method: Method,
    observe: Observer | None,
    before: Any,
    carry: _Carry,
) -> _Carry:
    problem, attempt = context.problem, carry.attempt
    if context.unrolled:
        seen = _evaluate_differentiably(
            problem, method, attempt.trial, attempt.answer.y
        )
    else:
        seen = _evaluate(problem, method, attempt.trial)
    answer, point, finite = seen
    proposal, state = method.advance(context, point, finite, attempt.state)
    answer = select(
        proposal.accepted | (attempt.evaluations == 0), answer, attempt.answer
    )
    history, index = carry.history, before + attempt.evaluations
    if history is not None:
        entry = problem.objective(answer.value), norm(answer.y - attempt.answer.y)
        history = History(
            *(h.at[index].set(x) for h, x in zip(history, entry, strict=True))
        )
    if observe is not None:
        observe(index, problem.objective(answer.value))
    jacobians = bump(carry.jacobians, proposal.jacobians) + int(
        point.derivative is not None
    )
    trial = problem.project(proposal.trial)
    attempt = _Attempt(trial, state, answer, proposal.code, attempt.evaluations + 1)
    return _Carry(attempt, jacobians, history)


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


def _level(problem: Problem, answer: Answer) -> Scalar:
    return answer.value[0] if problem.kind == "minimum" else norm(answer.value)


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
    budget, most = limits.budget, stage.most_steps
    before = so_far.used - start.evaluations

    def keep_going(carry: _Carry) -> Flag:
        go, done = carry.attempt.code == RUNNING, carry.attempt.evaluations
        go = go if budget is None else go & (before + done < budget)
        return go if most is None else go & (done < most)

    body = partial(_pass, context, stage.method, limits.observe, before)
    carry = _Carry(start, so_far.jacobians, so_far.history)
    if context.unrolled:
        assert budget is not None
        carry = checkpointed_loop(keep_going, body, carry, budget, context.unrolled)
    else:
        like = context.problem, context.tolerance
        carry = while_loop(keep_going, body, carry, like)
    attempt, code = carry.attempt, carry.attempt.code
    if most is not None:
        tired = (code == RUNNING) & (attempt.evaluations >= most)
        code = jnp.where(tired, to_code(RESULTS.stalled), code)
    return _Standing(
        attempt.answer, code, before + attempt.evaluations, *carry[1:]
    ), attempt


def _fall_back(
    context: Context,
    stage: Stage,
    limits: _Limits,
    so_far: _Standing,
    saved: _Attempt | None,
) -> tuple[_Standing, _Attempt]:
    """Run a later stage if those before it failed, and keep the better outcome."""
    problem, wanted = context.problem, jnp.isin(so_far.code, _RETRY)
    y = context.y0 if stage.restart else so_far.best.y
    begin = partial(_begin, context, stage.method, y)

    def run() -> tuple[_Standing, _Attempt]:
        start = begin(jnp.where(wanted, RUNNING, _WAITING))
        if saved is not None:
            start = select(saved.code == _WAITING, start, saved)
        new, attempt = _iterate(context, stage, limits, so_far, start)
        lower = _level(problem, new.best) <= _level(problem, so_far.best)
        lower &= new.code != to_code(RESULTS.nonfinite_input)
        better = (new.code == SUCCESS) | lower
        # The verdict describes the point returned, unless more steps could help.
        code = jnp.where(better | (new.code == RUNNING), new.code, so_far.code)
        best = select(better, new.best, so_far.best)
        return new._replace(best=best, code=code), attempt

    if context.unrolled:
        return run()
    return if_any(wanted, partial(scheduled, run), lambda: (so_far, begin(_WAITING)))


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
    y0 = context.y0
    # The first evaluation is not a step.
    budget = None if max_steps is None else max_steps + (resume is None)
    limits = _Limits(budget, observe)
    saved = [None] * len(stages) if resume is None else resume.attempts

    def first() -> tuple[_Standing, _Attempt]:
        start = saved[0] or _begin(context, stages[0].method, y0, refused)
        records = None
        if history:
            records = History(*[jnp.full(budget, np.nan, y0.dtype)] * 2)
        jacobians = count() if resume is None else resume.jacobians
        nothing = _Standing(start.answer, start.code, count(), jacobians, records)
        standing, attempt = _iterate(context, stages[0], limits, nothing, start)
        best = standing.best
        best = best._replace(y=jnp.where(all_finite(best.value), best.y, y0))
        return standing._replace(best=best), attempt

    standing, attempt = first() if context.unrolled else scheduled(first)
    attempts = [attempt]
    for stage, earlier in zip(stages[1:], saved[1:], strict=True):
        standing, attempt = _fall_back(context, stage, limits, standing, earlier)
        attempts.append(attempt)
    best, code, used, jacobians, records = standing
    total = used if resume is None else used + resume.evaluations
    run = Run(tuple(attempts), total, jacobians)
    return Finished(best, jnp.where(code == RUNNING, OUT_OF_STEPS, code), run, records)
