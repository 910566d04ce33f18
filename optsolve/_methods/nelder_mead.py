"""The Nelder-Mead simplex method, one evaluation at a time."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from optsolve._iteration.convergence import has_run_away, spread_reaches_zero
from optsolve._iteration.method import Context, Method, Norm, Proposal
from optsolve._linear.vectors import Flag, Scalar, Vector, count
from optsolve._problem.problem import Kind, Point, Problem, check_dense_size
from optsolve._solution import RESULTS, outcome

# What the trial point is.
_VERTEX, _REFLECTION, _EXPANSION, _CONTRACTION, _PROBE = map(np.int32, range(5))


class _State(NamedTuple):
    simplex: Float[Array, "n+1 n"]
    values: Float[Array, " n+1"]
    reflected: Vector
    reflected_value: Scalar
    best_value: Scalar
    highest_probe: Scalar
    phase: Int[Array, ""]
    index: Int[Array, ""]  # of the vertex or probe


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
            simplex, values, y, values[0], values[0], -values[0], count(), count()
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

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, n = context.problem, len(point.y)
        value = lax.stop_gradient(jnp.where(finite, point.value, jnp.inf))
        first, probing = jnp.isinf(state.best_value), state.phase == _PROBE
        accepted = value < state.best_value
        noise = 16 * problem.epsilon * jnp.abs(state.best_value)
        refuted = probing & (value < state.best_value - noise)
        confirmed = probing & ~refuted & (state.index == 2 * n - 1)
        highest = jnp.where(probing, jnp.maximum(state.highest_probe, value), -jnp.inf)
        new = self._place(state, point.y, value)

        best = new.simplex[0]
        spread = jnp.abs(new.simplex - best[None]).max(0)
        zero_start = jnp.where(
            context.tolerance.atol == 0, self.adelta * problem.epsilon**0.75, 0
        )
        small = context.tolerance.error(jnp.maximum(spread - zero_start, 0), best) <= 1
        # Equal values alone are no evidence: the vertices may straddle the minimum.
        level = new.values[-1] - new.values[0] <= noise / 8
        level &= (spread <= context.tolerance.loose(best, jnp.abs(best))).all()
        collapsed = (new.phase == _REFLECTION) & (small | level)
        probe = probing & ~refuted | ~probing & collapsed
        index = jnp.where(
            probing & ~refuted, state.index + 1, jnp.where(probe, 0, new.index)
        )
        reach = 4 * (jnp.maximum(context.tolerance.at(best), spread) + zero_start)
        axis = jnp.arange(n, dtype=np.int32) == index // 2
        probed = best + jnp.where(axis, jnp.where(index % 2 == 0, reach, -reach), 0)
        new = new._replace(
            simplex=jnp.where(refuted, self._around(problem, point.y), new.simplex),
            values=jnp.where(refuted, value, new.values),
            best_value=jnp.minimum(value, state.best_value),
            highest_probe=highest,
            phase=jnp.where(refuted, _VERTEX, jnp.where(probe, _PROBE, new.phase)),
            index=jnp.where(refuted, 1, index),
        )
        solved = (
            spread_reaches_zero(new.best_value, highest)
            if problem.seeks_zero
            else confirmed
        )
        code = outcome(
            (first & ~finite, RESULTS.nonfinite_input),
            (confirmed & solved, RESULTS.successful),
            (confirmed, RESULTS.stalled),
            (
                has_run_away(best) | jnp.isneginf(point.value),
                RESULTS.nonlinear_divergence,
            ),
        )
        return Proposal(jnp.where(probe, probed, self._move(new)), accepted, code), new
