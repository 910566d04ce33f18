"""The stiff stepper, against closed forms and SciPy's Radau."""

import diffrax as dx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve.diffrax import Rosenbrock

pytestmark = pytest.mark.usefixtures("standard_promotion")


def solve(field, y0, ts, args=None, tolerance=1e-8, jump_ts=None, **options):
    controller = dx.PIDController(rtol=tolerance, atol=tolerance / 1000)
    if jump_ts is not None:
        controller = dx.ClipStepSizeController(controller, jump_ts=jump_ts)
    options |= {"saveat": dx.SaveAt(ts=ts), "stepsize_controller": controller}
    term = dx.ODETerm(field)
    return dx.diffeqsolve(term, Rosenbrock(), 0, ts[-1], None, y0, args, **options)


def test_the_orders_of_the_step_its_estimate_and_the_interpolant():
    term = dx.ODETerm(lambda t, y, _: -(y**2) * jnp.cos(t))
    exact, solver = lambda t: 1 / (1 + jnp.sin(t)), Rosenbrock()

    def errors(h):
        end, estimate, dense, *_ = solver.step(
            term, 1.0, 1 + h, exact(1.0), *[None] * 3
        )
        inside = solver.interpolation_cls(t0=1.0, t1=1 + h, **dense).evaluate(1 + h / 3)
        return jnp.array([end - exact(1 + h), estimate, inside - exact(1 + h / 3)])

    coarse, fine = jax.jit(jax.vmap(errors))(np.array([0.02, 0.01]))
    assert_allclose(np.log2(coarse / fine), [5, 4, 4], atol=0.2)


def robertson(t, y, _):
    slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return -slow, slow - fast, fast


def van_der_pol(t, y, _):
    return y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]


def forced(t, y, _):
    return (1e5 * (t / (1 + t**2) - y[0]),)


@pytest.mark.parametrize(
    ("field", "y0", "ts"),
    [
        (robertson, (1.0, 0.0, 0.0), np.geomspace(1e-3, 1e5, 9)),
        (van_der_pol, (2.0, 0.0), np.linspace(100, 1500, 8)),
        (forced, (1.0,), np.linspace(0.1, 5, 20)),
    ],
)
def test_stiff_problems(field, y0, ts):
    options = {"args": [None], "rtol": 1e-10, "atol": 1e-14}
    exact = scipy.integrate.solve_ivp(field, (0, ts[-1]), y0, "Radau", ts, **options)
    found = solve(field, y0, ts, tolerance=1e-7)
    assert_allclose(found.ys, exact.y, 1e-5, 1e-9)
    assert found.stats["num_steps"] < 2000


def test_an_infusion_that_stops_in_float32():
    field = lambda t, y, _: {"level": jnp.where(t < 1, 5.0, 0.0) - 2 * y["level"]}
    ts = np.linspace(0.25, 3, 12, dtype=np.float32)
    with jax.enable_x64(False):
        found = solve(field, {"level": 0.0}, ts, None, 1e-5, np.ones(1, np.float32))
    exact = -2.5 * np.expm1(-2 * ts.clip(0, 1)) * np.exp(-2 * (ts - 1).clip(0))
    assert found.ys["level"].dtype == np.float32
    assert_allclose(found.ys["level"], exact, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "adjoint"),
    [
        (lambda f: jax.vmap(jax.grad(f)), dx.RecursiveCheckpointAdjoint()),
        (lambda f: jax.grad(lambda k: jax.vmap(f)(k).sum()), dx.DirectAdjoint()),
        (lambda f: jax.vmap(jax.jacfwd(jax.jacfwd(f))), dx.ForwardMode()),
    ],
)
def test_transformations(transform, adjoint):
    field, options = lambda t, y, k: -k * y**2, {"adjoint": adjoint, "max_steps": 256}
    final = lambda k: solve(field, 1.0, np.ones(1), k, **options).ys[0]
    rates = np.array([0.5, 3.0])
    expected = transform(lambda k: 1 / (1 + k))(rates)
    assert_allclose(jax.jit(transform(final))(rates), expected, 1e-5)


@pytest.mark.slow
def test_a_sloppy_fit_finds_what_the_data_determine():
    """Only the sum of two rates matters, and a third has no effect."""
    ts, rng = np.linspace(0.2, 3, 15), np.random.default_rng(0)
    field = lambda t, y, p: -(p[1] + p[2] + 0 * p[3]) * y
    ode = lambda ts, p: solve(field, p[0], ts, p, throw=False).ys
    y = 5 * np.exp(-ts) * rng.normal(1, 0.1, 15)
    options = {"sigma": lambda mean, _, p: p[-1] * mean, "bounds": (0.01, 20)}
    fit = ox.curve_fit(ode, ts, y, np.array([1, 0.1, 3, 1, 1]), **options)
    closed = lambda t, p: p[0] * jnp.exp(-p[1] * t)
    exact = ox.curve_fit(closed, ts, y, np.ones(3), **options)
    assert_allclose(fit.log_likelihood, exact.log_likelihood, 1e-6)
    assert_allclose(fit.stderr[::4], exact.stderr[::2], 1e-3)
    assert np.isinf(fit.stderr[1:4]).all()
