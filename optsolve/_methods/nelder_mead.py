"""The Nelder-Mead simplex method, one evaluation at a time."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from optsolve._batching.control import select
from optsolve._linear.vectors import Flag, Scalar, Vector, count
from optsolve._methods.method import STUCK, Context, Method, Norm, Proposal, Turn
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem, check_dense_size
from optsolve._solution import RUNNING

# What the trial point is.
_VERTEX, _REFLECTION, _EXPANSION, _CONTRACTION = map(np.int32, range(4))


class _SimplexState(NamedTuple):
    simplex: Float[Array, "n+1 n"]
    values: Float[Array, " n+1"]
    reflected: Vector
    reflected_value: Scalar
    phase: Int[Array, ""]
    index: Int[Array, ""]  # of the vertex


def _stored(
    state: _SimplexState, y: Vector, value: Scalar, wanted: Flag
) -> tuple[Array, Array]:
    """The simplex and its values, with a new vertex in its slot or the worst one's."""
    index = jnp.where(state.phase == _VERTEX, state.index, len(y))
    slot = wanted & (jnp.arange(len(y) + 1, dtype=np.int32) == index)
    overreached = (state.phase == _EXPANSION) & (state.reflected_value <= value)
    y, value = select(overreached, (state.reflected, state.reflected_value), (y, value))
    simplex = jnp.where(slot[:, None], y[None], state.simplex)
    return simplex, jnp.where(slot, value, state.values)


class NelderMead(Method):
    """Nelder-Mead with Gao and Han's (2012) coefficients. It needs no derivatives.

    A simplex can collapse away from a minimum, so success also needs a step each way
    along each axis to find nothing lower. Each step is one evaluation, and it takes
    many: raise `max_steps` beyond two unknowns.

    Args:
        rdelta: The first simplex's edges, relative to `y0`.
        adelta: Their length where `y0` is zero.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    rdelta: float = 0.05
    adelta: float = 2.5e-4
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"
    retries: ClassVar[bool] = True
    default_powers: ClassVar[tuple[float, float]] = (0.5, 0.75)

    def check(self, problem: Problem) -> None:
        check_dense_size(problem.size, problem.size, "simplex", "Use `optsolve.LBFGS`.")

    def is_smooth(self) -> bool:
        return False

    def _around(self, problem: Problem, y: Vector) -> _SimplexState:
        edges = jnp.where(y == 0, self.adelta, self.rdelta * y)
        edges = jnp.where(problem.project(y + edges) == y, -edges, edges)
        simplex = y[None] + jnp.eye(len(y) + 1, len(y), -1, y.dtype) * edges[None]
        values = jnp.full(len(y) + 1, jnp.inf, y.dtype)
        return _SimplexState(simplex, values, y, values[0], count(), count())

    def start(self, context: Context) -> tuple[Vector, _SimplexState]:
        return context.y0, self._around(context.problem, context.y0)

    def _place(self, state: _SimplexState, y: Vector, value: Scalar) -> _SimplexState:
        """Sort an evaluation into the simplex, best first, and choose the next move."""
        n, phase, values = len(y), state.phase, state.values
        filling, reflecting = phase == _VERTEX, phase == _REFLECTION
        expand = reflecting & (value < values[0])
        contract = reflecting & (value >= values[-2]) & ~expand
        no_better = ~(value < values[-1]) | (value > state.reflected_value)
        shrink = (phase == _CONTRACTION) & no_better
        simplex, values = _stored(state, y, value, ~(expand | contract | shrink))
        filling &= state.index < n
        order = jnp.argsort(jnp.where(filling, 0, values))
        simplex, values = simplex[order], values[order]
        shrunk = simplex[:1] + (1 - 1 / max(n, 2)) * (simplex - simplex[:1])
        moves = [filling | shrink, expand, contract]
        return state._replace(
            simplex=jnp.where(shrink, shrunk, simplex),
            values=values,
            reflected=jnp.where(reflecting, y, state.reflected),
            reflected_value=jnp.where(reflecting, value, state.reflected_value),
            phase=jnp.select(moves, [_VERTEX, _EXPANSION, _CONTRACTION], _REFLECTION),
            index=jnp.where(shrink, 1, state.index + 1),
        )

    def _move(self, state: _SimplexState) -> Vector:
        n = max(len(state.reflected), 2)
        centre = state.simplex[:-1].mean(0)
        outside = state.reflected_value < state.values[-1]
        contraction = jnp.where(outside, 1, -1).astype(centre.dtype) * (0.75 - 0.5 / n)
        stretch = jnp.where(
            state.phase == _EXPANSION, 1 + 2 / n, jnp.ones_like(contraction)
        )
        stretch = jnp.where(state.phase == _CONTRACTION, contraction, stretch)
        moved = centre + stretch * (centre - state.simplex[-1])
        vertex = state.simplex.at[state.index].get(mode="clip")
        return jnp.where(state.phase == _VERTEX, vertex, moved)

    def _has_collapsed(
        self, context: Context, state: _SimplexState, extent: Vector
    ) -> Flag:
        best, tolerance = state.simplex[0], context.tolerance
        spread = jnp.abs(state.simplex - state.simplex[:1]).max(0)
        # An unknown that starts at zero has no `atol` to converge to zero by.
        unseen = jnp.where(
            tolerance.atol == 0, self.adelta * context.problem.epsilon**0.75, 0
        )
        small = tolerance.error(jnp.maximum(spread - unseen, 0), best) <= 1
        # Equal values alone mean nothing: the vertices may straddle the minimum.
        rounding = 2 * context.problem.epsilon * jnp.abs(state.values[0])
        equal = state.values[-1] - state.values[0] <= rounding
        equal &= (spread <= tolerance.floor(best, extent)).all()
        return (state.phase == _REFLECTION) & (small | equal)

    def step(
        self, context: Context, turn: Turn, state: _SimplexState
    ) -> tuple[Proposal, _SimplexState]:
        y, value = turn.there.y, turn.there.merit
        state = select(turn.fresh, self._around(context.problem, y), state)
        state = self._place(state, y, value)
        ending = jnp.where(
            self._has_collapsed(context, state, turn.extent), STUCK, RUNNING
        )
        accepted, unknown = value < turn.here.merit, jnp.full_like(value, jnp.inf)
        return Proposal(self._move(state), accepted, unknown, 0, ending), state
