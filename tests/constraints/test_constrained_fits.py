"""A fit under an active constraint is the fit with one parameter eliminated."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

from optsolve import Constraint, curve_fit, likelihood_fit

RNG = np.random.default_rng(0)
SPECTRA = RNG.random((30, 3))
MEASURED = SPECTRA @ np.array([0.5, 0.3, 0.2]) + RNG.normal(0, 0.02, 30)
EXPAND = np.array([[1, 0], [0, 1], [-1, -1]])


def mixture(measured, lower, upper, **options):
    total = Constraint(
        lambda w, args: w.sum() if args is None else np.nan, lower, upper
    )
    options |= {"bounds": (0, 1), "constraints": [total, total]}
    return curve_fit(lambda x, w: x @ w, SPECTRA, measured, np.ones(3), **options)


def by_scipy(model, start):
    tight = {"xtol": 1e-14, "ftol": 1e-14}
    return scipy.optimize.curve_fit(model, SPECTRA, MEASURED, start, **tight)


def eliminated(total):
    value, covariance = by_scipy(lambda x, a, b: x @ [a, b, total - a - b], [0.3, 0.3])
    return np.append(value, total - value.sum()), EXPAND @ covariance @ EXPAND.T


@pytest.mark.slow
def test_weights_that_sum_to_one():
    limits = np.array([[1, 1], [0, 0.9], [0, 2]])
    fits = jax.jit(jax.vmap(lambda limits: mixture(MEASURED, *limits)))(limits)
    free = by_scipy(lambda x, *w: x @ w, np.ones(3))
    for i, (value, covariance) in enumerate([eliminated(1), eliminated(0.9), free]):
        assert_allclose(fits.value[i], value, rtol=1e-6)
        assert_allclose(fits.covariance[i], covariance, rtol=1e-5)
    assert fits.dof.tolist() == [28, 28, 27]
    pull = sum(fits.multipliers)
    assert pull[1] < 0 and pull[2] == 0


@pytest.mark.slow
def test_profile_limits_and_the_derivative_of_an_error():
    fit = mixture(MEASURED, 1, 1, interval="profile")
    half = scipy.stats.t.ppf(0.975, 28) * fit.stderr  # the model is linear
    assert_allclose(fit.interval, [fit.value - half, fit.value + half], rtol=1e-4)
    slope = jax.grad(lambda total: mixture(MEASURED, total, total).stderr[2])(1.1)
    ends = [eliminated(total)[1][2, 2] ** 0.5 for total in (1.101, 1.099)]
    assert_allclose(slope, (ends[0] - ends[1]) / 0.002, rtol=1e-3)


@pytest.mark.slow
def test_a_fit_through_an_adaptive_solve_succeeds(standard_promotion):
    times = np.linspace(0.5, 6, 12)
    exactly = lambda t, k: (
        k[0] / (k[1] - k[0]) * (np.exp(-k[0] * t) - np.exp(-k[1] * t))
    )

    def model(times, k):
        term = diffrax.ODETerm(
            lambda t, y, k: jnp.stack([-k[0] * y[0], k[0] * y[0] - k[1] * y[1]])
        )
        options = {
            "saveat": diffrax.SaveAt(ts=times),
            "stepsize_controller": diffrax.PIDController(1e-3, 1e-5),
        }
        start = jnp.array([1.0, 0.0])
        return diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 6, None, start, k, **options
        ).ys[:, 1]

    seen = exactly(times, [1.5, 0.5])[None] + np.random.default_rng(0).normal(
        0, 0.01, (16, 12)
    )
    total = Constraint(lambda k, _: k.sum(), 2, 2)
    fit = lambda y: curve_fit(
        model, times, y, np.ones(2), bounds=(0, 5), constraints=total
    )
    fits = jax.vmap(fit)(seen)
    reduced = lambda t, k: exactly(t, [k, 2 - k])
    expected = [scipy.optimize.curve_fit(reduced, times, y, 1.4)[0][0] for y in seen]
    assert (np.abs(fits.value[:, 0] - np.array(expected)) < fits.stderr[:, 0] / 2).all()


@pytest.mark.slow
def test_a_curved_constraint_adds_its_curvature():
    """Amplitudes on the unit sphere, whose squares are a multinomial's shares."""
    counts = np.array([50.0, 30.0, 20.0])
    fit = likelihood_fit(
        lambda roots, counts: counts * jnp.log(roots**2),
        np.ones(3),
        counts,
        bounds=(0, None),
        constraints=Constraint(lambda roots, _: roots @ roots, 1, 1),
    )
    shares = counts / 100
    assert_allclose(fit.value**2, shares, rtol=1e-9)
    assert_allclose(fit.stderr, np.sqrt((1 - shares) / 400), rtol=1e-8)
    assert_allclose(fit.multipliers[0], -100, rtol=1e-8)
    assert_allclose(fit.aic, 2 * 2 - 2 * fit.log_likelihood)
