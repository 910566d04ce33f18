import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse as jax_sparse
from scipy import sparse

from optsolve._jax.sparsity import detect_pattern, loops, patterns
from optsolve._problem.colouring import colour_columns

N = 12
RNG = np.random.default_rng(0)
BAND = np.float32(np.triu(np.tril(RNG.uniform(1, 2, (N, N)), 1), -2))
COO = jax_sparse.BCOO.from_scipy_sparse(sparse.coo_array(BAND))
CSR = jax_sparse.BCSR.from_scipy_sparse(sparse.csr_array(BAND))
BLOCKS = np.float32(RNG.uniform(1, 2, (2, 3, 5)) * (RNG.random((2, 3, 5)) < 0.5))
LAPLACIAN = np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
INDICES = np.array([3, 0, 3, 11, -2])
MASK = np.arange(N) % 3 == 0


def flat(fn):
    return lambda y: jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(fn(y))])


def detect(fn, size=N):
    return detect_pattern(jax.make_jaxpr(flat(fn))(np.zeros(size, np.float32)), 0)


def observed(fn, jacobian=jax.jacfwd):
    points = np.float32(np.random.default_rng(1).normal(size=(24, N)))
    jacobians = jax.jit(jax.vmap(jacobian(flat(fn))))
    return np.asarray(jacobians(points)).any(axis=0)


def grid(y):
    return y.reshape(3, 4)


def moving_index(y):
    return jnp.argmax(y[:3])


def diffuse(y):
    return y + 0.25 * jnp.diff(jnp.pad(y, 1), 2)


def convolve(image, kernel, **options):
    options = {"window_strides": (1,), "padding": "SAME", **options}
    return lax.conv_general_dilated(image, kernel, **options)


def opaque(y):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(y.shape, y.dtype), y)


@jax.custom_jvp
def hidden_forward(y):
    return lax.stop_gradient(y)


hidden_forward.defjvp(lambda ys, ts: (hidden_forward(*ys), jnp.roll(ts[0], 1)))


@jax.custom_jvp
def own_derivative(y):
    return lax.stop_gradient(y[::-1])


own_derivative.defjvp(lambda ys, ts: (own_derivative(*ys), own_derivative(*ts)))


@jax.custom_vjp
def hidden_backward(a, b):
    return jnp.round(a), jnp.round(b)


hidden_backward.defvjp(
    lambda a, b: (hidden_backward(a, b), b),
    lambda b, cts: (jnp.roll(cts[0], 1), b * cts[1] + cts[0][:4]),
)


def through_reference(y):
    reference = jax.new_ref(0 * y)
    reference[...] = y[::-1]
    return reference[...]


def fill_by_loop(y):
    return lax.fori_loop(1, N, lambda i, x: x.at[i].set(y[i] * y[i - 1]), 0 * y)


def iterate_elementwise(y):
    def step(carry):
        i, x, _ = carry
        return i + 1, jnp.sin(x) + y, jnp.sum(x)

    return lax.while_loop(lambda c: c[0] < 3, step, (0, 0 * y, y[0]))[1:]


def shift_by_loop(y):
    def step(carry):
        return carry[0] + 1, carry[1] + jnp.pad(carry[1], (1, 0))[:-1]

    return lax.while_loop(lambda c: c[0] < N, step, (0, y))[1]


LOOPS = {
    "map": lambda y: lax.map(lambda x: x[0] * x[1] * y[0], (grid(y), grid(y)[::-1])),
    "time steps": lambda y: lax.fori_loop(0, 3, lambda _, x: diffuse(x), y),
    "running": lambda y: lax.scan(lambda c, x: (c + x, c * x), y[:4], grid(y)),
    "reverse": lambda y: lax.scan(
        lambda c, x: (x, c * x), y[:4], grid(y), reverse=True
    ),
    "constant xs": lambda y: lax.map(lambda i: y[i] * y[i - 1], INDICES),
    "fill": fill_by_loop,
    "no steps": lambda y: lax.scan(lambda c, _: (c[::-1], c), y, length=0),
}

