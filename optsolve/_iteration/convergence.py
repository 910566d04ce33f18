"""The stopping rule that every solver shares.

A solve succeeds when its estimated error in `y` is within `atol + rtol * |y|`. Failing
that, it may run out of progress, and then succeeds only if the point passes the same
test at the looser tolerance that rounding can explain. No test compares the function
with an absolute number, so multiplying it by a constant changes no verdict.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.vectors import Flag, Scalar, Vector, dot, largest, tiny
from optsolve._problem.problem import Problem

PROGRESS_TO_ROOT = 1e-3  # the least share of a residual that is worth removing
# A correction is short next to a pole too, but only at a root does a full step cut the
# residual to this share.
ROOT_CUT = 0.7
# Users judge a root by its residual too, so go one step further unless this far inside.
ROOT_MARGIN = 1e-3


class Tolerance(eqx.Module):
    rtol: Any
    atol: Any
    problem: Problem
    norm: Callable[[Any], Scalar] | None = eqx.field(static=True)

    def at(self, y: Vector) -> Vector:
        allowed = self.atol + self.rtol * self.problem.layout.magnitude(y)
        return lax.stop_gradient(allowed + tiny(y.dtype))

    def error(self, correction: Vector, y: Vector) -> Scalar:
        """The size of `correction`, in tolerances."""
        scaled = lax.stop_gradient(correction) / self.at(y)
        if self.norm is None:
            return largest(scaled)
        size = self.norm(self.problem.layout.unflatten(scaled))
        return jnp.asarray(size).astype(y.dtype)

    def rounding(self, y: Vector, extent: Vector) -> Vector:
        """How far rounding alone moves unknowns that have been as large as `extent`."""
        own = self.problem.spacing(y)
        return lax.stop_gradient(4 * own + self.problem.epsilons * extent)

    def borrowed_size(self, extent: Vector) -> Vector:
        """A guess at `loose`'s `others`, for a method without a Jacobian.

        It depends on units, so it is only for an unknown that has none of its own: one
        that began at zero and has moved no further than rounding could take it.
        """
        most = largest(extent)
        unmoved = (self.atol == 0) & (extent <= 64 * self.problem.epsilon * most)
        return jnp.where(unmoved, most, 0)

    def loose(self, y: Vector, extent: Vector, others: Any = 0) -> Vector:
        """What rounding can explain: half the digits, as at a double root.

        An unknown that should be zero is moved by the rounding of the others. `others`
        is their size in its own units.
        """
        epsilons = self.problem.epsilons
        half = 4 * epsilons**0.5 * self.problem.layout.magnitude(y)
        near_zero = (epsilons**0.75 + 16 * epsilons) * extent + 16 * epsilons * others
        return lax.stop_gradient(self.at(y) + half + near_zero)


def corrections_fit(error: Scalar, previous: Scalar) -> Flag:
    """Corrections that shrink by `rate` each step add up to `error / (1 - rate)`."""
    rate = error / previous
    return (rate < 1) & (error <= 1 - jnp.minimum(rate, 0.9))


def faintness(problem: Problem) -> float:
    """A relative change in the objective that may be the function's own noise.

    An adaptive ODE solve, say, is far noisier than rounding. Below this level a step
    is judged by the slopes at its ends, which stay accurate.
    """
    return min(problem.epsilon ** (1 / 3), 1e-4)


def reaches_zero(objective: Scalar, gradient: Vector, within: Vector) -> Flag:
    """Whether a minimum of `|r|^2 / 2` is a root, to an error of `within`.

    At an error `e` from a root, `|r|^2 = gradient . e`. At any other minimum the
    gradient vanishes while `|r|` does not.
    """
    return objective <= 2 * dot(jnp.abs(gradient), within)


def is_flat(problem: Problem, level: Scalar, gradient: Vector, length: Vector) -> Flag:
    """Whether moving any unknown by `length` would change `level` only faintly."""
    change = jnp.abs(gradient) * length
    return (change <= faintness(problem) * jnp.abs(level)).all()


class Sensitivity(NamedTuple):
    """How much each optimality condition moves when `y` moves by one tolerance.

    A method without a Jacobian cannot trust its own step as the error: it is short in
    any direction that the method has not explored. But at an error within tolerance, no
    condition can be larger than this, in whatever units. Two steps are kept, so that
    one chance cancellation does not delay the verdict.
    """

    latest: Float[Array, " m"]
    previous: Float[Array, " m"]

    @classmethod
    def unknown(cls, like: Float[Array, " m"]) -> "Sensitivity":
        return cls(jnp.zeros_like(like), jnp.zeros_like(like))

    def after(self, change: Float[Array, " m"], tolerances: Scalar) -> "Sensitivity":
        moved = jnp.abs(lax.stop_gradient(change)) / jnp.maximum(
            tolerances, tiny(change.dtype)
        )
        return Sensitivity(jnp.where(tolerances > 0, moved, self.latest), self.latest)

    def error(self, condition: Float[Array, " m"]) -> Scalar:
        scale = jnp.maximum(self.latest, self.previous)
        size = jnp.abs(lax.stop_gradient(condition))
        return largest(jnp.where(size == 0, 0, size / scale))


def beyond_rounding(problem: Problem, y: Vector, *differences: Vector) -> list[Vector]:
    """The sizes of differences between numbers like `y`, less what rounding makes.

    A slow iteration's residual changes by one last bit at a time, which is no rate.
    """
    rounding = problem.spacing(y)
    return [jnp.maximum(jnp.abs(x) - rounding, 0) for x in differences]


def probe_point(problem: Problem, y: Vector, downhill: Vector, by: Vector) -> Vector:
    """A point to measure the conditions' sensitivity at, clear of rounding noise."""
    step = jnp.where(downhill < 0, -by, by)
    blocked = problem.project(y + step) == y
    return y + jnp.where(blocked, -step, step)


def explained_by(condition: Array, change: Array) -> Flag:
    """Whether a probe moved every optimality condition by about its own size."""
    return (jnp.abs(condition) <= 2 * jnp.abs(change)).all()


def has_run_away(y: Vector) -> Flag:
    return largest(y) > float(jnp.finfo(y.dtype).max) ** 0.9


def spread_reaches_zero(least: Scalar, most: Scalar) -> Flag:
    """`reaches_zero`, from the values of `|r|^2 / 2` at points within tolerance."""
    return least <= 0.8 * most
