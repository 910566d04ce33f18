"""Standard errors, profiles, global fits and mixed effects, beside their peers."""

import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse

import optsolve
from tests.benchmarks import timing
from tests.benchmarks.workloads import DOSE_HOURS, DOSE_TYPICAL, curve_fits, oral_dose


def with_errors(levels):
    fit = optsolve.curve_fit(
        lambda hours, p: oral_dose(jnp, p, hours),
        DOSE_HOURS,
        levels,
        DOSE_TYPICAL,
        solver=optsolve.LevenbergMarquardt(1e-8, 1e-8),
        throw=False,
    )
    return fit.value, fit.stderr, fit.success


def _errors():
    workload = curve_fits()
    programs = workload.program(optsolve, jax.vmap), jax.vmap(with_errors)
    runs = [timing.compiled(p, jnp.asarray(workload.inputs)).run for p in programs]
    bare, full = timing.fastest(runs)
    timing.print_header("`least_squares`, ms", "`curve_fit` with errors, ms", "Ratio")
    timing.print_row(*map(timing.milliseconds, (bare, full)), f"{full / bare:.2f}")


def _profiles(count=1_000, by_peer=10):
    import lmfit

    t, names = np.linspace(0, 4, 20), "akc"
    decay = lambda xp, p: p[0] * xp.exp(-p[1] * t) + p[2]
    ys = np.random.default_rng(0).normal(decay(np, [3, 1.2, 0.5]), 0.1, (count, len(t)))

    def ours(y):
        model = lambda _, p: decay(jnp, p)
        fit = optsolve.curve_fit(model, t, y, np.ones(3), interval="profile")
        return jnp.stack(fit.interval, 1)

    def theirs(y):
        solver = lmfit.Minimizer(
            lambda p: decay(np, [p[name].value for name in names]) - y,
            lmfit.create_params(**dict.fromkeys(names, 1.0)),
        )
        found = lmfit.conf_interval(solver, solver.minimize(), sigmas=[0.95])
        return [[found[name][side][1] for side in (0, -1)] for name in names]

    program = timing.compiled(jax.vmap(ours), ys)
    loop = lambda: list(map(theirs, ys[:by_peer]))
    np.testing.assert_allclose(program.run()[:by_peer], loop(), rtol=1e-3)
    seconds, peer = timing.fastest([program.run, loop], 2, 0) * [1, count / by_peer]
    timing.print_header(
        "Profiles of 1,000 fits, ms", "lmfit, ms", "Ratio", "Compile, s"
    )
    cells = f"{peer / seconds:.0f}", f"{program.compile_seconds:.1f}"
    timing.print_row(*map(timing.milliseconds, (seconds, peer)), *cells)


def _global_fit(count):
    """Two parameters of each individual's own and two shared, as rows of a table."""
    t, rng = np.linspace(0, 4, 12), np.random.default_rng(0)
    curve = lambda xp, p: p[0] * xp.exp(-p[2] * t) + p[1] + p[3] * t
    own = rng.uniform([2, -1], [4, 1], (count, 2)).T[:, :, None]
    y = rng.normal(curve(np, [*own, 0.7, 0.1]), 0.05)

    def ours(y):
        model, shared = lambda _, p: curve(jnp, p), [False, False, True, True]
        fit = optsolve.global_fit(model, None, y, [1.0, 0.0, 1.0, 0.0], shared=shared)
        return fit.value, fit.stderr

    blocks = scipy.sparse.kron(scipy.sparse.eye(count), np.ones((len(t), 2)))
    pattern = scipy.sparse.hstack([blocks, np.ones((y.size, 2))]).tocsr()
    misfit = lambda v: (
        curve(np, [*v[:-2].reshape(-1, 2).T[:, :, None], *v[-2:]]) - y
    ).ravel()
    start = np.tile([1.0, 0.0], count + 1)
    theirs = lambda: scipy.optimize.least_squares(misfit, start, jac_sparsity=pattern).x
    program = timing.compiled(ours, y)
    value = program.run()[0]
    found = np.append(np.transpose(value[:2]), value[2:])
    cost = lambda v: np.linalg.norm(misfit(v))
    assert cost(found) <= cost(theirs()) * (1 + 1e-9)
    seconds = timing.fastest([program.run, theirs], 3, 0)
    cells = f"{seconds[1] / seconds[0]:.1f}", f"{program.compile_seconds:.1f}"
    timing.print_row(f"{count:,}", *map(timing.milliseconds, seconds), *cells)


