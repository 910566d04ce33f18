"""A solver that runs on the host, with its answer checked."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from optsolve._iteration.convergence import explained_by, probe_point
from optsolve._iteration.method import Context, Method, Proposal, Solver, Stage
from optsolve._linear.vectors import (
    Flag,
    Vector,
    all_finite,
    divide,
    largest,
    mask,
    norm,
)
from optsolve._methods.exact_hessian import ByHessian
from optsolve._models.dense import ByQR
from optsolve._problem.problem import Kind, Point, Problem
from optsolve._solution import RESULTS, outcome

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
        if problem.lower is not None and problem.upper is not None:
            # Interior-point methods stop just short of an active bound.
            near = problem.epsilon**0.5 * jnp.maximum(jnp.abs(answer), jnp.abs(y))
            for bound in (problem.lower, problem.upper):
                answer = jnp.where(jnp.abs(answer - bound) <= near, bound, answer)
        size = len(y) if self.kind == "minimum" else problem.outputs
        return answer, _State(answered, jnp.asarray(False), jnp.zeros(size, y.dtype))

    def _passes_dense(self, context: Context, point: Point) -> Flag:
        problem = context.problem
        modeller = ByHessian(problem) if self.kind == "minimum" else ByQR(problem)
        model = modeller.linearise(point, None)
        allowed = context.tolerance.at(point.y)
        if self.external.atol is None:
            # An unknown that is zero may be as wrong as the others are, in effect.
            allowed += problem.epsilon**0.25 * divide(
                norm(model.lengths * point.y), model.lengths
            )
        close = (jnp.abs(model.newton) <= allowed).all() & ~modeller.is_blind(model)
        if problem.seeks_zero:
            return model.solved | close & modeller.is_root(
                model, allowed, 0 * model.level
            )
        return (
            model.solved
            | close
            | modeller.is_stationary(model) & ~modeller.is_blind(model)
        )

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, y = context.problem, point.y
        trial, passed, done = y, jnp.asarray(True), jnp.asarray(True)
        accepted = state.answered & finite & ~state.probing
        if self.external.verify and self.dense:
            passed = self._passes_dense(context, point)
        elif self.external.verify:
            condition = point.value
            if point.derivative is not None:
                condition = mask(problem.free(y, point.derivative), point.derivative)
            by = context.tolerance.at(y) + problem.epsilon**0.5 * largest(y)
            downhill = -condition if len(condition) == len(y) else jnp.ones_like(y)
            trial, done = probe_point(problem, y, downhill, by), state.probing
            passed = explained_by(state.condition, condition - state.condition)
            state = _State(state.answered, jnp.asarray(True), condition)
        code = outcome(
            (~state.answered, RESULTS.external_error),
            (done & passed & finite, RESULTS.successful),
            (done | ~finite, RESULTS.external_unverified),
        )
        return Proposal(
            trial, accepted, code, self.external.verify and self.dense
        ), state


class _OnObjective(_OnResidual):
    kind: ClassVar[Kind] = "minimum"

    def wants_derivative(self, problem: Problem) -> bool:
        return self.external.verify
