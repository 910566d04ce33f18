"""Each example runs, and prints what an independent calculation gives."""

import importlib.util
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optsolve

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROOT = Path(__file__).parents[1]


def load(name):
    spec = importlib.util.spec_from_file_location(
        name, ROOT / "examples" / f"{name}.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def numbers_in(text):
    """The first number of each line `label: number`."""
    lines = re.findall(r"^(.+?): (nan|-?[\d.]+(?:e[-+]\d+)?)", text, re.MULTILINE)
    return {label: float(number) for label, number in lines}


@pytest.fixture
def printed_by(capsys):
    def run(example):
        example.main()
        return numbers_in(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_fit_population(printed_by):
    printed = printed_by(load("fit_population"))
    assert printed["Converged"] == 1_000
    # Twelve samples with 5% noise locate a parameter to a percent or two.
    assert printed["Median error in capacity"] < 2
    assert printed["Median error in volume"] < 2
    slope = printed["Slope of the mean log volume in the absorption rate"]
    assert_allclose(slope, printed["The same by finite differences"], rtol=1e-3)


@pytest.mark.slow
def test_dosing_schedule(printed_by):
    printed = printed_by(load("dosing_schedule"))
    assert printed["Converged"] == 200
    assert printed["Median error in clearance"] < 2
    assert printed["Median error in volume"] < 4
    slope = printed["Slope of the mean log clearance in the exponent"]
    assert_allclose(slope, printed["The same by finite differences"], rtol=1e-3)


@pytest.mark.slow
def test_dispatch_layer(printed_by):
    printed = printed_by(load("dispatch_layer"))
    assert printed["Infeasible hours"] == 8
    found = [printed[f"Slope of plant {i}"] for i in range(4)] + [printed["Line limit"]]
    assert_allclose(found, [1, 2, 3, 1.5, 1.2], rtol=0.02)


@pytest.mark.slow
def test_hierarchical_fit(printed_by):
    printed = printed_by(load("hierarchical_fit"))
    found = [printed[name] for name in ("Clearance", "Volume", "Absorption")]
    assert_allclose(found, [4, 30, 1.2], rtol=0.07)


@pytest.mark.slow
def test_hierarchical_gradient_matches_finite_differences():
    example = load("hierarchical_fit")
    observed = example.simulate()[:6]

    @jax.jit
    @jax.value_and_grad
    def misfit(x):
        return example.misfit({"mean": x[:2], "absorption": x[2]}, observed)

    x = np.log([3.0, 40.0, 0.9])
    differences = [misfit(x + h)[0] - misfit(x - h)[0] for h in 1e-4 * np.eye(3)]
    assert_allclose(misfit(x)[1], np.array(differences) / 2e-4, rtol=1e-4)


@pytest.mark.slow
def test_two_processes_give_the_single_process_fits_and_gradient():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "examples" / "distributed_fit.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed, example = numbers_in(done.stdout), load("distributed_fit")

    fit_each = jax.vmap(jax.value_and_grad(example.fit, 1), (0, None))
    rates, slopes = jax.jit(fit_each)(example.simulate(), example.BASELINE)
    expected = {
        "Processes": 2,
        "First rate": rates[0],
        "Last rate": rates[-1],
        "Mean rate": rates.mean(),
        "Its slope in the baseline": slopes.mean(),
    }
    assert_allclose([printed[k] for k in expected], list(expected.values()), rtol=1e-8)


# POT has such a sequence in a docstring.
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_optimal_transport(printed_by):
    example = load("optimal_transport")
    printed, (x, y), ot = printed_by(example), example.clouds(), example.ot
    assert_allclose(printed["Exact cost"], np.mean((np.sort(x) - np.sort(y)) ** 2))
    assert printed["Its gradient differs from the closed form by"] < 1e-12

    def by_pot(shift, blur):
        costs = np.subtract.outer(x + shift * np.eye(len(x))[0], y) ** 2
        weights = example.WEIGHTS
        return ot.sinkhorn2(
            weights, weights, costs, blur, numItermax=10**5, stopThr=1e-13
        )

    for blur in (1.0, 0.1):
        assert_allclose(printed[f"Entropic cost at blur {blur}"], by_pot(0, blur), 1e-6)
        slope = (by_pot(1e-4, blur) - by_pot(-1e-4, blur)) / 2e-4
        assert_allclose(
            printed[f"Its slope in the first point at blur {blur}"], slope, 1e-5
        )


@pytest.mark.slow
def test_gaussian_process(printed_by):
    example = load("gaussian_process")
    printed, (x, y) = printed_by(example), example.simulate()
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]

    def kernel(logs, a):
        distances = np.subtract.outer(a, x) / np.exp(logs[1])
        return np.exp(2 * logs[0] - distances**2 / 2)

    covariance = lambda logs: kernel(logs, x) + np.exp(2 * logs[2]) * np.eye(len(x))
    weights = lambda logs: np.linalg.solve(covariance(logs), y)
    objective = lambda logs: y @ weights(logs) + np.linalg.slogdet(covariance(logs))[1]
    logs = scipy.optimize.minimize(objective, [0, 0, -1], jac="3-point").x
    found = [printed[name] for name in ("Amplitude", "Length", "Noise")]
    assert_allclose(found, np.exp(logs), atol=2e-4)
    slope = (objective([0, 0, -1 + 1e-5]) - objective([0, 0, -1 - 1e-5])) / 4e-5
    found = printed["Slope in the log of the noise at the start"]
    assert_allclose(found, slope, atol=2e-4)
    mean = lambda at: kernel(logs, at) @ weights(logs)
    for at in (2, 4, 6):
        slope = (mean(at + 1e-4) - mean(at - 1e-4)) / 2e-4
        found = printed[f"Mean at {at}"], printed[f"Slope at {at}"]
        assert_allclose(found, [mean(at), slope], atol=2e-4)


@pytest.mark.slow
def test_equilibrium_layer(printed_by):
    with jax.enable_x64(False):
        printed = printed_by(load("equilibrium_layer"))
    assert printed["Failed solves"] == 8
    assert printed["Loss at epoch 150"] < printed["Loss at epoch 0"] / 4
    assert printed["Accuracy on the rest"] > 95


@pytest.mark.slow
def test_the_equilibrium_layer_has_finite_gradients_from_any_key():
    example = load("equilibrium_layer")
    data, optimiser = example.simulate(), example.optax.adam(1e-2)

    def epoch(carry, _):
        model, state = carry
        gradient, _ = jax.grad(example.loss, has_aux=True)(model, *data)
        updates, state = optimiser.update(gradient, state)
        return (example.eqx.apply_updates(model, updates), state), gradient

    # Here running costs more than compiling.
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})
    def gradients(seed):
        model = example.Classifier(jax.random.key(seed))
        start = model, optimiser.init(model)
        return jax.lax.scan(epoch, start, length=example.EPOCHS + 1)[1]

    with jax.enable_x64(False):
        for seed in range(6):
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients(seed)))


