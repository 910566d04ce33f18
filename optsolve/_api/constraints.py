"""Constraints as the user states them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optsolve._api.arrays import as_array, weakly_typed


def as_numbers(given: Any, argument: str) -> Array:
    """A real array. Lists and integers take the precision of whatever they meet."""
    given = as_array(given.todense() if hasattr(given, "todense") else given, argument)
    has_precision = hasattr(given, "dtype")
    try:
        if any(isinstance(x, jax.Array) for x in jax.tree.leaves(given)):
            with jax.numpy_dtype_promotion("standard"):
                array, has_precision = jnp.asarray(given), True
        else:
            array = as_array(np.asarray(given), argument)
    except ValueError as error:
        raise ValueError(f"{argument} must be an array of numbers: {error}") from error
    if jnp.issubdtype(array.dtype, np.complexfloating):
        raise TypeError(f"{argument} must be real, but is complex.")
    if has_precision and jnp.issubdtype(array.dtype, np.floating):
        return jnp.asarray(array)
    return weakly_typed(array, float)
