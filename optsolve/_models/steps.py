"""Ways to stay inside a trust region when the Newton step does not."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select, while_loop
from optsolve._linear.vectors import Scalar, Vector, count, divide, dot, length, tiny
from optsolve._models.model import Local, Quadratic

_MOST_TRIES = 10  # as in MINPACK's `lmpar`
# With no better guess, a damping is tried at this share of its upper bound.
_FIRST_SHARE, _LEAST_SHARE = 1e-2, 1e-3
_BLOCKED = 1e4  # times its scale, for an unknown that is held


class Region(NamedTuple):
    """The steps with `|scale * step| <= radius`."""

    radius: Scalar
    scale: Vector
    damping: Scalar  # a guess at the one that gives a step of this length

    def share(self, step: Vector) -> Scalar:
        """Of the radius."""
        return length(step * (self.scale * (1 / self.radius)))


def _scaled_gradient(model: Quadratic, here: Local, region: Region) -> Vector:
    return model.problem.projected(here.y, here.gradient) / region.scale


def dogleg(model: Quadratic, here: Local, region: Region) -> Vector:
    """Powell's (1970) path: downhill to the Cauchy point, then to the Newton point."""
    # A lane that has finished still gets here, and must not form a NaN derivative.
    radius = jnp.where(jnp.isfinite(region.radius), region.radius, 0)
    scale = region.scale
    unit = divide(radius, here.merit)
    # In units of `|r|` and of the radius, the cost is least along the gradient at
    # `|gradient|^2 / |J gradient|^2` times it.
    gradient = _scaled_gradient(model, here, region) * unit
    image = model.image(here, gradient / scale) * unit
    steepness = length(gradient)
    reach = jnp.fmin(jnp.square(steepness / length(image)), 1 / steepness)
    cauchy = -gradient * jnp.where(steepness > 0, reach, 0)
    leg = divide(scale * here.newton, radius) - cauchy
    leg = jnp.where(jnp.isfinite(leg), leg, 0)
    # The positive root of `|cauchy + onward * leg| = 1`, free of cancellation.
    along, room = dot(cauchy, leg), jnp.maximum(1 - dot(cauchy, cauchy), 0)
    onward = divide(room, along + jnp.sqrt(along**2 + room * dot(leg, leg)))
    return (cauchy + lax.stop_gradient(onward) * leg) * (radius / scale)


class _Search(NamedTuple):
    step: Vector
    damping: Scalar  # to try next, or the one that gave a step of the right length
    low: Scalar
    high: Scalar
    tries_left: Int[Array, ""]
    scale: Vector  # raised for the unknowns that a bound blocks


def levenberg_marquardt(
    model: Quadratic, here: Local, region: Region, accuracy: float
) -> tuple[Vector, Scalar]:
    """The damped step of about the region's length, and its damping.

    The reciprocal of the length is nearly linear in the damping, so Newton's method on
    it takes a try or two (Moré, 1978, section 5).

    Clipping a step at a bound would take it out of a narrow valley. So an unknown that
    a bound blocks is made too costly to move, and the others make up for it.
    """
    fixed, (radius, scale, guess) = lax.stop_gradient(here), region
    most = length(_scaled_gradient(model, fixed, region)) * (fixed.merit / radius)
    least = jnp.maximum(most * model.problem.epsilon**2, tiny(most.dtype))

    def improve(search: _Search) -> _Search:
        step, rate = model.damped(fixed, search.scale, search.damping)
        excess = region._replace(scale=search.scale).share(step) - 1
        low = jnp.where(excess < 0, search.low, search.damping)
        high = jnp.where(excess < 0, search.damping, search.high)
        better = search.damping + excess / rate
        fallback = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), _LEAST_SHARE * high)
        better = jnp.where((better > low) & (better < high), better, fallback)
        fits = jnp.abs(excess) <= accuracy
        found = _Search(
            step / jnp.maximum(1, (1 + excess) / (1 + accuracy)),
            jnp.where(fits, search.damping, better),
            low,
            high,
            jnp.where(fits, 0, search.tries_left - 1),
            search.scale,
        )
        return held(search, found)

    def held(search: _Search, found: _Search) -> _Search:
        if (box := model.problem.box) is None:
            return found
        new = box.blocks(fixed.y, found.step) & (search.scale == scale)
        raised = jnp.where(new, _BLOCKED * scale, search.scale)
        again = search._replace(step=found.step, low=least, scale=raised)
        return select(new.any(), again, found)

    usable = (guess > least) & (guess < most)
    first = jnp.where(usable, guess, _FIRST_SHARE * most + least)
    step, damping, *_, raised = while_loop(
        lambda search: search.tries_left > 0,
        lambda search: lax.stop_gradient(improve(search)),
        lax.stop_gradient(
            _Search(fixed.y, first, least, most, count(_MOST_TRIES), scale)
        ),
    )
    if model.differentiable:
        # A lane that has finished still gets here, and must not form a NaN derivative.
        usable = jnp.isfinite(damping) & (damping > 0)
        step = model.damped(here, raised, jnp.where(usable, damping, 1))[0]
    return step, damping
