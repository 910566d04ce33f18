"""Intervals, derived quantities and criteria of least-squares fits."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from matplotlib import pyplot
from numpy.testing import assert_allclose

from optsolve import curve_fit, plot, summary
from optsolve._fits.intervals import critical_value

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("quick_compilation")
SLOW = pytest.mark.slow

X = np.linspace(0.5, 6, 12)
NOISE = np.random.default_rng(0).normal(size=12)
Y = 3 * (1 - np.exp(-0.7 * X)) + 0.2 * NOISE
DESIGN = np.stack([X**0, X], 1)


def rise(x, p):
    return p[0] * (1 - jnp.exp(-p[1] * x))


def line(x, p):
    return p[0] + p[1] * x


def rate_limits_by_scipy(y, level=0.95):
    def least(k):  # the size is linear, so it has a closed form
        shape = 1 - np.exp(-k * X)
        return y @ y - (shape @ y) ** 2 / (shape @ shape)

    best = scipy.optimize.minimize_scalar(least, (0.3, 1), tol=1e-12)
    most = best.fun * (1 + scipy.stats.f.ppf(level, 1, 10) / 10)
    root = lambda end: scipy.optimize.brentq(lambda k: least(k) - most, best.x, end)
    return np.array([root(0.01), root(5)])


def test_students_quantile():
    dof = np.array([1, 2, 30, 512, 513, 10**6], np.int32)
    for level in (0.01, 0.5, 0.95, 0.999999):
        expected = scipy.stats.t.ppf((1 + level) / 2, dof)
        assert_allclose(critical_value(level, jnp.asarray(dof), float), expected, 1e-9)


@pytest.mark.slow
def test_puromycin_as_r(by_r, table):
    data, r = table("puromycin"), by_r["puromycin"]
    model = lambda x, p: p["Vm"] * x / (p["K"] + x)
    given = model, data["conc"], data["rate"], {"Vm": 200, "K": 0.1}
    wald, profile = curve_fit(*given), curve_fit(*given, interval="profile")
    for fit, kind in [(wald, "wald"), (profile, "profile_exact")]:
        for name, limits in r["level95"][kind].items():
            assert_allclose([side[name] for side in fit.interval], limits, 1e-6)
    criteria = [wald.log_likelihood, wald.aic, wald.bic]
    assert_allclose(criteria, [r["loglik"], r["aic"], r["bic"]])
    ratio, expected = wald.derive(lambda p: p["Vm"] / p["K"]), r["Vm_over_K"]
    assert_allclose(ratio[:2], [expected["value"], expected["stderr"]], 1e-6)
    assert_allclose(ratio.interval, expected["delta95"], 1e-6)
    curve = lambda p: model(np.array([point["conc"] for point in r["band"]]), p)
    for predict, kind in [(False, "delta95"), (True, "prediction95")]:
        band = np.transpose(wald.derive(curve, predict=predict).interval)
        assert_allclose(band, [point[kind] for point in r["band"]], 1e-6)


@pytest.mark.parametrize("level", [pytest.param(95, marks=SLOW), 99])
@pytest.mark.slow
def test_oxygen_demand_as_r(by_r, table, level):
    data, r = table("bod"), by_r["bod"][f"level{level}"]["profile_exact"]
    options = {"interval": "profile", "level": level / 100}
    fit = curve_fit(rise, data["time"], data["demand"], np.array([20, 0.5]), **options)
    assert_allclose(np.transpose(fit.interval), np.array([r["A"], r["k"]], float), 1e-6)


@pytest.fixture(scope="module")
def profiles():
    """Ordinary; flat; flat with a bound; exact; failed; frozen; nearly straight."""
    flat = 3 + 0.2 * NOISE * np.r_[-3, np.ones(11)]
    ys = np.stack([Y, flat, Y + 4 * NOISE, rise(X, [3, 0.7]), Y * np.nan, Y, X + Y / 9])
    lower, upper = np.full((7, 2), -np.inf), np.full((7, 2), np.inf)
    lower[2], upper[2], lower[5, 0], upper[5, 0] = 0, [50, 9], 3, 3

    def fit(y, *bounds):
        options = {"bounds": bounds, "interval": "profile", "throw": False}
        return curve_fit(rise, X, y, np.ones(2), **options)

    return jax.jit(jax.vmap(fit))(ys, lower, upper)


def test_profile_limits(profiles):
    lower, upper = map(np.asarray, profiles.interval)
    assert_allclose([lower[0, 1], upper[0, 1]], rate_limits_by_scipy(Y), 1e-7)
    assert np.isfinite(lower[1]).all() and upper[1, 1] == np.inf
    assert upper[2].tolist() == [50, 9]
    assert_allclose([lower[3], upper[3]], [[3, 0.7]] * 2)
    assert np.isnan([lower[4], upper[4]]).all()
    assert lower[5, 0] == upper[5, 0] == 3 and lower[5, 1] > lower[0, 1]


def test_a_summary_explains_missing_limits(profiles):
    assert "upper limit of p[1] does not exist" in summary(profiles[1])
    assert "p[0] and p[1] have correlation -1.000" in summary(profiles[6])
    assert "limit" not in summary(profiles[5])
    assert "an infinite profile limit in 1 fit: 1" in summary(profiles[:6])


def test_the_profile_plot_crosses_at_the_limits(profiles):
    figure = plot.profile(profiles[0], parameters=["p[1]"])
    curve = figure.axes[0].lines[0].get_data()
    crossings = np.interp(rate_limits_by_scipy(Y), *curve)
    assert_allclose(crossings, scipy.stats.t.ppf(0.975, 10), 1e-3)
    assert [len(plot.profile(profiles[i]).axes) for i in range(1, 6)] == [2] * 5
    pyplot.close("all")
    with pytest.raises(ValueError, match=r"`fit\[0\]`"):
        plot.profile(profiles)


def test_a_limit_that_cannot_be_reached_and_a_better_minimum():
    def fit(y, start):
        # Two valleys, of which the left is the deeper, and nothing beyond 1.3.
        model = lambda _, p: jnp.array([p**2, 0.3 * p, 0 * jnp.sqrt(1.3 - p)])
        return curve_fit(model, None, y, start, absolute_sigma=True, interval="profile")

    lost, wrong = (fit(np.array([1, -0.3, 0]), start) for start in (-1.0, 1.0))
    assert_allclose(lost.interval[0] ** 2 - 1, 1.9, 0.03)
    assert np.isnan(lost.interval[1]) and "limit of p was not found" in summary(lost)
    assert wrong.success and np.isnan(wrong.interval).all()
    assert "better minimum than the fit's, near p = -" in summary(wrong)


@pytest.mark.slow
def test_the_derivative_of_a_profile_limit():
    def limits(t):
        fit = curve_fit(rise, X, Y + t * X * NOISE, np.ones(2), interval="profile")
        return jnp.stack(fit.interval)[:, 1]

    up, down = (rate_limits_by_scipy(Y + t * X * NOISE) for t in (1e-5, -1e-5))
    assert_allclose(jax.jit(jax.jacrev(limits))(0.0), (up - down) / 2e-5, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(float, marks=SLOW)])
@pytest.mark.slow
def test_intervals_cover_the_truth(dtype):
    truth = np.array([3, 0.7], dtype)
    ys = rise(X, [3, 0.7])[None] + 0.15 * np.random.default_rng(1).normal(
        size=(2000, 12)
    )
    one = lambda y: curve_fit(rise, X.astype(dtype), y, truth, interval="profile")
    fits = jax.jit(jax.vmap(one))(ys.astype(dtype))
    for lower, upper in (fits.interval, fits.derive(lambda p: p).interval):
        assert lower.dtype == dtype and np.isfinite([lower, upper]).all()
        covered = ((np.asarray(lower) < truth) & (truth < np.asarray(upper))).mean(0)
        assert ((covered > 0.935) & (covered < 0.965)).all()
    found = [side[0, 1] for side in fits.interval]
    assert_allclose(found, rate_limits_by_scipy(np.asarray(ys[0])), 2e-4)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_covariance_matrix_gives_generalised_least_squares(absolute):
    matrix, seen = 0.04 * 0.6 ** abs(np.subtract.outer(X, X)), X[3] != X
    y = np.where(seen, Y, np.nan)
    fit = curve_fit(
        line, X, y, np.ones(2), sigma=matrix, mask=seen, absolute_sigma=absolute
    )
    matrix = matrix[np.ix_(seen, seen)]
    value, covariance = scipy.optimize.curve_fit(
        lambda x, *p: line(x, p), X[seen], Y[seen], [1, 1], matrix, absolute
    )
    assert_allclose(fit.value, value, 1e-6)
    assert_allclose(fit.covariance, covariance, 1e-5)
    scale = 1 if absolute else np.square(fit.fun).sum() / 11
    normal = scipy.stats.multivariate_normal(line(X[seen], value), scale * matrix)
    assert_allclose(fit.log_likelihood, normal.logpdf(Y[seen]))
    assert_allclose(fit.aic, 2 * (3 - absolute) - 2 * fit.log_likelihood)


def test_sandwich_errors_of_a_weighted_line():
    fit = curve_fit(line, X, Y, np.ones(2), sigma=X, errors="sandwich", level=0.9)
    inverse = np.linalg.pinv(DESIGN / X[:, None])
    covariance = inverse @ np.diag(np.square(fit.fun)) @ inverse.T
    assert_allclose(fit.covariance, covariance)
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(fit.correlation, covariance / np.outer(errors, errors))
    assert_allclose(fit.interval, scipy.stats.t.interval(0.9, 10, fit.value, errors))
    noise = X * np.sqrt(np.square(fit.fun).mean())
    expected = scipy.stats.norm.logpdf(Y, line(X, fit.value), noise).sum()
    assert_allclose(fit.log_likelihood, expected)


def test_a_prediction_needs_the_sigma_of_a_new_observation():
    fit = lambda sigma: curve_fit(line, X, Y, np.ones(2), sigma=sigma)
    at_two = lambda p: {"y": line(2.0, p)}
    value, squares, *_ = np.linalg.lstsq(DESIGN, Y)
    variance = (
        squares[0] / 10 * (1 + [1, 2] @ np.linalg.solve(DESIGN.T @ DESIGN, [1, 2]))
    )
    found = fit(np.full(12, 7.0)).derive(at_two, predict=True)
    assert_allclose(
        [found.value["y"], found.stderr["y"] ** 2], [value @ [1, 2], variance]
    )
    with pytest.raises(ValueError, match="differ in `sigma`"):
        fit(X).derive(at_two, predict=True)
    new, curve = fit(X).derive(at_two, True, sigma=2), fit(X).derive(at_two)
    added = new.stderr["y"] ** 2 - curve.stderr["y"] ** 2
    assert_allclose(added, 4 * np.square(fit(X).fun).sum() / 10)


def test_a_derived_error_is_infinite_only_through_an_unidentified_parameter():
    found = curve_fit(line, X, Y, np.ones(3)).derive(lambda p: [2 * p[1], p[1] + p[2]])
    assert_allclose(found.stderr, [2 * scipy.stats.linregress(X, Y).stderr, np.inf])


def test_the_default_interval_stays_within_the_bounds():
    x, y = np.arange(5.0), np.array([0.3, 0.7, 2.4, 2.8, 4.1])
    line, p0 = lambda x, p: p["base"] + p["slope"] * x, {"base": 1.0, "slope": 1.0}
    fit = curve_fit(line, x, y, p0, bounds=({"base": 0}, None))
    half = jax.tree.map(lambda e: scipy.stats.t.ppf(0.975, 3) * e, fit.stderr)
    lower, upper = fit.interval
    assert 0 < fit.value["base"] < half["base"]
    assert lower["base"] == 0
    assert_allclose(upper["base"], fit.value["base"] + half["base"])
    assert_allclose(lower["slope"], fit.value["slope"] - half["slope"])
