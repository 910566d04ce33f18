"""An operator with its solver: what the primitive computes, on flat vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Int

from optsolve._batching.scheduled import scheduled
from optsolve._jax.closure import split_arrays, trace
from optsolve._jax.manual_axes import retype, varying_axes
from optsolve._linear.choice import is_iterative
from optsolve._linear.direct import AbstractDirectSolver
from optsolve._linear.krylov import flat_product, judged_by_residual, on_one_device
from optsolve._linear.vectors import (
    Flag,
    all_finite,
    concatenate_leaves,
    dot,
    epsilon,
    largest,
    normaliser,
    probe,
    split_like,
)
from optsolve._solution import RESULTS, SUCCESS, to_code

_SINGULAR = to_code(RESULTS.singular)
_NONFINITE_INPUT = to_code(RESULTS.nonfinite_input)


def constant(tree: Any) -> Any:
    """`stop_gradient` on the arrays of a pytree that holds other things too."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def _scheduled(init: Callable[[], Any]) -> Any:
    """`scheduled(init)`, but an array of the operator that it keeps is not copied."""
    traced = trace(init)
    jaxpr = traced.jaxpr.jaxpr
    given = dict(zip(map(id, jaxpr.invars), traced.params, strict=True))
    outputs = scheduled(lambda: split_arrays(traced())[0])
    pairs = zip(jaxpr.outvars, outputs, strict=True)
    return traced.rebuild([given.get(id(var), x) for var, x in pairs])


class System(eqx.Module):
    """Derivatives flow through `operator` alone; the rest only say how to invert it."""

    operator: lx.AbstractLinearOperator
    solver: lx.AbstractLinearSolver
    options: dict[str, Any]
    state: Any = None  # `None` until factorised
    # Whether the solver takes something on trust, so that its answer must be checked.
    trusting: bool = eqx.field(static=True, default=False)

    def factorised(self) -> "System":
        if self.state is not None:
            return self
        operator, options = constant((self.operator, self.options))
        init = lambda: self.solver.init(operator, options)
        # Another solver's state may hold the operator, whose shared parts must stay so.
        ours = isinstance(self.solver, AbstractDirectSolver)
        return dataclasses.replace(self, state=_scheduled(init) if ours else init())

    def structures(self, transposed: bool) -> tuple[Any, Any]:
        """Those of the solution and of the right-hand side."""
        both = self.operator.in_structure(), self.operator.out_structure()
        return both[::-1] if transposed else both

    def multiply(self, x: Inexact[Array, " n"], transposed: bool) -> Array:
        apply = lambda v: flat_product(self.operator, v)
        if not transposed:
            return apply(x)
        like = jnp.zeros(self.operator.in_size(), x.dtype) + jnp.zeros_like(x, shape=())
        return jax.linear_transpose(apply, like)(x)[0]

    def compute(
        self, vector: Inexact[Array, " m"], transposed: bool, tangent: bool
    ) -> tuple[Inexact[Array, " n"], Int[Array, ""], Int[Array, ""]]:
        """The solution, its result code and the number of steps taken."""
        mesh = jax.sharding.get_abstract_mesh()
        if (mesh.manual_axes or mesh.explicit_axes) and is_iterative(self.solver):
            system = self._on_one_device(varying_axes(vector))
            return system._compute(retype(vector, frozenset()), transposed, tangent)
        return self._compute(vector, transposed, tangent)

    def _compute(
        self, vector: Array, transposed: bool, tangent: bool
    ) -> tuple[Array, Array, Array]:
        solver, state, options = self.solver, self.state, dict(self.options)
        if tangent or transposed:
            options.pop("y0", None)
        scale = None
        if is_iterative(solver):
            solver = judged_by_residual(solver)
            # An absolute tolerance would accept zero as the answer to a tiny vector.
            scale = normaliser(largest(vector))
            scale = (scale if tangent else jnp.maximum(scale, 1)).astype(vector.dtype)
            vector = vector * scale
            if "y0" in options:
                options["y0"] = jax.tree.map(
                    lambda x: x * scale.real.astype(x.dtype), options["y0"]
                )
            if isinstance(solver, lx.Normal):  # its state holds the options of `init`
                state = None
        if state is None:
            state = solver.init(self.operator, options)
        if transposed:
            state, options = solver.transpose(state, options)
        rhs = split_like(vector, self.structures(transposed)[1])
        value, result, stats = solver.compute(state, rhs, options)
        x = concatenate_leaves(value, vector.dtype)
        x = x if scale is None else x / scale
        code = jnp.where(all_finite(x), to_code(result), self._blame(to_code(result)))
        if self.trusting and not tangent:
            wrong = (code == SUCCESS) & ~self._is_solved_by(x, vector, transposed)
            code = jnp.where(wrong, to_code(RESULTS.breakdown), code)
        code = jnp.where(all_finite(vector), code, _NONFINITE_INPUT)
        return x, code, jnp.asarray(stats.get("num_steps", 1), np.int32)

    def _is_solved_by(self, x: Array, vector: Array, transposed: bool) -> Flag:
        """Whether the residual is within a wide margin of what a stable solve leaves.

        A least-squares residual need not be small, but is orthogonal to the image.
        """
        image = self.multiply(x, transposed)
        # With its signs scrambled, `x` shows how large the terms were that cancelled.
        terms = largest(self.multiply(x * probe(len(x), x.dtype), transposed))
        size = terms + largest(vector)
        unit = normaliser(size).astype(x.dtype)
        image, residual = image * unit, (vector - image) * unit
        margin = epsilon(x.dtype) ** 0.5
        if len(vector) <= len(x) and self.solver.assume_full_rank():
            return ~(largest(residual) > margin)
        overlap = jnp.abs(dot(image.conj(), residual))
        return ~(overlap > margin * jnp.abs(image).sum())

    def _on_one_device(self, axes: frozenset[Any]) -> "System":
        options = dict(self.options)
        if "y0" in options:
            options["y0"] = retype(options["y0"], frozenset())
        if "preconditioner" in options:
            options["preconditioner"] = on_one_device(options["preconditioner"], axes)
        solver = retype(self.solver, frozenset())
        return System(on_one_device(self.operator, axes), solver, options)

    def _blame(self, code: Int[Array, ""]) -> Int[Array, ""]:
        """Why a solution is not finite, given what the solver said."""
        if isinstance(self.solver, AbstractDirectSolver):
            return jnp.where(code == SUCCESS, _SINGULAR, code)
        leaves = jax.tree.leaves(eqx.filter(self.operator, eqx.is_inexact_array))
        finite = jnp.array([all_finite(x) for x in leaves]).all()
        return jnp.where(finite, _SINGULAR, _NONFINITE_INPUT)
