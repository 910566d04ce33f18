"""Stopping XLA from computing one value many times.

XLA's CPU compiler copies cheap operations into every fusion that uses their result. A
solver's Jacobian, or its decision to accept a step, has a dozen users, and would be
recomputed for each. The copies can also round differently, and so disagree on a test.
"""

from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from optsolve._jax.primitives import identity_primitive

T = TypeVar("T")

# The 0.10 line drops barriers before it fuses, and marks few loops as native itself.
OLD_XLA = jax.__version_info__[:2] == (0, 10)
ATTRIBUTES = "mhlo.frontend_attributes"


def keep_call(op: Any, **more: str) -> None:
    """Tell XLA not to inline a `func.call`."""
    attributes = {"inlineable": "false", **more}
    op.attributes[ATTRIBUTES] = ir.DictAttr.get(
        {key: ir.StringAttr.get(value) for key, value in attributes.items()}
    )


def _lower_on_cpu(ctx: Any, x: Any) -> Any:
    barrier = jax.jit(lax.optimization_barrier) if OLD_XLA else lax.optimization_barrier
    [out] = mlir.lower_fun(barrier, multiple_results=False)(ctx, x)
    op = getattr(out.owner, "operation", None)
    if op is not None and op.name == "func.call":
        keep_call(op)
    return [out]


_once_p = identity_primitive("optsolve_once")
ad.deflinear2(_once_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_once_p)
mlir.register_lowering(_once_p, _lower_on_cpu, platform="cpu")


def once(tree: T) -> T:
    """`tree`, computed once and stored."""
    return jax.tree.map(_once_p.bind, tree)
