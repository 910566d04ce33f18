"""A linear mixed model with a block, occasions, a fixed spread and two noise levels has
a closed form. So has all that is done with its fit."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from matplotlib import pyplot
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve import Spread, plot

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")

COUNT, TIME = 60, np.tile(np.linspace(-1, 2, 4), 3)
VISIT, ASSAY = np.repeat(np.arange(3), 4), np.arange(12) % 2
DESIGN = np.column_stack([TIME**0, TIME, TIME**2, np.eye(3)[VISIT]])
X = {"time": TIME, "visit": VISIT, "assay": ASSAY}
X = {name: np.tile(column, (COUNT, 1)) for name, column in X.items()}
FIXED = 0.2


def model(x, p):
    return p["a"] + p["b"] * x["time"] + p["c"] * x["time"] ** 2 + p["v"][x["visit"]]


def sigma(_, x, p):
    return jnp.exp(p["log_sd"])[x["assay"]]


def moments(v):
    """From a, b, c, two log noise levels, the spreads of a, b, v, and a correlation."""
    spreads = jnp.array([v[5], v[6], FIXED, v[7], v[7], v[7]])
    across = v[8] * np.eye(6)[[1, 0, 2, 3, 4, 5]] * (np.arange(6) < 2)
    effects = (np.eye(6) + across) * jnp.outer(spreads, spreads)
    total = DESIGN @ effects @ DESIGN.T + jnp.diag(jnp.exp(2 * v[3:5])[ASSAY])
    return DESIGN[:, :3] @ v[:3], total, effects


TRUTH = np.array([5, 2, -1, -1, -2, 1.5, 0.7, 0.5, 0.6])
Y = np.random.default_rng(0).multivariate_normal(*moments(TRUTH)[:2], COUNT)
P0 = {"a": 1.0, "b": 1.0, "c": 0.0, "v": np.zeros(3), "log_sd": np.zeros(2)}
RANDOM = {
    "a": 1.0,
    "b": 1.0,
    "c": Spread(FIXED, fixed=True),
    "v": Spread(1.0, shared=True),
}


def estimates(fit):
    p, spread = fit.value, fit.spread
    spreads = spread["a"], spread["b"], spread["v"], fit.effect_correlation[0, 1]
    return np.array([p["a"], p["b"], p["c"], *p["log_sd"], *spreads])


@pytest.fixture(scope="module")
def fit():
    options = {"random": RANDOM, "correlated": [("a", "b")], "sigma": sigma}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return ox.mixed_fit(model, X, Y, P0, method="foce", **options)


def test_the_fit_is_the_maximum_of_the_closed_form(fit):
    total = lambda v: stats.multivariate_normal.logpdf(Y, *moments(v)[:2]).sum()
    value, gradient, hessian = jax.jit(
        lambda v: (total(v), jax.grad(total)(v), jax.hessian(total)(v))
    )(estimates(fit))
    covariance = np.linalg.inv(-hessian)
    errors = np.sqrt(covariance.diagonal())
    assert_allclose([fit.log_likelihood, fit.aic], [value, 18 - 2 * value], 1e-10)
    assert_allclose(covariance @ gradient / errors, 0, atol=1e-4)
    found = [*(fit.stderr[k] for k in "abc"), *fit.stderr["log_sd"]]
    assert_allclose([*found, *(fit.spread_stderr[k] for k in "abv")], errors[:8], 1e-4)
    assert fit.spread["c"] == FIXED and not fit.value["v"].any()
    assert np.count_nonzero(fit.effect_correlation - np.eye(6)) == 2


def test_an_earlier_fit_is_a_start_and_a_comparison(fit):
    options = {"sigma": sigma, "method": "foce"}
    again = ox.mixed_fit(model, X, Y, fit, **options)
    assert again.stats["num_steps"] <= 3
    assert_allclose(estimates(again), estimates(fit), 1e-5)
    plain = ox.mixed_fit(model, X, Y, fit, correlated=False, **options)
    table = ox.compare(plain, fit, names=["plain", "block"])
    ratio = 2 * (fit.log_likelihood - plain.log_likelihood)
    assert table["parameters"].tolist() == [8, 9]
    assert_allclose(table["p_value"]["block"], scipy.stats.chi2.sf(ratio, 1))


def test_new_individuals_get_the_best_linear_predictor(fit):
    mean, total, effects = moments(estimates(fit))
    seen = np.arange(12) < np.array([12, 3, 0])[:, None]
    x = jax.tree.map(lambda column: column[:3], X)
    found = ox.fit_individuals(model, x, Y[:3], fit, mask=seen, sigma=sigma)
    for i, rows in enumerate(seen):
        gain = effects @ DESIGN[rows].T @ np.linalg.inv(total[rows][:, rows])
        variance = (effects - gain @ DESIGN[rows] @ effects).diagonal()
        flat = lambda p: np.array([p["a"], p["b"], p["c"], *p["v"]])
        change = flat(found[i].value) - flat(fit.value)
        assert_allclose(change, gain @ (Y[i] - mean)[rows], atol=1e-7)
        assert_allclose(flat(found[i].stderr), np.sqrt(variance), 1e-6)


def test_conditional_residuals_whiten_the_marginal_covariance(fit):
    mean, total, _ = moments(estimates(fit))
    found = ox.residuals(model, X, Y, fit, sigma=sigma)
    whitening = np.linalg.lstsq(Y - mean, found["conditional"])[0]
    assert_allclose(whitening.T @ total @ whitening, np.eye(12), atol=1e-6)
    assert_allclose(found["population"], np.tile(mean, (COUNT, 1)))
    sd = np.exp(fit.value["log_sd"])[ASSAY]
    assert_allclose(found["weighted"], (Y - found["predicted"]) / sd, atol=1e-10)


def test_simulations_have_the_moments_of_the_model(fit):
    mean, total, _ = moments(estimates(fit))
    x = jax.tree.map(lambda column: np.tile(column[0], (40_000, 1)), X)
    drawn = ox.simulate(model, x, fit, jax.random.key(0), sigma=sigma)
    white = np.linalg.solve(np.linalg.cholesky(total), (drawn - mean).T)
    assert_allclose(white.mean(1), 0, atol=0.02)
    assert_allclose(np.cov(white), np.eye(12), atol=0.03)


def test_every_panel_has_one_horizontal_variable_and_its_label(fit):
    given, labels = (model, X, Y, fit), [f"$id_{i}$" for i in range(COUNT)]
    with pytest.raises(ValueError, match="along="):
        plot.fits(*given, sigma=sigma)
    figure = plot.fits(*given, along="time", labels=labels, individuals=[4, 2])
    assert [panel.get_title() for panel in figure.axes] == ["$id_4$", "$id_2$"]
    assert not figure.axes[0].title.get_parse_math()
    assert all(set(panel.lines[0].get_xdata()) == set(TIME) for panel in figure.axes)
    pyplot.close("all")


def test_a_right_model_passes_the_predictive_check(fit):
    options = {"along": "time", "sigma": sigma}
    panel = plot.predictive_check(model, X, Y, fit, jax.random.key(1), **options).axes[
        0
    ]
    medians = [np.median(Y[:, t == TIME]) for t in TIME[:4]]
    lines = [x for x in panel.lines if x.get_linestyle() != "None"]
    assert_allclose(lines[1].get_ydata(), medians, 0.01)
    pyplot.close("all")


def dose_response(dose, p):
    return 100 / (1 + dose / jnp.exp(p))


def test_a_logarithmic_axis_shows_the_curve_in_every_decade():
    dose = 1e-5 / 3 ** np.arange(10)
    y = dose_response(dose, -19.0) + np.random.default_rng(0).normal(size=10)
    fit = ox.curve_fit(dose_response, dose, y, -17.0)
    curve = plot.fits(dose_response, dose, y, fit, log_x=True).axes[0].lines[-1]
    x, drawn = curve.get_data()
    between = np.geomspace(dose[-1], dose[0], 1000)
    chords = np.interp(np.log(between), np.log(x), drawn)
    assert_allclose(chords, dose_response(between, fit.value), atol=0.2)
    pyplot.close("all")


def decay(t, p):
    return p["size"] * jnp.exp(-p["rate"] * t)


def test_residuals_of_a_right_model_show_no_funnel():
    t, p = np.linspace(0, 5, 2000), {"size": 100.0, "rate": 1.0, "cv": 0.1}
    y = decay(t, p) * np.random.default_rng(0).normal(1, 0.1, len(t))
    options = {"sigma": lambda mean, _, p: p["cv"] * mean, "below": y < 1}
    given = decay, t, np.maximum(y, 1)
    fit = ox.curve_fit(*given, p, **options)
    times, found = plot.diagnostics(*given, fit, **options).axes[-1].lines[0].get_data()
    assert_allclose([found[times // 1 == k].std() for k in range(4)], 1, atol=0.1)
    drawn = ox.simulate(decay, t, fit, jax.random.key(0), sigma=options["sigma"])
    assert_allclose(np.std(drawn / decay(t, fit.value)), fit.value["cv"], 0.05)
    pyplot.close("all")


@pytest.mark.slow
def test_a_global_fit_holds_what_is_shared_for_new_individuals():
    t, rng = np.linspace(0, 2, 7), np.random.default_rng(0)
    y = np.outer([1, 2, 3, 4, 5], np.exp(-t)) + rng.normal(0, 0.02, (5, 7))
    fit = ox.global_fit(
        decay, t, y[:3], {"size": 1.0, "rate": 0.5}, shared={"rate": True}
    )
    new, shape = (
        ox.fit_individuals(decay, t, y[3:], fit),
        np.exp(-fit.value["rate"] * t),
    )
    assert_allclose(new.value["size"], y[3:] @ shape / (shape @ shape), 1e-7)
    predicted = ox.residuals(decay, t, y[:3], fit)["predicted"]
    assert_allclose(predicted, np.outer(fit.value["size"], shape))
    assert ox.global_fit(decay, t, y[:3], fit).stats["num_steps"] <= 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda f: ox.simulate(model, X, f.value, jax.random.key(0)),
            "not its `value`",
        ),
        (lambda f: ox.simulate(model, X, f, 0), "`key` must come from"),
        (lambda f: ox.simulate(model, X, f, jax.random.key(0)), "`sigma`"),
        (lambda f: ox.residuals(model, X, Y, f), "`sigma`"),
        (lambda f: ox.compare([f, f]), "one by one"),
        (lambda f: ox.compare(f, f, names=["a"]), "`names` must name 2"),
        (lambda f: ox.save(f, "fit.npz"), r"save\(path, result\)"),
        (lambda f: ox.mixed_fit(model, X, Y, f), "Pass that function again"),
        (lambda f: ox.mixed_fit(model, X, Y, P0), "`random` must give"),
        (
            lambda f: ox.mixed_fit(
                model, X, Y, P0, random=RANDOM, correlated=[("a", "c")]
            ),
            "`correlated` names 'c'",
        ),
        (
            lambda f: ox.mixed_fit(
                model, X, Y, P0, random=RANDOM, correlated=["a", "b"]
            ),
            "`correlated` must",
        ),
        (
            lambda f: ox.mixed_fit(model, X, Y, f, sigma=lambda mean: mean),
            "`sigma` must",
        ),
        (
            lambda f: ox.mixed_fit(model, X, Y, f, sigma=sigma, below=0.3),
            "`below` must",
        ),
    ],
)
def test_a_mistake_names_its_argument(fit, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fit)
