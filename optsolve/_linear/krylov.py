"""Krylov solvers: Lineax's settings and interface, over our own iterations."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._jax.closure import Closure, trace
from optsolve._jax.manual_axes import retype, vary, varying_axes
from optsolve._linear.gmres import gmres_cycle
from optsolve._linear.iterative import Equations, iterate
from optsolve._linear.recurrences import bicgstab_cycle, cg_cycle
from optsolve._linear.vectors import (
    concatenate_leaves,
    largest,
    normaliser,
    probe,
    split_like,
)
from optsolve._solution import RESULTS, SUCCESS, to_code

TAGS: dict[object, Any] = {
    lx.symmetric_tag: lx.is_symmetric,
    lx.positive_semidefinite_tag: lx.is_positive_semidefinite,
    lx.negative_semidefinite_tag: lx.is_negative_semidefinite,
    lx.diagonal_tag: lx.is_diagonal,
    lx.tridiagonal_tag: lx.is_tridiagonal,
    lx.lower_triangular_tag: lx.is_lower_triangular,
    lx.upper_triangular_tag: lx.is_upper_triangular,
    lx.unit_diagonal_tag: lx.has_unit_diagonal,
}


def tags_of(operator: lx.AbstractLinearOperator) -> frozenset[object]:
    return frozenset(tag for tag, holds in TAGS.items() if holds(operator))


def flat_product(operator: lx.AbstractLinearOperator, vector: Array) -> Array:
    if isinstance(operator, lx.MatrixLinearOperator):  # its own product believes tags
        operator = lx.MatrixLinearOperator(operator.matrix)
    image = operator.mv(split_like(vector, operator.in_structure()))
    return concatenate_leaves(image, vector.dtype)


def _pull_back(operator: lx.AbstractLinearOperator, vector: PyTree) -> PyTree:
    return jax.linear_transpose(operator.mv, operator.in_structure())(vector)[0]


def _transposed(operator: Any) -> lx.AbstractLinearOperator:
    """Lineax's transpose of a function refuses a vector whose type names a mesh."""
    if not isinstance(operator, lx.FunctionLinearOperator) or lx.is_symmetric(operator):
        return operator.T
    pull, tags = eqx.Partial(_pull_back, operator), lx.transpose_tags(operator.tags)
    outputs = operator.out_structure()
    return lx.FunctionLinearOperator(pull, outputs, tags, closure_convert=False)


def _transpose(state: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    given = options.get("preconditioner")
    options = {} if given is None else {"preconditioner": _transposed(given)}
    if isinstance(state, tuple):  # CG's operator comes with its sign
        return (_transposed(state[0]), state[1]), options
    return _transposed(state), options


def _compute(
    solver: Any, method: Any, operator: Any, vector: PyTree, options: dict[str, Any]
) -> tuple[PyTree, lx.RESULTS, dict[str, Any]]:
    structure = operator.in_structure()
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*jax.tree.leaves(structure))
    b, given = concatenate_leaves(vector, dtype), options.get("preconditioner")
    scale = normaliser(largest(b))
    real = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, scale.dtype), structure)
    equations = Equations(
        partial(flat_product, operator),
        (lambda v: v) if given is None else partial(flat_product, given),
        b * scale.astype(dtype),
        jnp.asarray(solver.rtol, scale.dtype),
        # An absolute tolerance would accept zero as the answer to a tiny vector.
        jnp.asarray(solver.atol, scale.dtype) * jnp.minimum(scale, 1),
        lambda v: solver.norm(split_like(v, real)),
        solver.inexact,
    )
    start = None
    if "y0" in options:
        start = concatenate_leaves(options["y0"], dtype) * scale.astype(dtype)
        start = jnp.where((b == 0).all(), 0, start)
    limit = 10 * len(b) if solver.max_steps is None else solver.max_steps
    x, code, steps = iterate(equations, method, start, min(limit, _MOST_STEPS))
    if all(isinstance(t, int | float) and t == 0 for t in (solver.rtol, solver.atol)):
        # In Lineax, having no tolerance asks for a fixed number of steps.
        code = jnp.where(code == to_code(RESULTS.max_steps_reached), SUCCESS, code)
    result = jax.tree.map(lambda _: code, lx.RESULTS.successful)
    return split_like(x / scale.astype(dtype), structure), result, {"num_steps": steps}


class _GMRES(lx.GMRES):
    inexact: bool = eqx.field(static=True, default=False)

    def transpose(self, state: Any, options: dict[str, Any]) -> Any:
        return _transpose(state, options)

    def compute(self, state: Any, vector: PyTree, options: dict[str, Any]) -> Any:
        method = partial(gmres_cycle, self.restart)
        return _compute(self, method, state, vector, options)


