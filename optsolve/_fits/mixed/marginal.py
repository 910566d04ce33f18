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
from jaxtyping import Array, Float, Int

from optsolve._batching.control import select
from optsolve._fits.covariance import safe_sqrt
from optsolve._fits.mixed.subject import Subject
from optsolve._jax.fusion import once
from optsolve._linear.cholesky import inverse_root
from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Scalar,
    Vector,
    all_finite,
    count,
    dot,
    matmul,
    matvec,
    vecmat,
)
from optsolve._problem.problem import jacobian_rows


@dataclasses.dataclass(frozen=True)
class Approximation:
    expected: bool  # whether the expected information stands in for the Hessian
    nodes: int


class Terms(NamedTuple):
    """What adds up over the individuals."""

    cost: Scalar
    gradient: Vector
    hessian: Float[Array, "n n"]
    products: Float[Array, "n n"]  # of each one's gradient with itself
    individuals: Int[Array, ""]  # that have any
    observations: Int[Array, ""]
    failures: Int[Array, ""]


class Mode(NamedTuple):
    u: Float[Array, " k"]
    slope: Float[Array, "k n"]  # of `u` in `theta`
    effects: Float[Array, " k"]
    stderr: Float[Array, " k"]  # of those, given the population


class Marginal(NamedTuple):
    terms: Terms
    mode: Mode


@functools.cache
def _hermite_grid(nodes: int, effects: int) -> tuple[np.ndarray, np.ndarray]:
    """Points for a standard normal, and the logs of their weights over its kernel."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    chosen = np.array(list(itertools.product(range(nodes), repeat=effects)))
    logs = np.log(weights / weights.sum()) + points**2 / 2
    return points[chosen], logs[chosen].sum(1)


def _curvature(
    subject: Subject, expected: bool, u: Vector, theta: Vector
) -> tuple[Scalar, Vector, Matrix]:
    """The joint cost, its gradient in `u`, and its Hessian or expected information."""
    joint = lambda u: subject.joint(u, theta)
    if not expected:
        both = jax.value_and_grad(lambda u: joint(u)[0])
        (cost, gradient), (_, hessian) = jacobian_rows(both, u)
        return cost, gradient, hessian
    (cost, moments), (gradient, slopes) = jacobian_rows(joint, u)
    weights = subject.row.observed.weights(*moments)[1:]
    in_mean, in_sd = (
        w[None] * x[:, None] for w, x in zip(weights, slopes, strict=True)
    )
    rows = (in_mean + in_sd).reshape(len(u), -1)
    return cost, gradient, matmul(rows, rows.T) + jnp.eye(len(u), dtype=u.dtype)


def _cost(
    subject: Subject, how: Approximation, u: Vector, theta: Vector
) -> tuple[Scalar, tuple[Vector, Matrix]]:
    """`F`, then `g` and the root of the conditional covariance."""
    cost, gradient, curvature = _curvature(subject, how.expected, u, theta)
    root, log_det = inverse_root(once(curvature))
    if how.nodes > 1:  # the nodes are too far off for a cubic
        points, logs = (x.astype(u.dtype) for x in _hermite_grid(how.nodes, len(u)))
        exact = subject._replace(cubic=None)
        at = lambda z: exact.joint(u + vecmat(z, root), theta)[0]
        cost = -jax.nn.logsumexp(logs - jax.vmap(at)(jnp.asarray(points)))
    return cost + log_det, (gradient, root)


def _mode_response(subject: Subject, u: Vector, theta: Vector) -> tuple[Any, ...]:
    """`g`, `H^-1` and `du/dtheta`."""
    both = jax.grad(lambda u, theta: subject.joint(u, theta)[0], (0, 1))
    (gradient, _), (hessian, cross) = jacobian_rows(lambda u: both(u, theta), u)
    root = inverse_root(hessian)[0]
    inverse = matmul(root.T, root)
    return gradient, inverse, -matmul(inverse, cross)


def mode_inverse(subject: Subject, u: Vector, theta: Vector) -> Matrix:
    return _mode_response(subject, u, theta)[1]


def following(subject: Subject, inverse: Matrix, u: Vector, theta: Vector) -> Vector:
    """The mode `u`, with the tangent that keeps it one. `inverse` is `H^-1` there."""
    gradient = jax.grad(lambda u: subject.joint(u, theta)[0])(u)
    return u - matvec(inverse, gradient - lax.stop_gradient(gradient))


def conditional(
    subject: Subject, how: Approximation, u: Vector, theta: Vector
) -> tuple[Scalar, Matrix]:
    """The marginal cost, and a `root` whose `root^T root` is the covariance of the
    effects, given the observations."""
    cost, (_, root) = _cost(subject, how, u, theta)
    return cost, matmul(root, subject.population.parts(theta).factor.T)


def expand(
    subject: Subject, how: Approximation, u: Vector, theta: Vector, settled: Flag
) -> Marginal:
    """The marginal cost to second order, given the mode `u`.

    Beside a kink, it is that of the smooth cost on the side where `u` is.
    """
    gradient, inverse, slope = _mode_response(subject, u, theta)
    cost = functools.partial(_cost, subject, how)
    in_u, (_, root) = jax.grad(cost, has_aux=True)(u, theta)
    multipliers = -matvec(inverse, in_u)

    def lagrangian(step: Vector) -> Scalar:
        value, (gradient, _) = cost(u + matvec(slope, step), theta + step)
        return value + dot(multipliers, gradient)

    both = jax.value_and_grad(lagrangian)
    (value, score), (_, hessian) = jacobian_rows(both, jnp.zeros_like(theta))
    decrement = dot(gradient, matvec(inverse, gradient))
    found = settled & all_finite(value + hessian + score[None])
    # The multipliers' term is the first correction for what is left of `g`.
    sums = value + decrement / 2, score, hessian, score[:, None] * score[None]
    terms = Terms(*sums, count(1), subject.row.count, (~found).astype(np.int32))
    factor, seen = subject.population.parts(theta).factor, subject.row.count > 0
    root = jnp.where(seen, root, jnp.eye(len(u), dtype=u.dtype))
    stderr = safe_sqrt(jnp.square(matmul(root, factor.T)).sum(0))
    own = terms, u, slope, matvec(factor, u)
    terms, u, slope, effects = select(seen, own, jax.tree.map(jnp.zeros_like, own))
    return Marginal(terms, Mode(u, slope, effects, stderr))
