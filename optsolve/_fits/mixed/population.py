"""The population's parameters, as one vector `theta` without constraints.

It holds the typical values, then the factor `L` of the effects' covariance `L L^T`,
then the noise levels. An individual's effects are `L u`, with standard normal `u`. So
the likelihood is even in each spread, and a spread of zero is an ordinary minimum.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from optsolve._fits.covariance import safe_sqrt
from optsolve._fits.mixed.effects import Random
from optsolve._linear.cholesky import inverse_root
from optsolve._linear.vectors import (
    Matrix,
    Vector,
    all_finite,
    divide,
    epsilon,
    matmul,
)

NOISE_TERMS = {
    "additive": ("additive",),
    "proportional": ("proportional",),
    "combined": ("additive", "proportional"),
}

# A standard deviation is `knee * sinh(v)`. Above the knee that is a logarithm, in which
# the cost is convex and nearly quadratic, and below it zero can be reached. The knee is
# this share of the start.
_KNEE = 0.1


class Parts(NamedTuple):
    typical: Vector
    factor: Float[Array, "k k"]  # lower triangular
    noise: dict[str, Array]  # of either sign


def _weighted_sum(weights: Vector, matrices: np.ndarray) -> Matrix:
    """A scatter would keep the loops around it from being native."""
    return (weights[:, None, None] * matrices.astype(weights.dtype)).sum(0)


class Population(eqx.Module):
    """`L` is `basis` times a triangle, and each noise level is in units of `noise`."""

    basis: Float[Array, "k k"]
    noise: dict[str, Array]
    random: Random = eqx.field(static=True)

    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each spread and each pair stands in the triangle."""
        random, identity = self.random, np.eye(len(self.basis))
        spreads = [np.diag(identity[group].sum(0)) for group in random.estimated]
        pairs = [np.outer(identity[i], identity[j]) for i, j in random.pairs]
        stacked = lambda xs: np.reshape(xs, (len(xs), *identity.shape))
        return stacked(spreads), stacked(pairs)

    def flat(self, parts: Parts) -> Vector:
        """The inverse of `parts`."""
        solve = jax.scipy.linalg.solve_triangular
        triangle = solve(self.basis, parts.factor, lower=True)
        spreads = [triangle[group[0], group[0]] for group in self.random.estimated]
        levels = [parts.noise[name] / x for name, x in self.noise.items()]
        stretched = lambda xs: [jnp.arcsinh(x / _KNEE) for x in xs]
        levels = [jnp.log(levels[0])] if len(levels) == 1 else stretched(levels)
        rest = *stretched(spreads), *(triangle[x] for x in self.random.pairs), *levels
        return jnp.hstack([parts.typical, *rest])

    def parts(self, theta: Vector) -> Parts:
        diagonal, below = self._entries()
        sizes = self.random.size, len(diagonal), len(below), len(self.noise)
        typical, spreads, pairs, levels = lax.split(theta, sizes)
        fixed = (np.eye(len(self.basis)) - diagonal.sum(0)).astype(theta.dtype)
        triangle = fixed + _weighted_sum(_KNEE * jnp.sinh(spreads), diagonal)
        if len(pairs):
            factor = matmul(self.basis, triangle + _weighted_sum(pairs, below))
        else:
            factor = self.basis * triangle
        # Only one of two noise levels can vanish.
        levels = jnp.exp(levels) if len(levels) == 1 else _KNEE * jnp.sinh(levels)
        noise = {name: x * levels[i] for i, (name, x) in enumerate(self.noise.items())}
        return Parts(typical, factor, noise)

    def reported(self, theta: Vector) -> tuple[Vector, Array, dict[str, Array]]:
        """The spreads, the effects' correlation matrix and the noise levels."""
        _, factor, noise = self.parts(theta)
        spread = safe_sqrt(jnp.square(factor).sum(1))
        rows = factor / jnp.where(spread > 0, spread, 1)[:, None]
        correlation = (rows[:, None] * rows[None]).sum(2)
        correlation = jnp.where(np.eye(len(rows), dtype=bool), 1, correlation)
        return spread, correlation, jax.tree.map(jnp.abs, noise)


class KnownPopulation(eqx.Module):
    """One that has been fitted. Its `theta` is the typical values alone."""

    factor: Float[Array, "k k"]
    noise: dict[str, Array]
    random: Random = eqx.field(static=True)

    def parts(self, theta: Vector) -> Parts:
        return Parts(theta, self.factor, self.noise)


def centring(random: Random, information: Matrix) -> Matrix:
    """A unit triangle that mixes the effects of each block, so that the data inform on
    them separately. With a slope in the calendar year, that centres the year."""
    identity = jnp.eye(len(information), dtype=information.dtype)
    if not random.pairs:
        return identity
    tied = np.zeros(identity.shape, bool)
    tied[tuple(zip(*random.pairs, strict=True))] = True
    lengths = jnp.sqrt(jnp.diagonal(information))
    cosines = divide(information, lengths[:, None] * lengths[None])
    ridged = identity * (1 + epsilon(identity.dtype) ** (2 / 3))
    lower = inverse_root(jnp.where(tied | tied.T, cosines, ridged)[::-1, ::-1])[0]
    lower = divide(lower.T[::-1, ::-1], lengths[:, None])
    unit = jnp.where(tied, divide(lower, jnp.diagonal(lower)[None]), identity)
    return jnp.where(all_finite(unit), unit, identity)
