"""`Multistart`, in every entry point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox

pytestmark = pytest.mark.usefixtures("quick_compilation")

T = np.linspace(0, 6, 60)


def wave(t, w):
    return jnp.sin(w * t)


def test_a_frequency_and_the_derivative_of_that_minimum():
    def frequency(y):
        solver = ox.Multistart(starts=64)
        fit = ox.curve_fit(wave, T, y, 1.0, bounds=(0.1, 12), solver=solver)
        return fit.value, fit.stats["num_agreeing"]

    both = jax.jit(jax.vmap(jax.value_and_grad(frequency, has_aux=True)))
    (found, agreeing), gradient = both(np.sin(np.outer([7.3, 11], T)))
    assert_allclose(found, [7.3, 11])
    assert ((agreeing > 1) & (agreeing < 32)).all()
    slope = T * np.cos(7.3 * T)
    assert_allclose(gradient[0], slope / (slope @ slope), atol=1e-10)


@pytest.mark.slow
def test_given_starts_with_failures_among_them():
    def tilted(y, tilt):  # NaN beyond 5
        return (y["x"] ** 2 - 1) ** 2 + tilt * y["x"] + 0 * jnp.sqrt(5 - y["x"]), y["x"]

    def least(tilt):
        solver = ox.Multistart(ox.BFGS(), {"x": [9, -2, -0.5, 2]})
        found = ox.minimise(tilted, solver, {"x": 0.9}, tilt, has_aux=True)
        return found.fun, (found.aux, found.stats["num_agreeing"])

    (_, (x, agreeing)), slope = jax.jit(jax.value_and_grad(least, has_aux=True))(0.3)
    assert_allclose([x, slope], np.roots([4, 0, -4, 0.3]).min(), 1e-7)
    assert agreeing == 2


def test_the_start_is_tried_first_for_a_root():
    solver = ox.Multistart(ox.Newton(), 5)
    root = lambda y0: ox.root_find(lambda y, _: y**2 - 4, solver, y0, bounds=(-3, 3))
    assert_allclose(jax.vmap(root)(np.array([1.0, -1.0])).value, [2, -2])


def test_a_fixed_point_and_no_success_at_all():
    solver = ox.Multistart(ox.Newton(), np.array([[0.5, 3.0], [4.0, 1.0]]))
    step = lambda y, shift: (jnp.sqrt(y[0]) + shift, y[1] / 2 + 1)
    solve = lambda shift: ox.fixed_point(step, solver, (-1.0, 0.0), shift, throw=False)
    found = jax.vmap(solve)(np.array([2.0, -1.0]))
    assert found.success.tolist() == [True, False]
    assert_allclose(found[0].value, [4, 2])
    assert found.stats["num_agreeing"][1] == 0 and np.isfinite(found[1].fun).all()


@pytest.mark.parametrize(
    ("starts", "bounds", "message"),
    [
        (16, None, "no unknown has two finite bounds"),
        (16, (0, None), "no unknown has two finite bounds"),
        (0, (0, 1), "positive integer"),
        (np.ones((4, 3)), None, "pytree like `y0`.*leading axis"),
        ({"a": np.ones(3)}, None, "pytree like `y0`.*leading axis"),
    ],
)
def test_mistakes(starts, bounds, message):
    with pytest.raises(ValueError, match=message):
        solver = ox.Multistart(starts=starts)
        ox.least_squares(lambda y, _: y, solver, np.ones(2), bounds=bounds)
