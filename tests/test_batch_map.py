import re

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import optsolve
from optsolve import batch_map

pytestmark = pytest.mark.slow


def square_root(x, weight=1.0, throw=True):
    residual = lambda y, _: y**2 - weight * x
    return optsolve.root_find(residual, optsolve.Newton(), 1.0, throw=throw)


def mesh_of(kind):
    return Mesh(np.reshape(jax.devices(), (1, 2)), ("a", "b"), axis_types=(kind, kind))


@pytest.mark.parametrize(
    ("size", "chunk_size"), [(1, None), (2, 1), (7, None), (7, 3), (13, 2), (16, 4)]
)
def test_any_size_gives_what_vmap_gives(size, chunk_size):
    xs = {"vector": np.arange(3.0 * size).reshape(size, 3), "index": np.arange(size)}
    f = lambda x: (x["vector"].sum(), {"twice": 2 * x["index"], "constant": 1.5})
    found = batch_map(f, xs, chunk_size=chunk_size)
    jax.tree.map(assert_array_equal, found, jax.vmap(f)(xs))


def test_random_keys_are_items():
    keys = jax.random.split(jax.random.key(0), 5)
    found = batch_map(jax.random.normal, keys, chunk_size=2)
    assert_allclose(found, jax.vmap(jax.random.normal)(keys))


def test_an_empty_batch_gives_empty_solutions():
    solutions = batch_map(square_root, np.zeros(0))
    assert solutions.value.shape == solutions.success.shape == (0,)


def test_every_device_takes_its_share():
    found = batch_map(jnp.sin, np.arange(6.0))
    assert [shard.data.shape for shard in found.addressable_shards] == [(3,), (3,)]
    second = Mesh(jax.devices()[1:], "one")
    assert batch_map(jnp.sin, np.arange(6.0), mesh=second).devices() == {
        jax.devices()[1]
    }


def test_padding_neither_raises_nor_counts_among_the_failures():
    xs = np.arange(1.0, 12.0)
    solutions = batch_map(square_root, xs, chunk_size=4)
    assert_allclose(solutions.value, xs**0.5)
    xs[[7, 10]] = -1
    expected = "2 of 11 solves failed, the first at index 7"
    with pytest.raises(eqx.EquinoxRuntimeError, match=expected):
        batch_map(square_root, xs, chunk_size=4)


def test_a_failure_inside_a_jitted_item_raises_under_jit_of_grad():
    item = jax.jit(lambda x: square_root(x).value)
    gradient = jax.jit(jax.grad(lambda xs: batch_map(item, xs, chunk_size=1).sum()))
    assert_allclose(gradient(np.array([1.0, 4.0, 16.0])), [1 / 2, 1 / 4, 1 / 8])
    with pytest.raises(Exception, match="1 of 3 solves failed, the first at index 2"):
        gradient(np.array([1.0, 4.0, np.nan])).block_until_ready()
        jax.effects_barrier()


def test_gradients_count_each_healthy_item_once():
    def loss(weight, xs):
        item = lambda x: square_root(x, weight, throw=False)
        solutions = batch_map(item, xs, chunk_size=2)
        return jnp.sum(solutions.value, where=solutions.success)

    # The first chunk fails whole, and the last item is the one that pads.
    xs = np.array([-1.0, np.nan, 1.0, np.nan, 4.0, 16.0, 64.0])
    gradient = jax.jit(jax.grad(loss, (0, 1))).lower(1.0, xs)
    assert "callback" not in gradient.as_text()
    in_weight, in_xs = gradient.compile()(1.0, xs)
    assert_allclose(in_weight, (1 + 2 + 4 + 8) / 2)
    assert_allclose(in_xs, [0, 0, 1 / 2, 0, 1 / 4, 1 / 8, 1 / 16])


def test_it_composes_with_other_transformations():
    xs = np.arange(5.0)
    total = lambda w: batch_map(lambda x: w**3 * x, xs, chunk_size=2).sum()
    assert_allclose(jax.vmap(jax.hessian(total))(np.array([1.0, 2.0])), [60, 120])
    table = np.arange(15.0).reshape(5, 3)
    nested = batch_map(lambda row: batch_map(jnp.square, row, chunk_size=2), table)
    assert_array_equal(nested, table**2)


