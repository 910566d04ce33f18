"""Stacks of transformations over the nonlinear solvers, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox
from tests import stacks

pytestmark = pytest.mark.slow


def _coupled(y):
    return y * y[0]


def _uncoupled(target):
    return target / jnp.sqrt(target[0])


def _miss(y, p):
    return _coupled(y) - p


def _tall_miss(y, p):
    # Not zero at the solution, and `J^T J` is not the Hessian: the second block curves.
    radius = jnp.sqrt(y @ y)
    return y - 3 * p, radius - jnp.sqrt(p @ p)


def _objective(y, p):
    return jnp.exp(jnp.cumsum(y)).sum() - p @ jnp.cumsum(y)


START = np.ones(2)
PROBLEMS = {
    "Newton": (
        lambda p: ox.root_find(_miss, ox.Newton(), START, p).value,
        _uncoupled,
    ),
    "LM": (
        lambda p: ox.least_squares(_tall_miss, ox.LevenbergMarquardt(), START, p).value,
        lambda p: 2 * p,
    ),
    "BFGS": (
        lambda p: ox.minimise(_objective, ox.BFGS(), START, p).value,
        lambda p: jnp.diff(jnp.log(p), prepend=0.0),
    ),
}


# The solvers share their rules, so each takes a third of the stacks.
GRID = [
    pytest.param(name, stack, id=f"{name}-{stacks.name(stack)}")
    for i, name in enumerate(PROBLEMS)
    for j, stack in enumerate(stacks.GRID)
    if (i + j + j // 3) % 3 == 0
]


@pytest.mark.parametrize(("name", "stack"), GRID)
def test_grid(name, stack):
    stacks.check(stack, *PROBLEMS[name])


@pytest.mark.parametrize("stack", stacks.CONTROL_FLOW, ids=stacks.name)
def test_control_flow(stack):
    stacks.check(stack, *PROBLEMS["Newton"])


@pytest.mark.parametrize("name", PROBLEMS)
def test_eager_second_derivatives(name):
    found, exact = (stacks.vmap(stacks.grad(f))(stacks.POINT) for f in PROBLEMS[name])
    assert_allclose(found, exact, rtol=1e-7)


@pytest.mark.parametrize(
    "stack", [(stacks.vmap, stacks.grad), (stacks.jvp, stacks.grad)], ids=stacks.name
)
def test_a_solve_within_a_solve(stack):
    inner, _ = PROBLEMS["Newton"]

    def invert(p):
        fn = lambda y, p: inner(y) - p
        return ox.least_squares(fn, ox.LevenbergMarquardt(), START, p).value

    stacks.check(stack, invert, _coupled)


def test_any_mix_of_shared_and_batched_inputs():
    def solve(y0, scale, p):
        return ox.root_find(lambda y, p: scale * y**2 - p, ox.Newton(), y0, p).value

    def gradient(f):
        grid = jax.vmap(jax.vmap(f, (None, None, 0)), (None, 0, None))
        total = lambda *xs: (jax.vmap(grid, (0, None, None))(*xs) ** 3).sum()
        return stacks.run(jax.grad(total, (0, 1, 2)), *inputs)

    inputs = np.array([1.0, 5.0]), np.array([1.0, 2.0, 3.0]), np.arange(1.0, 5.0)
    exact = gradient(lambda y0, scale, p: jnp.sqrt(p / scale))
    jax.tree.map(assert_allclose, gradient(solve), exact)
