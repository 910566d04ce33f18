"""Whatever JAX compiles and differentiates can be `fn`, and means the same there."""

import diffrax
import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental import checkify

import optsolve as ox
from optsolve._jax.sparsity import detect_pattern

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]

GRID = np.linspace(0, 1, 6)
POINTS = np.array([[0.31, 0.57, 0.13, 0.83], [0.67, 0.22, 0.46, 0.35]])


def named(module, names, wrap=lambda f: f):
    return {name: wrap(getattr(module, name)) for name in names.split()}


def matrix(x):
    return jnp.outer(x, x)[:2, 2:] + jnp.diag(1 + x[:2])


def definite(x):
    return matrix(x) @ matrix(x).T


of_two = lambda f: lambda x: f(x, x[::-1] + 0.5)

# Each maps four numbers in (0, 1) to any real arrays.
ELEMENTWISE = {
    **named(
        jnp,
        """sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh exp exp2
        expm1 log log2 log10 log1p sqrt cbrt square reciprocal abs sign floor ceil rint
        sinc i0 deg2rad nan_to_num""",
    ),
    **named(
        jnp,
        "power hypot arctan2 logaddexp maximum minimum remainder copysign float_power",
        of_two,
    ),
    **named(
        nn,
        """relu elu selu gelu celu silu softplus sigmoid log_sigmoid soft_sign mish
        hard_tanh leaky_relu squareplus softmax log_softmax standardize glu""",
    ),
}
SPECIAL = {
    **named(
        jsp.special,
        """erf erfc erfinv expit logit gammaln digamma ndtr ndtri log_ndtr i0e i1e entr
        logsumexp gamma""",
    ),
    **named(jsp.special, "xlogy xlog1py betaln rel_entr", of_two),
    "norm.logpdf": jsp.stats.norm.logpdf,
    "t.logpdf": lambda x: jsp.stats.t.logpdf(x, 3),
    "gamma.logpdf": lambda x: jsp.stats.gamma.logpdf(x, 2),
    "trapezoid": jsp.integrate.trapezoid,
    "map_coordinates": lambda x: jsp.ndimage.map_coordinates(GRID**2, [4 * x], 1),
}
INDEXING = {
    **named(
        jnp,
        """sum prod mean std var max min ptp median cumsum cumprod sort flip diff
        gradient ediff1d vander diag nanmean average""",
    ),
    **named(jnp, "dot outer kron convolve correlate polyval append", of_two),
    **named(lax, "cummax cummin cumlogsumexp rsqrt"),
    "interp": lambda x: jnp.interp(x, GRID, GRID**2),
    "interp in its table": lambda x: jnp.interp(GRID, GRID[1:5], x),
    "searchsorted": lambda x: x * jnp.searchsorted(GRID, x),
    "digitize": lambda x: x * jnp.digitize(x, GRID),
    "nonzero": lambda x: x[jnp.nonzero(x > 0.4, size=2)[0]],
    "ldexp": lambda x: jnp.ldexp(x, jnp.arange(4)),
    "frexp": lambda x: jnp.frexp(x)[0],
    "quantile": lambda x: jnp.quantile(x, 0.3),
    "roll": lambda x: jnp.roll(x, 1),
    "pad": lambda x: jnp.pad(x, 1, "reflect"),
    "argsort": lambda x: x[jnp.argsort(x)[1]],
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "bincount": lambda x: jnp.bincount(np.array([0, 1, 1, 0]), x, length=2),
    "scatter": lambda x: x.at[np.array([0, 0, 2])].add(x[1:]),
    "einsum": lambda x: jnp.einsum("i,j,j->i", x, x, x),
    "piecewise": lambda x: jnp.piecewise(x, [x < 0.5], [jnp.sin, jnp.exp]),
    "apply": lambda x: x * lax.stop_gradient(x).at[0].apply(jnp.exp),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, [0]),
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, [2], [1], "VALID"),
    "LinearInterpolation": lambda x: diffrax.LinearInterpolation(
        jnp.asarray(GRID), jnp.asarray(GRID**2)
    ).evaluate(x[0]),
}
ALGEBRA = {
    **named(
        jnp.linalg,
        "inv det slogdet cholesky eigvalsh svdvals pinv qr norm",
        lambda f: lambda x: f(definite(x)),
    ),
    "solve": lambda x: jnp.linalg.solve(matrix(x), x[:2]),
    "expm": lambda x: jsp.linalg.expm(matrix(x)),
    "solve_triangular": lambda x: jsp.linalg.solve_triangular(matrix(x), x[:2]),
    "toeplitz": jsp.linalg.toeplitz,
    "fft": lambda x: jnp.abs(jnp.fft.fft(x)),
    "dct": jsp.fft.dct,
    "scan": lambda x: lax.scan(lambda c, v: (c * v + 1, c), x[0], x)[1],
    "associative_scan": lambda x: lax.associative_scan(jnp.multiply, x),
    "fori_loop": lambda x: lax.fori_loop(0, 3, lambda _, v: jnp.sin(v), x),
    "cond": lambda x: lax.cond(x[0] > 0.5, jnp.sin, jnp.flip, x),
    "map": lambda x: lax.map(jnp.exp, x),
    "checkpoint": jax.checkpoint(jnp.tanh),
    "custom_root": lambda x: lax.custom_root(
        lambda y: y**2 - x[0], 1.0, lambda *_: jnp.sqrt(x[0]), lambda g, y: y / g(1.0)
    ),
    "random": lambda x: x * jax.random.uniform(jax.random.key(0), (4,)),
}
GROUPS = pytest.mark.parametrize(
    "group",
    [ELEMENTWISE, SPECIAL, INDEXING, ALGEBRA],
    ids=["elementwise", "special", "indexing", "algebra"],
)


