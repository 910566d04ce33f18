"""The same programs, run with Optimistix and with optsolve."""

import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import optimistix
import pytest
from numpy.testing import assert_allclose

import optsolve

pytestmark = pytest.mark.usefixtures("standard_promotion")
both = pytest.mark.parametrize("optx", [optimistix, optsolve], ids=lambda m: m.__name__)

TOL = 1e-9
TIMES = np.linspace(0, 4, 9)


def square_root(optx, solver, **keywords):
    fn = lambda y, p: y**2 - p
    solution = optx.root_find(fn, solver, jnp.array(1.8), jnp.array(4.0), **keywords)
    return solution, 2


def decay(optx, solver, **keywords):
    fn = lambda y, data: y["a"] * jnp.exp(-y["k"] * TIMES) - data
    start, data = {"a": 2.0, "k": 1.0}, 3 * jnp.exp(-0.7 * TIMES)
    return optx.least_squares(fn, solver, start, args=data, **keywords), [3, 0.7]


def bowl(optx, solver, **keywords):
    fn = lambda y, _: jnp.cosh(y[0] - 1) + (y[1] + y[0] / 2 - 2) ** 2 - 1
    start = jnp.array([0.5, 0.8])
    return optx.minimise(fn, solver, start, max_steps=2_000, **keywords), [1, 1.5]


def parabola(optx, solver, **keywords):
    return optx.minimise(lambda y, _: (y - 2) ** 2, solver, 1.0, **keywords), 2


def cosine(optx, solver, **keywords):
    solution = optx.fixed_point(lambda y, _: jnp.cos(y), solver, 1.0, **keywords)
    return solution, 0.7390851332151607


BRACKET = {"options": {"lower": 0, "upper": 3}}
PROGRAMS = {
    "Newton": lambda o: square_root(
        o, o.Newton(TOL, TOL, o.rms_norm, 0.01, lx.LU(), True), **BRACKET
    ),
    "Chord": lambda o: square_root(
        o, o.Chord(rtol=TOL, atol=TOL, linear_solver=lx.AutoLinearSolver(None))
    ),
    "Bisection": lambda o: square_root(
        o,
        o.Bisection(TOL, TOL, flip=False, expand_if_necessary=True),
        options={"lower": 0.0, "upper": 3.0},
    ),
    "BestSoFarRootFinder": lambda o: square_root(
        o, o.BestSoFarRootFinder(o.Newton(TOL, TOL))
    ),
    "GaussNewton": lambda o: decay(
        o, o.GaussNewton(TOL, TOL, o.two_norm, lx.Normal(lx.CG(1e-12, 1e-12)))
    ),
    "LevenbergMarquardt": lambda o: decay(
        o,
        o.LevenbergMarquardt(TOL, TOL, linear_solver=lx.QR(), verbose=False),
        options={"jac": "bwd"},
    ),
    "IndirectLevenbergMarquardt": lambda o: decay(
        o,
        o.IndirectLevenbergMarquardt(
            TOL, TOL, lambda_0=0.5, root_finder=o.Newton(0.01, 0.01)
        ),
    ),
    "Dogleg": lambda o: decay(o, o.Dogleg(TOL, TOL, o.max_norm, lx.SVD())),
    "BestSoFarLeastSquares": lambda o: decay(
        o, o.BestSoFarLeastSquares(o.GaussNewton(TOL, TOL))
    ),
    "BFGS": lambda o: bowl(
        o, o.BFGS(TOL, TOL, use_inverse=False), options={"autodiff_mode": "fwd"}
    ),
    "DFP": lambda o: bowl(o, o.DFP(TOL, TOL, o.two_norm, True)),
    "LBFGS": lambda o: bowl(o, o.LBFGS(TOL, TOL, history_length=4)),
    "NonlinearCG": lambda o: bowl(o, o.NonlinearCG(TOL, TOL, method=o.dai_yuan)),
    "GradientDescent": lambda o: bowl(o, o.GradientDescent(0.3, TOL, TOL)),
    "NelderMead": lambda o: bowl(o, o.NelderMead(1e-7, 1e-7, rdelta=0.1, adelta=1e-3)),
    "OptaxMinimiser": lambda o: bowl(
        o, o.OptaxMinimiser(optax.sgd(0.2, momentum=0.5), rtol=TOL, atol=TOL)
    ),
    "GoldenSearch": lambda o: parabola(o, o.GoldenSearch(1e-7, 1e-7), **BRACKET),
    "BestSoFarMinimiser": lambda o: parabola(o, o.BestSoFarMinimiser(o.BFGS(TOL, TOL))),
    "FixedPointIteration": lambda o: cosine(
        o, o.FixedPointIteration(TOL, TOL, damp=0.2)
    ),
    "BestSoFarFixedPoint": lambda o: cosine(
        o, o.BestSoFarFixedPoint(o.FixedPointIteration(TOL, TOL))
    ),
    "root finder for a fixed point": lambda o: cosine(o, o.Newton(TOL, TOL)),
    "least squares for a root": lambda o: square_root(o, o.Dogleg(TOL, TOL)),
    "minimiser for least squares": lambda o: decay(o, o.BFGS(TOL, TOL)),
}
SOLVERS = [name for name in PROGRAMS if " " not in name]