def _global_fits():
    timing.print_header(
        "Individuals", "`global_fit`, ms", "SciPy, ms", "Ratio", "Compile, s"
    )
    for count in (500, 5_000):
        _global_fit(count)


_NLME = """
library(nlme)
d <- groupedData(y ~ t | id, read.csv(commandArgs(TRUE)[1]))
seconds <- system.time(nlme(y ~ SSfol(dose, t, lKe, lKa, lCl), d,
    fixed = lKe + lKa + lCl ~ 1, random = pdDiag(lKe + lKa + lCl ~ 1),
    start = c(-2, 0, -3), method = "ML"))
cat(seconds[["elapsed"]])
"""


def _by_nlme(x, y):
    """Its time in seconds, if R is installed."""
    if not shutil.which("Rscript"):
        return np.nan
    columns = np.broadcast_arrays(
        np.arange(len(y))[:, None], x["dose"][:, None], x["time"], y
    )
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        rows = np.reshape(columns, (4, -1)).T
        np.savetxt(file.name, rows, delimiter=",", header="id,dose,t,y", comments="")
        return float(subprocess.check_output(["Rscript", "-e", _NLME, file.name]))


def _by_ode(x, p):
    ke, ka, clearance = (jnp.exp(p[name]) for name in ("log_ke", "log_ka", "log_cl"))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, a, _: jnp.array([-ka * a[0], ka * a[0] - ke * a[1]])),
        diffrax.Tsit5(),
        t0=0.0,
        t1=x["time"][-1],
        dt0=0.1,
        y0=jnp.array([x["dose"], 0.0]),
        saveat=diffrax.SaveAt(ts=x["time"]),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        throw=False,
    )
    return solution.ys[:, 1] * ke / clearance


def _population(count, ode=False, method="laplace"):
    """The model, a function that fits it, and data."""
    path = Path(__file__).parents[2] / "examples/mixed_effects.py"
    example = runpy.run_path(str(path))
    model = _by_ode if ode else example["concentration"]
    p0 = {"log_ke": -2.0, "log_ka": 0.0, "log_cl": -3.0}
    options = {"random": dict.fromkeys(p0, 0.3), "method": method}
    fit = lambda x, y: optsolve.mixed_fit(model, x, y, p0, **options)
    return model, fit, *example["simulate"](count)


def _mixed_fit(count, ode=False, method="laplace"):
    _, fit, x, y = _population(count, ode, method)
    program = timing.compiled(fit, x, y)
    [seconds] = timing.fastest([program.run], 1 if ode else 3, 0)
    peer = _by_nlme(x, y) if count == 1_000 else np.nan
    timing.print_row(
        f"{count:,}{' with an ODE' * ode}, {method}",
        timing.milliseconds(seconds),
        f"{program.compile_seconds:.1f}",
        "" if np.isnan(peer) else timing.milliseconds(peer),
    )


def _mixed_fits():
    timing.print_header("Individuals", "`mixed_fit`, ms", "Compile, s", "nlme, ms")
    for count in (100, 1_000, 10_000):
        _mixed_fit(count)
    _mixed_fit(1_000, method="foce")
    _mixed_fit(200, ode=True, method="foce")


def _bootstrap(count=100, replicates=50):
    model, fit, x, y = _population(count)
    first = fit(x, y)

    def replicate(key):
        drawn = optsolve.simulate(model, x, first, key)
        return optsolve.mixed_fit(model, x, drawn, first, throw=False).success

    keys = jax.random.split(jax.random.key(0), replicates)
    programs = timing.compiled(jax.vmap(replicate), keys), timing.compiled(fit, x, y)
    runs = [program.run for program in programs]
    assert runs[0]().all()
    seconds = timing.fastest(runs, 2, 0) / [replicates, 1]
    timing.print_header("A replicate of a bootstrap, ms", "One fit, ms", "Ratio")
    timing.print_row(*map(timing.milliseconds, seconds), f"{np.divide(*seconds):.2f}")


def report():
    for table in (_errors, _profiles, _global_fits, _mixed_fits, _bootstrap):
        table()
        print()
