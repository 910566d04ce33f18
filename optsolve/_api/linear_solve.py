"""`linear_solve`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import PyTree

from optsolve._api.arrays import as_arrays
from optsolve._api.compilation import python_contents
from optsolve._api.failure import raise_on_failure
from optsolve._api.operators import as_matrix, inexact
from optsolve._api.unknowns import refuse_foreign
from optsolve._linear.choice import choose_solver, is_iterative
from optsolve._linear.direct import AbstractDirectSolver, DirectState
from optsolve._linear.kernels import SMALL
from optsolve._linear.krylov import innermost
from optsolve._linear.lu import LU
from optsolve._linear.primitive import Solved, solve
from optsolve._linear.qr import QR
from optsolve._linear.sparse import SparseLU, is_jax_sparse, sparse_matrix
from optsolve._linear.structured.base import Structured
from optsolve._linear.structured.parts import ByStructure, explicit, flat, has_structure
from optsolve._linear.structured.tridiagonal import Tridiagonal
from optsolve._linear.system import System
from optsolve._linear.triangular import Diagonal
from optsolve._linear.vectors import concatenate_leaves, split_like
from optsolve._problem.layout import is_complex, widest_real
from optsolve._problem.problem import check_dense_size
from optsolve._solution import SUCCESS, Solution, from_code

_COMBINATIONS = (
    lx.AddLinearOperator,
    lx.MulLinearOperator,
    lx.DivLinearOperator,
    lx.NegLinearOperator,
    lx.TaggedLinearOperator,
)


def _common_dtype(*trees: PyTree, real_only: bool = False) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*jax.tree.leaves(trees), np.float32)
    return widest_real(dtype) if real_only else dtype


def _with_true_dtype(operator: lx.AbstractLinearOperator) -> Any:
    """Lineax gives a multiple of an operator that operator's dtype, even if the number
    is complex or more precise."""
    stated = operator.out_structure()
    with jax.numpy_dtype_promotion("standard"):
        found = jax.eval_shape(lambda v: operator.mv(v), operator.in_structure())
        if getattr(found, "ndim", 0) != 1 or found.dtype == stated.dtype:
            return operator
        if has_structure(operator):
            return explicit(operator)
        advice = "Build it in the dtype of the number that multiplies it."
        check_dense_size(operator.out_size(), operator.in_size(), "`operator`", advice)
        return lx.MatrixLinearOperator(operator.as_matrix().astype(found.dtype))


def as_operator(given: Any, vector: PyTree, argument: str) -> lx.AbstractLinearOperator:
    """A matrix takes the wider precision of itself and the vector, and stays real."""
    tags: Any = ()
    if isinstance(given, _COMBINATIONS):
        given = _with_true_dtype(given)
    if isinstance(given, lx.MatrixLinearOperator):
        given, tags = given.matrix, given.tags
    if isinstance(given, Structured):
        real = not is_complex(given.in_structure())
        return flat(given, _common_dtype(given.dtype, vector, real_only=real))
    if isinstance(given, lx.AbstractLinearOperator):
        return given
    sparse = sparse_matrix(given, argument) if is_jax_sparse(given) else None
    entries = as_matrix(given, argument) if sparse is None else sparse.values
    entries = entries.astype(
        _common_dtype(entries, vector, real_only=not is_complex(entries))
    )
    if sparse is not None:
        return sparse.with_values(entries).operator()
    if entries.ndim != 2:
        raise ValueError(
            f"{argument} must be a 2-D matrix, but has shape {entries.shape}. Use "
            "`jax.vmap` for a batch."
        )
    return lx.MatrixLinearOperator(entries, tags)


def _as_vector(vector: PyTree, operator: Any) -> PyTree:
    wants_array = not isinstance(operator, lx.AbstractLinearOperator) or isinstance(
        operator.out_structure(), jax.ShapeDtypeStruct
    )
    if wants_array and isinstance(vector, list | tuple):
        vector = inexact(vector)
    vector = as_arrays(vector, "`vector`")
    for leaf in jax.tree.leaves(vector):
        refuse_foreign(leaf, "`vector`")
    return jax.tree.map(inexact, vector)


def _checked_options(solver: Any, options: Any, operator: Any) -> dict[str, Any]:
    options = dict(options or {})
    if type(innermost(solver)).__module__.startswith(("lineax", "optsolve")):
        known = ["y0", "preconditioner"] if is_iterative(solver) else []
        known = known[:1] if isinstance(solver, lx.LSMR) else known
        for name in set(options) - set(known):
            raise ValueError(
                f"`options` has the key {name!r}, which `{type(solver).__name__}` "
                f"would ignore. It takes {known or 'no options'}."
            )
    if "preconditioner" in options:
        options["preconditioner"] = as_operator(
            options["preconditioner"],
            operator.in_structure(),
            '`options["preconditioner"]`',
        )
    return options


def _solve_flat(system: System, vector: Any, throw: bool) -> Solved:
    inputs, outputs = system.structures(False)
    dtype = _common_dtype(inputs, outputs)
    if not any(map(is_complex, jax.tree.leaves(vector))) or jnp.issubdtype(
        dtype, np.complexfloating
    ):
        return solve(system, concatenate_leaves(vector, dtype), throw=throw)
    # A real operator solves the real and imaginary parts with one factorisation.
    parts = [
        concatenate_leaves(jax.tree.map(part, vector), dtype)
        for part in (jnp.real, jnp.imag)
    ]
    x, codes, steps = jax.vmap(lambda b: solve(system, b, throw=throw))(
        jnp.stack(parts)
    )
    return Solved(jax.lax.complex(x[0], x[1]), codes.max(), steps.max())


def takes_on_trust(operator: Any, solver: Any, state: Any) -> bool:
    """Whether a tag or a state lets the solver read less than the operator."""
    reads_all = isinstance(solver, LU | QR | SparseLU | lx.SVD)
    shaped = Structured | lx.DiagonalLinearOperator | lx.TridiagonalLinearOperator
    by_shape = isinstance(solver, ByStructure | Diagonal | Tridiagonal)
    by_construction = isinstance(operator, shaped) and by_shape
    return state is not None or not (reads_all or by_construction)


def _system(
    given: Any, vector: PyTree, requested: Any, options: Any, state: Any
) -> System:
    operator = as_operator(given, vector, "`operator`")
    found, wanted = jax.tree.map(lambda x: x.shape, (vector, operator.out_structure()))
    if found != wanted:
        raise ValueError(
            f"`vector` has shape {found}, but `operator` produces shape {wanted}. For "
            "several right-hand sides use `jax.vmap`."
        )
    kinds = lambda tree: np.array(list(map(is_complex, jax.tree.leaves(tree))), bool)
    produced = kinds(operator.out_structure())
    if produced.any() and (kinds(vector) & ~produced).any():
        raise TypeError(
            "`vector` has a complex leaf where `operator` produces a real one. Make "
            "every leaf of the operator complex."
        )
    solver = choose_solver(operator, requested)
    if state is not None and not isinstance(state, DirectState):
        if requested is not None:  # the state may be from Lineax's own version of it
            solver = requested
        elif isinstance(solver, AbstractDirectSolver):
            raise TypeError(
                "`state` must be the `state` of a solution with the same operator and "
                f"`solver`, but got {eqx.tree_pformat(state, width=200)}."
            )
    options = _checked_options(solver, options, operator)
    if is_iterative(solver):  # its state is only the operator, and may be another's
        return System(operator, solver, options)
    return System(
        operator, solver, options, state, takes_on_trust(operator, solver, state)
    )


def _is_tiny(system: System) -> bool:
    """Whether to factorise inside the solve, so that the factors never reach memory."""
    operator = system.operator
    return (
        max(operator.in_size(), operator.out_size()) <= SMALL
        and isinstance(operator, lx.MatrixLinearOperator)
        and isinstance(system.solver, AbstractDirectSolver)
    )


def _complex_inputs(operator: Any, vector: PyTree) -> PyTree:
    """Any leaf may become complex, unless a diagonal keeps the leaves apart."""
    inputs = operator.in_structure()
    widen = lambda x, b: jax.ShapeDtypeStruct(x.shape, _common_dtype(x.dtype, b))
    if isinstance(operator, lx.DiagonalLinearOperator):
        return jax.tree.map(widen, inputs, vector)
    return jax.tree.map(lambda x: widen(x, np.complex64), inputs)


@eqx.filter_jit
def _compiled(
    operator: Any,
    vector: PyTree,
    requested: Any,
    options: Any,
    state: Any,
    throw: bool,
    _contents: int,
) -> Solution:
    system = factorised = _system(operator, vector, requested, options, state)
    inputs, size = system.operator.in_structure(), system.operator.in_size()
    if size == 0 or system.operator.out_size() == 0:
        zeros = jnp.zeros(size, _common_dtype(inputs, vector))
        solved = Solved(zeros, jnp.asarray(SUCCESS), jnp.int32(0))
    else:
        factorised = system.factorised()
        solved = _solve_flat(system if _is_tiny(system) else factorised, vector, throw)
    if is_complex(solved.value):
        inputs = _complex_inputs(system.operator, vector)
    limit = getattr(innermost(system.solver), "max_steps", None)
    stats = {
        "num_steps": solved.num_steps,
        "max_steps": None if limit is None else jnp.int32(limit),
    }
    value, result = split_like(solved.value, inputs), from_code(solved.code)
    return Solution(value, result, None, None, stats, None, factorised.state)


def check_solver(solver: Any) -> None:
    if not isinstance(solver, lx.AbstractLinearSolver | None):
        raise TypeError(
            "`solver` must be a linear solver such as `optsolve.LU()` or "
            f"`lineax.GMRES(...)`, but got {solver!r}."
        )


def as_traceable(operator: Any) -> Any:
    """Lists and tables become arrays before `jit` sees them."""
    if isinstance(operator, lx.AbstractLinearOperator) or is_jax_sparse(operator):
        return operator
    return as_matrix(operator, "`operator`")


def linear_solve(
    operator: Any,
    vector: PyTree,
    solver: lx.AbstractLinearSolver | None = None,
    *,
    options: dict[str, Any] | None = None,
    state: Any = None,
    throw: bool = True,
) -> Solution:
    """Solve `operator @ x = vector`.

    A tall system is solved by least squares, and a wide one for the shortest `x`.

    It is differentiable in `vector` and in the operator's arrays, sparse entries
    included. The derivative reuses the factorisation. That of a tall or wide system is
    the pseudoinverse's.

    Args:
        operator: A 2-D array, a JAX sparse matrix, a structured operator such as
            `Banded`, or any Lineax operator.
        vector: An array, or a pytree like the operator's output.
        solver: Any Lineax solver or one of ours. By default it follows the operator's
            structure, shape and tags, and a numerically singular system is a
            failure.
        options: For an iterative solver, `"preconditioner"` and the start `"y0"`.
        state: The `state` of an earlier solution with this operator, to reuse its
            factorisation.
        throw: Whether a failure raises an error. If not, read `result` or `success`;
            the value of a singular or non-finite system is zero.
    """
    check_solver(solver)
    operator = as_traceable(operator)
    vector, contents = _as_vector(vector, operator), python_contents(solver)
    solution = _compiled(
        operator, vector, solver, options, state, bool(throw), contents
    )
    if throw:
        raise_on_failure(solution, "linear_solve")
    return solution