def test_every_concrete_solver_has_a_program():
    theirs = {
        name
        for name, item in vars(optimistix).items()
        if inspect.isclass(item)
        and issubclass(item, optimistix.AbstractIterativeSolver)
        and not name.startswith("Abstract")
    }
    assert theirs == set(SOLVERS)


@both
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_a_program_gives_the_known_answer(optx, name):
    solution, expected = PROGRAMS[name](optx)
    assert solution.result == optx.RESULTS.successful
    assert_allclose(np.hstack(jax.tree.leaves(solution.value)), expected, atol=1e-5)
    assert 0 < solution.stats["num_steps"] <= solution.stats["max_steps"]


ENTRY_POINTS = ["root_find", "fixed_point", "least_squares", "minimise"]
ADJOINTS = ["ImplicitAdjoint", "RecursiveCheckpointAdjoint"]


@pytest.mark.parametrize("name", SOLVERS + ENTRY_POINTS + ADJOINTS)
def test_arguments_have_the_same_names_and_places(name):
    theirs, ours = (
        inspect.signature(getattr(library, name)).parameters
        for library in (optimistix, optsolve)
    )
    for place, parameter in enumerate(theirs.values()):
        if parameter.name == "search":  # a building block
            continue
        assert parameter.name in ours
        if parameter.kind != parameter.KEYWORD_ONLY:
            assert list(ours)[place] == parameter.name
        if isinstance(parameter.default, int | float | str):
            assert ours[parameter.name].default == parameter.default


def test_the_guide_names_everything_that_is_missing():
    guide = (Path(__file__).parents[1] / "docs" / "migration.md").read_text()
    public = {name for name in vars(optimistix) if name[0] != "_"} - {"importlib"}
    missing = public - set(vars(optsolve))
    assert [name for name in missing if f"`{name}`" not in guide] == []


@pytest.mark.parametrize("name", ["max_norm", "rms_norm", "two_norm"])
def test_norms_agree(name):
    tree = {"a": jnp.array([3.0, -4.0]), "b": (jnp.array(12.0), jnp.zeros((2, 2)))}
    ours, theirs = (
        jax.value_and_grad(getattr(library, name))(tree)
        for library in (optsolve, optimistix)
    )
    jax.tree.map(assert_allclose, ours, theirs)


@pytest.mark.parametrize(
    ("name", "textbook", "their_sign"),
    [
        ("polak_ribiere", 9 / 5, 1),
        ("fletcher_reeves", 10 / 5, 1),
        ("hestenes_stiefel", 9 / 13, -1),
        ("dai_yuan", 10 / 13, -1),
    ],
)
def test_conjugate_gradient_formulas(name, textbook, their_sign):
    vectors = jnp.array([[3.0, 1.0], [1.0, -2.0], [0.5, 4.0]])
    assert_allclose(getattr(optsolve, name)(*vectors), textbook)
    assert_allclose(getattr(optimistix, name)(*vectors), their_sign * textbook)


