"""Properties over seeded random problems, each family solved as one batch."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optsolve as ox

COUNT, SIZE = 60, 3


def residual(z, data):
    """A strictly monotone map, with one root; and three rows that make it a fit."""
    matrix, target = data
    return matrix @ z + 0.3 * jnp.tanh(z) - target


def fit_residual(z, data):
    return jnp.concatenate([residual(z, data), 0.5 * (jnp.arcsinh(z) - 0.2)])


def objective(z, data):
    return jnp.sum(jnp.logaddexp(residual(z, data), -residual(z, data))) + z @ z / 4


FAMILIES = {
    "Newton": (ox.root_find, residual),
    "LevenbergMarquardt": (ox.least_squares, fit_residual),
    "Dogleg": (ox.least_squares, fit_residual),
    "BFGS": (ox.minimise, objective),
    "LBFGS": (ox.minimise, objective),
    "TrustRegionNewton": (ox.minimise, objective),
}
pytestmark = [
    pytest.mark.parametrize("name", FAMILIES),
    pytest.mark.parametrize("dtype", [np.float64, np.float32]),
]


def problems(dtype):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(COUNT, SIZE, SIZE))
    matrices = mixing @ mixing.transpose(0, 2, 1) / 3 + 0.3 * np.eye(SIZE)
    targets, starts = 2 * rng.normal(size=(2, COUNT, SIZE))
    return (matrices.astype(dtype), targets.astype(dtype)), starts.astype(dtype)


@cache
def solvers(name):
    entry, fn = FAMILIES[name]

    def solve(data, start, factor, units):
        scaled = lambda y, data: factor * fn(y / units, data)
        solution = entry(
            scaled,
            getattr(ox, name)(),
            start * units,
            data,
            max_steps=1_000,
            throw=False,
        )
        return solution.value / units, solution.success

    return jax.jit(solve), jax.jit(jax.vmap(solve))


def solve_all(name, dtype, factor=1.0, units=1.0):
    factors = np.broadcast_to(factor, COUNT).astype(dtype)
    units = np.broadcast_to(units, (COUNT, SIZE)).astype(dtype)
    return jax.device_get(solvers(name)[1](*problems(dtype), factors, units))


def assert_close(found, expected, dtype):
    allowed = 20 * np.finfo(dtype).eps ** (2 / 3)
    np.testing.assert_allclose(found, expected, allowed, allowed)


@pytest.mark.slow
def test_success_implies_optimality(name, dtype):
    entry, fn = FAMILIES[name]
    cost = lambda z, data: (
        jnp.sum(fn(z, data) ** 2) if entry is ox.least_squares else fn(z, data)
    )
    condition = fn if entry is ox.root_find else jax.grad(cost)
    values, success = solve_all(name, dtype)
    exact = jax.tree.map(np.float64, (values, problems(dtype)[0]))
    jacobians, left = jax.jit(
        jax.vmap(lambda *x: (jax.jacfwd(condition)(*x), condition(*x)))
    )(*exact)
    assert success.all()
    assert_close(
        values, values - np.linalg.solve(jacobians, left[..., None])[..., 0], dtype
    )


@pytest.mark.slow
def test_rescaling_the_function_keeps_the_answer(name, dtype):
    factors = 10 ** np.random.default_rng(1).uniform(-10, 10, COUNT)
    values, success = solve_all(name, dtype, factor=factors)
    assert success.all()
    assert_close(values, solve_all(name, dtype)[0], dtype)


@pytest.mark.slow
def test_changing_units_keeps_the_answer(name, dtype):
    units = 10 ** np.random.default_rng(2).uniform(-6, 6, (COUNT, SIZE))
    values, success = solve_all(name, dtype, units=units)
    assert success.all()
    assert_close(values, solve_all(name, dtype)[0], dtype)


@pytest.mark.slow
def test_vmap_agrees_with_a_loop(name, dtype):
    (matrices, targets), starts = problems(dtype)
    values, success = solve_all(name, dtype)
    for i in range(COUNT):
        alone = solvers(name)[0](
            (matrices[i], targets[i]), starts[i], dtype(1), np.ones(SIZE, dtype)
        )
        assert alone[1] == success[i]
        assert_close(alone[0], values[i], dtype)
