"""`global_fit`, against one dense `curve_fit` of every individual."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import optsolve
from optsolve import curve_fit, global_fit, plot, summary

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("quick_compilation")
SLOW = pytest.mark.slow

T = np.linspace(0, 4, 9)
P0 = {"size": 1.0, "offset": 0.0, "rate": 1.0, "drift": 0.0}
SHARED = {"rate": True, "drift": True}


def decay(t, p):
    return p["size"] * jnp.exp(-p["rate"] * t) + p["offset"] + p["drift"] * t


def all_curves(t, p):
    return jax.vmap(lambda a, b: decay(t, p | {"size": a, "offset": b}))(
        p["size"], p["offset"]
    )


def simulate(count):
    rng = np.random.default_rng(0)
    own = {"size": rng.uniform(2, 4, count), "offset": rng.normal(size=count)}
    y = rng.normal(all_curves(T, own | {"rate": 0.7, "drift": 0.1}), 0.05 + 0.02 * T)
    seen = rng.random(y.shape) < 0.85
    return np.where(seen, y, np.nan), seen


def dense_fit(y, **options):
    start = P0 | {"size": np.ones(len(y)), "offset": np.zeros(len(y))}
    return curve_fit(all_curves, T, y, start, **options)


def assert_trees_close(found, expected, rtol=1e-6):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol), found, expected)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (50, {"sigma": 1 + T}),
        pytest.param(
            5,
            {"errors": "sandwich", "loss": "soft_l1", "bounds": (None, {"size": 3})},
            marks=SLOW,
        ),
    ],
)
def test_it_is_one_dense_fit(count, options):
    y, seen = simulate(count)
    fit = global_fit(decay, T, y, P0, shared=SHARED, mask=seen, **options)
    dense = dense_fit(y, mask=seen, **options)
    g = lambda p: jnp.array([p["size"][0] * p["rate"], p["offset"][1] - p["size"][2]])
    results = lambda f: (f.value, f.stderr, f.interval, f.dof, f.aic, f.derive(g))
    assert_trees_close(results(fit), results(dense), 1e-5)
    shared = [0, count + 1]
    assert_allclose(fit.covariance, dense.covariance[np.ix_(shared, shared)], 1e-5)
    frame = fit.to_frame()
    assert_allclose(frame["size_stderr"], dense.stderr["size"], 1e-5)
    assert (frame["rate"] == float(fit.value["rate"])).all() and len(frame) == count
    assert f"for {count} individuals" in summary(fit) and "\nsize " in summary(fit)
    curve = plot.fits(decay, T, y, fit, individuals=[2]).axes[0].lines[1]
    assert_allclose(curve.get_ydata(), all_curves(curve.get_xdata(), fit.value)[2])
    pyplot.close("all")


def line(t, p):
    return p[0] + p[1] * t + p[2]


def test_what_the_data_cannot_tell_in_float32():
    t = np.float32(T)
    y = np.float32(np.nan_to_num(simulate(4)[0]))
    seen = np.arange(4)[:, None] != 1
    fit = global_fit(line, t, y, [0, 0, 0], shared=[False, True, True], mask=seen)
    centred = (y - y.mean(1, keepdims=True))[seen[:, 0]]
    slope = centred.mean(0) @ (T - 2) / np.square(T - 2).sum()
    variance = np.square(centred - slope * (T - 2)).sum() / 23
    error = np.sqrt(variance / 3 / np.square(T - 2).sum())
    assert_allclose([fit.value[1], fit.stderr[1]], [slope, error], 1e-4)
    assert np.isinf(fit.stderr[0]).all() and fit.stderr[2] == np.inf
    assert fit.dof == 23 and fit.stderr[1].dtype == np.float32


@SLOW
@pytest.mark.parametrize("shared", [False, True])
def test_sharing_nothing_or_everything(shared):
    y = np.nan_to_num(simulate(3)[0])
    fit = global_fit(jnp.multiply, T, y, 1.0, shared=shared, absolute_sigma=True)
    assert_allclose(fit.value, (y.mean(0) if shared else y) @ T / (T @ T))
    assert_allclose(fit.stderr, (T @ T * (3 if shared else 1)) ** -0.5)


@SLOW
def test_profile_limits_of_a_shared_parameter():
    y, seen = simulate(3)
    options = {"mask": seen, "interval": "profile"}
    fit, dense = (
        global_fit(decay, T, y, P0, shared=SHARED, **options),
        dense_fit(y, **options),
    )
    assert_allclose(
        *([side["rate"] for side in f.interval] for f in (fit, dense)), 1e-6
    )
    assert fit.interval[0]["size"].shape == (3,)


@pytest.mark.parametrize("count", [pytest.param(4, marks=SLOW), 300])
@pytest.mark.slow
def test_derivatives_in_a_batch(count):
    def found(scale):
        fit = global_fit(decay, T, y * scale ** T[None], P0, shared=SHARED)
        return fit.value["rate"] + fit.value["size"][1] + fit.stderr["size"][0]

    y = np.random.default_rng(1).normal(decay(T, P0), 0.01, (count, 9))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(found)))(
        1 + 1e-4 * np.arange(-1, 2)
    )
    assert_allclose(slopes[1], (values[2] - values[0]) / 2e-4, 1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shared": {"rte": True}}, "`shared` must be.*like `p0`"),
        ({"shared": {"rate": 1.0}}, "`shared` must hold one Python boolean"),
        ({"p0": np.ones(2), "shared": np.array([True, False])}, "part of an array"),
        ({"solver": optsolve.BFGS()}, "`solver` must be `optsolve.LevenbergMarquardt"),
    ],
)
def test_mistakes(change, message):
    given = {"model": decay, "x": T, "y": np.ones((3, 9)), "p0": P0, "shared": SHARED}
    with pytest.raises((TypeError, ValueError), match=message):
        global_fit(**given | change)
