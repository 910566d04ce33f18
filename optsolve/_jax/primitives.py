"""What the definitions of our primitives have in common."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax.extend import core
from jax.interpreters import batching, mlir

Rule = Callable[..., Any]


def _like_first(aval: Any, *_: Any, **__: Any) -> Any:
    return aval


def primitive_of(
    name: str, function: Rule, typed: Rule = _like_first
) -> core.Primitive:
    """A primitive that computes `function`, whose one result has the type `typed`."""
    primitive = core.Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(typed)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


def identity_primitive(name: str, typed: Rule = _like_first) -> core.Primitive:
    """A primitive that lowers to nothing, and is there for its other rules."""
    primitive = primitive_of(name, _like_first, typed)
    mlir.register_lowering(primitive, lambda ctx, x, **_: [x])
    return primitive


def opaque_primitive(name: str) -> core.Primitive:
    """A primitive that carries a jaxpr, and lowers it by tracing it again.

    That expands any high-level operation inside, so the primitive is not one itself.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.is_high = lambda *_, **__: False
    return primitive


def define_batching(primitive: core.Primitive, rule: Rule) -> None:
    """`rule(axis, args, dims, **params)` is asked only if an operand is batched."""

    def batch(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return rule(axis, args, dims, **params)
        out = primitive.bind(*args, **params)
        return out, [None] * len(out) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch


def batch_elementwise(primitive: core.Primitive) -> None:
    """For a primitive whose operands must all have the shape of its result."""

    def rule(axis: Any, args: Any, dims: Any, **params: Any) -> tuple[Any, int]:
        front = partial(
            batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis
        )
        return primitive.bind(*map(front, args, dims), **params), 0

    define_batching(primitive, rule)
