"""Larger problems lower for a GPU too. Small ones are in `methods/test_contract.py`."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import optsolve as ox
from tests.gpu import assert_fit_for_a_gpu

N = 60  # beyond the sizes that are written out as arithmetic
QUIET = {"throw": False}


def chain(y, p):
    return 3 * y + y**3 - jnp.roll(y, 1) - p


def nonlinear(entry, solver, fn=chain):
    return lambda p: entry(fn, solver, jnp.zeros(N), p, **QUIET).value


def matrix(p):
    return jnp.eye(N) + p[:, None] * p[None, :]


def errors(fit):
    return fit.value + fit.stderr


energy = lambda y, p: jnp.sum(jnp.cosh(chain(y, p)))
JOBS = {
    "Newton": nonlinear(ox.root_find, ox.Newton()),
    "Broyden": nonlinear(ox.root_find, ox.Broyden()),
    "GMRES": nonlinear(ox.root_find, ox.Newton(linear_solver=lx.GMRES(1e-5, 1e-5))),
    "Anderson": nonlinear(ox.fixed_point, ox.Anderson()),
    "LM": nonlinear(ox.least_squares, ox.LevenbergMarquardt()),
    "Auto": nonlinear(ox.minimise, ox.Auto(), energy),
    "LBFGS": nonlinear(ox.minimise, ox.LBFGS(), energy),
    "SQP": nonlinear(ox.minimise, ox.SQP(), energy),
    "curve_fit": lambda p: errors(
        ox.curve_fit(lambda _, y: chain(y, 0), None, p, jnp.zeros(N), **QUIET)
    ),
    "likelihood_fit": lambda p: errors(
        ox.likelihood_fit(lambda y, p: -energy(y, p), jnp.zeros(N), p, **QUIET)
    ),
    "QP": lambda p: ox.quadratic_program(matrix(p), p, bounds=(0, 1), **QUIET).value,
    "LU": lambda p: ox.linear_solve(matrix(p), p, **QUIET).value,
    "QR": lambda p: ox.linear_solve(matrix(p)[:, 1:], p, **QUIET).value,
    "low rank": lambda p: (
        ox.linear_solve(
            ox.LowRankUpdate(lx.DiagonalLinearOperator(p), jnp.vander(p, 3)), p, **QUIET
        ).value
    ),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_a_batch_of_gradients(job):
    with jax.enable_x64(False):
        gradient = jax.grad(lambda p: JOBS[job](p).sum())
        assert_fit_for_a_gpu(jax.vmap(gradient), np.ones((4, N), np.float32))
