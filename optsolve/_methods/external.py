"""A solver that runs on the host, with its answer checked."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from optsolve._iteration.convergence import (
    Evidence,
    Past,
    is_explained,
    weigh_linearisation,
)
from optsolve._iteration.method import Context, Method, Proposal, Solver, Stage
from optsolve._linear.vectors import (
    Flag,
    Vector,
    all_finite,
    divide,
    largest,
    norm,
)
from optsolve._models.dense import QRModel
from optsolve._models.hessian import HessianModel
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem
from optsolve._solution import RESULTS, to_code

# Up to this size an answer is checked by the Newton correction; beyond, by a probe.
_DENSE_CHECK = 512


class External(Solver):
    """Makes a solver that JAX cannot trace usable under `jit`, `vmap` and `grad`.

    Derivatives come from `fn` at the answer, as for any other solver.

    Args:
        callable: `callable(y0, args) -> y`, called with NumPy arrays, once for each
            problem of a batch. An exception fails that problem alone.
        verify: Check the answer against `fn`. Pass `False` if it obeys constraints that
            `fn` does not state; then only a minimum's `fun` has a meaningful
            derivative.
        rtol: The error that the check allows. By default it asks for a quarter of the
            dtype's digits, which is what most libraries' own defaults give.
        atol: Likewise.
    """

    callable: Callable[[Any, Any], Any]
    verify: bool = True
    rtol: Any = None
    atol: PyTree = None
    default_powers: ClassVar[tuple[float, float]] = (0.25, 0.25)

    def __check_init__(self) -> None:
        if not callable(self.callable):
            raise TypeError(
                "`External(callable)` needs a function `(y0, args) -> y`, but got "
                f"{self.callable!r}."
            )

    def stages(self, problem: Problem) -> list[Stage]:
        dense = problem.size <= _DENSE_CHECK and any(problem.modes)
        by_residual = problem.seeks_zero or (dense and problem.kind != "minimum")
        method = _OnResidual if by_residual else _OnObjective
        return [Stage(method(external=self, dense=dense))]


class _State(NamedTuple):
    answered: Flag
    probing: Flag
    condition: Float[Array, " m"]


class _OnResidual(Method):
    external: External
    dense: bool
    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "least_squares"

    def is_smooth(self) -> bool:
        return False

    def wants_derivative(self, problem: Problem) -> bool:
        return False

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        problem = context.problem
        answer = context.host(self.external.callable, y)
        answered = all_finite(answer)
        answer = jnp.where(answered, answer, y)
        if problem.box is not None:
            # Interior-point methods stop just short of an active bound.
            near = problem.epsilon**0.5 * jnp.maximum(jnp.abs(answer), jnp.abs(y))
            for bound in (problem.box.lower, problem.box.upper):
                answer = jnp.where(jnp.abs(answer - bound) <= near, bound, answer)
        size = len(y) if self.kind == "minimum" else problem.outputs
        return answer, _State(answered, jnp.asarray(False), jnp.zeros(size, y.dtype))

    def _by_model(self, context: Context, point: Point) -> Evidence:
        problem, tolerance = context.problem, context.tolerance
        model = HessianModel(problem) if self.kind == "minimum" else QRModel(problem)
        here = model.linearise(point, None)
        if self.external.atol is None:
            # An unknown that is zero may be as wrong as the others are, in effect.
            effect = divide(norm(here.lengths * point.y), here.lengths)
            tolerance = dataclasses.replace(
                tolerance, atol=tolerance.atol + problem.epsilon**0.25 * effect
            )
        past = Past(jnp.zeros_like(here.merit), jnp.abs(point.y), here.lengths)
        seen = Evidence(at_floor=here.solved, exhausted=True).typed(point.y)
        return weigh_linearisation(model, here, past, tolerance, point.y, seen)

    def _by_probe(
        self, context: Context, point: Point, state: _State
    ) -> tuple[Vector, Evidence, _State]:
        problem, y, condition = context.problem, point.y, point.value
        if point.derivative is not None:
            condition = problem.projected(y, point.derivative)
        step = context.tolerance.at(y) + problem.epsilon**0.5 * largest(y)
        step = (
            jnp.where(condition > 0, -step, step) if len(condition) == len(y) else step
        )
        trial = y + jnp.where(problem.project(y + step) == y, -step, step)
        explained = is_explained(state.condition, condition - state.condition)
        evidence = Evidence(at_floor=state.probing & explained, exhausted=state.probing)
        return trial, evidence, _State(state.answered, jnp.asarray(True), condition)

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        accepted = state.answered & finite & ~state.probing
        trial, evidence = point.y, Evidence(error=0.0)
        if self.external.verify and self.dense:
            evidence = self._by_model(context, point)
        elif self.external.verify:
            trial, evidence, state = self._by_probe(context, point, state)
        evidence = evidence._replace(failure=to_code(RESULTS.external_unverified))
        evidence = evidence.refusing(
            ~finite | evidence.diverging, RESULTS.external_unverified
        )
        evidence = evidence.refusing(~state.answered, RESULTS.external_error)
        return Proposal(
            trial, accepted, evidence, self.external.verify and self.dense
        ), state


class _OnObjective(_OnResidual):
    kind: ClassVar[Kind] = "minimum"

    def wants_derivative(self, problem: Problem) -> bool:
        return self.external.verify
