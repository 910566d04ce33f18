"""The implicit derivative: `fun` and `aux`, bounds, precision and singular points."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._jax.jaxprs import all_equations

LM = ox.LevenbergMarquardt()


def test_aux_and_fun_follow_the_root():
    def outputs(p):
        fn = lambda y, p: (y**3 - p, {"square": y**2, "count": jnp.int32(3)})
        solution = ox.root_find(fn, ox.Newton(), 1.0, p, has_aux=True)
        return jnp.array([solution.aux["square"], solution.fun])

    assert_allclose(jax.jit(jax.jacrev(outputs))(8.0), [1 / 3, 0], atol=1e-12)


def test_the_residual_of_a_fit_is_differentiable():
    def residual(data):
        return ox.least_squares(lambda y, data: y - data, LM, 0.0, data).fun

    found = jax.jit(jax.jacrev(residual))(jnp.array([1.0, 2.0, 6.0]))
    assert_allclose(found, 1 / 3 - np.eye(3))


def test_the_value_of_a_minimum_needs_no_linear_solve():
    def least(p):
        fn = lambda y, p: jnp.exp(y) - p * y
        return ox.minimise(fn, ox.BFGS(), 0.0, p).fun

    equations = all_equations(jax.make_jaxpr(jax.grad(least))(3.0).jaxpr)
    assert not any(
        eqn.params["plan"].tangent
        for eqn in equations
        if eqn.primitive.name == "optsolve_linear_solve"
    )
    found = jax.jit(jax.value_and_grad(jax.grad(least)))(3.0)
    assert_allclose(found, [-np.log(3), -1 / 3])


def test_the_value_of_a_flat_minimum_is_differentiable():
    def least(p):
        fn = lambda y, p: (y.sum() - 1) ** 2 + p**2
        return ox.minimise(fn, ox.BFGS(), jnp.zeros(2), p).fun

    assert_allclose(jax.jit(jax.grad(least))(3.0), 6)


def test_a_root_found_by_a_minimiser_has_the_roots_derivative():
    root = lambda p: ox.root_find(lambda y, p: y - p, ox.BFGS(), 0.0, p).value
    assert_allclose(jax.jit(jax.grad(root))(2.0), 1)


@pytest.mark.parametrize("entry", [ox.root_find, ox.least_squares])
def test_single_precision_keeps_its_digits(entry):
    matrix = np.array([[1, 1], [1, 1.001]], np.float32)

    def first(b):
        fn = lambda y, b: matrix @ y - b
        return entry(fn, LM, np.zeros(2, np.float32), b).value[0]

    found = jax.jit(jax.grad(first))(np.array([2, 2.001], np.float32))
    assert found.dtype == np.float32
    assert_allclose(found, [1001, -1000], rtol=1e-3)


@pytest.mark.slow
def test_a_complex_map_that_is_not_holomorphic():
    def solve(p):
        fn = lambda z, p: p.astype(complex) * (3 + 1j) - z.conj() / 2
        return ox.fixed_point(fn, ox.Newton(), 0j, p).value

    parts = lambda p: jnp.array([solve(p).real, solve(p).imag])
    assert_allclose(jax.jit(jax.jacfwd(solve))(1.0), 2 + 2j)
    assert_allclose(jax.jit(jax.jacrev(parts))(1.0), [2, 2])


def test_a_robust_loss_and_its_scale():
    data = np.array([0.0, 0.0, 0.0, 10.0])

    def location(scale):
        fn = lambda y, _: y - data
        return ox.least_squares(fn, LM, 0.0, loss="huber", f_scale=scale).value

    found = jax.jit(jax.value_and_grad(location))(1.5)
    assert_allclose(found, [0.5, 1 / 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("entry", "solver", "reduce"),
    [
        (ox.least_squares, LM, lambda r: r),
        (ox.minimise, ox.BFGS(), lambda r: r @ r),
    ],
    ids=["fit", "minimum"],
)
def test_derivatives_follow_the_active_bounds(entry, solver, reduce):
    seen = []

    def fn(y, c):
        jax.debug.callback(lambda y: seen.append(np.array(y)), y)
        return reduce(y - c)

    def solve(c, lower, upper):
        value = entry(fn, solver, jnp.full(2, 0.9), c, bounds=(lower, upper)).value
        return value, value

    derivatives = jax.jit(jax.jacrev(solve, (0, 1, 2), has_aux=True))
    found, value = derivatives(np.array([-1, 0.5]), np.zeros(2), np.ones(2))
    assert_allclose(value, [0, 0.5], atol=1e-10)
    assert_allclose(found, [np.diag(d) for d in ([0, 1], [1, 0], [0, 0])], atol=1e-12)
    jax.effects_barrier()
    assert np.min(seen) >= 0 and np.max(seen) <= 1


@pytest.mark.parametrize(
    ("entry", "solver", "reduce"),
    [
        (ox.root_find, ox.Newton(), lambda r: r),
        (ox.least_squares, LM, lambda r: r),
        (ox.minimise, ox.BFGS(), lambda r: r @ r),
    ],
    ids=["root", "fit", "minimum"],
)
def test_a_frozen_unknown_acts_as_a_parameter(entry, solver, reduce):
    def solve(x):
        held, p = x
        fn = lambda y, p: reduce(y[:1] * y[1:] - p)
        bounds = jnp.array([held, -np.inf]), jnp.array([held, np.inf])
        return entry(fn, solver, jnp.ones(2), p, bounds=bounds).value

    found = jax.jit(jax.jacrev(solve))(np.array([2.0, 6.0]))
    assert_allclose(found, [[1, 0], [-1.5, 0.5]], atol=1e-8)


def _cube_root(p, y0=0.0, **kwargs):
    return ox.root_find(lambda y, p: y**3 - p, ox.Newton(), y0, p, **kwargs)


def test_a_singular_root_is_found_but_has_no_derivative():
    solution = _cube_root(0.0)
    assert solution.success and solution.value == 0
    with pytest.raises(Exception, match="Jacobian at the solution is singular"):
        jax.grad(lambda p: _cube_root(p).value)(0.0).block_until_ready()


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(
    ("entry", "solver", "fn"),
    [
        (ox.root_find, ox.Newton(), lambda y, p: (y - 1) ** 2 - p),
        (ox.least_squares, LM, lambda y, p: (y - 1) ** 2 - p),
        (ox.minimise, ox.BFGS(), lambda y, p: (y - 1) ** 4 / 4 - p * y),
    ],
    ids=["root", "fit", "minimum"],
)
@pytest.mark.slow
def test_a_degenerate_solution_reached_from_afar(entry, solver, fn, derivative):
    def solve(p, y0):
        solution = entry(fn, solver, y0, p, throw=False)
        return solution.value, solution.success

    ps, starts = np.array([0, 0, 0, 1.0]), np.array([1, 3, 40, 3.0])
    found, success = jax.jit(jax.vmap(derivative(solve, has_aux=True)))(ps, starts)
    assert success.all()
    regular = 1 / 3 if entry is ox.minimise else 1 / 2
    assert_allclose(found, [np.nan, np.nan, np.nan, regular])


def _steady_state(k, **kwargs):
    def rates(y, k):
        flow = -k * y[0] + y[1]
        return jnp.array([flow, -flow])

    return ox.root_find(rates, ox.Newton(), jnp.array([0.5, 0.5]), k, **kwargs).value


def test_a_conserved_quantity_is_named():
    with pytest.raises(Exception, match="conservation law"):
        jax.jit(jax.jacrev(_steady_state))(3.0).block_until_ready()


def test_a_pseudoinverse_is_given_on_request():
    adjoint = ox.ImplicitAdjoint(lx.SVD())
    both = lambda k: jax.jvp(lambda k: _steady_state(k, adjoint=adjoint), (k,), (1.0,))
    (a, _), tangent = jax.jit(both)(3.0)
    assert_allclose(tangent, np.linalg.pinv([[-3, 1], [3, -1]]) @ [a, -a])


def test_a_redundant_parameter_has_no_derivative():
    x = np.linspace(1, 2, 5)

    def fit(slope):
        fn = lambda y, slope: y[0] * y[1] * x - slope * x + np.cos(7 * x) / 10
        solution = ox.least_squares(fn, LM, jnp.array([1, 2.0]), slope, throw=False)
        return solution.value[0]

    assert np.isnan(jax.jit(jax.grad(fit))(3.0))


def test_badly_scaled_is_not_singular():
    def solve(p, units):
        fn = lambda y, p: units[::-1] * (jnp.cumsum((y / units) ** 2) - p)
        return (
            ox.root_find(fn, ox.Newton(), units * np.array([1, 2.0]), p).value / units
        )

    units = np.array([[1, 1], [1e-9, 1e9], [1e12, 1e-3]])
    found = jax.jit(jax.vmap(jax.jacrev(solve), (None, 0)))(np.array([1, 5.0]), units)
    assert_allclose(found, [[[0.5, 0], [-0.25, 0.25]]] * 3, atol=1e-10)


def test_an_iterate_stopped_by_the_step_limit_is_differentiated():
    def solve(p):
        fn = lambda y, p: jnp.tanh(y) / 2 + p
        solver = ox.FixedPointIteration()
        solution = ox.fixed_point(fn, solver, 0.0, p, max_steps=2, throw=False)
        return solution.value, solution

    found, solution = jax.jit(jax.grad(solve, has_aux=True))(0.3)
    assert solution.result == ox.RESULTS.nonlinear_max_steps_reached
    assert_allclose(found, 1 / (1 - 0.5 / np.cosh(solution.value) ** 2))
