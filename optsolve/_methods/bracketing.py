"""Scalar root finders that keep the root inside a bracket."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from optsolve._batching.control import select
from optsolve._linear.vectors import Flag, Scalar, Vector, bump, count
from optsolve._methods.method import STUCK, Context, Method, Proposal, Turn
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem
from optsolve._solution import RESULTS, RUNNING, outcome

_MOST_EXPANSIONS = 40


def check_scalar(method: Method, problem: Problem) -> None:
    if problem.size != 1 or (method.kind == "root" and problem.outputs != 1):
        raise ValueError(
            f"`{type(method).__name__}` solves for one real number, but `y0` has "
            f"{problem.size} and `fn` returns {problem.outputs}. Use `jax.vmap` for "
            "many scalar problems, or `Auto` for a system."
        )


def bracket_of(method: Method, context: Context) -> tuple[Scalar, Scalar]:
    if context.bracket is None:
        raise ValueError(
            f"`{type(method).__name__}` needs a bracket. Pass `bounds=(lower, upper)`."
        )
    return context.bracket[0][0], context.bracket[1][0]


def width_tolerance(context: Context, at: Scalar) -> Scalar:
    assert context.bracket is not None
    span = jnp.maximum(*map(jnp.abs, context.bracket))[0]
    return context.tolerance.at(at[None])[0] + context.problem.epsilon**2 * span


class _End(NamedTuple):
    at: Scalar
    value: Scalar


class _BracketState(NamedTuple):
    newest: _End
    other: _End
    best: Scalar
    steps: Int[Array, ""]
    bracketed: Flag


def _taking(
    state: _BracketState, new: _End, finite: Flag
) -> tuple[_BracketState, _End, _End, Flag]:
    """The state with `new` as an end, the ends kept and dropped, and if it is best."""
    first, crossed = state.steps == 0, (new.value < 0) != (state.newest.value < 0)
    ends = state.newest, state.other
    kept, dropped = select(crossed | ~state.bracketed, ends, ends[::-1])
    bracketed = state.bracketed | crossed & ~first
    nearer = jnp.abs(new.value) < jnp.abs(kept.value)
    accepted = finite & (nearer | state.bracketed & (state.best == dropped.at))
    # While expanding, `newest` is the end nearer the root.
    ends = select(bracketed | nearer | first, (new, kept), (kept, new))
    best = jnp.where(accepted, new.at, state.best)
    after = _BracketState(*ends, best, bump(state.steps, 1), bracketed)
    return after, kept, dropped, accepted


def _outside(state: _BracketState, steps: Int[Array, ""]) -> Scalar:
    growth = 2.0 ** (steps.astype(state.best.dtype) / 4)
    return state.newest.at + (1 + growth) * (state.newest.at - state.other.at)


class BracketMethod(Method):
    expand_if_necessary: eqx.AbstractVar[bool]
    kind: ClassVar[Kind] = "root"
    starts_at_y0: ClassVar[bool] = False

    @abc.abstractmethod
    def share(self, newest: _End, other: _End, dropped: _End) -> Any:
        """How far from the newest end towards the other to look next."""

    def check(self, problem: Problem) -> None:
        check_scalar(self, problem)

    def leaves_bracket(self) -> bool:
        return self.expand_if_necessary

    def is_smooth(self) -> bool:
        return False

    def start(self, context: Context) -> tuple[Vector, _BracketState]:
        lower, _ = bracket_of(self, context)
        end = _End(lower, jnp.full_like(lower, jnp.inf))
        return lower[None], _BracketState(end, end, lower, count(), jnp.asarray(False))

    def step(
        self, context: Context, turn: Turn, state: _BracketState
    ) -> tuple[Proposal, _BracketState]:
        new = _End(turn.seen.y[0], turn.seen.value[0])
        after, other, dropped, accepted = _taking(state, new, turn.there.finite)
        width = jnp.abs(other.at - new.at)
        tolerance = width_tolerance(context, after.best)
        margin = jnp.minimum(0.5 * tolerance / width, 0.5)
        share = jnp.where(state.bracketed, self.share(new, other, dropped), 0.5)
        inside = new.at + jnp.clip(share, margin, 1 - margin) * (other.at - new.at)
        trial = jnp.where(after.bracketed, inside, _outside(after, state.steps))
        trial = jnp.where(state.steps == 0, bracket_of(self, context)[1], trial)

        exhausted = (inside == new.at) | (inside == other.at)
        exhausted |= width <= context.problem.epsilon * tolerance
        ending = self._ending(context, state, after, new.value, exhausted)
        error = jnp.where(state.bracketed, width / tolerance, jnp.inf)
        return Proposal(trial[None], accepted, error, 0, ending), after

    def _ending(
        self,
        context: Context,
        before: _BracketState,
        after: _BracketState,
        value: Scalar,
        closed: Flag,
    ) -> Array:
        failure = outcome(
            (self._is_hopeless(context, before, after, value), RESULTS.bad_bracket),
            (jnp.isnan(value), RESULTS.nonfinite),
        )
        stuck = closed & after.bracketed | (value == 0)
        return jnp.where(stuck & (failure == RUNNING), STUCK, failure)

    def _is_hopeless(
        self,
        context: Context,
        before: _BracketState,
        after: _BracketState,
        value: Scalar,
    ) -> Flag:
        lower, upper = bracket_of(self, context)
        limit = _MOST_EXPANSIONS if self.expand_if_necessary else 1
        unbracketed = ~after.bracketed & (before.steps >= limit)
        unusable = unbracketed | ~jnp.isfinite(upper - lower)
        return unusable & (value != 0) | jnp.isnan(value) & ~before.bracketed


class Bisection(BracketMethod):
    """Bisection, for one real unknown. `bounds` is the bracket and `y0` is not used.

    Args:
        flip: Accepted for Optimistix's sake. The direction is always detected.
        expand_if_necessary: Widen a bracket that holds no sign change, towards the end
            where `fn` is smaller. `fn` is then evaluated outside `bounds`.
    """

    rtol: Any = None
    atol: PyTree = None
    flip: bool | Literal["detect"] = "detect"
    expand_if_necessary: bool = False
    verbose: Any = False

    def share(self, newest: _End, other: _End, dropped: _End) -> float:
        return 0.5


class Chandrupatla(BracketMethod):
    """Chandrupatla's (1997) method: inverse quadratic interpolation where that is safe,
    and otherwise bisection. The first choice for one real unknown in a bracket.

    `bounds` and `expand_if_necessary` are as for `Bisection`.
    """

    rtol: Any = None
    atol: PyTree = None
    expand_if_necessary: bool = False
    verbose: Any = False

    def share(self, newest: _End, other: _End, dropped: _End) -> Scalar:
        (a, fa), (b, fb), (c, fc) = newest, other, dropped
        position, height = (a - b) / (c - b), (fa - fb) / (fc - fb)
        safe = (height**2 < position) & ((1 - height) ** 2 < 1 - position)
        fa, fb, fc = (jnp.where(safe, f, k) for k, f in enumerate((fa, fb, fc)))
        towards_other = fa / (fb - fa) * (fc / (fb - fc))
        towards_dropped = fa / (fc - fa) * (fb / (fc - fb))
        return jnp.where(safe, towards_other + (c - a) / (b - a) * towards_dropped, 0.5)
