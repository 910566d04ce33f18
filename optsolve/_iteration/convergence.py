"""The verdict. Methods hand in `Evidence`, and only `judge` turns it into a result.

A solve succeeds when its estimated error in `y` is within `atol + rtol * |y|`. Failing
that it may run out of progress, and then succeeds only at the floor that rounding and
the noise of `fn` allow. No test compares `fn` with an absolute number, so multiplying
it by a constant changes no verdict.

The rest of this module weighs each family's measurements into that evidence.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from optsolve._iteration.tolerance import Tolerance
from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    largest,
)
from optsolve._models.model import Linearisation, Model
from optsolve._problem.problem import Problem
from optsolve._solution import RESULTS, RUNNING, SUCCESS, to_code

# The least share of a residual that is worth removing.
PROGRESS_TO_ROOT = 1e-3
# A correction is short next to a pole too, but only at a root does a full step cut the
# residual to this share. At a triple root it is 8/27, and at a pole 1/2 or more of it
# stays however far the step goes.
_ROOT_CUT = 0.7
# Users judge a root by its residual too, so go one step further unless this far inside.
ROOT_MARGIN = 1e-3
# Corrections that shrink more slowly than this are counted as if they shrank this fast.
_SLOWEST_RATE = 0.9
# A step of this many standard errors changes no conclusion drawn from a fit.
_STANDARD_ERRORS = 0.25
# With fewer degrees of freedom than this a standard error is itself in doubt.
_FEW_DEGREES = 16
# An unknown that has grown by this factor, and no longer has any effect, has run off.
_RUN_OFF = 100
# The condition must stand this far above its rounding error to have been seen to fall.
_CLEAR_OF_NOISE = 8
# Values at points within tolerance of a root differ by at least this share of them.
_ROOT_SPREAD = 0.2
# A gradient that one step of the floor's length changes by this many times its size at
# most has met a kink. Where `fn` is smooth, the factor is about `1 / sqrt(epsilon)`.
_KINK = 64
_STALLED = to_code(RESULTS.stalled)
# A success that has no implicit derivative. The driver reports it as any other.
SUCCESS_AT_KINK = np.int32(-3)


class Evidence(NamedTuple):
    """What a method has seen, at its best point so far."""

    error: Any = np.inf  # estimated, in tolerances
    at_floor: Any = False  # whether rounding or noise explains the error that is left
    spurious: Any = False  # whether something other than a solution makes it small
    diverging: Any = False
    exhausted: Any = False  # whether the method has nothing more to try
    failure: Any = _STALLED  # what to call that
    at_kink: Any = False  # whether the gradient jumps here, instead of vanishing

    def typed(self, like: Array) -> "Evidence":
        """With every field an array, as the branches of a `cond` need."""
        dtypes = like.dtype, bool, bool, bool, bool, np.int32, bool
        return Evidence(*map(jnp.asarray, self, dtypes))

    def refusing(self, unusable: Flag, result: RESULTS) -> "Evidence":
        """Where `unusable`, it shows only that the solve has ended with `result`."""
        nothing = Evidence(exhausted=True, failure=to_code(result))
        return Evidence(
            *(jnp.where(unusable, a, b) for a, b in zip(nothing, self, strict=True))
        )


def judge(evidence: Evidence) -> Int[Array, ""]:
    """The result code, or `RUNNING`."""
    close = jnp.logical_or(evidence.error <= 1, evidence.at_floor)
    code = jnp.where(evidence.exhausted, evidence.failure, RUNNING)
    success = jnp.where(evidence.at_kink, SUCCESS_AT_KINK, SUCCESS)
    code = jnp.where(close & jnp.logical_not(evidence.spurious), success, code)
    return jnp.where(evidence.diverging, to_code(RESULTS.nonlinear_divergence), code)


def noise_share(problem: Problem) -> float:
    """A relative change in the objective that may be the function's own noise.

    An adaptive ODE solve, say, is far noisier than rounding. Below this level a step
    is judged by the slopes at its ends, which stay accurate.
    """
    return min(problem.epsilon ** (1 / 3), 1e-4)


def objective_noise(problem: Problem, value: Scalar, first: Scalar) -> Scalar:
    """That change for a minimiser. Using the gain keeps out any added constant."""
    size = jnp.minimum(jnp.abs(value), jnp.abs(first - value))
    return noise_share(problem) * size + MANY_ROUNDINGS * problem.epsilon * jnp.abs(
        value
    )


def is_flat(problem: Problem, size: Scalar, gradient: Vector, lengths: Vector) -> Flag:
    """Whether moving any unknown by its length is noise, in an objective of `size`."""
    return (jnp.abs(gradient) * lengths <= noise_share(problem) * size).all()


def reaches_zero(objective: Scalar, gradient: Vector, within: Vector) -> Flag:
    """Whether a minimum of `|r|^2 / 2` is a root, to an error of `within`.

    At an error `e` from a root, `|r|^2 = gradient . e`. At any other minimum the
    gradient vanishes while `|r|` does not.
    """
    return objective <= 2 * dot(jnp.abs(gradient), within)


def spread_reaches_zero(least: Scalar, most: Scalar) -> Flag:
    """`reaches_zero`, from the values of `|r|^2 / 2` at points within tolerance."""
    return least <= (1 - _ROOT_SPREAD) * most


def overflows_soon(x: Array) -> Flag:
    return largest(x) > float(jnp.finfo(x.dtype).max) ** 0.9


def is_long(problem: Problem, step: Vector, size: Vector) -> Flag:
    """Whether no rounding error could make such a step, even at a triple root."""
    return largest(step) > problem.epsilon ** (1 / 3) * largest(size)


class Travel(NamedTuple):
    """Tells a solution from a place that is only too far out for any change to show.

    Near a solution the optimality condition falls, from its size at the last long step
    to its rounding level. On the way to an asymptote, or down an endless slope, the
    steps are still long when rounding swallows it.
    """

    pull: Scalar  # the condition at the last long step, per relative change in `y`
    peak: Scalar  # the most that it has been
    reach: Scalar  # the size of `y` after the first long step
    still_moving: Flag  # whether the last step was long

    @classmethod
    def begin(cls, y: Vector) -> "Travel":
        zero = jnp.zeros((), y.dtype)
        return cls(zero + jnp.inf, zero, zero + jnp.inf, jnp.asarray(False))

    def after(
        self,
        problem: Problem,
        step: Vector,
        condition: Vector,
        size: Vector,
        is_gradient: bool,
    ) -> "Travel":
        """`condition`, a gradient or fixed-point residual, is from before `step`."""
        long = is_long(problem, step, size)
        if is_gradient:
            pull = jnp.abs(dot(condition, step / largest(step))) * largest(size)
        else:
            pull = largest(condition) / largest(size)
        peak = jnp.where(long & is_gradient, jnp.maximum(self.peak, pull), self.peak)
        moving = jnp.where(largest(step) == 0, self.still_moving, long)
        reach = jnp.where(long, jnp.minimum(self.reach, largest(size)), self.reach)
        return Travel(jnp.where(long, pull, self.pull), peak, reach, moving)

    def went_far(self, problem: Problem, y: Vector) -> Flag:
        """Whether the first steps are now below the rounding floor."""
        return largest(y) * problem.epsilon**0.5 > self.reach

    def met_kink(self, size: Scalar, stretch: Scalar, resolution: Scalar) -> Flag:
        """From the sizes of a scaled gradient, its change over a probe, and `y`."""
        fell = _KINK * size * resolution < self.pull
        return (_KINK * size > stretch) & ~(fell & jnp.isfinite(self.pull))

    def ran_away(self, problem: Problem, y0: Vector, y: Vector, rounding: Any) -> Flag:
        """`rounding` is the condition's at `y`, in the units of `pull`."""
        # A gradient that stops dead may have cancelled, at the size that it once had.
        cancelled = jnp.where(self.still_moving, problem.epsilon * self.peak, 0)
        swallowed = self.pull < _CLEAR_OF_NOISE * jnp.maximum(rounding, cancelled)
        # Or it may have underflowed, in the reciprocal of a square.
        underflowed = self.went_far(problem, y) & overflows_soon(y * y)
        return (jnp.abs(y) > 2 * jnp.abs(y0)).any() & (swallowed | underflowed)


