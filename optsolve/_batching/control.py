"""Control flow that stays cheap under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._jax.primitives import define_batching, identity_primitive, primitive_of

T = TypeVar("T")


def select(pred: Bool[Array, ""], on_true: T, on_false: T) -> T:
    """`jnp.where` over pytrees. `lax.select` is several times quicker to trace."""

    def pick(a: Any, b: Any) -> Any:
        if a is b:
            return a
        kinds = [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in (a, b)]
        if kinds[0] == kinds[1] and kinds[0][1] is not None:
            return lax.select(pred, a, b)
        return jnp.where(pred, a, b)

    return jax.tree.map(pick, on_true, on_false)


def while_loop(
    keep_going: Callable[[T], Any], body: Callable[[T], T], start: T, like: Any = ()
) -> T:
    """`lax.while_loop`, with a carry that varies over devices as it or `like` does."""
    axes = varying_axes((start, like))
    return lax.while_loop(keep_going, lambda x: vary(body(x), axes), vary(start, axes))


_any_lane_p = identity_primitive("optsolve_any_lane")
define_batching(_any_lane_p, lambda axis, args, _: (any_lane(args[0].any()), None))


def any_lane(pred: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `pred` holds in any lane of the enclosing `vmap`s; never batched."""
    return _any_lane_p.bind(pred)


# True for one problem, whose branch would not run otherwise; the predicate in a batch.
_in_branch_p = primitive_of("optsolve_in_branch", jnp.ones_like)
define_batching(_in_branch_p, lambda axis, args, dims: (args[0], dims[0]))


def each_lane(pred: Bool[Array, ""]) -> Bool[Array, ""]:
    """`pred` as a mask, in code that runs only if `any_lane(pred)`."""
    return _in_branch_p.bind(pred)


def _cond(pred: Array, axes: frozenset[Any], *branches: Callable[[], T]) -> T:
    return lax.cond(pred, *(lambda f=f: vary(f(), axes) for f in branches))


def if_any(pred: Bool[Array, ""], compute: Callable[[], T], skip: Callable[[], T]) -> T:
    """`compute()` for every lane if any wants it, so it must not harm the others."""
    return _cond(any_lane(pred), varying_axes(pred), compute, skip)


def when(pred: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute() if pred else otherwise`. A batch skips it if no lane wants it."""
    chosen = lambda: select(each_lane(pred), compute(), otherwise)
    return if_any(pred, chosen, lambda: otherwise)


def unless(pred: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`when(~pred, ...)`, for a `compute` that is the rule and not the exception."""
    chosen = lambda: select(each_lane(~pred), compute(), otherwise)
    return _cond(~any_lane(~pred), varying_axes(pred), lambda: otherwise, chosen)


def branch(
    pred: Bool[Array, ""], if_true: Callable[[], T], if_false: Callable[[], T]
) -> T:
    """`lax.cond`, with results that vary over devices as `pred` does."""
    return _cond(pred, varying_axes(pred), if_true, if_false)
