"""Tags, linear solvers and structured Jacobians, as a nonlinear solve uses them."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._jax.jaxprs import all_equations

LAPLACIAN = scipy.linalg.toeplitz([-2.0, 1, 0, 0])


@pytest.mark.slow
def test_the_tags_of_a_minimum_reach_the_adjoint():
    def total(a):
        fn = lambda y, a: -y @ LAPLACIAN @ y / 2 - a * y.sum()
        adjoint, tags = ox.ImplicitAdjoint(lx.Tridiagonal()), {lx.tridiagonal_tag}
        solution = ox.minimise(
            fn, ox.BFGS(), jnp.zeros(4), a, adjoint=adjoint, tags=tags
        )
        return solution.value.sum()

    assert_allclose(jax.grad(total)(1.0), 10)


def test_tags_reach_the_solver_of_a_bounded_root():
    solution = ox.root_find(
        lambda y, _: -LAPLACIAN @ y - 1,
        ox.Newton(linear_solver=lx.Cholesky()),
        jnp.zeros(4),
        bounds=(0, 10),
        tags={lx.positive_semidefinite_tag},
    )
    assert_allclose(solution.value, [2, 3, 3, 2])


@pytest.mark.parametrize(
    ("solver", "settings", "message"),
    [
        (lx.SVD(), {"jacobian": ox.Sparse()}, "Leave out one"),
        (
            lx.LSMR(1e-8, 1e-8),
            {"options": {"preconditioner": np.eye(2)}},
            "would ignore",
        ),
    ],
)
def test_no_setting_is_dropped(solver, settings, message):
    with pytest.raises(ValueError, match=message):
        newton = ox.Newton(linear_solver=solver)
        ox.root_find(lambda y, _: y - 1, newton, jnp.zeros(2), **settings)


def _chain(y, load):
    return 3 * y + y**3 - jnp.pad(y[1:], (0, 1)) - 0.5 * jnp.pad(y[:-1], (1, 0)) - load


def _band(y, load):
    ones = jnp.ones_like(y)
    return ox.Banded(jnp.stack([-ones, 3 + 3 * y**2, -0.5 * ones]), 1, 1)


@pytest.mark.parametrize("jacobian", [_band, ox.Sparse()], ids=["given", "detected"])
@pytest.mark.slow
def test_both_passes_use_a_band(jacobian):
    """Far from the ends, `1.5 y + y^3 = load`. A dense Jacobian would be refused."""

    def middle(load):
        start, settings = jnp.zeros(20_000), {"jacobian": jacobian, "throw": False}
        return ox.root_find(_chain, ox.Newton(), start, load, **settings).value[10_000]

    second = jax.jit(lambda x: jax.jvp(jax.value_and_grad(middle), (x,), (1.0,)))
    traced = second.trace(2.5)
    names = {eqn.primitive.name for eqn in all_equations(traced.jaxpr.jaxpr)}
    assert not any("callback" in name for name in names)
    (value, slope), (_, curvature) = traced.lower().compile()(2.5)
    assert_allclose([value, slope, curvature], [1, 1 / 4.5, -6 / 4.5**3], 1e-7)


@pytest.mark.slow
def test_a_fixed_point_with_a_low_rank_jacobian():
    size = 20_000
    fn = lambda y, shift: jnp.cos(y) / 4 + y.mean() / 2 + shift

    def jacobian(y, shift):
        diagonal = lx.DiagonalLinearOperator(-jnp.sin(y) / 4)
        return ox.LowRankUpdate(diagonal, jnp.ones(size), jnp.full(size, 0.5 / size))

    def first(shift):
        start = jnp.linspace(0, 1, size)
        return ox.fixed_point(fn, ox.Newton(), start, shift, jacobian=jacobian).value[0]

    y, slope = jax.jit(jax.value_and_grad(first))(0.3)
    assert_allclose(
        [y / 2 - np.cos(y) / 4, 1 / slope], [0.3, 0.5 + np.sin(y) / 4], 1e-7
    )


@pytest.mark.slow
def test_a_bounded_fit_with_a_banded_jacobian():
    load, start = 4 * np.sin(np.arange(30.0)), np.full(30, 0.1)
    solution = ox.least_squares(
        _chain, ox.LevenbergMarquardt(), start, load, jacobian=_band, bounds=(-0.5, 5)
    )
    settings = {"bounds": (-0.5, 5), "ftol": None, "xtol": 1e-14, "gtol": 1e-14}
    fn = jax.jit(lambda y: _chain(y, load))
    exact = scipy.optimize.least_squares(fn, start, "3-point", **settings).x
    assert_allclose(solution.value, exact, atol=1e-6)
