"""The Nelder-Mead simplex method, one evaluation at a time."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from optsolve._batching.control import select
from optsolve._iteration.convergence import (
    Evidence,
    overflows_soon,
    spread_reaches_zero,
)
from optsolve._iteration.method import Context, Method, Norm, Proposal
from optsolve._linear.vectors import FEW_ROUNDINGS, Flag, Scalar, Vector, count
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem, check_dense_size
from optsolve._solution import RESULTS

# What the trial point is.
_VERTEX, _REFLECTION, _EXPANSION, _CONTRACTION, _PROBE = map(np.int32, range(5))
# A probe that finds the same value, to rounding, is tried again this much further out.
_FURTHER = 64


class _State(NamedTuple):
    simplex: Float[Array, "n+1 n"]
    values: Float[Array, " n+1"]
    reflected: Vector
    reflected_value: Scalar
    best_value: Scalar
    highest_probe: Scalar
    phase: Int[Array, ""]
    index: Int[Array, ""]  # of the vertex or probe
    stretch: Scalar  # of the probe, beyond the size of the simplex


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
    default_powers: ClassVar[tuple[float, float]] = (0.5, 0.75)

    def check(self, problem: Problem) -> None:
        check_dense_size(problem.size, problem.size, "simplex", "Use `optsolve.LBFGS`.")

    def is_smooth(self) -> bool:
        return False

    def wants_derivative(self, problem: Problem) -> bool:
        return False

    def _around(self, problem: Problem, y: Vector) -> Float[Array, "n+1 n"]:
        edges = jnp.where(y == 0, self.adelta, self.rdelta * y)
        edges = jnp.where(problem.project(y + edges) == y, -edges, edges)
        return y[None] + jnp.eye(len(y) + 1, len(y), -1, y.dtype) * edges[None]

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        values = jnp.full(len(y) + 1, jnp.inf, y.dtype)
        simplex = self._around(context.problem, y)
        return y, _State(
            simplex,
            values,
            y,
            values[0],
            values[0],
            -values[0],
            count(),
            count(),
            jnp.ones((), y.dtype),
        )

    def _place(self, state: _State, y: Vector, value: Scalar) -> _State:
        """Sort an evaluation into the simplex, best first, and choose the next move."""
        n, phase, values = len(y), state.phase, state.values
        filling, reflecting = phase == _VERTEX, phase == _REFLECTION
        expand = reflecting & (value < values[0])
        contract = reflecting & (value >= values[-2]) & ~expand
        no_better = ~(value < values[-1]) | (value > state.reflected_value)
        shrink = (phase == _CONTRACTION) & no_better
        use_reflected = (phase == _EXPANSION) & (state.reflected_value <= value)
        store = ~(expand | contract | shrink | (phase == _PROBE))
        slot = store & (
            jnp.arange(n + 1, dtype=np.int32) == jnp.where(filling, state.index, n)
        )
        vertex = jnp.where(use_reflected, state.reflected, y)
        simplex = jnp.where(slot[:, None], vertex[None], state.simplex)
        values = jnp.where(
            slot, jnp.where(use_reflected, state.reflected_value, value), values
        )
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

    def _move(self, state: _State) -> Vector:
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

    def _resolution(self, context: Context, state: _State) -> tuple[Vector, Vector]:
        """The simplex's size, and the length that means nothing to a start at zero."""
        spread = jnp.abs(state.simplex - state.simplex[:1]).max(0)
        unseen = self.adelta * context.problem.epsilon**0.75
        return spread, jnp.where(context.tolerance.atol == 0, unseen, 0)

    def _has_collapsed(self, context: Context, state: _State) -> Flag:
        best, (spread, unseen) = state.simplex[0], self._resolution(context, state)
        small = context.tolerance.error(jnp.maximum(spread - unseen, 0), best) <= 1
        # Equal values alone are no evidence: the vertices may straddle the minimum.
        rounding = 2 * context.problem.epsilon * jnp.abs(state.values[0])
        equal = state.values[-1] - state.values[0] <= rounding
        equal &= (spread <= context.tolerance.floor(best, jnp.abs(best))).all()
        return (state.phase == _REFLECTION) & (small | equal)

    def _probe(self, context: Context, state: _State) -> Vector:
        """A step from the best vertex along an axis, one way and then the other."""
        best, (spread, unseen) = state.simplex[0], self._resolution(context, state)
        reach = (
            4
            * state.stretch
            * (jnp.maximum(context.tolerance.at(best), spread) + unseen)
        )
        axis = jnp.arange(len(best), dtype=np.int32) == state.index // 2
        return best + jnp.where(axis, jnp.where(state.index % 2 == 0, reach, -reach), 0)

    def _after_probe(
        self, problem: Problem, state: _State, y: Vector, value: Scalar
    ) -> _State:
        """Restart from a lower point, look past an equal one, or look elsewhere."""
        noise = FEW_ROUNDINGS**2 * problem.epsilon * jnp.abs(state.best_value)
        further = (value <= state.best_value + noise) & (y != state.simplex[0]).any()
        further &= state.stretch < 1 / problem.epsilon**0.75
        onward = state._replace(
            highest_probe=jnp.where(
                state.stretch == 1,
                jnp.maximum(state.highest_probe, value),
                state.highest_probe,
            ),
            index=jnp.where(further, state.index, state.index + 1),
            stretch=jnp.where(further, _FURTHER * state.stretch, 1),
        )
        afresh = state._replace(
            simplex=self._around(problem, y),
            values=jnp.full_like(state.values, value),
            phase=jnp.asarray(_VERTEX),
            index=count(1),
            stretch=jnp.ones_like(value),
        )
        return select(value < state.best_value - noise, afresh, onward)

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, first = context.problem, jnp.isinf(state.best_value)
        value = lax.stop_gradient(jnp.where(finite, point.value, jnp.inf))
        placed = self._place(state, point.y, value)
        probing = placed._replace(
            phase=jnp.asarray(_PROBE),
            index=count(),
            highest_probe=jnp.full_like(value, -jnp.inf),
        )
        placed = select(self._has_collapsed(context, placed), probing, placed)
        new = select(
            state.phase == _PROBE,
            self._after_probe(problem, state, point.y, value),
            placed,
        )
        # A probe that is lower only by rounding has found nothing.
        accepted = (value < state.best_value) & (
            (state.phase != _PROBE) | (new.phase != _PROBE)
        )
        new = new._replace(best_value=jnp.where(accepted, value, state.best_value))

        confirmed = (new.phase == _PROBE) & (new.index == 2 * len(point.y))
        evidence = Evidence(
            at_floor=confirmed,
            spurious=problem.seeks_zero
            and ~spread_reaches_zero(new.best_value, new.highest_probe),
            diverging=overflows_soon(new.simplex[0]) | jnp.isneginf(point.value),
            exhausted=confirmed,
        ).refusing(first & ~finite, RESULTS.nonfinite_input)
        trial = jnp.where(
            new.phase == _PROBE, self._probe(context, new), self._move(new)
        )
        return Proposal(trial, accepted, evidence), new
