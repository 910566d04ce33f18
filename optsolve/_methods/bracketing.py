"""Scalar root finders that keep the root inside a bracket."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from optsolve._batching.control import select
from optsolve._iteration.convergence import Evidence
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._linear.vectors import Flag, Scalar, Vector, bump, count
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS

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


class _State(NamedTuple):
    newest: _End
    other: _End
    best: Scalar
    first_span: Scalar  # of the values at the ends of the first bracket
    steps: Int[Array, ""]
    bracketed: Flag


class _BracketMethod(Method):
    expand_if_necessary: eqx.AbstractVar[bool]
    kind: ClassVar[Kind] = "root"

    @abc.abstractmethod
    def share(self, newest: _End, other: _End, dropped: _End) -> Any:
        """How far from the newest end towards the other to look next."""

    def check(self, problem: Problem) -> None:
        check_scalar(self, problem)

    def leaves_bracket(self) -> bool:
        return self.expand_if_necessary

    def is_smooth(self) -> bool:
        return False

    def wants_derivative(self, problem: Problem) -> bool:
        return False

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        lower, _ = bracket_of(self, context)
        end = _End(lower, jnp.full_like(lower, jnp.inf))
        return lower[None], _State(
            end, end, lower, end.value, count(), jnp.asarray(False)
        )

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        lower, upper = bracket_of(self, context)
        new, first = _End(point.y[0], point.value[0]), state.steps == 0
        crossed = (new.value < 0) != (state.newest.value < 0)
        # While expanding, `newest` is the end nearer the root.
        keep_newest = crossed | ~state.bracketed
        other, dropped = select(
            keep_newest, (state.newest, state.other), (state.other, state.newest)
        )
        bracketed = state.bracketed | crossed & ~first
        nearer = jnp.abs(new.value) < jnp.abs(other.value)
        accepted = finite & (nearer | state.bracketed & (state.best == dropped.at))
        best = jnp.where(accepted, new.at, state.best)

        width, tolerance = jnp.abs(other.at - new.at), width_tolerance(context, best)
        margin = jnp.minimum(0.5 * tolerance / width, 0.5)
        share = jnp.where(state.bracketed, self.share(new, other, dropped), 0.5)
        inside = new.at + jnp.clip(share, margin, 1 - margin) * (other.at - new.at)
        newest, other = select(bracketed | nearer | first, (new, other), (other, new))
        growth = 2.0 ** (state.steps.astype(width.dtype) / 4)
        outside = newest.at + (1 + growth) * (newest.at - other.at)
        trial = jnp.where(first, upper, jnp.where(bracketed, inside, outside))

        # The sign also changes at a pole or a jump, but there the values do not shrink.
        span = jnp.abs(newest.value - other.value)
        first_span = jnp.where(
            state.bracketed & jnp.isfinite(state.first_span), state.first_span, span
        )
        shrinking = jnp.abs(new.value) < 0.9 * jnp.abs(dropped.value)
        vanished = span <= context.problem.epsilon**0.5 * first_span
        closed = bracketed & (width <= tolerance)
        exhausted = bracketed & (
            (inside == new.at)
            | (inside == other.at)
            | (width <= context.problem.epsilon * tolerance)
        )
        crossing = shrinking | vanished & exhausted
        evidence = Evidence(
            at_floor=(new.value == 0) | state.bracketed & (closed | exhausted),
            spurious=~finite | (new.value != 0) & ~crossing,
            exhausted=exhausted,
        )
        limit = _MOST_EXPANSIONS if self.expand_if_necessary else 1
        undefined = jnp.isnan(new.value)
        hopeless = ~bracketed & (state.steps >= limit) | ~jnp.isfinite(upper - lower)
        hopeless = hopeless & (new.value != 0) | undefined & ~state.bracketed
        evidence = evidence.refusing(undefined, RESULTS.nonfinite)
        evidence = evidence.refusing(hopeless, RESULTS.bad_bracket)
        state = _State(newest, other, best, first_span, bump(state.steps, 1), bracketed)
        return Proposal(trial[None], accepted, evidence), state


class Bisection(_BracketMethod):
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


class Chandrupatla(_BracketMethod):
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
