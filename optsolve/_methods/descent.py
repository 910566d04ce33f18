"""The loop shared by line-search minimisers. A method supplies only the direction."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from optsolve._batching.control import select
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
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
from optsolve._methods.line_search import MOST_TRIALS, Search, after_trial
from optsolve._methods.method import (
    STUCK,
    Context,
    Method,
    Proposal,
    Turn,
    is_jammed,
    with_root_margin,
)
from optsolve._models.model import Local, Model, Slope
from optsolve._problem.optimality import Box, Kind
from optsolve._problem.problem import Problem
from optsolve._problem.tolerance import objective_noise
from optsolve._solution import RUNNING


class Secant(NamedTuple):
    """A step and the gradient's change over it, scaled so that the change is near 1."""

    step: Vector
    change: Vector
    curvature: Scalar  # `step . change`; positive


class _Line(NamedTuple):
    """The line being searched from the best point."""

    memory: Any
    direction: Vector
    search: Search
    error: Scalar  # in tolerances; infinite until the memory has learnt a curvature
    searches: Any = 0  # that have ended in a step


def _change(problem: Problem, turn: Turn) -> tuple[Scalar, Scalar]:
    """The change in the objective over a step, and its linear part."""
    old, new = turn.here, turn.there
    step, change = new.y - old.y, new.merit - old.merit
    linear = dot(old.gradient, step)
    # Where values differ only by noise, the trapezoid rule on slopes does not.
    noise = objective_noise(problem, old.merit, turn.first_objective)
    short = (jnp.abs(step) <= problem.epsilon**0.5 * jnp.abs(old.y)).all()
    by_slope = new.finite & (short | (-linear <= noise) & (jnp.abs(change) <= noise))
    return jnp.where(by_slope, (linear + dot(new.gradient, step)) / 2, change), linear


def _secant(problem: Problem, turn: Turn, moved: Flag) -> tuple[Secant, Flag]:
    """And whether it curves upwards. If not, it is a harmless stand-in."""
    step, change = turn.there.y - turn.here.y, turn.there.gradient - turn.here.gradient
    change = change if problem.box is None else mask(step != 0, change)
    unit = normaliser(jnp.abs(change).sum())
    step, change = step * unit, change * unit
    noise = FEW_ROUNDINGS * problem.epsilon * dot(jnp.abs(step), jnp.abs(change))
    convex, ones = once(moved & (dot(step, change) > noise)), jnp.ones_like(step)
    curvature = jnp.where(convex, dot(step, change), len(step))
    return Secant(*select(convex, (step, change), (ones, ones)), curvature), convex


def _stopping_at_bound(
    problem: Problem, box: Box, y: Vector, line: _Line, search: Search
) -> Search:
    """Step exactly to the nearest bound before trying anything shorter."""
    ahead = jnp.where(line.direction > 0, box.upper, box.lower)
    reach = divide(ahead - y, line.direction, jnp.inf).min()
    reach = reach * (1 + FEW_ROUNDINGS * problem.epsilon)
    skipped = (search.length < reach) & (line.search.length > 1.01 * reach)
    return search._replace(length=jnp.where(skipped, reach, search.length))


