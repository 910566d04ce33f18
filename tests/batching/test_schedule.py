"""Every schedule gives the same answers, and each place gets the right one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optsolve as ox
from optsolve._batching import schedule
from optsolve._batching.levels import Level
from optsolve._batching.scheduled import scheduled

TIMES = np.linspace(0, 2, 7)
RATES = np.linspace(0.2, 3, 11)


def fit(rate):
    residual = lambda k, rate: jnp.exp(-k * TIMES) - jnp.exp(-rate * TIMES)
    return ox.least_squares(
        residual, ox.LevenbergMarquardt(), np.float64(1), rate
    ).value


@pytest.mark.parametrize("width", [1, 4, "accelerator"])
def test_a_forced_schedule_changes_no_answer(width, monkeypatch):
    if width == "accelerator":
        monkeypatch.setattr(schedule, "_on_one_cpu", lambda ctx: False)
    else:
        monkeypatch.setattr(schedule, "tile_width", lambda *_: width)
    jax.clear_caches()
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(fit)))(RATES)
    np.testing.assert_allclose(values, RATES, 1e-9)
    np.testing.assert_allclose(slopes, 1, 1e-8)
    jax.clear_caches()


def test_an_accelerator_advances_all_lanes_together():
    def lowered(platform):
        solve = lambda p: (
            ox.root_find(
                lambda y, p: y**3 - p, ox.Newton(), np.ones(2), p, throw=False
            ).value
        )
        traced = jax.jit(jax.vmap(solve)).trace(RATES)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "dynamic_update_slice" in lowered("cpu")
    assert "dynamic_update_slice" not in lowered("cuda")
    assert "xla_cpu_small_call" not in lowered("cuda")


@pytest.mark.parametrize(("size", "width"), [(3, 1), (512, 32)])
def test_lanes_that_share_a_large_matrix_run_wide(size, width):
    jaxpr = jax.make_jaxpr(lambda w, y: jnp.tanh(w @ y))(np.eye(size), np.ones(size))
    assert schedule.tile_width(jaxpr.jaxpr, Level(1_000, (False, True))) == width


def test_a_shard_is_scheduled_as_one_device_is(monkeypatch):
    widths, choose = [], schedule.tile_width
    record = lambda *args: widths.append(choose(*args)) or widths[-1]
    monkeypatch.setattr(schedule, "tile_width", record)
    solve = lambda p: (
        ox.least_squares(
            lambda y, p: y**3 - p, ox.Dogleg(), np.ones(3), p, throw=False
        ).value
    )
    for each in (jax.vmap(solve), lambda xs: ox.batch_map(solve, xs)):
        jax.jit(each).lower(np.ones((8, 3)))
    assert widths == [1, 1]


def scatter_many(x):
    return x.at[np.array([0, 2, 2])].add(x[:3])


# Operations on either side of what a native loop can hold. A wrong guess would abort.
OPERATIONS = {
    "small product": lambda x: x + (jnp.outer(x, x) @ jnp.outer(x, x)) @ x / 99,
    "batched product": lambda x: jnp.einsum(
        "abc,acd,d->ab", *[jnp.tile(x, (6, 6, 1))] * 2, x
    )[0],
    "large product": lambda x: (np.cos(np.arange(6e3)).reshape(-1, 6) @ x)[:6],
    "integer product": lambda x: (
        x * (jnp.outer(x, x).astype(int) @ np.arange(6)).astype(float)
    ),
    "sum at the limit": lambda x: x + jnp.sin(x[0] * np.arange(4_095.0)).sum(),
    "sum past the limit": lambda x: x + jnp.sin(x[0] * np.arange(4_096.0)).sum(),
    "column sums": lambda x: jnp.sin(jnp.outer(np.arange(680.0), x)).sum(0),
    "long elementwise": lambda x: jnp.sin(x[0] * np.arange(16_000.0))[::3_000] * x,
    "one scatter": lambda x: x.at[jnp.argmax(x)].set(0.5),
    "many scatters": scatter_many,
    "gather and sort": lambda x: x[jnp.argsort(x)] + jnp.cumsum(x),
    "complex": lambda x: jnp.exp(1j * x.astype(complex)).real + jnp.fft.fft(x).imag,
    "half precision": lambda x: (
        x.astype(jnp.bfloat16).astype(float) + x.astype(np.float16).astype(float)
    ),
    "special": lambda x: (
        jax.scipy.special.erf(x)
        + jax.scipy.special.gammaln(x**2 + 1)
        + jnp.arctan2(x, 2.0)
    ),
    "powers of two": lambda x: jnp.exp2(x) + jnp.log2(x**2 + 1),
    "polynomials": lambda x: (
        jax.lax.erfc(x) + jax.lax.erf_inv(jnp.tanh(x)) + jax.lax.bessel_i0e(x)
    ),
    "random": lambda x: x + jax.random.normal(jax.random.key(jnp.argmax(x)), (6,)),
    "constant": jnp.ones_like,
    "empty": lambda x: x + x[:0].sum(),
    "branch": lambda x: jax.lax.switch(
        jnp.argmax(x), [jnp.sin, jnp.zeros_like, lambda x: x], x
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_native_loop_computes_what_plain_jax_does(name):
    def repeat(x, unused, empty):
        body = lambda c: (c[0] + 1, jnp.sin(OPERATIONS[name](c[1])) + empty.sum(), c[2])
        return jax.lax.while_loop(
            lambda c: c[0] < 1 + (x[0] > 0).astype(int), body, (0, x, unused)
        )[1]

    xs = np.random.default_rng(0).normal(size=(5, 6))
    args = xs, xs, xs[:, :0]
    ours = jax.jit(jax.vmap(lambda *a: scheduled(lambda: repeat(*a))))(*args)
    np.testing.assert_allclose(ours, jax.jit(jax.vmap(repeat))(*args), 1e-5, 1e-5)
