"""Adjoints that form no dense Jacobian."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox

GMRES, CG = lx.GMRES(1e-10, 1e-10), lx.CG(1e-10, 1e-10)
SIZE = 3_000
P = np.random.default_rng(0).uniform(1, 2, SIZE)


def _gradient_in_linear_memory(loss, p):
    compiled = jax.jit(jax.grad(loss)).lower(p).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 300 * p.nbytes
    return compiled(p)


def test_a_large_fixed_point():
    def total(p):
        fn = lambda y, p: jnp.roll(y, 1) / 2 + p
        return ox.fixed_point(fn, ox.FixedPointIteration(), 0 * p, p).value.sum()

    assert_allclose(_gradient_in_linear_memory(total, np.linspace(1, 2, 20_000)), 2)


def _residual(y, p):
    miss = y**2 - p
    return 3 * miss + jnp.roll(miss, 1)


def _tall_residual(y, p):
    return _residual(y, p + 0.1), _residual(y, p - 0.1)


def _scaling(p):
    """A preconditioner that depends on the unknowns and on a traced value."""
    return {"preconditioner": lambda y, _: lx.DiagonalLinearOperator(1 / (y + p))}


# Each has the solution `sqrt(p)`.
SOLVES = {
    "sparse root": lambda y0, p: ox.root_find(
        _residual, ox.Newton(), y0, p, jacobian=ox.Sparse()
    ),
    "sparse fit": lambda y0, p: ox.least_squares(
        _tall_residual, ox.LevenbergMarquardt(), y0, p, jacobian=ox.Sparse()
    ),
    "Krylov root": lambda y0, p: ox.root_find(
        _residual, ox.Newton(linear_solver=GMRES), y0, p, _scaling(p)
    ),
    "Krylov fit": lambda y0, p: ox.least_squares(
        _tall_residual, ox.LevenbergMarquardt(linear_solver=CG), y0, p, _scaling(p)
    ),
    "LBFGS": lambda y0, p: ox.minimise(
        lambda y, p: (_residual(y, p) ** 2).sum(), ox.LBFGS(), y0, p
    ),
}


@pytest.mark.parametrize("name", SOLVES)
@pytest.mark.slow
def test_the_adjoint_follows_the_forward_solver(name):
    # An absolute tolerance would take zero for the answer to so small a cotangent.
    loss = lambda p: 1e-20 * SOLVES[name](jnp.ones(SIZE), p).value.sum()
    assert_allclose(_gradient_in_linear_memory(loss, P), 0.5e-20 / np.sqrt(P), 1e-6)


@pytest.mark.parametrize("name", ["sparse root", "Krylov root"])
@pytest.mark.slow
def test_second_derivatives(name):
    total = lambda s: SOLVES[name](jnp.ones(30), s * P[:30]).value.sum()
    found = jax.jit(jax.grad(jax.grad(total)))(1.0)
    assert_allclose(found, -np.sqrt(P[:30]).sum() / 4, 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"jacobian": ox.Sparse()},
        {"adjoint": ox.ImplicitAdjoint(CG)},
        {"adjoint": ox.ImplicitAdjoint(lx.LU())},
    ],
    ids=["sparse", "Krylov", "requested"],
)
@pytest.mark.slow
def test_active_bounds(settings):
    def total(p, upper):
        fn = lambda y, p: (y**2 - p - 0.1, y**2 - p + 0.1)
        solver, bounds = ox.LevenbergMarquardt(), (0, upper)
        y0 = jnp.ones(30)
        return ox.least_squares(
            fn, solver, y0, p, bounds=bounds, **settings
        ).value.sum()

    p = P[:30]
    in_p, in_upper = jax.jit(jax.grad(total, (0, 1)))(p, 1.2)
    assert_allclose(in_p, np.where(p < 1.44, 0.5 / np.sqrt(p), 0), 1e-6)
    assert_allclose(in_upper, np.sum(p > 1.44))


@pytest.mark.parametrize(
    "settings",
    [{"jacobian": ox.Sparse()}, {"adjoint": ox.ImplicitAdjoint(GMRES)}],
    ids=["sparse", "Krylov"],
)
def test_singular_jacobians_are_flagged(settings):
    def first(p, y0):
        fn = lambda y, p: (y - 1) ** 2 - p
        solution = ox.root_find(fn, ox.Newton(), y0, p, throw=False, **settings)
        return solution.value[0], solution.success

    ps = np.array([[0, 1, 4], [0, 1, 4], [0, 0, 0], [1, 1, 4.0]])
    starts = np.array([[1, 2, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3.0]])
    found, success = jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(ps, starts)
    assert success.all()
    assert_allclose(found[:, 0], [np.nan, np.nan, np.nan, 0.5])


def test_a_dense_jacobian_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match=r"over the limit.*Sparse"):
        ox.root_find(lambda y, _: y**2 - 2, ox.Newton(), np.ones(20_000))
