"""Iterative solves succeed exactly when their true residual says so."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import optsolve as ox

LAPLACIAN = scipy.linalg.toeplitz([-2.0, 1, 0, 0])
METHODS = [lx.GMRES, lx.CG, lx.BiCGStab]


@pytest.mark.slow
def test_cg_takes_a_preconditioner_of_either_sign():
    tag, solver = lx.negative_semidefinite_tag, lx.CG(1e-10, 1e-10)

    def solves(level, inverse):
        options = {"preconditioner": inverse}
        operator = lx.MatrixLinearOperator(LAPLACIAN, tag)
        direct = ox.linear_solve(operator, jnp.full(4, level), solver, options=options)
        fn, newton = lambda y, _: LAPLACIAN @ y - level, ox.Newton(linear_solver=solver)
        root = ox.root_find(fn, newton, jnp.zeros(4), None, options, tags={tag})
        return jnp.stack([direct.value, root.value])

    both = lambda inverse: (solves(1.0, inverse), jax.jacrev(solves)(1.0, inverse))
    inverses = np.linalg.inv([LAPLACIAN, -LAPLACIAN])
    found = np.array(jax.jit(jax.vmap(both))(inverses))
    assert_allclose(found, np.broadcast_to([-2, -3, -3, -2], found.shape))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", METHODS)
def test_verdicts(method, dtype):
    """The tolerance is below rounding in float32, and for a large entry in float64."""
    regular = np.array([[4, 1, 0.3], [1, 3, 0.7], [0.3, 0.7, 5]])
    weak = np.diag([1, 1, 1e-12 if dtype == np.float64 else 1e-5])
    solvable = [
        (regular, [1e9, 2, 3]),
        (regular, [0, 0, 0]),
        (regular, [1e-20, 0, 0]),
        (1e-15 * regular, [1, 2, 3]),
        (1e15 * regular, [1, 2, 3]),
        (-regular, [1, 0, 0]),
        (np.eye(3), [1, 2, 3]),
        (weak, weak.sum(1)),
    ]
    singular = np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]])
    hopeless = [(singular, [1, 2, 3]), (singular / 7, [1, 0, 0]), (0 * weak, [1, 1, 1])]
    cases = [*solvable, *hopeless, (np.nan * regular, [1, 2, 3])]
    matrices, vectors = (np.array(x, dtype) for x in zip(*cases, strict=True))

    def solve(matrix, vector):
        operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
        return ox.linear_solve(operator, vector, method(1e-10, 1e-10), throw=False)

    solution = jax.jit(jax.vmap(solve))(matrices, vectors)
    assert solution.success.tolist() == [i < len(solvable) for i in range(len(cases))]
    assert (solution.result == ox.RESULTS.nonfinite_input)[-1]
    assert np.isfinite(solution.value).all()
    for found, case in zip(solution.value, solvable, strict=False):
        exact = np.linalg.solve(*case)
        allowed = max(1e-9, 20 * np.finfo(dtype).eps) * abs(exact).max()
        assert_allclose(found, exact, 0, allowed)


@pytest.mark.parametrize("method", METHODS)
def test_a_long_complex_solve_from_a_start(method):
    size = 60
    matrix = scipy.linalg.toeplitz(np.pad([2.1, -0.6 + 0.8j], (0, size - 2)))
    exact = np.exp(1j * np.arange(size) ** 2)
    operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
    solve = lambda start: ox.linear_solve(
        operator, matrix @ exact, method(1e-11, 1e-11), options={"y0": start}
    )
    solution = jax.vmap(solve)(np.stack([0 * exact, exact]))
    assert_allclose(solution.value, [exact, exact], 1e-9)
    assert 2 * solution.stats["num_steps"][1] < solution.stats["num_steps"][0]


def test_cg_solves_a_large_float32_system():
    entries = np.linspace(0.1, 1, 100_000, dtype=np.float32)
    operator = lx.DiagonalLinearOperator(entries)
    operator = lx.TaggedLinearOperator(operator, lx.positive_semidefinite_tag)
    solution = ox.linear_solve(operator, entries, lx.CG(1e-5, 1e-5))
    assert_allclose(solution.value, 1, 1e-4)


@pytest.mark.parametrize("solver", [lx.LSMR(1e-8, 1e-8), lx.Normal(lx.CG(1e-8, 1e-8))])
def test_least_squares_with_a_tiny_operator_and_a_start(solver):
    matrix = 1e-12 * np.random.default_rng(0).normal(size=(6, 3))
    options, inverse = {"y0": np.ones(3)}, np.linalg.pinv(matrix)
    solve = lambda b: ox.linear_solve(matrix, b, solver, options=options).value
    value, pull = jax.vjp(solve, np.arange(6.0))
    assert_allclose(value, inverse @ np.arange(6), 1e-6)
    assert_allclose(pull(np.ones(3))[0], inverse.sum(0), 1e-6)


def test_step_limits():
    solve = lambda solver: ox.linear_solve(LAPLACIAN, [1, 0, 0, 0], solver, throw=False)
    limited = solve(lx.GMRES(1e-10, 1e-10, max_steps=2, restart=1))
    assert limited.result == ox.RESULTS.max_steps_reached
    fixed = solve(lx.GMRES(0, 0, max_steps=2, restart=1))
    assert fixed.success and fixed.stats["num_steps"] == 2
    assert_allclose(fixed.value, limited.value)


def test_gmres_gives_up_when_its_rate_cannot_reach_the_goal():
    """A ring's Laplacian is singular, and the residual creeps towards its floor."""
    vector = np.random.default_rng(0).normal(size=2000)

    def solve(shift):
        ring = lambda z: (1 + shift) * z - 0.6 * jnp.roll(z, 1) - 0.4 * jnp.roll(z, -1)
        operator = lx.FunctionLinearOperator(ring, jax.eval_shape(lambda: vector))
        solver = lx.GMRES(1e-8, 1e-8, max_steps=1000)
        return ox.linear_solve(operator, vector, solver, throw=False)

    singular, slow = map(jax.jit(solve), (0.0, 1e-3))
    assert singular.result == ox.RESULTS.stagnation and singular.stats["num_steps"] < 99
    assert slow.success and slow.stats["num_steps"] > 99
