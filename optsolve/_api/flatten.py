"""Tracing the user's function into a `Problem`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.arguments import Bounds
from optsolve._api.arrays import with_floats
from optsolve._api.compilation import Staged, stage
from optsolve._api.constraints import Constraint, flat_constraints
from optsolve._api.operators import flat_operator, inexact, minus_identity
from optsolve._api.unknowns import (
    firm_precision,
    refuse_foreign,
    unwrap_array,
    with_precision,
)
from optsolve._batching.held import USERS
from optsolve._jax.closure import Closure, split_arrays, trace
from optsolve._jax.manual_axes import (
    vary,
    vary_arrays,
    varying_axes,
    with_casts_outside,
)
from optsolve._jax.modes import forward_variant
from optsolve._jax.powers import with_powers_of_zero
from optsolve._jax.precision import half_precision_epsilon, without_wraps
from optsolve._linear.krylov import function_operator
from optsolve._linear.vectors import Vector, concatenate_leaves, epsilon
from optsolve._problem.compression import Compression, Sparse
from optsolve._problem.constraints import Constraints
from optsolve._problem.layout import Layout, is_complex, widest_real
from optsolve._problem.losses import robust_residual
from optsolve._problem.optimality import OPTIMALITIES, Box, Kind
from optsolve._problem.problem import Problem

_UNTRACEABLE = {
    jax.errors.TracerArrayConversionError: (
        "passes a traced value to NumPy or another library. Use `jax.numpy`, or wrap a "
        "solver that JAX cannot trace in `optsolve.External`."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "makes a shape depend on a value. Keep the shape fixed, and use `jnp.where` to "
        "zero what should be left out."
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer. Keep shapes and loop lengths fixed, "
        "and pass them as Python integers."
    ),
    jax.errors.ConcretizationTypeError: (
        "makes a shape or Python control flow depend on a value. Keep shapes fixed, "
        "and use `jnp.where` or `jax.lax.cond` to choose."
    ),
}


def _explain_if_untraceable(error: Exception, args: Any) -> None:
    kind = type(error)
    if "Shapes must be" in str(error):
        kind = jax.errors.NonConcreteBooleanIndexError
    for cause, reason in _UNTRACEABLE.items():
        if issubclass(kind, cause):
            raise TypeError(f"JAX cannot trace `fn`, which {reason}") from error
    # `args` may hold anything, so a foreign tensor is blamed only once it is named.
    for leaf in jax.tree.leaves(args):
        if type(leaf).__name__ in str(error):
            refuse_foreign(leaf, "`args`")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statement:
    """A problem as the user stated it. A Module would double an eager call's cost."""

    fn: Callable[[PyTree, Any], Any]
    unknowns: PyTree
    others: PyTree  # the leaves of `y0` that ride along
    args: Any
    bounds: Bounds | None
    jacobian: Any
    preconditioner: Any
    f_scale: Any
    kind: Kind = dataclasses.field(metadata={"static": True})
    has_aux: bool = dataclasses.field(metadata={"static": True})
    loss: str = dataclasses.field(metadata={"static": True})
    tags: frozenset[object] = dataclasses.field(metadata={"static": True})
    constraints: tuple[Constraint, ...] = ()

    def whole(self, unknowns: PyTree) -> PyTree:
        return eqx.combine(unknowns, self.others)

    def call(self, unknowns: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        """What is solved for, `fun` and `aux`."""
        try:
            with jax.named_scope(USERS):
                out = self.fn(self.whole(unknowns), self.args)
        except (TypeError, IndexError, ValueError) as error:
            _explain_if_untraceable(error, self.args)
            raise
        if self.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(
                "With `has_aux=True`, `fn` must return a pair `(output, aux)`, but it "
                f"returned {eqx.tree_pformat(out)}."
            )
        fun, aux = out if self.has_aux else (out, None)
        fun = jax.tree.map(unwrap_array, fun)
        if fun is None and jax.tree.leaves(unknowns):
            raise TypeError("`fn` returned `None`. Does it lack a `return`?")
        if self.kind == "fixed_point":
            solved_for = _like_unknowns(fun, unknowns)
            return solved_for, self.whole(solved_for), aux
        fun = jax.tree.map(_numeric, fun)
        if self.kind == "minimum":
            _check_objective(fun, self.has_aux)
        return fun, fun, aux


def _numeric(x: Any) -> Array:
    refuse_foreign(x, "The output of `fn`")
    if not eqx.is_array_like(x):
        raise TypeError(
            f"`fn` must return arrays, but its output holds {x!r}. Return anything "
            "else as auxiliary output, with `has_aux=True`."
        )
    return inexact(x)


def _check_objective(fun: PyTree, has_aux: bool) -> None:
    if eqx.is_array(fun) and fun.shape == () and not is_complex(fun):
        return
    if isinstance(fun, tuple) and len(fun) == 2 and not has_aux:
        fix = "If the second item is auxiliary output, pass `has_aux=True`."
    else:
        fix = "For residuals use `least_squares`; otherwise sum it or take `.real`."
    raise ValueError(
        f"`minimise` needs `fn` to return a real scalar, but it returned "
        f"{eqx.tree_pformat(fun)}. {fix}"
    )


def _like_unknowns(fun: PyTree, unknowns: PyTree) -> PyTree:
    leaves, treedef = jax.tree.flatten(unknowns, lambda x: x is None)
    if type(fun) in (list, tuple) and type(unknowns) in (list, tuple):
        fun = type(unknowns)(fun)
    try:
        pairs = zip(treedef.flatten_up_to(fun), leaves, strict=True)
        picked = [None if y is None else _numeric(x) for x, y in pairs]
        if jax.tree.map(jnp.shape, picked) == jax.tree.map(jnp.shape, leaves):
            return treedef.unflatten(picked)
    except ValueError:
        pass
    raise ValueError(
        "`fixed_point` needs `fn` to return a pytree like `y0`, which is "
        f"{eqx.tree_pformat(unknowns)}, but it returned {eqx.tree_pformat(fun)}."
    )


def _settle_scalars(statement: Statement) -> PyTree:
    """Give Python scalars among the unknowns the precision of the problem."""
    unknowns, default = statement.unknowns, jnp.result_type(float)
    if not any(x.weak_type for x in jax.tree.leaves(unknowns)):
        return unknowns
    real, fixed_point = firm_precision(unknowns), statement.kind == "fixed_point"
    if fixed_point or (real is None and default == np.float64):
        out = jax.eval_shape(lambda y: statement.call(y)[0], unknowns)
        real = real or widest_real(firm_precision(out) or default)
        if fixed_point:
            settle = lambda x, like: with_precision(x, real, is_complex(like))
            return jax.tree.map(settle, unknowns, out)
    return jax.tree.map(lambda x: with_precision(x, real or default), unknowns)


# From the outputs of `Problem.function` to `(fun, aux)`.
RebuildOutputs = Callable[[Array, list[Array]], tuple[PyTree, PyTree]]


class Flattened(NamedTuple):
    problem: Problem
    y0: Vector
    rebuild_outputs: RebuildOutputs


class _Traced(NamedTuple):
    function: Closure
    outputs: Layout
    rebuild_outputs: RebuildOutputs


def _trace(statement: Statement, layout: Layout, y0: Vector) -> _Traced:
    found = []
    # Usually `fun` is the flat output itself, and the loop need not carry it twice.
    is_fun = statement.kind != "fixed_point" and statement.loss == "linear"

    def function(y: Vector) -> tuple[Array, list[Array]]:
        out, fun, aux = statement.call(layout.unflatten(y))
        outputs = Layout.of(out, layout.dtype)
        extras, rebuild = split_arrays((None if is_fun else fun, aux))
        found.extend([outputs, rebuild])
        if statement.kind != "fixed_point":
            flat = outputs.flatten(out)
            return robust_residual(flat, statement.loss, statement.f_scale), extras
        if outputs.size > layout.size:
            raise TypeError(
                "`fn` returns complex numbers, so `y0` must be complex too."
            )
        return layout.flatten(out) - y, extras

    traced = without_wraps(trace(function, y0), statement.args)
    traced = dataclasses.replace(traced, jaxpr=with_powers_of_zero(traced.jaxpr))
    outputs, rebuild = found

    def rebuild_outputs(value: Array, extras: list[Array]) -> tuple[PyTree, PyTree]:
        fun, aux = rebuild(extras)
        return outputs.unflatten(value) if is_fun else fun, aux

    return _Traced(traced, outputs, rebuild_outputs)


def _trace_jacobian(
    statement: Statement, layout: Layout, outputs: Layout, y0: Vector
) -> Closure:
    def at(y: Vector) -> lx.AbstractLinearOperator:
        unknowns = layout.unflatten(y)
        given = statement.jacobian(statement.whole(unknowns), statement.args)
        operator = flat_operator(given, y, layout, outputs, "The result of `jacobian`")
        if statement.kind == "fixed_point":
            return minus_identity(operator, y)
        if statement.loss == "linear":
            return operator
        robust = lambda r: robust_residual(r, statement.loss, statement.f_scale)
        raw = outputs.flatten(statement.call(unknowns)[0])
        weights = jax.jvp(robust, (raw,), (jnp.ones_like(raw),))[1]
        return function_operator(lambda v: weights * operator.mv(v), y)

    return without_wraps(trace(at, y0), statement.args)


def _trace_preconditioner(statement: Statement, layout: Layout, y0: Vector) -> Closure:
    def at(y: Vector) -> lx.AbstractLinearOperator:
        given = statement.preconditioner
        if callable(given):
            given = given(statement.whole(layout.unflatten(y)), statement.args)
        return flat_operator(given, y, layout, layout, '`options["preconditioner"]`')

    return trace(at, y0)


def _compression(statement: Statement, traced: _Traced, size: int) -> Compression:
    import scipy.sparse  # an extra, which `Sparse` has checked for

    from optsolve._jax.sparsity import detect_pattern

    if statement.kind == "minimum":
        raise ValueError(
            "`jacobian=Sparse()` is for residuals, and `minimise` has none. For many "
            "unknowns use `LBFGS`."
        )
    pattern, function = statement.jacobian.pattern, forward_variant(traced.function)
    if pattern is None:
        return Compression.of(detect_pattern(function.jaxpr, len(function.params)))
    if pattern.shape != (traced.outputs.size, size):
        raise ValueError(
            f"`Sparse(pattern)` has shape {pattern.shape}, but `fn` has "
            f"{traced.outputs.size} outputs and {size} unknowns."
        )
    if statement.kind == "fixed_point":
        pattern = pattern + scipy.sparse.eye_array(size, dtype=bool)
    return Compression.of(pattern)


def flat_like(tree: PyTree, layout: Layout) -> Vector:
    """One number or array for each unknown, as a flat vector."""
    parts = [
        [jnp.broadcast_to(x, like.shape)] * (1 + is_complex(like))
        for x, like in zip(jax.tree.leaves(tree), layout.leaves, strict=True)
    ]
    return concatenate_leaves(parts, layout.dtype)


def _trace_constraints(
    statement: Statement, layout: Layout, y0: Vector
) -> Constraints | None:
    if not statement.constraints:
        return None
    whole = lambda y: statement.whole(layout.unflatten(y))
    return flat_constraints(statement.constraints, whole, statement.args, y0)


def _trace_until_consistent(statement: Statement) -> tuple[Layout, Vector, _Traced]:
    """The flat unknowns are as wide as the output, and vary over devices as it does."""
    unknowns = _settle_scalars(statement)
    layout = Layout.of(unknowns)
    guess = varying_axes(eqx.filter(statement, eqx.is_array))
    y0 = vary(layout.flatten(unknowns), guess)
    traced = _trace(statement, layout, y0)
    dtype = widest_real(layout.dtype, *(x.dtype for x in traced.outputs.leaves))
    # If `fn` sums over devices, they solve one problem together and share its unknowns.
    axes = varying_axes((unknowns, statement.bounds))
    axes |= traced.function.jaxpr.out_avals[0].manual_axis_type.varying
    if jax.sharding.get_abstract_mesh().manual_axes:
        axes |= varying_axes(_trace_constraints(statement, layout, y0))
    if dtype != layout.dtype or axes or guess:
        # A device masks out a failure before cotangents are summed over devices.
        statement = vary_arrays(statement, axes)
        layout = Layout.of(unknowns, dtype)
        y0 = vary(layout.flatten(unknowns), axes)
        traced = _trace(statement, layout, y0)
        traced = traced._replace(function=with_casts_outside(traced.function))
    if unshared := varying_axes(traced.function) - axes:
        raise ValueError(
            f"The auxiliary output of `fn` varies over the mesh axes {set(unshared)}, "
            "but the solution does not. Compute it after the solve."
        )
    return layout, y0, traced


def _beside_fn(statement: Statement) -> list[PyTree]:
    """The results of the user's other functions."""
    functions = statement.jacobian, statement.preconditioner
    functions += tuple(constraint.fn for constraint in statement.constraints)
    y = statement.whole(statement.unknowns)
    return [given(y, statement.args) for given in filter(callable, functions)]


def _with_float_args(statement: Statement) -> Statement:
    def use(args: Any) -> PyTree:
        given = dataclasses.replace(statement, args=args)
        _beside_fn(given)
        return given.call(statement.unknowns)[2]

    return dataclasses.replace(statement, args=with_floats(use, statement.args))


def settled(
    statement: Statement, part: Callable[[Any], Any] | None = None
) -> Statement:
    """With the types that `fn` will be given in `y0`, so that a solve from Python
    numbers and one from its answer are the same program.

    `fn` takes only that `part` of `args`, if one is given.
    """
    if not any(x.weak_type for x in jax.tree.leaves(statement.unknowns)):
        return statement

    def settle(given: Statement) -> PyTree:
        given = dataclasses.replace(given, args=part(given.args)) if part else given
        return _settle_scalars(_with_float_args(given))

    types = eqx.filter_eval_shape(settle, statement)
    unknowns = jax.tree.map(lambda x, to: x.astype(to.dtype), statement.unknowns, types)
    return dataclasses.replace(statement, unknowns=unknowns)


def call_all(statement: Statement, *_: Any) -> PyTree:
    """Each of the user's functions, called once as a solve would call it."""
    statement = _with_float_args(statement)

    def applied(x: Any) -> PyTree:
        if not isinstance(x, lx.AbstractLinearOperator):
            return x
        return x.mv(jax.tree.map(jnp.ones_like, x.in_structure()))

    return statement.call(statement.unknowns), list(map(applied, _beside_fn(statement)))


def has_only_fn(statement: Statement) -> bool:
    """Whether nothing else needs `args`, or the values of the constants of `fn`."""
    plain = isinstance(statement.jacobian, str) and statement.preconditioner is None
    return plain and not statement.constraints


def staged_fn(statement: Statement) -> Staged:
    """`fn`, with all of `args` but its arrays."""

    def fn(y: PyTree, args: Any) -> Any:
        given = _with_float_args(dataclasses.replace(statement, args=args))
        return given.fn(y, given.args)

    return stage(fn, (statement.whole(statement.unknowns), statement.args), statement)


def flatten(statement: Statement) -> Flattened:
    statement = _with_float_args(statement)
    layout, y0, traced = _trace_until_consistent(statement)
    bounds, jacobian = statement.bounds, statement.jacobian
    box = given = preconditioner = compression = None
    if bounds is not None:
        sides = bounds.lower, bounds.upper
        lower, upper = (layout.representable(flat_like(x, layout)) for x in sides)
        box = Box(*vary((lower, upper), varying_axes(y0)), bounds.may_freeze)
    if callable(jacobian):
        given = _trace_jacobian(statement, layout, traced.outputs, y0)
    if isinstance(jacobian, Sparse):
        compression = _compression(statement, traced, layout.size)
    if statement.preconditioner is not None:
        preconditioner = _trace_preconditioner(statement, layout, y0)
    constraints = vary(_trace_constraints(statement, layout, y0), varying_axes(y0))
    limited = () if constraints is None else constraints.layout.leaves
    epsilons = [epsilon(x.dtype) for x in (*traced.outputs.leaves, *limited)]
    problem = Problem(
        function=traced.function,
        optimality=OPTIMALITIES[statement.kind](box),
        given_jacobian=given,
        preconditioner=preconditioner,
        layout=layout,
        output_epsilon=max(epsilons, default=0.0),
        mode=cast(Any, jacobian) if jacobian in ("fwd", "bwd") else "auto",
        compression=compression,
        tags=statement.tags,
        constraints=constraints,
        inner_epsilon=half_precision_epsilon(traced.function.jaxpr.jaxpr),
    )
    return Flattened(problem, y0, traced.rebuild_outputs)
