"""Following one parameter's profile outwards to its confidence limit.

The profile is the least cost with that parameter fixed. The root of twice its rise is
linear in the parameter for a linear model, and nearly so for most others (Bates and
Watts, 1988, 6.1), so the secant method finds where it meets the critical value. Each
refit starts from the ones before it, and so stays in the fit's own valley.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from optsolve._batching.control import select, while_loop
from optsolve._linear.vectors import Flag, Scalar, Vector, count, epsilon

RECORDED = 12  # points of each side, for a plot
_MOST_REFITS = 100  # enough to bisect to the tolerance several times over
_STAGES = 3  # a limit is approached in about this many steps
_GROWTH = 3  # a step goes at most this many times as far again
_TRUSTED = 1.25  # further above the critical value, a refit may have left the valley
_LEVEL = 0.01  # a rise by this share of what is left, as the distance doubles, is none
# Likewise, once another parameter has run off to keep up with this one, as the top of a
# sigmoid does with its midpoint. One more step would lose the valley.
_FLATTENING = 0.1
_BETTER = 0.01  # a fall in chi-square that no tolerance of a solver explains
_JUMP = 0.05  # of the critical value: more than noise, across a closed bracket


class Ending(enum.IntEnum):
    GOING, FOUND, NO_LIMIT, LOST, BETTER = range(5)


# From a distance and a start: the refit's parameters, twice its rise in cost, and
# whether that is the least.
Refit = Callable[[Scalar, Vector], tuple[Vector, Scalar, Flag]]


class Course(NamedTuple):
    """One side of one parameter."""

    y: Vector  # the fit
    heading: Vector  # how all parameters follow a unit of distance, at first
    width: Scalar  # Wald's distance to the limit
    room: Scalar  # to the bound
    target: Scalar  # the critical value
    noise: Scalar  # the rounding error of twice a rise


class _Point(NamedTuple):
    distance: Scalar
    root: Scalar
    y: Vector


class March(NamedTuple):
    latest: _Point
    previous: _Point
    inside: _Point  # the furthest point known to be in the interval
    outside: _Point  # the nearest known not to be
    reach: Scalar
    ending: Int[Array, ""]
    refits: Int[Array, ""]
    record: Float[Array, "RECORDED 2"]  # distances and roots

    def secant(self, root: Scalar) -> Scalar:
        latest, previous = self.latest, self.previous
        slope = (latest.root - previous.root) / (latest.distance - previous.distance)
        ahead = latest.distance + (root - latest.root) / slope
        return jnp.where(slope > 0, ahead, np.inf)

    def limit(self, target: Scalar) -> Scalar:
        """The distance, with the last correction if that is believable."""
        ahead = self.secant(target)
        within = (self.inside.distance <= ahead) & (ahead < self.outside.distance)
        return jnp.where(within, ahead, self.latest.distance)


def _next_trial(course: Course, state: March) -> tuple[Scalar, Vector]:
    inside, outside = state.inside.distance, state.outside.distance
    stage = course.target / _STAGES
    aim = state.inside.root + stage
    ahead = state.secant(jnp.where(aim + stage / 2 < course.target, aim, course.target))
    ahead = jnp.where(
        (inside < ahead) & (ahead < outside), ahead, (inside + outside) / 2
    )
    ahead = jnp.minimum(jnp.minimum(ahead, inside + state.reach), course.room)
    latest, previous = state.latest, state.previous
    share = (ahead - latest.distance) / (latest.distance - previous.distance)
    share = jnp.clip(jnp.nan_to_num(share), -1, 1)
    return ahead, latest.y + share * (latest.y - previous.y)


def _ending(course: Course, state: March, rise: Scalar, settled: Flag) -> Array:
    latest, previous, inside, outside = state[:4]
    eps, target = epsilon(rise.dtype), course.target
    # The secant's last correction about doubles these digits.
    tolerance = eps ** (1 / 3)
    close = jnp.abs(latest.root - target) <= tolerance * target + course.noise / target
    closed = inside.distance >= (1 - tolerance) * outside.distance
    noisy = closed & (outside.root - inside.root <= _JUMP * target)
    doubled = (latest.distance >= 2 * previous.distance) & jnp.isinf(outside.distance)
    level = lambda share: latest.root - previous.root <= share * (target - latest.root)
    # Much further out, a model loses its digits to cancellation or overflows.
    far = (latest.distance > eps**-0.25 * course.width) | ~jnp.isfinite(rise)
    sizes = jnp.abs(course.y) + course.width * jnp.abs(course.heading)
    ran_off = ((sizes > 0) & (jnp.abs(latest.y) > eps**-0.25 * sizes)).any()
    outpaced = ran_off & ~far & level(_FLATTENING)
    at_bound = inside.distance >= (1 - tolerance) * course.room
    cases = {
        Ending.BETTER: rise < -(_BETTER + course.noise),
        Ending.FOUND: settled & (close | noisy),
        Ending.NO_LIMIT: at_bound | doubled & (far & level(_LEVEL) | outpaced),
        Ending.LOST: state.refits >= _MOST_REFITS,
    }
    return jnp.select(list(cases.values()), list(map(np.int32, cases)), np.int32(0))


def _advance(refit: Refit, course: Course, state: March) -> March:
    distance, start = _next_trial(course, state)
    y, rise, settled = refit(distance, start)
    point = _Point(distance, jnp.sqrt(jnp.maximum(rise, 0)), y)
    # An unfinished refit still bounds the profile from above.
    within, beyond = point.root < course.target, settled & (point.root >= course.target)
    trusted = within | beyond & (point.root < _TRUSTED * course.target)
    inside, outside = select(within, point, state.inside), state.outside
    step = distance - state.inside.distance
    onward = jnp.minimum(_GROWTH * distance, (1 + _GROWTH) * state.reach)
    row = jnp.where(within | beyond, jnp.stack(point[:2]), np.nan)
    here = jnp.arange(RECORDED, dtype=np.int32) == state.refits
    state = March(
        latest=select(trusted, point, state.latest),
        previous=select(trusted, state.latest, state.previous),
        inside=inside,
        outside=select(beyond, point, outside),
        reach=jnp.where(within | beyond, onward, step / 2),
        ending=state.ending,
        refits=state.refits + 1,
        record=jnp.where(here[:, None], row[None], state.record),
    )
    # A bracket that closes on a jump was set by a refit in another valley. Try again.
    gap = state.outside.distance - inside.distance
    stale = gap <= epsilon(gap.dtype) ** (1 / 3) * inside.distance
    ending = _ending(course, state, rise, settled)
    reopened = jnp.where(stale & (ending == 0), np.inf, state.outside.distance)
    return state._replace(
        ending=ending, outside=state.outside._replace(distance=reopened)
    )


def march(refit: Refit, course: Course, ending: Any) -> March:
    """Nothing is done unless `ending` is `GOING`."""
    y, width, zero = course.y, course.width, jnp.zeros_like(course.width)
    fit = _Point(zero, zero, y)
    start = March(
        latest=fit,
        previous=_Point(-width, -course.target, y - width * course.heading),
        inside=fit,
        outside=_Point(zero + np.inf, zero + np.inf, y),
        reach=width,
        ending=ending,
        refits=count(),
        record=jnp.full((RECORDED, 2), np.nan, y.dtype),
    )
    going = lambda state: state.ending == np.int32(Ending.GOING)
    return while_loop(going, lambda s: _advance(refit, course, s), start, course)
