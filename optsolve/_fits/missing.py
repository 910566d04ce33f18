"""Keeping masked observations out of every value and derivative.

Zeroing a masked residual is enough for values and for forward mode. Reverse mode sends
a zero back through the model, and zero times NaN is NaN. So NaN is taken out of the
data, and the model, which may still be NaN there, is differentiated forwards.
"""

import dataclasses
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from optsolve._api.flatten import flat_like
from optsolve._derivatives.attach import Perturbation, is_inexact
from optsolve._fits.data import Data
from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import evaluate
from optsolve._jax.modes import supported_modes
from optsolve._linear.vectors import vecmat
from optsolve._problem.layout import Layout
from optsolve._problem.problem import jacobian_rows

# Beyond this many inputs, forward mode costs too much to stand in for reverse mode.
_MOST_DIRECTIONS = 128


def _aligned(
    mask: Bool[Array, "..."], shape: tuple[int, ...]
) -> tuple[Array, range] | None:
    """Which entries of an `x` of this shape are observed, and along which of its axes.

    Observations are taken to run along the longest stretch of leading or trailing axes
    that `x` shares with `y`. If it is ambiguous, leading axes win.
    """
    ends = lambda rank, count: (range(count), range(rank - count, rank))
    for count in range(min(mask.ndim, len(shape)), 0, -1):
        for own, theirs in product(ends(len(shape), count), ends(mask.ndim, count)):
            if [shape[i] for i in own] == [mask.shape[i] for i in theirs]:
                observed = mask.any([i for i in range(mask.ndim) if i not in theirs])
                others = [i for i in range(len(shape)) if i not in own]
                return jnp.expand_dims(observed, others), own
    return None


def _carried_forward(x: Array, axis: int) -> Array:
    """Fill each gap from the last finite entry, or the first: sorted stays sorted."""
    finite, index = jnp.isfinite(x), lax.broadcasted_iota(np.int32, x.shape, axis)
    first = jnp.expand_dims(lax.argmax(finite, axis, np.int32), axis)
    source = lax.cummax(jnp.where(finite, index, first), axis)
    return jnp.take_along_axis(x, source, axis, mode="clip")


def _filled(x: Any, masks: list[Array]) -> Any:
    if not eqx.is_inexact_array(x) or x.size == 0:
        return x
    found = [pair for mask in masks if (pair := _aligned(mask, x.shape))]
    if not found:
        return x
    observed = reduce(jnp.logical_or, [observed for observed, _ in found])
    stand_in = reduce(_carried_forward, reversed(found[0][1]), x)
    stand_in = jnp.where(jnp.isfinite(stand_in), stand_in, 1)
    return jnp.where(observed, x, stand_in)


def _factorised(data: Data) -> Data:
    """A masked observation is made independent of the rest, which marginalises it."""
    matrix = jnp.asarray(data.covariance)
    if data.mask is not None:
        used = jnp.broadcast_to(data.mask[0], len(matrix))
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        matrix = jnp.where(used[:, None] & used[None], matrix, identity)
    return dataclasses.replace(
        data, covariance=None, factor=jnp.linalg.cholesky(matrix)
    )


def without_gaps(data: Data) -> Data:
    """`data`, finite wherever it is masked, and with a full mask for each leaf of `y`.

    A finite `x` is never changed: the model may need it, as the start of an ODE, say.
    """
    if data.covariance is not None:
        data = _factorised(data)
    if data.mask is None:
        return data
    named, treedef = jax.tree.flatten_with_path(data.y)
    masks = {
        path: jnp.broadcast_to(mask, y.shape)
        for (path, y), mask in zip(named, data.mask, strict=True)
    }

    def fill(path: Any, x: Any) -> Any:
        namesake = path in masks and any(hasattr(key, "key") for key in path)
        return _filled(x, [masks[path]] if namesake else list(masks.values()))

    def where_observed(leaves: list[Array], otherwise: int) -> list[Array]:
        pairs = zip(masks.values(), leaves, strict=True)
        spread = lambda x, mask: jnp.broadcast_to(x, mask.shape)
        return [jnp.where(mask, spread(x, mask), otherwise) for mask, x in pairs]

    neutral = {"sigma": 1, "mask": False, "below": False, "above": False}
    return dataclasses.replace(
        data,
        x=jax.tree.map_with_path(fill, data.x),
        y=treedef.unflatten(where_observed(jax.tree.leaves(data.y), 0)),
        **{name: where_observed(x, neutral[name]) for name, x in data.lists.items()},
    )


def _zero_unless(keep: Bool[Array, " m"], x: Float[Array, "*rows m"]) -> Array:
    return jnp.where(jnp.broadcast_to(keep, x.shape), x, 0)


def _masked(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` with zeros along its last axis, and so for each of its Jacobians."""

    def plain(keep: Array, *xs: Array) -> Array:
        return _zero_unless(keep, function(*xs))

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        change = Perturbation.of(primals, tangents)
        inputs, live = Layout.of(change.moving), change.live[1:]
        if not 0 < inputs.size <= _MOST_DIRECTIONS:
            at = lambda moving: plain(*change.moved(moving))
            return jax.jvp(at, (change.moving,), (change.tangents,))

        def with_jacobian(*xs: Array) -> Array:
            flattened = Perturbation(list(xs), live, []).flattened(function)
            value, rows = jacobian_rows(*flattened)
            return jnp.concatenate([value[None], rows])

        both = _masked(with_jacobian)(*primals)
        value, rows = both[0], both[1:].reshape(inputs.size, -1)
        direction = inputs.flatten(change.tangents).astype(rows.dtype)
        return value, vecmat(direction, rows).reshape(value.shape)

    wrapped = jax.custom_jvp(plain)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def only_observed(
    predict: Callable[[], list[Array]], masks: list[Array]
) -> list[Array]:
    """`predict()`, with zeros where its leaves are masked."""
    traced = trace(predict)
    outputs = Layout.of(traced.rebuild(traced.jaxpr.out_avals))
    moving = list(map(is_inexact, traced.params))
    # The adjoint forms the Jacobians of an ODE solve forwards already.
    if outputs.size == 0 or not all(supported_modes(traced, moving)):
        pairs = zip(masks, traced(), strict=True)
        return [jnp.where(mask, x, 0) for mask, x in pairs]
    jaxpr = traced.jaxpr
    flat = _masked(lambda *xs: outputs.flatten(evaluate(jaxpr, *xs)))
    return outputs.unflatten(flat(flat_like(masks, outputs) != 0, *traced.params))
