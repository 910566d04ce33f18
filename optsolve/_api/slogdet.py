"""`slogdet`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Int

from optsolve._api.linear_solve import (
    as_operator,
    as_traceable,
    check_solver,
    takes_on_trust,
)
from optsolve._batching.errors import raise_if
from optsolve._linear.choice import choose_solver
from optsolve._linear.determinant import judged_log_det
from optsolve._linear.direct import (
    AbstractDirectSolver,
    DirectState,
    LogDet,
    common_dtype,
)
from optsolve._linear.primitive import solve
from optsolve._linear.sparse import is_sparse
from optsolve._linear.structured.base import StructuredFactors
from optsolve._linear.structured.parts import ByStructure, explicit
from optsolve._linear.structured.refinement import unrefined
from optsolve._linear.structured.tridiagonal import Tridiagonal, TridiagonalFactors
from optsolve._linear.system import System, constant
from optsolve._linear.triangular import DiagonalFactors
from optsolve._linear.vectors import probe
from optsolve._solution import RESULT_NAMES, RESULTS, SUCCESS, to_code

_BREAKDOWN = to_code(RESULTS.breakdown)


def _factorised(operator: Any, requested: Any, state: Any) -> System:
    solver = choose_solver(operator, requested)
    if not isinstance(solver, AbstractDirectSolver):
        raise ValueError(
            f"`solver` must give a determinant, which `{type(solver).__name__}` cannot "
            "for this operator. Leave it out, or use `optsolve.LU()`."
        )
    if not isinstance(state, DirectState | None):
        raise TypeError(
            "`state` must be the `state` of a direct `linear_solve` with the same "
            f"operator, but got {eqx.tree_pformat(state, width=200)}."
        )
    # The tridiagonal library keeps no factors, so there are none to reuse.
    if state is not None and isinstance(unrefined(state.factors), TridiagonalFactors):
        state = None
    solver = ByStructure() if isinstance(solver, Tridiagonal) else solver
    trusting = takes_on_trust(operator, solver, state)
    return constant(System(operator, solver, {}, state, trusting).factorised())


def _code(system: System) -> Int[Array, ""]:
    """That of the factors, unless a trial solve shows them to be false."""
    code = system.state.code
    if not system.trusting:
        return code
    vector = probe(system.operator.in_size(), common_dtype(system.operator))
    false = (code == SUCCESS) & (solve(system, vector).code == _BREAKDOWN)
    return jnp.where(false, _BREAKDOWN, code)


@eqx.filter_jit
def _compiled(given: Any, solver: Any, state: Any) -> tuple[LogDet, Int[Array, ""]]:
    operator = as_operator(given, (), "`operator`")
    if operator.in_size() != operator.out_size():
        raise ValueError(
            f"`operator` must be square, but is {operator.out_size()} x "
            f"{operator.in_size()}."
        )
    if operator.in_size() == 0:
        one = jnp.ones((), common_dtype(operator))
        return (one, 0 * one.real), jnp.asarray(SUCCESS)
    system = _factorised(operator, solver, state)
    factors, code = system.state.factors, _code(system)
    if isinstance(factors, StructuredFactors | DiagonalFactors):
        operator = explicit(operator)
    elif not is_sparse(operator):
        operator = lx.MatrixLinearOperator(operator.as_matrix())
    sign, log_abs = judged_log_det(operator, factors, code)
    unstable = (code == SUCCESS) & ~jnp.isfinite(log_abs)
    return (sign, log_abs), jnp.where(unstable, _BREAKDOWN, code)


def _describe(code: Any) -> str:
    name = RESULT_NAMES[int(code)]
    return f"`slogdet` ended with `RESULTS.{name}`. {RESULTS[getattr(RESULTS, name)]}"


def slogdet(
    operator: Any,
    solver: lx.AbstractLinearSolver | None = None,
    *,
    state: Any = None,
    throw: bool = False,
) -> LogDet:
    """The sign and the logarithm of the magnitude of a determinant.

    As in NumPy, a singular operator gives `(0, -inf)`. That includes one that rounding
    its entries could make singular. The result is NaN if the operator is not finite,
    is not as its tags or `state` say, or is a `Bordered` or `LowRankUpdate` whose `a`
    is weak beyond their limits. In all these cases the derivative is NaN.

    Args:
        operator: A square array or any Lineax operator. A structured one is never
            made dense, in the value or in a derivative.
        solver: A direct solver. By default it follows the structure and the tags.
        state: The `state` of a `linear_solve` with this operator, to reuse its
            factorisation.
        throw: Whether a result that is not finite raises an error instead.

    Returns:
        `(sign, log_abs)`. The sign of a complex operator has magnitude one.
    """
    check_solver(solver)
    result, code = _compiled(as_traceable(operator), solver, state)
    if throw:
        raise_if(code != SUCCESS, _describe, code)
    return result
