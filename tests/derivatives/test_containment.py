"""A failure is loud where it is used and harmless where it is masked out."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optsolve as ox

XS = np.array([2, -1, np.nan, 4])
_FIRST = np.array([1.0, 0.0])
ALL_BAD = np.array([np.nan, -1, np.nan, -2])


# Each gives `log(w x)`, and fails unless `w x` is positive.
def _root(w, x):
    fn = lambda y, _: jnp.exp(y) - w * x
    solution = ox.root_find(fn, ox.Newton(), 0.0, throw=False)
    return solution.value, solution.success


def _fit(w, x):
    fn = lambda y, _: y - jnp.log(w * x) + np.array([-1.0, 1.0])
    solution = ox.least_squares(fn, ox.LevenbergMarquardt(), 0.0, throw=False)
    return solution.value, solution.success


def _minimum(w, x):
    fn = lambda y, _: ((y - jnp.log(w * x)) ** 2, y)
    solution = ox.minimise(fn, ox.BFGS(), 0.0, has_aux=True, throw=False)
    return solution.aux, solution.success


def _masked(solve):
    def loss(w, x):
        value, success = solve(w, x)
        return jnp.where(success, value, 0)

    return loss


def _total(loss):
    return lambda w, xs: jax.vmap(loss, (None, 0))(w, xs).sum()


@pytest.mark.parametrize("solve", [_root, _fit, _minimum])
def test_masked_failures_add_nothing_to_a_batch(solve):
    gradient = jax.jit(jax.grad(_total(_masked(solve)), (0, 1)))
    shared, own = gradient(1.0, XS)
    assert_allclose(shared, 2)
    assert_allclose(own, [0.5, 0, 0, 0.25])
    shared, own = gradient(1.0, ALL_BAD)
    assert shared == 0 and not own.any()


@pytest.mark.slow
def test_a_masked_failure_has_zero_gradient_alone():
    gradient = jax.jit(jax.grad(_masked(_root)))
    assert_allclose([gradient(1.0, x) for x in XS], [1, 0, 0, 1])
    assert_allclose(jax.jit(jax.vmap(gradient, (None, 0)))(1.0, XS), [1, 0, 0, 1])


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("solve", [_root, _fit])
def test_masked_failures_add_nothing_to_a_hessian(solve, outer):
    hessian = jax.jit(outer(jax.grad(_total(_masked(solve)))))
    assert_allclose(hessian(1.0, XS), -2)
    assert hessian(1.0, ALL_BAD) == 0


def test_masked_failures_in_nested_batches():
    groups = lambda w, xs: jax.vmap(_total(_masked(_root)), (None, 0))(w, xs).sum()
    assert_allclose(jax.jit(jax.grad(groups))(1.0, np.stack([ALL_BAD, XS, XS])), 4)


@pytest.mark.slow
def test_a_batch_of_a_jitted_gradient_is_differentiated_again():
    slope = jax.jit(jax.grad(_masked(_root)))
    assert_allclose(jax.jit(jax.grad(_total(slope)))(1.0, XS), -2)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_an_unmasked_failure_is_nan_in_its_own_lane(derivative):
    def solve(p):
        fn = lambda y, p: (jnp.exp(y[0]) - p, y[1] - y[0])
        return ox.root_find(fn, ox.Newton(), (0.0, 0.0), p, throw=False).value[0]

    found = jax.jit(jax.vmap(derivative(solve)))(np.array([2.0, -1, 4]))
    assert_allclose(found, [0.5, np.nan, 0.25])


def _linear(solver):
    def solve(w, x):
        operator = lx.FunctionLinearOperator(
            lambda v: w * x * v + v[::-1], jax.ShapeDtypeStruct((2,), float)
        )
        solution = ox.linear_solve(operator, w * _FIRST, solver, throw=False)
        return solution.value.sum(), solution.success  # w / (w x + 1)

    return solve


@pytest.mark.parametrize("solver", [None, lx.GMRES(1e-12, 1e-12)], ids=["LU", "GMRES"])
def test_masked_linear_solves(solver):
    loss = _masked(_linear(solver))
    total = jax.grad(_total(loss))
    found = jax.jit(
        lambda xs: (
            *jax.value_and_grad(total)(1.0, xs),
            jax.vmap(jax.grad(loss), (None, 0))(1.0, xs),
            jax.grad(loss)(1.0, xs[2]),
        )
    )
    first, second, each, alone = found(XS)
    assert_allclose([first, second], [1 / 9 + 1 / 25, -4 / 27 - 8 / 125])
    assert_allclose(each, [1 / 9, 0, 0, 1 / 25])
    assert alone == 0
    assert not np.hstack(found(np.array([np.nan, -1, np.inf, 1]))).any()


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_an_unmasked_linear_solve_is_nan_in_its_own_lane(derivative):
    slope = derivative(lambda w, x: _linear(None)(w, x)[0])
    found = jax.jit(jax.vmap(slope, (None, 0)))(1.0, XS)
    assert_allclose(found, [1 / 9, np.nan, np.nan, 1 / 25])


@pytest.mark.slow
def test_shared_weights_are_not_copied_for_each_lane():
    size, lanes = 500, 128

    def loss(weights, x):
        fn = lambda y, _: jnp.tanh(weights @ y + x)
        solution = ox.fixed_point(fn, ox.FixedPointIteration(), 0 * x, throw=False)
        return jnp.where(solution.success, solution.value.sum(), 0)

    shapes = [jax.ShapeDtypeStruct((n, size), float) for n in (size, lanes)]
    compiled = jax.jit(jax.grad(_total(loss))).lower(*shapes).compile()
    one_copy_each = 8 * size * size * lanes
    assert compiled.memory_analysis().temp_size_in_bytes < one_copy_each / 2


def _square_root(p):
    return ox.root_find(lambda y, p: y**2 - p, ox.Newton(), 1.0, p).value


def test_an_error_survives_when_the_value_is_unused():
    gradient = jax.jit(jax.grad(lambda p: (_square_root(p), 2 * p)[1]))
    assert gradient(4.0) == 2
    with pytest.raises(Exception, match="`root_find` ended with"):
        gradient(-1.0).block_until_ready()
        jax.effects_barrier()


def test_an_error_survives_a_compiled_gradient():
    with pytest.raises(Exception, match="`root_find` ended with"):
        jax.jit(jax.grad(_square_root))(-1.0).block_until_ready()


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_error_of_a_batch_says_how_many_which_and_why(wrap):
    ps = np.array([[1, 4, 9], [4, np.nan, -1]])
    message = r"2 of 6 solves failed, the first at index \(1, 1\).*nonfinite_input"
    with pytest.raises(Exception, match=message):
        wrap(jax.vmap(jax.vmap(_square_root)))(ps).block_until_ready()


def test_a_gradient_that_cannot_throw_is_exported():
    loss = lambda w, x: _masked(_root)(w, x) + _masked(_linear(None))(w, x)
    gradient = jax.jit(jax.grad(_total(loss)))
    exported = jax.export.export(gradient)(1.0, XS)
    assert "callback" not in exported.mlir_module()
    assert_allclose(exported.call(1.0, XS), 2 + 1 / 9 + 1 / 25)
    assert_array_equal(exported.call(1.0, np.full(4, np.nan)), 0)
