"""The errors of a global fit, with each individual's own parameters eliminated.

An individual's own estimates are `e - G shared`, where `G` regresses the shared columns
of its Jacobian on its own. Two individuals' `e` are independent, so the covariance of
everything follows from that of the shared parameters and a few small blocks each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optsolve._fits.covariance import Covariance, from_jacobian, safe_sqrt
from optsolve._fits.derive import variances
from optsolve._fits.fitted import Errors, differentiable
from optsolve._fits.residuals import LeastSquares
from optsolve._linear.vectors import matmul, norm, normaliser
from optsolve._models.bordered import Blocks, products


class Own(NamedTuple):
    covariance: Float[Array, "individuals k k"]  # of `e`
    coupling: Float[Array, "individuals k s"]  # `G`
    cross: Float[Array, "individuals k s"]  # of `e` with the shared; a sandwich's only

    def variances(
        self, shared: Array, in_own: Float[Array, "individuals m k"], in_shared: Array
    ) -> Float[Array, " m"]:
        """Of functions with these Jacobians, given the shared ones' covariance."""
        through = lambda x: jax.vmap(matmul)(in_own, x.astype(in_own.dtype)).sum(0)
        total = in_shared - through(self.coupling)
        own = jax.vmap(variances)(in_own, self.covariance).sum(0)
        return own + variances(total, shared) + 2 * (through(self.cross) * total).sum(1)


def _times(found: Covariance, x: Float[Array, "n m"]) -> Float[Array, "n m"]:
    return found.units[:, None] * matmul(found.matrix, found.units[:, None] * x)


def _inverse(columns: Array, moves: Array, units: Array | None = None) -> Covariance:
    if len(columns) == 0:
        none = jnp.zeros(0, columns.dtype)
        return Covariance(
            jnp.diag(none), none, none > 0, jnp.int32(0), jnp.asarray(True)
        )
    return from_jacobian(columns, jnp.diag(moves.astype(columns.dtype)), units)


def _eliminated(own: Array, shared: Array, moves: Array) -> tuple[Covariance, Array]:
    found = _inverse(own, moves)
    coupling = _times(found, matmul(own, shared.T))
    # One refinement restores the digits that the normal equations lose.
    left = shared - matmul(coupling.T, own)
    return found, coupling + _times(found, matmul(own, left.T))


def _side_by_side(columns: Float[Array, "individuals s m"]) -> Float[Array, "s all"]:
    count, size, length = columns.shape
    return columns.swapaxes(0, 1).reshape(size, count * length)


class GlobalLeastSquares(LeastSquares):
    blocks: Blocks

    def _jacobian(self, live: list[bool] | None) -> tuple[Array, Array, Array]:
        """Residuals, their columns, and which parameters are not frozen."""
        problem, y, blocks = self.problem, self.y, self.blocks
        if live is None:
            residual, push = problem.function(y)[0], products(problem, y)
        else:
            outputs = differentiable(problem, live)
            residual, push = jax.linearize(lambda y: outputs(y)[0], y)
        moves = jnp.ones(len(y), bool) if problem.box is None else ~problem.box.frozen
        columns = blocks.columns(lambda v: push(jnp.where(moves, v, 0)), y)
        return residual, jnp.where(blocks.spread(moves)[:, :, None], columns, 0), moves

    def errors(self, live: list[bool] | None) -> Errors:
        residual, columns, moves = self._jacobian(live)
        robust, slopes, weights = self.under_loss(residual)
        by_rows = lambda x: x.reshape(len(columns), 1, -1)
        weighted = columns if weights is None else columns * by_rows(weights)
        k, moves = self.blocks.own, self.blocks.split(moves)
        own, coupling = jax.vmap(_eliminated)(
            weighted[:, :k], weighted[:, k:], moves[0]
        )
        reduced = lambda x: (
            x[:, k:] - jax.vmap(matmul)(coupling.swapaxes(1, 2), x[:, :k])
        )
        # What is left of a column is rounding if it is small beside the whole column.
        units = normaliser(norm(_side_by_side(weighted[:, k:])))
        shared = _inverse(_side_by_side(reduced(weighted)), moves[1], units)
        rank, cross = (
            shared.rank + own.rank.sum(dtype=np.int32),
            jnp.zeros_like(coupling),
        )
        variance, unit, known = self.noise_level(robust, rank)
        if self.sandwich:
            scores = columns * by_rows(slopes)
            influence = jax.vmap(_times, (None, 0))(shared, reduced(scores))
            own_influence = jax.vmap(_times)(own, scores[:, :k])
            cross = jax.vmap(matmul)(own_influence, influence.swapaxes(1, 2))
            shared = shared.sandwich(_side_by_side(reduced(scores)))
            own = jax.vmap(Covariance.sandwich)(own, scores[:, :k])
            variance = unit = jnp.ones_like(variance)
        if self.sandwich or not self.absolute_sigma:
            scaled = lambda found: found.scaled(variance, unit, known)
            shared, own = scaled(shared), jax.vmap(scaled)(own)
        return _errors(
            shared, Own(jax.vmap(lambda x: x.dense)(own), coupling, cross), rank
        )


def _errors(shared: Covariance, own: Own, rank: Array) -> Errors:
    def each(covariance: Array, coupling: Array, cross: Array) -> Array:
        added = variances(coupling, shared.dense) - 2 * (cross * coupling).sum(1)
        return safe_sqrt(jnp.maximum(jnp.diagonal(covariance) + added, 0))

    stderr = jnp.concatenate([jax.vmap(each)(*own).ravel(), shared.stderr])
    return Errors(shared.dense, stderr, rank, blocks=tuple(own))
