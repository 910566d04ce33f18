"""A solver that runs on the host, with its answer checked."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._linear.vectors import Flag, Vector, all_finite, divide, largest, norm
from optsolve._methods.method import (
    STUCK,
    Context,
    Method,
    Proposal,
    Solver,
    Stage,
    Turn,
)
from optsolve._models.dense import QRModel
from optsolve._models.hessian import HessianModel
from optsolve._models.model import Local, Model, Residual, Slope, Unverified
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem
from optsolve._problem.tolerance import Tolerance
from optsolve._solution import RESULTS, to_code

# Up to this size an answer is checked by the Newton correction; beyond, by probes.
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
        return _OnHost(external=self).stages(problem)


class _OnHost(Method):
    """Proposes the outside solver's answer, and nothing more."""

    external: External
    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "minimum"
    starts_at_y0: ClassVar[bool] = False
    refusal: ClassVar[RESULTS | None] = RESULTS.external_unverified

    def is_smooth(self) -> bool:
        return False

    def model(self, problem: Problem) -> Model:
        if not self.external.verify:
            return Unverified(problem)
        if problem.size <= _DENSE_CHECK and any(problem.modes):
            return (HessianModel if problem.kind == "minimum" else QRModel)(problem)
        return (Residual if problem.seeks_zero else Slope)(problem)

    def tolerance_at(self, tolerance: Tolerance, here: Local) -> Tolerance:
        """An unknown that is zero may be as wrong as the others are, in effect."""
        if self.external.atol is not None:
            return tolerance
        others = largest(here.y)
        if here.lengths is not None:
            others = divide(norm(here.lengths * here.y), here.lengths)
        atol = tolerance.atol + tolerance.problem.epsilon**0.25 * others
        return dataclasses.replace(tolerance, atol=atol)

    def start(self, context: Context) -> tuple[Vector, Flag]:
        problem, y = context.problem, context.y0
        answer = context.host(self.external.callable, y)
        answered = all_finite(answer)
        answer = jnp.where(answered, answer, y)
        if problem.box is not None:
            # Interior-point methods stop just short of an active bound.
            near = problem.epsilon**0.5 * jnp.maximum(jnp.abs(answer), jnp.abs(y))
            for bound in (problem.box.lower, problem.box.upper):
                answer = jnp.where(jnp.abs(answer - bound) <= near, bound, answer)
        return answer, answered

    def step(self, context: Context, turn: Turn, state: Flag) -> tuple[Proposal, Flag]:
        there = turn.there
        ending = jnp.where(there.finite, STUCK, to_code(RESULTS.external_unverified))
        ending = jnp.where(state, ending, to_code(RESULTS.external_error))
        accepted = state & there.finite
        return Proposal(there.y, accepted, there.merit, ending=ending), state
