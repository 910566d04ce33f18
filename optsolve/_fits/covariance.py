"""The covariance of fitted parameters: the inverse of the cost's curvature.

Every kind of fit comes through here. It gives the curvature as a Jacobian or as a
Hessian, and says in which directions its parameters are free.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from optsolve._fits.inverse import inverse_gram, inverse_hessian
from optsolve._linear import kernels
from optsolve._linear.qr import rank_tolerance
from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Scalar,
    Vector,
    all_finite,
    epsilon,
    matmul,
    matvec,
    norm,
    normaliser,
)

# Its rows span the directions in which the parameters are free, and the rest are zero.
# `None` stands for the identity, which costs nothing.
Directions = Matrix | None

_MOST_OFF = 0.01  # what an inexact minimum may excuse in a Hessian, beside its diagonal


def safe_sqrt(x: Array) -> Array:
    """With a finite derivative at zero, where frozen parameters and exact fits land."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _both(flags: Bool[Array, " n"]) -> Bool[Array, "n n"]:
    return flags[:, None] & flags[None]


class Covariance(NamedTuple):
    """`matrix * outer(units, units)`, kept apart so that no square overflows."""

    matrix: Matrix
    units: Vector
    identified: Bool[Array, " n"]  # elsewhere the variance is infinite
    rank: Int[Array, ""]
    defined: Flag  # false at a saddle, or if the curvature is not finite

    def scaled(self, variance: Scalar, unit: Scalar, known: Flag) -> "Covariance":
        """Times the noise's variance, which is `variance / unit**2`, if `known`."""
        identified = self.identified & (known | (kernels.diagonal(self.matrix) == 0))
        return self._replace(
            matrix=self.matrix * variance,
            units=self.units / unit,
            identified=identified,
        )

    def sandwich(self, scores: Float[Array, "n m"]) -> "Covariance":
        """White's (1980) estimate, from each observation's gradient of the cost."""
        moves = kernels.diagonal(self.matrix) != 0
        scores = jnp.where(moves[:, None], scores, 0) * self.units[:, None]
        influence = matmul(self.matrix, scores)
        return self._replace(matrix=matmul(influence, influence.T))

    def sandwich_around(self, products: Matrix) -> "Covariance":
        """The same, from the sum of the outer products of those gradients."""
        moves = kernels.diagonal(self.matrix) != 0
        units = self.units[:, None] * self.units[None]
        products = jnp.where(_both(moves), products, 0) * units
        return self._replace(matrix=matmul(matmul(self.matrix, products), self.matrix))

    def of(self, jacobian: Float[Array, "k n"]) -> "Covariance":
        """Of functions with this Jacobian in the parameters, by the delta method."""
        rows = jacobian * self.units[None]
        inverse_units = normaliser(norm(rows))
        rows = rows * inverse_units[:, None]
        return self._replace(
            matrix=matmul(matmul(rows, self.matrix), rows.T),
            units=1 / inverse_units,
            identified=~((jacobian != 0) & ~self.identified[None]).any(1),
        )

    def _reported(self, x: Array, known: Array) -> Array:
        return jnp.where(self.defined, jnp.where(known, x, np.inf), np.nan)

    @property
    def stderr(self) -> Vector:
        variances = jnp.maximum(kernels.diagonal(self.matrix), 0)
        return self._reported(safe_sqrt(variances) * self.units, self.identified)

    @property
    def dense(self) -> Matrix:
        frozen = self.identified & (kernels.diagonal(self.matrix) == 0)
        matrix = self.matrix * (self.units[:, None] * self.units[None])
        return self._reported(matrix, _both(self.identified) | ~_both(~frozen))


def _along(free: Directions, rows: Float[Array, "n m"]) -> Float[Array, "n m"]:
    if free is None:
        return rows
    # The derivative in a frozen parameter is not needed, and may be NaN.
    return matmul(free, jnp.where((free != 0).any(0)[:, None], rows, 0))


def _assembled(
    found: Any, units: Vector, defined: Flag, free: Directions
) -> Covariance:
    rank = found.independent.sum(dtype=np.int32)
    covariance = Covariance(found.matrix, units, found.identified, rank, defined)
    return covariance if free is None else covariance.of(free.T)


def from_jacobian(
    columns: Float[Array, "n m"],
    free: Directions,
    units: Vector | None = None,
    rows: int = 0,
) -> Covariance:
    """`(J^T J)^-1`, from the columns of the residuals' Jacobian.

    Times its `units`, a column's rounding is that of 1. By default so is its length. If
    the columns are those of a factor of `J`, that has so many `rows`.
    """
    columns = _along(free, columns)
    units = normaliser(norm(columns)) if units is None else units
    # A Jacobian carries the rounding of a whole model, not of one operation.
    rounding = rank_tolerance(rows or columns.shape[1], columns.dtype)
    noise = max(rounding, epsilon(columns.dtype) ** 0.75)
    found = inverse_gram(noise, columns * units[:, None])
    return _assembled(found, units, all_finite(columns), free)


def from_hessian(
    hessian: Matrix,
    gradient: Vector,
    y: Vector,
    free: Directions,
    held: Bool[Array, " n"],
    error: Any = 0,
    widths: Vector | None = None,
) -> tuple[Covariance, Flag]:
    """The inverse of the cost's Hessian at `y`, and whether `y` is a saddle.

    `error` is that of each row, beside the diagonal, if it is more than rounding.
    `widths` are those between the bounds.
    """
    hessian = _along(free, _along(free, (hessian + hessian.T) / 2).T)
    gradient = jnp.where(held, 0, _along(free, gradient[:, None])[:, 0])
    units = normaliser(jnp.sqrt(jnp.abs(kernels.diagonal(hessian))))
    # Beside the floor of a curved valley, the valley seems to curve as much as `y` is
    # off, relative to its size.
    size = jnp.maximum(norm((y if free is None else matvec(free, y)) / units), 1)
    off = 8 * norm(gradient * units) / size
    noise = jnp.maximum(
        jnp.clip(off, epsilon(y.dtype) ** 0.75, _MOST_OFF), 2 * error + 0 * units
    )
    # A curvature that changes the cost by less than a half across the bounds.
    slight = jnp.zeros_like(units) if widths is None else jnp.square(units / widths)
    scaled = hessian * units[:, None] * units[None]
    found, saddle = inverse_hessian(scaled, *lax.stop_gradient((noise, slight)), held)
    return _assembled(found, units, all_finite(hessian) & ~saddle, free), saddle
