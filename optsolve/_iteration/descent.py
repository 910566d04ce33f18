"""The loop shared by line-search minimisers. A method supplies only the direction."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select, when
from optsolve._iteration import line_search
from optsolve._iteration.convergence import (
    Sensitivity,
    explained_by,
    faintness,
    has_run_away,
    is_flat,
    probe_point,
    reaches_zero,
)
from optsolve._iteration.line_search import Search
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    bump,
    count,
    divide,
    dot,
    largest,
    mask,
    normaliser,
)
from optsolve._problem.problem import Kind, Point, Problem
from optsolve._solution import RESULTS, outcome


class Secant(NamedTuple):
    """A step and the gradient's change over it, scaled so that the change is near 1."""

    step: Vector
    change: Vector
    curvature: Scalar  # `step . change`; positive


class _Course(NamedTuple):
    """Where the method is heading from the accepted point."""

    memory: Any
    direction: Vector
    search: Search
    fresh: Flag  # whether the memory has yet to learn the function's scale
    error: Scalar  # in tolerances


class _State(NamedTuple):
    point: Point
    course: _Course
    sensitivity: Sensitivity
    first_value: Scalar
    least_error: Scalar
    extent: Vector
    searches: Int[Array, ""]
    idle: Int[Array, ""]  # searches since the last real progress
    first: Flag
    probing: Flag  # whether the trial is a probe of a stall
    restarted: Flag  # whether nothing has been gained since the memory was dropped


def _held(problem: Problem, point: Point) -> tuple[Vector, Scalar, Vector]:
    """`point` as constants, with a zero gradient where a bound holds an unknown."""
    y, value, gradient = lax.stop_gradient(point)
    assert gradient is not None
    return y, value, mask(problem.free(y, gradient), gradient)


def _loose(context: Context, state: _State) -> Vector:
    y, value, gradient = _held(context.problem, state.point)
    others = context.tolerance.borrowed_size(state.extent)
    # The guess is wrong if a move of that size would change the value.
    effect, span = (
        jnp.abs(gradient) * others,
        jnp.abs(value) + state.first_value - value,
    )
    harmless = (effect > 0) & (effect <= 64 * context.problem.epsilon * span)
    return context.tolerance.loose(y, state.extent, jnp.where(harmless, others, 0))


def _verdict_of_probe(
    context: Context, state: _State, change: Vector, finite: Flag
) -> Int[Array, ""]:
    """`change` is that of the gradient. With no verdict, the method restarts."""
    problem, extent, loose = context.problem, state.extent, _loose(context, state)
    y, value, gradient = _held(problem, state.point)
    if problem.seeks_zero:
        passed = reaches_zero(value, gradient, loose)
    else:
        lengths = jnp.where(extent == 0, largest(extent), extent)
        flat = is_flat(problem, value, gradient, lengths) & (value < state.first_value)
        passed = finite & explained_by(gradient, change) | flat & state.restarted
    # A restart is cheap next to a false success, unless the method agrees.
    agreed = state.course.error <= largest(loose / context.tolerance.at(y))
    return outcome(
        (passed & (state.restarted | agreed), RESULTS.successful),
        (state.restarted & ~finite, RESULTS.nonfinite),
        (state.restarted, RESULTS.stalled),
    )


