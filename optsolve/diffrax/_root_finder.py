"""Diffrax calls a root finder through Optimistix, so ours wear its interface."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jax import lax
from jaxtyping import Array, Float, PyTree

from optsolve._api.arguments import check_solver
from optsolve._api.entry_points import root_find
from optsolve._linear.vectors import Flag
from optsolve._methods.auto import unwrapped
from optsolve._methods.method import Solver
from optsolve._methods.newton import Chord
from optsolve._problem.layout import Layout, is_complex
from optsolve._solution import RESULT_NAMES, RESULTS


class _Search(NamedTuple):
    jacobian: Float[Array, "n n"] | None  # for all the stages of one ODE step
    result: optimistix.RESULTS
    finished: Flag


def _optimistix_result(result: RESULTS) -> optimistix.RESULTS:
    theirs = optimistix.RESULTS
    translated = theirs.nonlinear_divergence  # for the failures that it has no name for
    for name in RESULT_NAMES:
        if hasattr(theirs, name):
            same = result == getattr(RESULTS, name)
            translated = theirs.where(same, getattr(theirs, name), translated)
    return translated


def _largest_output(fn: Callable[..., Any], y: Array, args: Any) -> tuple[Array, Any]:
    outputs, aux = fn(y, args)
    flat = Layout.of(outputs).flatten(outputs)
    return flat[jnp.abs(flat).argmax()], aux


class RootFinder(optimistix.AbstractRootFinder):
    """An optsolve solver as the `root_finder` of a Diffrax implicit stepper or event.

    `diffrax.with_stepsize_controller_tols(RootFinder)(solver)` takes the tolerances and
    norm from the step size controller.

    A failure that Diffrax has no name for becomes `nonlinear_divergence`. Diffrax
    differentiates the root by its own rule, which does not contain a failed derivative.

    Args:
        solver: Any solver that `root_find` takes. `Chord` shares one Jacobian between
            the stages of a Runge-Kutta step. An event gives a bracket, so there
            `Chandrupatla` and `Bisection` work too.
        rtol: Replaces the solver's own, unless it is `None`.
        atol: Likewise.
        norm: Likewise.
        max_steps: The limit for each solve. It replaces a stepper's
            `root_find_max_steps`, to which a whole solve is one step.
    """

    solver: Solver
    rtol: Any = None
    atol: Any = None
    norm: Any = None
    max_steps: int | None = eqx.field(static=True, default=256)

    def __check_init__(self) -> None:
        check_solver(self.solver, "root_find")

    def _with_tolerances(self) -> Solver:
        solver = unwrapped(self.solver)
        given = {name: getattr(self, name) for name in ("rtol", "atol", "norm")}
        known = {field.name for field in dataclasses.fields(solver)}
        changes = {k: v for k, v in given.items() if v is not None and k in known}
        return dataclasses.replace(solver, **changes)

    def _shares_jacobian(self, y: PyTree) -> bool:
        solver = unwrapped(self.solver)
        dense_chord = isinstance(solver, Chord) and solver.linear_solver is None
        return dense_chord and not any(map(is_complex, jax.tree.leaves(y)))

    def init(
        self,
        fn: Callable[..., Any],
        y: PyTree,
        args: Any,
        options: dict[str, Any],
        f_struct: PyTree,
        aux_struct: PyTree,
        tags: frozenset[object],
    ) -> _Search:
        if "init_state" in options:
            return options["init_state"]
        jacobian = None
        if self._shares_jacobian(y):
            inputs, outputs = Layout.of(y), Layout.of(f_struct)
            flat = lambda x: outputs.flatten(fn(inputs.unflatten(x), args)[0])
            jacobian = lax.stop_gradient(jax.jacfwd(flat)(inputs.flatten(y)))
        return _Search(jacobian, optimistix.RESULTS.successful, jnp.asarray(False))

    def step(
        self,
        fn: Callable[..., Any],
        y: PyTree,
        args: Any,
        options: dict[str, Any],
        state: _Search,
        tags: frozenset[object],
    ) -> tuple[PyTree, _Search, Any]:
        shared = "init_state" in options and state.jacobian is not None
        options = {k: v for k, v in options.items() if k != "init_state"}
        if "upper" in options and eqx.is_array(y) and y.shape == ():
            # An event has an output for each condition, zero unless that one fired.
            fn = eqx.Partial(_largest_output, fn)
        solution = root_find(
            fn,
            self._with_tolerances(),
            y,
            args,
            options,
            jacobian=(lambda y, args: state.jacobian) if shared else "auto",
            has_aux=True,
            max_steps=self.max_steps,
            throw=False,
            tags=tags,
        )
        result = _optimistix_result(solution.result)
        state = _Search(state.jacobian, result, jnp.asarray(True))
        return solution.value, state, solution.aux

    def terminate(
        self,
        fn: Callable[..., Any],
        y: PyTree,
        args: Any,
        options: dict[str, Any],
        state: _Search,
        tags: frozenset[object],
    ) -> tuple[Flag, optimistix.RESULTS]:
        return state.finished, state.result

    def postprocess(
        self,
        fn: Callable[..., Any],
        y: PyTree,
        aux: Any,
        args: Any,
        options: dict[str, Any],
        state: _Search,
        tags: frozenset[object],
        result: optimistix.RESULTS,
    ) -> tuple[PyTree, Any, dict[str, Any]]:
        return y, aux, {}