class DescentMethod(Method):
    kind: ClassVar[Kind] = "minimum"
    patience: ClassVar[int] = 6
    retries: ClassVar[bool] = True
    wolfe_curvature: ClassVar[float] = 0.9

    @abc.abstractmethod
    def forget(self, weights: Vector) -> Any:
        """A memory whose inverse Hessian is a multiple of `diag(weights)`."""

    @abc.abstractmethod
    def learn(self, memory: Any, secant: Secant, blank: Flag) -> Any: ...

    @abc.abstractmethod
    def head(self, memory: Any, gradient: Vector) -> tuple[Vector, Vector, Any]:
        """The step to try first, the estimated error in `y`, and the memory."""

    def model(self, problem: Problem) -> Model:
        return Slope(problem)

    def start(self, context: Context) -> tuple[Vector, _Line]:
        y, zero = context.y0, jnp.zeros((), context.y0.dtype)
        memory = self.forget(jnp.ones_like(y))
        search = Search.begin(zero)
        return y, _Line(memory, jnp.zeros_like(y), search, zero + jnp.inf, count())

    def _search(self, problem: Problem, turn: Turn, line: _Line) -> tuple[Flag, Search]:
        box, y, direction = problem.box, turn.there.y, line.direction
        clipped = jnp.asarray(False)
        if box is not None:
            at_bound = (y <= box.lower) | (y >= box.upper)
            clipped = (at_bound & (direction != 0)).any()
            direction = jnp.where(at_bound, 0, direction)
        slope = dot(turn.there.gradient, direction)
        accept, search = after_trial(
            line.search, *_change(problem, turn), slope, clipped, self.wolfe_curvature
        )
        if box is not None:
            search = _stopping_at_bound(problem, box, turn.here.y, line, search)
        return accept, search

    def _remembered(
        self, problem: Problem, turn: Turn, line: _Line, moved: Flag
    ) -> tuple[Any, Flag]:
        """The memory after a step, and whether it knows no curvature yet."""
        old, blank = turn.here, line.error == jnp.inf
        secant, convex = _secant(problem, turn, moved)
        memory = select(convex, self.learn(line.memory, secant, blank), line.memory)
        # A stall may come from unknowns of very different sizes: start again in those.
        size = lax.stop_gradient(jnp.where(old.y != 0, jnp.abs(old.y), turn.extent))
        size = jnp.maximum(size * normaliser(largest(turn.extent)), problem.epsilon**2)
        weights = jnp.where(old.finite & (turn.extent > 0), jnp.square(size), 1)
        memory = select(turn.fresh, self.forget(weights), memory)
        return memory, turn.fresh | blank & ~convex

    def _new_line(
        self, context: Context, here: Local, again: Flag, memory: Any, blank: Flag
    ) -> _Line:
        box, y = context.problem.box, here.y
        free = context.problem.free(y, here.gradient)
        gradient = mask(free, here.gradient)
        direction, correction, memory = self.head(memory, gradient)
        if box is not None:
            outward = jnp.where(direction < 0, y <= box.lower, y >= box.upper)
            direction = mask(free, mask(~outward, direction))
        # With no curvature known, only the size of `y` suggests a length.
        size = jnp.where(again & (y != 0), lax.stop_gradient(jnp.abs(y)), largest(y))
        guess = divide(1, largest(direction / jnp.where(size > 0, size / 2, 1)))
        direction *= jnp.where(blank, guess, 1)
        error = context.tolerance.error(mask(free, correction), y)
        search = Search.begin(lax.stop_gradient(dot(gradient, direction)))
        return _Line(memory, direction, search, jnp.where(blank, jnp.inf, error))

    def step(
        self, context: Context, turn: Turn, state: _Line
    ) -> tuple[Proposal, _Line]:
        problem = context.problem
        accept, search = self._search(
            problem, *lax.stop_gradient((turn._replace(seen=None), state))
        )
        accepted, here = turn.deciding(accept)
        remembered = self._remembered(problem, turn, state, accepted & ~turn.fresh)
        line = self._new_line(context, here, turn.fresh & turn.here.finite, *remembered)
        line = line._replace(searches=bump(state.searches, ~turn.fresh))
        line = select(accepted | turn.fresh, line, state._replace(search=search))
        trial = problem.project(here.y + line.search.length * line.direction)
        stuck = (line.search.trials > MOST_TRIALS) | ~(line.search.slope < 0)
        stuck |= (trial == here.y).all()
        # A minimum of zero is judged as a root is.
        near_zero = -line.search.slope > jnp.abs(here.merit)
        error = jnp.where(
            near_zero, with_root_margin(state.error, line.error), line.error
        )
        ending = jnp.where(stuck, STUCK, RUNNING)
        jammed = is_jammed(context, turn, state.direction)
        return Proposal(trial, accepted, error, accepted, ending, jammed), line
