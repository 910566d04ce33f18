"""Offsets, units, kinks and gaps change nothing that they should not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")

T, ZEROS, ONES = np.arange(-2.0, 3), {"a": 0.0, "b": 0.0}, {"a": 1.0, "b": 1.0}


def line(t, p):
    return p["a"] + p["b"] * t


def lines(rng, level=10.0):
    own = {"a": rng.normal(level, 2, (20, 1)), "b": rng.normal(1, 0.5, (20, 1))}
    return rng.normal(line(T, own), 0.5)


def _by_likelihood(t, y):
    terms = lambda p, y: jax.scipy.stats.norm.logpdf(y, line(t, p), jnp.exp(p["sd"]))
    return ox.likelihood_fit(terms, ZEROS | {"sd": jnp.log(y.std())}, y)


FITS = {
    "curve": lambda t, y: ox.curve_fit(line, t, y[0], ZEROS),
    "likelihood": _by_likelihood,
    "global": lambda t, y: ox.global_fit(line, t, y, ZEROS, shared={"b": True}),
    "mixed": lambda t, y: ox.mixed_fit(line, t, y, ZEROS, random=ONES, correlated=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FITS)
def test_shifts_and_scales_change_only_the_units(kind):
    rng = np.random.default_rng(0)
    for shift in 2017, *rng.uniform(-3000, 3000, 5):
        y, (hours, litres) = lines(rng), 10 ** rng.uniform(-3, 3, 2)
        plain = FITS[kind](T, y)
        moved = FITS[kind](hours * (T + shift), litres * (y + rng.uniform(0, 1e4)))
        found = np.array([moved.value["b"], moved.stderr["b"]]) * hours / litres
        assert_allclose(found, [plain.value["b"], plain.stderr["b"]], 1e-3)
        change = np.log(litres) * int(plain.dof + plain.rank)
        assert_allclose(moved.log_likelihood + change, plain.log_likelihood, atol=1e-3)


@pytest.mark.slow
def test_a_population_of_large_readings_in_float32():
    for seed in range(5):
        y = np.float32(lines(np.random.default_rng(seed), 2.5e4) * 10)
        exact = ox.mixed_fit(line, T, y.astype(float), ZEROS, random=ONES)
        with jax.enable_x64(False):
            fit = ox.mixed_fit(line, T, y, ZEROS, random=ONES)
        assert_allclose(fit.log_likelihood, exact.log_likelihood, atol=0.05)
        assert_allclose(fit.stderr["b"], exact.stderr["b"], 0.05)


def oral(t, p):
    absorbed, cleared, volume, lag = map(jnp.exp, p)
    t = jnp.maximum(t - lag, 0)
    shape = jnp.exp(-cleared * t) - jnp.exp(-absorbed * t)
    return 100 / volume * absorbed / (absorbed - cleared) * shape


@pytest.mark.slow
def test_individuals_on_a_kink_stop_nothing():
    t, truth = np.array([0.25, 0.5, 1, 2, 4, 6, 9, 12]), [0.3, -1.6, 2.3, -0.7]
    for rng in map(np.random.default_rng, range(3)):
        own = rng.normal(truth, [0.3, 0.2, 0.2, 0.4], (30, 4))
        y = rng.normal(jax.vmap(oral, (None, 0))(t, own), 0.3)
        p0 = np.array([0, -2, 2, np.log(0.5)])
        fit = ox.mixed_fit(oral, t, y, p0, random=np.full(4, 0.3))
        assert_allclose(fit.value, truth, atol=0.3)


@pytest.mark.slow
def test_an_empty_individual_spoils_no_derivative():
    y, seen = lines(np.random.default_rng(0))[:3], np.array([[True], [False], [True]])
    fit = lambda y: ox.global_fit(line, T, y, ZEROS, shared={"b": True}, mask=seen)
    slopes = jax.jit(jax.grad(lambda y: fit(y).value["b"]))(y)
    assert_allclose(slopes, seen * T / (2 * T @ T), atol=1e-10)


def test_an_index_that_is_raised_to_a_power_does_not_wrap():
    x, table = np.int32([0, 1, 2, 3, 400, 500]), jnp.zeros(501, np.float32)
    with jax.enable_x64(False):
        for power in (lambda x: x**4, lambda x: (x * x - 1) * (x * x + 1) + 1):
            model = lambda x, p, power=power: p * power(x) + table[x]
            assert_allclose(
                ox.curve_fit(model, x, 2e-9 * x**4.0, 1e-9).value, 2e-9, 1e-5
            )


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_nor_does_it_wrap_in_args_a_constraint_or_sigma():
    x, table = np.int32([100, 300, 400, 500]), jnp.zeros(501, np.float32)
    power = lambda x: 1e-9 * x**4 + table[x]
    exact, misses = 1e-9 * x**4.0, np.array([1, -1, 1, -1])
    with jax.enable_x64(False):
        root = ox.root_find(lambda y, x: y - power(x), ox.Newton(), jnp.ones(4), x)
        assert_allclose(root.value, exact, 1e-5)
        above = ox.Constraint(lambda y, x: y - power(x), lower=0)
        least = ox.minimise(
            lambda y, _: y @ y, ox.SQP(), jnp.ones(4), x, constraints=above
        )
        assert_allclose(least.value, exact, 1e-4)
        fit = ox.curve_fit(
            lambda x, _: 0.0,
            x,
            2 * exact * misses,
            1.0,
            sigma=lambda _, x, p: p * power(x),
        )
        assert_allclose(fit.value, 2, 1e-3)


@pytest.mark.slow
def test_the_profile_of_a_long_sum_in_float32():
    y = np.float32(np.random.default_rng(0).normal(0, 2.5, 1_000_000))
    terms = lambda p, y: jax.scipy.stats.norm.logpdf(y, p, 2.5)
    with jax.enable_x64(False):
        fit = ox.likelihood_fit(terms, 1.0, y, interval="profile")
    assert_allclose(np.array(fit.interval) - fit.value, [-0.0049, 0.0049], 0.01)


@pytest.mark.slow
def test_a_curve_that_reaches_one_plateau_has_a_limit_on_one_side():
    model = lambda x, p: p[0] + (p[1] - p[0]) / (1 + 10 ** (p[3] * (p[2] - x)))
    x, p0 = np.linspace(-9, -5, 9), np.array([0, 100, -5.3, 1])
    ys = np.random.default_rng(1).normal(model(x, p0), 4, (30, 9))
    fit = lambda y: ox.curve_fit(model, x, y, p0, interval="profile", throw=False)
    fits = jax.jit(jax.vmap(fit))(ys)
    lower, upper = (np.asarray(side)[fits.success] for side in fits.interval)
    assert np.isfinite(lower[:, 1:3]).mean() > 0.95
    # The top and the midpoint run off together.
    assert (np.isinf(upper[:, 1]) == np.isinf(upper[:, 2])).mean() > 0.85


def test_a_frame_marks_a_limit_that_is_only_a_bound():
    y = np.array([0.3, -0.2, 0.1, 0.4, 0.2])
    frame = ox.curve_fit(line, T, y, ONES, bounds=({"b": 0}, None)).to_frame()
    marked = [x for x in frame if x.endswith("is_bound") and frame[x][0]]
    assert marked == ["b_lower_is_bound"]


@pytest.mark.slow
def test_a_zero_dose_counts_as_no_row():
    hill = lambda dose, c: 1 / (1 + (dose / c) ** 1.5)
    dose, y = np.array([0, 0.5, 1, 2, 4]), np.array([1, 0.8, 0.6, 0.35, 0.2])

    def found(rows):
        terms = lambda c, _: -((hill(dose[rows], c) - y[rows]) ** 2)
        fitted = lambda s: ox.curve_fit(hill, dose[rows], s * y[rows], 1.0).value
        return ox.likelihood_fit(terms, 1.0, None).stderr, jax.grad(fitted)(1.0)

    assert_allclose(found(np.s_[:]), found(np.s_[1:]), 1e-6)


@pytest.mark.slow
def test_calendar_years_in_float32_give_the_slope_or_the_line_for_float64():
    years, y = np.arange(2001.0, 2011), np.array([0.0, 0, 1, 0, 0, 1, 0, 1, 1, 1])
    terms = lambda p, x: y * line(x, p) - jnp.logaddexp(0, line(x, p))
    assert_allclose(ox.likelihood_fit(terms, ZEROS, years).value["b"], 0.544, 1e-3)
    with jax.enable_x64(False):
        try:
            slope = ox.likelihood_fit(terms, ZEROS, years).value["b"]
        except RuntimeError as error:
            assert 'jax.config.update("jax_enable_x64", True)' in str(error)
        else:
            assert_allclose(slope, 0.544, 1e-2)