def remaining_error(previous: Scalar, latest: Scalar) -> Scalar:
    """Corrections that keep shrinking at this rate add up to `latest / (1 - rate)`."""
    gap = jnp.maximum(previous - latest, (1 - _SLOWEST_RATE) * previous)
    error = latest * jnp.where(jnp.isinf(previous), 1, previous / gap)
    return jnp.where(latest < previous, error, jnp.inf)


def descent_error(
    errors: tuple[Scalar, Scalar], value: Scalar, slope: Scalar
) -> Scalar:
    """The later of two errors. A minimum of zero gets the extra step of a root."""
    previous, latest = errors
    cautious = jnp.clip(previous, latest, latest / ROOT_MARGIN)
    return jnp.where(-slope > jnp.abs(value), cautious, latest)


def newton_error(
    model: Model,
    here: Linearisation,
    before: Linearisation,
    errors: tuple[Scalar, Scalar],
    full: Flag,
) -> Scalar:
    """The error at `here`, from the sizes of the last two Newton corrections.

    `full` says whether the step between them was undamped.
    """
    previous, latest = errors
    error = remaining_error(previous, latest)
    if model.problem.seeks_zero and model.of_residuals:
        cut = here.merit < _ROOT_CUT * before.merit
        cut = cut if before.noise is None else cut | (before.noise >= 1)
        clear = (latest <= ROOT_MARGIN) | (previous <= 1)
        error = jnp.where(full & cut & clear & here.consistent, error, jnp.inf)
    return jnp.where(here.solved, 0, error)


