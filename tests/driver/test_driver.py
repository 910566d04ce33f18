"""Counting, resuming, and solvers written by users."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optsolve as ox

START = jnp.array([-1.2, 1.0])
OUT_OF_STEPS = ox.RESULTS.nonlinear_max_steps_reached


def rosenbrock(y, _):
    return jnp.stack([1 - y[0], 10 * (y[1] - y[0] ** 2)])


@pytest.mark.parametrize("solver", [ox.LevenbergMarquardt(), ox.BFGS(), ox.Auto()])
@pytest.mark.slow
def test_stepping_by_hand_takes_the_same_path(solver):
    def solve(steps, options=None):
        return ox.least_squares(
            rosenbrock, solver, START, None, options, max_steps=steps, throw=False
        )

    whole, solution, costs = solve(256), solve(0), []
    while solution.result == OUT_OF_STEPS:
        costs.append(float(jnp.sum(solution.fun**2)))
        solution = solve(1, {"resume": solution.state})
    assert solution.success
    assert solution.stats["num_steps"] == whole.stats["num_steps"] == len(costs)
    assert costs == sorted(costs, reverse=True)
    np.testing.assert_allclose(solution.value, whole.value)


def test_another_solvers_state_is_refused():
    state = ox.least_squares(rosenbrock, ox.BFGS(), START).state
    with pytest.raises(ValueError, match="same solver"):
        ox.least_squares(rosenbrock, ox.Dogleg(), START, options={"resume": state})


def test_evaluations_are_counted_and_the_best_point_is_kept():
    seen = []

    def fn(y, _):
        jax.debug.callback(lambda y: seen.append(np.array(y)), y)
        return jnp.sum(rosenbrock(y, None) ** 2)

    solution = ox.minimise(
        fn, ox.GradientDescent(0.0021), START, max_steps=20, throw=False
    )
    jax.effects_barrier()
    assert solution.result == OUT_OF_STEPS
    assert solution.stats["num_evaluations"] == len(seen) == 21
    assert solution.fun == pytest.approx(
        min(np.sum(rosenbrock(y, None) ** 2) for y in seen)
    )


class BarzilaiBorwein(ox.AbstractSolver):
    rtol: float | None = None
    atol: float | None = None
    kind: ClassVar = "minimum"

    def init(self, y):
        return y, jnp.zeros_like(y)

    def step(self, point, state):
        moved, change = point.y - state[0], point.derivative - state[1]
        curvature = moved @ change
        rate = jnp.where(curvature > 0, moved @ moved / curvature, 0.1)
        return point.y - rate * point.derivative, (point.y, point.derivative)


def test_a_users_solver_gets_batching_bounds_failures_and_derivatives():
    def solve(p):
        fn = lambda y, p: jnp.sum(y["w"] - p * jnp.log(y["w"]))
        y0 = {"w": jnp.array([5.0, 0.5])}
        solution = ox.minimise(
            fn, BarzilaiBorwein(), y0, p, bounds=(None, 6), throw=False
        )
        return solution.value["w"].mean(), solution.success

    p = jnp.array([0.1, 2.0, 9.0, np.nan])
    (values, success), slopes = jax.vmap(jax.value_and_grad(solve, has_aux=True))(p)
    assert success.tolist() == [True, True, True, False]
    np.testing.assert_allclose(values[:3], [0.1, 2, 6], 1e-9)
    np.testing.assert_allclose(slopes, [1, 1, 0, np.nan], 1e-8)


def test_a_fixed_point_iteration_counts_no_jacobian():
    stats = ox.fixed_point(lambda y, _: jnp.cos(y), ox.FixedPointIteration(), 1.0).stats
    assert stats["num_jacobians"] == 0 < stats["num_steps"]
