"""The problem that a solver sees."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from optsolve._jax.closure import Closure
from optsolve._jax.fusion import once
from optsolve._jax.manual_axes import vary, varying_axes, zeros_of
from optsolve._jax.modes import Modes, forward_variant, is_costly, supported_modes
from optsolve._linear.direct import DENSE_LIMIT
from optsolve._linear.krylov import function_operator
from optsolve._linear.sparse import SparseMatrix, is_sparse
from optsolve._linear.structured.base import Structured
from optsolve._linear.vectors import Vector, mask
from optsolve._problem.compression import Compression
from optsolve._problem.constraints import Constraints
from optsolve._problem.differences import Curvature, hessian_by_differences
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box, Kind, Optimality
from optsolve._xla import at_identity

# Up to this many unknowns, forward mode answers sooner than a checkpointed reverse
# pass, which takes twice as long to compile.
_FEW_DIRECTIONS = 20


class Point(NamedTuple):
    """One evaluation, on flat real vectors.

    Attributes:
        y: The unknowns.
        value: The objective, for a minimiser. Otherwise the residual, which for a
            fixed point is `fn(y) - y`.
        derivative: The gradient of the objective or the Jacobian of the residual, if
            the solver asked for it.
    """

    y: Vector
    value: Float[Array, "*m"]
    derivative: Float[Array, "*m n"] | None


class Evaluation(NamedTuple):
    """One call of the function, with the derivative that was asked for."""

    y: Vector
    value: Float[Array, " m"]
    extras: list[Array]
    gradient: Vector | None = None  # of the objective
    jacobian: Float[Array, "m n"] | None = None
    curvature: Curvature | None = None  # if it comes with the value
    information: Vector | None = None  # likewise, the diagonal of Fisher's
    usable: Any = None  # false if these stand in for numbers that were not finite


def check_dense_size(rows: int, columns: int, what: str, alternative: str) -> None:
    if rows * columns > DENSE_LIMIT:
        raise ValueError(
            f"A dense {rows} x {columns} {what} is over the limit of {DENSE_LIMIT:,} "
            f"entries. {alternative}"
        )


def directions(size: int, like: Array) -> Float[Array, "size size"]:
    return jnp.eye(size, dtype=like.dtype) + jnp.zeros_like(like)[None]


def jacobian_rows(
    function: Callable[[Array], Any], y: Vector, has_aux: bool = False
) -> tuple[Any, ...]:
    """`function(y)`, its derivative in each unknown along a new first axis, any aux."""
    push = lambda direction: jax.jvp(function, (y,), (direction,), has_aux=has_aux)
    along = lambda axes: at_identity(jax.vmap(push, 0, axes), directions(len(y), y))
    try:
        return along((None, 0, None) if has_aux else (None, 0))
    except ValueError:  # `vmap` takes all that a mutable array holds to be batched
        value, rows, *aux = along(0)
        value, aux = jax.tree.map(lambda x: x[0], (value, aux))
        return value, rows, *aux


class Problem(eqx.Module):
    """`function(y)` gives a flat vector, and extra arrays such as those of `aux`.

    The vector is the residual, or for a minimum has the objective as its one entry.
    """

    function: Closure
    optimality: Optimality
    given_jacobian: Closure | None  # each maps `y` to an operator on flat vectors
    preconditioner: Closure | None
    layout: Layout = eqx.field(static=True)
    output_epsilon: float = eqx.field(static=True)
    mode: Literal["auto", "fwd", "bwd"] = eqx.field(static=True)
    compression: Compression | None = eqx.field(static=True)
    tags: frozenset[object] = eqx.field(static=True)
    constraints: Constraints | None = None
    inner_epsilon: float = eqx.field(static=True, default=0.0)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def outputs(self) -> int:
        return self.function.jaxpr.out_avals[0].shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    def spacings(self, least: float = 0.0) -> Any:
        """Relative to each unknown, by its own type and that of the outputs."""
        each = np.maximum(self.layout.epsilons, max(self.output_epsilon, least))
        return each.astype(self.dtype) if each.ndim else float(each)

    @property
    def epsilons(self) -> Any:
        """How finely each unknown is sure to be resolved, relative to its size."""
        return self.spacings(self.inner_epsilon)

    @property
    def epsilon(self) -> float:
        return float(np.max(self.epsilons))

    @property
    def kind(self) -> Kind:
        return self.optimality.kind

    @property
    def seeks_zero(self) -> bool:
        return self.optimality.seeks_zero

    @property
    def box(self) -> Box | None:
        return self.optimality.box

    @property
    def may_freeze(self) -> bool:
        return self.box is not None and self.box.may_freeze

    @property
    def is_sparse(self) -> bool:
        """Whether the Jacobian comes as a sparse matrix or a structured operator."""
        if self.given_jacobian is None:
            return self.compression is not None
        return self.is_structured or is_sparse(self._given_operator)

    @property
    def is_structured(self) -> bool:
        if self.given_jacobian is None:
            return self.compression is not None and self.compression.band is not None
        return isinstance(self._given_operator, Structured)

    @property
    def _given_operator(self) -> Any:
        """What `jacobian=` returns, with types in place of its arrays."""
        assert self.given_jacobian is not None
        return self.given_jacobian.rebuild(self.given_jacobian.jaxpr.out_avals)

    def spacing(self, y: Vector) -> Vector:
        """The rounding error of each unknown."""
        return self.epsilons * self.layout.magnitude(y)

    def project(self, y: Vector) -> Vector:
        """The nearest point within the bounds."""
        y = self.layout.representable(y)
        return y if self.box is None else self.box.project(y)

    def free(self, y: Vector, gradient: Vector) -> Bool[Array, " n"] | None:
        return None if self.box is None else self.box.free(y, gradient)

    def projected(self, y: Vector, gradient: Vector) -> Vector:
        """`gradient`, with zeros where a bound holds an unknown."""
        return mask(self.free(y, gradient), gradient)

    def _moving_y(self, closure: Closure) -> Modes:
        return supported_modes(closure, [False] * len(closure.params) + [True])

    @property
    def modes(self) -> Modes:
        forward = self._moving_y(forward_variant(self.function)).forward
        return Modes(forward, self._moving_y(self.function).reverse)

    def uses_forward(self, outputs: int) -> bool:
        """Whether to differentiate in forward mode, given so many outputs."""
        modes = self.modes
        if not any(modes):
            raise TypeError(
                "`fn` cannot be differentiated: it calls the host through a callback, "
                "or mixes a `custom_vjp` with a `while_loop`. Give it a "
                "`jax.custom_jvp`, pass a callable as `jacobian=`, or use a "
                "derivative-free solver."
            )
        if self.mode != "auto":
            if not modes[self.mode == "bwd"]:
                raise TypeError(
                    f'`jacobian="{self.mode}"` was asked for, but `fn` allows only the '
                    'other mode. Leave `jacobian="auto"`.'
                )
            return self.mode == "fwd"
        if not all(modes):
            return modes.forward
        checkpointed = forward_variant(self.function) is not self.function
        return self.size <= (
            max(_FEW_DIRECTIONS, outputs) if checkpointed else 2 * outputs - 1
        )

    def _forward(self, y: Vector) -> tuple[Array, Any]:
        return forward_variant(self.function)(y)

    def blank(self, y: Vector, derivative: str | None) -> Evaluation:
        """What stands for the best evaluation until there has been one."""

        def unknown(aval: Any) -> Array:
            if jnp.issubdtype(aval.dtype, np.inexact):
                return jnp.full(aval.shape, np.nan, aval.dtype)
            return zeros_of(aval)

        value, *extras = map(unknown, self.function.jaxpr.out_avals)
        shapes = {"gradient": y.shape, "jacobian": (*value.shape, *y.shape)}
        slopes: dict[str, Any] = {
            k: jnp.zeros(v, y.dtype) for k, v in shapes.items() if k == derivative
        }
        return Evaluation(y, value, extras, **slopes)

    def evaluate(self, y: Vector, derivative: str | None) -> Evaluation:
        if derivative == "gradient":
            value, gradient, extras = self.with_gradient(y)
            return Evaluation(y, once(value), extras, gradient=once(gradient))
        if derivative == "jacobian":
            value, jacobian, extras = self.with_jacobian(y)
            # Stored as forward mode gives it, a column after another.
            return Evaluation(y, once(value), extras, jacobian=once(jacobian.T).T)
        value, extras = self.function(y)
        return Evaluation(y, once(value), extras)

    def with_jacobian(self, y: Vector) -> tuple[Array, Float[Array, "m n"], Any]:
        """The flat output, its dense Jacobian, and the extras."""
        check_dense_size(
            self.outputs,
            self.size,
            "Jacobian",
            "Pass `jacobian=optsolve.Sparse()`, or give the solver a Krylov "
            "`linear_solver` such as `lineax.GMRES`.",
        )
        if self.given_jacobian is not None:
            value, extras = self.function(y)
            return value, self.given_jacobian(y).as_matrix(), extras
        if self.uses_forward(self.outputs):
            value, rows, extras = jacobian_rows(self._forward, y, has_aux=True)
            return value, rows.T, extras
        value, pull, extras = jax.vjp(self.function, y, has_aux=True)
        return value, jax.vmap(pull)(directions(self.outputs, value))[0], extras

    def objective(self, value: Float[Array, " m"]) -> Float[Array, ""]:
        return self.optimality.objective(value)

    def with_gradient(self, y: Vector) -> tuple[Array, Vector, Any]:
        """The flat output, the objective's gradient, and the extras."""
        weights = self.optimality.objective_gradient
        if self.given_jacobian is not None:
            value, extras = self.function(y)
            return value, self.given_jacobian(y).T.mv(weights(value)), extras
        if self.uses_forward(1):
            value, rows, extras = jacobian_rows(self._forward, y, has_aux=True)
            return value, (rows * weights(value)[None]).sum(1), extras
        value, pull, extras = jax.vjp(self.function, y, has_aux=True)
        return value, pull(weights(value))[0], extras

    @property
    def is_costly(self) -> bool:
        """Whether to take differences of first derivatives in place of second ones."""
        return is_costly(self.function)

    def with_curvature(self, seen_at: Any, y: Vector, rounds: Any = 2) -> Evaluation:
        """`seen_at(y)`, which has the gradient. With `rounds` of differences."""

        def function(y: Vector) -> tuple[Evaluation, tuple[Array, Array]]:
            seen = seen_at(y)
            return seen, (self.objective(seen.value)[None], seen.gradient[None])

        seen, curvature = hessian_by_differences(function, y, self.box, rounds)
        return seen._replace(curvature=curvature)

    def differenced(self, y: Vector) -> Curvature:
        seen = self.with_curvature(lambda y: self.evaluate(y, "gradient"), y)
        assert seen.curvature is not None
        return seen.curvature

    def hessian(self, y: Vector) -> Float[Array, "n n"]:
        check_dense_size(self.size, self.size, "Hessian", "Use `optsolve.LBFGS`.")
        if self.given_jacobian is None and self.modes.forward:
            plain = eqx.tree_at(
                lambda p: p.function, self, forward_variant(self.function)
            )
            return jacobian_rows(lambda y: plain.with_gradient(y)[1], y)[1]
        return jax.jacrev(lambda y: self.with_gradient(y)[1])(y)

    def sparse_jacobian(self, y: Vector) -> SparseMatrix:
        if self.given_jacobian is not None:
            return self.given_jacobian(y).fn
        return self._compressed().evaluate(lambda y: self._forward(y)[0], y)

    def structured_jacobian(self, y: Vector) -> Structured:
        if self.given_jacobian is not None:
            return self.given_jacobian(y)
        return self._compressed().banded(lambda y: self._forward(y)[0], y)

    def _compressed(self) -> Compression:
        assert self.compression is not None
        if not self.modes.forward:
            raise TypeError(
                "`jacobian=Sparse()` needs forward-mode derivatives, which `fn` does "
                "not allow. Give its `custom_vjp` or callback a `jax.custom_jvp`."
            )
        return self.compression

    def jacobian_operator(self, y: Vector) -> lx.AbstractLinearOperator:
        """The Jacobian as products alone."""
        y = vary(y, varying_axes(self.function))
        if self.given_jacobian is not None:
            return self.given_jacobian(y)
        if not self.modes.forward:
            self.uses_forward(self.outputs)  # raises unless reverse mode works
            value, pull = jax.vjp(lambda y: self.function(y)[0], y)
            return function_operator(lambda w: pull(w)[0], value).T
        return function_operator(jax.linearize(lambda y: self._forward(y)[0], y)[1], y)

    def transposed_jacobian(self, y: Vector) -> Callable[[Array], Vector]:
        if self.given_jacobian is not None:
            return self.given_jacobian(y).T.mv
        if not self.modes.reverse:
            raise TypeError(
                "Matrix-free least squares needs reverse-mode derivatives, which `fn` "
                "does not allow. In Diffrax, use the default adjoint."
            )
        axes = varying_axes(self.function)
        pull = jax.vjp(lambda y: self.function(y)[0], vary(y, axes))[1]
        return lambda w: pull(vary(w, axes))[0]

    def krylov_options(self, y: Vector) -> dict[str, Any]:
        at = self.preconditioner
        return {} if at is None else {"preconditioner": at(lax.stop_gradient(y))}
