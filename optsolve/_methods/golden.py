"""Golden-section search."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._batching.control import select
from optsolve._iteration.convergence import Evidence, spread_reaches_zero
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._linear.vectors import Flag, Scalar, Vector
from optsolve._methods.bracketing import bracket_of, check_scalar, width_tolerance
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS

_SECTION = (3 - 5**0.5) / 2


class _State(NamedTuple):
    left: Scalar
    best: Scalar
    right: Scalar
    value: Scalar
    beaten: Scalar  # the value at the end that was moved last
    last: Flag  # whether the trial is the bound that the search ran into


def _narrowed(state: _State, point: Point, finite: Flag) -> tuple[_State, Flag]:
    """The worse of the two inner points becomes an end. Also whether `point` won."""
    at, value = point.y[0], jnp.where(finite, point.value, jnp.inf)
    # A bound wins a tie, so that it is seen to be active.
    better = finite & ((value < state.value) | state.last & (value == state.value))
    best, loser = select(better, (at, state.best), (state.best, at))
    left = jnp.where(loser < best, loser, state.left)
    right = jnp.where(loser > best, loser, state.right)
    values = jnp.minimum(value, state.value), jnp.maximum(value, state.value)
    return _State(left, best, right, *values, state.last), better


class GoldenSearch(Method):
    """Golden-section search for a minimum in one real unknown, without derivatives.

    `bounds` is the interval and `y0` is not used. Values alone place a minimum to about
    half the digits of the dtype.
    """

    rtol: Any = None
    atol: PyTree = None
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"
    default_powers: ClassVar[tuple[float, float]] = (0.5, 0.75)

    def check(self, problem: Problem) -> None:
        check_scalar(self, problem)

    def is_smooth(self) -> bool:
        return False

    def wants_derivative(self, problem: Problem) -> bool:
        return False

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        lower, upper = bracket_of(self, context)
        first, unknown = (
            lower + _SECTION * (upper - lower),
            jnp.full_like(lower, jnp.inf),
        )
        return first[None], _State(
            lower, first, upper, unknown, unknown, jnp.asarray(False)
        )

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        lower, upper = bracket_of(self, context)
        new, better = _narrowed(state, point, finite)
        left, best, right = new.left, new.best, new.right
        far = jnp.where(right - best > best - left, right, left)
        trial = best + _SECTION * (far - best)
        closed = (right - left <= width_tolerance(context, best)) | (trial == best)
        done = state.last | closed & (left != lower) & (right != upper)
        trial = jnp.where(closed, jnp.where(left == lower, lower, upper), trial)

        highest = jnp.maximum(new.beaten, state.beaten)
        no_root = context.problem.seeks_zero and ~spread_reaches_zero(
            new.value, highest
        )
        evidence = (
            Evidence(at_floor=done, spurious=no_root, exhausted=done)
            .refusing(done & ~jnp.isfinite(new.value), RESULTS.nonfinite_input)
            .refusing(~jnp.isfinite(upper - lower), RESULTS.bad_bracket)
        )
        return Proposal(trial[None], better, evidence), new._replace(last=closed)
