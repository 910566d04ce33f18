"""`mixed_fit` on simulated data, against closed forms and plain quadrature."""

import runpy
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import stats
from matplotlib import pyplot
from numpy.testing import assert_allclose

from optsolve import RESULTS, likelihood_fit, mixed_fit, plot, summary

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("quick_compilation")
SLOW = pytest.mark.slow

RNG = np.random.default_rng(0)
T = np.arange(6.0)
DESIGN = np.stack([T**0, T], 1)
COEFFICIENTS = RNG.multivariate_normal([10, 2], [[4, 0.6], [0.6, 0.5]], 25)
Y = COEFFICIENTS @ DESIGN.T + RNG.normal(0, 0.8, (25, 6))
SEEN = (RNG.random(Y.shape) < 0.8) & (np.arange(25) != 3)[:, None]
P0, RANDOM = {"a": 5.0, "b": 1.0}, {"a": 1.0, "b": 1.0}


def line(t, p):
    return p["a"] + p["b"] * t


def linear_log_likelihood(v, y=Y):
    """Each individual's, from the means, spreads, correlation and noise."""
    across = v[2] * v[3] * v[4]
    effects = jnp.array([[v[2] ** 2, across], [across, v[3] ** 2]])
    covariance = DESIGN @ effects @ DESIGN.T + v[5] ** 2 * np.eye(6)

    def one(y, seen):
        own = jnp.where(seen[:, None] & seen[None], covariance, np.eye(6) / (2 * np.pi))
        miss = jnp.where(seen, y - DESIGN @ v[:2], 0)
        return stats.multivariate_normal.logpdf(miss, np.zeros(6), own)

    return jax.vmap(one)(y, SEEN)


def flat(value, spread, correlation, noise):
    return np.array(jax.tree.leaves((value, spread, correlation, noise)))


@pytest.fixture(scope="module")
def lines():
    """Ordinary, from three starts; an unmasked NaN; nothing observed."""

    def fit(y, mask, scale):
        p0, random = jax.tree.map(lambda x: scale * x, ({"a": 10, "b": 2}, RANDOM))
        options = {"random": random, "correlated": True, "mask": mask, "throw": False}
        return mixed_fit(line, T, y, p0, **options)

    y = np.where(SEEN, Y, np.nan)
    broken = np.where(np.arange(25)[:, None] == 7, np.nan, y)
    ys, masks = np.stack([y, y, y, broken, y]), np.stack([SEEN] * 4 + [SEEN & False])
    return jax.jit(jax.vmap(fit))(ys, masks, np.array([1, 3, 1 / 3, 1, 1]))


def test_a_linear_model_has_its_closed_form(lines):
    fit = lines[0]
    v = flat(fit.value, fit.spread, fit.effect_correlation[0, 1], fit.noise)
    total = lambda v: linear_log_likelihood(v).sum()
    value, gradient, hessian = jax.jit(
        lambda v: (total(v), jax.grad(total)(v), jax.hessian(total)(v))
    )(v)
    covariance = np.linalg.inv(-hessian)
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(fit.log_likelihood, value, 1e-10)
    assert_allclose(covariance @ gradient / errors, 0, atol=1e-5)
    assert_allclose(fit.covariance, covariance[:2, :2], 1e-5)
    found = flat(None, fit.spread_stderr, None, fit.noise_stderr)
    assert_allclose(found, errors[[2, 3, 5]], 1e-5)
    assert_allclose(
        [fit.aic, fit.bic], np.array([12, 6 * np.log(SEEN.sum())]) - 2 * value
    )
    new = fit.derive(lambda p: line(2.0, p), predict=True)
    assert_allclose(
        new.stderr**2, [1, 2] @ covariance[:2, :2] @ [1, 2] + v[5] ** 2, 1e-5
    )
    assert_allclose(lines.log_likelihood[:3], value, 1e-10)


