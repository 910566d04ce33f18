"""`RecursiveCheckpointAdjoint`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox
from tests.stacks import run

UNROLLED = {"adjoint": ox.RecursiveCheckpointAdjoint(), "max_steps": 40}


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
@pytest.mark.slow
def test_it_is_the_derivative_of_the_iterations(derivative):
    step = lambda y, p: jnp.tanh(y) / 2 + p

    def solve(x):
        adjoint = ox.RecursiveCheckpointAdjoint(checkpoints=2)
        settings = {"adjoint": adjoint, "max_steps": 3, "throw": False}
        return ox.fixed_point(step, ox.FixedPointIteration(), *x, **settings).value

    by_hand = lambda x: step(step(step(*x), x[1]), x[1])
    x = np.array([0.1, 0.3])
    assert_allclose(run(derivative(solve), x), run(derivative(by_hand), x))


# From 10, the first Newton step leaves the domain of the logarithm.
_miss = lambda y, p: jnp.log(y) - p
SOLVES = {
    "Newton": (ox.root_find, _miss, ox.Newton()),
    "LM": (ox.least_squares, _miss, ox.LevenbergMarquardt()),
    "BFGS": (ox.minimise, lambda y, p: y - jnp.exp(p) * jnp.log(y), ox.BFGS()),
}


@pytest.mark.parametrize("name", SOLVES)
@pytest.mark.slow
def test_rejected_trials_and_masked_lanes_leave_no_nan(name):
    entry, fn, solver = SOLVES[name]

    def loss(w, p):
        solution = entry(
            lambda y, p: fn(y, w * p), solver, 10.0, p, throw=False, **UNROLLED
        )
        return jnp.where(solution.success, solution.value, 0)

    ps = np.array([-1, 0.5, np.nan, 2])
    total = lambda w, ps: jax.vmap(loss, (None, 0))(w, ps).sum()
    shared, own = run(jax.grad(total, (0, 1)), 1.0, ps)
    assert_allclose(own, np.nan_to_num(np.exp(ps)), 1e-5)
    assert_allclose(shared, np.nansum(ps * np.exp(ps)), 1e-5)


@pytest.mark.slow
def test_a_batch_of_second_derivatives():
    solve = lambda p: ox.root_find(_miss, ox.Newton(), 10.0, p, **UNROLLED).value
    ps = np.array([-1, 0.5])
    assert_allclose(run(jax.vmap(jax.hessian(solve)), ps), np.exp(ps), 1e-6)


def test_methods_that_only_compare_values_are_refused():
    with pytest.raises(ValueError, match="Use `ImplicitAdjoint"):
        ox.root_find(_miss, ox.Bisection(), 1.0, 0.5, bounds=(1, 3), **UNROLLED)
