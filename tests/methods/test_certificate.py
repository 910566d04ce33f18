"""Points where a method comes to rest, and that are no solution."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox

name = lambda x: type(x).__name__
pytestmark = pytest.mark.usefixtures("standard_promotion")
both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@both_precisions
@pytest.mark.parametrize("solver", [ox.BFGS(), ox.LBFGS()], ids=name)
def test_a_maximum_or_a_saddle_is_left(solver, dtype):
    functions = [
        lambda y: jnp.cos(y[0]) + y[1] ** 2,
        lambda y: y[0] ** 2 + (y[1] ** 2 - 1) ** 2,
        lambda y: jnp.cos(y[0] - 3) + jnp.cos(y[1] - 2),
        lambda y: (y[0] * y[1] - 1) ** 2 + (y[0] - y[1]) ** 2,
    ]
    fn = lambda y, k: jax.lax.switch(k, functions, y)
    starts = np.array([[0, 0], [1, 0], [3, 2], [0, 0]], dtype)
    solve = lambda y0, k: ox.minimise(fn, solver, y0, k).fun
    assert_allclose(jax.vmap(solve)(starts, np.arange(4)), [-1, 0, -2, 0], atol=1e-5)


@both_precisions
def test_a_fit_leaves_a_saddle_where_a_column_of_the_jacobian_is_zero(dtype):
    fn = lambda y, _: jnp.stack([y[0] - 1, y[1] ** 2 - 1])
    solution = ox.least_squares(fn, ox.LevenbergMarquardt(), np.zeros(2, dtype))
    assert_allclose(np.abs(solution.value), 1, 1e-4)


@both_precisions
def test_two_parameters_that_run_off_together_are_no_fit(dtype):
    c = np.repeat([0.1, 0.2, 0.4, 0.8, 1.6], 2).astype(dtype)
    model = lambda c, p: p[0] * c / (p[1] + c)

    def fit(bend, noise):
        y = 1.5 * c + bend * c**2 + noise * np.tile([1, -1], 5).astype(dtype)
        start = np.array([5, 0.5], dtype)
        return ox.curve_fit(model, c, y, start, bounds=(0, None), throw=False).success

    lanes = np.array([[0.1, 0.5, 0.02, -0.3], [0.3, 0.01, 0.1, 0.1]], dtype)
    assert jax.vmap(fit)(*lanes).tolist() == [False, False, False, True]


@both_precisions
@pytest.mark.parametrize("solver", [ox.BFGS(), ox.Auto()], ids=name)
def test_separated_classes_are_flagged_however_the_loss_is_written(solver, dtype):
    x, labels = np.array([[-2.0, -1, 1, 2], [0, 0, 1, 1]], dtype)
    forms = [
        lambda a, b, x: jnp.logaddexp(0, a + b * x) - labels * (a + b * x),
        lambda a, b, x: jax.nn.softplus((1 - 2 * labels) * (a + b * x)),
        lambda a, b, x: jnp.logaddexp(0, a + b * x) - labels * a - labels * b * x,
    ]
    loss = lambda w, p: jax.lax.switch(p[0], forms, *w, x + p[1]).sum()
    solve = lambda *p: ox.minimise(loss, solver, np.zeros(2, dtype), p, throw=False)
    shifts = np.repeat([0, 0.4, 3], 3).astype(dtype)
    assert not jax.vmap(solve)(np.tile(np.arange(3), 3), shifts).success.any()


def test_newton_crosses_a_stiff_kink_as_soon_as_plain_newton_does():
    """A backward Euler step of a ball that hits the floor."""

    def residual(z, p):
        y, stiffness, power = p
        depth = jnp.where(z[0] < 0, -z[0], 1)
        force = jnp.where(z[0] < 0, stiffness * depth**power, 0)
        return z - y - 0.01 * jnp.stack([z[1], force - 9.8])

    def plain(*p):
        def step(z, _):
            change = jnp.linalg.solve(jax.jacfwd(residual)(z, p), residual(z, p))
            return z - change, (jnp.abs(change) > 1e-10 * jnp.abs(z)).any()

        z, moved = jax.lax.scan(step, p[0], length=60)
        return z, moved.sum() + 1

    random = np.random.default_rng(0)
    ys = np.vstack([[0.014, -3], random.uniform([0, -9], [0.02, -2], (59, 2))])
    stiffness = np.append(1e6, 10 ** random.uniform(4, 10, 59))
    lanes = ys, stiffness, np.tile([1.0, 1.5, 2.0], 20)
    solve = lambda *p: ox.root_find(residual, ox.Newton(), p[0], p)
    solution, (exact, steps) = jax.vmap(solve)(*lanes), jax.vmap(plain)(*lanes)
    assert_allclose(solution.value[0], [-1.68e-4, -1.4168], 2e-3)
    assert_allclose(solution.value, exact, 1e-8)
    assert (solution.stats["num_steps"] <= 2 * steps + 2).all()


@pytest.mark.parametrize(
    "tag", [lx.positive_semidefinite_tag, lx.lower_triangular_tag, lx.diagonal_tag]
)
def test_a_false_tag_is_flagged(tag):
    def solve(corner):
        matrix = jnp.array([[2.0, corner], [0, 3]])
        operator = lx.MatrixLinearOperator(matrix, tag)
        solution = ox.linear_solve(operator, np.full(2, 3.0), throw=False)
        return solution.value[0], solution.result

    lanes = jax.vmap(jax.value_and_grad(solve, has_aux=True))(np.array([1.0, 0.0]))
    (values, results), slopes = lanes
    assert (results == ox.RESULTS.breakdown).tolist() == [True, False]
    assert_allclose(values[1], 1.5)
    assert_allclose(slopes, [np.nan, -0.5])


@pytest.mark.parametrize(
    ("rows", "solver"), [(2, None), (3, None), (3, lx.SVD()), (2, lx.GMRES(1e-9, 1e-9))]
)
def test_the_state_of_another_operator_gives_no_wrong_answer(rows, solver):
    matrix, vector = np.array([[2.0, 1], [0, 3], [1, 1]])[:rows], np.full(rows, 3.0)
    first = ox.linear_solve(matrix, vector, solver)
    solve = lambda a: ox.linear_solve(a, vector, solver, state=first.state, throw=False)
    same, other = solve(matrix), solve(2 * matrix)
    assert same.success
    assert not other.success or np.allclose(other.value, first.value / 2)
