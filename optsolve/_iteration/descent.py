"""The loop shared by line-search minimisers. A method supplies only the direction."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select
from optsolve._iteration import line_search
from optsolve._iteration.convergence import (
    descent_error,
    is_long,
    objective_noise,
    overflows_soon,
)
from optsolve._iteration.line_search import Search
from optsolve._iteration.method import Context
from optsolve._iteration.probing import Move, ProbedMethod, Track
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    MANY_ROUNDINGS,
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
from optsolve._problem.optimality import Box, Kind
from optsolve._problem.problem import Point, Problem

# Line searches without progress before a stall. A long run has a long memory to
# correct, so it gets a quarter of its length more.
_PATIENCE = 6


class Secant(NamedTuple):
    """A step and the gradient's change over it, scaled so that the change is near 1."""

    step: Vector
    change: Vector
    curvature: Scalar  # `step . change`; positive


class _Line(NamedTuple):
    """The line being searched from the accepted point."""

    memory: Any
    direction: Vector
    search: Search
    fresh: Flag  # whether the memory has yet to learn the function's scale
    error: Scalar  # in tolerances


class _Progress(NamedTuple):
    searches: Int[Array, ""]
    idle: Int[Array, ""]  # searches since the last real progress
    least_error: Scalar


class _State(NamedTuple):
    point: Point
    line: _Line
    progress: _Progress


def _change(
    problem: Problem, old: Point, new: Point, first: Scalar
) -> tuple[Scalar, Scalar]:
    """The change in the objective over a step, and its linear part."""
    assert old.derivative is not None and new.derivative is not None
    step, change = new.y - old.y, new.value - old.value
    linear = dot(old.derivative, step)
    # Where values differ only by noise, the trapezoid rule on slopes does not.
    noise = objective_noise(problem, old.value, first)
    short = (jnp.abs(step) <= problem.epsilon**0.5 * jnp.abs(old.y)).all()
    by_slope = short | (-linear <= noise) & (jnp.abs(change) <= noise)
    return jnp.where(by_slope, (linear + dot(new.derivative, step)) / 2, change), linear


def _stopping_at_bound(
    problem: Problem, box: Box, y: Vector, line: _Line, search: Search
) -> Search:
    """Step exactly to the nearest bound before trying anything shorter."""
    ahead = jnp.where(line.direction > 0, box.upper, box.lower)
    reach = divide(ahead - y, line.direction, jnp.inf).min()
    reach = reach * (1 + FEW_ROUNDINGS * problem.epsilon)
    skipped = (search.length < reach) & (line.search.length > 1.01 * reach)
    return search._replace(length=jnp.where(skipped, reach, search.length))


def _is_stuck(state: _State, trial: Vector) -> Flag:
    idle = state.progress.idle >= _PATIENCE + state.progress.searches // 4
    return idle | (trial == state.point.y).all() | ~(state.line.search.slope < 0)


def _overflows(point: Point) -> Flag:
    return overflows_soon(point.y) | overflows_soon(jnp.minimum(point.value, 0))