def test_effects_are_the_best_linear_predictions(lines):
    fit, rows = lines[0], DESIGN[SEEN[0]]
    spread, noise = flat(None, fit.spread, None, None), fit.noise["additive"]
    prior = np.linalg.inv(np.outer(spread, spread) * fit.effect_correlation)
    posterior = np.linalg.inv(prior + rows.T @ rows / noise**2)
    expected = posterior @ rows.T @ (Y[0] - line(T, fit.value))[SEEN[0]] / noise**2
    frame = fit.to_frame()
    assert_allclose(frame.loc[0, ["a_effect", "b_effect"]].tolist(), expected, 1e-6)
    errors = frame[["a_stderr", "b_stderr"]].to_numpy()
    assert_allclose(errors[[0, 3]], [np.sqrt(posterior.diagonal()), spread], 1e-6)
    assert_allclose(frame["b"], fit.value["b"] + fit.effects["b"])
    assert frame["result"][3] == "no_data" and fit.effects["a"][3] == 0
    shrinkage = 1 - np.delete(fit.effects["a"], 3).std(ddof=1) / spread[0]
    assert_allclose(fit.shrinkage["a"], shrinkage)
    text = summary(fit)
    assert f"{shrinkage:.1%}" in text and "correlation of a, b" in text
    assert lines.to_frame()["a_spread_stderr"][0] == fit.spread_stderr["a"]


def test_failures_are_named(lines):
    assert lines[3].result == RESULTS.nonfinite_input
    assert lines[4].result == RESULTS.no_data
    assert lines.stats["failed_individual"].tolist() == [-1, -1, -1, 7, -1]
    assert "Individuals that failed: 7\n" in summary(lines[3])
    assert np.isnan([lines.stderr["a"][3:], lines.spread_stderr["a"][3:]]).all()
    assert summary(lines).startswith("3 of 5 successful")


def test_plots(lines):
    fit = lines[0]
    _, own, typical = plot.fits(line, T, Y, fit, mask=SEEN).axes[1].lines
    assert_allclose(typical.get_ydata(), line(typical.get_xdata(), fit.value))
    assert_allclose(own.get_ydata()[0], fit.value["a"] + fit.effects["a"][1])
    axes = plot.diagnostics(line, T, Y, fit, mask=SEEN).axes
    predicted, weighted = axes[2].lines[0].get_data()
    assert_allclose(predicted, (fit.to_frame()[["a", "b"]].to_numpy() @ DESIGN.T)[SEEN])
    assert_allclose(weighted, (Y[SEEN] - predicted) / fit.noise["additive"])
    pyplot.close("all")


def scaled(x, p):
    return p * jnp.log(x)


@pytest.mark.slow
def test_a_spread_of_zero_undefined_padding_and_an_error_that_names(capsys):
    x = np.tile([2, 3, 4, 0], (12, 1)).astype(np.float32)
    # Every individual has the same least-squares slope.
    noise = np.outer(RNG.normal(size=12), [np.log(3), -np.log(2), 0, 0])
    y = np.float32(1.5 * np.log(x.clip(1)) + noise)
    options = {"random": 0.5, "mask": x > 0, "progress": True}
    fit = mixed_fit(scaled, x, y, 1.0, **options)
    assert fit.spread < 1e-3 and fit.value.dtype == fit.spread.dtype == np.float32
    sd = np.sqrt(np.square(noise).sum() / 36)
    expected = [1.5, sd, sd / np.sqrt(np.square(np.log(x.clip(1))).sum())]
    assert_allclose([fit.value, fit.noise["additive"], fit.stderr], expected, 2e-3)
    jax.effects_barrier()
    assert "objective=" in capsys.readouterr().err
    x[5, 1] = -1
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"nonfinite.*individual 5"):
        mixed_fit(scaled, x, y, 1.0, **options | {"mask": x != 0})


