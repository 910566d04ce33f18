import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import optsolve
from optsolve import RESULTS
from optsolve.diffrax import RootFinder, steady_state

with_controller_tolerances = diffrax.with_stepsize_controller_tols(RootFinder)


def robertson(t, y, args):
    a, b, c = y
    slow, medium, fast = 0.04 * a, 1e4 * b * c, 3e7 * b**2
    return medium - slow, slow - medium - fast, fast


@pytest.mark.parametrize(
    "finder",
    [RootFinder(optsolve.Newton()), with_controller_tolerances(optsolve.Chord())],
    ids=["newton", "chord"],
)
@pytest.mark.slow
def test_robertson_through_kvaerno5_matches_radau(finder):
    times = np.logspace(-3, 5, 9)
    expected = scipy.integrate.solve_ivp(
        robertson,
        (0, 1e5),
        [1, 0, 0],
        "Radau",
        times,
        args=(0,),
        rtol=1e-11,
        atol=1e-16,
    )
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(robertson),
        diffrax.Kvaerno5(root_finder=finder),
        0.0,
        1e5,
        1e-6,
        (1.0, 0.0, 0.0),
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(1e-9, 1e-13, step_ts=times),
    )
    assert_allclose(solution.ys, expected.y, rtol=1e-6)
    assert solution.stats["num_steps"] < 600


@pytest.mark.slow
def test_an_implicit_stepper_is_differentiable_under_vmap():
    def final(rate):
        finder = with_controller_tolerances(optsolve.Chord())
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rate: -rate * y**2),
            diffrax.Kvaerno3(root_finder=finder),
            0.0,
            1.0,
            0.01,
            1.0,
            rate,
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
        ).ys[0]

    rates = np.array([0.5, 3.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(final)))(rates)
    assert_allclose(values, 1 / (1 + rates), rtol=1e-6)
    assert_allclose(slopes, -1 / (1 + rates) ** 2, rtol=1e-5)


def test_a_fixed_step_is_solved_from_afar_or_flagged():
    @jax.vmap
    def one_step(sign):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.where(sign < 0, -(y**3), y**2)),
            diffrax.ImplicitEuler(root_finder=RootFinder(optsolve.Newton())),
            0.0,
            1.0,
            1.0,
            10.0,
            max_steps=2,
            throw=False,
        )

    # y + y^3 = 10 has the root 2, and y - y^2 = 10 has none.
    solution = one_step(np.array([-1.0, 1.0]))
    assert list(solution.result == diffrax.RESULTS.successful) == [True, False]
    assert_allclose(solution.ys[0], 2, rtol=1e-9)


@pytest.mark.parametrize("solver", [optsolve.Newton(), optsolve.Chandrupatla()])
@pytest.mark.slow
def test_an_event_is_located_and_differentiated(solver):
    def landing_time(height):
        conditions = [lambda t, y, args, **_: y[1] + 100, lambda t, y, args, **_: y[0]]
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: (y[1], -2.0)),
            diffrax.Tsit5(),
            0.0,
            3.0,
            0.25,
            (height, 0.0),
            event=diffrax.Event(conditions, RootFinder(solver)),
            max_steps=16,
        ).ts[0]

    # From the last height nothing lands, and the root is the end of the bracket.
    heights = np.array([2.0, 5.0, 50.0])
    times, slopes = jax.jit(jax.vmap(jax.value_and_grad(landing_time)))(heights)
    assert_allclose(times, [2**0.5, 5**0.5, 3], rtol=1e-9)
    assert_allclose(slopes, [0.5 / 2**0.5, 0.5 / 5**0.5, 0], rtol=1e-8)


def test_the_adapter_wants_one_of_our_solvers():
    with pytest.raises(TypeError, match="optsolve solver"):
        RootFinder(optsolve.Newton)


def polynomial(t, y, coefficients):
    return jnp.polyval(coefficients, y)


def settle(y0, coefficients):
    return steady_state(polynomial, y0, np.array(coefficients, float), throw=False)


@pytest.mark.parametrize(
    ("y0", "coefficients", "expected"),
    [
        (0.3, [-1, 0, 4, 0], 2),  # Newton goes from here to the unstable root 0
        (-1e-30, [-1, 0, 4, 0], -2),
        (1e13, [-1, 0, 4, 0], 2),
        (2.0, [-1, 0, 4, 0], 2),
        (0.3, [-1e-12, 0, 4e-12, 0], 2),
        (0.3, [-1e12, 0, 4e12, 0], 2),
        (3e-10, [-1e18, 0, 4, 0], 2e-9),
        (2 + 1e-12, [-1, 6, -11, 6], 3),  # the roots are 1, 2 and 3
        (2 - 1e-12, [-1, 6, -11, 6], 1),
        (0.0, [0, 0, -2, 1], 0.5),
        (0.0, [0, -1, 0, 9], 3),
        (5.0, [0, 0, -2, 0], 0),
        (5.0, [-1, 0, 0, 0], 0),
    ],
)
def test_steady_state_is_the_one_the_dynamics_reach(y0, coefficients, expected):
    solution = settle(y0, coefficients)
    assert solution.success
    assert_allclose(solution.value, expected, 1e-10, 0 if expected else 1e-10)


@pytest.mark.parametrize(
    ("y0", "coefficients", "result"),
    [
        (0.0, [-1, 0, 4, 0], RESULTS.stalled),
        (1.0, [0, 0, 0, 1], RESULTS.nonlinear_divergence),
        (1.0, [0, 0, 1, 0], RESULTS.nonlinear_divergence),
        (0.0, [0, 1, 0, 1], RESULTS.nonlinear_divergence),
        (np.nan, [-1, 0, 4, 0], RESULTS.nonfinite_input),
    ],
)
def test_no_steady_state_is_flagged(y0, coefficients, result):
    assert settle(y0, coefficients).result == result


