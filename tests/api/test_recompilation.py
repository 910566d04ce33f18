"""A program is reused for the same trace, and never for another."""

import dataclasses
import gc
import weakref
from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import pytest

import optsolve as ox
import optsolve.diffrax
from optsolve._api import threads

TIMES = np.arange(6)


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


def in_likelihood(load):
    terms = lambda p, data: -((p**3 - load * data) ** 2)
    return ox.likelihood_fit(terms, 1.5, np.ones(3)).value


def in_a_batch(load):
    size = 16 * threads.cores() + int(load)
    one = lambda a: ox.root_find(lambda y, _: y**3 - a, ox.Newton(), 1.0).value
    return np.asarray(ox.batch_map(one, np.full(size, load)))[-1]


@pytest.mark.parametrize(
    "solve", [in_args, in_closure, in_model, in_likelihood, in_a_batch]
)
@pytest.mark.usefixtures("one_device")
def test_a_new_number_gives_a_new_answer_and_no_compilation(solve, compilations):
    solve(4.5)
    compilations.clear()
    found = [solve(load) for load in (8.0, 27.0)]
    assert not compilations
    np.testing.assert_allclose(found, [2, 3], 1e-9)


def test_a_fit_from_its_own_answer_compiles_nothing(compilations):
    fit = lambda p0: ox.curve_fit(lambda t, p: p["a"] * t, TIMES * 1.0, 2.0 * TIMES, p0)
    first = fit({"a": 1.0})
    compilations.clear()
    np.testing.assert_allclose(fit(first.value).value["a"], 2)
    assert not compilations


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


def test_a_repeated_call_sees_its_own_arrays():
    one, eight = jnp.ones(2), 8 * jnp.ones(2)
    solve = lambda y0, load: ox.root_find(cube, ox.Newton(), y0, load).value
    np.testing.assert_allclose(solve(one, one), 1)
    np.testing.assert_allclose(solve(one, eight), 2)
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


@dataclasses.dataclass(eq=False)
class Knobs:
    """Each function below is one object, and reads this as it would a global."""

    level: float = 1.0


KNOBS = Knobs()
ROWS = np.array([[1.1, 0.9, 1.0], [2.1, 1.9, 2.0], [2.9, 3.1, 3.0]])


def shifted(y, _):
    return y - KNOBS.level


def scaled(_, p):
    return p / KNOBS.level * jnp.ones(3)


def root_of_shifted(offset):
    return ox.root_find(shifted_by, ox.Newton(), 0.0, offset).value


def shifted_by(y, offset):
    return shifted(y, None) - offset


def near_level(y, _):
    return -(shifted(y, None) ** 2)


def relaxing(t, y, _):
    return -shifted(y, None)


def times_level(p):
    return p * KNOBS.level


def square(y, _):
    return y**2


def unit_slope(y, _):
    return lx.FunctionLinearOperator(lambda v: v, jax.ShapeDtypeStruct((), y.dtype))


def by_callback(y, _):
    level = KNOBS.level
    return y - jax.pure_callback(
        lambda: np.float64(level), jax.ShapeDtypeStruct((), y.dtype)
    )


def by_operator(y, _):
    operator = lx.FunctionLinearOperator(lambda v: v / KNOBS.level, y)
    return y - lx.linear_solve(operator, jnp.ones_like(y), lx.LU()).value


def by_option(y, _):
    side = "left" if KNOBS.level == 1 else "right"
    return y - jnp.searchsorted(jnp.arange(3.0), 1.0, side).astype(y.dtype)


@jax.custom_vjp
def pulled(x):
    return x


pulled.defvjp(lambda x: (x, None), lambda _, cotangent: (times_level(cotangent),))


@jax.custom_jvp
def pushed(x):
    return x


pushed.defjvps(lambda tangent, *_: KNOBS.level * tangent)


def by_rule(y, args):
    rule, x = args
    return (
        y - rule(x) + 0 * jnp.logaddexp(x, 1)
    )  # whose own rule is shared by all traces


def root_of(fn, args=None):
    return ox.root_find(fn, ox.Newton(), 0.0, args).value


def one_step(solver):
    """From zero, down a slope of one."""
    return ox.minimise(lambda y, _: -y, solver, 0.0, max_steps=1, throw=False).value


class Leap(ox.AbstractSolver):
    rtol: None = None
    atol: None = None
    kind: ClassVar = "minimum"

    def step(self, point, state):
        return point.y + KNOBS.level, state


class Scaling(lx.Diagonal):
    def compute(self, state, vector, options):
        value, result, _ = super().compute(state, vector, options)
        return value, result, {"num_steps": jnp.int32(KNOBS.level)}


