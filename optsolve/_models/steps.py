"""Ways to stay inside a trust region when the Newton step does not."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import while_loop
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    count,
    divide,
    dot,
    length,
    norm,
    tiny,
)
from optsolve._models.model import Linearisation, Model

_MOST_TRIES = 10  # as in MINPACK's `lmpar`
# With no better guess, a damping is tried at this share of its upper bound.
_FIRST_SHARE, _LEAST_SHARE = 1e-2, 1e-3


class Region(NamedTuple):
    """The steps with `|scale * step| <= radius`."""

    radius: Scalar
    scale: Vector
    damping: Scalar  # a guess at the one that gives a step of this length


def _scaled_gradient(model: Model, here: Linearisation, region: Region) -> Vector:
    return model.problem.projected(here.y, here.gradient) / region.scale


def shortened(here: Linearisation, region: Region) -> Vector:
    """The Newton step, cut to length."""
    return here.newton * (region.radius / norm(region.scale * here.newton))


def dogleg(model: Model, here: Linearisation, region: Region) -> Vector:
    """Powell's (1970) path: downhill to the Cauchy point, then to the Newton point."""
    radius, scale, _ = region
    gradient = _scaled_gradient(model, here, region)
    steepness = length(gradient)
    stretch = jnp.square(lax.stop_gradient(model.image(here, gradient / scale))).sum()
    reach = divide(here.merit / radius * steepness**2, stretch)
    cauchy = -gradient * jnp.minimum(reach, divide(1, steepness))
    leg = scale * here.newton * (1 / radius) - cauchy
    leg = jnp.where(jnp.isfinite(length(leg)), leg, 0)
    # The positive root of `|cauchy + onward * leg| = 1`, free of cancellation.
    along, room = dot(cauchy, leg), jnp.maximum(1 - dot(cauchy, cauchy), 0)
    onward = divide(room, along + jnp.sqrt(along**2 + room * dot(leg, leg)))
    return (cauchy + lax.stop_gradient(onward) * leg) * (radius / scale)


class _Search(NamedTuple):
    step: Vector
    used: Scalar  # the damping that gave it
    damping: Scalar  # to try next
    low: Scalar
    high: Scalar
    tries: Int[Array, ""]
    done: Flag


def levenberg_marquardt(
    model: Model, here: Linearisation, region: Region, accuracy: float
) -> tuple[Vector, Scalar]:
    """The damped step of about the region's length, and its damping.

    The reciprocal of the length is nearly linear in the damping, so Newton's method on
    it takes a try or two (Moré, 1978, section 5).
    """
    fixed, (radius, scale, guess) = lax.stop_gradient(here), region
    most = length(_scaled_gradient(model, fixed, region)) * (fixed.merit / radius)
    least = jnp.maximum(most * model.problem.epsilon**2, tiny(most.dtype))

    def improve(search: _Search) -> _Search:
        step, rate = model.damped(fixed, scale, search.damping)
        excess = length(scale / radius * step) - 1
        low = jnp.where(excess < 0, search.low, search.damping)
        high = jnp.where(excess < 0, search.damping, search.high)
        better = search.damping + excess / rate
        fallback = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), _LEAST_SHARE * high)
        return _Search(
            step / jnp.maximum(1, (1 + excess) / (1 + accuracy)),
            search.damping,
            jnp.where((better > low) & (better < high), better, fallback),
            low,
            high,
            search.tries + 1,
            (jnp.abs(excess) <= accuracy) | (search.tries + 1 >= _MOST_TRIES),
        )

    first = jnp.where(
        (guess > least) & (guess < most), guess, _FIRST_SHARE * most + least
    )
    start = _Search(fixed.y, first, first, least, most, count(), jnp.asarray(False))
    step, damping, *_ = while_loop(
        lambda search: ~search.done,
        lambda search: lax.stop_gradient(improve(search)),
        lax.stop_gradient(start),
    )
    if model.differentiable:
        # A lane that has finished still gets here, and must not form a NaN derivative.
        usable = jnp.isfinite(damping) & (damping > 0)
        step = model.damped(here, scale, jnp.where(usable, damping, 1))[0]
    return step, damping