def brusselator(t, y, b):
    return {
        "u": 1 + y["u"] ** 2 * y["v"] - (b + 1) * y["u"],
        "v": b * y["u"] - y["u"] ** 2 * y["v"],
    }


def test_a_spiral_settles_and_a_limit_cycle_does_not():
    term, start = diffrax.ODETerm(brusselator), {"u": 0, "v": 0}
    calm = steady_state(term, start, np.array(1.9))
    assert_allclose([calm.value["u"], calm.value["v"]], [1, 1.9], rtol=1e-10)
    with pytest.raises(eqx.EquinoxRuntimeError, match="may oscillate"):
        steady_state(term, start, np.array(2.1))


def test_a_slow_process_is_not_hidden_by_a_fast_one():
    def leak(t, y, _):
        exchange = 1e9 * (y[0] - y[1])
        return jnp.stack([-exchange, exchange + 3 - y[1]])

    assert_allclose(steady_state(leak, np.array([1.0, 0.0])).value, 3, rtol=1e-6)


def exchange(t, y, k):
    flow = y[1] - k * y[0]
    return jnp.stack([flow, -flow])


def test_a_conserved_quantity_is_kept_and_differentiated():
    def second(total, volume, rates):
        def field(t, y, _):
            flow = rates[0] * y[0] - rates[1] * y[1]
            return jnp.stack([-flow, flow / volume])

        return steady_state(field, jnp.stack([total, 0 * total])).value[1]

    exact = lambda total, volume, k: total * k[0] / (k[1] + k[0] * volume)
    at = 3.0, 1.0, np.array([2.0, 1.0])
    both = lambda f: jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*at)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-8), both(second), both(exact))


def test_a_stiff_network_with_conservation_laws():
    def cycle(t, y, _):
        s, e, es, p, f, fp = y
        binding, making = 1e5 * s * e - 1e4 * es, 0.1 * es
        holding, undoing = 1e4 * p * f - 5e3 * fp, 0.05 * fp
        first, second = binding - making, holding - undoing
        return undoing - binding, -first, first, making - holding, -second, second

    def settled(s0):
        s, _, _, p, _, _ = steady_state(cycle, (s0, 0.05, 0.0, 0.0, 0.1, 0.0)).value
        return p, s

    (p, s), slope = jax.value_and_grad(settled, has_aux=True)(2.0)
    assert_allclose([s, p, slope], [0.31436668, 1.57183341, 0.8213738], 1e-7)


def test_stiff_irreversible_reactions_run_to_completion():
    def chain(t, y, _):
        return -1e6 * y[0], 1e6 * y[0] - 1e-3 * y[1], 1e-3 * y[1]

    solution = steady_state(chain, (2.0, 0.0, 0.0))
    assert_allclose(solution.value, [0, 0, 2], atol=1e-10)


def positive_root(p, throw=True):
    return steady_state(lambda t, y, p: p - y**2, np.ones((), p.dtype), p, throw=throw)


def test_steady_state_has_derivatives_of_every_order():
    root = lambda p: positive_root(p).value
    both = lambda p: jax.jvp(jax.grad(root), (p,), (1.0,))
    assert_allclose(jax.jit(both)(4.0), [1 / 4, -1 / 32], rtol=1e-9)


@pytest.mark.slow
def test_steady_state_in_float32_on_two_devices():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    slope = jax.vmap(jax.value_and_grad(lambda p: positive_root(p).value))
    sharded = jax.shard_map(slope, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    values, slopes = jax.jit(sharded)(np.float32([4, 9]))
    assert values.dtype == np.float32
    assert_allclose([values, slopes], [[2, 3], [1 / 4, 1 / 6]], rtol=1e-4)


def test_a_masked_failure_adds_nothing_to_a_shared_gradient():
    def shared(weight):
        def one(x):
            field = lambda t, y, _: weight * x - y**2
            return steady_state(field, 1.0, throw=False)

        solutions = jax.vmap(one)(np.array([4.0, -1.0, np.nan, 16.0]))
        return jnp.sum(solutions.value, where=solutions.success)

    gradient = jax.jit(jax.grad(shared)).lower(1.0)
    assert "callback" not in gradient.as_text()
    assert_allclose(gradient.compile()(1.0), 3, rtol=1e-9)


def test_a_failure_raises_under_jit_of_grad():
    with pytest.raises(Exception, match="grows without limit"):
        jax.jit(jax.grad(lambda p: positive_root(p).value))(-1.0).block_until_ready()
        jax.effects_barrier()


@pytest.mark.parametrize(
    ("field", "keywords", "message"),
    [
        (lambda y, args: -y, {}, r"vector_field\(t, y, args\)"),
        (lambda t, y, args: jnp.sin(t) - y, {}, "depends on `t`"),
        (lambda t, y, args: (y, y), {}, "pytree like `y0`"),
        (lambda t, y, args: -y, {"path_rtol": 0}, "path_rtol"),
    ],
)
def test_mistakes_are_named(field, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        steady_state(field, 1.0, **keywords)


@pytest.mark.slow
def test_an_oscillation_has_no_steady_state_to_differentiate():
    def rest(damping):
        field = lambda t, y, _: jnp.stack(
            [y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]]
        )
        found = steady_state(field, jnp.array([0.5, 0.0]), max_steps=400, throw=False)
        return found.value.sum(), found.success

    slopes, success = jax.vmap(jax.grad(rest, has_aux=True))(jnp.array([1.0, -1.0]))
    assert success.tolist() == [False, True]
    np.testing.assert_allclose(slopes, [np.nan, 0], atol=1e-9)