SCHEDULED = ox.OptaxMinimiser(optax.sgd(lambda _: KNOBS.level))
LEVEL_BY = {
    "schedule": lambda: one_step(SCHEDULED),
    "solver": lambda: one_step(Leap()),
    "linear solver": lambda: ox.linear_solve(
        lx.DiagonalLinearOperator(jnp.ones(2)), jnp.ones(2), Scaling()
    ).stats["num_steps"],
    "callback": lambda: root_of(by_callback),
    "operator": lambda: root_of(by_operator),
    "option": lambda: root_of(by_option),
    "custom_jvp": lambda: jax.grad(lambda x: root_of(by_rule, (pushed, x)))(1.0),
    "custom_vjp": lambda: jax.grad(lambda x: root_of(by_rule, (pulled, x)))(1.0),
    "root": lambda: ox.root_find(shifted, ox.Newton(), 0.0).value,
    "jacobian": lambda: (
        ox.root_find(shifted, ox.Newton(), 0.0, jacobian=unit_slope).value
    ),
    "constraint": lambda: (
        ox.minimise(
            square, ox.SQP(), 9.0, constraints=ox.Constraint(shifted, 0, None)
        ).value
    ),
    "vmap": lambda: jax.vmap(root_of_shifted)(np.zeros(2))[0],
    "grad": lambda: jax.value_and_grad(root_of_shifted)(0.0)[0],
    "batch_map": lambda: ox.batch_map(root_of_shifted, np.zeros(2))[0],
    "curve_fit": lambda: ox.curve_fit(scaled, None, ROWS[0], 5.0).value,
    "derive": lambda: (
        ox.curve_fit(lambda _, p: p, None, ROWS[0], 5.0).derive(times_level).value
    ),
    "likelihood_fit": lambda: ox.likelihood_fit(near_level, 5.0).value,
    "global_fit": lambda: ox.global_fit(scaled, None, ROWS, 5.0, shared=True).value / 2,
    "mixed_fit": lambda: ox.mixed_fit(scaled, None, ROWS, 2.0, random=1.0).value / 2,
    "steady_state": lambda: ox.diffrax.steady_state(relaxing, 0.0).value,
}
COSTLY = {"constraint", "global_fit", "mixed_fit", "steady_state"}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in COSTLY)) for x in LEVEL_BY],
)
def test_a_changed_global_is_seen_and_an_unchanged_one_compiles_nothing(
    name, compilations
):
    for KNOBS.level in (1.0, 2.0):
        np.testing.assert_allclose(LEVEL_BY[name](), KNOBS.level, 1e-5)
    compilations.clear()
    for KNOBS.level in (2.0, 1.0):
        np.testing.assert_allclose(LEVEL_BY[name](), KNOBS.level, 1e-5)
    assert not compilations


@pytest.mark.parametrize("args", [{"strict": True}, 2.0])
def test_a_constraint_is_given_the_python_values_in_args(args):
    def excess(y, args):
        return y.sum() - (args if args == 2 else 2 if args["strict"] else 4)

    cost, limit = lambda y, _: jnp.sum((y - 3) ** 2), ox.Constraint(excess, None, 0)
    found = ox.minimise(cost, ox.SQP(), jnp.zeros(2), args, constraints=limit)
    np.testing.assert_allclose(found.value, 1)


def test_any_sequence_of_changes_gives_what_python_says_now():
    @dataclasses.dataclass
    class Case:  # unhashable, and no pytree
        load: float = 1.0
        power: int = 1

    rng, case, data = np.random.default_rng(0), Case(), np.array([1.0, 3.0])

    def target(case):
        return (data + 1 * data) ** case.power * case.load + KNOBS.level

    def fn(y, case):
        return y - data.astype(y.dtype) - (target(case) - data).astype(y.dtype)

    changes = [
        lambda: setattr(case, "load", float(rng.uniform(1, 2))),
        lambda: setattr(case, "power", 3 - case.power),
        lambda: setattr(KNOBS, "level", float(rng.uniform(1, 2))),
        lambda: np.multiply(data, 1.1, out=data),
    ]
    for _ in range(40):
        changes[rng.integers(4)]()
        with jax.enable_x64(bool(rng.integers(2))):
            found = ox.root_find(fn, ox.Newton(), jnp.ones(2), case).value
            assert found.dtype == jnp.ones(2).dtype
        np.testing.assert_allclose(found, target(case), 1e-4)


def test_a_dead_lambda_frees_its_array():
    def solve(array):
        ox.root_find(
            lambda y, _: jnp.where(y > 0, y, 2 * y) - array, ox.Newton(), np.ones(7)
        )
        return weakref.ref(array)

    arrays = [solve(jnp.full(7, load)) for load in (1.0, 2.0, 3.0)]
    gc.collect()
    assert [x() for x in arrays] == [None] * 3


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_an_ode_that_is_traced_anew_is_compiled_once(compilations):
    def model(t, rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * KNOBS.level * y)
        at = diffrax.SaveAt(ts=t)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 5, 0.1, 1.0, saveat=at).ys

    fit = lambda k=1: ox.curve_fit(model, TIMES / k, np.exp(-TIMES), 0.7).value
    for KNOBS.level in (1.0, 2.0):
        np.testing.assert_allclose(fit(), 1 / KNOBS.level, 1e-5)
    compilations.clear()
    np.testing.assert_allclose([fit(), fit(2)], [0.5, 1], 1e-5)
    assert not compilations
