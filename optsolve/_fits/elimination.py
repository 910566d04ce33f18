"""The errors of a global fit, with each individual's own parameters eliminated.

An individual's own estimates are `e - G shared`, where `G` regresses the shared columns
of its Jacobian on its own. Two individuals' `e` are independent, so the covariance of
everything follows from that of the shared parameters and a few small blocks each.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optsolve._fits.covariance import Covariance, from_hessian, from_jacobian, safe_sqrt
from optsolve._fits.derive import variances
from optsolve._fits.fitted import Errors, Fitted, differentiable
from optsolve._fits.individuals import given
from optsolve._fits.information import curvature_of, held_by_bounds, scores_of
from optsolve._fits.residuals import LeastSquares
from optsolve._linear.vectors import matmul, norm, normaliser
from optsolve._models.bordered import Blocks, Columns, products


class Own(NamedTuple):
    covariance: Float[Array, "individuals k k"]  # of `e`
    coupling: Float[Array, "individuals k s"]  # `G`
    cross: Float[Array, "individuals k s"]  # of `e` with the shared; a sandwich's only
    shared: Float[Array, "s s"]  # their covariance. An estimated noise level is last

    def variances(
        self, in_own: Float[Array, "individuals m k"], in_shared: Float[Array, "m _"]
    ) -> Float[Array, " m"]:
        """Of functions with these Jacobians."""
        through = lambda x: jax.vmap(matmul)(in_own, x.astype(in_own.dtype)).sum(0)
        unseen = len(self.shared) - in_shared.shape[1]
        total = jnp.pad(in_shared, [(0, 0), (0, unseen)]) - through(self.coupling)
        own = jax.vmap(variances)(in_own, self.covariance).sum(0)
        across = 2 * (through(self.cross) * total).sum(1)
        return own + variances(total, self.shared) + across


def _times(found: Covariance, x: Float[Array, "n m"]) -> Float[Array, "n m"]:
    return found.units[:, None] * matmul(found.matrix, found.units[:, None] * x)


def _of_nothing(dtype: Any) -> Covariance:
    none = jnp.zeros(0, dtype)
    return Covariance(jnp.diag(none), none, none > 0, jnp.int32(0), jnp.asarray(True))


def _inverse(columns: Array, moves: Array, units: Array | None = None) -> Covariance:
    if len(columns) == 0:
        return _of_nothing(columns.dtype)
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


class _Eliminated(NamedTuple):
    own: Covariance  # with a leading axis
    coupling: Float[Array, "individuals k s"]
    shared: Covariance
    cross: Float[Array, "individuals k s"]

    @property
    def rank(self) -> Array:
        return self.shared.rank + self.own.rank.sum(dtype=np.int32)

    def sandwich(self, scores: Columns) -> "_Eliminated":
        own = scores[:, : self.coupling.shape[1]]
        reduced = _reduced(scores, self.coupling)
        influence = jax.vmap(_times, (None, 0))(self.shared, reduced).swapaxes(1, 2)
        return self._replace(
            own=jax.vmap(Covariance.sandwich)(self.own, own),
            shared=self.shared.sandwich(_side_by_side(reduced)),
            cross=jax.vmap(matmul)(jax.vmap(_times)(self.own, own), influence),
        )

    def errors(self, reported: int, saddle: Any = None) -> Errors:
        """So many of the shared parameters are `reported`."""
        shared = self.shared.dense

        def each(covariance: Array, coupling: Array, cross: Array) -> Array:
            added = variances(coupling, shared) - 2 * (cross * coupling).sum(1)
            return safe_sqrt(jnp.maximum(jnp.diagonal(covariance) + added, 0))

        own = jax.vmap(lambda x: x.dense)(self.own), self.coupling, self.cross
        stderr = [jax.vmap(each)(*own).ravel(), self.shared.stderr[:reported]]
        found = shared[:reported, :reported], jnp.concatenate(stderr)
        return Errors(*found, self.rank, saddle, blocks=(*own, shared))


def _reduced(columns: Columns, coupling: Array) -> Float[Array, "individuals s m"]:
    """What the individuals' own columns leave of the shared ones."""
    own = coupling.shape[1]
    explained = jax.vmap(matmul)(coupling.swapaxes(1, 2), columns[:, :own])
    return columns[:, own:] - explained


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
        # What is left of a column is rounding if it is small beside the whole column.
        units = normaliser(norm(_side_by_side(weighted[:, k:])))
        shared = _inverse(_side_by_side(_reduced(weighted, coupling)), moves[1], units)
        found = _Eliminated(own, coupling, shared, jnp.zeros_like(coupling))
        variance, unit, known = self.noise_level(robust, found.rank)
        if self.sandwich:
            found = found.sandwich(columns * by_rows(slopes))
            variance = unit = jnp.ones_like(variance)
        if self.sandwich or not self.absolute_sigma:
            scaled = lambda x: x.scaled(variance, unit, known)
            own, shared = jax.vmap(scaled)(found.own), scaled(found.shared)
            found = found._replace(own=own, shared=shared)
        return found.errors(len(moves[1]))


class GlobalInformation(Fitted):
    """Its problem is any one individual's, and `y` has a row for each: their own
    parameters, the `reported` shared ones, and any estimated level of the noise."""

    rows: list[Array]
    own: int = eqx.field(static=True)
    reported: int = eqx.field(static=True)
    sandwich: bool = eqx.field(static=True)

    def _inverse(self, part: slice, *found: Array) -> tuple[Covariance, Array]:
        (y, gradient, hessian, error), box = found, self.problem.box
        if not len(y[part]):
            return _of_nothing(y.dtype), jnp.asarray(False)
        held = held_by_bounds(self.problem, y, gradient)[part]
        free = None if box is None else jnp.diag((~box.frozen[part]).astype(y.dtype))
        return from_hessian(
            hessian[part, part], gradient[part], y[part], free, held, error[part]
        )

    def errors(self, live: list[bool] | None) -> Errors:
        own, shared = np.s_[: self.own], np.s_[self.own :]
        live = live and [True] * (len(self.problem.function.params) + len(self.rows))

        def one(row: list[Array], y: Array) -> tuple[Any, ...]:
            problem = given(self.problem, row)
            gradient, hessian, error = curvature_of(problem, y, live)
            inverse, saddle = self._inverse(own, y, gradient, hessian, error)
            coupling = _times(inverse, hessian[own, shared])
            left = hessian.at[shared, shared].add(
                -matmul(hessian[shared, own], coupling)
            )
            scores = scores_of(problem, y, live) if self.sandwich else None
            return inverse, coupling, saddle, scores, (gradient, left, error)

        inverse, coupling, saddles, scores, left = jax.vmap(one)(self.rows, self.y)
        summed = left[0].sum(0), left[1].sum(0), left[2].max(0)
        common, saddle = self._inverse(shared, self.y[0], *summed)
        found = _Eliminated(inverse, coupling, common, jnp.zeros_like(coupling))
        found = found if scores is None else found.sandwich(scores)
        return found.errors(self.reported, saddle | saddles.any())
