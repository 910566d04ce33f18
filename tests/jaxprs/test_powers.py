"""Powers of zero: a zero from the data has no slope, and any other keeps JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._jax.powers import with_powers_of_zero
from optsolve._jax.sparsity import detect_pattern


def rewritten(function, *like):
    closed = with_powers_of_zero(jax.make_jaxpr(function)(*like))
    return lambda *xs: jax.extend.core.jaxpr_as_fun(closed)(*xs)[0]


def test_a_power_has_the_slopes_of_jaxs_own():
    x = np.array([0.3, 2.0, 1.0, 7.0, -2.0, -2.0, 0.0, 0.0, 0.0])
    h = np.array([0.5, -1.5, 3.0, 1.0, 3.0, 2.0, 2.0, 3.5, 0.5])
    plain = lambda x, h: (3 * x / (1 + h * h)) ** h
    slopes = lambda f: jax.jit(jax.vmap(jax.grad(f)))(x, h)
    bends = lambda f: jax.jit(jax.vmap(jax.hessian(f, (0, 1))))(x[:4], h[:4])
    assert_allclose(slopes(rewritten(plain, x[0], h[0])), slopes(plain), 1e-13)
    assert_allclose(bends(rewritten(plain, x[0], h[0])), bends(plain), 1e-12)


CURVES = {
    "dose": lambda p, x: 1 / (1 + (x / p[0]) ** p[1]),
    "time": lambda p, x: (p[0] * (jnp.exp(-x) - jnp.exp(-p[0] * x))) ** p[1],
}


@pytest.mark.parametrize("name", CURVES)
def test_a_zero_from_the_data_counts_for_nothing_in_any_mode(name):
    x, p = np.array([0, 0.5, 2]), np.array([[2, 0.7], [2, 1], [2, 1.5]])
    ours = rewritten(lambda p: CURVES[name](p, x).sum(), p[0])
    without = lambda p: CURVES[name](p, x[1:]).sum()

    def derivatives(f):
        first = jax.jacfwd(f), jax.jacrev(f)
        second = [mode(g) for g in first for mode in (jax.jacfwd, jax.jacrev)]
        return jax.jit(jax.vmap(lambda p: [g(p) for g in (*first, *second)]))(p)

    for found, expected in zip(derivatives(ours), derivatives(without), strict=True):
        assert_allclose(found, expected, 1e-12)


def test_a_zero_dose_in_a_hill_curve():
    doses, truth = np.array([0, 0.1, 0.3, 1, 3, 10, 30]), np.array([100, 2, 0.7])
    model = lambda x, p: p[0] / (1 + (x / p[1]) ** p[2])
    data = np.asarray(model(doses, truth))

    def half(y):
        value = ox.curve_fit(model, doses, y, np.array([90.0, 1, 1])).value
        return value[1], value

    (_, value), slope = jax.value_and_grad(half, has_aux=True)(data)
    jacobian = np.vstack([[1, 0, 0], jax.jacfwd(model, 1)(doses[1:], truth)])
    assert_allclose(value, truth, 1e-9)
    assert_allclose(slope, np.linalg.pinv(jacobian)[1], 1e-7)


def test_no_finite_slope_is_made_up():
    fn = lambda y, a: y - jnp.stack([jnp.cos(a**0.5), 1 + a**0.5])
    root = lambda a: ox.root_find(fn, ox.Newton(), np.ones(2), a, throw=False).value
    assert not np.isfinite(jax.jacfwd(root)(0.0)).any()
    # In reverse, the cosine sends back a zero. The true slope is -1/2.
    alone = lambda a: ox.root_find(lambda y, _: y - jnp.cos(a**0.5), ox.Newton(), 0.0)
    assert np.isnan(jax.grad(lambda a: alone(a).value)(0.0))


@pytest.mark.parametrize("solver", [ox.Newton(), ox.LevenbergMarquardt()])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_an_infinite_slope_at_zero_is_no_root(solver, dtype, bounds):
    laws = np.array([[5, 0.8], [3, 0.5], [10, 0.6], [40, 0.3], [2, 0.1]], dtype)
    fn = lambda y, law: law[0] * y ** law[1] - 1
    solve = lambda law: ox.root_find(fn, solver, dtype(1), law, bounds=bounds).value
    expected = laws[:, 0] ** (-1 / laws[:, 1])
    assert_allclose(jax.vmap(solve)(laws), expected, 1e-4)


def test_a_power_keeps_its_sparsity():
    fn = lambda y: (y * jnp.roll(y, 1) / 2) ** 1.5
    closed = with_powers_of_zero(jax.make_jaxpr(fn)(np.ones(50)))
    assert detect_pattern(closed, 0).nnz == 100
