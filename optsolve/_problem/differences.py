"""Higher derivatives of a costly function, from differences of its exact Jacobian.

A first round of tiny steps measures the function along each axis: its noise, and the
length over which it bends. The second takes the steps at which truncation and that
noise cost equally many digits. One loop makes all the calls, so the function is
compiled once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from optsolve._batching.control import any_lane, if_any, select, while_loop
from optsolve._jax.closure import Closure, trace
from optsolve._jax.manual_axes import zeros_of
from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
    Matrix,
    Scalar,
    Vector,
    divide,
    epsilon,
    largest,
    norm,
)
from optsolve._problem.optimality import Box

T = TypeVar("T")
Linear = tuple[Float[Array, " m"], Float[Array, "m n"]]  # a value and its Jacobian

_MOST_NOISE = 1e-5  # a function that misses by more has a kink within the tiny step
_SHORTEST = 1e-3  # of the length that changes the function by its own size
_SMOOTH = 0.25  # a difference is under this share of the one before it, but at a kink
_WORTHLESS = 100.0  # an error that leaves no entry of a row known


class Taylor(NamedTuple):
    """A cubic that stands in for a function near `y`."""

    y: Vector
    value: Float[Array, " m"]
    first: Float[Array, "n m"]
    second: Float[Array, "n n m"]
    third: Float[Array, "n n n m"]

    def __call__(self, y: Vector) -> Float[Array, " m"]:
        total = self.third
        for order, term in (3, self.second), (2, self.first), (1, self.value):
            step = jnp.expand_dims((y - self.y) / order, range(1, total.ndim))
            total = term + (total * step).sum(0)
        return total


class _Stencil(NamedTuple):
    """Two nodes on each axis. They are on one side only if a bound is in the way."""

    value: Float[Array, " m"]
    jacobian: Float[Array, "m n"]
    near: Vector
    far: Vector
    rough: Float[Array, "n m n"]  # the Jacobian's derivative, by the tiny steps


def _rooms(y: Vector, box: Box | None) -> tuple[Vector, Vector, Vector]:
    """The direction in which a bound is furthest, and the room ahead and behind."""
    far = jnp.full_like(y, np.inf)
    up, down = (far, far) if box is None else (box.upper - y, y - box.lower)
    sign = jnp.where(up >= down, 1, -1).astype(y.dtype)
    return sign, jnp.maximum(up, down), jnp.minimum(up, down)


def _sizes(y: Vector) -> Vector:
    return jnp.maximum(jnp.abs(y), epsilon(y.dtype) ** (1 / 3) * largest(y))


def _tiny_steps(y: Vector, box: Box | None) -> Vector:
    sign, ahead, _ = _rooms(y, box)
    steps = epsilon(y.dtype) ** (1 / 3) * jnp.where(y == 0, 1, _sizes(y))
    return (y + sign * jnp.minimum(steps, ahead)) - y


def _bending_lengths(
    y: Vector, tiny: Vector, height: Scalar, slopes: Matrix, moved: Matrix
) -> Vector:
    """Along each axis. `moved` has the `slopes` after the `tiny` steps."""
    size, bend = _sizes(y), divide(norm(moved - slopes), jnp.abs(tiny))
    reach = jnp.fmin(jnp.sqrt(height / bend), height / norm(slopes))
    reach = jnp.where(reach < np.inf, reach, size)
    own = jnp.maximum(size, jnp.where(bend > 0, norm(slopes) / bend, 1))
    lengths = jnp.clip(own, _SHORTEST * reach, jnp.maximum(reach, jnp.abs(tiny)))
    return jnp.where(lengths > 0, lengths, 1)


def _best_steps(y: Vector, tiny: Vector, order: int, first: Linear) -> Vector:
    """Those at which truncation and the function's noise cost equally many digits."""
    (values, jacobians), eps = first, epsilon(y.dtype)
    height, slopes = norm(values[0]), jacobians[0].T
    moved = jnp.diagonal(jacobians[1:], axis1=0, axis2=2).T
    lengths = _bending_lengths(y, tiny, height, slopes, moved)
    # The trapezoid rule on exact slopes would give the change, up to rounding.
    miss = norm(values[1:] - values[:1] - tiny[:, None] * (slopes + moved) / 2)
    miss = (miss - MANY_ROUNDINGS * eps * height) * divide(lengths, jnp.abs(tiny))
    noise = jnp.fmin(jnp.nanmax(miss / height, initial=eps ** (2 / 3)), _MOST_NOISE)
    return noise ** (1 / (order + 1)) * lengths


def _stencil(y: Vector, box: Box | None, order: int, first: Linear) -> _Stencil:
    """`first` has the function at `y`, and then after each of the tiny steps."""
    (sign, ahead, behind), tiny = _rooms(y, box), _tiny_steps(y, box)
    step = jnp.minimum(_best_steps(y, tiny, order, first), ahead / 2)
    near = (y + sign * step) - y
    far = jnp.where(behind >= step, -near, 2 * near)
    values, jacobians = first
    rough = divide(jacobians[1:] - jacobians[:1], tiny[:, None, None])
    return _Stencil(values[0], jacobians[0], near, far, rough)


class _Samples(NamedTuple):
    index: Array
    centre: Any  # all that the function gave at `y`
    linear: Linear  # at each point
    stencil: _Stencil

    @classmethod
    def begin(cls, y: Vector, count: int, function: Closure) -> "_Samples":
        centre, linear = function.rebuild(list(map(zeros_of, function.jaxpr.out_avals)))
        rows: Any = tuple(jnp.zeros((count, *x.shape), x.dtype) for x in linear)
        stencil = _Stencil(linear[0], linear[1], 0 * y, 0 * y, rows[1][: len(y)])
        return cls(jnp.int32(0), centre, rows, stencil)