@SLOW
def test_combined_noise_by_quadrature_is_the_integral():
    t, rng = np.linspace(0, 3, 5), np.random.default_rng(1)
    model = lambda t, p: p[0] * jnp.exp(-jnp.exp(p[1]) * t)
    mean = 10 * np.exp(-np.outer(np.exp(rng.normal(0, 0.3, 30)), t))
    y = rng.normal(mean, np.hypot(0.2, 0.1 * mean))
    options = {"random": [None, 0.5], "noise": "combined", "errors": "sandwich"}
    fit = mixed_fit(model, t, y, np.array([5, 0.5]), nodes=15, **options)
    grid = np.linspace(-7, 7, 281)

    def terms(v, y):
        mean = jax.vmap(lambda z: model(t, (v[0], v[1] + v[2] * z)))(grid)[None]
        each = stats.norm.logpdf(y[:, None], mean, jnp.hypot(v[3], v[4] * mean)).sum(2)
        return jax.nn.logsumexp(each + scipy.stats.norm.logpdf(grid)[None], 1) + np.log(
            0.05
        )

    exact = likelihood_fit(
        terms, np.array([10, 0, 0.3, 0.2, 0.1]), y, errors="sandwich"
    )
    found = [*fit.value, fit.spread[1], *fit.noise.values()]
    errors = [*fit.stderr, fit.spread_stderr[1], *fit.noise_stderr.values()]
    assert_allclose([found, errors], [exact.value, exact.stderr], 1e-3)
    assert_allclose(fit.log_likelihood, exact.log_likelihood, atol=1e-4)


BALANCED = RNG.normal(3 + RNG.normal(0, 2, (10, 1)), 1, (10, 4))


def one_way(y, **options):
    return mixed_fit(lambda _, p: p, None, y, 1.0, random=1.0, **options)


@pytest.mark.slow
def test_derivatives_in_the_data():
    def found(y):
        fit = one_way(y)
        return jnp.array([fit.value, fit.stderr, fit.spread, fit.effects[0], fit.fun])

    def exact(y):
        between, within = y.mean(1).var(), y.var(1, ddof=1).mean()
        effect = (1 - within / 4 / between) * (y[0].mean() - y.mean())
        cost = 5 * jnp.log(between) + 15 * jnp.log(within)
        spread = jnp.sqrt(between - within / 4)
        return jnp.array([y.mean(), jnp.sqrt(between / 10), spread, effect, cost])

    expected = jax.jit(jax.jacrev(exact))(BALANCED)
    assert_allclose(jax.jit(jax.jacrev(found))(BALANCED), expected, atol=1e-6)


@SLOW
def test_profile_limits_and_bounds():
    fit = one_way(BALANCED, interval="profile", bounds=(BALANCED.mean() - 0.1, None))
    means, rise = BALANCED.mean(1), scipy.stats.chi2.ppf(0.95, 1)
    upper = means.mean() + np.sqrt(means.var() * np.expm1(rise / 10))
    assert_allclose(fit.interval, [means.mean() - 0.1, upper], 1e-5)


@SLOW
def test_the_example_recovers_its_population(capsys):
    example = runpy.run_path(
        str(Path(__file__).parents[2] / "examples/mixed_effects.py")
    )
    example["main"]()
    rows = [row.split("  ") for row in capsys.readouterr().out.splitlines()]
    printed = {row[0]: list(filter(None, row))[1:3] for row in rows}
    truth = {f"spread of {name}": x for name, x in example["SPREAD"].items()}
    for name, x in (truth | example["TYPICAL"] | {"additive noise": 0.5}).items():
        value, stderr = map(float, printed[name])
        assert abs(value - x) < 3 * stderr < 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes": 101}, r"10,201 quadrature points.*`nodes=100`"),
        ({"nodes": 0}, "`nodes` must be a positive"),
        ({"random": {"c": 1.0}}, r"`random` must be.*like `p0`"),
        ({"random": {"a": 0.0}}, "`random` must hold positive"),
        ({"random": {}}, "`random` names no parameter"),
        ({"noise": "normal"}, "`noise` must be one of"),
        ({"noise": lambda y, mean: y}, "`noise` must take four"),
        ({"noise": lambda y, *_: y.sum()}, "`noise` must return the log density"),
        ({"noise": lambda y, *_: y, "method": "foce"}, "expected information"),
        ({"method": "saem"}, "`method` must be one of"),
        ({"y": 1.0}, "leading axis of individuals"),
        ({"y": np.ones(40)}, "column of a long table.*group"),
        ({"random": ["slope"]}, "`random`.*a dict with keys from"),
        ({"y": Y[:6]}, "one for each individual or one for each observation"),
        ({"model": lambda t, p: t[1:]}, "`model` must return a pytree like `y`"),
    ],
)
def test_mistakes(change, message):
    given = {"model": line, "x": T, "y": Y, "p0": P0, "random": RANDOM}
    with pytest.raises((TypeError, ValueError), match=message):
        mixed_fit(**given | change)
