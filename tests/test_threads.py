"""`batch_map` on one CPU device, where Python's threads run parts of the batch."""

import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._api import threads

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 4)


def square_root(x, weight=1.0, throw=True):
    return ox.root_find(lambda y, _: y**2 - weight * x, ox.Newton(), 1.0, throw=throw)


def by_host(function):
    like = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)
    return lambda x: jax.pure_callback(function, like(x), x, vmap_method="sequential")


@pytest.mark.parametrize("size", [1, 5, 17, 70])
def test_any_size_gives_what_vmap_gives(size):
    xs = {"vector": np.arange(3.0 * size).reshape(size, 3), "index": np.arange(size)}
    f = lambda x: (x["vector"].sum(), {"twice": 2 * x["index"]})
    found = ox.batch_map(f, xs)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(found))
    jax.tree.map(np.testing.assert_array_equal, found, jax.vmap(f)(xs))


def test_failures_are_counted_once_where_the_last_part_is_padded():
    xs = np.arange(1.0, 19)
    assert_allclose(ox.batch_map(square_root, xs).value, xs**0.5)
    xs[[15, 17]] = np.nan
    with pytest.raises(
        RuntimeError, match="2 of 18 solves failed, the first at index 15"
    ):
        ox.batch_map(square_root, xs)


def test_the_bar_counts_each_item_once(capsys):
    ox.batch_map(square_root, np.arange(1.0, 19), progress=True)
    assert "18/18" in capsys.readouterr().err


@pytest.mark.parametrize("wide", [False, True])
def test_every_thread_has_the_callers_precision(wide):
    xs = np.arange(1.0, 19)
    with jax.enable_x64(wide):
        for _ in range(10):
            found = ox.batch_map(square_root, xs).value
            assert found.dtype == (np.float64 if wide else np.float32)
            assert_allclose(found, xs**0.5, 1e-12 if wide else 1e-5)


@pytest.mark.slow
def test_a_population_is_fitted_in_the_callers_precision_and_can_be_interrupted():
    rng = np.random.default_rng(0)
    t, y = np.arange(4.0), rng.normal(rng.normal(2, 1, (2000, 1)), 0.5, (2000, 4))
    fit = lambda: ox.mixed_fit(lambda t, p: p + 0 * t, t, y, 1.0, random=1.0).value
    for wide in True, False, True, False:
        with jax.enable_x64(wide):
            found = fit()
        assert found.dtype == (np.float64 if wide else np.float32)
        assert_allclose(found, y.mean(), 1e-4)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
            for _ in range(1000):
                fit()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_traced_call_has_no_callback_and_the_right_gradient():
    xs = np.arange(1.0, 19)
    roots = lambda w: ox.batch_map(lambda x: square_root(x, w, False).value, xs).sum()
    assert "callback" not in jax.jit(roots).lower(1.0).as_text()
    assert_allclose(jax.grad(roots)(1.0), np.sqrt(xs).sum() / 2)


def test_a_call_under_jit_is_not_run_while_it_is_traced():
    calls = []
    f = by_host(lambda x: calls.append(x) or x)
    jax.eval_shape(lambda: ox.batch_map(f, np.ones(8)))
    assert not calls


def test_an_outside_solver_is_called_once_at_a_time():
    workspace = {}

    def solver(_, load):
        workspace["load"] = load
        time.sleep(1e-3)
        return np.sqrt(workspace["load"])

    solve = lambda x: ox.root_find(lambda y, a: y**2 - a, ox.External(solver), 1.0, x)
    xs = np.arange(1.0, 201)
    assert_allclose(ox.batch_map(solve, xs).value, xs**0.5)


def test_an_interrupt_arrives_as_itself_and_drops_the_parts_that_wait():
    calls = []

    def slow(x):
        calls.append(x)
        if len(calls) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(2e-3)
        return x

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ox.batch_map(by_host(slow), jnp.ones(2000), chunk_size=16)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(calls) < 1000
