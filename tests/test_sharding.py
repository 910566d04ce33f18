"""Every entry point and its gradient on two devices, without gathering the batch."""

import itertools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import optsolve as ox

PS = np.linspace(1.5, 2.5, 6)
GMRES = lx.GMRES(1e-10, 1e-10)


def _miss(y, p):
    return y**2 - p**2


def _krylov(p, **kwargs):
    matrix = p * (np.eye(30, k=1) + np.eye(30, k=-29) + np.diag(np.linspace(2, 9, 30)))
    return ox.linear_solve(matrix, p * matrix.sum(1), GMRES, **kwargs)


def _matrix_free_minimum(p):
    fn = lambda y, p: (y**3 / 3 - p**2 * y).sum()
    adjoint = ox.ImplicitAdjoint(lx.CG(1e-10, 1e-10))
    return ox.minimise(fn, ox.LBFGS(), jnp.ones(2), p, adjoint=adjoint)


def _matrix_free(p):
    options = {"preconditioner": lambda y, p: lx.DiagonalLinearOperator(1 / (y + p))}
    solver = ox.Newton(linear_solver=GMRES)
    return ox.root_find(_miss, solver, jnp.ones(2), p, options)


# Each has the solution `p`.
SOLVES = {
    "root_find": lambda p, **kw: ox.root_find(_miss, ox.Newton(), 1.0, p, **kw),
    "fixed_point": lambda p, **kw: ox.fixed_point(
        lambda y, _: (y + p**2 / y) / 2, ox.Anderson(), jnp.ones(2), **kw
    ),
    "least_squares": lambda p, **kw: ox.least_squares(
        lambda y, p: _miss(y, p) + np.array([-1.0, 1.0]),
        ox.LevenbergMarquardt(),
        1.0,
        p,
        bounds=(0, 9),
        **kw,
    ),
    "minimise": lambda p, **kw: ox.minimise(
        lambda y, p: y**3 / 3 - p**2 * y, ox.BFGS(), 1.0, p, **kw
    ),
    "linear_solve": lambda p, **kw: ox.linear_solve(
        p * jnp.eye(2), p**2 * jnp.ones(2), **kw
    ),
    "Krylov": _krylov,
    "matrix-free": _matrix_free,
    "CG": _matrix_free_minimum,
    "unrolled": lambda p, **kw: SOLVES["root_find"](
        p, adjoint=ox.RecursiveCheckpointAdjoint(), max_steps=15, **kw
    ),
}
STYLES = ["shard_map", "automatic", "explicit"]


def _mesh(style):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    return jax.make_mesh((2,), ("batch",), (kind,))


def _sharded_gradient(lane, style, ps):
    """Of the sum of `lane(w, p)`, in a shared `w = 1` and in `ps`; and the values."""
    mesh = _mesh(style)
    batch = jax.vmap(lane, (None, 0))
    if style == "shard_map":
        specs = {"in_specs": (P(), P("batch")), "out_specs": P("batch")}
        batch = jax.shard_map(batch, mesh=mesh, **specs)

    def loss(w, ps):
        values = batch(w, ps)
        return values.sum(), values

    ps = jax.device_put(ps, NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(1.0, ps).compile()
        )
        assert "all-gather" not in compiled.as_text()
        (shared, own), values = jax.block_until_ready(compiled(1.0, ps))
    assert values.sharding.is_equivalent_to(ps.sharding, 1)
    return shared, own, values


ENTRY_POINTS = ["root_find", "fixed_point", "least_squares", "minimise", "linear_solve"]


@pytest.mark.parametrize(
    ("name", "style"),
    [
        *itertools.product(ENTRY_POINTS, STYLES),
        *itertools.product(["Krylov", "matrix-free"], STYLES[::2]),
        *itertools.product(["unrolled"], STYLES[:2]),
        ("CG", "shard_map"),
    ],
)
@pytest.mark.slow
def test_value_and_gradient(name, style):
    lane = lambda w, p: SOLVES[name](w * p).value.mean()
    shared, own, values = _sharded_gradient(lane, style, PS)
    assert_allclose(values, PS)
    assert_allclose(own, 1, 1e-6)
    assert_allclose(shared, PS.sum(), 1e-6)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["root_find", "linear_solve"])
