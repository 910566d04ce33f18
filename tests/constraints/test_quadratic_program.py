"""`quadratic_program`, on programmes built around a known KKT point."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse

from optsolve import RESULTS, quadratic_program
from tests import stacks
from tests.constraints.problems import EQUAL, UNEQUAL, N, batch, known_program


def program(P, q, A, b, G, h, lower, upper, **options):
    options = {"bounds": (lower, upper), "throw": False} | options
    return quadratic_program(P, q, A=A, b=b, G=G, h=h, **options)


solve = jax.jit(jax.vmap(program))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("rank", [N, N // 2, 0])
@pytest.mark.parametrize("kind", ["plain", "degenerate", "units"])
def test_a_known_minimum(kind, rank, dtype):
    options = {} if kind == "plain" else {kind: True}
    data, x, multipliers = batch(lambda rng: known_program(rng, rank, **options))
    data = [a.astype(dtype) for a in data]
    found = solve(*data)
    assert found.success.all() and found.value.dtype == dtype
    error = np.abs(np.asarray(found.value) / x - 1)
    assert np.median(error) < 20 * np.finfo(dtype).eps
    assert error.max() < np.finfo(dtype).eps ** 0.5 * (
        100 if dtype == np.float32 else 1
    )
    assert (np.asarray(found.multipliers[1]) <= 0).all()
    if kind != "degenerate":
        np.testing.assert_array_equal(found.value[:, 0], data[6][:, 0])
        assert (found.multipliers[1][multipliers[1] == 0] == 0).all()
    if kind != "degenerate" and dtype == np.float64:
        for ours, theirs in zip(found.multipliers, multipliers, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-7)


def small_integers(rng, curved=0):
    """Full of ties and dependent rows, and often infeasible or unbounded."""
    factor, A, G = (rng.integers(-1, 2, (k, N)) * 1.0 for k in (curved, EQUAL, UNEQUAL))
    x, q = rng.integers(0, 2, N), rng.integers(-2, 3, N) * 1.0
    h = np.where(
        rng.random(UNEQUAL) < 0.2, np.inf, G @ x + rng.integers(-1, 2, UNEQUAL)
    )
    lower = np.where(rng.random(N) < 0.5, 0, -np.inf)
    return factor.T @ factor, q, A, A @ x, G, h, lower, np.full(N, np.inf)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_linear_programmes_agree_with_scipy(dtype):
    data = batch(small_integers)
    found = solve(*(a.astype(dtype) for a in data))
    names = {0: RESULTS.successful, 2: RESULTS.infeasible, 3: RESULTS.unbounded}
    seen = set()
    for i, (_, q, A, b, G, h, *bounds) in enumerate(zip(*data, strict=True)):
        on, options = np.isfinite(h), {"presolve": False}
        reference = scipy.optimize.linprog(
            q, G[on], h[on], A, b, np.transpose(bounds), options=options
        )
        seen.add(reference.status)
        assert (found.result == names[reference.status])[i]
        assert reference.status or abs(found.fun[i] - reference.fun) < 1e-4
    assert seen == set(names) and found.stats["num_steps"].max() < 20


def test_a_singular_integer_hessian_is_convex():
    for seed in range(4):
        found = solve(*batch(lambda rng: small_integers(rng, curved=2), seed))
        named = (found.result == RESULTS.infeasible) | (
            found.result == RESULTS.unbounded
        )
        assert (found.success | named).all()


def test_each_failure_has_its_name_and_harms_no_other_lane():
    data, x, _ = batch(known_program)
    P, q, A, b, G, h, lower, upper = data
    P[0] *= -1
    P[1], P[1, 0, 1], P[1, 1, 0] = 0, 1, 1  # a saddle with nothing on the diagonal
    q[2, 0], h[3, 0], G[4, 0, 0] = np.nan, np.nan, np.inf
    G[5, 0], h[5, 0] = -G[5, 1], -h[5, 1] - 1e-6
    A[6, 1], b[6, 1] = A[6, 0], b[6, 0] + 1e-6
    h[7, 0], upper[8, 1] = -np.inf, lower[8, 1] - 1
    P[9], A[9], b[9], h[9], q[9] = 0, 0, 0, np.inf, -1
    names = ["breakdown"] * 2 + ["nonfinite_input"] * 3 + ["infeasible"] * 3
    found = solve(*data)
    for i, name in enumerate([*names, "bad_bounds", "unbounded"]):
        assert (found.result == getattr(RESULTS, name))[i], (i, name)
    assert np.isfinite(found.value).all() and found.success[10:].all()
    np.testing.assert_allclose(found.value[10:], x[10:], atol=1e-10)

    def loss(weight, q, masked):
        found = jax.vmap(program)(P, weight * q, *data[2:])
        return jnp.where(found.success[:, None] | ~masked, found.value, 0).sum()

    gradient = jax.jit(jax.grad(loss, 1))
    masked, unmasked = gradient(1.0, q, True), gradient(1.0, q, False)
    assert (masked[:10] == 0).all() and np.isnan(unmasked[:10]).all()
    np.testing.assert_array_equal(masked[10:], unmasked[10:])
    assert np.isfinite(masked).all() and (masked[10:] != 0).any()


def test_derivatives_in_every_input_match_differences():
    data, *_ = batch(known_program)
    rng = np.random.default_rng(1)
    tangents = [rng.normal(size=a.shape) for a in data]
    outputs = lambda s: (s.value, s.fun, s.multipliers)
    push = jax.jit(lambda d, t: jax.jvp(lambda *d: outputs(solve(*d)), d, t)[1])
    at = lambda e: solve(*(a + e * t for a, t in zip(data, tangents, strict=True)))
    ends = outputs(at(1e-7)), outputs(at(-1e-7))
    differences = jax.tree.map(lambda a, b: (a - b) / 2e-7, *ends)
    pairs = map(jax.tree.leaves, (push(list(data), tangents), differences))
    for ours, theirs in zip(*pairs, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def project(point):
    """Onto the simplex."""
    size = len(point)
    return quadratic_program(
        np.eye(size), -point, A=np.ones(size), b=1, bounds=(0, None)
    )


def test_projection_onto_the_simplex():
    both = jax.jit(jax.jacrev(lambda p: (project(p).value,) * 2, has_aux=True))
    expected = [[0.5, -0.5, 0], [-0.5, 0.5, 0], [0, 0, 0]]
    jacobian, value = both(jnp.array([0.9, 0.5, -1]))
    np.testing.assert_allclose(value, [0.7, 0.3, 0], rtol=1e-15)
    np.testing.assert_allclose(jacobian, expected, atol=1e-15)
    # A constraint that is active with a zero multiplier is held, as a bound is.
    np.testing.assert_allclose(
        both(jnp.array([0.75, 0.25, 0]))[0], expected, atol=1e-15
    )


def on_a_line(p):
    """The same equality twice, an active inequality, and `p` in every array."""
    row, side = jnp.array([1, p[0], 0]), jnp.array([[0, 0, p[1]]])
    P, A = jnp.diag(jnp.array([p[1], 1, 1])), jnp.stack([row, 3 * row])
    b = jnp.array([1.0, 3.0]) * p[1]
    x = quadratic_program(P, -p[0] * np.eye(3)[2], A=A, b=b, G=side, h=-p[0]).value
    return jnp.array([x[0], x[1] + x[2]])


def on_a_line_exactly(p):
    price = p[1] / (1 / p[1] + p[0] ** 2)
    return jnp.array([price / p[1], price * p[0] - p[0] / p[1]])


@pytest.mark.slow
def test_a_second_derivative_through_a_batch():
    stack = stacks.grad, stacks.vmap, stacks.jvp
    stacks.check(stack, on_a_line, on_a_line_exactly)


def test_a_minimum_that_is_not_unique_has_only_a_value_to_differentiate():
    edge = lambda h: quadratic_program(None, [-1, -1, 0], G=[[1, 1, 0]], h=h)
    assert jax.grad(lambda h: edge(h).fun)(2.0) == -1
    with pytest.raises(Exception, match="not unique"):
        jax.block_until_ready(jax.grad(lambda h: edge(h).value[0])(2.0))


@pytest.mark.slow
def test_plain_data_and_errors():
    call = lambda G, h, **k: quadratic_program(None, [-1, -2], G=G, h=h, **k)
    rows, limits = [[1, 1], [-1, 0], [0, -1]], [4, -1, 0]
    for G, h in [(rows, limits), (np.array(rows), pd.Series(limits))]:
        found = call(G, h)
        np.testing.assert_array_equal(found.value, [1, 3])
        np.testing.assert_array_equal(found.multipliers[1], [-2, -1, 0])
    assert call(scipy.sparse.csr_array(rows), limits).fun == -7
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"quadratic_program.*infeasible"):
        call(rows, [0, -1, 0])
    stopped = call(rows, limits, max_steps=0, throw=False)
    assert stopped.result == RESULTS.nonlinear_max_steps_reached


@pytest.mark.slow
def test_no_constraints_and_no_callback():
    free = lambda q: (
        quadratic_program(np.float32([[2, 1], [0, 2]]), q, throw=False).value
    )
    q = np.float32([-2.5, -2.5])
    np.testing.assert_allclose(free(q), np.float32([1, 1]), rtol=1e-6, strict=True)
    assert "callback" not in jax.jit(jax.jacrev(free)).lower(q).as_text()


@pytest.mark.slow
def test_a_medium_programme_needs_no_more_than_the_default_steps():
    rng = np.random.default_rng(0)
    q, G, h = rng.normal(size=120), rng.normal(size=(300, 120)), rng.random(300)
    reference = scipy.optimize.linprog(q, G, h, bounds=(-1, 1))
    found = quadratic_program(None, q, G=G, h=h, bounds=(-1, 1))
    np.testing.assert_allclose(found.value, reference.x, atol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"A": np.ones((1, 2))}, "`A` is given without `b`"),
        ({"h": 1}, "`h` is given without `G`"),
        ({"G": np.ones((1, 3)), "h": 1}, r"`G` has shape \(1, 3\)"),
        ({"G": np.ones((3, 2)), "h": [1, 2]}, r"`h` has shape \(2,\)"),
        ({"G": [[1, 2], [3]], "h": 1}, "`G` must be an array"),
        ({"P": np.eye(3)}, r"`P` has shape \(3, 3\)"),
        ({"q": np.ones((4, 2))}, "`q` must be a vector"),
        ({"q": [1j, 0]}, "`q` must be real"),
        ({"q": ["a", "b"]}, "`q` must hold numbers"),
        ({"bounds": (1, 0)}, "crossed"),
        ({"P": None, "q": np.ones(100_000)}, "100,000 unknowns.*sparse"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quadratic_program(**{"P": np.eye(2), "q": [1, 2]} | arguments)