class Past(NamedTuple):
    """What a trust region remembers for its verdict."""

    first_merit: Scalar
    typical: Vector  # the largest that each unknown has been
    longest: Vector  # and each column of the Jacobian


def _is_root(
    model: Model, here: Linearisation, within: Vector, first_merit: Any
) -> Flag:
    problem = model.problem
    if not model.of_residuals:
        return reaches_zero(
            here.merit, problem.projected(here.y, here.gradient), within
        )
    # A short correction alone is also seen next to a pole.
    fell = here.merit <= problem.epsilon**0.5 * first_merit + dot(here.lengths, within)
    return (jnp.abs(here.newton) <= within).all() & here.consistent & fell


def _standard_errors(problem: Problem, decrement: Scalar) -> Scalar:
    """A Gauss-Newton step lowers `|r|^2` by the square of this, times `|r|^2 / dof`."""
    dof = max(problem.outputs - problem.size, _FEW_DEGREES)
    return jnp.sqrt(jnp.maximum(decrement, 0) * dof)


def is_unimportant(problem: Problem, decrement: Scalar) -> Flag:
    """Whether a step that removes this share of `|r|^2` changes no conclusion."""
    return _standard_errors(problem, decrement) <= _STANDARD_ERRORS


def kink_matters(problem: Problem, decrement: Scalar) -> Flag:
    """Whether it holds a fit back further than the small kinks of an ODE solve do."""
    return _standard_errors(problem, decrement) > _STANDARD_ERRORS**2


def _is_stationary(model: Model, here: Linearisation, past: Past) -> Flag:
    """Whether the noise of `fn` explains why no more progress is possible."""
    problem, size = model.problem, jnp.abs(here.merit)
    gradient = problem.projected(here.y, here.gradient)
    if not model.of_residuals:
        size = jnp.minimum(size, jnp.abs(past.first_merit - here.merit))
        lengths = jnp.maximum(jnp.abs(here.y), jnp.sqrt(size) / here.data.scale)
        return is_flat(problem, size, gradient, lengths) & jnp.isfinite(here.decrement)
    lengths = jnp.maximum(jnp.abs(here.y), divide(size, past.longest))
    unimportant = is_unimportant(problem, here.decrement - here.noise)
    return is_flat(problem, size, gradient, lengths) | unimportant


def _ran_off(model: Model, here: Linearisation, past: Past, y0: Vector) -> Flag:
    """Whether an unknown has left for a plateau, as a rate may."""
    size, problem = jnp.abs(here.y), model.problem
    if model.of_residuals:
        start = jnp.where(y0 == 0, divide(past.first_merit, past.longest), jnp.abs(y0))
        useless = here.lengths * size <= problem.epsilon * here.merit
        lost = (size > _RUN_OFF * start) & useless & (past.longest > 0) & ~here.solved
    else:  # it was on the plateau when an earlier stage handed it over
        start = jnp.where(largest(y0) > 0, largest(y0), 1)
        lost = (size * problem.epsilon > start) & (past.longest == 0)
    free = problem.free(here.y, here.gradient)
    return (lost if free is None else lost & free).any()


def is_extreme(model: Model, here: Linearisation) -> Flag:
    """Whether `y` or the objective nears overflow, or a step leads to an underflow."""
    if not model.of_residuals:
        return overflows_soon(here.y) | overflows_soon(jnp.minimum(here.merit, 0))
    outward = is_long(model.problem, here.newton, here.y) & (
        dot(here.newton, here.y) > 0
    )
    return (overflows_soon(here.y) | here.underflowing) & outward


def weigh_linearisation(
    model: Model,
    here: Linearisation,
    past: Past,
    tolerance: Tolerance,
    y0: Vector,
    seen: Evidence,
) -> Evidence:
    """`seen`, for a trust region that has converged or can go no further."""
    problem, here = model.problem, lax.stop_gradient(here)
    lengths = here.lengths if problem.seeks_zero else past.longest
    others = divide(largest(lengths * past.typical), lengths)
    floor = tolerance.floor(here.y, past.typical, others)
    diverging, spurious = seen.diverging | is_extreme(model, here), here.constant
    if problem.seeks_zero:
        at_floor = _is_root(model, here, floor, past.first_merit)
        spurious |= not model.of_residuals and ~at_floor
    else:
        short = (jnp.abs(here.newton) <= floor).all()
        at_floor = short | _is_stationary(model, here, past)
        diverging |= _ran_off(model, here, past, y0)
    singular = (here.constant | ~all_finite(here.newton)) & (seen.failure == _STALLED)
    return seen._replace(
        at_floor=seen.at_floor | seen.exhausted & at_floor,
        spurious=spurious & ~here.solved,
        diverging=diverging,
        failure=jnp.where(singular, to_code(RESULTS.singular), seen.failure),
    )


def is_explained(condition: Array, change: Array) -> Flag:
    """Whether one probe moved every optimality condition by about its own size."""
    return (jnp.abs(condition) <= 2 * jnp.abs(change)).all()
