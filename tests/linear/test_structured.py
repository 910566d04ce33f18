"""The structured operators and `slogdet`, against dense linear algebra."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from jax.experimental import sparse
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._jax.jaxprs import all_equations
from tests.linear.structures import CASES, banded, block_tridiagonal, bordered
from tests.stacks import run

DTYPES = [np.float64, np.float32, np.complex128]


def _normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def _both(operator, vector):
    solution = ox.linear_solve(operator, vector, throw=False)
    return solution, ox.slogdet(operator, state=solution.state)


def _losses(case):
    """Of the operator and of its matrix. A gradient solves with the transpose."""

    def loss(x, sign, log_abs):
        return (x**2).real.sum() + sign.real + log_abs, (x, sign, log_abs)

    def ours(parts, vector):
        solution, determinant = _both(case.operator(*parts), vector)
        return loss(solution.value, *determinant)

    def dense(parts, vector):
        matrix = case.dense(*parts)
        return loss(jnp.linalg.solve(matrix, vector), *jnp.linalg.slogdet(matrix))

    return ours, dense


def _compare(transform, name, dtype):
    case = CASES[name]
    parts = case.parts(dtype, (2,))
    size = jax.eval_shape(case.dense, *(x[0] for x in parts)).shape[0]
    vector = _normal(size).astype(dtype)
    found, exact = (run(transform(loss), parts, vector) for loss in _losses(case))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert a.dtype == b.dtype
        assert_allclose(a, b, 0, np.finfo(dtype).eps ** 0.5 * 10 * abs(b).max())


def _vmap_of_grad(loss):
    return jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (0, None))


def _second_derivative_of_vmap(loss):
    total = lambda *xs: jax.vmap(loss, (0, None))(*xs)[0].sum()
    return lambda *xs: jax.jvp(jax.grad(total, (0, 1)), xs, xs)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.slow
def test_values_and_derivatives(name, order):
    """The operators take the dtypes in turn, and another for the second order."""
    dtype = DTYPES[(list(CASES).index(name) + order - 1) % len(DTYPES)]
    _compare(_second_derivative_of_vmap if order == 2 else _vmap_of_grad, name, dtype)


@pytest.mark.parametrize("name", CASES)
def test_it_is_a_lineax_operator(name):
    def matrices(*parts):
        operator, dense = CASES[name].operator(*parts), CASES[name].dense(*parts)
        found = [x.as_matrix() for x in (operator, operator.T, lx.conj(operator))]
        return (*found, lx.diagonal(operator)), (
            dense,
            dense.T,
            dense.conj(),
            dense.diagonal(),
        )

    jax.tree.map(assert_allclose, *run(matrices, *CASES[name].parts(np.complex128)))


@pytest.mark.usefixtures("standard_promotion")
def test_lineax_solves_with_one():
    u, tag = _normal(6, 2), lx.positive_semidefinite_tag

    def solves(u):
        identity = lx.IdentityLinearOperator(jax.eval_shape(lambda: u[:, 0]))
        operator = ox.LowRankUpdate(identity, u, tags=tag)
        solvers = lx.CG(1e-12, 1e-12), lx.AutoLinearSolver(True)
        return [lx.linear_solve(operator, u[:, 0], x).value for x in solvers]

    assert_allclose(run(solves, u), [np.linalg.solve(np.eye(6) + u @ u.T, u[:, 0])] * 2)


@pytest.mark.parametrize(
    ("lower", "upper", "size"), [(3, 4, 700), (0, 2, 5), (6, 0, 3), (20, 17, 50)]
)
def test_bands_are_stored_as_in_scipy(lower, upper, size):
    diagonals, vector = _normal(lower + upper + 1, size), _normal(size, seed=1)
    matrix = np.asarray(banded(diagonals, lower, upper))
    exact = scipy.linalg.solve_banded((lower, upper), diagonals, vector)
    diagonals[:upper, 0] = diagonals[upper + 1 :, -1] = np.nan
    solve = lambda x: _both(ox.Banded(x, lower, upper).T.T, vector)
    solution, determinant = run(solve, diagonals)
    assert_allclose(solution.value, exact, 0, 1e-9 * abs(exact).max())
    assert_allclose(determinant, np.linalg.slogdet(matrix))


def test_a_solution_with_zeros_or_long_tails_is_no_failure():
    diagonals, place = _normal(3, 60), np.arange(60.0)
    diagonals[0] = np.sign(diagonals[0]) + diagonals[0] / 4
    vectors = np.array([place == 30, np.exp(-((place - 30) ** 2) / 2)])
    solve = lambda b: ox.linear_solve(ox.Banded(diagonals, 2, 0), b, throw=False)
    solution = run(jax.vmap(solve), vectors)
    assert solution.success.all()
    exact = scipy.linalg.solve_banded((2, 0), diagonals, vectors.T).T
    assert_allclose(solution.value, exact, 0, 1e-10 * abs(exact).max())


def test_pivots_come_from_other_rows_and_blocks():
    lower, upper = _normal(2, 3, 2, 2)
    blocks = np.zeros((4, 2, 2))
    solve = lambda x: _both(ox.BlockTridiagonal(lower, x, upper), np.eye(8)[0])
    solution, determinant = run(solve, blocks)
    matrix = block_tridiagonal(lower, blocks, upper)
    assert_allclose(solution.value, np.linalg.inv(matrix)[:, 0], atol=1e-12)
    assert_allclose(determinant, np.linalg.slogdet(matrix))


def _right_or_flagged(found, matrices, vector, dtype):
    solution, (_, log_abs) = found
    success, allowed = np.asarray(solution.success), np.finfo(dtype).eps ** 0.5
    exact = np.linalg.solve(matrices, vector)
    error = abs(np.asarray(solution.value) - exact).max(1) / abs(exact).max(1)
    assert (error[success] < 10 * allowed).all()
    missed = np.asarray(log_abs) - np.linalg.slogdet(matrices)[1]
    assert not (abs(missed[success]) > 10 * allowed).any()
    return success


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_a_singular_part_in_a_regular_whole(dtype):
    gaps = np.append(np.logspace(0, -20, 41), 0)
    entries = (np.linspace(1, 2, 6) * gaps[:, None] ** np.eye(6)[0]).astype(dtype)
    u, vector = _normal(6, 2).astype(dtype), _normal(7, seed=1).astype(dtype)
    # A Laplacian with free ends, whose constant null vector the border fixes.
    bands = np.array([[0, *[-1] * 5], [1, 2, 2, 2, 2, 1], [*[-1] * 5, 0]], dtype)
    shifted = (bands + gaps[:, None, None] * np.eye(3)[1, :, None]).astype(dtype)
    ones = np.ones((6, 1), dtype)

    def solves(entries, bands):
        update = ox.LowRankUpdate(lx.DiagonalLinearOperator(entries), u)
        whole = ox.Bordered(ox.Banded(bands, 1, 1), ones, ones.T, 0)
        return _both(update, vector[:6]), _both(whole, vector)

    updates, wholes = run(jax.vmap(solves), entries, shifted)
    matrices = [np.diag(x).astype(float) + u @ u.T for x in entries]
    assert _right_or_flagged(updates, matrices, vector[:6], dtype).all()
    matrices = [bordered(banded(x, 1, 1), ones, ones.T, 0 * ones[0]) for x in shifted]
    assert _right_or_flagged(wholes, np.array(matrices, float), vector, dtype).all()


def test_failed_lanes_are_named_and_add_nothing_to_a_gradient():
    u = np.array([0.6, 0.8, 0])

    def loss(weight, entry):
        a = ox.Banded(jnp.array([[0, 0, 0], [1, 1, entry]]), 0, 1)
        solution, (sign, log_abs) = _both(ox.LowRankUpdate(a, u, weight * u), u)
        value = jnp.where(solution.success, solution.value @ u + log_abs, 0)
        return value, (solution.result, sign, log_abs)

    def total(weight):
        weights = weight * np.array([1.0, -1, 1])
        values, seen = jax.vmap(loss)(weights, np.array([2, 2, np.nan]))
        return values.sum(), seen

    slope, (result, sign, log_abs) = run(jax.grad(total, has_aux=True), 1.0)
    assert_allclose(slope, -1 / 4 + 1 / 2)
    assert (result == ox.RESULTS.singular)[1] & (result == ox.RESULTS.nonfinite_input)[
        2
    ]
    assert_allclose([sign, log_abs], [[1, 0, np.nan], [np.log(4), -np.inf, np.nan]])


@pytest.mark.slow
def test_a_gradient_under_shard_map():
    ours, dense = _losses(CASES["updated product"])
    parts, vector = CASES["updated product"].parts(np.float64, (2,)), _normal(6)
    mesh, split = (
        jax.sharding.Mesh(jax.devices()[:2], "i"),
        jax.sharding.PartitionSpec("i"),
    )
    each = lambda loss: lambda parts: jax.vmap(loss, (0, None))(parts, vector)[0]
    sharded = jax.shard_map(each(ours), mesh=mesh, in_specs=split, out_specs=split)
    gradient = lambda f: run(jax.grad(lambda parts: f(parts).sum()), parts)
    jax.tree.map(assert_allclose, gradient(sharded), gradient(each(dense)))


def _largest_array(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, float) for shape in shapes]
    equations = list(all_equations(jax.make_jaxpr(function)(*arguments).jaxpr))
    assert not any("callback" in eqn.primitive.name for eqn in equations)
    return max(x.aval.size for eqn in equations for x in eqn.outvars)


def _log_density(covariance, y):
    solution, (_, log_abs) = _both(covariance, y)
    return -(y @ solution.value + log_abs) / 2


def _positive(matrix):
    return lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)


@pytest.mark.slow
def test_large_gaussian_densities_and_their_gradients_fit_in_memory():
    def low_rank(d, u, y):
        return _log_density(ox.LowRankUpdate(lx.DiagonalLinearOperator(d), u), y)

    def product(a, b, y):
        return _log_density(ox.Kronecker(_positive(a), _positive(b)), y)

    shapes = (
        [(200_000,), (200_000, 20), (200_000,)],
        [(500, 500), (500, 500), (250_000,)],
    )
    for density, each in zip((low_rank, product), shapes, strict=True):
        arguments = [jax.ShapeDtypeStruct(shape, float) for shape in each]
        program = jax.jit(jax.value_and_grad(density, (0, 1))).lower(*arguments)
        assert program.compile().memory_analysis().temp_size_in_bytes < 0.5e9


def test_a_large_update_is_solved_in_float32():
    """The condition number is ten million, but the factors determine the answer."""
    u, noise = _normal(200_000, 3), 0.02
    y = u.sum(1) + _normal(len(u), seed=1)
    exact = (y - u @ np.linalg.solve(noise * np.eye(3) + u.T @ u, y @ u)) / noise
    diagonal = lx.DiagonalLinearOperator(np.full(len(u), noise, np.float32))
    operator = ox.LowRankUpdate(diagonal, u.astype(np.float32))
    found = ox.linear_solve(operator, y.astype(np.float32)).value
    assert_allclose(found, exact, 0, 1e-5 * abs(exact).max())


def test_multiples_and_sums_with_a_diagonal_keep_the_structure():
    def shifted(diagonals, entries):
        operator = -ox.Banded(diagonals, 1, 2) * 3 + lx.DiagonalLinearOperator(entries)
        solution, determinant = _both(operator / 2, entries)
        return solution.value, determinant

    assert _largest_array(shifted, (4, 1_000), (1_000,)) < 10_000
    diagonals, entries = _normal(4, 6), _normal(6, seed=1)
    matrix = (np.diag(entries) - 3 * banded(diagonals, 1, 2)) / 2
    value, determinant = run(shifted, diagonals, entries)
    assert_allclose(value, np.linalg.solve(matrix, entries))
    assert_allclose(determinant, np.linalg.slogdet(matrix))


def test_a_rectangular_product_with_a_sparse_part():
    a, b, vector = _normal(4, 2), np.triu(_normal(3, 3)), _normal(12)
    solve = lambda a, b: ox.linear_solve(ox.Kronecker(a, b), vector).value
    found = run(solve, a, sparse.BCOO.fromdense(b))
    assert_allclose(found, np.linalg.lstsq(np.kron(a, b), vector)[0])


@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.slow), 12])
def test_the_determinants_of_lineax_operators(size):
    def both(a):
        definite, triangle = a @ a.T, jnp.tril(a)
        pairs = [
            (a, None),
            (a, ox.QR()),
            (lx.MatrixLinearOperator(-definite, lx.negative_semidefinite_tag), None),
            (lx.MatrixLinearOperator(triangle, lx.lower_triangular_tag), None),
            (lx.DiagonalLinearOperator(a[0]), None),
            (lx.TridiagonalLinearOperator(a[0], a[1, 1:], a[2, 1:]), None),
        ]
        dense = [a, *(x if x is a else x.as_matrix() for x, _ in pairs[1:])]
        found = [ox.slogdet(*pair) for pair in pairs]
        return jnp.array([found, [jnp.linalg.slogdet(x) for x in dense]])

    with_slope = lambda a: jax.jvp(both, (a,), (_normal(size, size, seed=1),))
    for found, exact in run(with_slope, _normal(size, size)):
        assert_allclose(found, exact, 1e-8)


def test_slogdet_reuses_a_factorisation_and_can_raise():
    matrix = _normal(12, 12)
    state = ox.linear_solve(matrix, matrix[0]).state
    again = jax.jit(jax.grad(lambda a, state: ox.slogdet(a, state=state)[1]))
    assert "getrf" not in again.lower(matrix, state).as_text()
    assert_allclose(again(matrix, state), np.linalg.inv(matrix).T)
    assert ox.slogdet([[1, 2], [2, 4]]) == (0, -np.inf)
    with pytest.raises(Exception, match=r"RESULTS\.singular"):
        ox.slogdet([[1, 2], [2, 4]], throw=True)


ones = np.ones


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ox.Banded(ones((3, 5)), 2, 1), r"`diagonals`.*\(4, n\)"),
        (lambda: ox.Banded(ones((3, 5)), 1.0, 1), "`lower` must be a number"),
        (lambda: ox.BlockDiagonal(ones((3, 2, 4))), "`blocks`.*square"),
        (lambda: ox.BlockDiagonal(ones((5, 3, 2, 2))), r"jax\.vmap"),
        (
            lambda: ox.BlockTridiagonal(*[ones((3, 2, 2))] * 3),
            "`lower`.*one block fewer",
        ),
        (
            lambda: ox.Bordered(np.eye(3), ones((3, 2)), ones((3, 2)), 0),
            "`c` has shape",
        ),
        (lambda: ox.Bordered(ones((3, 2)), ones(3), ones(3), 0), "`a`.*square"),
        (lambda: ox.LowRankUpdate(np.eye(3), ones((2, 3))), "`u` has shape"),
        (lambda: ox.LowRankUpdate(ones(3), ones(3)), "DiagonalLinearOperator"),
        (lambda: ox.Kronecker(np.eye(2), "b"), "`b` must be an array"),
        (lambda: ox.Banded(ones((1, 20_000)), 0, 0).as_matrix(), "over the limit"),
        (lambda: ox.slogdet(ones((3, 2))), "must be square"),
        (lambda: ox.slogdet(np.eye(2), lx.GMRES(1, 1)), "must give a determinant"),
        (lambda: ox.slogdet(sparse.eye(2)), "does not take a sparse matrix"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (lambda a, one: a + 3j * one, lambda m: m + 3j * np.eye(3)),
        (lambda a, _: lx.MulLinearOperator(a, 2.0), lambda m: 2 * m),
        (lambda a, _: a * np.float64(2), lambda m: 2 * m),
    ],
    ids=["complex shift", "Python number", "wider number"],
)
def test_a_number_of_another_type_widens_the_operator(combine, expected, dense):
    band = ox.Banded(np.array([[0, 1, 1], [4, 5, 6], [1, 2, 0]], np.float32), 1, 1)
    given = lx.MatrixLinearOperator(band.as_matrix()) if dense else band
    operator = combine(given, lx.IdentityLinearOperator(band.in_structure()))
    matrix, vector = expected(np.asarray(band.as_matrix())), np.ones(3, np.float32)
    assert_allclose(
        ox.linear_solve(operator, vector).value, np.linalg.solve(matrix, vector), 1e-5
    )
    assert_allclose(ox.slogdet(operator), np.linalg.slogdet(matrix), 1e-5)


@pytest.mark.slow
def test_a_weak_block_leaves_the_slope_of_a_determinant_right():
    rng = np.random.default_rng(0)
    left, sizes, right = np.linalg.svd(rng.normal(size=(200, 4, 3, 3)))
    sizes = 1 + sizes
    sizes[:, 1, 2] = np.geomspace(1e-6, 1e-1, 200)
    parts = left * sizes[:, :, None] @ right, *rng.normal(size=(2, 200, 12, 2))
    parts = [np.float32(x) for x in (*parts, rng.normal(size=(200, 2, 2)))]
    whole = lambda a, b, c, d: ox.Bordered(ox.BlockDiagonal(a), b, c.T, d)
    slopes = lambda f: jax.jit(jax.vmap(jax.grad(lambda *x: f(whole(*x))[1])))
    found = slopes(ox.slogdet)(*parts)
    dense = lambda x: jnp.linalg.slogdet(x.as_matrix())
    exact = slopes(dense)(*(x.astype(float) for x in parts))
    errors = np.abs(found - np.float32(exact)).max((1, 2, 3))
    errors = errors / np.abs(np.float32(exact)).max((1, 2, 3))
    assert errors.max() < 0.03


@pytest.mark.parametrize(("u", "weak"), [(np.tri(2).T, 1), (_normal(11, 5), 5)])
@pytest.mark.slow
def test_an_update_makes_up_for_weak_entries(u, weak):
    """In float32, with the whole in any units."""
    gaps, units = (x.ravel() for x in np.meshgrid([1e-4, 1e-8, 0], [1e-6, 1, 1e6]))
    size = len(u)
    entries = np.where(np.arange(size) < weak, gaps[:, None], 1) * units[:, None]
    us, vector = u * units[:, None, None] ** 0.5, np.float32(_normal(size))

    def results(entries, u):
        update = ox.LowRankUpdate(lx.DiagonalLinearOperator(entries), u)
        solution, (sign, log_abs) = _both(update, vector)
        return sign * log_abs, solution.value

    with_slopes = jax.vmap(jax.value_and_grad(results, has_aux=True))
    (logs, xs), slopes = run(with_slopes, np.float32(entries), np.float32(us))
    matrices = entries[:, None] * np.eye(size) + us @ us.mT
    inverses = np.linalg.inv(matrices) * units[:, None, None]
    assert_allclose(logs, np.linalg.slogdet(matrices)[1], rtol=1e-6, atol=1e-4)
    assert_allclose(xs * np.float32(units[:, None]), inverses @ vector, 1e-3, 1e-3)
    expected = np.diagonal(inverses, axis1=1, axis2=2)
    assert_allclose(slopes * np.float32(units[:, None]), expected, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(CASES)[1:6])
def test_a_multiple_plus_a_diagonal(name):
    parts = CASES[name].parts(np.float64)
    operator, dense = (
        -2.0 * CASES[name].operator(*parts),
        -2 * CASES[name].dense(*parts),
    )
    vector = _normal(len(dense))
    if name != "Kronecker":  # the sum has no structure
        operator += lx.DiagonalLinearOperator(jnp.asarray(vector))
        dense += np.diag(vector)
    found = ox.linear_solve(operator, vector).value
    assert_allclose(found, np.linalg.solve(dense, vector), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [sparse.COO, sparse.CSR, sparse.CSC])
def test_each_sparse_format(kind):
    dense, vector = np.triu(_normal(4, 4)), _normal(4)
    found = ox.linear_solve(kind.fromdense(dense), vector).value
    assert_allclose(found, np.linalg.solve(dense, vector), 1e-8)


@pytest.mark.slow
def test_a_unit_triangle_and_an_empty_determinant():
    dense, vector = np.tril(_normal(4, 4), -1) + np.eye(4), _normal(4)
    tags = lx.lower_triangular_tag, lx.unit_diagonal_tag
    found = ox.linear_solve(lx.MatrixLinearOperator(jnp.asarray(dense), tags), vector)
    assert_allclose(found.value, np.linalg.solve(dense, vector), 1e-8)
    assert ox.slogdet(np.zeros((0, 0))) == (1, 0)
