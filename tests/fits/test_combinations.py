"""Arguments of the fits that are seldom given together, against closed forms."""

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import optsolve as ox
import optsolve.plot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]
X = np.linspace(1, 2, 5)
ROWS = np.random.default_rng(0).normal(np.linspace(1, 3, 6)[:, None] * X, 0.1)


def line(x, slope):
    return slope * x


def shifted_line(x, p):
    return p["slope"] * x + p["shift"]


def test_after_a_fit_with_correlated_noise():
    sigma = 0.01 * 0.7 ** np.abs(np.subtract.outer(range(5), range(5)))
    fit = ox.curve_fit(line, X, ROWS[0], 1.0, sigma=sigma, absolute_sigma=True)
    weighted = ox.residuals(line, X, ROWS[0], fit, sigma=sigma)["weighted"]
    whitened = np.linalg.solve(np.linalg.cholesky(sigma), ROWS[0] - fit.value * X)
    assert_allclose(weighted, whitened, 1e-8)

    draw = lambda key: ox.simulate(line, X, fit, key, sigma=sigma)
    draws = jax.vmap(draw)(jax.random.split(jax.random.key(0), 4_000))
    assert_allclose(np.cov(draws.T), sigma, 0, 1e-3)

    ax = matplotlib.figure.Figure().subplots()
    ox.plot.fits(line, X, ROWS[0], fit, sigma=sigma, axes=ax)
    bars = np.array(ax.collections[-1].get_segments())[..., 1]
    assert_allclose(bars, ROWS[0][:, None] + [-0.1, 0.1], 1e-8)


def test_a_complex_interval_has_the_error_of_each_part():
    fit = ox.curve_fit(line, X, ROWS[0] + 1j * ROWS[1], 1j)
    margin = scipy.stats.t.ppf(0.975, 8) * fit.stderr
    assert_allclose(fit.interval, [fit.value - margin, fit.value + margin], 1e-8)


def test_a_new_individual_moves_with_its_data():
    fit = ox.mixed_fit(line, X, ROWS, 2.0, random=1.0)
    slope = lambda y: ox.fit_individuals(line, X, y[None], fit).value[0]
    exact = X / (X @ X + (fit.noise["additive"] / fit.spread) ** 2)
    assert_allclose(jax.grad(slope)(ROWS[0]), exact, 1e-8)


def test_a_global_fit_within_bounds_and_then_new_individuals():
    start, bounds = {"slope": 1.5, "shift": 0.0}, ({"slope": 1.2}, None)
    options = {"shared": {"slope": False, "shift": True}, "bounds": bounds}
    plain = ox.global_fit(shifted_line, X, ROWS, start, **options)
    slopes = np.maximum((ROWS - plain.value["shift"]) @ X / (X @ X), 1.2)
    assert slopes[0] == 1.2
    assert_allclose(plain.value["slope"], slopes, 1e-8)
    again = ox.fit_individuals(shifted_line, X, ROWS[:2], plain)
    assert_allclose(again.value["slope"], slopes[:2], 1e-8)

    # With nothing censored, the likelihood has the same maximum.
    below = np.zeros(ROWS.shape, bool)
    censored = ox.global_fit(shifted_line, X, ROWS, start, below=below, **options)
    assert_allclose(censored.value["slope"], slopes, 1e-6)
    errors = lambda p: shifted_line(X, {"shift": p[0], "slope": p[2:, None]}) - ROWS
    cost = lambda p: -jax.scipy.stats.norm.logpdf(errors(p), 0, p[1]).sum()
    best = np.array([plain.value["shift"], 1, *slopes])
    best[1] = np.sqrt(np.mean(errors(best) ** 2))
    exact = np.sqrt(np.diag(np.linalg.inv(jax.jit(jax.hessian(cost))(best))))
    assert_allclose(censored.stderr["shift"], exact[0], 1e-6)
    assert_allclose(censored.stderr["slope"], exact[2:], 1e-6)


def test_a_mixed_fit_through_a_loop_is_not_changed_by_a_slack_bound():
    def by_loop(x, slope):
        add = lambda carry: (carry[0] + 1, carry[1] + slope * x / 2)
        return jax.lax.while_loop(lambda c: c[0] < 2, add, (0, jnp.zeros(5)))[1]

    fit = ox.mixed_fit(by_loop, X, ROWS, 2.0, random=1.0, bounds=(1.5, 2.5))
    slopes = ROWS @ X / (X @ X)
    assert_allclose(fit.value, slopes.mean(), 1e-5)
    variance = fit.spread**2 + fit.noise["additive"] ** 2 / (X @ X)
    assert_allclose(variance, slopes.var(), 1e-4)
