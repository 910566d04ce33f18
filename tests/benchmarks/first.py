"""The wait for a first answer, and stiff steppers."""

import importlib.util
import multiprocessing
import os
from functools import cache, partial
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import optsolve
from optsolve.diffrax import Rosenbrock
from tests.benchmarks import timing

T = np.linspace(0.25, 6, 12)
Y = np.random.default_rng(0).normal(3 * np.exp(-T), 0.3, (100, 12))
Y *= np.random.default_rng(1).lognormal(0, 0.3, (100, 1))
LONG_T = np.linspace(0.25, 6, 1_000_000)
LONG_Y = np.random.default_rng(0).normal(3 * np.exp(-LONG_T), 0.3)


@cache
def _stated(f):
    """Once for each model, so that a peer which keys on the object reuses its work."""
    return SimpleNamespace(
        equations=lambda y, _: y**3 + f(T[:3], y) - 2,
        misfit=lambda p, data: f(data[0], p) - data[1],
        as_in_scipy=lambda t, a, b: f(t, (a, b)),
    )


def _root(library, f):
    solver = library.Newton(1e-8, 1e-8)
    return library.root_find(_stated(f).equations, solver, jnp.ones(3)).value


def _curve(t, y, library, f):
    if library is optsolve:
        return optsolve.curve_fit(f, t, y, np.ones(2)).value
    if library.__name__ == "nlsq":
        value, _ = library.curve_fit(_stated(f).as_in_scipy, t, y, np.ones(2))
        return value
    solver = library.LevenbergMarquardt(1e-8, 1e-8)
    return library.least_squares(_stated(f).misfit, solver, jnp.ones(2), (t, y)).value


def _mixed(_, f):
    return optsolve.mixed_fit(f, T, Y, [1.0, 1.0], random=[0.3, None]).value


JOBS = {
    "A root": (_root, ["optimistix"]),
    "A curve fit": (partial(_curve, T, Y[0]), ["optimistix", "nlsq"]),
    "One of a million points": (partial(_curve, LONG_T, LONG_Y), ["nlsq"]),
    "`mixed_fit` of 100": (_mixed, []),
}


def _waits(name, library):
    jax.config.update("jax_enable_x64", True)
    job = partial(JOBS[name][0], importlib.import_module(library))
    decay = lambda t, p: p[0] * jnp.exp(-p[1] * t) + 0.001
    constant = lambda t, p: p[0] * jnp.exp(-p[1] * t) + 0.002
    term = lambda t, p: decay(t, p) + 0.001 * jnp.sin(t * p[1])
    return [timing.elapsed(partial(job, f)) for f in (decay, decay, constant, term)]


def _first_answers():
    edits = "With a new constant, s", "With a new term, s"
    timing.print_header("Plain call", "Library", "First, s", "Again, s", *edits)
    for name, (_, peers) in JOBS.items():
        for library in filter(importlib.util.find_spec, ["optsolve", *peers]):
            # A new home, since NLSQ keeps its programs there.
            with (
                TemporaryDirectory() as home,
                mock.patch.dict(os.environ, HOME=home),
                multiprocessing.get_context("spawn").Pool(1) as pool,
            ):
                waits = pool.apply(_waits, (name, library))
            timing.print_row(name, library, *(f"{x:.2g}" for x in waits))


def parent_and_metabolite(ts, p):
    absorbed, converted, cleared, volume = jnp.exp(p)
    flows = lambda y: (absorbed * y[0], converted * y[1], cleared * y[2])
    field = lambda t, y, _: -jnp.diff(jnp.array([0, *flows(y)]))
    amounts = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0,
        t1=ts[-1],
        dt0=0.1,
        y0=jnp.array([100.0, 0, 0]),
        saveat=diffrax.SaveAt(ts=ts),
        stepsize_controller=diffrax.PIDController(1e-7, 1e-7),
        throw=False,
    ).ys
    return {"parent": amounts[:, 1] / volume, "metabolite": amounts[:, 2] / volume}


def ode_population():
    random, typical = np.random.default_rng(0), np.array([0.5, -1, -2, 2])
    own = random.normal(typical, 0.25, (30, 4))
    exact = jax.vmap(parent_and_metabolite, (None, 0))(2 * T, own)
    y = {name: random.normal(x, 0.2) for name, x in exact.items()}
    return parent_and_metabolite, 2 * T, y, typical + 0.3


def _population_with_an_ode():
    model, ts, _, p0 = problem = ode_population()
    jacobian = timing.compiled(jax.jacrev(lambda p: model(ts, p)), p0).compile_seconds
    timing.print_header("Method", "First, s", "Again, s", "The Jacobian compiles in, s")
    for method in "foce", "laplace":
        jax.clear_caches()
        fit = partial(optsolve.mixed_fit, *problem, random=0.3 + 0 * p0, method=method)
        waits = timing.elapsed(fit), timing.elapsed(fit), jacobian
        timing.print_row(method, *(f"{x:.1f}" for x in waits))


def _robertson(t, y, k):
    slow, fast = k[0] * y[0] - k[1] * y[1] * y[2], k[2] * y[1] ** 2
    return jnp.array([-slow, slow - fast, fast])


def _with_jacobian(stepper, tolerance):
    def solve(k):
        ys = diffrax.diffeqsolve(
            diffrax.ODETerm(_robertson),
            stepper,
            t0=0,
            t1=1e4,
            dt0=1e-6,
            y0=jnp.array([1.0, 0, 0]),
            args=k,
            saveat=diffrax.SaveAt(ts=np.logspace(-2, 4, 13)),
            stepsize_controller=diffrax.PIDController(tolerance, 1e-4 * tolerance),
            adjoint=diffrax.ForwardMode(),
            max_steps=100_000,
        ).ys
        return ys, ys

    return timing.compiled(jax.jacfwd(solve, has_aux=True), np.array([0.04, 1e4, 3e7]))


def _steppers():
    exact = _with_jacobian(diffrax.Kvaerno5(), 1e-11).run()[1]
    timing.print_header("Stepper", "ms", "Compile, s", "Largest relative error")
    for stepper in Rosenbrock(), diffrax.Kvaerno5():
        program = _with_jacobian(stepper, 1e-7)
        timing.print_row(
            f"`{type(stepper).__name__}`",
            timing.milliseconds(*timing.fastest([program.run])),
            f"{program.compile_seconds:.1f}",
            f"{np.abs(program.run()[1] / exact - 1).max():.0e}",
        )


def report():
    for table in (_first_answers, _population_with_an_ode, _steppers):
        table()
        print()