def together(group):
    def function(x):
        outputs = jax.tree.leaves([f(x) for f in group.values()])
        return jnp.concatenate([jnp.ravel(out) for out in outputs])

    return function


def test_the_sweep_is_wide():
    assert sum(map(len, [ELEMENTWISE, SPECIAL, INDEXING, ALGEBRA])) >= 150


@GROUPS
def test_inside_a_solve_as_outside(group):
    function = together(group)
    size = jax.eval_shape(function, POINTS[0]).size
    weights = np.cos(np.arange(4.0 * size)).reshape(4, size) / 1e4

    def forward(x):
        return x + weights @ function(x)

    def round_trip(x):
        target = forward(x)
        fn = lambda y, _: forward(y) - target
        y = ox.root_find(fn, ox.Newton(), lax.stop_gradient(x) + 1e-3).value
        return y @ y

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(round_trip)))(POINTS)
    np.testing.assert_allclose(values, (POINTS**2).sum(1), 1e-11)
    np.testing.assert_allclose(slopes, 2 * POINTS, 1e-9)


@GROUPS
def test_sparsity_detection_misses_no_entry(group):
    function = together(group)
    pattern = detect_pattern(jax.make_jaxpr(function)(POINTS[0]), 0).toarray()
    jacobians = jax.jit(jax.vmap(jax.jacfwd(function)))(POINTS)
    assert not (np.asarray(jacobians != 0) & ~pattern).any()


@pytest.mark.parametrize("entry", ["root", "fit", "minimum", "fixed point", "sparse"])
def test_a_look_up_table_in_each_entry_point(entry):
    grid = jnp.arange(5.0)
    miss = lambda y, level: jnp.interp(y, grid, grid**2) - level
    solve = {
        "root": lambda a: ox.root_find(miss, ox.Newton(), 1.2, a),
        "fit": lambda a: ox.curve_fit(lambda x, p: miss(p, x), 0.0, a, 1.2),
        "minimum": lambda a: ox.minimise(lambda *x: miss(*x) ** 2, ox.BFGS(), 1.2, a),
        "fixed point": lambda a: ox.fixed_point(
            lambda y, a: y - miss(y, a) / 4, ox.Anderson(), 1.2, a
        ),
        "sparse": lambda a: ox.root_find(
            miss, ox.Newton(), 1.2, a, jacobian=ox.Sparse()
        ),
    }[entry]
    found = jax.value_and_grad(lambda a: solve(a).value)(2.0)
    np.testing.assert_allclose(found, [4 / 3, 1 / 3], 1e-9)


def test_a_fit_over_an_ode_with_a_jump():
    times = np.linspace(0.5, 4, 8)

    def model(times, rate):
        field = lambda t, y, _: jnp.where(t < 1.5, 10.0, 0.0) - rate * y
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            *(0.0, 4.0, 0.1, 0.0),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-9, 1e-9, jump_ts=[1.5]),
        ).ys

    infused = 10 / 0.3 * (1 - np.exp(-0.3 * np.minimum(times, 1.5)))
    exact = infused * np.exp(-0.3 * np.maximum(times - 1.5, 0))
    np.testing.assert_allclose(ox.curve_fit(model, times, exact, 0.5).value, 0.3, 1e-7)


def test_a_check_inside_fn_is_reported():
    def fn(y, a):
        checkify.check(a > 0, "the load must be positive")
        return y**3 - a

    solve = lambda a: ox.root_find(fn, ox.Newton(), 1.0, a, throw=False).value
    checked = jax.jit(checkify.checkify(solve))
    error, root = checked(8.0)
    assert error.get() is None and root == pytest.approx(2)
    assert "must be positive" in checked(-8.0)[0].get()


def test_a_mutable_array_inside_fn():
    def fn(y, a):
        total = jax.new_ref(jnp.zeros_like(y))
        total[...] += y**3
        return total[...] - a

    solve = lambda a: ox.root_find(fn, ox.Newton(), 1.0, a).value
    found = jax.vmap(jax.value_and_grad(solve))(np.array([8.0, 1.0]))
    np.testing.assert_allclose(found, [[2, 1], [1 / 12, 1 / 3]])


@pytest.mark.parametrize("throw", [False, True])
def test_a_batch_of_symbolic_size(throw):
    fn = lambda y, a: y**3 - a
    solve = lambda a: ox.root_find(fn, ox.Newton(), 1.0, a, throw=throw).value
    batch = jax.vmap(jax.value_and_grad(solve))
    loads = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float64)
    assert jax.eval_shape(batch, loads)[1].shape == loads.shape
    if not throw:  # an exported program cannot call the host
        found = jax.export.export(jax.jit(batch))(loads).call(np.array([1.0, 8]))
        np.testing.assert_allclose(found, [[1, 2], [1 / 3, 1 / 12]])