def _sampled(
    function: Callable[[Vector], tuple[Any, Linear]],
    y: Vector,
    box: Box | None,
    order: int,
    rounds: Any = 2,
) -> tuple[Any, _Stencil, Array]:
    """The function at `y`; and after two `rounds`, its Jacobians at the near nodes, at
    the far ones, and for the third `order` at the near corner of each pair of axes."""
    traced, n, rounds = trace(function, y), len(y), jnp.asarray(rounds)
    pairs = np.triu_indices(n if order == 3 else 0, 1)
    tiny = jnp.pad(jnp.diag(_tiny_steps(y, box)), [(1, 0), (0, 0)])
    count = 3 * n + 1 + len(pairs[0])
    plan = lambda linear: _stencil(y, box, order, tuple(x[: n + 1] for x in linear))

    def visit(old: _Samples) -> _Samples:
        near, far = map(jnp.diag, old.stencil[2:4])
        offsets = jnp.concatenate([tiny, near, far, near[pairs[0]] + near[pairs[1]]])
        point = y + offsets[old.index]
        whole, found = traced(point if box is None else box.project(point))
        put = lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, old.index, 0)
        linear = jax.tree.map(put, old.linear, found)
        stencil = if_any(old.index == n, lambda: plan(linear), lambda: old.stencil)
        centre = select(old.index == 0, whole, old.centre)
        return _Samples(old.index + 1, centre, linear, stencil)

    start = _Samples.begin(y, count, traced)
    last = jnp.where(
        any_lane(rounds > 1), count, 1 + n * any_lane(rounds > 0).astype(np.int32)
    )
    found = while_loop(lambda x: x.index < last, visit, start, (traced, y))
    return found.centre, found.stencil, found.linear[1][n + 1 :]


def _along_axes(stencil: _Stencil, jacobians: Array) -> tuple[Array, Array, Array]:
    """The Jacobian's first and second derivative along each axis, and how much each
    of its rows changes over a step. Where a step meets a kink or the edge of the
    function's domain, the tiny one serves; or if that meets it too, the smooth side."""
    near, far = (x[:, None, None] for x in stencil[2:4])
    changes = jacobians - stencil.jacobian[None]
    one, other = divide(changes[: len(near)], near), divide(changes[len(near) :], far)
    second = divide(2 * (other - one), far - near)
    first = one - second * near / 2
    size = lambda x: norm(x * near * stencil.near[None, None])[..., None]
    smooth = size(other - one) <= _SMOOTH * size(other + one)
    gentler = jnp.where((size(other) < size(one)) | jnp.isnan(size(one)), other, one)
    jumps = _SMOOTH * size(stencil.rough) > jnp.maximum(size(one), size(other))
    usable = jnp.isfinite(size(stencil.rough)) & ~jumps
    first = jnp.where(smooth, first, jnp.where(usable, stencil.rough, gentler))
    return first, jnp.where(smooth, second, 0), size(first)


class Curvature(NamedTuple):
    gradient: Vector
    hessian: Matrix
    error: Vector  # of the entries in each row, beside those on the diagonal

    @classmethod
    def blank(cls, y: Vector) -> "Curvature":
        zeros = jnp.zeros_like(y)
        return cls(zeros, jnp.diag(zeros), zeros)


def hessian_by_differences(
    function: Callable[[Vector], tuple[T, Linear]],
    y: Vector,
    box: Box | None,
    rounds: Any = 2,
) -> tuple[T, Curvature]:
    """`function` gives anything, and then a cost and its gradient, each as one row.

    One of the `rounds` gives a Hessian that will do for a step. None gives zeros.
    """
    centre, stencil, jacobians = _sampled(function, y, box, 2, rounds)
    fine = _along_axes(stencil, jacobians)[0]
    rows = jnp.where(rounds > 1, fine, stencil.rough)[:, 0]
    known, rows = jnp.isfinite(rows).all(1), jnp.where(jnp.isfinite(rows), rows, 0)
    # Each entry is found twice, and better along the axis that moves the function more.
    roots = jnp.sqrt(jnp.abs(lax.stop_gradient(jnp.diagonal(rows))))
    weights = jnp.square(roots * stencil.near)
    share = divide(weights[:, None], weights[:, None] + weights[None], 0.5)
    gaps = jnp.abs(rows - rows.T) * jnp.sqrt(share * share.T)
    gaps = divide(gaps, roots[:, None] * roots[None])
    error = jnp.where(share <= 0.5, gaps, 0).max(1)
    error = jnp.where(known & (error < _SMOOTH), error, _WORTHLESS)
    hessian = share * rows + (share * rows).T
    return centre, Curvature(stencil.jacobian[0], hessian, error)


def cubic_by_differences(
    function: Callable[[Vector], Linear], y: Vector, box: Box | None
) -> Taylor:
    (i, j), axes = np.triu_indices(len(y), 1), 2 * len(y)
    _, stencil, jacobians = _sampled(lambda y: (None, function(y)), y, box, 3)
    second, straight, changes = _along_axes(stencil, jacobians[:axes])
    mixed = jacobians[axes:] - jacobians[i] - jacobians[j] + stencil.jacobian[None]
    size = norm(mixed * stencil.near[None, None])[..., None]
    mixed = jnp.where(size <= _SMOOTH * (changes[i] + changes[j]), mixed, 0)
    mixed = divide(mixed, (stencil.near[i] * stencil.near[j])[:, None, None])
    places = np.diag(np.arange(len(y)))
    places[i, j] = places[j, i] = len(y) + np.arange(len(i))
    third = jnp.concatenate([straight, mixed])[places]
    terms = (jnp.swapaxes(x, -1, -2) for x in (stencil.jacobian, second, third))
    return Taylor(y, stencil.value, *terms)
