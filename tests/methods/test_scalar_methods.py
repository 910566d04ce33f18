import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize.elementwise import find_root

import optsolve as ox

both = pytest.mark.parametrize("method", [ox.Bisection, ox.Chandrupatla])


@both
def test_a_bad_bracket_fails_only_its_own_lane(method):
    solve = lambda p: ox.root_find(
        lambda y, p: y**2 - p, method(), 1.0, p, bounds=(0, 3), throw=False
    )
    solution = jax.vmap(solve)(jnp.array([1.0, 25.0, 4.0]))
    assert (solution.result == ox.RESULTS.bad_bracket).tolist() == [False, True, False]
    np.testing.assert_allclose(solution.value[::2], [1, 2], 1e-10)


@both
@pytest.mark.parametrize(
    ("fn", "y0", "bracket", "expected"),
    [
        (lambda y, _: y - 1, 2.0, (1, 3), 1.0),
        (lambda y, _: y - 3, 2.0, (1, 3), 3.0),
        (lambda y, _: y**2 - 4, -5.0, (0, 3), 2.0),
        (lambda y, _: jnp.log(y), 2.0, (0, 3), 1.0),
        (lambda y, _: jnp.cbrt(y), 0.0, (-1, 2.5), 0.0),
        (lambda y, _: -jnp.log(y), 2.0, (-1, 4), ox.RESULTS.bad_bracket),
        (lambda y, _: jnp.tan(y), 1.5, (1, 2), ox.RESULTS.stalled),
        (
            lambda y, _: y + jnp.where(y > 0.3, 1.0, -1.0),
            0.0,
            (-1, 2),
            ox.RESULTS.stalled,
        ),
    ],
)
def test_awkward_brackets(method, fn, y0, bracket, expected):
    solution = ox.root_find(fn, method(), y0, bounds=bracket, throw=False)
    if isinstance(expected, float):
        assert solution.success
        np.testing.assert_allclose(solution.value, expected, 1e-10, 1e-30)
    else:
        assert solution.result == expected


@both
def test_a_bracket_expands_either_way(method):
    def solve(p):
        solver = method(expand_if_necessary=True)
        return ox.root_find(lambda y, p: y**3 - p, solver, 0.5, p, bounds=(0, 1)).value

    p = jnp.array([-1e9, -8.0, 0.3, 27.0])
    values, slopes = jax.vmap(jax.value_and_grad(solve))(p)
    np.testing.assert_allclose(values, np.cbrt(p), 1e-10)
    np.testing.assert_allclose(slopes, np.cbrt(p) / (3 * p), 1e-9)


def test_chandrupatla_needs_no_more_steps_than_scipy():
    functions = [
        lambda y: y**3 - 2 * y - 5,
        lambda y: jnp.cos(y) - y,
        lambda y: jnp.exp(y) - 10,
        lambda y: jnp.tanh(20 * (y - 0.7)),
        lambda y: (y - 1.3) ** 3,
        lambda y: y**9 - 0.5,
        lambda y: jnp.log(y + 0.01),
    ]
    fn = lambda y, k: jax.lax.switch(k, functions, y)
    for k, f in enumerate(functions):
        ours = ox.root_find(
            fn, ox.Chandrupatla(1e-10, 1e-12), np.float64(1), np.int32(k), bounds=(0, 3)
        )
        tolerances = {"xrtol": 1e-10, "xatol": 1e-12}
        theirs = find_root(
            lambda y, f=f: np.asarray(f(y)), (0.0, 3.0), tolerances=tolerances
        )
        np.testing.assert_allclose(ours.value, theirs.x, 1e-9)
        # The start is no step, and the certificate looks once on each side.
        assert ours.stats["num_steps"] + 1 <= theirs.nfev, k
        assert ours.stats["num_evaluations"] <= theirs.nfev + 2, k


def test_golden_search_follows_an_active_bound():
    def solve(upper):
        return ox.minimise(
            lambda y, _: (y - 3) ** 2, ox.GoldenSearch(), 0.5, bounds=(0, upper)
        ).value

    values, slopes = jax.vmap(jax.value_and_grad(solve))(jnp.array([1.0, 5.0]))
    np.testing.assert_allclose(values, [1, 3], 1e-7)
    np.testing.assert_array_equal(slopes, [1, 0])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="needs a bracket"):
        ox.root_find(lambda y, _: y, ox.Bisection(), 1.0)
    with pytest.raises(ValueError, match="one real number"):
        ox.root_find(lambda y, _: y, ox.Chandrupatla(), jnp.ones(2), bounds=(-1, 1))
