"""An individual's most probable effects, by Newton's method.

The mode may lie on a kink, as where a lag ends at a sampling time, and steps from
either side then overshoot. So the search remembers the last point whose gradient its
model did not foresee, and steps to the minimum of the larger of the two parabolas. That
is a bundle method with two cuts (Kiwiel, 1985); on a smooth cost it acts as a line
search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from optsolve._batching.control import select, while_loop
from optsolve._fits.mixed.subject import Subject
from optsolve._jax.fusion import once
from optsolve._linear.cholesky import inverse_root
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Matrix,
    Scalar,
    Vector,
    all_finite,
    count,
    divide,
    dot,
    epsilon,
    length,
    matvec,
    vecmat,
)
from optsolve._problem.problem import jacobian_rows

# Lengths are in conditional standard deviations. The last step is taken unchecked, and
# so leaves about the square of this. Each warm start squares it again.
_LAST_STEP = 0.01
_NEAR_MODE = 0.1  # if noise stops it there, the cost is still good to the square
_MOST_TRIALS = 100
_FIRST_RADIUS, _RESIZE = 2.0, 4.0  # in the population's standard deviations
_LEAST_PIVOT = 0.01  # where the cost is not convex. The prior alone gives 1
_UNFORESEEN = 0.5  # a change in gradient, per length of step
_STALE = 0.1  # of a cut's squared distance: the least that it is taken to lie below
_OTHER_MODE = 0.01  # a joint log density that is higher by this much is another peak's


class _Point(NamedTuple):
    u: Vector
    cost: Scalar  # infinite if anything here is not finite
    gradient: Vector
    root: Matrix  # `root^T root` is the inverse of a convex Hessian
    hessian: Matrix
    cubic: Any


def _point(subject: Subject, theta: Vector, u: Vector) -> _Point:
    subject = subject.near(u, theta)
    both = jax.value_and_grad(lambda u: subject.joint(u, theta)[0])
    (cost, gradient), (_, hessian) = once(jacobian_rows(both, u))
    cost = jnp.where(all_finite(cost + gradient[None] + hessian), cost, np.inf)
    root = once(inverse_root(hessian, _LEAST_PIVOT)[0])
    return _Point(u, cost, gradient, root, hessian, subject.cubic)


class _Plan(NamedTuple):
    step: Vector
    share: Scalar  # of the cut's gradient in it: positive on a kink
    left: Scalar  # how far the mode is


def _surprise(here: _Point, other: _Point) -> tuple[Vector, Scalar, Scalar]:
    """Of `other`'s parabola at `here`: how its gradient differs, and how far it lies
    below. Also the squared distance."""
    away = here.u - other.u
    turn = matvec(here.hessian, away)
    distance = jnp.abs(dot(away, turn))
    below = here.cost - other.cost - dot(other.gradient + turn / 2, away)
    return matvec(here.root, other.gradient + turn - here.gradient), below, distance


def _plan(best: _Point, cut: _Point) -> _Plan:
    slope = matvec(best.root, best.gradient)
    jump, below, distance = _surprise(best, cut)
    usable = jnp.isfinite(below) & all_finite(jump)
    jump = jnp.where(usable, jump, 0)
    below = jnp.where(usable, jnp.maximum(jnp.abs(below), _STALE * distance), 0)
    share = jnp.clip(divide(-dot(jump, slope) - below, dot(jump, jump)), 0, 1)
    slope += share * jump
    left = jnp.sqrt(dot(slope, slope) + 2 * share * below)
    return _Plan(-vecmat(slope, best.root), share, left)


class _Search(NamedTuple):
    best: _Point
    cut: _Point
    plan: _Plan
    trial: Vector
    radius: Scalar
    trials: Int[Array, ""]


def _advance(subject: Subject, theta: Vector, search: _Search) -> _Search:
    old, new = search.best, _point(subject, theta, search.trial)
    rounding = FEW_ROUNDINGS * epsilon(theta.dtype) * jnp.abs(old.cost)
    accepted = (search.trials == 0) | (new.cost < old.cost + rounding)
    best, other = select(accepted, (new, old), (old, new))
    jump, _, distance = _surprise(best, other)
    telling = ~accepted | (dot(jump, jump) > _UNFORESEEN**2 * distance)
    cut = select(telling, other, search.cut)
    plan, taken = once(_plan(best, cut)), length(new.u - old.u)
    radius = jnp.maximum(search.radius, _RESIZE * taken)
    radius = jnp.where(accepted, radius, taken / 2)
    trial = best.u + plan.step / jnp.maximum(length(plan.step) / radius, 1)
    stuck = (best.cost == np.inf) | (trial == best.u).all() | ~(plan.left > _LAST_STEP)
    trials = jnp.where(stuck, _MOST_TRIALS, search.trials + 1)
    return _Search(best, cut, plan, trial, radius, trials)


class Peak(NamedTuple):
    u: Vector  # on a kink, just on the side whose own mode is nearer
    cost: Scalar
    cubic: Any  # of the model there
    settled: Flag


def _climb(subject: Subject, theta: Vector, blank: _Point, start: Vector) -> Peak:
    zero = jnp.zeros((), theta.dtype)
    blank = blank._replace(u=start, cost=zero + np.inf)
    first = _Search(
        blank, blank, _Plan(start, zero, zero), start, zero + _FIRST_RADIUS, count()
    )
    going = lambda search: search.trials < _MOST_TRIALS
    advance = lambda search: _advance(subject, theta, search)
    best, cut, plan, *_ = while_loop(going, advance, first, (subject, theta))
    settled = (plan.left <= _NEAR_MODE) & (best.cost < np.inf)
    side = select(settled & (plan.share > 0.5), cut, best)
    u = side.u + jnp.where(settled & (plan.share == 0), plan.step, 0)
    return Peak(u, best.cost, side.cubic, settled)


def find_mode(subject: Subject, theta: Vector, start: Vector, recheck: Flag) -> Peak:
    """With `recheck` it is also sought from the typical values, in case the individual
    was led onto a lesser peak on the way."""
    shapes = jax.eval_shape(lambda: subject.near(start, theta).cubic)
    cubic = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    square = jnp.zeros(2 * start.shape, start.dtype)
    blank = _Point(start, square[0, 0], square[0], square, square, cubic)

    def attempt(carry: tuple[Array, Peak]) -> tuple[Array, Peak]:
        tries, best = carry
        found = _climb(subject, theta, blank, jnp.where(tries == 0, start, 0))
        better = ~best.settled | (found.cost < best.cost - _OTHER_MODE)
        return tries + 1, select(better, found, best)

    def wanted(carry: tuple[Array, Peak]) -> Flag:
        again = (carry[0] == 1) & (recheck | ~carry[1].settled)
        return (subject.row.count > 0) & ((carry[0] == 0) | again)

    first = count(), Peak(start, blank.cost, cubic, jnp.asarray(subject.row.count == 0))
    return while_loop(wanted, attempt, first, (subject, theta))[1]
