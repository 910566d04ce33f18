"""Ordinary input just works."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox

LM = ox.LevenbergMarquardt()


@pytest.mark.parametrize("y0", [np.float32(1), 1.0, np.array(1)], ids=type)
def test_single_precision_stays_single(y0):
    def solve(p):
        solution = ox.root_find(lambda y, p: y**2 - p, ox.Newton(), y0, p)
        return solution.value, solution.fun

    (value, fun), slope = jax.value_and_grad(solve, has_aux=True)(np.float32(4))
    assert value.dtype == fun.dtype == slope.dtype == np.float32
    assert_allclose([value, slope], [2, 0.25], 1e-6)


def test_each_leaf_keeps_its_precision():
    def solve(p):
        fn = lambda y, p: (y[0] ** 2 - p.astype(np.float32), y[1] ** 2 - p)
        return ox.root_find(fn, ox.Newton(), (np.float32(1), np.float64(1)), p).value

    value, tangent = jax.jvp(solve, (np.float64(2),), (np.float64(1),))
    assert [x.dtype for x in value + tangent] == [np.float32, np.float64] * 2
    assert_allclose(value + tangent, [2**0.5] * 2 + [8**-0.5] * 2, 1e-6)


def test_half_precision():
    solution = ox.root_find(lambda y, _: y**2 - 4, ox.Newton(), jnp.bfloat16(1))
    assert solution.value.dtype == jnp.bfloat16 and solution.value == 2


def test_a_complex_minimum():
    fn = lambda z, _: jnp.abs(z - (1 + 2j)) ** 2
    assert_allclose(ox.minimise(fn, ox.BFGS(), 0.5 + 0.5j).value, 1 + 2j)


@pytest.mark.slow
def test_a_stock_network_is_fitted():
    network = eqx.nn.MLP("scalar", "scalar", 6, 1, jnp.tanh, key=jax.random.key(0))
    x = np.linspace(-1, 1, 4)
    fitted = ox.least_squares(lambda f, _: jax.vmap(f)(x) - x**2, LM, network).value
    assert fitted.activation is network.activation
    assert_allclose(jax.vmap(fitted)(x), x**2, atol=1e-8)


class Power(eqx.Module):
    base: float
    exponent: int
    counts: jax.Array
    label: str


def test_the_integer_fields_of_a_module_ride_along():
    def solve(p):
        y0 = Power(1.0, 3, jnp.arange(2), "cube")
        return ox.root_find(lambda y, p: y.base**y.exponent - p, ox.Newton(), y0, p)

    value = solve(8.0).value
    assert_allclose(value.base, 2)
    assert type(value.exponent) is int and (value.exponent, value.label) == (3, "cube")
    assert value.counts.tolist() == [0, 1]


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __jax_array__(self):
        return jnp.asarray(self.array)


@pytest.mark.parametrize(
    "y0",
    [[1, 0.5], np.array([1, 0.5]), np.array([1, 1]), Wrapper(np.ones(2))],
    ids=["list", "NumPy", "integers", "wrapper"],
)
def test_plain_starts(y0):
    fn = lambda y, target: jnp.asarray(y) - target
    value = ox.least_squares(fn, LM, y0, np.array([2.5, -1.5])).value
    assert_allclose(value, [2.5, -1.5])
    assert isinstance(value, list) == isinstance(y0, list)


def test_anything_may_be_passed_in_args():
    def solve(p, key):
        def fn(y, args):
            noise = jax.random.uniform(args["key"])
            return args["f"](y) - args["p"] * args["n"].astype(float) - 0 * noise

        args = {"f": jnp.exp, "p": p, "n": jnp.int32(2), "key": key, "name": "text"}
        return ox.root_find(fn, ox.Newton(), 0.0, args, throw=False).value

    keys = jax.random.split(jax.random.key(0), 2)
    found = jax.jit(jax.vmap(jax.grad(solve)))(np.array([2.0, 4.0]), keys)
    assert_allclose(found, [0.5, 0.25])


def test_an_empty_batch():
    solve = lambda p: ox.root_find(lambda y, p: y - p, ox.Newton(), 0.0, p).value
    assert jax.vmap(solve)(jnp.zeros(0)).shape == (0,)
    loss = lambda w: jax.vmap(lambda p: solve(w * p))(jnp.zeros(0)).sum()
    assert jax.jit(jax.grad(loss))(1.0) == 0


def test_an_empty_leaf():
    def solve(p):
        fn = lambda y, p: (y[0], y[1] - p)
        return ox.root_find(fn, ox.Newton(), (jnp.zeros((0, 3)), 0.0), p).value

    value, tangent = jax.jvp(solve, (2.0,), (1.0,))
    assert value[0].shape == (0, 3)
    assert_allclose([value[1], tangent[1]], [2, 1])


def test_no_unknowns():
    for entry in (ox.root_find, ox.fixed_point, ox.least_squares):
        assert entry(lambda y, _: y, ox.Auto(), {}).value == {}
    least = lambda p: ox.minimise(lambda y, p: p**2, ox.Auto(), {}, p).fun
    assert jax.grad(least)(3.0) == 6


def test_a_start_outside_the_bounds_is_moved_inside():
    fn = lambda y, _: jnp.log(y) - 1
    assert_allclose(ox.root_find(fn, ox.Newton(), -5.0, bounds=(0.1, 9)).value, np.e)


@pytest.mark.parametrize(
    ("y0", "given"),
    [
        (np.zeros(2), {"bounds": ([None, -1], [1, None])}),
        (np.zeros(2), {"options": {"lower": -1, "upper": np.ones(2)}}),
        ((0.0, 0.0), {"bounds": (-np.ones(2), [1, None])}),
        ({"a": 0.0, "b": 0.0}, {"bounds": (-1, {"a": 1, "b": None})}),
    ],
)
def test_ways_to_give_bounds(y0, given):
    fn = lambda y, _: jnp.hstack(jax.tree.leaves(y)) - np.array([3.0, -3.0])
    value = ox.least_squares(fn, LM, y0, **given).value
    assert_allclose(np.hstack(jax.tree.leaves(value)), [1, -1])


def test_traced_bounds_that_cross_are_a_result():
    def solve(upper):
        fn = lambda y, _: y - 1
        return ox.least_squares(fn, LM, 0.0, bounds=(0, upper), throw=False).result

    results = jax.vmap(solve)(np.array([2, -1, np.nan]))
    assert (results == ox.RESULTS.bad_bounds).tolist() == [False, True, True]


def test_norms():
    tree = {"a": 3, "b": np.array([4j, 0])}
    found = [norm(tree) for norm in (ox.max_norm, ox.two_norm, ox.rms_norm)]
    assert_allclose(found, [4, 5, 5 / 3**0.5])
    assert not jax.grad(ox.two_norm)(jnp.zeros(2)).any()


def test_a_dict_of_bounds_may_leave_keys_out():
    y0 = {"a": 0.0, "inner": {"b": 0.0, "c": 0.0}}
    fn = lambda y, _: jax.tree.map(lambda x: x - 2, y)
    solution = ox.least_squares(fn, LM, y0, bounds=({"a": 3}, {"inner": {"c": 1}}))
    assert_allclose(jax.tree.leaves(solution.value), [3, 2, 1])
    with pytest.raises(ValueError, match=r"lower bound.*'typo'"):
        ox.least_squares(fn, LM, y0, bounds=({"typo": 3}, None))