def test_every_example_is_in_the_index():
    index = (ROOT / "docs" / "examples.md").read_text()
    listed = set(re.findall(r"^\| `(\w+\.py)`", index, re.MULTILINE))
    assert listed == {path.name for path in (ROOT / "examples").glob("*.py")}


@pytest.mark.slow
def test_nonlinear_pde(printed_by):
    example = load("nonlinear_pde")
    printed = printed_by(example)
    assert_allclose(printed["Peak"], bratu_peak_by_collocation(6.0), rtol=1e-4)
    slope = printed["Its slope in the strength"]
    assert_allclose(slope, printed["The same by finite differences"], rtol=1e-5)


def bratu_peak_by_collocation(strength, degree=20):
    """The continuous problem's answer, by Chebyshev collocation."""
    chebyshev = np.polynomial.chebyshev
    points = np.cos(np.pi * np.arange(degree + 1) / degree)
    to_series = np.linalg.inv(chebyshev.chebvander(points, degree))
    second = (
        4 * chebyshev.chebval(points, chebyshev.chebder(to_series, 2)).T[1:-1, 1:-1]
    )
    identity = np.eye(degree - 1)
    laplacian = np.kron(second, identity) + np.kron(identity, second)
    u = np.zeros(len(laplacian))
    for _ in range(10):
        source = strength * np.exp(u)
        u -= np.linalg.solve(laplacian + np.diag(source), laplacian @ u + source)
    return u.max()


@pytest.mark.slow
def test_population_pk(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    load("population_pk").main()
    fit = optsolve.load("fit.npz")
    truth = {"log_cl": 1.6, "log_v": 3.0, "log_q": 2.3, "log_vp": 3.4, "weight": 0.75}
    assert all(abs(fit.value[k] - x) < 3 * fit.stderr[k] for k, x in truth.items())
    found = fit.spread["visit"], fit.noise["proportional"]
    assert_allclose(found, [0.15, 0.1], 0.2)
    forecast = re.search(r"\((\S+) to (\S+)\), seen (\S+)", capsys.readouterr().out)
    low, high, seen = map(float, forecast.groups())
    assert low < seen < high and len(list(tmp_path.glob("*.png"))) == 3