EXACT = {
    "elementwise": lambda y: jnp.sin(y) * jnp.exp(y[::-1]) / (1 + y[0] ** 2),
    "hidden at zero": lambda y: (y[1:] * y[:-1], jnp.where(y > 0, jnp.roll(y, 2), y)),
    "predicate": lambda y: jnp.where(y.sum() > 0, y, 0) + y[0].astype(int).astype("f"),
    "constant mask": lambda y: (jnp.where(MASK, y, y[0]), np.float32(MASK) * y),
    "no derivative": lambda y: lax.stop_gradient(y[::-1]) * y + jnp.floor(y[0]),
    "constant": lambda y: jnp.ones(3),
    "complex": lambda y: jnp.exp(lax.complex(y[:6], y[6:])).imag,
    "layout": lambda y: (
        grid(y).T,
        lax.reshape(grid(y), (2, 6), (1, 0)),
        jnp.broadcast_to(grid(y)[:, None], (3, 2, 4)),
        jnp.tile(grid(y), (2, 2)),
        jnp.stack(jnp.unstack(grid(y), axis=1)[::-1], axis=1),
        jnp.split(y, [2, 7])[::-1],
        y[1::3],
        y[:0],
    ),
    "pad": lambda y: (
        lax.pad(grid(y), y[0], [(-1, 2, 1), (1, -2, 0)]),
        jnp.pad(y, 2, mode="reflect"),
    ),
    "reduce": lambda y: (grid(y).sum(0), grid(y).max(1), grid(y).prod(1)),
    "cumulative": lambda y: (jnp.cumsum(grid(y), 1), lax.cumprod(y, reverse=True)),
    "sort": lambda y: jnp.sort(grid(y), axis=0),
    "window": lambda y: lax.reduce_window(
        grid(y), 0.0, lax.add, (2, 2), (1, 2), ((1, 0), (0, 1)), (2, 1), (1, 2)
    ),
    "fft": lambda y: jnp.abs(jnp.fft.rfft(grid(y))),
    "dot": lambda y: (BAND @ y, y @ BAND, grid(y) @ grid(y).T, jnp.triu(BAND) @ y),
    "batched dot": lambda y: (
        jnp.einsum("bkn,mbk->bmn", BLOCKS, y.reshape(2, 2, 3)),
        jnp.einsum("mbk,bkn->bmn", y.reshape(2, 2, 3), BLOCKS),
    ),
    "sparse dot": lambda y: (COO @ y, y @ COO, CSR @ y, COO @ jnp.outer(y, y[:2])),
    "convolve": lambda y: (
        jax.scipy.signal.convolve2d(grid(y), LAPLACIAN, mode="same"),
        jnp.convolve(y[:8], y[8:]),
        convolve(BLOCKS, y.reshape(2, 3, 2)),
    ),
    "convolve options": lambda y: (
        convolve(y.reshape(1, 2, 6), BLOCKS[:, :1], feature_group_count=2),
        convolve(y.reshape(2, 1, 6), BLOCKS[:, :1], batch_group_count=2),
        convolve(
            y.reshape(1, 4, 3),
            BLOCKS[..., :2],
            window_strides=(2,),
            padding=[(3, -1)],
            lhs_dilation=(3,),
            rhs_dilation=(2,),
            dimension_numbers=("NHC", "OIH", "CNH"),
        ),
    ),
    "gather": lambda y: (
        y[INDICES],
        y[(jnp.arange(N) * 5) % N],
        grid(y)[:, np.array([2, 0])],
        jnp.take_along_axis(grid(y), np.array([[1], [3], [0]]), axis=1),
        y.at[INDICES + 5].get(mode="fill", fill_value=0),
        y.at[INDICES + 5].get(mode="clip"),
    ),
    "scatter": lambda y: (
        y.at[INDICES].add(y[4:9]),
        y.at[2:5].set(y[7:10]),
        y.at[np.array([1, 40])].set(y[5:7]),
        y.at[np.array([1, 40])].set(y[5:7], mode="clip"),
        y.at[3].multiply(y[4]).at[5].max(y[6]).at[7].subtract(y[8]),
        grid(y).at[1:, 1:3].set(0),
        jax.vmap(lambda row, i: row.at[i].set(row[0]))(grid(y), np.array([1, 3, 2])),
    ),
    "dynamic slice": lambda y: (
        lax.dynamic_slice(y, (10,), (4,)),
        lax.dynamic_update_slice(y, y[:3], (jnp.int32(2) + 3,)),
    ),
    "moving row": lambda y: (
        grid(y)[moving_index(y)],
        grid(y)[moving_index(y)[None]],
        grid(y).at[moving_index(y)].set(y[:4] ** 2),
        lax.dynamic_update_slice(grid(y), grid(y)[:1, :2], (moving_index(y), 1)),
    ),
    "calls": lambda y: jax.checkpoint(jax.jit(lambda x, i: x[i]))(y, INDICES),
    "cond": lambda y: (
        lax.cond(y[0] > 0, jnp.sin, jnp.flip, y),
        lax.switch(jnp.int32(1), [jnp.sin, jnp.flip], y),
    ),
    "while": lambda y: (iterate_elementwise(y), shift_by_loop(y)),
    "activations": lambda y: (
        jax.nn.relu(y),
        jax.nn.softplus(y),
        jnp.logaddexp(y, y[::-1]),
        jax.nn.softmax(grid(y)),
    ),
    "custom jvp": lambda y: (hidden_forward(y), own_derivative(y)),
    "gradient": jax.grad(lambda y: jnp.sum((y[1:] - jax.nn.softplus(y[:-1])) ** 2)),
    **LOOPS,
}

