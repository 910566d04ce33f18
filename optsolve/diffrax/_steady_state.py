"""The entry point for steady states."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval as pe
from jaxtyping import PyTree

from optsolve._api.arguments import accepts
from optsolve._api.compilation import compiled
from optsolve._api.entry_points import prepare
from optsolve._api.flatten import Statement, call_all, settled
from optsolve._api.operators import inexact
from optsolve._api.solve import Settings, solve
from optsolve._api.unknowns import split_unknowns
from optsolve._batching.errors import raise_if
from optsolve._jax.closure import is_tracer, trace
from optsolve._linear.system import constant
from optsolve._linear.vectors import Flag, Vector
from optsolve._methods.method import STUCK, Context, Method, Proposal, Turn
from optsolve._models.model import Model, Unverified
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem
from optsolve._solution import RESULT_NAMES, RESULTS, SUCCESS, Solution, to_code
from optsolve.diffrax._conservation import restoring_rates
from optsolve.diffrax._dynamics import FollowDynamics


class _Rates(eqx.Module):
    """A vector field as the `fn` of a root find."""

    vector_field: Callable[..., Any]

    def __call__(self, y: PyTree, args: Any) -> PyTree:
        time = jnp.asarray(0.0)
        traced = trace(lambda t: self.vector_field(t, y, args), time)
        jaxpr = traced.jaxpr.jaxpr
        if pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]:
            raise ValueError(
                "`vector_field` depends on `t`, so it has no steady state of its own. "
                "Pass its long-time limit."
            )
        rates = jax.tree.map(inexact, traced(time))
        unknowns = eqx.filter(y, eqx.is_inexact_array)
        shapes = lambda tree: [x.shape for x in jax.tree.leaves(tree)]
        if shapes(rates) != shapes(unknowns):
            raise ValueError(
                "`vector_field` must return a pytree like `y0`, which is "
                f"{eqx.tree_pformat(unknowns)}, but it returned "
                f"{eqx.tree_pformat(rates)}."
            )
        return rates


class _Reached(Method):
    """Ends at once, as another solve did."""

    succeeded: Flag
    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "root"

    def model(self, problem: Problem) -> Model:
        return Unverified(problem)

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def start(self, context: Context) -> tuple[Vector, None]:
        return context.y0, None

    def step(self, context: Context, turn: Turn, state: None) -> tuple[Proposal, None]:
        # Not the other's own failure: a point left by the step limit has a derivative.
        ending = jnp.where(self.succeeded, STUCK, to_code(RESULTS.stalled))
        there = turn.there
        return Proposal(there.y, there.finite, there.merit, ending=ending), None


@partial(compiled, uses=call_all)
def _settle(statement: Statement, settings: Settings) -> Solution:
    """Follow the dynamics, then differentiate their end, with what they conserve."""
    found = solve(constant(statement), constant(settings))
    steady = constant(split_unknowns(found.value)[0])
    layout = Layout.of(steady)

    def rates(y: Vector, args: Any) -> Vector:
        found = statement.fn(statement.whole(layout.unflatten(y)), args)
        return layout.flatten(layout.treedef.unflatten(jax.tree.leaves(found)))

    def isolated(y: PyTree, args: Any) -> PyTree:
        ends = layout.flatten(statement.unknowns), layout.flatten(steady)
        restoring = restoring_rates(lambda y: rates(y, args), *ends)
        pull = layout.unflatten(restoring(layout.flatten(split_unknowns(y)[0])))
        leaves, treedef = jax.tree.flatten(statement.fn(y, args))
        pairs = zip(leaves, jax.tree.leaves(pull), strict=True)
        return treedef.unflatten([a + b.astype(a.dtype) for a, b in pairs])

    again = solve(
        dataclasses.replace(statement, fn=isolated, unknowns=steady),
        dataclasses.replace(settings, solver=_Reached(succeeded=found.success)),
    )
    return Solution(
        again.value, found.result, again.fun, None, found.stats, None, found.state
    )


_NO_STEADY_STATE = {
    "nonlinear_max_steps_reached": (
        "The state was still changing. It may oscillate for ever; if it is only slow "
        "to settle, raise `max_steps` or `path_rtol`."
    ),
    "nonlinear_divergence": "The state grows without limit.",
    "stalled": (
        "The dynamics stay at an unstable equilibrium, because `y0` is exactly on it "
        "or on a path into it. Perturb `y0`, or use `root_find` to find that state."
    ),
    "nonfinite": "The path ends where `vector_field` is NaN, infinite or not smooth.",
    "nonfinite_input": "`y0`, or `vector_field` or its Jacobian there, is not finite.",
}


def _describe(code: Any, steps: Any) -> str:
    name = RESULT_NAMES[int(code)]
    return (
        f"`steady_state` ended with `RESULTS.{name}` after {int(steps)} steps. "
        f"{_NO_STEADY_STATE.get(name, '')}"
    )


def steady_state(
    vector_field: Callable[[Any, PyTree, Any], PyTree] | diffrax.ODETerm,
    y0: PyTree,
    args: Any = None,
    *,
    rtol: Any = None,
    atol: PyTree = None,
    path_rtol: Any = 1e-4,
    max_steps: int | None = 10_000,
    throw: bool = True,
) -> Solution:
    """The stable equilibrium that `y' = vector_field(t, y, args)` reaches from `y0`.

    It is differentiated implicitly, as a root of the vector field that keeps any linear
    conserved quantity of `y0`. Each step forms the dense Jacobian and its eigenvalues,
    so this suits up to a few hundred states.

    Args:
        vector_field: As for `diffrax.ODETerm`, or such a term. It must not use `t`.
        y0: The initial state, a pytree.
        args: Anything else that `vector_field` needs.
        rtol: The error allowed in the answer, as for a solver.
        atol: Likewise.
        path_rtol: The relative error allowed in each time step. It matters only to
            which equilibrium is reached.
        max_steps: The most time steps, or `None` for no limit.
        throw: Whether a failure raises an error. If not, `result` is
            `nonlinear_divergence` for unbounded growth, `stalled` at an unstable
            equilibrium, and `nonlinear_max_steps_reached` for lasting oscillation.
    """
    if isinstance(vector_field, diffrax.ODETerm):
        vector_field = vector_field.vector_field
    if not callable(vector_field) or not accepts(vector_field, 3):
        raise TypeError(
            "`vector_field` must be a function `vector_field(t, y, args)`, but got "
            f"{vector_field!r}."
        )
    if not is_tracer(path_rtol) and not np.all(np.asarray(path_rtol) > 0):
        raise ValueError(f"`path_rtol` must be positive, but got {path_rtol}.")
    method = FollowDynamics(rtol, atol, path_rtol)
    fn = _Rates(vector_field)
    statement, settings = prepare(
        "root", fn, method, y0, args, max_steps=max_steps, throw=throw
    )
    solution = _settle(settled(statement), settings)
    if throw:
        code, steps = to_code(solution.result), solution.stats["num_steps"]
        assert steps is not None
        raise_if(code != SUCCESS, _describe, code, steps)
    return solution
