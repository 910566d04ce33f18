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
    amplified: Inexact[Array, " n"],
    solve_transposed: Map,
    multiply_abs: Map,
    multiply: Map | None = None,
) -> Bool[Array, ""]:
    """Whether rounding each entry of `A` could make it singular.

    `amplified` is `x = A^-1 p` for a generic `p`. If `A` is nearly singular, `x` and
    `w = A^-T sign(x)` lie along its null vectors, and `|w| |A| |x| / (w A x)` is the
    reciprocal of the relative change in the entries that closes the gap. That ratio is
    the same however rows and columns are scaled, and `w A x` is just `sum |x|`.

    Elimination also puts rounding errors where `A` has zeros, and so may factorise a
    regular neighbour of a singular matrix. Then `w A x` is not `sum |x|`, which
    `multiply` is given to check.
    """
    left, right = _null_vectors(amplified, solve_transposed)
    size = jnp.abs(right).sum()
    singular = _within_rounding(dot(jnp.abs(left), multiply_abs(jnp.abs(right))), size)
    if multiply is None:
        return singular
    return singular | (jnp.abs(dot(left, multiply(right))) < size / 2)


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
    left, right = _null_vectors(amplified, solve_transposed)
    parts, rest = eqx.partition(operator, eqx.is_inexact_array)
    pull = jax.vjp(lambda parts: eqx.combine(parts, rest).mv(right), parts)[1]
    each = jax.tree.map(lambda a, b: jnp.abs(a * b).sum(), parts, pull(left)[0])
    return _within_rounding(jax.tree.reduce(jnp.add, each), jnp.abs(right).sum())


def _null_vectors(amplified: Array, solve_transposed: Map) -> tuple[Array, Array]:
    unit = normaliser(jnp.abs(amplified).sum()).astype(amplified.dtype)
    return solve_transposed(jnp.sign(amplified).conj()), amplified * unit


def _within_rounding(sensitivity: Array, size: Array) -> Bool[Array, ""]:
    return ~(8 * epsilon(size.dtype) * sensitivity < size)
