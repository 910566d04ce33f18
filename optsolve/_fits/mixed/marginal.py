"""One individual's marginal likelihood, with its exact gradient and Hessian.

The cost is `F(u, theta)` at the mode, where the joint density's gradient `g(u, theta)`
vanishes. With `H = dg/du`, the multipliers `l = -H^-1 dF/du` make `F + l . g`
stationary in `u`, so its gradient in `theta` is the cost's. The cost's Hessian is that
function's, along the directions `(du/dtheta, I)` in which the mode follows (Nocedal and
Wright, 12.5). No derivative passes through a solver, which keeps the program short.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from optsolve._api.entry_points import minimise
from optsolve._batching.control import select, while_loop
from optsolve._fits.mixed.subject import Row, Study
from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Scalar,
    Vector,
    all_finite,
    count,
    dot,
    epsilon,
    matmul,
    matvec,
    vecmat,
)
from optsolve._methods.quasi_newton import BFGS
from optsolve._problem.problem import jacobian_rows
from optsolve._xla import once

# A solve that noise stops this many conditional standard deviations from the mode still
# gives the cost to the square of that.
_NEAR_MODE = 0.1
_OTHER_MODE = 0.01  # a joint log density that is higher by this much is another peak's


@dataclasses.dataclass(frozen=True)
class Approximation:
    expected: bool  # whether the expected information stands in for the Hessian
    nodes: int


class Mode(NamedTuple):
    u: Float[Array, " k"]
    root: Matrix  # `root^T root` is the conditional covariance of `u`
    slope: Float[Array, "k n"]  # of `u` in `theta`


class Marginal(NamedTuple):
    cost: Scalar
    score: Vector
    hessian: Float[Array, "n n"]
    mode: Mode
    found: Flag


def inverse_root(matrix: Matrix) -> tuple[Matrix, Scalar]:
    """`R^-T` and `log det R`, for the Cholesky factor; NaN unless positive definite.

    It is unrolled, since the matrix is small and is differentiated twice.
    """
    size, rows, pivots = len(matrix), [], []
    rest = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    for _ in range(size):
        pivots.append(rest[0, 0])
        rows.append(rest[0, -size:] * lax.rsqrt(pivots[-1]))
        rest = rest[1:, 1:] - (rest[1:, :1] / pivots[-1]) * rest[:1, 1:]
    return jnp.stack(rows), jnp.log(jnp.stack(pivots)).sum() / 2


@functools.cache
def _hermite_grid(nodes: int, effects: int) -> tuple[np.ndarray, np.ndarray]:
    """Points for a standard normal, and the logs of their weights over its kernel."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    chosen = np.array(list(itertools.product(range(nodes), repeat=effects)))
    logs = np.log(weights / weights.sum()) + points**2 / 2
    return points[chosen], logs[chosen].sum(1)


def _curvature(
    study: Study, row: Row, expected: bool, u: Vector, theta: Vector
) -> tuple[Scalar, Vector, Matrix]:
    """The joint cost, its gradient in `u`, and its Hessian or expected information."""
    joint = lambda u: study.joint(row, u, theta)
    if not expected:
        both = jax.value_and_grad(lambda u: joint(u)[0])
        (cost, gradient), (_, hessian) = jacobian_rows(both, u)
        return cost, gradient, hessian
    (cost, moments), (gradient, slopes) = jacobian_rows(joint, u)
    # A normal observation has information `1 / sd^2` on its mean and `2 / sd^2` on
    # `sd`.
    weights = np.sqrt([[1], [2]]).astype(u.dtype) / moments[1][None]
    rows = (slopes * weights[None]).reshape(len(u), -1)
    return cost, gradient, matmul(rows, rows.T) + jnp.eye(len(u), dtype=u.dtype)


