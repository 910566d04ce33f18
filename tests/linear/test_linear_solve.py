"""`linear_solve` on every kind of operator and with every kind of solver."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax.experimental import sparse
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._linear.kernels import SMALL
from optsolve._linear.lu import LUFactors
from optsolve._linear.superlu import _HostFactors
from tests.stacks import run


def _random(shape, dtype=np.float64, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(
        dtype
    )


def _value_and_derivatives(solve, primals):
    tangents = [_random(x.shape, x.dtype, seed=i + 3) for i, x in enumerate(primals)]
    value, forward = jax.jvp(solve, primals, tuple(tangents))
    return value, forward, jax.vjp(solve, *primals)[1](value + 1)


def _check(solve, exact, *primals, tolerance=1e-9):
    both = lambda *xs: [_value_and_derivatives(f, xs) for f in (solve, exact)]
    for found, wanted in zip(*map(jax.tree.leaves, run(both, *primals)), strict=True):
        assert found.dtype == wanted.dtype
        assert_allclose(found, wanted, atol=tolerance * abs(wanted).max(), rtol=0)


def _pseudoinverse(matrix, vector):
    return jnp.linalg.pinv(matrix) @ vector


def _inverse(matrix, vector):
    return jnp.linalg.solve(matrix, vector)


LARGE = SMALL + 1


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1), np.float64),
        ((SMALL, SMALL), np.complex128),
        ((LARGE, LARGE), np.complex128),
        ((4, 4), np.float32),
        ((30, SMALL), np.complex128),
        ((30, LARGE), np.complex128),
        ((30, 3), np.float32),
        ((SMALL, 30), np.complex128),
        ((LARGE, 30), np.complex128),
    ],
)
def test_shapes_and_dtypes(shape, dtype):
    solve = lambda a, b: ox.linear_solve(a, b).value
    primals = _random(shape, dtype), _random(shape[:1], dtype)
    _check(solve, _pseudoinverse, *primals, tolerance=2_000 * np.finfo(dtype).eps)


def test_second_derivatives_of_a_tall_system():
    def hessian(solve):
        loss = lambda t: (solve(_random((5, 3)) ** 2 + t, t * _random((5,))) ** 2).sum()
        return run(jax.grad(jax.grad(loss)), 0.7)

    found = hessian(lambda a, b: ox.linear_solve(a, b).value)
    assert_allclose(found, hessian(_pseudoinverse))


def test_the_pseudoinverse_of_a_rank_deficient_matrix():
    solve = lambda u, v, b: ox.linear_solve(u @ v, b, lx.SVD()).value
    exact = lambda u, v, b: _pseudoinverse(v, _pseudoinverse(u, b))
    _check(solve, exact, _random((5, 2)), _random((2, 4), seed=2), _random((5,)))


def test_a_real_matrix_and_a_complex_vector():
    solve = lambda a, b: ox.linear_solve(a, b).value
    exact = lambda a, b: _inverse(a.astype(b.dtype), b)
    _check(solve, exact, _random((3, 3)), _random((3,), np.complex128))


def _definite(a):
    return a @ a.T.conj() + jnp.eye(len(a), dtype=a.dtype)


def _dominant(a):
    return a + 9 * jnp.eye(len(a), dtype=a.dtype)


def _tagged(make, tag=()):
    return lambda a: lx.MatrixLinearOperator(make(a), tag)


_positive = _tagged(_definite, lx.positive_semidefinite_tag)
_plain = _tagged(_dominant)
_like = lambda a: jax.ShapeDtypeStruct((len(a),), a.dtype)
TIGHT = 1e-13, 1e-13
CASES = {
    "positive": (_positive, None),
    "negative": (_tagged(lambda a: -_definite(a), lx.negative_semidefinite_tag), None),
    "triangular": (
        _tagged(lambda a: jnp.tril(_dominant(a)), lx.lower_triangular_tag),
        None,
    ),
    "diagonal": (lambda a: lx.DiagonalLinearOperator(a[0]), None),
    "tridiagonal": (
        lambda a: lx.TridiagonalLinearOperator(a[0] + 9, a[1, 1:], a[2, 1:]),
        None,
    ),
    "function": (
        lambda a: lx.FunctionLinearOperator(lambda v: _dominant(a) @ v, _like(a)),
        None,
    ),
    "jacobian": (
        lambda a: lx.JacobianLinearOperator(lambda y, a: _dominant(a) @ y**2, a[0], a),
        None,
    ),
    "composed": (lambda a: _plain(a) @ _plain(a).T + 2 * _positive(a), None),
    "CG": (_positive, lx.CG(*TIGHT)),
    "GMRES": (_plain, lx.GMRES(*TIGHT)),
    "BiCGStab": (_plain, lx.BiCGStab(*TIGHT)),
    "LSMR": (_plain, lx.LSMR(*TIGHT)),
    "Normal": (_tagged(lambda a: _dominant(a)[:, :5]), lx.Normal(lx.Cholesky())),
}


@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        *((name, LARGE, np.float64) for name in CASES),
        ("positive", 3, np.complex128),
        ("positive", LARGE, np.complex128),
    ],
)
def test_lineax_operators_and_solvers(name, size, dtype):
    make, solver = CASES[name]
    solve = lambda a, b: ox.linear_solve(make(a), b, solver).value
    exact = lambda a, b: _pseudoinverse(make(a).as_matrix(), b)
    _check(solve, exact, _random((size, size), dtype), _random((size,), dtype))


def test_an_operator_between_pytrees():
    def solve(a, b):
        multiply = lambda x: (a[0, 0] * x["u"] + x["v"][0], a[1, 1] * x["v"])
        structure = jax.eval_shape(lambda: {"u": b[0], "v": b[1:]})
        operator = lx.FunctionLinearOperator(multiply, structure)
        x = ox.linear_solve(operator, (b[0], b[1:])).value
        return jnp.append(x["u"], x["v"])

    exact = lambda a, b: _inverse(a * np.eye(2) + np.eye(2, k=1), b)
    _check(solve, exact, _random((2, 2)), _random((2,)))


@pytest.mark.parametrize(
    ("solver", "make"),
    [
        (ox.LU(), _plain),
        (ox.Cholesky(), _positive),
        (ox.QR(), _tagged(lambda a: a[:, :2])),
    ],
    ids=["LU", "Cholesky", "QR"],
)
@pytest.mark.usefixtures("standard_promotion")
def test_our_solvers_inside_lineax(solver, make):
    solve = lambda a, b: lx.linear_solve(make(a), b, solver).value
    exact = lambda a, b: _pseudoinverse(make(a).as_matrix(), b)
    _check(solve, exact, _random((4, 4), complex), _random((4,), complex))


@pytest.mark.parametrize("solver", [None, lx.SVD(), lx.GMRES(*TIGHT)], ids=type)
def test_a_state_is_reused_and_derivatives_still_flow(solver):
    def solve(a, b):
        first = ox.linear_solve(a, b, solver)
        return ox.linear_solve(a, first.value, solver, state=first.state).value

    exact = lambda a, b: _inverse(a, _inverse(a, b))
    _check(solve, exact, _random((3, 3)), _random((3,)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_determinant_comes_from_a_false_tag_or_state(dtype):
    matrix = jnp.array([[3, 1, 1], [0.5, 4, 1], [1, 2, 5]], dtype)
    state = ox.linear_solve(matrix, matrix[0]).state
    assert_allclose(ox.slogdet(matrix, state=state)[1], np.log(49.5), 1e-6)
    assert np.isnan(ox.slogdet(2 * matrix, state=state)).all()
    for tag in (lx.positive_semidefinite_tag, lx.diagonal_tag, lx.lower_triangular_tag):
        with pytest.raises(RuntimeError, match="breakdown"):
            ox.slogdet(lx.MatrixLinearOperator(matrix, tag), throw=True)


def test_a_state_is_not_factorised_again():
    matrix, vector = _random((LARGE, LARGE)), _random((LARGE,))
    state = ox.linear_solve(matrix, vector).state
    again = jax.jit(lambda a, state: ox.linear_solve(a, vector, state=state).value)
    assert "getrf" not in again.lower(matrix, state).as_text()
    assert_allclose(again(matrix, state), np.linalg.solve(matrix, vector))


@pytest.mark.parametrize(
    ("form", "shape", "dtype", "solver"),
    [
        ("BCOO", (6, 6), np.complex128, None),
        ("BCSR", (6, 6), np.float64, None),
        ("BCOO", (8, 4), np.complex128, None),
        ("BCOO", (4, 8), np.complex128, None),
        ("BCOO", (6, 6), np.float64, lx.GMRES(*TIGHT)),
    ],
)
def test_sparse_matrices_are_differentiable_in_their_entries(
    form, shape, dtype, solver
):
    pattern = scipy.sparse.csr_array(
        (_random(shape) > 0.3) | np.eye(*shape, dtype=bool)
    )
    indices = np.argwhere(pattern.toarray())

    def solve(entries, b):
        if form == "BCOO":
            matrix = sparse.BCOO((entries, indices), shape=shape)
        else:
            matrix = sparse.BCSR(
                (entries, pattern.indices, pattern.indptr), shape=shape
            )
        return ox.linear_solve(matrix, b, solver).value

    dense = lambda entries: jnp.zeros(shape, dtype).at[tuple(indices.T)].set(entries)
    exact = lambda entries, b: _pseudoinverse(dense(entries), b)
    _check(solve, exact, _random((len(indices),), dtype), _random(shape[:1], dtype))


def test_a_batch_of_sparse_matrices_with_a_singular_one():
    def solve(entries):
        matrix = sparse.BCOO((entries, np.argwhere(np.ones((2, 2)))), shape=(2, 2))
        return ox.linear_solve(matrix, np.array([1.0, 0]), throw=False)

    solution = jax.vmap(solve)(np.array([[2, 1, 1, 3], [0.1, 0.3, 0.2, 0.6]]))
    assert_allclose(solution.value[0], [0.6, -0.2])
    assert (solution.result == ox.RESULTS.singular).tolist() == [False, True]


def test_a_few_dense_columns_do_not_fill_in_a_least_squares_problem():
    own = scipy.linalg.block_diag(*_random((100, 10, 2)))
    matrix, vector = np.hstack([own, _random((1_000, 2), seed=1)]), _random((1_000,))
    factors = _HostFactors(scipy.sparse.csc_array(matrix))
    assert factors.lu.lu.nnz < 3 * factors.matrix.nnz
    inverse = np.linalg.pinv(matrix)
    assert_allclose(factors.solve(vector, False), inverse @ vector, atol=1e-12)
    assert_allclose(
        factors.solve(vector[:202], True), vector[:202] @ inverse, atol=1e-12
    )


@pytest.mark.parametrize("gap", [1, 1e-8, 0])
def test_a_dense_row_is_a_pivot_where_stability_needs_it(gap):
    matrix = np.diag(np.append([gap, gap], np.ones(98)))
    matrix[-2:], matrix[:, -2:] = _random((2, 100)), _random((100, 2), seed=1)
    found = _HostFactors(scipy.sparse.csc_array(matrix)).solve(matrix.sum(1), False)
    assert_allclose(found, 1, 1e-11)


def test_a_tiny_cotangent_is_solved_for_accurately():
    matrix = scipy.linalg.toeplitz([3.0, -1, 0, 0])
    operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
    loss = lambda b: 1e-10 * ox.linear_solve(operator, b, lx.CG(1e-8, 1e-8)).value.sum()
    assert_allclose(jax.grad(loss)(np.ones(4)), [6e-11, 8e-11, 8e-11, 6e-11])


@pytest.mark.parametrize("option", ["preconditioner", "y0"])
def test_options_may_depend_on_traced_values(option):
    def first(t):
        matrix = jnp.array([[t, 1], [1, 3]])
        operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
        scales = 1 / jnp.diag(matrix)
        given = scales if option == "y0" else lx.DiagonalLinearOperator(scales)
        solver, options = lx.CG(*TIGHT), {option: given}
        return ox.linear_solve(operator, [1, 0], solver, options=options).value[0]

    assert_allclose(
        run(lambda t: [jax.jacfwd(first)(t), jax.grad(first)(t)], 2.0), -0.36
    )


def test_a_singular_matrix_is_flagged():
    matrix = np.arange(1, 10).reshape(3, 3) / 10
    with pytest.raises(Exception, match="singular"):
        ox.linear_solve(matrix, [1, 0, 0])
    solution = ox.linear_solve(np.diag([1e-12, 1, 1e12]), [1, 1, 1])
    assert_allclose(solution.value, [1e12, 1, 1e-12])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(3, 3), (SMALL, SMALL), (30, 30), (40, 4), (40, 15)])
def test_singular_is_told_from_badly_scaled(shape, dtype):
    rng, (m, n), cases = np.random.default_rng(0), shape, 100
    spread = np.finfo(dtype).precision
    rows = 10 ** rng.uniform(-spread, spread, (cases, m, 1)) if m == n else 1
    columns = 10 ** rng.uniform(-spread, spread, (cases, 1, n))
    regular = np.linalg.qr(rng.normal(size=(cases, m, n)))[0]
    singular = regular[..., 1:] @ rng.normal(size=(cases, n - 1, n))
    x = rng.normal(size=(cases, n, 1))
    vectors = (rows * (regular @ x))[..., 0].astype(dtype)
    solve = jax.jit(jax.vmap(lambda a, b: ox.linear_solve(a, b, throw=False)))

    solution = solve((rows * singular * columns).astype(dtype), vectors)
    assert (solution.result == ox.RESULTS.singular).all()
    solution = solve((rows * regular * columns).astype(dtype), vectors)
    assert solution.success.all()
    found = np.asarray(solution.value) * columns[:, 0]
    assert_allclose(found, x[..., 0], atol=np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize("name", ["positive", "triangular", "diagonal", "tridiagonal"])
def test_structured_operators_name_their_failures(name):
    def solve(scale, b):
        operator = CASES[name][0](_random((LARGE, LARGE)))
        operator = jax.tree.map(lambda x: scale * x, operator)
        return ox.linear_solve(operator, b * np.ones(LARGE), throw=False)

    solution = jax.vmap(solve)(np.array([1, 0, np.nan, 1]), np.array([1, 1, 1, np.inf]))
    names = "successful", "singular", "nonfinite_input", "nonfinite_input"
    for lane, result in enumerate(names):
        assert (solution.result == getattr(ox.RESULTS, result))[lane]
    assert np.isfinite(solution.value).all()


def test_a_gaussian_process_with_missing_observations():
    x = np.linspace(0, 3, 14)
    y = np.where(np.arange(14) % 4 == 1, np.nan, np.sin(x))
    seen = ~np.isnan(y)

    def covariance(params, x):
        length, noise = jax.tree.leaves(params)
        gaps = (x[:, None] - x[None]) / length
        return jnp.exp(-(gaps**2)) + noise * np.eye(len(x))

    def masked(params):
        matrix = jnp.where(np.outer(seen, seen), covariance(params, x), np.eye(14))
        operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
        data = jnp.where(seen, y, 0)
        fit = data @ ox.linear_solve(operator, data).value
        return (
            -(fit + jnp.linalg.slogdet(matrix)[1] + seen.sum() * np.log(2 * np.pi)) / 2
        )

    def observed(params):
        logpdf = jax.scipy.stats.multivariate_normal.logpdf
        return logpdf(y[seen], 0 * y[seen], covariance(params, x[seen]))

    params = {"length": 0.8, "noise": 0.1}
    for _ in range(11):
        params = {"inner": params}
    found, exact = (run(jax.value_and_grad(f), params) for f in (masked, observed))
    jax.tree.map(assert_allclose, found, exact)


def test_empty_systems_and_batches():
    assert ox.linear_solve(np.zeros((0, 0)), np.zeros(0)).value.shape == (0,)
    solution = jax.vmap(ox.linear_solve)(np.zeros((0, 2, 2)), np.zeros((0, 2)))
    assert solution.value.shape == (0, 2)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((np.eye(2), np.ones(3)), {}, "`vector` has shape"),
        ((np.ones((2, 2, 2)), np.ones(2)), {}, r"`operator`.*jax\.vmap"),
        ((np.eye(2), np.ones(2), ox.Newton()), {}, "`solver` must be a linear solver"),
        ((np.ones((3, 2)), np.ones(3), ox.LU()), {}, "Use `optsolve.QR"),
        ((np.eye(2), np.ones(2), ox.Cholesky()), {}, "Tag it"),
        ((np.eye(2), np.ones(2), ox.SparseLU()), {}, "Pass a `BCOO`"),
        ((np.eye(2), np.ones(2)), {"options": {"y0": 0}}, "would ignore"),
        ((np.eye(2), np.ones(2)), {"state": np.eye(2)}, "`state` must be"),
        ((lambda v: v, np.ones(2)), {}, "`operator` must be a matrix"),
    ],
)
def test_mistakes(args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.linear_solve(*args, **kwargs)


@pytest.mark.parametrize("size", [3, 7, 40, 64])
def test_lu_pivots_at_each_size(size):
    random = np.random.default_rng(0)
    matrices = random.normal(size=(5, size, size)) * (1 - np.eye(size))
    vector = jnp.asarray(random.normal(size=size))

    def both(matrix):
        factors = LUFactors.of(matrix)
        return factors.solve(vector), factors.solve(vector, transposed=True)

    found = jax.jit(jax.vmap(both))(matrices)
    exact = [np.linalg.solve(m, vector) for m in (matrices, matrices.mT)]
    np.testing.assert_allclose(found, exact, 1e-9)
