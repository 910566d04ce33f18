"""Where floating point, noise or a kink could make a verdict wrong."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optsolve as ox

name = lambda x: type(x).__name__


def rotated(function, dtype, count=24):
    """`function(u, v, weights)` in turned and shifted coordinates, and lanes for it."""
    random = np.random.default_rng(0)
    angles = random.uniform(0, 2 * np.pi, count) * (np.arange(count) % 2)
    turns = np.moveaxis(
        [[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]], -1, 0
    )
    centres, starts = (
        random.uniform(1, 3, (count, 2)),
        random.uniform(-2, 2, (count, 2)),
    )
    weights = np.eye(4)[np.arange(count) // 2 % 4]
    lanes = [x.astype(dtype) for x in (centres + starts, turns, centres, weights)]
    return lambda y, p: function(*(p[0] @ (y - p[1])), p[2]), lanes


def bottomless(u, v, w):
    """The first has its minimum at zero. The others have none."""
    terms = [jnp.hypot(1, u), u / 3, -jnp.arcsinh(u), jnp.exp(jnp.minimum(-u, 9))]
    return jnp.where(w > 0, jnp.stack(terms), 0).sum() + jnp.hypot(2, v)


def rootless(u, v, w):
    """Likewise for roots."""
    terms = [jnp.arcsinh(u), 0.3 + 0 * u, 1 / jnp.hypot(1, u), 1.2 + jnp.cos(u)]
    return jnp.stack([jnp.where(w > 0, jnp.stack(terms), 0).sum(), v])


MINIMISERS = [ox.BFGS(), ox.LBFGS(), ox.TrustRegionNewton(), ox.Auto()]
MINIMISERS += [
    pytest.param(solver, marks=pytest.mark.slow)
    for solver in (
        ox.DFP(),
        ox.NonlinearCG(),
        ox.NelderMead(),
        ox.GradientDescent(0.8),
        ox.OptaxMinimiser(optax.sgd(0.5, 0.3)),
    )
]
FINDERS = [ox.Newton(), ox.Anderson(), ox.FixedPointIteration()]
FINDERS += [
    pytest.param(solver, marks=pytest.mark.slow)
    for solver in (
        ox.Chord(),
        ox.Broyden(),
        ox.LevenbergMarquardt(),
        ox.IndirectLevenbergMarquardt(),
        ox.Dogleg(),
        ox.GaussNewton(),
    )
]
PRECISIONS = pytest.mark.parametrize(
    "dtype", [pytest.param(np.float64, marks=pytest.mark.slow), np.float32]
)


def check(entry, fn, solver, lanes, dtype):
    solve = lambda y0, *p: entry(fn, solver, y0, p, max_steps=500, throw=False)
    solution, solvable = jax.jit(jax.vmap(solve))(*lanes), lanes[3][:, 0] > 0
    np.testing.assert_array_equal(solution.success, solvable)
    np.testing.assert_allclose(
        solution.value[solvable], lanes[2][solvable], 10 * np.finfo(dtype).eps ** 0.5
    )


@PRECISIONS
@pytest.mark.parametrize("solver", MINIMISERS, ids=name)
def test_only_a_minimum_that_exists_is_found(solver, dtype):
    fn, lanes = rotated(bottomless, dtype)
    if isinstance(solver, ox.NonlinearCG | ox.NelderMead):
        # These can stop where `exp(-u)` is lost in rounding: see docs/failures.md.
        steady = lanes[3][:, 3] == 0
        lanes = [x[steady] for x in lanes]
    check(ox.minimise, fn, solver, lanes, dtype)


@PRECISIONS
@pytest.mark.parametrize("solver", FINDERS, ids=name)
def test_only_a_fixed_point_that_exists_is_found(solver, dtype):
    residual, lanes = rotated(rootless, dtype)
    fn = lambda y, p: y - p[0].T @ residual(y, p) / 2
    check(ox.fixed_point, fn, solver, lanes, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [ox.DFP(), ox.NelderMead()], ids=name)
def test_an_endless_valley_is_no_minimum_from_any_start(solver):
    def valley(u, v, w):
        last = jnp.exp(jnp.minimum(-u, 9)) if isinstance(solver, ox.DFP) else u / 3
        terms = [-jnp.arcsinh(u), -jnp.sqrt(jnp.hypot(1, u)), 1 / jnp.hypot(1, u), last]
        return jnp.where(w > 0, jnp.stack(terms), 0).sum() + jnp.hypot(2, v)

    fn, lanes = rotated(valley, float, 4000)
    solve = lambda y0, *p: ox.minimise(fn, solver, y0, p, max_steps=500, throw=False)
    assert not jax.jit(jax.vmap(solve))(*lanes).success.any()


def test_a_stall_on_a_fading_slope_is_not_put_down_to_noise():
    fn = lambda y, _: 1 / jnp.hypot(1, y[0] - 1.3) + jnp.hypot(2, y[1] - 2.1)
    start = np.array([2.2, 3])
    assert not ox.minimise(
        fn, ox.NonlinearCG(), start, max_steps=600, throw=False
    ).success


def test_a_slope_and_a_shift_are_flagged():
    slope = ox.minimise(
        lambda y, _: y[0] + y[1] ** 2, ox.Auto(), (1.0, 2.0), throw=False
    )
    shift = lambda y, _: (y[0] + 0.3, y[1] / 2)
    assert slope.result == ox.RESULTS.nonlinear_divergence
    assert not ox.fixed_point(shift, ox.Anderson(), (1.0, 2.0), throw=False).success


def test_separated_classes_have_no_best_fit():
    x, labels = np.array([-2.0, -1, 1, 2]), np.array([0.0, 0, 1, 1])

    def loss(w, _):
        logits = w[0] * x + w[1]
        return (jax.nn.softplus(logits) - labels * logits).sum()

    assert not ox.minimise(loss, ox.Auto(), jnp.zeros(2), throw=False).success


def test_a_rate_that_leaves_for_a_plateau_is_no_fit():
    t = np.arange(30.0, 58, 3)
    model = lambda t, p: p[0] * jnp.exp(-p[1] * t) + p[2]
    fit = ox.curve_fit(model, t, 5 + 2 * np.exp(0.12 * t), np.ones(3), throw=False)
    assert not fit.success or np.allclose(fit.value, [2, -0.12, 5])


@pytest.mark.parametrize("entry", [ox.least_squares, ox.minimise])
def test_auto_leaves_a_saddle(entry):
    beacons = np.array([[0.0, 0, 0], [8, 0, 0], [0, 6, 0], [8, 6, 0]])
    ranges = lambda y: jnp.linalg.norm(beacons - y[None], axis=1)
    misses = lambda y, _: ranges(y) - ranges(np.array([3.0, 2, 4]))
    fn = misses if entry is ox.least_squares else lambda *x: (misses(*x) ** 2).sum()
    found = entry(fn, ox.Auto(), beacons.mean(0)).value
    np.testing.assert_allclose(np.abs(found), [3, 2, 4], 1e-8)


def test_a_simplex_that_starts_flat_is_not_trusted():
    fn = lambda y, _: (y[0] - 2) ** 2 + (y[1] - 7) ** 2
    start = np.array([1e-6, 1], np.float32)
    found = ox.minimise(fn, ox.NelderMead(), start, max_steps=1_000).value
    np.testing.assert_allclose(found, [2, 7], 2e-3)


def test_a_simplex_succeeds_far_from_its_start_and_beside_a_wall():
    def solve(wall):
        bowl = lambda y: (y[0] - 2e4) ** 2 + (y[1] - 5e3) ** 2
        fn = lambda y, _: jnp.where(y[0] <= wall, bowl(y), jnp.inf)
        return ox.minimise(fn, ox.NelderMead(), np.ones(2, "float32"), max_steps=2_000)

    found = jax.vmap(solve)(np.array([np.inf, 1e4], np.float32)).value
    np.testing.assert_allclose(found, [[2e4, 5e3], [1e4, 5e3]], 5e-3)


@pytest.mark.slow
def test_fits_over_a_coarse_ode_solve_succeed(standard_promotion):
    times, switches = np.linspace(1, 47, 16), np.array([1.0, 12, 13, 24, 25, 36, 37])

    def model(times, p):
        clearance, exchange, back = jnp.exp(p[:3])

        def field(t, y, _):
            flow = exchange * y[0] - back * y[1]
            return jnp.stack([100 * (t % 12 < 1) - clearance * y[0] - flow, flow])

        path = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            *(0.0, 47.0, 0.1, jnp.zeros(2)),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-3, 1e-6, jump_ts=switches),
            throw=False,
        )
        return jnp.log(path.ys[:, 0]) - p[3]

    random, typical = np.random.default_rng(0), np.log([0.3, 0.4, 0.15, 10])
    exact = jax.vmap(lambda p: model(times, p))(random.normal(typical, 0.2, (100, 4)))
    fit = lambda y: ox.curve_fit(model, times, y, typical, throw=False)
    fits = jax.vmap(fit)(random.normal(exact, 0.1))
    assert fits.success.all(), ox.summary(fits)


@pytest.mark.slow
def test_a_hinge_is_fitted_also_where_its_knee_is_a_data_point():
    x, random = np.linspace(0, 10, 21), np.random.default_rng(0)
    model = lambda x, p: p[0] + p[1] * jnp.maximum(x - p[2], 0)
    data = random.normal(model(x, [1, 0.8, 4.1]), 0.3, (200, 21))

    def knee(y):
        fit = ox.curve_fit(model, x, y, np.array([0.0, 1, 5.2]), throw=False)
        return fit.value[2], fit

    (knees, fits), slopes = jax.vmap(jax.value_and_grad(knee, has_aux=True))(data)
    assert fits.success.all()
    on_data = np.abs(knees - np.round(2 * knees) / 2) < 1e-6
    assert on_data.sum() > 10
    for y, value in zip(data[on_data], np.asarray(fits.value)[on_data], strict=True):
        design = np.stack([1 + 0 * x, np.maximum(x - value[2], 0)], 1)
        np.testing.assert_allclose(value[:2], np.linalg.lstsq(design, y)[0], 1e-5)
    # The smooth formula would be wrong there.
    assert (
        np.isnan(slopes[on_data]).mean() > 0.8 and np.isfinite(slopes[~on_data]).all()
    )


def test_any_other_infinite_slope_is_named():
    model = lambda x, p: p["top"] * jnp.sqrt(x / p["half"])
    with pytest.raises(RuntimeError, match="output 2 in the unknown `half`"):
        ox.curve_fit(
            model, np.array([2.0, 1, 0]), np.ones(3), {"half": 1.0, "top": 1.0}
        )
