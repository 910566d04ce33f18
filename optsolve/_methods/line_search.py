"""A strong Wolfe line search told one value at a time (Nocedal and Wright, 3.5)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from optsolve._batching.control import select
from optsolve._linear.vectors import Flag, Scalar, count, stack

_SUFFICIENT_DECREASE = 1e-4
MOST_TRIALS = 20

# A length along the line, the change in the objective there, and its slope.
Sample = Float[Array, " 3"]


class Search(NamedTuple):
    length: Scalar  # under trial
    slope: Scalar  # at length zero
    low: Sample  # the best so far
    high: Sample  # the other end of the bracket; infinitely far until there is one
    trials: Int[Array, ""]

    @classmethod
    def begin(cls, slope: Scalar) -> "Search":
        zero = jnp.zeros_like(slope)
        low = stack([zero, zero, slope])
        high = stack([zero + jnp.inf, zero, zero])
        return cls(zero + 1, slope, low, high, count())


def _minima(a: Sample, b: Sample) -> tuple[Scalar, Scalar]:
    """Of the cubic and the parabola through both, as shares of the way from `a`."""
    # With the width and the first slope as units.
    rise, last = (b[1] - a[1]) / -(a[2] * (b[0] - a[0])), b[2] / -a[2]
    bend, twist = 3 * rise + 2 - last, last - 1 - 2 * rise
    return 1 / (bend + jnp.sqrt(bend * bend + 3 * twist)), 1 / (2 * (1 + rise))


def _next_length(previous: Sample, low: Sample, high: Sample, trials: Array) -> Scalar:
    bracketed = jnp.isfinite(high[0])
    a, b = select(bracketed, (low, high), (previous, low))
    share, parabola = _minima(a, b)
    # After a wild overshoot the cubic is too timid, and the parabola is not.
    inside = jnp.where((parabola < 0.01) | ~(share > 0), parabola, share)
    # With each trial, the search may shrink or grow by more.
    boldness = jnp.exp2(trials.astype(share.dtype))
    least = jnp.where(low[0] == 0, 0.1 / boldness**3, 0.05)
    inside = jnp.where(inside > least, jnp.minimum(inside, 0.9), least)
    # A slope that fades gives the cubic no minimum, and a leap would land on a plateau.
    # So go at most twice as far as the secant of the slopes puts their zero.
    secant = jnp.where(b[2] > a[2], a[2] / (a[2] - b[2]), jnp.inf)
    most = jnp.minimum(8 * boldness**2, 2 * secant)
    beyond = jnp.where((share > 1) & (share < most), jnp.maximum(share, 2), most)
    return a[0] + (b[0] - a[0]) * jnp.where(bracketed, inside, beyond)


def after_trial(
    search: Search,
    change: Scalar,
    linear_change: Scalar,
    slope: Scalar,
    clipped: Flag,
    curvature: float,
) -> tuple[Flag, Search]:
    """Whether to accept the trial, and how to go on otherwise."""
    low, high = search.low, search.high
    decreased = (linear_change < 0) & (change <= _SUFFICIENT_DECREASE * linear_change)
    flattened = jnp.abs(slope) <= -curvature * search.slope
    # At a kink, or on a path that a bound has bent, the slope may never flatten.
    late = search.trials >= MOST_TRIALS // 2
    better = decreased & (change < low[1])
    accept = better & (flattened | clipped) | decreased & late

    sample = stack([search.length, change, slope])
    overshot = slope * (high[0] - low[0]) >= 0
    high = select(better, select(overshot, low, high), sample)
    best = select(better, sample, low)
    length = _next_length(low, best, high, search.trials)
    length = jnp.where(late & (best[0] > 0), best[0], length)
    return accept, Search(length, search.slope, best, high, search.trials + 1)
