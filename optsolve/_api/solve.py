"""One solve, from checked arguments to a `Solution`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int

from optsolve._api.flatten import Statement, flat_like, flatten
from optsolve._api.host import call_host
from optsolve._api.kkt import check_constrained, no_multipliers, with_multipliers
from optsolve._api.multistart import best_of_starts
from optsolve._api.unknowns import spread_over
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.adjoints import ImplicitAdjoint, RecursiveCheckpointAdjoint
from optsolve._derivatives.attach import (
    attach_derivative,
    floats_in,
    independent_of,
    with_floats_in,
)
from optsolve._derivatives.implicit import implicit_rule
from optsolve._derivatives.plan import plan_for
from optsolve._derivatives.unrolled import unrolled_rule
from optsolve._driver.loop import Observer, drive
from optsolve._driver.reporting import ProgressBar, print_step
from optsolve._driver.run import NO_CULPRIT, OUT_OF_STEPS, Answer, Finished, State
from optsolve._linear.system import constant
from optsolve._linear.vectors import Vector, all_finite, count
from optsolve._methods.auto import unwrapped
from optsolve._methods.method import Context, Method, Solver, Stage
from optsolve._methods.multistart import Multistart
from optsolve._problem.problem import Problem
from optsolve._problem.tolerance import Tolerance
from optsolve._solution import (
    RESULTS,
    RUNNING,
    SUCCESS,
    Solution,
    from_code,
    outcome,
    to_code,
)

_SOLVES = {
    "minimum": ("minimum", "least_squares", "root", "fixed_point"),
    "least_squares": ("least_squares", "root", "fixed_point"),
    "root": ("root", "fixed_point"),
    "fixed_point": ("fixed_point",),
}
ENTRY_POINTS = {
    "root": "root_find",
    "fixed_point": "fixed_point",
    "least_squares": "least_squares",
    "minimum": "minimise",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """How to solve a `Statement`."""

    solver: Solver
    adjoint: ImplicitAdjoint | RecursiveCheckpointAdjoint
    resume: Any
    max_steps: int | None = dataclasses.field(metadata={"static": True})
    throw: bool = dataclasses.field(metadata={"static": True})
    history: bool = dataclasses.field(metadata={"static": True})
    progress: bool = dataclasses.field(metadata={"static": True})
    # Of `solver` and `adjoint`, so that a change in what they read compiles again.
    contents: int = dataclasses.field(metadata={"static": True})


def _checked_stages(
    solver: Solver, problem: Problem, settings: Settings
) -> list[Stage]:
    stages, name = solver.stages(problem), type(solver).__name__
    check_constrained(stages, name, problem, settings.adjoint)
    for stage in stages:
        kind = stage.method.kind
        if problem.kind not in _SOLVES[kind]:
            raise TypeError(
                f"`solver` is `{name}`, which `{ENTRY_POINTS[problem.kind]}` cannot "
                f"use. Call `{ENTRY_POINTS[kind]}`, or pass `optsolve.Auto()`."
            )
        stage.method.check(problem)
    smooth = all(stage.method.is_smooth() for stage in stages)
    if isinstance(settings.adjoint, RecursiveCheckpointAdjoint) and not smooth:
        raise ValueError(
            f"`adjoint=RecursiveCheckpointAdjoint()` would be wrong for `{name}`, "
            "whose steps only compare values. Use `ImplicitAdjoint()`."
        )
    if problem.mode != "auto" and (
        not smooth or all(s.method.kind == "fixed_point" for s in stages)
    ):
        raise ValueError(
            f'`jacobian="{problem.mode}"` would be ignored: `{name}` takes no '
            "derivatives."
        )
    if problem.preconditioner is not None:
        requested = getattr(settings.adjoint, "linear_solver", None)
        if plan_for(problem, stages, requested).form != "free":
            raise ValueError(
                '`options["preconditioner"]` would be ignored: nothing here is a '
                "Krylov solve. Pass one, as in "
                "`Newton(linear_solver=lineax.GMRES(1e-8, 1e-8))`."
            )
    return stages


def _tolerance(solver: Solver, problem: Problem, y0: Vector) -> Tolerance:
    layout, (rtol_power, atol_power) = problem.layout, solver.default_powers

    def flat(given: Any, name: str) -> Vector:
        spread = spread_over(
            given, layout.unflatten(y0), np.nan, f"The solver's `{name}`"
        )
        return flat_like(spread, layout)

    def chosen(given: Any, name: str, default: Any) -> Any:
        if given is None:
            return default
        if isinstance(given, int | float):
            return float(given)
        given = flat(given, name)
        return jnp.where(jnp.isnan(given), default, given)

    # Half precision inside `fn` may touch only a small term, so it loosens no goal.
    epsilons = problem.spacings()
    rtol = chosen(solver.rtol, "rtol", epsilons**rtol_power)
    atol = chosen(solver.atol, "atol", epsilons**atol_power * layout.magnitude(y0))
    # Nothing can be located more finely than its own rounding.
    finest = 2 * epsilons
    rtol = (
        max(rtol, finest)
        if isinstance(rtol + finest, float)
        else jnp.maximum(rtol, finest)
    )
    return Tolerance(rtol, atol, problem, getattr(solver, "norm", None))


def _nothing_to_solve(problem: Problem, y0: Vector) -> Finished:
    value, extras = problem.function(y0)
    left = (value != 0).any() & problem.seeks_zero
    code = outcome(
        (~all_finite(value), RESULTS.nonfinite_input),
        (jnp.asarray(problem.size > 0), RESULTS.no_data),
        (left, RESULTS.stalled),
        otherwise=RESULTS.successful,
    )
    answer, state = Answer(y0, value, extras), State(None, jnp.asarray(NO_CULPRIT))
    return Finished(answer, code, False, count(), count(1), count(), None, state)


def _check_resumable(resume: Any, fresh: Any) -> None:
    describe = lambda run: jax.tree.map(lambda x: (jnp.shape(x), x.dtype), run)
    if not isinstance(resume, State) or describe(resume) != describe(fresh):
        raise ValueError(
            '`options["resume"]` must be the `state` of a solution to the same '
            "problem by the same solver."
        )


def _observer(verbose: Any, bar: ProgressBar | None) -> Observer | None:
    if callable(verbose):  # called as Optimistix calls it
        report: Callable[..., Any] = verbose
        return lambda step, objective: report(
            num_steps=("Step", step), loss_this_step=("Objective", objective)
        )
    if verbose:
        return print_step
    return None if bar is None else bar.count_step


def _differentiable(
    finished: Finished,
    settings: Settings,
    context: Context,
    stages: list[Stage],
    run: Callable[[Context], Finished],
    problem: Problem,
    answer: Answer,
) -> Answer:
    """The answer, with the derivative that `settings.adjoint` gives it."""
    adjoint = settings.adjoint
    if isinstance(adjoint, ImplicitAdjoint):
        plan = plan_for(problem, stages, adjoint.linear_solver, finished.factors)
        rule, inputs = implicit_rule(problem, plan, finished.at_kink, settings.throw)
    else:
        unrolled = context._replace(unrolled=max(adjoint.checkpoints or 16, 2))
        rule, inputs = unrolled_rule(lambda: floats_in(run(unrolled).answer))
    converged = finished.code == SUCCESS
    usable = converged | (finished.code == OUT_OF_STEPS) & all_finite(answer.value)
    flags = usable, converged, settings.throw
    attached = attach_derivative(rule, inputs, floats_in(answer), *flags)
    return with_floats_in(answer, attached)


def _context(
    statement: Statement, solver: Solver, first: Method, problem: Problem, y0: Vector
) -> Context:
    bracket = None if problem.box is None else (problem.box.lower, problem.box.upper)
    if first.leaves_bracket():
        unbounded = dataclasses.replace(problem.optimality, box=None)
        problem = dataclasses.replace(problem, optimality=unbounded)
    host, y0 = partial(call_host, statement, problem.layout), problem.project(y0)
    return Context(problem, y0, _tolerance(solver, problem, y0), host, bracket)


def _iterate(
    statement: Statement, settings: Settings, problem: Problem, y0: Vector, refused: Any
) -> tuple[Finished, tuple[Any, ...]]:
    solver = unwrapped(settings.solver)
    stages = _checked_stages(solver, problem, settings)
    if problem.box is not None:
        crossed = ~(problem.box.lower <= problem.box.upper).all()
        refused = jnp.where(crossed, to_code(RESULTS.bad_bounds), refused)
    context = _context(statement, solver, stages[0].method, problem, y0)
    run = partial(drive, stages=stages, max_steps=settings.max_steps, refused=refused)
    if settings.resume is not None:
        _check_resumable(settings.resume, jax.eval_shape(lambda: run(context).state))
        run = partial(run, resume=settings.resume)

    bar = ProgressBar("step") if settings.progress else None
    observe = _observer(getattr(solver, "verbose", False), bar)
    seek = partial(run, constant(context), history=settings.history, observe=observe)
    finished = scheduled(seek)
    if bar is not None:
        bar.close_after(finished.code)
    attach = partial(_differentiable, finished, settings, context, stages, run)
    answer, multipliers = with_multipliers(context.problem, finished, attach)
    return finished._replace(answer=answer), multipliers


def solve(
    statement: Statement, settings: Settings, refused: Int[ArrayLike, ""] = RUNNING
) -> Solution:
    """Solve, unless `refused` is already a result code. Never raises at run time."""
    if isinstance(settings.solver, Multistart):
        return best_of_starts(solve, statement, settings, refused)
    problem, y0, rebuild_outputs = flatten(statement)
    if problem.size == 0 or problem.outputs == 0:
        finished, multipliers = _nothing_to_solve(problem, y0), no_multipliers(problem)
    else:
        finished, multipliers = _iterate(statement, settings, problem, y0, refused)
    answer, limit = finished.answer, settings.max_steps
    stats = {
        "num_steps": finished.steps,
        "max_steps": None if limit is None else count(limit),
        "num_evaluations": finished.evaluations,
        "num_jacobians": finished.jacobians,
    }
    value = statement.whole(problem.layout.unflatten(independent_of(y0, answer.y)))
    fun, aux = rebuild_outputs(answer.value, answer.extras)
    result, history = from_code(finished.code), finished.history
    return Solution(
        value, result, fun, aux, stats, history, finished.state, multipliers
    )