def test_a_fit_over_an_ode_solve_can_be_an_item():
    def rate_for(observed, start):
        def miss(rate, _):
            term = diffrax.ODETerm(lambda t, y, _: -rate * y)
            solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.05, start)
            return solution.ys[0] - observed

        return optsolve.least_squares(miss, optsolve.LevenbergMarquardt(), 1.0).value

    observed = np.array([0.2, 0.5, 0.8])
    total = lambda start: batch_map(lambda y: rate_for(y, start), observed).sum()
    expected = np.log(2 / observed).sum(), 3 / 2
    assert_allclose(jax.jit(jax.value_and_grad(total))(2.0), expected, rtol=1e-7)


def test_new_values_do_not_recompile(compilations):
    item, weights = lambda weight, x: weight * x, [jnp.asarray(x) for x in (2.0, 3.0)]
    for weight in weights:
        compilations.clear()
        xs = float(weight) + np.arange(5.0)
        found = batch_map(eqx.Partial(item, weight), xs)
        assert_array_equal(found, float(weight) * xs)
    assert not compilations


def test_a_gradient_holds_one_chunk_of_intermediates():
    def loss(weight, xs):
        item = lambda x: jnp.sin(jnp.sin(weight * x)).sum()
        return jnp.square(batch_map(item, xs, chunk_size=16)).sum()

    weight, xs = np.ones(1_000), np.ones(10_000)
    memory = jax.jit(jax.grad(loss)).lower(weight, xs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < weight.nbytes * len(xs) / 50


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(kind):
    mesh = mesh_of(kind)
    xs = jax.device_put(np.arange(1.0, 11.0), NamedSharding(mesh, P(("a", "b"))))

    def loss(weight, xs):
        item = lambda x: square_root(x, weight).value
        return batch_map(item, xs, chunk_size=3).sum()

    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(loss)).lower(1.0, xs).compile()
        assert "all-gather" not in compiled.as_text()
        assert_allclose(compiled(1.0, xs), np.sqrt(np.arange(1, 11)).sum() / 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_several_axes_takes_an_uneven_batch(kind):
    xs, mesh = np.arange(7.0), mesh_of(kind)
    total = lambda w: batch_map(lambda x: w * x, xs, mesh=mesh, chunk_size=3).sum()
    assert_allclose(jax.value_and_grad(total)(2.0), (42, 21))


def test_the_mesh_of_a_sharded_input_is_used_outside_its_context():
    sharding = NamedSharding(mesh_of(AxisType.Explicit), P("b"))
    xs = jax.device_put(np.arange(4.0), sharding)
    assert_array_equal(batch_map(jnp.square, xs), [0, 1, 4, 9])


def test_the_bar_counts_real_items_on_every_run(capsys):
    def run(xs):
        return batch_map(jnp.square, xs, chunk_size=2, progress=True).sum()

    for call in (run, run, jax.jit(jax.value_and_grad(run))):
        jax.block_until_ready(call(np.arange(9.0)))
        jax.effects_barrier()
        shown = capsys.readouterr().err
        assert re.findall(r"(\d+)/(\d+)", shown)[-1] == ("9", "9")
        assert shown.count("\n") == 1


@pytest.mark.parametrize(
    ("xs", "keywords", "message"),
    [
        ((np.ones(2), np.ones(3)), {}, r"lengths are \[2, 3\]"),
        ({"shared": 1.0}, {}, r"xs\['shared'\]"),
        ({}, {}, "must hold arrays"),
        (np.ones(2), {"chunk_size": 0}, "chunk_size"),
        (np.ones(2), {"mesh": "cpu"}, "mesh"),
    ],
)
def test_mistakes_are_named(xs, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_map(lambda x: x, xs, **keywords)


@pytest.mark.parametrize("checked", [True, False])
def test_it_runs_inside_shard_map(checked):
    mesh, xs = Mesh(jax.devices(), "a"), np.arange(1.0, 2**15 + 1)
    local = lambda xs: batch_map(lambda x: square_root(x, throw=False).value, xs)
    spread = jax.shard_map(
        local, mesh=mesh, in_specs=P("a"), out_specs=P("a"), check_vma=checked
    )
    assert_allclose(jax.jit(spread)(xs), xs**0.5)
