"""Functions that state their own derivatives, or have none."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from numpy.testing import assert_allclose

import optsolve as ox

LM = ox.LevenbergMarquardt()
P = np.array([2.0, 5.0])


def _on_host(function, x):
    return jax.pure_callback(function, jax.typeof(x), x, vmap_method="expand_dims")


def _with_vjp(evaluate):
    exp = jax.custom_vjp(lambda x: evaluate(x))
    exp.defvjp(lambda x: (evaluate(x), x), lambda x, g: (g * evaluate(x),))
    return exp


_host_exp = lambda x: _on_host(np.exp, x)
_reverse_only_exp = _with_vjp(_host_exp)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_a_reverse_only_root(derivative):
    fn = lambda y, p: _reverse_only_exp(y) - p
    solve = lambda p: ox.root_find(fn, ox.Newton(), jnp.zeros(2), p).value
    assert_allclose(jax.jit(derivative(solve))(P), np.diag(1 / P))


def _reverse_only_minimum(p):
    fn = lambda y, p: _reverse_only_exp(y).sum() - p @ y
    return ox.minimise(fn, ox.BFGS(), jnp.zeros(2), p)


def test_the_value_of_a_reverse_only_minimum():
    found = jax.jit(jax.grad(lambda p: _reverse_only_minimum(p).fun))(P)
    assert_allclose(found, -np.log(P))


def test_a_missing_second_derivative_is_an_error_that_names_the_fix():
    with pytest.raises(TypeError, match=r"second derivatives.*custom_jvp"):
        jax.jit(jax.grad(lambda p: _reverse_only_minimum(p).value.sum()))(P)


def test_a_custom_vjp_that_can_be_differentiated_again():
    fn = lambda y, p: _with_vjp(jnp.exp)(y).sum() - p @ y
    solve = lambda p: ox.minimise(fn, ox.BFGS(), jnp.zeros(2), p).value
    assert_allclose(jax.jit(jax.jacrev(solve))(P), np.diag(1 / P))


def test_a_custom_vjp_is_respected():
    doubled = jax.custom_vjp(lambda p: p)
    doubled.defvjp(lambda p: (p, None), lambda _, g: (2 * g,))
    solve = lambda p: ox.root_find(lambda y, p: y - doubled(p), LM, 0.0, p).value
    assert_allclose(jax.jit(jax.grad(solve))(1.0), 2)


@pytest.mark.slow
def test_many_unknowns_of_a_reverse_only_fixed_point():
    def total(p):
        fn = lambda y, p: _reverse_only_exp(1 - y) / 2 + p
        return ox.fixed_point(fn, ox.Anderson(), 0 * p, p).value.sum()

    assert_allclose(jax.jit(jax.grad(total))(np.full(3_000, 0.5)), 2 / 3, 1e-6)


@pytest.mark.slow
def test_many_unknowns_of_a_minimum_with_a_custom_vjp():
    def total(p):
        fn = lambda y, p: _with_vjp(jnp.exp)(y).sum() - p @ y
        return ox.minimise(fn, ox.LBFGS(), 0 * p, p).value.sum()

    assert_allclose(jax.jit(jax.grad(total))(np.full(3_000, 2.0)), 0.5, 1e-6)


@pytest.mark.slow
def test_many_parameters_of_a_reverse_only_root():
    def total(p):
        fn = lambda y, p: _reverse_only_exp(y + p.mean(1)) - 1
        return ox.root_find(fn, ox.Newton(), jnp.zeros(100), p).value.sum()

    assert_allclose(jax.jit(jax.grad(total))(np.ones((100, 1_000))), -1e-3)


def test_a_while_loop_is_differentiated_in_reverse():
    def cube(y):
        step = lambda carry: (carry[0] + 1, carry[1] * y)
        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, y))[1]

    solve = lambda p: ox.least_squares(lambda y, p: cube(y) - p, LM, 1.0, p).value
    found = jax.jit(jax.value_and_grad(jax.grad(solve)))(8.0)
    assert_allclose(found, [1 / 12, -1 / 144])


JACOBIANS = {
    "matrix": lambda y, _: jnp.diag(_host_exp(y)),
    "operator": lambda y, _: lx.DiagonalLinearOperator(_host_exp(y)),
    "sparse": lambda y, _: sparse.BCOO(
        (_host_exp(y), np.array([[0, 0], [1, 1]])), shape=(2, 2)
    ),
}


@pytest.mark.parametrize("form", JACOBIANS)
def test_a_given_jacobian_stands_in_for_an_opaque_function(form):
    def solve(p):
        fn, y0 = lambda y, p: _host_exp(y) - p, jnp.zeros(2)
        return ox.root_find(fn, ox.Newton(), y0, p, jacobian=JACOBIANS[form]).value

    assert_allclose(jax.jit(jax.jacrev(solve))(P), np.diag(1 / P))


def test_an_approximate_jacobian_does_not_change_the_derivative():
    def solve(p):
        fn = lambda y, p: jnp.exp(y) - p
        rough = lambda y, _: jnp.diag(1.1 * p)
        return ox.root_find(fn, ox.Newton(), jnp.zeros(2), p, jacobian=rough).value

    assert_allclose(jax.jit(jax.jacrev(solve))(P), np.diag(1 / P), 1e-8)


def test_a_given_gradient_of_a_pytree():
    fn = lambda y, _: _host_exp(y["a"]) - 2 * y["a"] + (y["b"] - 1) ** 2
    gradient = lambda y, _: {"a": _host_exp(y["a"]) - 2, "b": 2 * (y["b"] - 1)}
    value = ox.minimise(fn, ox.BFGS(), {"a": 0.0, "b": 0.0}, jacobian=gradient).value
    assert_allclose([value["a"], value["b"]], [np.log(2), 1])


def test_an_opaque_function_is_refused_with_the_fix():
    fn = lambda y, p: _host_exp(y) - p
    with pytest.raises(TypeError, match=r"cannot be differentiated.*`jacobian=`"):
        ox.root_find(fn, ox.Newton(), 0.0, 2.0)
    solve = lambda p: ox.root_find(fn, ox.Bisection(), 0.0, p, bounds=(0, 1)).value
    with pytest.raises(TypeError, match=r"cannot be differentiated.*custom_jvp"):
        jax.grad(solve)(2.0)
