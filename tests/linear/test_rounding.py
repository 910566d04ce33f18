"""Rounding alone must not make a regular system look singular."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import optsolve as ox


def test_a_saturated_unit_is_not_taken_for_a_double_root():
    """Far out, the slope of `tanh` flips between 0 and one rounding error."""

    def total(drive, bias, offset):
        layer = lambda y, _: jnp.stack(
            [jnp.tanh(bias + y[1]) - offset, y[1] / 2 + drive]
        )
        solver, start = ox.FixedPointIteration(1e-2, 1e-2), jnp.zeros(2, np.float32)
        return ox.fixed_point(layer, solver, start, throw=False).value.sum()

    bias = np.linspace(5, 9, 4_000, dtype=np.float32)
    offset = np.arange(len(bias), dtype=np.float32) % 2
    slopes = jax.jit(jax.vmap(jax.grad(total), (None, 0, 0)))
    assert_allclose(slopes(np.float32(0.5), bias, offset), 2, 1e-4)
