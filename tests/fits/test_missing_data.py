"""Masked observations affect no value and no derivative."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from optsolve import RESULTS, curve_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.linspace(0.5, 4, 8)
Y = 2 * np.exp(-0.5 * X) + 0.05 * np.random.default_rng(0).normal(size=8)
SEEN = np.array([0, 1, 1, 0, 1, 1, 0, 0], bool)


def padded(x, fill=np.nan):
    return np.where(SEEN, x, fill)


def proportional(basis, y):
    """The estimate of `a` in `y = a * basis`, plus its standard error."""
    a = basis @ y / (basis @ basis)
    variance = jnp.square(a * basis - y).sum() / (len(y) - 1)
    return a + jnp.sqrt(variance / (basis @ basis))


@pytest.mark.parametrize(
    ("x", "basis"),
    [
        (padded([X, X**2]), lambda x: x[0] + x[1]),
        (padded([X, X**2]).T, lambda x: x[:, 0] + x[:, 1]),
        ({"t": padded(X), "cap": np.full(3, np.inf)}, lambda x: x["t"] + x["t"] ** 2),
    ],
    ids=["columns", "rows", "unrelated leaf"],
)
def test_the_model_never_sees_a_masked_nan(x, basis):
    def model(x, a):
        cap = x["cap"][0] if isinstance(x, dict) else np.inf
        # Any NaN spoils every prediction, and so does a changed cap.
        return a * jnp.minimum(basis(x), cap) + 0 * basis(x).sum()

    fit = curve_fit(model, x, padded(Y), 1.0, sigma=padded(2.0), mask=SEEN)
    assert_allclose(fit.value + fit.stderr, proportional((X + X**2)[SEEN], Y[SEEN]))
    assert fit.dof == 3 and not fit.fun[~SEEN].any()


def test_each_named_series_has_its_own_mask():
    model = lambda x, a: {name: a * t + 0 * t.sum() for name, t in x.items()}
    x, y = ({"a": padded(v), "b": np.where(SEEN, np.nan, v)} for v in (X, Y))
    fit = curve_fit(model, x, y, 1.0, mask={"a": SEEN, "b": ~SEEN})
    assert_allclose(fit.value + fit.stderr, proportional(X, Y))


def test_a_finite_masked_x_still_drives_the_model():
    fit = curve_fit(lambda x, a: a * jnp.cumsum(x), X, padded(Y), 1.0, mask=SEEN)
    assert_allclose(fit.value + fit.stderr, proportional(X.cumsum()[SEEN], Y[SEEN]))


@jax.jit
def population_gradients(w, xs, ys, masks):
    """The model is NaN at zero, and so are its derivatives."""

    def loss(w, xs, ys):
        model = lambda x, a: a * x * jnp.log(w * x)
        one = lambda x, y, mask: curve_fit(model, x, y, 1.0, mask=mask, throw=False)
        fits = jax.vmap(one)(xs, ys, masks)
        return jnp.where(fits.success, fits.value + fits.stderr, 0).sum(), fits

    return jax.grad(loss, (0, 1, 2), has_aux=True)(w, xs, ys)


@pytest.mark.parametrize("fill", [np.nan, np.inf, 0.0, -1.0])
def test_gaps_and_failed_individuals_add_nothing_to_gradients(fill):
    xs = np.stack([padded(X, fill), np.full(8, fill), padded(X), X])
    ys = np.stack([padded(Y), np.full(8, np.nan), Y, padded(Y)])
    masks = np.stack([SEEN, SEEN & False, SEEN | True, SEEN | True])
    (dw, dx, dy), fits = population_gradients(1.5, xs, ys, masks)
    exact = lambda w, x, y: proportional((x * jnp.log(w * x))[SEEN], y[SEEN])
    expected = jax.grad(exact, (0, 1, 2))(1.5, X, Y)
    for found, wanted in zip((dw, dx[0], dy[0]), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-6)
    assert not dx[1:].any() and not dy[1:].any()
    assert (fits.result == RESULTS.no_data).tolist() == [0, 1, 0, 0]
    assert (fits.result == RESULTS.nonfinite_input).tolist() == [0, 0, 1, 1]
    assert np.isnan(fits.stderr[1:]).all()


@pytest.mark.slow
def test_many_shared_weights_with_nan_padding():
    features = lambda x, w: jnp.tanh(x[:, None] * w[None]).mean(1)

    def found(w):
        model = lambda x, a: a * features(x, w)
        fit = curve_fit(model, padded(X), padded(Y), 1.0, mask=SEEN)
        return fit.value + fit.stderr

    exact = lambda w: proportional(features(X[SEEN], w), Y[SEEN])
    w = np.linspace(0.1, 1, 200)
    assert_allclose(jax.jit(jax.grad(found))(w), jax.grad(exact)(w), rtol=1e-6)


def test_no_data_raises():
    with pytest.raises(eqx.EquinoxRuntimeError, match="no_data"):
        curve_fit(jnp.multiply, X, Y, 1.0, mask=False)


@pytest.mark.slow
def test_ragged_save_times_of_an_ode(standard_promotion):
    def found(rate):
        def model(times, start):
            term = diffrax.ODETerm(lambda t, y, args: -rate * y)
            saveat = diffrax.SaveAt(ts=times)
            return diffrax.diffeqsolve(
                term, diffrax.Tsit5(), 0.0, times[-1], 0.05, start, saveat=saveat
            ).ys

        one = lambda x, mask: curve_fit(model, x, Y, 1.0, mask=mask, throw=False)
        xs = np.stack([padded(X), np.full(8, np.nan)])
        fits = jax.vmap(one)(xs, np.isfinite(xs))
        return jnp.where(fits.success, fits.value + fits.stderr, 0).sum()

    exact = lambda rate: proportional(jnp.exp(-rate * X[SEEN]), Y[SEEN])
    expected = jax.value_and_grad(exact)(0.4)
    assert_allclose(jax.jit(jax.value_and_grad(found))(0.4), expected, rtol=1e-5)