CONSERVATIVE = {
    "solve": lambda y: jnp.linalg.solve(BAND + jnp.diag(y), y),
    "argsort": lambda y: y[jnp.argsort(y)],
    "top k": lambda y: lax.top_k(grid(y), 2)[0],
    "interpolate": lambda y: jnp.interp(y[:4], np.arange(-4, 4, dtype="f"), y[4:]),
    "dropped write": lambda y: y[None].at[moving_index(y)].set(y[::-1]),
    "duplicate write": lambda y: y.at[INDICES].set(y[:5]),
}


@pytest.mark.parametrize("name", EXACT)
def test_pattern_is_exact(name):
    pattern = detect(EXACT[name])
    assert isinstance(pattern, sparse.csr_array)
    assert pattern.dtype == bool
    assert pattern.data.all()
    np.testing.assert_array_equal(pattern.toarray(), observed(EXACT[name]))


@pytest.mark.parametrize("name", CONSERVATIVE)
def test_pattern_covers_the_jacobian(name):
    fn = CONSERVATIVE[name]
    assert detect(fn).toarray()[observed(fn)].all()


@pytest.mark.parametrize("name", LOOPS)
def test_scan_too_long_to_unroll(name, monkeypatch):
    exact = detect(LOOPS[name]).toarray()
    monkeypatch.setattr(loops, "_MAX_UNROLLED_COST", -1)
    pattern = detect(LOOPS[name]).toarray()
    assert pattern[exact].all()
    if name in ("map", "time steps"):
        np.testing.assert_array_equal(pattern, exact)


def test_long_one_way_loop_is_covered(monkeypatch):
    monkeypatch.setattr(patterns, "_MAX_PRODUCTS", 0)
    assert detect(shift_by_loop).toarray()[np.tril_indices(N)].all()


def test_custom_vjp_follows_the_backward_rule():
    def fn(y):
        return hidden_backward(y[:8], y[8:])

    np.testing.assert_array_equal(detect(fn).toarray(), observed(fn, jax.jacrev))


def test_dependence_through_a_mutable_array_is_covered():
    assert detect(through_reference).toarray()[::-1].diagonal().all()