@both
@pytest.mark.parametrize(
    "adjoint",
    [
        lambda o: o.ImplicitAdjoint(linear_solver=lx.Cholesky()),
        lambda o: o.RecursiveCheckpointAdjoint(checkpoints=4),
    ],
    ids=["implicit", "checkpointed"],
)
@pytest.mark.slow
def test_adjoints_tags_and_aux(optx, adjoint):
    def root(p):
        solution = optx.root_find(
            lambda y, p: (y**3 - p, {"square": y**2}),
            optx.Newton(1e-12, 1e-12, linear_solver=lx.Cholesky()),
            jnp.array([1.5, 2.5]),
            p,
            has_aux=True,
            max_steps=16,
            adjoint=adjoint(optx),
            tags=frozenset({lx.positive_semidefinite_tag}),
        )
        return solution.value.sum(), solution.aux

    gradient, aux = jax.jit(jax.grad(root, has_aux=True))(jnp.array([8.0, 27.0]))
    assert_allclose(gradient, [1 / 12, 1 / 27], rtol=1e-8)
    assert_allclose(aux["square"], [4, 9], rtol=1e-8)


def test_every_result_name_exists():
    for name in optimistix.RESULTS._name_to_item:
        assert isinstance(optsolve.RESULTS[getattr(optsolve.RESULTS, name)], str)


@both
def test_running_out_of_steps(optx):
    solver = optx.FixedPointIteration(TOL, TOL)
    solution, _ = cosine(optx, solver, max_steps=3, throw=False)
    assert solution.result == optx.RESULTS.nonlinear_max_steps_reached
    assert solution.stats["num_steps"] == 3
    assert "max_steps" in optx.RESULTS[solution.result]


def rosenbrock(x, a, b):
    return (a - x[0]) ** 2 + b * (x[1] - x[0] ** 2) ** 2


START = np.array([-1.2, 1.0])


@both
def test_minimize(optx):
    result = optx.compat.minimize(rosenbrock, START, (1, 100), method="BFGS", tol=1e-8)
    assert result._fields == optimistix.compat.OptimizeResults._fields
    assert isinstance(result, optx.compat.OptimizeResults)
    assert result.success
    assert result.status == 0
    assert_allclose(result.x, 1, rtol=1e-6)
    assert_allclose([result.fun, *result.jac], 0, atol=1e-5)
    assert_allclose(result.hess_inv, [[0.5, 1], [1, 2.005]], rtol=0.2)
    assert 0 < result.nit <= result.njev <= result.nfev


@both
def test_minimize_reports_its_limit(optx):
    options = {"maxiter": 5, "norm": optx.two_norm}
    result = optx.compat.minimize(
        rosenbrock, START, (1, 100), method="bfgs", options=options
    )
    assert not result.success
    assert result.status == 1
    assert_allclose(result.fun, rosenbrock(result.x, 1, 100))
    assert_allclose(result.jac, jax.grad(rosenbrock)(result.x, 1, 100))


@pytest.mark.slow
def test_minimize_under_transformations():
    def second(a):
        result = optsolve.compat.minimize(
            rosenbrock, START, (a, 100), method="BFGS", tol=1e-9
        )
        return result.x[1], result.status

    slopes, statuses = jax.jit(jax.vmap(jax.grad(second, has_aux=True)))(
        np.array([1.0, 2.0, np.nan])
    )
    assert_allclose(slopes, [2, 4, np.nan], rtol=1e-6)
    assert list(statuses) == [0, 0, 3]


@both
@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (ValueError, {"method": "CG"}),
        (ValueError, {"x0": np.ones((2, 2))}),
        (ValueError, {"x0": [1.0, 2.0]}),
        (ValueError, {"options": {"gtol": 1e-3}}),
        (TypeError, {"args": [1, 100]}),
    ],
)
def test_minimize_refuses_the_same_input(optx, error, changes):
    arguments = {"x0": START, "args": (1, 100), "method": "BFGS", **changes}
    with pytest.raises(error):
        optx.compat.minimize(rosenbrock, **arguments)
