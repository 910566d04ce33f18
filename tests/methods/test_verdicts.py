"""Success means solved, and failure has a name."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.optimize

import optsolve as ox

SCALES = np.logspace(-12, 12, 9)
FITTERS = [
    ox.LevenbergMarquardt(),
    ox.Dogleg(),
    ox.GaussNewton(),
    ox.BFGS(),
    ox.LBFGS(),
]
MINIMISERS = [ox.BFGS(), ox.LBFGS(), ox.TrustRegionNewton(), ox.NonlinearCG()]
name = lambda x: type(x).__name__


def rosenbrock(y, _):
    return jnp.sum(100 * (y[1:] - y[:-1] ** 2) ** 2 + (1 - y[:-1]) ** 2)


def one_of(functions):
    """`fn(y, k)` is the k-th function, so that they share one compilation."""
    return lambda y, k: jax.lax.switch(k, functions, y)


@pytest.mark.parametrize("solver", FITTERS, ids=name)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_a_fit_ignores_the_size_of_its_residuals(solver, dtype):
    t = np.linspace(0, 4, 9, dtype=dtype)
    residual = lambda y, s: s * (y[0] * jnp.exp(-y[1] * t) - 3 * jnp.exp(-0.7 * t))
    fit = lambda s: ox.least_squares(residual, solver, jnp.ones(2, dtype), s).value
    values = jax.vmap(fit)(SCALES.astype(dtype))
    np.testing.assert_allclose(
        values / np.array([[3, 0.7]]).astype(dtype),
        1,
        10 * np.finfo(dtype).eps ** (2 / 3),
    )


@pytest.mark.parametrize("solver", [*MINIMISERS, ox.NelderMead()], ids=name)
@pytest.mark.slow
def test_a_minimum_ignores_the_size_of_its_objective(solver):
    objective = lambda y, s: s * jnp.sum((y - 2) ** 2)
    solve = lambda s: ox.minimise(objective, solver, jnp.zeros(2), s).value
    np.testing.assert_allclose(jax.vmap(solve)(SCALES), 2, 1e-7)


@pytest.mark.parametrize(
    "solver", [*FITTERS, ox.TrustRegionNewton(), ox.Auto()], ids=name
)
@pytest.mark.slow
def test_unknowns_fifteen_orders_apart(solver):
    x, truth = np.geomspace(1e-10, 1e-7, 12), np.array([1e6, 1e-9])
    model = lambda p: p[0] * x / (p[1] + x)
    solution = ox.least_squares(lambda p, _: model(p) - model(truth), solver, 3 * truth)
    np.testing.assert_allclose(solution.value, truth, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "square", "solver"),
    [(np.float64, 2e12, ox.Newton()), (np.float32, 2000.0, ox.Newton(1e-10, 1e-10))],
)
def test_a_root_reached_to_rounding_is_a_success(dtype, square, solver):
    solution = ox.root_find(lambda y, _: y**2 - square, solver, jnp.ones((), dtype))
    assert solution.stats["num_steps"] < 60
    np.testing.assert_allclose(solution.value, square**0.5, 1e-6)


@pytest.mark.parametrize("solver", [ox.Newton(), ox.LevenbergMarquardt()], ids=name)
def test_a_root_with_a_singular_jacobian(solver):
    fn = lambda y, _: jnp.stack([y[0] ** 2 - 4, (y[1] - 3) ** 2])
    solve = lambda y0: ox.root_find(fn, solver, y0).value
    values = jax.vmap(solve)(jnp.array([[1.0, 3], [2, 3], [1, 1]]))
    np.testing.assert_allclose(values, [[2, 3]] * 3, 1e-9)


def test_newton_from_poor_starts():
    fn = lambda y, _: (
        y[1] - 2 * y[0] - np.log(3),
        jnp.exp(y[0]) + 2 * jnp.exp(y[1]) - 7,
    )
    value = ox.root_find(fn, ox.Newton(), (-8.0, -8.0)).value
    np.testing.assert_allclose(value, [0, np.log(3)], atol=1e-10)


# Function, start, and its root or the results that may name the failure.
SCALAR_ROOTS = [
    (jnp.arctan, 2.0, 0.0),
    (jnp.log, 10.0, 1.0),
    (lambda y: y**3, 1.0, 0.0),
    (lambda y: y**2 - 2 * y + 1, 3.0, 1.0),
    (lambda y: jnp.exp(y) - 1 - 1e-12, 0.0, 1e-12),
    (lambda y: y**2 - 1, 1e20, 1.0),
    (lambda y: y - 1, 1e-8, 1.0),
    (lambda y: 1 / y - 1, 1e-12, 1.0),  # the first correction is tiny, next to a pole
    (lambda y: jnp.sqrt(y) + 1, 1.0, {"stalled", "nonfinite"}),
    (lambda y: jnp.abs(y) + 1, 0.3, {"stalled", "singular"}),
    (lambda y: y + jnp.where(y > 0, 0.5, -0.5), 2.0, {"stalled"}),
    (lambda y: jnp.tanh(y) - 2, 0.5, {"stalled", "singular"}),
    (lambda y: (y - 1) ** 2 + 1e-10, 3.0, {"stalled", "singular"}),
    (jnp.exp, -650.0, {"nonlinear_divergence"}),
    (jnp.log, -1.0, {"nonfinite_input"}),
    (jnp.sin, np.nan, {"nonfinite_input"}),
    (lambda y: 1 + 0 * y, 1.0, {"singular"}),
]


@pytest.mark.parametrize(
    "solver",
    [ox.Newton(), ox.Newton(1e-8, 1e-8), ox.Broyden(), ox.LevenbergMarquardt()],
    ids=name,
)
def test_awkward_scalar_equations(solver):
    fn = one_of([f for f, _, _ in SCALAR_ROOTS])
    for k, (_, y0, expected) in enumerate(SCALAR_ROOTS):
        solution = ox.root_find(
            fn, solver, np.float64(y0), np.int32(k), max_steps=400, throw=False
        )
        if isinstance(expected, set):
            named = [solution.result == getattr(ox.RESULTS, x) for x in expected]
            assert any(named), (k, solution)
        else:
            assert solution.success, (k, solution)
            allowed = solver.atol or 1e-15
            np.testing.assert_allclose(
                solution.value, expected, 1e-7, allowed, err_msg=str(k)
            )


SCALAR_MINIMA = [
    (lambda y: y**4, 1.0, 0.0),
    (lambda y: 1e8 + (y - 2) ** 2, 0.5, 2.0),  # values alone resolve only 1e-4
    (lambda y: y**2 - 2 * y + 1, 3.0, 1.0),
    (lambda y: y - jnp.log(y), 30.0, 1.0),  # long steps leave the domain
    (lambda y: jnp.cosh(y - 1), 40.0, 1.0),
    (lambda y: (y - 1) ** 2, 1.0, 1.0),
    (lambda y: (y - 1e6) ** 2, 1e-6, 1e6),
    (lambda y: -y, 1.0, None),
    (lambda y: -(y**2), 1.0, None),
    (lambda y: jnp.sqrt(y), 1.0, None),
]


@pytest.mark.parametrize("solver", MINIMISERS, ids=name)
def test_awkward_scalar_minima(solver):
    fn = one_of([f for f, _, _ in SCALAR_MINIMA])
    for k, (_, y0, expected) in enumerate(SCALAR_MINIMA):
        solution = ox.minimise(
            fn, solver, np.float64(y0), np.int32(k), max_steps=1_000, throw=False
        )
        if expected is None and k == len(SCALAR_MINIMA) - 1:
            assert not solution.success or solution.value < 1e-20, solution
        elif expected is None:
            assert solution.result == ox.RESULTS.nonlinear_divergence, (k, solution)
            assert solution.stats["num_steps"] < 200, (k, solution)
        else:
            assert solution.success, (k, solution)
            np.testing.assert_allclose(
                solution.value, expected, 1e-9, 1e-12, err_msg=str(k)
            )


@pytest.mark.parametrize("solver", [ox.BFGS(), ox.LBFGS()], ids=name)
def test_rosenbrock_takes_few_evaluations(solver):
    solution = ox.minimise(rosenbrock, solver, jnp.array([-1.2, 1]))
    np.testing.assert_allclose(solution.value, 1, 1e-9)
    assert solution.stats["num_evaluations"] < 70


def test_the_exact_hessian_leaves_a_saddle():
    fn = lambda y, _: y[0] ** 2 + (y[1] ** 2 - 1) ** 2
    value = ox.minimise(fn, ox.TrustRegionNewton(), jnp.array([1.0, 0])).value
    np.testing.assert_allclose(jnp.abs(value), [0, 1], atol=1e-9)


@pytest.mark.parametrize(
    "solver", [ox.LevenbergMarquardt(), ox.BFGS(), ox.Newton()], ids=name
)
def test_a_wrong_jacobian_is_not_a_success(solver):
    fn, wrong = lambda y, _: y - 2, lambda y, _: -jnp.eye(2)
    entry = ox.root_find if isinstance(solver, ox.Newton) else ox.least_squares
    solution = entry(fn, solver, jnp.ones(2), jacobian=wrong, throw=False)
    assert solution.result == ox.RESULTS.stalled


def test_a_fit_started_on_a_plateau_is_not_a_success():
    t = np.linspace(0, 1, 5)
    fn = lambda p, _: p[0] * jnp.exp(-((t - p[1]) ** 2)) - 1
    solution = ox.least_squares(
        fn, ox.LevenbergMarquardt(), jnp.array([1.0, 100]), throw=False
    )
    assert solution.result == ox.RESULTS.singular


@pytest.mark.parametrize("size", [2, 14])
def test_a_fit_with_redundant_parameters_succeeds(size):
    rng = np.random.default_rng(0)
    x, data = rng.normal(size=(30, size - 1)), rng.normal(size=30)
    fn = lambda p, _: x @ p[1:].at[0].multiply(p[0]) - data
    solution = ox.least_squares(fn, ox.LevenbergMarquardt(), jnp.ones(size))
    best = np.linalg.lstsq(x, data)[0]
    np.testing.assert_allclose(solution.fun, x @ best - data, atol=1e-9)
    assert solution.stats["num_steps"] < 30


def test_a_fit_whose_jacobian_is_singular_at_the_minimum():
    def freudenstein_roth(y, _):
        a, b = y
        return -13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b

    value = ox.least_squares(
        freudenstein_roth, ox.LevenbergMarquardt(), (15.0, -2.0)
    ).value
    np.testing.assert_allclose(value, [11.412779, -0.896805], 1e-6)


def test_full_steps_escape_a_false_minimum_that_stops_damped_ones():
    fn = lambda y, _: y**3 - 2 * y + 2 + 0.1 * jnp.sin(y)
    assert not ox.root_find(fn, ox.Dogleg(), 1.2, throw=False).success
    solve = lambda y0: ox.root_find(fn, ox.Auto(), y0)
    solution = jax.vmap(solve)(jnp.array([1.2, -2.0]))
    exact = scipy.optimize.brentq(lambda y: float(fn(y, None)), -3, -1)
    np.testing.assert_allclose(solution.value, exact, 1e-9)
    assert solution.stats["num_steps"][1] < 8


def test_per_leaf_tolerance_and_norm():
    fn = lambda y, _: {"a": y["a"] ** 2, "b": y["b"] ** 2}
    y0 = {"a": 1.0, "b": 1.0}
    loose = ox.root_find(fn, ox.Newton(0, {"a": 1e-2, "b": 1e-2}), y0)
    tight = ox.root_find(fn, ox.Newton(0, {"a": 1e-2, "b": 1e-6}, ox.rms_norm), y0)
    assert 1e-4 < loose.value["b"] <= 1e-2
    assert 1e-8 < tight.value["b"] <= 1.5e-6


BOUNDED = [
    ox.LevenbergMarquardt(),
    ox.LevenbergMarquardt(linear_solver=lx.CG(1e-12, 1e-12)),
    ox.Dogleg(),
    ox.GaussNewton(),
    *MINIMISERS,
]


@pytest.mark.parametrize("solver", BOUNDED, ids=name)
@pytest.mark.slow
def test_bounded_fits_match_scipy(solver, standard_promotion):
    rng = np.random.default_rng(1)
    mixing = np.eye(6) + 0.6 * rng.normal(size=(6, 6))
    matrices, targets = (
        rng.normal(size=(20, 10, 6)) @ mixing,
        2 * rng.normal(size=(20, 10)),
    )

    def residual(y, args):
        outside = jnp.any((y < -0.3) | (y > 0.5))
        return jnp.where(outside, jnp.nan, args[0] @ y - args[1])

    solve = lambda *args: (
        ox.least_squares(
            residual, solver, jnp.zeros(6), args, bounds=(-0.3, 0.5), max_steps=2_000
        ).value
    )
    expected = [
        scipy.optimize.lsq_linear(a, b, (-0.3, 0.5), "bvls").x
        for a, b in zip(matrices, targets, strict=True)
    ]
    np.testing.assert_allclose(jax.vmap(solve)(matrices, targets), expected, atol=1e-8)


def test_a_root_outside_the_bounds_is_a_failure():
    solve = lambda p: ox.root_find(
        lambda y, p: y**2 - p, ox.Newton(), 0.5, p, bounds=(0, 2), throw=False
    )
    solution = jax.vmap(solve)(jnp.array([1.0, 4.0, 9.0]))
    assert solution.success.tolist() == [True, True, False]
    np.testing.assert_allclose(solution.value, [1, 2, 2])


@pytest.mark.parametrize("size", [2, 6, 12])
def test_newton_leaves_a_start_where_the_jacobian_is_singular(size):
    fn = lambda y, _: jnp.concatenate([y[:1] - 2, y[0] * y[1:] - 6])
    solution = ox.root_find(fn, ox.Newton(), jnp.zeros(size))
    np.testing.assert_allclose(solution.value, [2] + [3] * (size - 1))


@pytest.mark.parametrize("size", [2, 12, 60])
def test_newton_names_a_start_that_is_not_finite(size):
    fn = lambda y, _: jnp.log(y)
    solution = ox.root_find(fn, ox.Newton(), -jnp.ones(size), throw=False)
    assert solution.result == ox.RESULTS.nonfinite_input


def test_plain_iteration_hands_on_what_it_cannot_judge():
    def solve(y0, rate):
        fn = lambda y, rate: 1 + rate * (y - 1) + 0 * jnp.sqrt(y + 5)
        solver = ox.FixedPointIteration()
        return ox.fixed_point(fn, solver, y0, rate, throw=False)

    starts, rates = jnp.array([[3, 1, 3, -6, 3], [0.5, 0.5, 0, 0.5, 2]])
    solution = jax.vmap(solve)(starts, rates)
    assert solution.success.tolist() == [True, True, True, False, False]
    np.testing.assert_allclose(solution.value[:3], 1, 1e-10)
    assert (solution.result == ox.RESULTS.nonfinite_input)[3]
    assert (solution.result == ox.RESULTS.nonlinear_divergence)[4]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_fast_unknown_does_not_hide_a_slow_one(dtype):
    rates, start = jnp.array([[0.1, 0.99], [9.0, 1.002]], dtype)
    fn, solver = lambda y, _: 1 + rates * (y - 1), ox.FixedPointIteration(1e-4, 0)
    solution = ox.fixed_point(fn, solver, start, max_steps=2_000)
    np.testing.assert_allclose(solution.value, 1, 1e-4)
