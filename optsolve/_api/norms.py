"""Norms of a pytree, for a solver's `norm` argument."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from optsolve._api.operators import inexact
from optsolve._linear.vectors import divide, dot, largest
from optsolve._problem.layout import Layout


def _magnitudes(tree: PyTree) -> Float[Array, " n"]:
    sizes = jax.tree.map(lambda x: jnp.abs(inexact(x)), tree)
    return Layout.of(sizes).flatten(sizes)


def max_norm(x: PyTree) -> Float[Array, ""]:
    """The largest absolute value in the pytree `x`."""
    return _magnitudes(x).max(initial=0)


def two_norm(x: PyTree) -> Float[Array, ""]:
    """The Euclidean norm of the pytree `x`. Its derivative at zero is zero."""
    sizes = _magnitudes(x)
    unit = largest(sizes)
    scaled = divide(sizes, unit)
    length = unit * jnp.sqrt(jnp.where(unit == 0, 1, dot(scaled, scaled)))
    return jnp.where(jnp.isinf(unit), unit, length)


def rms_norm(x: PyTree) -> Float[Array, ""]:
    """The root mean square of the pytree `x`."""
    return two_norm(x) / max(len(_magnitudes(x)), 1) ** 0.5
