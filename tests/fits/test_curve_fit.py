"""Estimates and standard errors, against SciPy and closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optsolve
from optsolve import RESULTS, curve_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.linspace(0, 4, 12)
NOISE = np.random.default_rng(0).normal(size=12)
Y = 3 * np.exp(-0.7 * X) + 0.5 + 0.05 * NOISE
SIGMA = 0.05 + 0.02 * X
P0 = np.array([1.0, 1.0, 0.0])
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def decay(x, p):
    return p[0] * jnp.exp(-p[1] * x) + p[2]


def line(x, p):
    return p[0] + p[1] * x


def by_scipy(y, **options):
    model = lambda x, a, k, c: a * np.exp(-k * x) + c
    options = {"p0": P0, "method": "trf", "jac": "3-point", **TIGHT, **options}
    return scipy.optimize.curve_fit(model, X, y, **options)


def regression(design, y):
    """The estimates and covariance of a linear model."""
    inverse = np.linalg.pinv(design)
    residual = design @ inverse @ y - y
    variance = residual @ residual / (len(y) - design.shape[1])
    return inverse @ y, variance * inverse @ inverse.T


def assert_matches(fit, value, covariance, rtol=1e-6):
    assert_allclose(fit.value, value, rtol=rtol)
    assert_allclose(fit.covariance, covariance, rtol=10 * rtol)
    assert_allclose(fit.stderr, np.sqrt(np.diag(covariance)), rtol=10 * rtol)


@pytest.mark.parametrize(
    "options", [{}, {"sigma": SIGMA}, {"sigma": SIGMA, "absolute_sigma": True}]
)
def test_agrees_with_scipy(options):
    fit = curve_fit(decay, X, Y, P0, **options)
    assert isinstance(fit, optsolve.Solution)
    assert_matches(fit, *by_scipy(Y, **options))
    assert (fit.rank, fit.dof) == (3, 9)
    assert_allclose(fit.fun, (decay(X, fit.value) - Y) / options.get("sigma", 1))


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
@pytest.mark.slow
def test_a_robust_fit_agrees_with_scipy(loss):
    y, start = Y + 2.0 * (np.arange(12) == 5), np.array([2.9, 0.7, 0.5])
    fit = curve_fit(decay, X, y, start, loss=loss, f_scale=0.1)
    assert_matches(fit, *by_scipy(y, p0=start, loss=loss, f_scale=0.1), rtol=1e-5)


def test_an_active_bound_is_ignored_in_the_errors_as_in_scipy():
    bounds = ([-np.inf, 0, 0], [np.inf, 0.6, 1])
    fit = curve_fit(decay, X, Y, P0, bounds=bounds)
    assert fit.value[1] == 0.6
    assert_matches(fit, *by_scipy(Y, p0=[1, 0.5, 0.1], bounds=bounds))


def test_a_frozen_parameter_has_no_error_and_costs_no_degree_of_freedom():
    fit = curve_fit(decay, X, Y, P0, bounds=([None, 0.7, None], [None, 0.7, None]))
    value, covariance = regression(np.stack([np.exp(-0.7 * X), X**0], 1), Y)
    assert_allclose(fit.value, [value[0], 0.7, value[1]])
    assert_allclose(fit.covariance[::2, ::2], covariance)
    assert not fit.covariance[1].any() and fit.stderr[1] == 0
    assert (fit.rank, fit.dof) == (2, 10)


def test_a_product_of_parameters_is_not_identified():
    fit = curve_fit(lambda x, p: p[0] * p[1] * x, X, 2 * X + 0.1 * NOISE, [1.0, 3.0])
    assert fit.success and (fit.rank, fit.dof) == (1, 11)
    assert fit.stderr == [np.inf, np.inf]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_identified_parameters_keep_their_errors(dtype):
    model = lambda x, p: p["a"] * p["b"] * x + 1e-6 * p["c"] + p["d"] * x**2
    start = {"a": 1.0, "b": 3.0, "c": 1e6, "d": 0.1, "unused": 1.0}
    fit = curve_fit(model, X.astype(dtype), Y.astype(dtype), start)
    _, covariance = regression(np.stack([X, 1e-6 * X**0, X**2], 1), Y)
    _, c, d = np.sqrt(np.diag(covariance))
    assert_allclose(list(fit.stderr.values()), [np.inf, np.inf, c, d, np.inf], 1e-4)
    assert_allclose(fit.covariance[2:4, 2:4], covariance[1:, 1:], 1e-4)
    assert fit.rank == 3
    assert {x.dtype.type for x in jax.tree.leaves((fit.value, fit.stderr))} == {dtype}


def test_many_parameters_with_one_redundant_pair():
    rng = np.random.default_rng(1)
    design, y = rng.normal(size=(40, 14)), rng.normal(size=40)
    repeated = np.column_stack([design, 3 * design[:, 0]])
    fit = curve_fit(jnp.matmul, repeated, y, np.ones(15))
    expected = np.sqrt(np.diag(regression(design, y)[1]))
    assert_allclose(fit.stderr, [np.inf, *expected[1:], np.inf])


def test_the_normal_equations_are_not_formed():
    x = np.float32(1000 + X)  # the condition number of J^T J is over 1 / eps
    fit = curve_fit(line, x, np.float32(Y), np.ones(2, np.float32), absolute_sigma=True)
    inverse = np.linalg.pinv(np.stack([x**0, x], 1).astype(float))
    assert_allclose(fit.covariance, inverse @ inverse.T, rtol=1e-3)


def test_without_spare_observations_the_noise_is_unknown():
    fit = curve_fit(line, [0, 1], [1, 3], [0, 0])
    assert_allclose(fit.value, [1, 2])
    assert fit.dof == 0 and fit.stderr == [np.inf, np.inf]


def test_pytrees_of_observations_and_a_module_of_parameters():
    class Lines(eqx.Module):
        slope: jax.Array
        offsets: jax.Array
        label: str

    def model(x, p):
        return {"a": p.offsets[0] + p.slope * x, "b": p.offsets[1] + p.slope * x[:5]}

    y, start = {"a": Y, "b": NOISE[:5]}, Lines(jnp.ones(()), jnp.ones(2), "two")
    fit = curve_fit(model, X, y, start, sigma={"a": 1, "b": 4.0})
    rows = [[x, 1, 0] for x in X] + [[x / 4, 0, 1 / 4] for x in X[:5]]
    _, covariance = regression(np.array(rows), np.r_[Y, NOISE[:5] / 4])
    assert_allclose(fit.covariance, covariance)
    assert_allclose(fit.stderr.offsets, np.sqrt(np.diag(covariance))[1:])
    assert fit.stderr.label == "two" and fit.fun["b"].shape == (5,)
    assert all(map(eqx.is_array, jax.tree.leaves(fit)))


def test_complex_observations_count_twice():
    wave = np.exp(1j * X)
    y, seen = (2 - 1j) * wave + 0.1 * (NOISE + 1j * NOISE[::-1]), np.arange(12) != 3
    fit = curve_fit(
        jnp.multiply, wave, np.where(seen, y, np.nan), 1j, mask=seen, sigma=2
    )
    value = (wave.conj() * y)[seen].mean()
    error = np.sqrt((abs(value * wave - y)[seen] ** 2).sum() / 20 / 11)
    assert_allclose([fit.value, fit.stderr], [value, error * (1 + 1j)])
    assert (fit.rank, fit.dof) == (2, 20)


@pytest.mark.slow
def test_lists_take_the_precision_of_the_parameters():
    fit = curve_fit(line, list(X), Y.tolist(), np.ones(2), sigma=[1] * 12)
    assert_matches(fit, *regression(np.stack([X**0, X], 1), Y))
    fit = curve_fit(line, X.tolist(), Y.tolist(), np.ones(2, np.float32), sigma=0.1)
    assert fit.value.dtype == fit.covariance.dtype == fit.fun.dtype == np.float32


def test_new_numbers_do_not_recompile(compilations):
    model = lambda x, p: p * x[0] * x[1]
    for scale in (1.0, 2.0):
        compilations.clear()
        fit = curve_fit(
            model, (X, scale), 6 * X, scale, sigma=scale, bounds=(0, 9 * scale)
        )
        assert_allclose(fit.value, 6 / scale)
    assert not compilations


def test_a_failed_fit_has_no_errors():
    fit = curve_fit(decay, X, Y, P0, max_steps=1, throw=False)
    assert fit.result == RESULTS.nonlinear_max_steps_reached
    assert np.isnan(fit.stderr).all() and np.isnan(fit.covariance).all()


def test_an_unmasked_nan_points_to_mask():
    with pytest.raises(
        eqx.EquinoxRuntimeError, match=r"`curve_fit`.*nonfinite.*`mask`"
    ):
        curve_fit(decay, X, np.where(X > 3, np.nan, Y), P0)


def test_nothing_to_fit():
    assert curve_fit(line, [], [], np.ones(2), throw=False).result == RESULTS.no_data
    assert curve_fit(lambda x, p: x, X, Y, {}).covariance.shape == (0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model": lambda x, a, b: a * x + b},
            r"`model\(x, params\)`.*Unlike in SciPy",
        ),
        ({"model": lambda x, *p: p[0] * x}, r"`model\(x, params\)`.*Unlike in SciPy"),
        ({"model": X}, "`model` must be a function"),
        ({"model": lambda x, p: None}, "`model` returned `None`"),
        ({"model": lambda x, p: decay(x, p)[:, None]}, "`model` must return.*like `y`"),
        ({"model": lambda x, p: np.exp(p[0] * x)}, "cannot trace `model`"),
        ({"y": "abc"}, "`y` must hold numbers"),
        ({"sigma": np.eye(11)}, "`sigma` has shape"),
        ({"sigma": np.ones((12, 12))}, "`sigma` is the covariance.*positive definite"),
        ({"sigma": np.tri(12)}, "`sigma` is the covariance.*symmetric"),
        ({"interval": "bootstrap"}, "`interval` must be one of"),
        ({"errors": "robust"}, "`errors` must be one of"),
        ({"level": 95}, "`level` must be.*between 0 and 1"),
        (
            {
                "interval": "profile",
                "p0": P0 + 0j,
                "y": Y + 0j,
                "model": lambda x, p: p[0],
            },
            "`p0` is complex",
        ),
        ({"sigma": 0.0}, "`sigma` must be positive"),
        ({"sigma": {"a": 1.0}}, "`sigma` must hold numbers"),
        ({"mask": np.arange(12)}, "`mask` must be boolean"),
        ({"mask": np.ones(5, bool)}, "`mask` has shape"),
        ({"bounds": (1, 0)}, "`bounds` for `p0` are crossed"),
        ({"loss": "l1"}, "`loss` must be one of"),
        ({"solver": "lm"}, "`solver` must be an optsolve solver"),
    ],
)
def test_mistakes_name_the_argument(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        curve_fit(**{"model": decay, "x": X, "y": Y, "p0": P0, **change})
