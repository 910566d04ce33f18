"""Derivatives of estimates and of their errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import optsolve
from optsolve import curve_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.linspace(0, 4, 9)
NOISE = np.random.default_rng(0).normal(size=9)
Y = 3 * np.exp(-0.7 * X) + 0.05 * NOISE
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def decay(x, p):
    return p[0] * jnp.exp(-p[1] * x)


def central_difference(f, at, step=1e-4):
    return (f(at + step) - f(at - step)) / (2 * step)


@pytest.mark.slow
def test_a_robust_covariance_follows_the_data_sigma_and_f_scale():
    def inputs(t):
        options = {"sigma": 1 + t * X, "loss": "soft_l1", "f_scale": 0.1 + t / 10}
        return (X, Y + t * NOISE**2, np.array([3, 0.7])), options

    def found(t):
        arguments, options = inputs(t)
        fit = curve_fit(decay, *arguments, **options)
        return jnp.append(fit.covariance, fit.stderr)

    def by_scipy(t):
        arguments, options = inputs(t)
        model = lambda x, a, k: a * np.exp(-k * x)
        _, covariance = scipy.optimize.curve_fit(
            model, *arguments, **options, **TIGHT, method="trf", jac="cs"
        )
        return np.append(covariance, np.sqrt(np.diag(covariance)))

    expected = central_difference(by_scipy, 0.1)
    assert_allclose(jax.jit(jax.jacrev(found))(0.1), expected, rtol=1e-3)


@pytest.mark.slow
def test_the_hessian_of_a_standard_error_with_a_mask_and_a_frozen_parameter():
    seen = X > 0

    def found(w):
        model = lambda x, p: p[0] + p[1] * jnp.log(x) * x**w
        bounds = [1.0, None], [1.0, None]
        return curve_fit(model, X, Y, np.ones(2), mask=seen, bounds=bounds).stderr.sum()

    def exact(w):
        basis, y = np.log(X[seen]) * X[seen] ** w, Y[seen] - 1
        misfit = y @ y - (basis @ y) ** 2 / (basis @ basis)
        return jnp.sqrt(misfit / 7 / (basis @ basis))

    assert_allclose(jax.jit(jax.hessian(found))(0.5), jax.hessian(exact)(0.5), 1e-6)


def test_an_unidentified_individual_is_loud_unless_it_is_left_out():
    def errors(w):
        model = lambda x, p: p[0] + p[1] * w * x
        one = lambda x: curve_fit(model, x, Y, np.ones(2), throw=False).stderr[1]
        return jax.vmap(one)(np.stack([X, np.ones(9)]))

    stderr, pull = jax.vjp(jax.jit(errors), 2.0)
    assert stderr[1] == np.inf
    assert_allclose(pull(np.array([1.0, 0.0]))[0], -stderr[0] / 2)
    assert np.isnan(pull(np.array([1.0, 1.0]))[0])


def test_soft_l1_with_masked_and_exactly_zero_residuals():
    seen = X != 2

    def total(y):
        y = jnp.where(seen, y, np.nan)
        fit = curve_fit(jnp.multiply, X, y, 2.0, mask=seen, loss="soft_l1")
        return fit.value + fit.stderr

    gradient = jax.jit(jax.value_and_grad(total))
    value, slope = gradient(2 * X)
    assert value == 2
    assert_allclose(slope, seen * X / (X[seen] @ X[seen]))

    def by_scipy(t):
        y = (2 * X + (0.5 + t) * X * NOISE)[seen]  # the first residual is always zero
        options = {"loss": "soft_l1", "method": "trf", "jac": "cs", **TIGHT}
        a, variance = scipy.optimize.curve_fit(
            np.multiply, X[seen], y, [2.0], **options
        )
        return a[0] + np.sqrt(variance[0, 0])

    value, slope = gradient(2 * X + 0.5 * X * NOISE)
    assert_allclose(value, by_scipy(0.0), rtol=1e-7)
    assert_allclose(slope @ (X * NOISE), central_difference(by_scipy, 0.0), rtol=1e-3)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_least_squares_under_a_loss_agrees_with_scipy(loss):
    data = lambda t: Y + t * (np.eye(9)[4] + 0.05 * X)
    start, options = np.array([3, 0.7]), {"loss": loss, "f_scale": 0.1}

    def found(t):
        residual, solver = lambda p, y: decay(X, p) - y, optsolve.LevenbergMarquardt()
        return optsolve.least_squares(residual, solver, start, data(t), **options).value

    def by_scipy(t):
        residual = lambda p: p[0] * np.exp(-p[1] * X) - data(t)
        return scipy.optimize.least_squares(residual, start, "cs", **options, **TIGHT).x

    value, slope = jax.jit(lambda t: jax.jvp(found, (t,), (1.0,)))(0.5)
    assert_allclose(value, by_scipy(0.5), rtol=1e-6)
    assert_allclose(slope, central_difference(by_scipy, 0.5, 1e-3), rtol=1e-3)


@pytest.mark.slow
def test_the_gradient_of_a_sharded_population():
    mesh = jax.make_mesh((2,), "i", (jax.sharding.AxisType.Auto,))

    def errors(w, ys):
        model = lambda x, a: a * w * x
        one = lambda y: curve_fit(model, X, y, 1.0, mask=jnp.isfinite(y)).stderr
        return jax.vmap(one)(ys)

    specs = PartitionSpec(), PartitionSpec("i")
    sharded = jax.shard_map(errors, mesh=mesh, in_specs=specs, out_specs=specs[1])
    ys = np.where(np.eye(4, 9), np.nan, Y)
    total, slope = jax.jit(jax.value_and_grad(lambda w: sharded(w, ys).sum()))(2.0)
    assert total > 0
    assert_allclose(slope, -total / 2)
