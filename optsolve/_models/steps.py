"""Ways to stay inside a trust region when the Newton step does not."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from optsolve._batching.control import while_loop
from optsolve._linear.vectors import (
    Scalar,
    Vector,
    count,
    divide,
    dot,
    length,
    mask,
    norm,
    tiny,
)
from optsolve._models.model import Model, Modeller

_MOST_TRIES = 10


def _free_gradient(modeller: Modeller, model: Model) -> Vector:
    free = modeller.problem.free(model.y, model.gradient)
    return mask(free, model.gradient) / model.scale


def shortened(model: Model, radius: Scalar) -> Vector:
    """The Newton step, cut to length."""
    return model.newton * (radius / norm(model.scale * model.newton))


def dogleg(modeller: Modeller, model: Model, radius: Scalar) -> Vector:
    """Powell's (1970) path: downhill to the Cauchy point, then to the Newton point."""
    gradient = _free_gradient(modeller, model)
    steepness = length(gradient)
    stretch = jnp.square(
        lax.stop_gradient(modeller.image(model, gradient / model.scale))
    ).sum()
    reach = divide(model.level / radius * steepness**2, stretch)
    cauchy = -gradient * jnp.minimum(reach, divide(1, steepness))
    leg = model.scale * model.newton * (1 / radius) - cauchy
    leg = jnp.where(jnp.isfinite(length(leg)), leg, 0)
    along, room = dot(cauchy, leg), jnp.maximum(1 - dot(cauchy, cauchy), 0)
    onward = divide(room, along + jnp.sqrt(along**2 + room * dot(leg, leg)))
    return (cauchy + lax.stop_gradient(onward) * leg) * (radius / model.scale)


def levenberg_marquardt(
    modeller: Modeller,
    model: Model,
    radius: Scalar,
    guess: Scalar,
    accuracy: float,
    unrolled: bool,
) -> tuple[Vector, Scalar]:
    """The damped step of about this length, and its damping (Moré, 1978).

    The reciprocal of the length is nearly linear in the damping, so Newton's method on
    it takes a try or two.
    """
    fixed = lax.stop_gradient(model)
    most = length(_free_gradient(modeller, fixed)) * (fixed.level / radius)
    least = jnp.maximum(most * modeller.problem.epsilon**2, tiny(most.dtype))

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, damping, low, high, tries, _ = carry
        step, rate = modeller.damped(fixed, damping)
        excess = length(fixed.scale / radius * step) - 1
        too_long = ~(excess < 0)
        low, high = (
            jnp.where(too_long, damping, low),
            jnp.where(too_long, high, damping),
        )
        better = damping + excess / rate
        inside = (better > low) & (better < high)
        fallback = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), 1e-3 * high)
        done = (jnp.abs(excess) <= accuracy) | (tries + 1 >= _MOST_TRIES)
        step = step / jnp.maximum(1, (1 + excess) / (1 + accuracy))
        return (
            step,
            damping,
            jnp.where(inside, better, fallback),
            low,
            high,
            tries + 1,
            done,
        )

    first = jnp.where((guess > least) & (guess < most), guess, 1e-2 * most + least)
    start = (fixed.y, first, first, least, most, count(), jnp.asarray(False))
    step, damping, *_ = while_loop(
        lambda carry: ~carry[-1],
        lambda carry: lax.stop_gradient(improve(carry)),
        lax.stop_gradient(start),
    )
    if unrolled:
        # A lane that has finished still gets here, and must not form a NaN derivative.
        usable = jnp.isfinite(damping) & (damping > 0)
        step = modeller.damped(model, jnp.where(usable, damping, 1))[0]
    return step, damping