class _CG(lx.CG):
    inexact: bool = eqx.field(static=True, default=False)

    def transpose(self, state: Any, options: dict[str, Any]) -> Any:
        return _transpose(state, options)

    def compute(self, state: Any, vector: PyTree, options: dict[str, Any]) -> Any:
        operator, negated = state
        operator = -operator if negated.value else operator
        return _compute(self, cg_cycle, operator, vector, options)


class _BiCGStab(lx.BiCGStab):
    inexact: bool = eqx.field(static=True, default=False)

    def transpose(self, state: Any, options: dict[str, Any]) -> Any:
        return _transpose(state, options)

    def compute(self, state: Any, vector: PyTree, options: dict[str, Any]) -> Any:
        return _compute(self, bicgstab_cycle, state, vector, options)


class _LSMR(lx.LSMR):
    def compute(self, state: Any, vector: PyTree, options: dict[str, Any]) -> Any:
        # Its tests suppose an operator of order one: any `x` passes for a small one.
        dtype = jax.tree.leaves(vector)[0].dtype
        unit = normaliser(largest(flat_product(state, probe(state.in_size(), dtype))))
        scaled = lambda tree, by: jax.tree.map(lambda x: x * by.astype(x.dtype), tree)
        options = {"y0": scaled(options["y0"], 1 / unit)} if "y0" in options else {}
        x, result, stats = super().compute(state * unit.astype(dtype), vector, options)
        return scaled(x, unit), result, stats


_OURS = {lx.GMRES: _GMRES, lx.CG: _CG, lx.BiCGStab: _BiCGStab, lx.LSMR: _LSMR}
_MOST_STEPS = int(np.iinfo(np.int32).max)


def _settings(solver: Any) -> dict[str, Any]:
    return {f.name: getattr(solver, f.name) for f in dataclasses.fields(solver)}


def judged_by_residual(solver: Any) -> Any:
    """Our version of one of Lineax's Krylov solvers. Their states are the same."""
    if type(solver) is lx.Normal:
        return lx.Normal(judged_by_residual(solver.inner_solver))
    ours = _OURS.get(type(solver))
    return solver if ours is None else ours(**_settings(solver))


def default_krylov(size: int, noise: float, definite: bool) -> lx.AbstractLinearSolver:
    """For products with this relative `noise`."""
    tolerance = noise ** (2 / 3)
    if definite:
        return lx.CG(tolerance, tolerance, max_steps=max(10 * size, 100))
    return lx.GMRES(tolerance, tolerance, max_steps=1_000, restart=min(size, 24))


def innermost(solver: Any) -> Any:
    return getattr(solver, "inner_solver", solver)


def handles_rectangles(solver: Any) -> bool:
    return isinstance(solver, lx.LSMR | lx.Normal)


def loosened(solver: Any, tolerance: Any) -> lx.AbstractLinearSolver:
    """`solver`, stopping at a relative residual of `tolerance` if that comes sooner."""
    if isinstance(solver, lx.Normal):
        return lx.Normal(loosened(solver.inner_solver, tolerance))
    rtol = jnp.maximum(solver.rtol, tolerance)
    # LSMR tests norms; the others test each entry of a vector that we scale to size 1.
    atol = 0.0 if isinstance(solver, lx.LSMR) else jnp.maximum(solver.atol, tolerance)
    solver = dataclasses.replace(judged_by_residual(solver), rtol=rtol, atol=atol)
    inexact = hasattr(solver, "inexact")
    return dataclasses.replace(solver, inexact=True) if inexact else solver


class _Products(eqx.Module):
    """A linear map whose result varies over `shard_map` axes as its argument does.

    Lineax's loops start from constants, so they accept only vectors that are typed as
    the same on every device.
    """

    multiply: Closure
    axes: frozenset[Any] = eqx.field(static=True)

    def __call__(self, vector: PyTree) -> PyTree:
        # Lineax drops the types of an operator's arrays when it asks for a shape.
        avals: Any = self.multiply.jaxpr.in_avals
        params = [
            retype(x, a.manual_axis_type.varying)
            for x, a in zip(self.multiply.params, avals, strict=False)
        ]
        multiply = dataclasses.replace(self.multiply, params=params)
        return retype(multiply(retype(vector, self.axes)), varying_axes(vector))


def function_operator(
    multiply: Callable[[Any], Any], like: PyTree, tags: Any = ()
) -> lx.FunctionLinearOperator:
    """An operator on vectors such as `like`."""
    products = _Products(trace(multiply, like), varying_axes(like))
    structure = jax.eval_shape(lambda: retype(like, frozenset()))
    return lx.FunctionLinearOperator(products, structure, tags, closure_convert=False)


def on_one_device(operator: Any, axes: frozenset[Any]) -> lx.AbstractLinearOperator:
    """`operator`, in a form that Lineax's loops accept under `shard_map`."""
    zeros = lambda x: vary(jnp.zeros(x.shape, x.dtype), axes)
    like = jax.tree.map(zeros, operator.in_structure())
    return function_operator(operator.mv, like, tags_of(operator))
