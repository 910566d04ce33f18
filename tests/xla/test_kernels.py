"""Compile time follows the number of kernels, which unlike a time is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optsolve

T = np.linspace(0.25, 6, 12)


def equations(y, a):
    return y**3 + y[::-1] + y - a[:3]


def residuals(p, y):
    return p[0] * jnp.exp(-p[1] * T) + p[2] - y


def cost(p, y):
    return jnp.sum(jnp.logaddexp(0, p[0] + p[1] * T) - y * p[2] * T) + p @ p


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("entry", "fn", "name", "gradient", "most"),
    [
        ("root_find", equations, "Newton", False, 160),
        ("root_find", equations, "Newton", True, 266),
        ("root_find", equations, "Auto", False, 160),
        ("least_squares", residuals, "LevenbergMarquardt", False, 196),
        ("minimise", cost, "BFGS", False, 123),
    ],
)
def test_a_small_solve_stays_small(entry, fn, name, gradient, most):
    """Lower these as the programs shrink."""
    solve, solver = getattr(optsolve, entry), getattr(optsolve, name)(1e-8, 1e-8)
    job = lambda a: solve(fn, solver, jnp.ones(3), a, throw=False).value
    batch = jax.vmap(jax.grad(lambda a: job(a).sum()) if gradient else job)
    program = jax.jit(batch).lower(jnp.ones((2000, 12))).compile()
    assert 0 < program.as_text().count(" fusion(") <= most


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("entry", "fn", "name"),
    [
        ("root_find", equations, "Newton"),
        ("least_squares", residuals, "LevenbergMarquardt"),
        ("minimise", cost, "SQP"),
    ],
)
def test_a_small_solve_is_one_native_function(entry, fn, name):
    """An operation that JAX begins to lower in a new way would cost ninefold."""
    solve, solver = getattr(optsolve, entry), getattr(optsolve, name)()
    job = lambda a: solve(fn, solver, jnp.ones(3), a, throw=False).value
    program = jax.jit(jax.vmap(job)).lower(jnp.ones((20, 12))).as_text()
    assert program.count("xla_cpu_small_call") == 1