def _cost(
    study: Study, row: Row, how: Approximation, u: Vector, theta: Vector
) -> tuple[Scalar, tuple[Vector, Matrix]]:
    """`F`, then `g` and the root of the conditional covariance."""
    cost, gradient, curvature = _curvature(study, row, how.expected, u, theta)
    root, log_det = inverse_root(once(curvature))
    if how.nodes > 1:
        points, logs = (x.astype(u.dtype) for x in _hermite_grid(how.nodes, len(u)))
        at = lambda z: study.joint(row, u + vecmat(z, root), theta)[0]
        cost = -jax.nn.logsumexp(logs - jax.vmap(at)(jnp.asarray(points)))
    return cost + log_det, (gradient, root)


def joint_gradient(study: Study, row: Row, u: Vector, theta: Vector) -> Vector:
    return jax.grad(lambda u: study.joint(row, u, theta)[0])(u)


def mode_response(study: Study, row: Row, u: Vector, theta: Vector) -> tuple[Any, ...]:
    """`g`, `H^-1` and `du/dtheta`."""
    both = jax.grad(lambda u, theta: study.joint(row, u, theta)[0], (0, 1))
    (gradient, _), (hessian, cross) = jacobian_rows(lambda u: both(u, theta), u)
    root = inverse_root(hessian)[0]
    inverse = matmul(root.T, root)
    return gradient, inverse, -matmul(inverse, cross)


def expand(
    study: Study, row: Row, how: Approximation, u: Vector, theta: Vector
) -> Marginal:
    """The marginal cost to second order, given the mode `u`."""
    gradient, inverse, slope = mode_response(study, row, u, theta)
    cost = functools.partial(_cost, study, row, how)
    in_u, (_, root) = jax.grad(cost, has_aux=True)(u, theta)
    multipliers = -matvec(inverse, in_u)

    def lagrangian(step: Vector) -> Scalar:
        value, (gradient, _) = cost(u + matvec(slope, step), theta + step)
        return value + dot(multipliers, gradient)

    both = jax.value_and_grad(lagrangian)
    (value, score), (_, hessian) = jacobian_rows(both, jnp.zeros_like(theta))
    decrement = dot(gradient, matvec(inverse, gradient))
    # The multipliers' term is the first correction for what is left of `g`.
    found = (decrement <= _NEAR_MODE**2) & all_finite(value + hessian + score[None])
    result = Marginal(
        value + decrement / 2, score, hessian, Mode(u, root, slope), found
    )
    blank = jax.tree.map(jnp.zeros_like, result)
    prior = blank.mode._replace(root=jnp.eye(len(u), dtype=u.dtype))
    return select(row.observed, result, blank._replace(mode=prior, found=np.True_))


def _shifted(z: Vector, args: tuple) -> Scalar:
    study, row, theta, start, root = args
    return study.joint(row, start + vecmat(z, root), theta)[0]


def find_mode(
    study: Study, row: Row, theta: Vector, start: Vector, root: Matrix, recheck: Flag
) -> Vector:
    """The mode from `start`, in units in which the last mode's peak was round.

    With `recheck` it is also sought from the typical values, in case the individual was
    led onto a lesser peak on the way.
    """
    tolerance = epsilon(theta.dtype) ** 0.5
    solver = BFGS(rtol=tolerance, atol=tolerance)

    def attempt(carry: tuple) -> tuple:
        tries, best, least = carry
        origin = jnp.where(tries == 0, start, 0)
        args = study, row, theta, origin, root
        found = minimise(_shifted, solver, jnp.zeros_like(start), args, throw=False)
        better = (tries == 0) | (found.fun < least - _OTHER_MODE)
        u = jnp.where(better, origin + vecmat(found.value, root), best)
        return tries + 1, u, found.fun

    wanted = lambda carry: row.observed & (carry[0] <= recheck.astype(np.int32))
    first = count(), start, jnp.zeros((), theta.dtype)
    return while_loop(wanted, attempt, first, (study, row, theta))[1]