def test_a_device_whose_solves_all_fail_is_masked_out(name, style):
    def lane(w, p):
        if name == "root_find":
            fn = lambda y, args: _miss(y, args[0] + args[1])
            solution = ox.root_find(fn, ox.Newton(), 1.0, (w, p), throw=False)
        else:
            matrix = jnp.array([[1, w + p], [0, -1]])
            solution = ox.linear_solve(matrix, np.array([1.0, 2.0]), throw=False)
        return jnp.where(solution.success, solution.value.mean(), 0)

    ps = np.array([np.nan, np.nan, np.nan, 1, np.nan, 2])
    shared, own, _ = _sharded_gradient(lane, style, ps)
    assert_allclose(own, np.isfinite(ps))
    assert_allclose(shared, 2)


@pytest.mark.parametrize("solver", [None, GMRES], ids=["dense", "Krylov"])
@pytest.mark.slow
def test_a_function_closes_over_a_weight_that_devices_share(solver):
    def lane(w, p):
        fn = lambda y, _: (y / w) ** 2 - p**2
        solution = ox.root_find(fn, ox.Newton(linear_solver=solver), 1.0, throw=False)
        return jnp.where(solution.success, solution.value, 0)

    for ps in [1, np.nan, 2, 3, 4, np.nan], [1, 4, 5, np.nan, np.nan, np.nan]:
        assert_allclose(_sharded_gradient(lane, "shard_map", np.array(ps))[0], 10)


@pytest.mark.parametrize("style", ["automatic", "explicit"])
def test_a_failure_on_one_device_raises(style):
    batch = jax.jit(jax.vmap(lambda p: SOLVES["root_find"](p).value))
    message = "1 of 6 solves failed, the first at index 4"
    with jax.set_mesh(_mesh(style)), pytest.raises(Exception, match=message):
        ps = jax.device_put(np.where(np.arange(6) == 4, np.nan, PS), P("batch"))
        batch(ps).block_until_ready()


@pytest.mark.parametrize("name", ["root_find", "linear_solve"])
def test_one_solve_on_each_device_differentiated_inside(name):
    mesh = _mesh("shard_map")
    cube = lambda p: SOLVES[name](p[0]).value.mean() ** 3
    second = jax.grad(lambda p: jax.grad(cube)(p)[0])
    mapped = jax.shard_map(second, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    assert_allclose(jax.jit(mapped)(PS[:2]), 6 * PS[:2])


@pytest.mark.parametrize("style", STYLES)
def test_one_fit_to_sharded_data(style):
    mesh = _mesh(style)

    def mean(data):
        def fn(y, data):
            total = ((y - data) ** 2).sum()
            return jax.lax.psum(total, "batch") if style == "shard_map" else total

        return ox.minimise(fn, ox.BFGS(), 0.0, data).value

    if style == "shard_map":
        mean = jax.shard_map(mean, mesh=mesh, in_specs=P("batch"), out_specs=P())
    with jax.set_mesh(mesh):
        data = jax.device_put(PS, P("batch"))
        value, gradient = jax.jit(jax.value_and_grad(mean))(data)
    assert_allclose(value, 2)
    assert_allclose(gradient, 1 / 6)


_ONE_OF_TWO_PROCESSES = """
import sys, jax, numpy as np, optsolve as ox
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
root = lambda x: ox.root_find(lambda y, x: y * y - x, ox.Newton(), 1.0, x).value
xs, mesh = np.float32([1, 4, 9, np.nan]), jax.sharding.Mesh(jax.devices(), "batch")
split = jax.NamedSharding(mesh, jax.P("batch"))
xs = jax.make_array_from_callback(xs.shape, split, xs.__getitem__)
for roots in lambda xs: ox.batch_map(root, xs), jax.vmap(root):
    try:
        jax.jit(lambda xs: roots(xs).sum())(xs).block_until_ready()
    except Exception as error:
        print(error)
"""


@pytest.mark.slow
def test_a_failure_in_one_process_raises_in_both():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, "-c", _ONE_OF_TWO_PROCESSES, address]
    workers = [subprocess.Popen([*command, p], stdout=subprocess.PIPE) for p in "01"]
    try:
        for worker in workers:
            printed = worker.communicate(timeout=200)[0].decode()
            assert printed.count("1 of 4 solves failed, the first at index 3") == 2
    finally:
        for worker in workers:
            worker.kill()
