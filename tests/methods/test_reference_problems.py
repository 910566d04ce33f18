"""Published test problems. NIST's run where the reference data are at hand."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optsolve as ox
from tests.methods.standard_problems import MINIMA, SYSTEMS

pytestmark = pytest.mark.usefixtures("standard_promotion")
name = lambda fn: fn.__name__


@pytest.mark.parametrize("fn", SYSTEMS, ids=name)
@pytest.mark.slow
def test_minpack_systems_from_up_to_ten_times_the_standard_start(fn):
    def residual_left(y0):
        root = ox.root_find(lambda y, _: fn(y), ox.Newton(), y0, max_steps=1_000)
        return fn(root.value)

    starts = np.outer([1.0, 10.0], SYSTEMS[fn])
    np.testing.assert_allclose(jax.jit(jax.vmap(residual_left))(starts), 0, atol=1e-9)


@pytest.mark.parametrize(
    "solver", [ox.BFGS(), ox.LevenbergMarquardt()], ids=["BFGS", "LM"]
)
@pytest.mark.parametrize("fn", MINIMA, ids=name)
@pytest.mark.slow
def test_the_published_minima(fn, solver):
    start, least = MINIMA[fn]
    found = ox.least_squares(
        lambda y, _: fn(y), solver, np.array(start, float), max_steps=1_000
    )
    np.testing.assert_allclose(jnp.square(found.fun).sum(), least, 1e-5, 1e-15)


@pytest.mark.slow
def test_nist_fits_have_six_digits(reference):
    problems = runpy.run_path(str(reference / "problems.py"))["nist_problems"]()
    hardest = [p for p in problems if p.difficulty == "higher"]
    assert len(hardest) == 16
    for p in hardest:
        solution = ox.least_squares(
            p.fn, ox.LevenbergMarquardt(), p.y0, p.args, max_steps=2_000
        )
        np.testing.assert_allclose(solution.value, p.certified, 1e-6, err_msg=p.name)


def test_an_ill_conditioned_minimum_is_not_taken_for_a_runaway():
    """Watson's function in 12 unknowns, whose Hessian has a condition near 1e14."""
    t, powers = np.arange(1, 30)[:, None] / 29, np.arange(12)

    def cost(y, _):
        misfit = (powers * t ** (powers - 1.0)) @ y - (t**powers @ y) ** 2 - 1
        return misfit @ misfit + y[0] ** 2 + (y[1] - y[0] ** 2 - 1) ** 2

    found = ox.minimise(cost, ox.BFGS(1e-10, 1e-10), np.zeros(12), max_steps=1_000)
    np.testing.assert_allclose(found.fun, 4.72238e-10, 1e-5)
