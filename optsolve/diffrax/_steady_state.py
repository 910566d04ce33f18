"""The entry point for steady states."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval as pe
from jaxtyping import PyTree

from optsolve._api.arguments import accepts
from optsolve._api.entry_points import prepare
from optsolve._api.operators import inexact
from optsolve._api.solve import solve
from optsolve._api.unknowns import split_unknowns
from optsolve._batching.errors import raise_if
from optsolve._jax.closure import is_tracer, trace
from optsolve._solution import RESULT_NAMES, SUCCESS, Solution, to_code
from optsolve.diffrax._dynamics import FollowDynamics


class _Rates(eqx.Module):
    """A vector field as the `fn` of a root find."""

    vector_field: Callable[..., Any]
    start: PyTree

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
        # An isolated equilibrium does not depend on the start, but a conserved quantity
        # does. This link makes that derivative meet the check for a singular Jacobian.
        for leaf in jax.tree.leaves(self.start):
            link = (0 * leaf).real.sum()
            rates = jax.tree.map(lambda x, link=link: x + link.astype(x.dtype), rates)
        return rates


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


_compiled = eqx.filter_jit(solve)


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

    It is differentiated implicitly, as a root of the vector field. Each step forms the
    dense Jacobian and its eigenvalues, so this suits up to a few hundred states.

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
    fn = _Rates(vector_field, split_unknowns(y0)[0])
    solution = _compiled(
        *prepare("root", fn, method, y0, args, max_steps=max_steps, throw=throw)
    )
    if throw:
        code, steps = to_code(solution.result), solution.stats["num_steps"]
        assert steps is not None
        raise_if(code != SUCCESS, _describe, code, steps)
    return solution
