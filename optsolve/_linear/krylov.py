"""Default Krylov solvers, and running any of Lineax's to a chosen accuracy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import PyTree

from optsolve._jax.closure import Closure, trace
from optsolve._jax.manual_axes import retype, vary, varying_axes
from optsolve._linear.vectors import epsilon

_TAGS = {
    lx.symmetric_tag: lx.is_symmetric,
    lx.positive_semidefinite_tag: lx.is_positive_semidefinite,
    lx.negative_semidefinite_tag: lx.is_negative_semidefinite,
}


def default_krylov(size: int, dtype: Any, definite: bool) -> lx.AbstractLinearSolver:
    tolerance = epsilon(dtype) ** (2 / 3)
    if definite:
        return lx.CG(tolerance, tolerance, max_steps=max(10 * size, 100))
    return lx.GMRES(tolerance, tolerance, max_steps=1_000, restart=min(size, 24))


def innermost(solver: Any) -> Any:
    return getattr(solver, "inner_solver", solver)


def handles_rectangles(solver: Any) -> bool:
    return isinstance(solver, lx.LSMR | lx.Normal)


def options_for(solver: Any, preconditioner: Any) -> dict[str, Any]:
    if preconditioner is None:
        return {}
    if isinstance(solver, lx.CG) and not lx.is_positive_semidefinite(preconditioner):
        preconditioner = lx.TaggedLinearOperator(
            preconditioner, lx.positive_semidefinite_tag
        )
    return {"preconditioner": preconditioner}


def loosened(solver: Any, tolerance: Any) -> lx.AbstractLinearSolver:
    """`solver`, stopping at a relative residual of `tolerance` if that comes sooner."""
    if isinstance(solver, lx.Normal):
        return lx.Normal(loosened(solver.inner_solver, tolerance))
    rtol = jnp.maximum(solver.rtol, tolerance)
    # LSMR tests norms; the others test each entry of a vector that we scale to size 1.
    atol = 0.0 if isinstance(solver, lx.LSMR) else jnp.maximum(solver.atol, tolerance)
    return dataclasses.replace(solver, rtol=rtol, atol=atol)


class _Products(eqx.Module):
    """A linear map whose result varies over `shard_map` axes as its argument does.

    Lineax's loops start from constants, so they accept only vectors that are typed as
    the same on every device.
    """

    multiply: Closure
    axes: frozenset[Any] = eqx.field(static=True)

    def __call__(self, vector: PyTree) -> PyTree:
        # Lineax drops the types of an operator's arrays when it asks for a shape.
        params, avals = self.multiply.params, self.multiply.jaxpr.in_avals
        params = [
            retype(x, a.manual_axis_type.varying)
            for x, a in zip(params, avals, strict=False)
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
    tags = [tag for tag, holds in _TAGS.items() if holds(operator)]
    like = jax.tree.map(zeros, operator.in_structure())
    return function_operator(operator.mv, like, tags)
