"""`likelihood_fit`, against closed forms and R's `glm`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose

import optsolve
from optsolve import RESULTS, likelihood_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

COUNTS = np.array([3, 1, 4, 1, 5, 9, 2, 6])
SAMPLE = np.random.default_rng(0).normal(2, 3, size=20)


def normal(p, x):
    return stats.norm.logpdf(x, p["mean"], p["sd"])


def poisson(rate, counts):
    return stats.poisson.logpmf(counts, rate)


@pytest.mark.slow
def test_insects_as_r(by_r, table):
    data, r = table("insects"), by_r["insects"]
    data = pd.get_dummies(data["spray"], dtype=float).assign(A=1.0), data["count"]
    terms = lambda p, data: poisson(jnp.exp(data[0] @ p), data[1])
    fit = likelihood_fit(terms, np.zeros(6), data, interval="profile")
    robust = likelihood_fit(terms, np.zeros(6), data, errors="sandwich")
    values = lambda entry: list(entry.values())
    assert_allclose(fit.value, values(r["estimate"]))
    assert_allclose(fit.stderr, values(r["stderr"]), 1e-6)
    assert_allclose(robust.stderr, values(r["stderr_sandwich_hc0"]), 1e-6)
    limits = values(r["level95"]["profile_exact"])
    assert_allclose(np.transpose(fit.interval), limits, 1e-6)
    assert_allclose(
        [fit.log_likelihood, fit.aic, fit.bic], [r["loglik"], r["aic"], r["bic"]]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_normal_sample(dtype):
    start, sample = {"mean": 0.0, "sd": 1.0}, SAMPLE.astype(dtype)
    fit = likelihood_fit(lambda p, x: normal(p, x).sum(), start, sample, level=0.9)
    errors = SAMPLE.std() / np.sqrt([20, 40])
    assert_allclose(list(fit.stderr.values()), errors, 1e-4)
    limits = scipy.stats.norm.interval(0.9, SAMPLE.mean(), errors[0])
    assert_allclose([side["mean"] for side in fit.interval], limits, 1e-4)
    assert_allclose(fit.bic, 2 * np.log(20) + 2 * float(fit.fun), 1e-6)
    assert fit.stderr["sd"].dtype == fit.aic.dtype == dtype


@pytest.mark.slow
def test_profiles_and_sandwiches_of_a_batch_with_a_rate_on_its_bound():
    def fit(counts):
        options = {"interval": "profile", "errors": "sandwich", "throw": False}
        terms = lambda rate, n: jnp.where(n > 0, n * jnp.log(rate + 1e-300), 0) - rate
        return likelihood_fit(terms, 1.0, counts, bounds=(0, None), **options)

    fits = jax.jit(jax.vmap(fit))(np.stack([COUNTS, 0 * COUNTS]))
    assert fits.success.all()
    assert_allclose(fits.stderr[0], COUNTS.std() / 8**0.5)
    mean, rise = COUNTS.mean(), scipy.stats.chi2.ppf(0.95, 1) / 16
    excess = lambda rate: rate - mean - mean * np.log(rate / mean) - rise
    limits = [scipy.optimize.brentq(excess, mean, end) for end in (1, 9)]
    assert_allclose(np.transpose(fits.interval), [limits, [0, rise]], 1e-7)


def test_a_flat_direction_has_no_finite_error():
    terms = lambda p, x: normal({"mean": p[0] * p[1], "sd": p[2]}, x)
    for solver in (None, optsolve.BFGS()):
        fit = likelihood_fit(terms, np.array([1, 3, 2, 0.5]), SAMPLE, solver=solver)
        assert_allclose(
            fit.stderr, [np.inf, np.inf, SAMPLE.std() / 40**0.5, np.inf], 1e-6
        )
        assert fit.rank == 2


def test_a_saddle_is_a_failure():
    terms = lambda p, _: -((p[0] - 1) ** 2) + p[1] ** 2 - p[1] ** 4
    fit = likelihood_fit(terms, np.zeros(2), solver=optsolve.BFGS(), throw=False)
    # Either the solver found the way down, or the fit says that it did not.
    assert fit.value[1] != 0 or (not fit.success and np.isnan(fit.stderr).all())
    fit = likelihood_fit(terms, np.zeros(2))
    assert_allclose([abs(fit.value[1]), *fit.stderr], [0.5**0.5, 0.5**0.5, 0.5])
    assert np.isnan(fit.bic)


def test_derivatives_of_an_estimate_and_its_error():
    def found(scale):
        fit = likelihood_fit(normal, {"mean": 0.0, "sd": 1.0}, scale * SAMPLE)
        spread = fit.derive(lambda p: p["sd"] ** 2).stderr
        return jnp.array(
            [fit.value["sd"], fit.stderr["mean"], spread, fit.log_likelihood]
        )

    sd = SAMPLE.std()
    expected = [sd, sd / 20**0.5, 4 * sd**2 / 40**0.5, -20]
    assert_allclose(jax.jit(jax.jacrev(found))(1.0), expected, 1e-6)


def test_failures_and_mistakes():
    assert likelihood_fit(poisson, 1.0, [], throw=False).result == RESULTS.no_data
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"`likelihood_fit`.*nonfinite"):
        likelihood_fit(poisson, np.nan, COUNTS)
    with pytest.raises(ValueError, match=r"sandwich.*their sum"):
        likelihood_fit(lambda p, n: poisson(p, n).sum(), 1.0, COUNTS, errors="sandwich")
    with pytest.raises(TypeError, match=r"`log_likelihood\(params, data\)`"):
        likelihood_fit(lambda p: p, 1.0)
    with pytest.raises(TypeError, match="`log_likelihood` must return"):
        likelihood_fit(lambda p, _: None, 1.0)
    with pytest.raises(ValueError, match="needs normal noise"):
        likelihood_fit(poisson, 1.0, COUNTS).derive(jnp.log, predict=True)
