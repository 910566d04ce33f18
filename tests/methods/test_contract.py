"""What every exported solver must do."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optsolve as ox
from optsolve._methods.method import Solver
from tests.gpu import assert_fit_for_a_gpu

pytestmark = pytest.mark.slow


def residual(y, p):
    """Its root is a = p, b = (p / 2, sqrt p)."""
    a, (b, c) = y["a"], y["b"]
    return {"first": a - p, "rest": jnp.stack([b - a / 2, (c**2 - a) / 3])}


def objective(y, p):
    return 1 + sum(jnp.sum(r**2) for r in jax.tree.leaves(residual(y, p)))


def contraction(y, p):
    r = residual(y, p)
    return {"a": y["a"] - r["first"] / 2, "b": y["b"] - r["rest"] / 2}


def on_host(y0, p):
    unpack = lambda x: {"a": x[0], "b": x[1:]}
    flat = lambda x: [x[0] - p, x[1] - x[0] / 2, x[2] ** 2 - x[0]]
    return unpack(scipy.optimize.fsolve(flat, [y0["a"], *y0["b"]], full_output=True)[0])


ROOT, FIT = (ox.root_find, residual), (ox.least_squares, residual)
MINIMUM, FIXED = (ox.minimise, objective), (ox.fixed_point, contraction)
SYSTEMS = [
    (ox.Auto(), ROOT),
    (ox.External(on_host), ROOT),
    (ox.Newton(), ROOT),
    (ox.Chord(), ROOT),
    (ox.Broyden(), FIXED),
    (ox.BestSoFarRootFinder(ox.LevenbergMarquardt()), ROOT),
    (ox.LevenbergMarquardt(), FIT),
    (ox.IndirectLevenbergMarquardt(), FIT),
    (ox.BestSoFarLeastSquares(ox.Dogleg()), FIT),
    (ox.GaussNewton(), FIT),
    (ox.BFGS(), MINIMUM),
    (ox.DFP(), FIT),
    (ox.BestSoFarMinimiser(ox.LBFGS()), MINIMUM),
    (ox.TrustRegionNewton(), MINIMUM),
    (ox.NonlinearCG(), ROOT),
    (ox.SQP(), MINIMUM),
    (ox.Multistart(ox.Dogleg(), {"a": np.array([2.0]), "b": np.ones((1, 2))}), FIT),
    (ox.GradientDescent(0.2), MINIMUM),
    (ox.NelderMead(), MINIMUM),
    (ox.OptaxMinimiser(optax.sgd(0.1, momentum=0.5)), MINIMUM),
    (ox.FixedPointIteration(), FIXED),
    (ox.BestSoFarFixedPoint(ox.Anderson()), FIXED),
]
SCALARS = [
    (ox.Bisection(), (ox.root_find, lambda y, p: y**2 - p)),
    (ox.Chandrupatla(), (ox.root_find, lambda y, p: y**2 - p)),
    (ox.GoldenSearch(), (ox.minimise, lambda y, p: y**3 / 3 - p * y)),
]


def solvers_in(solver):
    return [solver, *([solver.solver] if hasattr(solver, "solver") else [])]


def name(case):
    return type(solvers_in(case)[-1]).__name__ if isinstance(case, Solver) else ""


def test_every_exported_solver_is_covered():
    exported = {getattr(ox, name) for name in ox.__all__}
    classes = {x for x in exported if inspect.isclass(x) and issubclass(x, Solver)}
    covered = {type(s) for solver, _ in SYSTEMS + SCALARS for s in solvers_in(solver)}
    assert classes - covered == {ox.AbstractSolver}


def check(solve, solver, dtype):
    """`solve(p)` gives `sqrt(p)`; the last `p` is NaN."""
    p = jnp.array([1.5, 2.0, 3.0, np.nan], dtype)
    (root, success), slope = jax.jit(jax.vmap(jax.value_and_grad(solve, has_aux=True)))(
        p
    )
    by_values = isinstance(solver, ox.NelderMead | ox.GoldenSearch | ox.External)
    rtol = 10 * np.finfo(dtype).eps ** (0.5 if by_values else 2 / 3)
    assert success.tolist() == [True, True, True, False]
    assert root.dtype == slope.dtype == dtype
    np.testing.assert_allclose(root[:3], np.sqrt(p[:3]), rtol)
    np.testing.assert_allclose(slope[:3], 0.5 / np.sqrt(p[:3]), 3 * rtol)
    assert np.isfinite(root[3]) and np.isnan(slope[3])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("solver", "problem"), SYSTEMS, ids=name)
def test_answer_verdict_and_gradient_of_a_batch(solver, problem, dtype):
    entry, fn = problem
    y0 = {"a": jnp.ones((), dtype), "b": jnp.array([0.3, 1.0], dtype)}

    def solve(p):
        solution = entry(fn, solver, y0, p, max_steps=2_000, throw=False)
        return solution.value["b"][1], solution.success

    check(solve, solver, dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("solver", "problem"), SCALARS, ids=name)
def test_scalar_methods_on_a_batch(solver, problem, dtype):
    entry, fn = problem

    def solve(p):
        solution = entry(fn, solver, jnp.ones((), dtype), p, bounds=(0, 3), throw=False)
        return solution.value, solution.success

    check(solve, solver, dtype)


ON_DEVICE = [c for c in SYSTEMS + SCALARS if not isinstance(c[0], ox.External)]


@pytest.mark.parametrize(("solver", "problem"), ON_DEVICE, ids=name)
def test_it_lowers_for_a_gpu_at_full_precision_with_no_callback(solver, problem):
    """By default a GPU rounds the factors of a float32 product to ten bits."""
    entry, fn = problem
    scalar = any(solver is s for s, _ in SCALARS)
    y0 = 1.0 if scalar else {"a": 1.0, "b": np.array([0.3, 1.0])}

    def loss(p):
        bounds = (0, 3) if scalar else None
        solution = entry(fn, solver, y0, p, bounds=bounds, throw=False)
        return sum(x.sum() for x in jax.tree.leaves(solution.value))

    with jax.enable_x64(False):
        assert_fit_for_a_gpu(jax.vmap(jax.grad(loss)), jnp.ones(4))


@pytest.mark.parametrize(
    "solver", [s for s, _ in SYSTEMS + SCALARS if not isinstance(s, ox.SQP)], ids=name
)
def test_an_equation_with_no_root_fails_early(solver):
    if isinstance(solver, ox.External):
        solver = ox.External(lambda y0, _: 0.0)
    if isinstance(solver, ox.Multistart):
        solver = ox.Multistart(solver.solver, np.array([2.0]))
    bounds = (-2, 3) if any(solver is s for s, _ in SCALARS) else None
    # The fixed-point form of y^2 + 1 = 0, which every kind of solver but SQP takes.
    solution = ox.fixed_point(
        lambda y, _: y - (y**2 + 1),
        solver,
        0.7,
        bounds=bounds,
        max_steps=1_000,
        throw=False,
    )
    assert not solution.success
    assert solution.stats["num_steps"] < 150
    assert np.isfinite(solution.value)
