"""Large problems. Each runs in a process of its own, so that its peak memory shows.

Memory and cores are read and set the Linux way.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import optsolve
from tests.benchmarks import timing
from tests.benchmarks.workloads import curve_fits


def bratu(side=256, strength=5.0):
    """Ours and a Newton loop over SciPy's `spsolve`, to the same tolerance."""
    step = 1 / (side + 1)

    def residual(u, strength):
        p = jnp.pad(u, 1)
        around = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
        return around - 4 * u + step**2 * strength * jnp.exp(u)

    def ours(strength):
        start, solver = jnp.zeros((side, side)), optsolve.Newton(1e-8, 1e-8)
        sparse = optsolve.Sparse()
        return optsolve.root_find(
            residual, solver, start, strength, jacobian=sparse
        ).value

    line = scipy.sparse.diags_array(
        [1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(side, side)
    )
    laplacian = scipy.sparse.kronsum(line, line, "csc")

    def by_hand():
        u, change = np.zeros(side**2), np.inf
        while np.abs(change).max() > 1e-8:
            source = step**2 * strength * np.exp(u)
            jacobian = laplacian + scipy.sparse.diags_array(source)
            change = scipy.sparse.linalg.spsolve(
                jacobian.tocsc(), laplacian @ u + source
            )
            u -= change
        return u.reshape(side, side)

    run = timing.compiled(ours, strength).run
    np.testing.assert_allclose(run(), by_hand(), atol=1e-7)
    return list(timing.fastest([run, by_hand]))


def _chain(y, load, xp=jnp):
    return 3 * y - xp.roll(y, 1) - xp.roll(y, -1) + y * y * y - load


def _by_scipy(load):
    """The gradient of the sum of the root, by the implicit function theorem."""
    size = len(load)
    y = scipy.optimize.newton_krylov(
        lambda y: _chain(y, load, np), 0 * load, f_tol=1e-8
    )
    slope = 3 + 3 * y * y
    product = lambda v: slope * v - np.roll(v, 1) - np.roll(v, -1)
    jacobian = scipy.sparse.linalg.LinearOperator((size, size), product, dtype=float)
    return scipy.sparse.linalg.gmres(jacobian, np.ones(size), rtol=1e-8)[0]


def matrix_free(size=1_000_000, contender=0):
    """The seconds and the gradient's mean, by us (0), SciPy (1) or Optimistix (2)."""
    load, gmres = np.random.default_rng(0).uniform(0, 2, size), lx.GMRES(1e-8, 1e-8)
    library = optimistix if contender == 2 else optsolve

    def total(load):
        solver, start = library.Newton(1e-8, 1e-8, linear_solver=gmres), jnp.zeros(size)
        adjoint = library.ImplicitAdjoint(gmres)
        return library.root_find(
            _chain, solver, start, load, adjoint=adjoint
        ).value.sum()

    run, means = lambda: _by_scipy(load), []
    if contender != 1:
        run = timing.compiled(jax.grad(total), jnp.asarray(load)).run
    return [timing.elapsed(lambda: means.append(float(run().mean()))), *means]


def population(*sizes):
    workload = curve_fits(100_000)
    mapped = lambda fit: lambda observed: optsolve.batch_map(fit, observed)
    program = workload.program(optsolve, mapped)
    batches = [jnp.asarray(np.resize(workload.inputs, (size, 16))) for size in sizes]
    return list(timing.fastest([partial(program, x) for x in batches], rounds=4))


def apart(name, *args, devices=1, cores=None):
    """The seconds that a function of this file reports, and its peak memory in GB."""
    pinned = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    done = subprocess.run(
        [*pinned, sys.executable, "-m", __name__, name, *map(str, args)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_ENABLE_X64": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def report():
    timing.print_header("Problem", "Time, s", "Compared with", "Peak memory, GB")

    def row(problem, seconds, comparison, memory):
        timing.print_row(problem, f"{seconds:.2f}", comparison, f"{memory:.2f}")

    ours, by_hand, memory = apart("bratu")
    versus = f"{by_hand / ours:.1f}x as fast as Newton over `spsolve`"
    row("Bratu on 256 x 256, `Sparse()`", ours, versus, memory)
    runs = [apart("matrix_free", 1_000_000, contender) for contender in range(3)]
    (ours, by_scipy, peer), means, (memory, *_) = zip(*runs, strict=True)
    np.testing.assert_allclose(means, means[0], 1e-6)
    versus = f"{by_scipy / ours:.1f}x as fast as SciPy, {peer / ours:.1f}x Optimistix"
    row("A matrix-free root of size 1,000,000 and its gradient", ours, versus, memory)
    tenth, whole, memory = apart("population", 100_000, 1_000_000)
    versus = f"{whole / tenth:.1f}x the time of 100,000"
    row("1,000,000 curve fits by `batch_map`", whole, versus, memory)
    cores = sorted(os.sched_getaffinity(0))
    on = lambda n: apart("population", 200_000, devices=n, cores=cores[:n])
    rounds = [[on(1), on(2)] for _ in range(3)]  # in turns, as `timing.fastest` does
    (alone, _), (shared, memory) = np.min(rounds, axis=0)
    versus = f"{alone / shared:.1f}x as fast as one device on one core"
    row("200,000 curve fits on 2 CPU devices", shared, versus, memory)


if __name__ == "__main__":
    seconds = globals()[sys.argv[1]](*map(int, sys.argv[2:]))
    # `getrusage` would report the parent's peak if that were higher.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([*seconds, int(peak[1]) * 1024e-9]))
