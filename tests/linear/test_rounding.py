"""Neither rounding nor scaling makes a system look regular or singular wrongly."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox


def test_a_saturated_unit_is_not_taken_for_a_double_root():
    """Far out, the slope of `tanh` flips between 0 and one rounding error."""

    def total(drive, bias, offset):
        layer = lambda y, _: jnp.stack(
            [jnp.tanh(bias + y[1]) - offset, y[1] / 2 + drive]
        )
        solver, start = ox.FixedPointIteration(1e-2, 1e-2), jnp.zeros(2, np.float32)
        return ox.fixed_point(layer, solver, start, throw=False).value.sum()

    bias = np.linspace(5, 9, 4_000, dtype=np.float32)
    offset = np.arange(len(bias), dtype=np.float32) % 2
    slopes = jax.jit(jax.vmap(jax.grad(total), (None, 0, 0)))
    assert_allclose(slopes(np.float32(0.5), bias, offset), 2, 1e-4)


@pytest.mark.parametrize(("dtype", "power"), [(np.float32, 60), (np.float64, 125)])
def test_the_scaling_of_a_tridiagonal_system_does_not_change_its_answer(dtype, power):
    rng, size = np.random.default_rng(0), 40
    matrices = np.triu(np.tril(rng.uniform(-1, 1, (300, size, size)), 1), -1)
    matrices += 4 * np.eye(size)
    rows, columns = 2.0 ** rng.integers(-power, power, (2, 300, size))
    columns[:200] = 1
    vectors = rows * matrices.sum(2)
    matrices = rows[..., None] * matrices * columns[:, None]

    def solve(matrix, vector):
        operator = lx.MatrixLinearOperator(matrix, lx.tridiagonal_tag)
        return ox.linear_solve(operator, vector, throw=False)

    solution = jax.vmap(solve)(matrices.astype(dtype), vectors.astype(dtype))
    assert solution.success[:200].all()
    found = (np.asarray(solution.value) * columns)[np.asarray(solution.success)]
    assert_allclose(found, 1, np.finfo(dtype).eps ** 0.5)


def test_solvers_for_simple_structure_detect_failure():
    def results(small):
        triangle = jnp.array([[1, 0, 0], [1, 1, 0], [1, 1, small]])
        tall = jnp.array([[0.1, 0.3], [0.2, 0.6], [0.3, 0.9 + small]])
        systems = [
            (
                lx.MatrixLinearOperator(triangle, lx.lower_triangular_tag),
                lx.Triangular(),
            ),
            (lx.DiagonalLinearOperator(triangle[2]), lx.Diagonal(well_posed=True)),
            (tall, lx.Normal(lx.Cholesky())),
        ]
        solve = lambda a, solver: ox.linear_solve(a, np.ones(3), solver, throw=False)
        return jnp.stack([solve(*system).success for system in systems])

    found = jax.jit(jax.vmap(results))(np.array([1, 0, np.inf]))
    assert found.tolist() == [[True] * 3, [False] * 3, [False] * 3]


@pytest.mark.slow
def test_rounding_errors_in_place_of_zeros_do_not_hide_a_singular_matrix():
    matrices = np.random.default_rng(0).integers(1, 21, (500, 3, 3)).astype(float)
    matrices[:, 1:, 1:] = 0

    def successes(matrix):
        diagonals = jnp.stack(
            [
                jnp.pad(jnp.diag(matrix, k), (max(k, 0), max(-k, 0)))
                for k in range(2, -3, -1)
            ]
        )
        whole = ox.Bordered(matrix[:2, :2], matrix[:2, 2], matrix[2, :2], matrix[2, 2])
        operators = matrix, ox.Banded(diagonals, 2, 2), whole
        return [ox.linear_solve(x, [1, 2, 3], throw=False).success for x in operators]

    assert not np.any(jax.jit(jax.vmap(successes))(matrices))