def _count_progress(
    context: Context, track: Track, before: _State, seen: Point, error: Scalar
) -> tuple[_Progress, Flag]:
    """After an accepted search. Also whether the objective gained from it."""
    y, old, step = track.best.y, before.progress, seen.y - before.point.y
    noise = MANY_ROUNDINGS * context.problem.epsilon * jnp.abs(seen.value)
    fell = before.point.value - seen.value > noise
    creeping = (jnp.abs(step) <= context.tolerance.rounding(y, track.typical)).all()
    gained = fell & ~creeping | is_long(context.problem, step, track.typical)
    # A step of a few roundings uses up half of the patience at once.
    wasted = jnp.where(creeping, (_PATIENCE + old.searches // 4) // 2, 1)
    idle = jnp.where(gained | (error < old.least_error / 2), 0, bump(old.idle, wasted))
    return _Progress(
        old.searches + 1, idle, jnp.minimum(old.least_error, error)
    ), gained


class DescentMethod(ProbedMethod):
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

    def begin(self, context: Context, y: Vector) -> _State:
        zero, zeros = jnp.zeros((), y.dtype), jnp.zeros_like(y)
        memory = self.forget(jnp.ones_like(y))
        line = _Line(
            memory, zeros, Search.begin(zero), jnp.asarray(True), zero + jnp.inf
        )
        return _State(
            Point(y, zero, zeros), line, _Progress(count(), count(), line.error)
        )

    def _search(
        self, problem: Problem, point: Point, finite: Flag, first: Scalar, state: _State
    ) -> tuple[Flag, Flag, Search, Flag]:
        """Whether to accept or give up, the search, and whether a bound bent it."""
        assert point.derivative is not None
        line, box, direction = state.line, problem.box, state.line.direction
        clipped = jnp.asarray(False)
        if box is not None:
            at_bound = (point.y <= box.lower) | (point.y >= box.upper)
            clipped = (at_bound & (direction != 0)).any()
            direction = jnp.where(at_bound, 0, direction)
        accept, gave_up, search = line_search.judge(
            line.search,
            *_change(problem, state.point, point, first),
            dot(point.derivative, direction),
            finite,
            clipped,
            self.wolfe_curvature,
        )
        if box is not None:
            search = _stopping_at_bound(problem, box, state.point.y, line, search)
        return accept, gave_up, search, clipped

    def _new_line(
        self, context: Context, point: Point, memory: Any, fresh: Flag
    ) -> _Line:
        box, (y, _, gradient) = context.problem.box, point
        assert gradient is not None
        free = context.problem.free(y, gradient)
        gradient = mask(free, gradient)
        direction, correction, memory = self.head(memory, gradient)
        if box is not None:
            outward = jnp.where(direction < 0, y <= box.lower, y >= box.upper)
            direction = mask(free, mask(~outward, direction))
        # With no curvature known, only the size of `y` suggests a length.
        size = largest(y)
        length = jnp.where(size > 0, size / 2, 1)
        direction *= lax.stop_gradient(
            jnp.where(fresh, divide(length, largest(direction)), 1)
        )
        error = jnp.where(
            fresh, jnp.inf, context.tolerance.error(mask(free, correction), y)
        )
        search = Search.begin(lax.stop_gradient(dot(gradient, direction)))
        return _Line(memory, direction, search, fresh, error)

    def _remember(
        self, problem: Problem, old: Point, point: Point, line: _Line, accept: Flag
    ) -> tuple[Any, Flag]:
        """The memory after a step, and whether it is still fresh."""
        assert point.derivative is not None and old.derivative is not None
        step, change = point.y - old.y, point.derivative - old.derivative
        change = change if problem.box is None else mask(step != 0, change)
        unit = normaliser(jnp.abs(change).sum())
        step, change = step * unit, change * unit
        curvature = dot(step, change)
        noise = FEW_ROUNDINGS * problem.epsilon * dot(jnp.abs(step), jnp.abs(change))
        convex, harmless = accept & (curvature > noise), jnp.ones_like(step)
        step, change = select(convex, (step, change), (harmless, harmless))
        secant = Secant(step, change, jnp.where(convex, curvature, len(step)))
        memory = select(
            convex, self.learn(line.memory, secant, line.fresh), line.memory
        )
        return memory, line.fresh & ~convex

    def restart(
        self, context: Context, track: Track, own: _State
    ) -> tuple[Vector, _State]:
        # A stall may come from unknowns of very different sizes: try their units.
        y, typical = track.best.y, track.typical
        size = jnp.where(y != 0, jnp.abs(y), typical)
        size = jnp.maximum(divide(size, size.max(), 1), context.problem.epsilon**2)
        memory = self.forget(jnp.square(jnp.where(typical > 0, size, 1)))
        line = self._new_line(context, own.point, memory, jnp.asarray(True))
        state = _State(own.point, line, own.progress._replace(idle=count()))
        return own.point.y + line.direction, state

    def move(
        self, context: Context, point: Point, finite: Flag, track: Track, own: _State
    ) -> tuple[Move, _State]:
        problem, (seen, fixed) = context.problem, lax.stop_gradient((point, own))
        accept, gave_up, search, clipped = self._search(
            problem, seen, finite, track.first_objective, fixed
        )
        accept = once(accept & ~track.first)
        accepted = accept | track.first & finite
        current = select(accepted, point, own.point)
        remembered = self._remember(problem, own.point, point, own.line, accept)
        line = self._new_line(context, current, *remembered)
        line = select(accepted, line, own.line._replace(search=search))
        trial = problem.project(current.y + line.search.length * line.direction)

        progress, gained = _count_progress(context, track, fixed, seen, line.error)
        progress = select(accept & (gained | ~clipped), progress, own.progress)
        new = _State(current, line, progress)
        return Move(
            trial,
            accepted,
            descent_error((own.line.error, line.error), seen.value, line.search.slope),
            stuck=gave_up & ~track.first | _is_stuck(new, trial),
            diverging=_overflows(current) | jnp.isneginf(seen.value),
            gained=accept & gained,
        ), new