class DescentMethod(Method):
    kind: ClassVar[Kind] = "minimum"
    wolfe_curvature: ClassVar[float] = 0.9

    @abc.abstractmethod
    def forget(self, weights: Vector) -> Any:
        """A memory whose inverse Hessian is a multiple of `diag(weights)`."""

    @abc.abstractmethod
    def learn(self, memory: Any, secant: Secant, fresh: Flag) -> Any: ...

    @abc.abstractmethod
    def head(self, memory: Any, gradient: Vector) -> tuple[Vector, Vector, Any]:
        """The step to try first, the estimated error in `y`, and the memory."""

    def wants_derivative(self, problem: Problem) -> bool:
        return True

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        zero, no, zeros = jnp.zeros((), y.dtype), jnp.asarray(False), jnp.zeros_like(y)
        memory = self.forget(jnp.ones_like(y))
        return y, _State(
            point=Point(y, zero, zeros),
            course=_Course(memory, zeros, Search.begin(zero), ~no, zero + jnp.inf),
            sensitivity=Sensitivity.unknown(y),
            first_value=zero,
            least_error=zero + jnp.inf,
            extent=jnp.abs(y),
            searches=count(),
            idle=count(),
            first=~no,
            probing=no,
            restarted=no,
        )

    def _search(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Flag, Flag, Search, Flag]:
        problem, old, course = context.problem, state.point, state.course
        assert point.derivative is not None and old.derivative is not None
        step, direction = point.y - old.y, course.direction
        linear = dot(old.derivative, step)
        change = point.value - old.value
        # Where values differ only by noise, the trapezoid rule on slopes does not.
        size, gained = jnp.abs(old.value), state.first_value - old.value
        faint = 64 * problem.epsilon * size + faintness(problem) * jnp.minimum(
            size, gained
        )
        short = (jnp.abs(step) <= problem.epsilon**0.5 * jnp.abs(old.y)).all()
        by_slope = short | (-linear <= faint) & (jnp.abs(change) <= faint)
        change = jnp.where(by_slope, (linear + dot(point.derivative, step)) / 2, change)
        clipped = jnp.asarray(False)
        if problem.lower is not None and problem.upper is not None:
            at_bound = (point.y <= problem.lower) | (point.y >= problem.upper)
            clipped = (at_bound & (direction != 0)).any()
            direction = jnp.where(at_bound, 0, direction)
        slope = dot(point.derivative, direction)
        accept, gave_up, search = line_search.judge(
            course.search, change, linear, slope, finite, clipped, self.wolfe_curvature
        )
        if problem.lower is not None and problem.upper is not None:
            # Step exactly to the nearest bound before trying anything shorter.
            ahead = jnp.where(course.direction > 0, problem.upper, problem.lower)
            reach = divide(ahead - old.y, course.direction, jnp.inf).min()
            reach = reach * (1 + 4 * problem.epsilon)
            skipped = (search.length < reach) & (course.search.length > 1.01 * reach)
            search = search._replace(length=jnp.where(skipped, reach, search.length))
        return accept, gave_up, search, clipped

    def _set_course(
        self, context: Context, point: Point, memory: Any, fresh: Flag
    ) -> _Course:
        problem, y = context.problem, point.y
        assert point.derivative is not None
        free = problem.free(y, point.derivative)
        gradient = mask(free, point.derivative)
        direction, correction, memory = self.head(memory, gradient)
        direction = mask(free, direction)
        if problem.lower is not None and problem.upper is not None:
            outward = jnp.where(direction < 0, y <= problem.lower, y >= problem.upper)
            direction = jnp.where(outward, 0, direction)
        # With no curvature known, only the size of `y` suggests a length.
        size = largest(y)
        length = jnp.where(size > 0, size / 2, 1)
        stretch = jnp.where(fresh, divide(length, largest(direction)), 1)
        direction = direction * lax.stop_gradient(stretch)
        error = jnp.where(
            fresh, jnp.inf, context.tolerance.error(mask(free, correction), y)
        )
        search = Search.begin(lax.stop_gradient(dot(gradient, direction)))
        return _Course(memory, direction, search, fresh, error)

    def _remember(
        self, problem: Problem, old: Point, point: Point, course: _Course, accept: Flag
    ) -> tuple[Any, Flag]:
        assert point.derivative is not None and old.derivative is not None
        step, change = point.y - old.y, point.derivative - old.derivative
        change = jnp.where(step != 0, change, 0) if problem.bounded else change
        unit = normaliser(jnp.abs(change).sum())
        step, change = step * unit, change * unit
        curvature = dot(step, change)
        convex = accept & (
            curvature > 4 * problem.epsilon * dot(jnp.abs(step), jnp.abs(change))
        )
        harmless = jnp.ones_like(step)
        step, change = select(convex, (step, change), (harmless, harmless))
        secant = Secant(step, change, jnp.where(convex, curvature, len(step)))
        memory = select(
            convex, self.learn(course.memory, secant, course.fresh), course.memory
        )
        return memory, course.fresh & ~convex

    def _restarted(self, problem: Problem, y: Vector, extent: Vector) -> Any:
        """A stall may come from unknowns of very different sizes: try their units."""
        size = jnp.where(y != 0, jnp.abs(y), extent)
        size = jnp.maximum(divide(size, size.max(), 1), problem.epsilon**2)
        return self.forget(jnp.square(jnp.where(extent > 0, size, 1)))

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, tolerance, old = context.problem, context.tolerance, state.point
        seen, before = lax.stop_gradient((point, old))
        accept, gave_up, search, clipped = self._search(
            context, seen, finite, lax.stop_gradient(state)
        )
        searching = ~state.first & ~state.probing
        accept, gave_up = once(accept & searching), gave_up & searching
        accepted = accept | state.first & finite
        current = select(accepted, point, old)
        y, value, gradient = _held(problem, current)
        extent = jnp.maximum(state.extent, jnp.abs(y))

        memory, fresh = self._remember(problem, old, point, state.course, accept)
        memory = when(
            state.probing, lambda: self._restarted(problem, y, extent), memory
        )
        course = select(
            accepted | state.probing,
            self._set_course(context, current, memory, fresh | state.probing),
            state.course._replace(search=search),
        )
        trial = problem.project(current.y + course.search.length * course.direction)

        assert seen.derivative is not None and before.derivative is not None
        step, change = seen.y - before.y, seen.derivative - before.derivative
        measured = state.sensitivity.after(change, tolerance.error(step, y))
        sensitivity = select(accept, measured, state.sensitivity)
        settled = accept & (jnp.maximum(course.error, state.course.error) <= 1)
        converged = settled & (sensitivity.error(gradient) <= 1)
        converged |= accepted & (gradient == 0).all()
        if problem.seeks_zero:
            converged &= reaches_zero(value, gradient, tolerance.at(y))

        creeping = (jnp.abs(step) <= tolerance.rounding(y, extent)).all()
        fell = before.value - value > 64 * problem.epsilon * jnp.abs(value)
        fell &= accept & ~creeping
        progress = fell | accept & (course.error < state.least_error / 2)
        searches = bump(state.searches, accept)
        wasted = jnp.where(creeping, 3 + searches // 8, 1)
        idle = bump(state.idle, jnp.where(accept & ~clipped, wasted, 0))
        idle = jnp.where(progress | state.probing, 0, idle)
        stuck = gave_up | (trial == y).all() | ~(course.search.slope < 0)
        new = _State(
            point=current,
            course=course,
            sensitivity=sensitivity,
            first_value=jnp.where(state.first, value, state.first_value),
            least_error=jnp.minimum(state.least_error, course.error),
            extent=extent,
            searches=searches,
            idle=idle,
            first=jnp.asarray(False),
            probing=stuck | (idle >= 6 + searches // 4),
            restarted=state.probing | state.restarted & ~fell,
        )

        sunk = has_run_away(value[None]) & (value < 0) | jnp.isneginf(seen.value)
        code = outcome(
            (state.first & ~finite, RESULTS.nonfinite_input),
            (converged, RESULTS.successful),
            (has_run_away(y) | sunk, RESULTS.nonlinear_divergence),
        )
        verdict = lambda: _verdict_of_probe(context, state, change, finite)
        probe = lambda: probe_point(problem, y, -gradient, _loose(context, new))
        trial, code = (
            when(new.probing, probe, trial),
            when(state.probing, verdict, code),
        )
        return Proposal(trial, accepted, code), new
