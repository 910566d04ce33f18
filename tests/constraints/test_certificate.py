"""Programmes whose scale or conditioning invites a wrong verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optsolve as ox

pytestmark = pytest.mark.usefixtures("standard_promotion")


def support_vector_cost(kernel, labels):
    """The least, by SciPy in float64."""
    return scipy.optimize.minimize(
        lambda x: (x @ kernel @ x / 2 - x.sum(), kernel @ x - 1),
        np.zeros(len(labels)),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * len(labels),
        constraints={
            "type": "eq",
            "fun": lambda x: labels @ x,
            "jac": lambda x: labels,
        },
        options={"ftol": 1e-12, "maxiter": 1_000},
    ).fun


@pytest.mark.parametrize("size", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_a_kernel_matrix_that_is_singular_to_working_precision(size):
    even, uneven = (
        np.linspace(-3, 3, size),
        np.random.default_rng(0).uniform(-3, 3, size),
    )
    solve = jax.jit(
        lambda P, y: ox.quadratic_program(P, -jnp.ones_like(y), A=y, b=0, bounds=(0, 1))
    )
    for t, width in [(even, 0.45), (even, 0.9), (uneven, 0.3), (uneven, 0.7)]:
        y = np.sign(np.sin(2 * t))
        kernel = np.outer(y, y) * np.exp(-(((t[:, None] - t) / width) ** 2) / 2)
        least = support_vector_cost(kernel, y)
        for dtype in (np.float32, np.float64):
            solution = solve(kernel.astype(dtype), y.astype(dtype))
            assert_allclose(solution.fun, least, 1e-4)
            assert abs(y @ solution.value) < 1e-4


def test_unknowns_that_only_their_costs_relate():
    single = lambda x: np.array(x, np.float32)
    solution = ox.quadratic_program(
        None,
        single([5, -1e3, -3e-3]),
        G=single([[2, 0, 0], [0, 1e3, 0]]),
        h=single([1, 1]),
        bounds=(0, single([4, 4e-3, 4e3])),
    )
    assert_allclose(solution.value, [0, 1e-3, 4e3], 1e-6)


@pytest.mark.slow
def test_sqp_in_float32_ignores_units_and_names_what_has_no_solution():
    def solve(root, q, G, h):
        cost = lambda x, _: jnp.square(root @ x).sum() / 2 + q @ x
        rows = ox.Constraint(lambda x, _: G @ x, None, h)
        start = np.zeros(4, np.float32)
        return ox.minimise(cost, ox.SQP(), start, constraints=rows, throw=False)

    random, lanes = np.random.default_rng(0), 20
    draw = lambda *shape: random.integers(-4, 5, (lanes, *shape)).astype(float)
    run = lambda *xs: jax.vmap(solve)(*(x.astype(np.float32) for x in xs))
    root, q, G, h = draw(4, 4) + 9 * np.eye(4), draw(4), draw(6, 4), 1 + abs(draw(6))

    units = 2.0 ** random.integers(-16, 17, (lanes, 1, 4))
    plain, scaled = (
        run(root, 20 * q, G, h),
        run(root * units, 20 * q * units[:, 0], G * units, h),
    )
    assert plain.success.all() and scaled.success.all()
    assert_allclose(scaled.value * units[:, 0], plain.value, atol=1e-3)

    opposed, limits = G.copy(), h.copy()
    opposed[:, 0], limits[:, 0] = -G[:, 1] - G[:, 2], -h[:, 1] - h[:, 2] - 1 / 32
    assert (run(root, q, opposed, limits).result == ox.RESULTS.infeasible).all()

    # Along (1, 1, 1, 1) nothing curves and nothing blocks, and the cost falls.
    root[..., -1] -= root.sum(-1)
    G[..., -1] -= G.sum(-1).clip(0)
    q[..., -1] -= q.sum(-1) + 1
    assert (run(root, q, G, h).result == ox.RESULTS.unbounded).all()
