"""XLA's copies of one formula can round differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import optsolve


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_residual_of_rounding_errors_spoils_no_derivative(dtype):
    """Unoptimised code fuses a product into its sum in some copies and not others."""
    fn, start = lambda y, p: y * jnp.exp(y) - p, dtype(1)
    solve = lambda p: optsolve.root_find(fn, optsolve.Newton(), start, p, throw=False)
    options = {"xla_backend_optimization_level": 0}
    slope = jax.jit(jax.grad(lambda p: solve(p).value), compiler_options=options)
    points = np.linspace(0.5, 5, 100, dtype=dtype)
    roots = scipy.special.lambertw(points).real
    exact = roots / (points * (1 + roots))
    np.testing.assert_allclose(list(map(slope, points)), exact, 1e-4)
