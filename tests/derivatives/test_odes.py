"""Solves over Diffrax, whose adjoints each allow only some derivatives."""

import diffrax as dx
import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optsolve as ox
from tests.stacks import run

pytestmark = pytest.mark.usefixtures("standard_promotion")

_DECAY = dx.ODETerm(lambda t, y, k: -k * y)
ADJOINTS = {
    "default": dx.RecursiveCheckpointAdjoint(),
    "forward": dx.ForwardMode(),
    "direct": dx.DirectAdjoint(),
}


def _final(k, adjoint):
    solution = dx.diffeqsolve(
        _DECAY, dx.Tsit5(), 0, 1, 1 / 15, 1.0, k, adjoint=adjoint, max_steps=16
    )
    return solution.ys[0]


def _rate(name, final):
    """The `k` at which `final(k) = c`, which is `-log(c)`."""
    miss = lambda k, c: final(k) - c
    entry, solver, fn = {
        "Newton": (ox.root_find, ox.Newton(), miss),
        "LM": (ox.least_squares, ox.LevenbergMarquardt(), miss),
        "BFGS": (ox.minimise, ox.BFGS(), lambda k, c: miss(k, c) ** 2),
    }[name]
    return lambda c: entry(fn, solver, 1.0, c).value


@pytest.mark.parametrize(
    ("solver", "adjoint"),
    [
        *((solver, "default") for solver in ("Newton", "LM", "BFGS")),
        ("LM", "forward"),
        ("BFGS", "direct"),
    ],
)
@pytest.mark.slow
def test_every_adjoint_gives_two_derivatives(solver, adjoint):
    rate = _rate(solver, lambda k: _final(k, ADJOINTS[adjoint]))
    # Forward over reverse: the first derivative is transposed, the second is not.
    both = lambda c: jax.jvp(jax.value_and_grad(rate), (c,), (1.0,))
    assert_allclose(run(both, 0.5), [[np.log(2), -2], [-2, 4]], 1e-6)


@pytest.mark.slow
def test_the_default_adjoint_is_differentiated_twice_in_reverse():
    rate = _rate("LM", lambda k: _final(k, ADJOINTS["default"]))
    assert_allclose(run(jax.grad(jax.grad(rate)), 0.5), 4, 1e-6)


@pytest.mark.slow
def test_an_implicit_stepper():
    def final(k):
        controller = dx.PIDController(rtol=1e-9, atol=1e-9)
        return dx.diffeqsolve(
            _DECAY, dx.Kvaerno3(), 0, 1, 0.01, 1.0, k, stepsize_controller=controller
        ).ys[0]

    found = run(jax.value_and_grad(_rate("LM", final)), 0.5)
    assert_allclose(found, [np.log(2), -2], 1e-5)


@pytest.mark.parametrize("solver", [ox.LevenbergMarquardt(), ox.BFGS()], ids=type)
@pytest.mark.slow
def test_a_method_of_a_module_is_mapped(solver):
    times = np.linspace(0, 10, 1000)

    def simulate(k):
        settings = {"saveat": dx.SaveAt(ts=times), "adjoint": dx.DirectAdjoint()}
        return dx.diffeqsolve(_DECAY, dx.Tsit5(), 0, 10, 0.01, 10.0, k, **settings).ys

    class Estimator(eqx.Module):
        solver: object

        def residual(self, k, args):
            simulator, data = args
            return simulator(k) - data

        def fit(self, data):
            args = simulate, data
            return ox.least_squares(self.residual, self.solver, 0.5, args).value

    rates = np.array([0.3, 0.5, 0.7])
    data = 10 * np.exp(-np.outer(rates, times))
    assert_allclose(jax.vmap(Estimator(solver).fit)(data), rates, rtol=1e-8)


@pytest.mark.slow
def test_many_parameters_of_a_vector_field():
    weights = np.linspace(0, 1, 40)

    def start(w):
        def miss(y0, w):
            solution = dx.diffeqsolve(_DECAY, dx.Tsit5(), 0, 1, 0.1, y0, w.mean())
            return solution.ys[0] - 1

        return ox.root_find(miss, ox.Newton(), 1.0, w).value

    assert_allclose(run(jax.grad(start), weights), np.exp(0.5) / 40, 1e-6)


@pytest.mark.slow
def test_backsolve_gives_the_first_derivative_of_a_root():
    rate = _rate("Newton", lambda k: _final(k, dx.BacksolveAdjoint()))
    assert_allclose(run(jax.value_and_grad(rate), 0.5), [np.log(2), -2], 1e-6)


@pytest.mark.slow
def test_backsolve_is_named_when_second_derivatives_are_needed():
    rate = _rate("LM", lambda k: _final(k, dx.BacksolveAdjoint()))
    assert_allclose(rate(0.5), np.log(2), 1e-6)
    with pytest.raises(TypeError, match=r"BacksolveAdjoint.*default adjoint"):
        jax.grad(rate)(0.5)
