"""Gradients through a batch of solves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import optsolve as ox


@pytest.mark.parametrize("used", [0, 1])
def test_one_unknown_of_a_tuple_is_used(used):
    def solve(g):
        fn = lambda y, g: (y[0], y[1] - g)
        return ox.root_find(fn, ox.Newton(), (0.5, 0.5), g).value[used]

    gradient = jax.grad(lambda g: jax.vmap(solve)(g).sum())(jnp.arange(4.0))
    assert_allclose(gradient, np.full(4, used))


def test_a_solve_between_two_layers():
    def equations(g, y, _):
        u, v = y
        return u + v - 1, v + u * jnp.exp(-g)

    def by_solver(g):
        return ox.root_find(eqx.Partial(equations, g), ox.Newton(), (0.5, 0.5)).value[1]

    def loss(layers, xs, middle):
        network = lambda x: layers[1](middle(layers[0](x) + 3))
        return (jax.vmap(network)(xs) ** 2).sum()

    keys = jax.random.split(jax.random.key(0), 3)
    layers = (
        eqx.nn.Linear(3, "scalar", key=keys[0]),
        eqx.nn.Linear("scalar", "scalar", key=keys[1]),
    )
    xs = jax.random.uniform(keys[2], (128, 3))
    gradient = eqx.filter_jit(eqx.filter_grad(loss))
    found = gradient(layers, xs, by_solver)
    exact = gradient(layers, xs, lambda g: 1 / (1 - jnp.exp(g)))
    alone = [gradient(layers, x[None], by_solver) for x in np.asarray(xs)]
    looped = jax.tree.map(lambda *parts: np.sum(parts, 0), *alone)
    for expected in (exact, looped):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-10), found, expected)


@pytest.mark.slow
def test_plain_transformations_return_a_solution():
    def solve(p):
        fn = lambda y, p: (y["root"] ** 2 - p, {"label": "square", "twice": 2 * p})
        y0 = {"root": jnp.ones(()), "activation": jnp.tanh}
        return ox.root_find(fn, ox.Newton(), y0, p, has_aux=True)

    ps = jnp.array([4.0, 9.0])
    assert_allclose(jax.jit(solve)(ps[0]).value["root"], 2)
    scanned = lax.scan(lambda _, p: (None, solve(p)), None, ps)[1]
    for solution in (jax.vmap(solve)(ps), scanned):
        assert_allclose(solution.value["root"], [2, 3])
        assert solution.value["activation"] is jnp.tanh
        assert solution.aux["label"] == "square"
        assert solution.success.all()


def test_a_collective_over_the_mapped_axis():
    def solve(p):
        fn = lambda y, p: y**2 - p / lax.psum(p, "lanes")
        return ox.root_find(fn, ox.Newton(), 1.0, p).value

    loss = lambda ps: jax.vmap(solve, axis_name="lanes")(ps) @ weights
    exact = lambda ps: jnp.sqrt(ps / ps.sum()) @ weights
    weights, ps = np.array([1.0, 2.0, -1.0]), jnp.array([1.0, 40.0, 900.0])
    found = jax.jit(jax.value_and_grad(loss))(ps)
    jax.tree.map(assert_allclose, found, jax.value_and_grad(exact)(ps))


@pytest.mark.slow
def test_a_repeated_eager_call_compiles_nothing():
    fn = lambda y, p: y**2 - p
    compiled = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(event)

    def calls(p):
        root = lambda p: ox.root_find(fn, ox.Newton(), 1.0, p, bounds=(0, 9)).value
        linear = lambda p: ox.linear_solve(p * jnp.eye(2), jnp.ones(2)).value[0]
        for solve in (root, linear):
            solve(p), jax.grad(solve)(p), jax.vmap(solve)(p * jnp.ones(3))

    first, second = jnp.asarray(2.0), jnp.asarray(3.0)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        calls(first)
        assert compiled
        compiled.clear()
        calls(second)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
