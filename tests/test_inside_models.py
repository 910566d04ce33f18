"""Half precision, and what programs written for Optimistix and Lineax expect."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox

pytestmark = pytest.mark.usefixtures("standard_promotion")


def _total(layer, x, solver):
    return ox.fixed_point(layer, solver, jnp.zeros_like(x), x).value.sum()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_matrix_free_gradient_in_half_precision(dtype):
    layer = lambda z, x: jnp.tanh(0.5 * jnp.roll(z, 1) + x)
    x = jnp.linspace(-1, 1, 401).astype(dtype)
    found = jax.jit(jax.grad(lambda x: _total(layer, x, ox.Anderson())))(x)
    unrolled = lambda x: jax.lax.fori_loop(0, 60, lambda _, z: layer(z, x), 0 * x).sum()
    exact = jax.grad(unrolled)(x.astype(float))
    assert_allclose(found.astype(float), exact, 10 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("solver", [ox.Anderson(), ox.FixedPointIteration()])
@pytest.mark.slow
def test_a_product_in_bfloat16_ends_at_its_noise(solver):
    rng = np.random.default_rng(0)
    w = jnp.asarray(rng.normal(0, 0.07, (32, 32)), np.float32)

    def gradients(dtype):
        layer = lambda z, x: jnp.tanh(w.astype(dtype) @ z.astype(dtype) + x)
        return jax.jit(jax.vmap(jax.grad(lambda x: _total(layer, x, solver))))(xs)

    xs = np.float32(rng.normal(size=(50, 32)))
    assert_allclose(gradients(jnp.bfloat16), gradients(np.float32), atol=0.03)


@pytest.mark.parametrize("inside", [False, True])
def test_half_precision_makes_up_no_fixed_point(inside):
    shift = lambda z, _: z.astype(jnp.bfloat16).astype(z.dtype) + 1
    start = jnp.zeros(3, np.float32 if inside else jnp.bfloat16)
    solver = ox.FixedPointIteration()
    assert not ox.fixed_point(shift, solver, start, max_steps=999, throw=False).success


def cubic(y, _):
    return y**3 - 8


def test_a_bracket_may_come_in_either_order():
    options = {"lower": 7.0, "upper": 0.5}
    assert_allclose(ox.root_find(cubic, ox.Bisection(), 1.0, options=options).value, 2)
    with pytest.raises(ValueError, match=r'`options\["lower"\]`.* crossed'):
        ox.root_find(cubic, ox.Newton(), 1.0, options=options)
    with pytest.raises(ValueError, match=r'`options\["jac"\]` must be'):
        ox.root_find(cubic, ox.Newton(), 1.0, options={"jac": "rev"})


def test_the_tangent_in_the_start_is_zero():
    root = lambda y0: ox.root_find(cubic, ox.Newton(), y0).value
    assert eqx.filter_jvp(root, (jnp.array(1.0),), (jnp.array(1.0),))[1] == 0


def test_a_real_leaf_beside_a_complex_one_stays_real():
    operator = lx.DiagonalLinearOperator({"r": jnp.array(2.0), "z": jnp.array(4j)})
    found = ox.linear_solve(operator, {"r": 6.0, "z": 8 + 0j}).value
    assert found == {"r": 3, "z": -2j} and found["r"].dtype == float
    with pytest.raises(TypeError, match="`vector` has a complex leaf"):
        ox.linear_solve(operator, {"r": 6j, "z": 8 + 0j})
