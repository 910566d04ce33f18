"""The wait for a first answer, and stiff steppers."""

import time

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
JOBS = {
    "`root_find`": lambda f: optsolve.root_find(
        lambda y, _: y**3 + f(T[:3], y) - 2, optsolve.Newton(), np.ones(3)
    ),
    "`curve_fit`": lambda f: optsolve.curve_fit(f, T, Y[0], np.ones(2)),
    "`mixed_fit` of 100": lambda f: optsolve.mixed_fit(
        f, T, Y, [1.0, 1.0], random=[0.3, None]
    ),
}


def _first_answers():
    decay = lambda t, p: p[0] * jnp.exp(-p[1] * t)
    edited = lambda t, p: decay(t, p) + 0.001 * jnp.sin(t * p[1])
    timing.print_header("Plain call", "First, s", "Again, s", "With a new term, s")
    for name, job in JOBS.items():
        jax.clear_caches()
        waits = []
        for model in decay, decay, edited:
            start = time.perf_counter()
            jax.block_until_ready(job(model))
            waits.append(f"{time.perf_counter() - start:.2g}")
        timing.print_row(name, *waits)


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
    for table in (_first_answers, _steppers):
        table()
        print()
