"""Golden-section search."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._batching.control import select
from optsolve._linear.vectors import Flag, Scalar, Vector
from optsolve._methods.bracketing import bracket_of, check_scalar, width_tolerance
from optsolve._methods.method import STUCK, Context, Method, Proposal, Turn
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem
from optsolve._solution import RESULTS, RUNNING, outcome

_SECTION = (3 - 5**0.5) / 2


class _SectionState(NamedTuple):
    left: Scalar
    best: Scalar
    right: Scalar
    value: Scalar
    last: Flag  # whether the trial is the bound that the search ran into


def _narrowed(
    state: _SectionState, at: Scalar, value: Scalar
) -> tuple[_SectionState, Flag]:
    tied = state.last & (value == state.value) & (value < jnp.inf)
    better = (value < state.value) | tied
    best, loser = select(better, (at, state.best), (state.best, at))
    left = jnp.where(loser < best, loser, state.left)
    right = jnp.where(loser > best, loser, state.right)
    least = jnp.minimum(value, state.value)
    return _SectionState(left, best, right, least, state.last), better


class GoldenSearch(Method):
    """Golden-section search for a minimum in one real unknown, without derivatives.

    `bounds` is the interval and `y0` is not used. Values alone place a minimum to about
    half the digits of the dtype.
    """

    rtol: Any = None
    atol: PyTree = None
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"
    starts_at_y0: ClassVar[bool] = False
    default_powers: ClassVar[tuple[float, float]] = (0.5, 0.75)

    def check(self, problem: Problem) -> None:
        check_scalar(self, problem)

    def is_smooth(self) -> bool:
        return False

    def start(self, context: Context) -> tuple[Vector, _SectionState]:
        lower, upper = bracket_of(self, context)
        first = lower + _SECTION * (upper - lower)
        unknown = jnp.full_like(lower, jnp.inf)
        state = _SectionState(lower, first, upper, unknown, jnp.asarray(False))
        return first[None], state

    def step(
        self, context: Context, turn: Turn, state: _SectionState
    ) -> tuple[Proposal, _SectionState]:
        lower, upper = bracket_of(self, context)
        new, better = _narrowed(state, turn.there.y[0], turn.there.merit)
        left, best, right = new.left, new.best, new.right
        far = jnp.where(right - best > best - left, right, left)
        trial = best + _SECTION * (far - best)
        closed = (right - left <= width_tolerance(context, best)) | (trial == best)
        done = state.last | closed & (left != lower) & (right != upper)
        trial = jnp.where(closed, jnp.where(left == lower, lower, upper), trial)
        ending = outcome(
            (~jnp.isfinite(upper - lower), RESULTS.bad_bracket),
            (done & (new.value == jnp.inf), RESULTS.nonfinite_input),
        )
        ending = jnp.where(done & (ending == RUNNING), STUCK, ending)
        proposal = Proposal(
            trial[None], better, jnp.full_like(best, jnp.inf), 0, ending
        )
        return proposal, new._replace(last=closed)
