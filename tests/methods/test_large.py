"""Sparse, matrix-free and Jacobian-reusing solves."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.optimize

import optsolve as ox

pytestmark = pytest.mark.usefixtures("standard_promotion")
SIZE = 70


def chain(y, load):
    padded = jnp.pad(y, 1)
    return 3 * y - padded[:-2] - 1.5 * padded[2:] + y**3 - load


def noisy_chain(y, load):
    return jnp.concatenate([chain(y, load), 0.3 * (y[1:] - y[:-1]) - 0.1])


def reference(fn):
    jitted, jacobian = jax.jit(fn), jax.jit(jax.jacfwd(fn))
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    return scipy.optimize.least_squares(
        jitted, np.zeros(SIZE), jacobian, args=(2.0,), **tight
    ).x


@pytest.mark.parametrize(
    ("solver", "jacobian"),
    [
        (ox.Newton(), "auto"),
        (ox.Newton(), ox.Sparse()),
        (ox.Newton(linear_solver=lx.GMRES(1e-12, 1e-12)), "auto"),
        (ox.Newton(linear_solver=lx.BiCGStab(1e-12, 1e-12)), "auto"),
        (ox.Newton(linear_solver=lx.SVD()), "auto"),
        (ox.Broyden(), "auto"),
    ],
)
@pytest.mark.slow
def test_roots(solver, jacobian):
    solution = ox.root_find(chain, solver, jnp.zeros(SIZE), 2.0, jacobian=jacobian)
    np.testing.assert_allclose(solution.value, reference(chain), 1e-9)


@pytest.mark.parametrize(
    ("linear_solver", "jacobian"),
    [
        (None, "auto"),
        (None, ox.Sparse()),
        (lx.LSMR(1e-12, 1e-12), "auto"),
        (lx.Normal(lx.CG(1e-12, 1e-12)), "auto"),
    ],
)
@pytest.mark.slow
def test_fits(linear_solver, jacobian):
    solver = ox.LevenbergMarquardt(linear_solver=linear_solver)
    solution = ox.least_squares(
        noisy_chain, solver, jnp.zeros(SIZE), 2.0, jacobian=jacobian
    )
    np.testing.assert_allclose(solution.value, reference(noisy_chain), 1e-7)


def test_large_jacobians_are_reused():
    stats = ox.root_find(chain, ox.Newton(), jnp.zeros(SIZE), 2.0).stats
    assert stats["num_jacobians"] <= stats["num_steps"] / 2


@pytest.mark.slow
def test_a_preconditioner_that_follows_y_rescues_a_short_krylov_solve():
    stiffness = jnp.logspace(0, 8, 2_000)
    fn = lambda y, _: stiffness * (y**3 + y - 2) + 0.1 * (jnp.roll(y, 1) - 1)
    jacobi = lambda y, _: lx.DiagonalLinearOperator(1 / (stiffness * (3 * y**2 + 1)))
    solver = ox.Newton(linear_solver=lx.GMRES(1e-10, 1e-10, max_steps=4, restart=4))
    solve = lambda options: ox.root_find(
        fn, solver, jnp.zeros(2_000), None, options, max_steps=30, throw=False
    )
    solution = solve({"preconditioner": jacobi})
    assert solution.success
    np.testing.assert_allclose(solution.value, 1, 1e-9)
    assert not solve(None).success


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_anderson_beats_plain_iteration_threefold_on_a_slow_contraction(dtype):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(100, 100)))[0]
    matrix = (basis * np.linspace(0, 0.99, 100) @ basis.T).astype(dtype)
    shift = rng.normal(size=100).astype(dtype)
    exact = np.linalg.solve(np.eye(100) - matrix, shift)
    tolerance, counts = 1e-8 if dtype == np.float64 else 1e-3, []
    for method in (ox.Anderson, ox.FixedPointIteration):
        solver, y0 = method(tolerance, tolerance), jnp.zeros(100, dtype)
        solution = ox.fixed_point(
            lambda y, _: matrix @ y + shift, solver, y0, max_steps=5_000
        )
        np.testing.assert_allclose(solution.value, exact, 2 * tolerance, 2 * tolerance)
        counts.append(solution.stats["num_evaluations"])
    assert 3 * counts[0] <= counts[1]


def test_auto_goes_matrix_free_when_large():
    solution = ox.root_find(chain, ox.Auto(), jnp.zeros(20_000), 2.0)
    assert jnp.abs(solution.fun).max() < 1e-9
