import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
import scipy.optimize

import optsolve as ox


def test_an_exception_or_a_wrong_answer_fails_only_its_lane(caplog):
    def cube_root(y0, p):
        if p == 2:
            raise RuntimeError("no licence")
        return 1.0 if p == 3 else scipy.optimize.brentq(lambda y: y**3 - p, 0, 9)

    def solve(p):
        solution = ox.root_find(
            lambda y, p: y**3 - p, ox.External(cube_root), 5.0, p, throw=False
        )
        return solution.value, solution.result

    (values, results), slopes = jax.jit(
        jax.vmap(jax.value_and_grad(solve, has_aux=True))
    )(jnp.array([8.0, 2.0, 3.0, 27.0]))
    assert (results == ox.RESULTS.external_error).tolist() == [
        False,
        True,
        False,
        False,
    ]
    assert (results == ox.RESULTS.external_unverified).tolist() == [
        False,
        False,
        True,
        False,
    ]
    np.testing.assert_allclose(values[::3], [2, 3])
    np.testing.assert_allclose(slopes, [1 / 12, np.nan, np.nan, 1 / 27])
    assert "no licence" in caplog.text


@pytest.mark.parametrize("size", [3, 600])
def test_scipy_defaults_pass_and_the_start_does_not(size):
    centre = np.linspace(0, 1, size)
    fn = lambda y, c: jnp.sum(jnp.cosh(y - c))

    def lbfgs(y0, c):
        both = lambda y: (np.sum(np.cosh(y - c) - 1), np.sinh(y - c))
        return scipy.optimize.minimize(both, y0, jac=True, method="L-BFGS-B").x

    solve = lambda c, host: ox.minimise(
        fn, ox.External(host), 2 * jnp.ones(size), c, throw=False
    )
    gradient = jax.grad(lambda c: solve(c, lbfgs).value.sum())(centre)
    np.testing.assert_allclose(gradient, 1, 1e-6)
    assert solve(centre, lambda y0, c: y0).result == ox.RESULTS.external_unverified


def test_an_exact_transport_cost_has_the_envelope_gradient():
    rng = np.random.default_rng(0)
    sources, targets = rng.normal(size=(2, 3, 10))
    weights = np.full(10, 0.1)
    emd = ox.External(lambda plan, cost: ot.emd(weights, weights, cost), verify=False)

    def distance(x, y):
        cost = (x[:, None] - y[None]) ** 2
        return ox.minimise(
            lambda plan, c: jnp.sum(plan * c), emd, jnp.zeros((10, 10)), cost
        ).fun

    ranks = sources.argsort(1).argsort(1)
    partners = np.take_along_axis(np.sort(targets, 1), ranks, 1)
    gradients = jax.jit(jax.vmap(jax.grad(distance)))(sources, targets)
    np.testing.assert_allclose(gradients, 2 * (sources - partners) / 10, atol=1e-12)


@pytest.mark.parametrize("size", [3, 600])
def test_an_answer_on_a_kink_has_no_derivative(size):
    fn = lambda y, c: jnp.sum((y - c) ** 2 / 2 + jnp.abs(y - 1))
    shrink = lambda _, c: 1 + np.sign(c - 1) * np.maximum(np.abs(c - 1) - 1, 0)
    solve = lambda c: ox.minimise(
        fn, ox.External(shrink), np.ones(size), c, throw=False
    )
    centre = np.linspace(0.7, 4, size)
    assert np.isnan(jax.grad(lambda c: solve(c).value.sum())(centre)).all()
