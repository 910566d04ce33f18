"""An eager call compiles once, however its function is written again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optsolve as ox
from optsolve._api import entry_points

TIMES = np.arange(6)


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def in_args(load):
    return ox.root_find(lambda y, a: y**3 - a, ox.Newton(), 1.0, load).value


def in_closure(load):
    weights = np.array([load, 0.0])
    return ox.root_find(
        lambda y, _: y**3 - weights.sum() * load / load, ox.Newton(), 1.0
    ).value


def in_model(load):
    model = lambda t, p: p["size"] ** 3 * jnp.exp(-t / load)
    return ox.curve_fit(
        model, TIMES, load * np.exp(-TIMES / load), {"size": 1.0}
    ).value["size"]


@pytest.mark.parametrize("solve", [in_args, in_closure, in_model])
def test_a_new_number_gives_a_new_answer_and_no_compilation(solve, compilations):
    solve(4.5)
    compilations.clear()
    found = [solve(load) for load in (8.0, 27.0)]
    assert not compilations
    np.testing.assert_allclose(found, [2, 3], 1e-9)


def test_python_may_still_branch_on_the_number():
    fn = lambda y, a: y**3 - a if a > 0 else y + a
    found = [ox.root_find(fn, ox.Newton(), 1.0, a).value for a in (8.0, -5.0, 27.0)]
    np.testing.assert_allclose(found, [2, 5, 3])


def test_a_derivative_rule_is_part_of_the_program():
    def steps(slope):
        @jax.custom_jvp
        def line(y):
            return y - 2

        line.defjvp(lambda ys, ts: (line(*ys), slope * ts[0]))
        return ox.root_find(lambda y, _: line(y), ox.Newton(), 1.0).stats["num_steps"]

    assert steps(1.0) < 3 < steps(2.0)


def cube(y, load):
    return y**3 - jnp.asarray(load)


def test_a_repeated_call_skips_its_checks_and_sees_its_own_arrays(monkeypatch):
    one, eight = jnp.ones(2), 8 * jnp.ones(2)
    solve = lambda y0, load: ox.root_find(cube, ox.Newton(), y0, load).value
    # Which of the two is which cannot be learned from the first call.
    np.testing.assert_allclose(solve(one, one), 1)
    np.testing.assert_allclose(solve(one, eight), 2)
    monkeypatch.delattr(entry_points, "prepare")
    np.testing.assert_allclose(solve(eight, one), 1)
    with pytest.raises(Exception, match="nonfinite_input"):
        solve(one, one * np.nan)


def test_a_repeated_call_sees_what_else_has_changed():
    class Tensor:
        def __array__(self, *_, **__):
            return np.full(2, self.value)

    one, load = jnp.ones(2), Tensor()
    for load.value in (8.0, 27.0):
        found = ox.root_find(cube, ox.Newton(), one, load).value
        np.testing.assert_allclose(found**3, load.value)
    within = lambda low: ox.root_find(cube, ox.Newton(), one, one, bounds=(low, 2.0))
    assert within(one / 2).success
    with pytest.raises(ValueError, match="crossed"):
        within(3 * one)
    for wide in (True, False):
        with jax.enable_x64(wide):
            found = ox.root_find(cube, ox.Newton(), 1.0, 8.0).value
            assert found.dtype == (np.float64 if wide else np.float32)


def test_an_array_that_is_closed_over_is_not_taken_for_an_argument():
    eight = 8 * jnp.ones(2)
    fn = lambda y, _: y**3 - eight
    for start in (eight, 27 * jnp.ones(2), jnp.ones(2)):
        np.testing.assert_allclose(ox.root_find(fn, ox.Newton(), start).value, 2)
