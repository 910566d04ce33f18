"""Telling a singular matrix from one that is only badly scaled."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact

from optsolve._linear.vectors import dot, epsilon, largest, normaliser

Map = Callable[[Array], Array]

_UNLUCKY_PROBE = 1e4  # how far short of the true growth a probe might fall


def is_singular(
    amplified: Inexact[Array, " n"], solve_transposed: Map, multiply_abs: Map
) -> Bool[Array, ""]:
    """Whether rounding each entry of `A` could make it singular.

    `amplified` is `x = A^-1 p` for a generic `p`. If `A` is nearly singular, `x` and
    `w = A^-T sign(x)` lie along its null vectors, and `|w| |A| |x| / (w A x)` is the
    reciprocal of the relative change in the entries that closes the gap. That ratio is
    the same however rows and columns are scaled, and `w A x` is just `sum |x|`.
    """
    sensitivity = lambda left, right: dot(jnp.abs(left), multiply_abs(jnp.abs(right)))
    return _within_rounding(amplified, solve_transposed, sensitivity)


def is_clearly_regular(amplified: Inexact[Array, " n"]) -> Bool[Array, ""]:
    """Whether `is_singular` need not be asked, for rows and a probe of order one.

    Its `w` is at most about `n` times `x`, unless the probe missed a null vector.
    """
    growth = len(amplified) * largest(amplified)
    return _UNLUCKY_PROBE * epsilon(amplified.dtype) * growth < 1


def is_singular_in_parts(
    amplified: Inexact[Array, " n"], solve_transposed: Map, operator: Any
) -> Bool[Array, ""]:
    """`is_singular`, for the numbers that an operator stores in place of entries."""
    parts, rest = eqx.partition(operator, eqx.is_inexact_array)

    def sensitivity(left: Array, right: Array) -> Array:
        pull = jax.vjp(lambda parts: eqx.combine(parts, rest).mv(right), parts)[1]
        each = jax.tree.map(lambda a, b: jnp.abs(a * b).sum(), parts, pull(left)[0])
        return jax.tree.reduce(jnp.add, each)

    return _within_rounding(amplified, solve_transposed, sensitivity)


def _within_rounding(
    amplified: Array,
    solve_transposed: Map,
    sensitivity: Callable[[Array, Array], Array],
) -> Bool[Array, ""]:
    size = jnp.abs(amplified).sum()
    unit = normaliser(size)
    left = solve_transposed(jnp.sign(amplified).conj())
    change = sensitivity(left, amplified * unit.astype(amplified.dtype))
    return ~(8 * epsilon(size.dtype) * change < size * unit)
