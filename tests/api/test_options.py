"""Less usual ways to state a problem, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.optimize
from jax.experimental import sparse
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._methods.auto import _DENSE_FIXED_POINT, _DENSE_HESSIAN

pytestmark = pytest.mark.slow
MATRIX = np.array([[0.3, 0.1, 0], [0, 0.2, -0.4], [0.1, 0, 0.5]])
SHIFT = np.array([1.0, 2, 3])
FIXED = np.linalg.solve(np.eye(3) - MATRIX, SHIFT)


def affine(y, _):
    return MATRIX @ y + SHIFT


@pytest.mark.parametrize(
    "jacobian",
    [lambda *_: MATRIX, ox.Sparse(sparse.BCSR.fromdense(MATRIX))],
    ids=["matrix", "pattern"],
)
def test_the_jacobian_of_a_fixed_point_is_that_of_its_map(jacobian):
    found = ox.fixed_point(affine, ox.Newton(), np.zeros(3), jacobian=jacobian)
    assert_allclose(found.value, FIXED, 1e-10)
    assert found.stats["num_steps"] <= 2


def test_a_complex_jacobian():
    matrix = MATRIX + 1j * MATRIX.T
    fn, start = lambda y, _: matrix @ y - SHIFT.astype(complex), np.zeros(3, complex)
    found = ox.root_find(fn, ox.Newton(), start, jacobian=lambda *_: matrix)
    assert_allclose(found.value, np.linalg.solve(matrix, SHIFT), 1e-10)


def test_a_given_jacobian_under_a_robust_loss():
    design, y = np.vander(np.arange(6.0), 2), np.array([0.1, 1, 2.2, 9, 3.9, 5])
    fn, start, loss = lambda p, _: design @ p - y, np.zeros(2), {"loss": "soft_l1"}
    found = ox.least_squares(
        fn, ox.LevenbergMarquardt(), start, jacobian=lambda *_: design, **loss
    )
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    exact = scipy.optimize.least_squares(fn, start, args=(0,), **loss, **tight).x
    assert_allclose(found.value, exact, 1e-6)


def test_a_krylov_fit_with_a_given_jacobian():
    operator = lambda y, _: lx.FunctionLinearOperator(lambda v: MATRIX @ v, y)
    solver = ox.LevenbergMarquardt(linear_solver=lx.CG(1e-12, 1e-12))
    found = ox.least_squares(affine, solver, np.zeros(3), jacobian=operator)
    assert_allclose(found.value, np.linalg.solve(MATRIX, -SHIFT), 1e-8)


def test_a_krylov_root_with_reverse_mode_alone():
    product = jax.custom_vjp(lambda y: MATRIX @ y)
    product.defvjp(lambda y: (MATRIX @ y, None), lambda _, w: (w @ MATRIX,))
    solver = ox.Newton(linear_solver=lx.GMRES(1e-12, 1e-12))
    total = lambda b: ox.root_find(lambda y, _: product(y) - b, solver, b).value.sum()
    assert_allclose(jax.grad(total)(SHIFT), np.linalg.inv(MATRIX).sum(0), 1e-8)


def test_auto_without_derivatives():
    outside = lambda f: lambda y, _: jax.pure_callback(f, jax.eval_shape(f, y), y)
    bowl = outside(lambda y: ((y - SHIFT) ** 2).sum())
    least = ox.minimise(bowl, ox.Auto(), np.ones(3), max_steps=2_000)
    assert_allclose(least.value, SHIFT, 1e-6)
    found = ox.fixed_point(outside(lambda y: affine(y, None)), ox.Auto(), np.zeros(3))
    assert_allclose(found.value, FIXED, 1e-8)


def test_auto_with_many_unknowns():
    centre = np.linspace(1, 2, _DENSE_HESSIAN + 1)
    least = ox.minimise(lambda y, _: jnp.cosh(y - centre).sum(), ox.Auto(), 0 * centre)
    assert_allclose(least.value, centre, 1e-8)
    centre = centre[: _DENSE_FIXED_POINT + 1]
    babylonian = lambda y, _: (y + centre / y) / 2
    assert_allclose(ox.fixed_point(babylonian, ox.Auto(), centre).value ** 2, centre)


def test_an_outside_solver_that_stops_just_short_of_a_bound():
    solver = ox.External(lambda y0, _: [1 - 1e-10, 0.5])
    fn = lambda y, _: (y[0] - 2) ** 2 + (y[1] - 0.5) ** 2
    assert ox.minimise(fn, solver, (0.1, 0.1), bounds=(0, 1)).value == (1, 0.5)


def test_a_plain_call_of_thousands_of_steps():
    fn = lambda y, _: 0.999 * y + 0.002
    found = ox.fixed_point(fn, ox.FixedPointIteration(1e-6), 0.0, max_steps=None)
    assert found.stats["num_steps"] > 10_000
    assert_allclose(found.value, 2, 1e-5)


def test_verbose_reports_each_step(capsys):
    def solve(verbose):
        found = ox.root_find(lambda y, _: y**2 - 2, ox.Newton(verbose=verbose), 1.0)
        jax.effects_barrier()
        return list(range(found.stats["num_steps"] + 1))

    steps = solve(True)
    lines = capsys.readouterr().out.splitlines()
    assert sorted(int(line.split(":")[0].split()[1]) for line in lines) == steps
    seen = []
    solve(lambda num_steps, **_: jax.debug.callback(seen.append, num_steps[1]))
    assert sorted(map(int, seen)) == steps
