"""The population's likelihood, as a problem for the driver.

An evaluation is the bulk of the program. It brings its own gradient and Hessian, and
starts from the modes of the best one so far.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from optsolve._driver.loop import Observer, drive
from optsolve._driver.run import Finished
from optsolve._fits.mixed.marginal import Mode
from optsolve._linear.vectors import Flag, Scalar, Vector
from optsolve._methods.method import Context, Proposal, Turn
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._models.hessian import LikelihoodModel
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box, Minimum
from optsolve._problem.problem import Evaluation, Problem
from optsolve._problem.tolerance import Tolerance


class Expansion(NamedTuple):
    """Minus the log likelihood, to second order."""

    theta: Vector
    cost: Scalar
    gradient: Vector
    hessian: Float[Array, "n n"]
    scores: Float[Array, "individuals n"]
    modes: Mode
    found: Bool[Array, " individuals"]


# From `theta`, the best expansion so far, and whether to seek every mode afresh.
Expand = Callable[[Vector, Expansion, Flag], Expansion]


def _as_evaluation(at: Expansion) -> Evaluation:
    return Evaluation(
        at.theta,
        at.cost[None],
        [at],  # pyright: ignore[reportArgumentType]
        gradient=at.gradient,
        hessian=at.hessian,
        information=jnp.square(at.scores).mean(0),
        usable=at.found.all(),
    )


class _Marginalised(Problem):
    expand: Expand = eqx.field(kw_only=True)
    start: Expansion = eqx.field(kw_only=True)

    def blank(self, y: Vector, derivative: str | None) -> Evaluation:
        return _as_evaluation(self.start)

    def evaluate(
        self, y: Vector, derivative: str | None, last: Any, afresh: Any
    ) -> Evaluation:
        return _as_evaluation(self.expand(y, last.extras[0], afresh))


class _PopulationNewton(TrustRegionNewton):
    """It reports the individuals whose modes were not found at the latest trial."""

    def model(self, problem: Problem) -> LikelihoodModel:
        return LikelihoodModel(problem)

    def report(self, state: Any) -> Bool[Array, " individuals"]:
        return state[1]

    def start(self, context: Context) -> tuple[Vector, Any]:
        assert isinstance(context.problem, _Marginalised)
        y, region = super().start(context)
        return y, (region, jnp.zeros_like(context.problem.start.found))

    def step(self, context: Context, turn: Turn, state: Any) -> tuple[Proposal, Any]:
        proposal, region = super().step(context, turn, state[0])
        at: Any = turn.seen.extras[0]
        return proposal, (region, ~at.found)


def maximise(
    expand: Expand,
    start: Expansion,
    box: Box,
    max_steps: int | None,
    refused: Any,
    observe: Observer | None,
) -> Finished:
    """`start` gives the first `theta` and modes. The answer's one extra is the last."""
    theta = start.theta
    problem = _Marginalised(
        function=None,  # pyright: ignore[reportArgumentType]
        optimality=Minimum(box),
        given_jacobian=None,
        preconditioner=None,
        layout=Layout.of(jax.ShapeDtypeStruct(theta.shape, theta.dtype)),
        output_epsilon=0.0,
        mode="auto",
        compression=None,
        tags=frozenset(),
        expand=expand,
        start=start,
    )
    method = _PopulationNewton()
    tolerance = Tolerance(
        problem.epsilon ** method.default_powers[0], 0.0, problem, None
    )
    context, stages = Context(problem, theta, tolerance), method.stages(problem)
    return drive(context, stages, max_steps=max_steps, refused=refused, observe=observe)