def test_other_inputs_and_outputs():
    def fn(matrix, y, index):
        return jnp.append(matrix @ y[:2], y[2:][index]), y.sum()

    jaxpr = jax.make_jaxpr(fn)(jnp.zeros((1, 2)), jnp.zeros(4), 0)
    expected = [[1, 1, 0, 0], [0, 0, 1, 1]]
    np.testing.assert_array_equal(detect_pattern(jaxpr, 1).toarray(), expected)


@pytest.mark.parametrize("outer", ["jit of vmap", "shard_map"])
def test_constants_fold_under_an_outer_trace(outer):
    found = []

    def solve(scale):
        def fn(y):
            return jax.nn.relu(scale.sum() * y[(jnp.arange(N) + 1) % N])

        found.append(detect(fn))
        return scale

    if outer == "shard_map":
        spec = jax.sharding.PartitionSpec("x")
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
        mapped = jax.shard_map(solve, mesh=mesh, in_specs=spec, out_specs=spec)
    else:
        mapped = jax.vmap(solve)
    jax.jit(mapped)(np.zeros(2, np.float32))
    np.testing.assert_array_equal(found[0].toarray(), np.roll(np.eye(N), 1, axis=1))


def test_unknown_primitive_is_dense_in_its_inputs():
    expected = np.broadcast_to(np.arange(N) < 5, (5, N))
    np.testing.assert_array_equal(detect(lambda y: opaque(y[:5])).toarray(), expected)


def test_too_dense_names_the_primitive():
    with pytest.raises(ValueError, match=r"pure_callback.*Sparse\(pattern=\.\.\.\)"):
        detect(lambda y: y + opaque(y), 10_000)


def test_too_dense_is_harmless_without_a_derivative():
    assert detect(lambda y: jnp.where(opaque(y) > 0, y, 0), 10_000).nnz == 10_000


def test_overlapping_rows_are_not_too_dense(monkeypatch):
    def fn(y):
        return BAND @ (BAND @ y)

    exact = detect(fn)
    monkeypatch.setattr(patterns, "MAX_ENTRIES", exact.nnz)
    assert (detect(fn) != exact).nnz == 0


def five_point_pattern(side):
    line = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_array(sparse.kronsum(line, line) != 0)


def padded_stencil(u):
    p = jnp.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - jnp.exp(u)


def scattered_stencil(u):
    vertical = u.at[1:].add(u[:-1]).at[:-1].add(u[1:])
    return vertical + jnp.roll(u, 1, 1).at[:, 0].set(0) + u.at[:, :-1].set(u[:, 1:])


def convolved_stencil(u):
    return jax.scipy.signal.convolve2d(u, LAPLACIAN, mode="same")


@pytest.mark.parametrize("fn", [padded_stencil, scattered_stencil, convolved_stencil])
def test_large_stencil_is_exact(fn):
    pattern = detect(lambda y: fn(y.reshape(256, 256)), 256**2)
    assert (pattern != five_point_pattern(256)).nnz == 0


def count_valid_colours(pattern):
    colours = colour_columns(pattern)
    assert colours.shape == (pattern.shape[1],)
    rows, columns = pattern.nonzero()
    assert np.unique(rows * len(colours) + colours[columns]).size == rows.size
    used = np.unique(colours)
    np.testing.assert_array_equal(used, np.arange(used.size))
    return used.size


@pytest.mark.parametrize("shape", [(40, 40), (15, 200), (200, 15), (0, 3), (3, 0)])
@pytest.mark.parametrize("density", [0, 0.05, 0.5, 1])
def test_colouring_is_valid(shape, density):
    dense = np.random.default_rng(2).random(shape) < density
    assert count_valid_colours(dense) == count_valid_colours(sparse.csr_array(dense))


def test_colouring_uses_few_colours():
    assert count_valid_colours(sparse.eye_array(50)) == 1
    assert count_valid_colours(BAND) == 4
    assert count_valid_colours(five_point_pattern(256)) <= 7
