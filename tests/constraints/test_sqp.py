"""`SQP`, on problems built around a known KKT point and on ones that are awkward."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optsolve
from optsolve import RESULTS, SQP, Constraint, least_squares, minimise
from tests import stacks
from tests.constraints.problems import N, known_minima, limited, objective

LANES = 64
INF = np.inf


def convex(weights, tilt, centre, lower, upper, units, scale, shift):
    """`fn` is NaN outside the bounds, and the unknowns are `y / units`."""

    def fn(x, _):
        y = x * units
        value = scale * objective(jnp, y, weights, tilt) + shift
        return jnp.where((x >= 0).all(), value, np.nan)

    constraint = Constraint(lambda x, _: limited(jnp, x * units, centre), lower, upper)
    options = {"bounds": (0, None), "constraints": constraint, "history": True}
    return minimise(fn, optsolve.Auto(), 1 / units, throw=False, **options)


solve_convex = jax.jit(jax.vmap(convex))


def known(seed=0):
    data, *answers = known_minima(seed, LANES)
    return [*data, np.ones((LANES, N)), np.ones(LANES), np.zeros(LANES)], *answers


def test_a_known_minimum():
    data, y, multipliers = known()
    found = solve_convex(*data)
    assert found.success.all() and found.stats["num_steps"].max() < 30
    np.testing.assert_allclose(found.value, y, rtol=1e-10, atol=0)
    np.testing.assert_allclose(found.multipliers[0], multipliers, rtol=1e-7, atol=0)


@pytest.mark.slow
def test_float32():
    data, y, _ = known(1)
    found = solve_convex(*(x.astype(np.float32) for x in data))
    assert found.success.all() and found.value.dtype == np.float32
    np.testing.assert_allclose(found.value, y, rtol=5e-3, atol=0)
    assert np.median(np.abs(found.value - y.astype(np.float32))) < 1e-6


def test_units_scale_and_shift_change_no_verdict():
    data, y, multipliers = known(2)
    rng = np.random.default_rng(0)
    units, scale = (
        10 ** rng.uniform(-8, 8, (LANES, N)),
        10 ** rng.uniform(-30, 30, LANES),
    )
    found = solve_convex(*data[:5], units, scale, 1e8 * scale * (np.arange(LANES) % 2))
    assert found.success.all()
    np.testing.assert_allclose(found.value * units, y, rtol=1e-9)
    np.testing.assert_allclose(
        found.multipliers[0] / scale[:, None], multipliers, rtol=1e-6
    )


def test_failures_have_names_and_harm_no_other_lane():
    data, y, _ = known()
    _, tilt, _, lower, upper, *_ = data
    tilt[0], upper[1, 1] = np.nan, np.nan
    upper[2, 2], lower[3, 1] = -1, upper[3, 1] + 1
    lower[4, 0] = upper[4, 0] = -1  # against the bounds
    found = solve_convex(*data)
    assert (found.result == RESULTS.nonfinite_input)[:2].all()
    assert (found.result == RESULTS.infeasible)[2:5].all()
    assert found.success[5:].all() and np.isfinite(found.value).all()
    assert found.stats["num_steps"].max() < 100
    np.testing.assert_allclose(found.value[5:], y[5:], rtol=1e-10)

    @jax.jit
    def gradients(shared, upper):
        def loss(shared, upper):
            lower_ = jnp.where(np.arange(3)[None] == 0, upper, lower)
            found = solve_convex(shared * data[0], *data[1:3], lower_, upper, *data[5:])
            return jnp.where(found.success, found.fun + found.value[:, 1], 0).sum()

        return jax.value_and_grad(loss, (0, 1))(shared, upper)

    _, (in_shared, in_limits) = gradients(1.0, upper)
    assert (in_limits[:5] == 0).all()
    step = 1e-7 * np.random.default_rng(0).normal(size=upper.shape)
    change = gradients(1 + 1e-7, upper + step)[0] - gradients(1 - 1e-7, upper - step)[0]
    np.testing.assert_allclose(
        change / 2, 1e-7 * in_shared + (in_limits * step).sum(), rtol=1e-4
    )


def case(fn, *rows, start, minimum=None, result="successful", lower=-INF):
    """In two unknowns. A row is `(function, lower, upper)`."""
    rows = [*rows, *[(lambda u, v: 0 * u, -INF, INF)] * 2][:2]
    return fn, rows, start, minimum, result, lower


circle, line = lambda u, v: u**2 + v**2, lambda u, v: u + v
AWKWARD = {
    "disc": case(line, (circle, -INF, 2), start=(0, 0), minimum=(-1, -1)),
    "no gradient in a violated row": case(
        line, (circle, 2, 2), start=(0, 0), minimum=(-1, -1)
    ),
    "start at the maximum": case(line, (circle, 2, 2), start=(1, 1), minimum=(-1, -1)),
    "far start": case(line, (circle, 2, 2), start=(-3e4, 1e5), minimum=(-1, -1)),
    "one equality twice": case(
        circle,
        (line, 2, 2),
        (lambda u, v: 0.3 * u + 0.3 * v, 0.6, 0.6),
        start=(5, -7),
        minimum=(1, 1),
    ),
    "one curve in two forms": case(
        line,
        (circle, 2, 2),
        (lambda u, v: jnp.hypot(u, v), 2**0.5, 2**0.5),
        start=(3, -1),
        minimum=(-1, -1),
    ),
    "inconsistent linearisation": case(
        lambda u, v: (u - 3) ** 2 + (v - 1) ** 2,
        (lambda u, v: u, -INF, 2),
        (lambda u, v: u**2, 3, INF),
        start=(0.1, 0),
        minimum=(2, 1),
    ),
    "Maratos": case(
        lambda u, v: 2 * (circle(u, v) - 1) - u,
        (circle, 1, 1),
        start=(np.cos(0.5), np.sin(0.5)),
        minimum=(1, 0),
    ),
    "saddle": case(
        lambda u, v: (u - 1) ** 2 - v**2,
        (lambda u, v: v, 0, 2),
        start=(0, 0),
        minimum=(1, 2),
    ),
    "a minimum that curves down outside": case(
        lambda u, v: u * v + circle(u, v) / 4, start=(0, 0), lower=0, minimum=(0, 0)
    ),
    "entropy": case(
        lambda u, v: u * jnp.log(u) + v * jnp.log(v) + 12 * u,
        (line, 1, 1),
        start=(0.5, 0.5),
        lower=0,
        minimum=1 / (1 + np.exp([12, -12])),
    ),
    "cusp": case(
        lambda u, v: (u - 2) ** 2 + v**2,
        (lambda u, v: (1 - u) ** 3 - v, 0, INF),
        start=(0, 0),
        lower=0,
        minimum=(1, 0),
    ),
    "feasibility only": case(
        lambda u, v: 0 * u,
        (circle, 25, 25),
        (lambda u, v: u * v, 12, 12),
        start=(2, 1),
        minimum=(4, 3),
    ),
    "a continuum of minima": case(circle, (circle, 1, INF), start=(2, 1)),
    "contradiction": case(
        circle,
        (lambda u, v: u, 1, INF),
        (lambda u, v: u, -INF, 0),
        start=(0.5, 1),
        result="infeasible",
    ),
    "two discs": case(
        line,
        (circle, -INF, 1),
        (lambda u, v: circle(u - 3, v), -INF, 1),
        start=(0, 2),
        result="infeasible",
    ),
    "slope": case(
        lambda u, v: u, (lambda u, v: u, -INF, 0), start=(0, 0), result="unbounded"
    ),
    "bowl upside down": case(
        lambda u, v: -circle(u, v), (line, 1, 1), start=(2, 1), result="unbounded"
    ),
    "cliff": case(
        lambda u, v: -jnp.exp(u), (line, 0, 0), start=(1, 1), result="unbounded"
    ),
    "asymptote": case(
        lambda u, v: jnp.exp(-u) + u + v,
        (line, 0, 0),
        start=(1, 1),
        result="nonlinear_divergence",
    ),
}


@pytest.fixture(scope="module")
def awkward():
    """All the cases from one compiled program."""

    def pick(functions, index, y):
        return lax.switch(index, [lambda y, f=f: f(*y) for f in functions], y)

    objectives, rows, starts, *_, lowers = zip(*AWKWARD.values(), strict=True)

    @jax.jit
    def solve(index, start, limits, lower):
        constraints = [
            Constraint(
                lambda y, i, k=k: pick([r[k][0] for r in rows], i, y), *limits[k]
            )
            for k in range(2)
        ]
        options = {"constraints": constraints, "bounds": (lower, None), "throw": False}
        return minimise(
            lambda y, i: pick(objectives, i, y), SQP(), start, index, **options
        )

    def run(name):
        i = list(AWKWARD).index(name)
        limits = [row[1:] for row in rows[i]]
        return solve(i, *(np.array(x, float) for x in (starts[i], limits, lowers[i])))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_problem(awkward, name):
    found, (*_, minimum, result, _) = awkward(name), AWKWARD[name]
    assert found.result == getattr(RESULTS, result), found
    assert found.stats["num_steps"] < (128 if name == "cusp" else 80)
    if minimum is not None:
        rtol = 1e-7 if name == "cusp" else 1e-9
        np.testing.assert_allclose(found.value, minimum, rtol=rtol, atol=1e-12)
    if name == "a continuum of minima":
        np.testing.assert_allclose(found.fun, 1, rtol=1e-12)


def test_multiplier_and_derivatives_on_a_disc():
    def outputs(r):
        inside = Constraint(lambda y, _: {"radius": y["u"] ** 2 + y["v"] ** 2}, upper=r)
        fn = lambda y, _: (y["u"] + y["v"], 3 * y["v"])
        y0 = {"u": 0.0, "v": 0.0}
        found = minimise(fn, SQP(), y0, constraints=[inside], has_aux=True)
        return jnp.stack(
            [found.value["u"], found.fun, found.multipliers[0]["radius"], found.aux]
        )

    values, slopes = jax.jit(lambda r: jax.jvp(outputs, (r,), (1.0,)))(2.0)
    np.testing.assert_allclose(values, [-1, -2, -0.5, -3], rtol=1e-9)
    np.testing.assert_allclose(slopes, [-0.25, -0.5, 0.125, -0.75], rtol=1e-9)


def on_a_circle(p):
    """A fit, with an equality twice, more rows than unknowns, and `p` in a closure."""
    rows = lambda y, _: jnp.stack([y[0], *(y @ y * np.array([1.0, 3.0]))])
    limits = jnp.array([1.0, 3.0]) * p[1] ** 2
    constraint = Constraint(rows, jnp.append(-5.0, limits), jnp.append(INF, limits))
    target = jnp.array([p[0], 1])
    return least_squares(
        lambda y, _: y - target, SQP(), np.ones(2), constraints=constraint
    ).value


def on_a_circle_exactly(p):
    return p[1] * jnp.array([p[0], 1]) / jnp.hypot(p[0], 1)


@pytest.mark.slow
def test_a_second_derivative_through_a_batch():
    stack = stacks.grad, stacks.vmap, stacks.grad
    stacks.check(stack, on_a_circle, on_a_circle_exactly)


@pytest.mark.slow
def test_a_derivative_is_held_or_loud_where_there_is_none():
    @jax.jit
    @jax.grad
    def slope(target, weight):
        fn = lambda y, _: (y[0] - target) ** 2 + weight * y[1] ** 2
        limit = Constraint(lambda y, _: 2 * y[0], upper=2)
        return minimise(fn, SQP(), np.zeros(2), constraints=limit, throw=False).value[0]

    assert [slope(target, 1.0) for target in (0.5, 1.0, 1.5)] == [1, 0, 0]
    assert np.isnan(slope(0.5, 0.0))


@pytest.mark.slow
def test_a_function_with_only_a_gradient_is_evaluated_within_its_bounds():
    seen = []

    def on_host(y):
        seen.append(np.array(y))
        return np.exp(y)

    @jax.custom_vjp
    def exp(y):
        return jax.pure_callback(on_host, y, y, vmap_method="expand_dims")

    exp.defvjp(lambda y: (exp(y),) * 2, lambda value, cotangent: (value * cotangent,))
    total = Constraint(lambda y, _: y.sum(), 1, 1)
    fn = lambda y, _: exp(y) @ np.array([1, 1, 9.0])
    found = minimise(
        fn, SQP(), np.array([5, -1, 0.3]), bounds=(0, 1), constraints=total
    )
    np.testing.assert_allclose(found.value, [0.5, 0.5, 0], rtol=1e-9)
    assert np.min(seen) == 0 and np.max(seen) == 1


@pytest.mark.slow
def test_without_constraints_and_resumed():
    valley = lambda y, _: (1 - y[0]) ** 2 + 100 * (y[1] - y[0] ** 2) ** 2
    solve = partial(minimise, valley, SQP(), np.array([-1.2, 1]))
    stopped = solve(max_steps=3, throw=False)
    assert stopped.result == RESULTS.nonlinear_max_steps_reached
    found = solve(options={"resume": stopped.state})
    np.testing.assert_allclose(found.value, 1, rtol=1e-10)
    assert found.multipliers == ()


first = lambda y, _: y[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"solver": optsolve.BFGS()}, "`BFGS`.*constraints.*SQP"),
        (lambda: {"adjoint": optsolve.RecursiveCheckpointAdjoint()}, "ImplicitAdjoint"),
        (
            lambda: {"constraints": [{"type": "eq", "fun": first}]},
            r"constraints\[0\].*SciPy",
        ),
        (lambda: {"constraints": Constraint(first)}, "neither"),
        (lambda: {"constraints": Constraint(lambda y: y, 0)}, "two arguments"),
        (lambda: {"constraints": Constraint(first, 1, 0)}, "crossed"),
        (lambda: {"constraints": Constraint(first, np.nan)}, "NaN"),
        (
            lambda: {"constraints": Constraint(lambda y, _: y, [0, 0, 0])},
            r"\[0\].lower",
        ),
        (lambda: {"constraints": Constraint(lambda y, _: y > 0, 0)}, "booleans"),
        (lambda: {"constraints": Constraint(lambda y, _: None, 0)}, "`return`"),
        (lambda: {"y0": np.ones(50_000)}, "50,000 unknowns"),
    ],
)
def test_mistakes(arguments, message):
    usual = {"solver": SQP(), "y0": np.ones(2), "constraints": Constraint(first, 0)}
    with pytest.raises((TypeError, ValueError), match=message):
        eqx.filter_eval_shape(
            lambda: minimise(lambda y, _: y @ y, **usual | arguments())
        )


@pytest.mark.slow
def test_an_objective_that_outgrows_any_penalty(standard_promotion):
    """Hock and Schittkowski's problem 56: a cubic, unbounded off its constraints."""

    def equations(y, _):
        squares = jnp.sin(y[3:]) ** 2
        total = y[0] + 2 * y[1] + 2 * y[2] - 7.2 * squares[3]
        return jnp.append(y[:3] - 4.2 * squares[:3], total)

    start = np.r_[1, 1, 1, np.arcsin(np.sqrt([1 / 4.2] * 3 + [5 / 7.2]))]
    held = Constraint(equations, 0, 0)
    found = minimise(lambda y, _: -y[:3].prod(), SQP(), start, constraints=held)
    np.testing.assert_allclose(found.value[:3], [2.4, 1.2, 1.2], 1e-8)
