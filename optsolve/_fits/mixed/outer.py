"""The population's likelihood, as a problem for the driver.

An evaluation visits every individual, and starts from the modes of the best one so far.
The driver is told only the sums, so its programs serve any model and any number of
individuals. Outside `jit`, Python holds the loop.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from optsolve._batching.control import any_lane, select, while_loop
from optsolve._batching.held import UNOPTIMISED
from optsolve._driver.loop import Loop, Observer
from optsolve._driver.run import SEEKING, Code, Run
from optsolve._driver.stages import Stages
from optsolve._fits.mixed.marginal import Marginal, Terms
from optsolve._linear.vectors import Flag, Vector
from optsolve._methods.method import Context
from optsolve._methods.trust_region_newton import TrustRegionNewton
from optsolve._models.hessian import LikelihoodModel
from optsolve._problem.differences import Curvature
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box, Minimum
from optsolve._problem.problem import Evaluation, Problem
from optsolve._problem.tolerance import Tolerance
from optsolve._solution import RESULTS, RUNNING, to_code


class Expansion(NamedTuple):
    """Minus the log likelihood, to second order."""

    theta: Vector
    total: Terms
    each: Marginal  # with a leading axis of individuals


# From `theta`, the best expansion so far, and whether to seek every mode afresh.
Expand = Callable[[Vector, Expansion, Flag], Expansion]


def small_program(function: Callable[..., Any], held: bool) -> Callable[..., Any]:
    """For a function of the sums alone, which costs less to run than to call."""
    return jax.jit(function, compiler_options=UNOPTIMISED) if held else function


class _PopulationNewton(TrustRegionNewton):
    def model(self, problem: Problem) -> LikelihoodModel:
        return LikelihoodModel(problem)


def _loop(start: Vector, box: Box) -> Loop:
    problem = Problem(
        function=None,  # pyright: ignore[reportArgumentType]
        optimality=Minimum(box),
        given_jacobian=None,
        preconditioner=None,
        layout=Layout.of(start),
        output_epsilon=0.0,
        mode="auto",
        compression=None,
        tags=frozenset(),
    )
    method = _PopulationNewton()
    rtol = problem.epsilon ** method.default_powers[0]
    context = Context(problem, box.project(start), Tolerance(rtol, 0.0, problem, None))
    return Loop(context, Stages(context, method.stages(problem)))


class _Turn(NamedTuple):
    """A run, and what its holder needs to know of it."""

    run: Run
    asked: Vector
    afresh: Flag
    going: Flag
    stepped: Flag  # whether the last evaluation was a trial, and not a probe
    improved: Flag
    code: Code

    @classmethod
    def of(cls, run: Run, max_steps: Any, stepped: Flag, improved: Flag) -> "_Turn":
        afresh = (run.phase != SEEKING) & (run.steps >= 0)
        going = run.goes_on(max_steps)
        return cls(run, run.asked, afresh, going, stepped, improved, run.result)


def _begin(start: Vector, box: Box, max_steps: Any, observations: Any) -> _Turn:
    refused = jnp.where(observations == 0, to_code(RESULTS.no_data), RUNNING)
    ordered, no = (box.lower <= box.upper).all(), jnp.asarray(False)
    refused = jnp.where(ordered, refused, to_code(RESULTS.bad_bounds))
    return _Turn.of(_loop(start, box).begin(refused), max_steps, no, no)


def _tell(start: Vector, box: Box, max_steps: Any, turn: _Turn, total: Terms) -> _Turn:
    seen = Evaluation(
        turn.asked,
        total.cost[None],
        [],
        gradient=total.gradient,
        curvature=Curvature(total.gradient, total.hessian, jnp.zeros_like(start)),
        information=jnp.diagonal(total.products)
        / total.individuals.astype(start.dtype),
        usable=total.failures == 0,
    )
    run = _loop(start, box).told(turn.run, seen, turn.going)
    stepped = run.steps > turn.run.steps
    improved = stepped & (run.answer.y == seen.y).all()
    return _Turn.of(run, max_steps, stepped, improved)


class Maximum(NamedTuple):
    best: Expansion
    failures: Int[Array, " individuals"]  # of the modes, at the latest trial
    code: Code
    steps: Int[Array, ""]  # -1 if it was refused
    evaluations: Int[Array, ""]


def maximise(
    expand: Expand,
    start: Expansion,
    box: Box,
    max_steps: int | None,
    observe: Observer | None,
    held: bool,
) -> Maximum:
    """`start` gives the first `theta`, the modes, and the number of observations."""
    given = start.theta, box, None if max_steps is None else np.int32(max_steps)
    tell = partial(small_program(_tell, held), *given)
    choose = (lambda flag, a, b: a if flag else b) if held else select

    def advance(
        carry: tuple[_Turn, Expansion, Array],
    ) -> tuple[_Turn, Expansion, Array]:
        turn, best, failures = carry
        seen = expand(turn.asked, best, turn.afresh)
        turn = tell(turn, seen.total)
        best = choose(turn.improved, seen, best)
        if observe is not None:
            observe(turn.run.steps, best.total.cost)
        return turn, best, choose(turn.stepped, seen.each.terms.failures, failures)

    first = small_program(_begin, held)(*given, start.total.observations)
    carry = first, start, start.each.terms.failures
    if held:
        while carry[0].going:
            carry = advance(carry)
    else:
        carry = while_loop(lambda x: any_lane(x[0].going), advance, carry)
    turn, best, failures = carry
    return Maximum(best, failures, turn.code, turn.run.steps, turn.run.evaluations)
