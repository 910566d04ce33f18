"""A strong Wolfe line search told one value at a time (Nocedal and Wright, 3.5)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from optsolve._batching.control import select
from optsolve._linear.vectors import Flag, Scalar, count

_SUFFICIENT_DECREASE = 1e-4
_MOST_TRIALS = 20


class Sample(NamedTuple):
    length: Scalar
    change: Scalar  # in the objective, from length zero
    slope: Scalar


class Search(NamedTuple):
    length: Scalar  # under trial
    slope: Scalar  # at length zero
    low: Sample  # the best so far
    high: Sample  # the other end of the bracket; infinitely far until there is one
    trials: Int[Array, ""]

    @classmethod
    def begin(cls, slope: Scalar) -> "Search":
        zero = jnp.zeros_like(slope)
        high = Sample(zero + jnp.inf, zero, zero)
        return cls(zero + 1, slope, Sample(zero, zero, slope), high, count())


def _cubic_minimum(a: Sample, b: Sample) -> Scalar:
    """How far from `a` to `b` the interpolating cubic is least; NaN if nowhere."""
    width = b.length - a.length
    unit = 1 / jnp.abs(a.slope * width)
    first, last = a.slope * width * unit, b.slope * width * unit
    bend = 3 * (b.change - a.change) * unit - 2 * first - last
    twist = first + last - 2 * (b.change - a.change) * unit
    return -first / (bend + jnp.sqrt(bend * bend - 3 * twist * first))


def _next_length(previous: Sample, low: Sample, high: Sample, trials: Array) -> Scalar:
    bracketed = jnp.isfinite(high.length)
    a, b = select(bracketed, (low, high), (previous, low))
    share = _cubic_minimum(a, b)
    width = b.length - a.length
    # After a wild overshoot the cubic is too timid, and the parabola is not.
    parabola = a.slope * width / (2 * (a.slope * width - (b.change - a.change)))
    wild = parabola < 0.01
    least = jnp.where(low.length == 0, 0.1 ** (1.0 + trials.astype(share.dtype)), 0.05)
    inside = jnp.where(wild | ~(share > 0), parabola, share)
    inside = jnp.where(inside > least, jnp.minimum(inside, 0.9), least)
    most = 4.0 ** (1.5 + trials.astype(share.dtype))
    beyond = jnp.where((share > 1) & (share < most), jnp.maximum(share, 2), most)
    return a.length + width * jnp.where(bracketed, inside, beyond)


def judge(
    search: Search,
    change: Scalar,
    linear_change: Scalar,
    slope: Scalar,
    usable: Flag,
    clipped: Flag,
    curvature: float,
) -> tuple[Flag, Flag, Search]:
    """Whether to accept the trial, whether to give up, and how to go on otherwise."""
    low, high = search.low, search.high
    decreased = (
        usable & (linear_change < 0) & (change <= _SUFFICIENT_DECREASE * linear_change)
    )
    flattened = jnp.abs(slope) <= -curvature * search.slope
    # At a kink, or on a path that a bound has bent, the slope may never flatten.
    late = search.trials >= _MOST_TRIALS // 2
    better = decreased & (change < low.change)
    accept = better & (flattened | clipped) | decreased & late

    sample = Sample(search.length, jnp.where(usable, change, jnp.inf), slope)
    overshot = slope * (high.length - low.length) >= 0
    high = select(better, select(overshot, low, high), sample)
    best = select(better, sample, low)
    length = _next_length(low, best, high, search.trials)
    length = jnp.where(late & (best.length > 0), best.length, length)
    gave_up = ~accept & (search.trials >= _MOST_TRIALS)
    return accept, gave_up, Search(length, search.slope, best, high, search.trials + 1)
