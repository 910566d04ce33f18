"""Estimated noise and censoring, against SciPy's minimum of the same likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.differentiate
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose
from scipy.stats import norm

import optsolve as ox
from optsolve._fits.normal import Observed

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")

T, LOW, HIGH = np.linspace(0, 4, 40), 0.5, 9.0


def decay(t, p):
    return p[0] * jnp.exp(-p[1] * t)


def proportional(mean, _, p):
    return p[2] * mean


def censored(y):
    return y.clip(LOW, HIGH), {"below": y < LOW, "above": y > HIGH}


def log_terms(y, mean, sd):
    beyond = np.where(y < LOW, norm.logcdf(LOW, mean, sd), norm.logsf(HIGH, mean, sd))
    return np.where((y < LOW) | (y > HIGH), beyond, norm.logpdf(y, mean, sd))


def by_scipy(cost, start):
    options = {"method": "nelder-mead", "options": {"maxfev": 5000}, "tol": 1e-8}
    found = scipy.optimize.minimize(cost, start, **options)
    many = lambda v: np.apply_along_axis(cost, 0, v)
    options = {"initial_step": 2e-3, "order": 2, "maxiter": 1}
    hessian = scipy.differentiate.hessian(many, found.x, **options).ddf
    return found.x, np.sqrt(np.linalg.inv(hessian).diagonal()), -found.fun


def sample(seed, size=10.0):
    return size * np.exp(-T) * np.random.default_rng(seed).normal(1, 0.15, len(T))


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)]
)
def test_a_curve_with_proportional_noise_and_both_limits(dtype):
    y = sample(0)
    mean = lambda v: v[0] * np.exp(-v[1] * T)
    cost = lambda v: -log_terms(y, mean(v), v[2] * mean(v)).sum()
    value, errors, likelihood = by_scipy(cost, [10, 1, 0.15])
    seen, flags = censored(y)
    given = T.astype(dtype), seen.astype(dtype), np.array([3, 0.3, 1], dtype)
    fit = ox.curve_fit(decay, *given, sigma=proportional, **flags)
    assert_allclose((fit.value - value) / errors, 0, atol=1e-3)
    assert_allclose(fit.stderr, errors, 2e-3)
    assert_allclose(
        [fit.log_likelihood, fit.aic], [likelihood, 6 - 2 * likelihood], 1e-4
    )


def test_censoring_alone_estimates_one_level():
    y = 10 * np.exp(-T) + np.random.default_rng(1).normal(0, 0.4, len(T))
    cost = lambda v: -log_terms(y, v[0] * np.exp(-v[1] * T), v[2]).sum()
    value, errors, likelihood = by_scipy(cost, [10, 1, 0.4])
    seen, flags = censored(y)
    fit = ox.curve_fit(decay, T, seen, np.array([3, 0.3]), **flags)
    assert_allclose([fit.value, fit.stderr], [value[:2], errors[:2]], 1e-3)
    assert_allclose(
        [fit.log_likelihood, fit.aic], [likelihood, 6 - 2 * likelihood], 1e-7
    )


@pytest.mark.slow
def test_derivatives_in_the_data_are_exact():
    seen, flags = censored(sample(0))
    options = {"sigma": proportional, **flags}
    found = lambda y: ox.curve_fit(decay, T, y, np.array([3, 0.3, 1]), **options).value
    slope, along = jax.jit(lambda *x: jax.jvp(found, x[:1], x[1:])), np.cos(T)
    ends = [slope(seen + h * along, along)[0] for h in (1e-3, -1e-3)]
    assert_allclose(slope(seen, along)[1], (ends[0] - ends[1]) / 2e-3, 1e-4, 1e-5)


@pytest.mark.slow
def test_a_global_fit():
    y = np.stack([sample(i, size) for i, size in enumerate([6, 10, 14])])
    mean = lambda v: np.outer(v[:3], np.exp(-v[3] * T))
    cost = lambda v: -log_terms(y, mean(v), v[4] * mean(v)).sum()
    value, errors, likelihood = by_scipy(cost, [6, 10, 14, 1, 0.15])
    seen, flags = censored(y)
    options = {"shared": [False, True, True], "sigma": proportional, **flags}
    fit = ox.global_fit(decay, T, seen, [3.0, 0.3, 1.0], **options)
    assert_allclose(
        [np.hstack(fit.value), np.hstack(fit.stderr)], [value, errors], 2e-3
    )
    assert_allclose(fit.log_likelihood, likelihood, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "foce"])
def test_a_population_by_quadrature(method):
    sizes = np.exp(np.random.default_rng(9).normal(2, 0.4, 20))
    y = np.stack([sample(i, size) for i, size in enumerate(sizes)])[:, ::6]
    t, grid = T[::6], np.linspace(-6, 6, 161)

    def cost(v):
        mean = np.exp(v[0] + v[3] * grid[:, None] - v[1] * t)
        each = log_terms(y[:, None], mean, v[2] * mean).sum(2) + norm.logpdf(grid)
        return -np.log(np.trapezoid(np.exp(each), grid)).sum()

    value, errors, likelihood = by_scipy(cost, [2, 1, 0.15, 0.4])
    model, (seen, flags) = lambda t, p: jnp.exp(p[0] - p[1] * t), censored(y)
    options = {"random": [0.5, None, None], "sigma": proportional, "nodes": 15, **flags}
    fit = ox.mixed_fit(model, t, seen, [1.0, 0.5, 0.5], method=method, **options)
    found = [*fit.value, fit.spread[0]], [*fit.stderr, fit.spread_stderr[0]]
    assert_allclose(found, [value, errors], 3e-3)
    assert_allclose(fit.log_likelihood, likelihood, atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_censored_cost_has_its_slope_and_curvature_far_out(dtype):
    w = np.array([-1e9, -1e4, -300, -21, -6.01, -5.99, -1, 0, 3, 12], dtype)
    limit = Observed(np.zeros(len(w), dtype), None, np.ones(len(w), dtype))
    slope = jax.grad(lambda w: limit.costs(-w, dtype(1)).sum())
    found = jax.jit(lambda w: jax.jvp(slope, (w,), (jnp.ones_like(w),)))(w)
    w, rtol = w.astype(float), 1000 * np.finfo(dtype).eps
    ratio = (2 / np.pi) ** 0.5 / scipy.special.erfcx(-w / 2**0.5)
    assert_allclose(found[0], -ratio, rtol)
    far = 1 - 1 / np.minimum(w, -1) ** 2 + 6 / np.minimum(w, -1) ** 4
    assert_allclose(found[1], np.where(w < -100, far, ratio * (ratio + w)), rtol)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_observation_far_past_its_limit_has_finite_derivatives(dtype):
    w = np.append(np.arange(0, 45, 0.25), [1e3, 1e8]).astype(dtype)
    limit = Observed(np.zeros(len(w), dtype), None, np.ones(len(w), dtype))
    information = lambda w: jnp.square(limit.weights(-w, dtype(1))[1]).sum()
    slope = jax.grad(information)
    found = jax.jit(lambda w: jax.jvp(slope, (w,), (jnp.ones_like(w),)))(w)
    assert np.isfinite(found).all()
    assert_allclose(np.array(found)[:, w > 13], 0, atol=1e-20)
