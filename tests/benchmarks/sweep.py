"""Looking for sizes at which the schedule or a kernel is the wrong one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import optsolve
from tests.benchmarks import timing


def tolerance():
    return 1e-8 if jax.config.jax_enable_x64 else 1e-4


def each_target(entry, solver, fn, start, targets):
    def program(library):
        method = getattr(library, solver)(tolerance(), tolerance())
        solve = partial(getattr(library, entry), fn, method, start, throw=False)
        return jax.vmap(lambda target: timing.answer_of(library, solve(target)))

    return program, jnp.asarray(targets)


def regression(unknowns, observations, batch):
    random = np.random.default_rng(0)
    design = random.normal(0, unknowns**-0.5, (observations, unknowns))
    signal = np.tanh(random.normal(0, 0.5, (batch, unknowns)) @ design.T)
    design = jnp.asarray(design)
    misfit = lambda p, y: jnp.tanh(design @ p) - y
    return misfit, jnp.zeros(unknowns), random.normal(signal, 0.02)


def fit(*sizes):
    return each_target("least_squares", "LevenbergMarquardt", *regression(*sizes))


def costly_fit(unknowns, observations, batch):
    """Each evaluation takes 10 steps of a recurrence for each observation."""
    random = np.random.default_rng(0)
    inputs = jnp.asarray(random.normal(0, 0.5, (observations, 10, unknowns)))

    def response(p):
        step = lambda x, drive: (0.7 * jnp.sin(x) + jnp.tanh(drive @ p), None)
        sample = lambda x, drives: (jax.lax.scan(step, x, drives)[0],) * 2
        return jax.lax.scan(sample, jnp.zeros(()), inputs)[1]

    signal = jax.vmap(response)(jnp.asarray(random.normal(0, 0.3, (batch, unknowns))))
    problem = lambda p, y: response(p) - y, jnp.zeros(unknowns)
    targets = random.normal(signal, 0.02)
    return each_target("least_squares", "LevenbergMarquardt", *problem, targets)


def minimum(*sizes):
    misfit, start, targets = regression(*sizes)
    cost = lambda p, y: jnp.square(misfit(p, y)).sum() + 0.1 * p @ p
    return each_target("minimise", "BFGS", cost, start, targets)


def root(unknowns, _, batch):
    random = np.random.default_rng(0)
    coupling = jnp.asarray(random.normal(0, 0.5 / unknowns**0.5, (unknowns, unknowns)))
    fn = lambda y, target: y + 0.1 * y**3 - jnp.tanh(coupling @ y) - target
    targets = random.normal(size=(batch, unknowns))
    return each_target("root_find", "Newton", fn, jnp.zeros(unknowns), targets)


def layer(unknowns, _, batch):
    """An equilibrium layer, whose lanes share one large matrix."""
    random = np.random.default_rng(0)
    weights = jnp.asarray(random.normal(0, 0.5 / unknowns**0.5, (unknowns, unknowns)))
    fn = lambda z, x: jnp.tanh(weights @ z + x)
    inputs = random.normal(size=(batch, unknowns))
    return each_target(
        "fixed_point", "FixedPointIteration", fn, jnp.zeros(unknowns), inputs
    )


# The family, then the numbers of unknowns, observations and problems.
POINTS = [
    (fit, 1, 5, 1_000_000),
    (fit, 3, 16, 10),
    (fit, 3, 5_000, 30),
    (fit, 8, 64, 1_000),
    (fit, 16, 200, 100),
    (fit, 200, 1_000, 10),
    (costly_fit, 4, 20, 300),
    (root, 1, 1, 1_000_000),
    (root, 3, 3, 30_000),
    (root, 8, 8, 1_000),
    (root, 16, 16, 1_000),
    (root, 48, 48, 100),
    (root, 200, 200, 10),
    (minimum, 2, 8, 10_000),
    (minimum, 32, 200, 100),
    (minimum, 128, 1_000, 10),
    (layer, 2, 2, 100_000),
    (layer, 16, 16, 3_000),
    (layer, 200, 200, 10),
    (layer, 200, 200, 256),
]


def speed_up(family, *sizes):
    program, inputs = family(*sizes)
    runs = [timing.compiled(program(lib), inputs).run for lib in (optsolve, optimistix)]
    ours, peer = timing.fastest(runs, seconds=1.0)
    close = 100 * tolerance()
    agreeing = timing.share_agreeing(runs[0](), runs[1](), close, close)
    return f"{peer / ours:.1f}x" + (
        "" if agreeing > 0.99 else f" ({agreeing:.0%} agree)"
    )


def report():
    timing.print_header("Problem", "Unknowns", "Outputs", "Batch", "float64", "float32")
    for family, *sizes in POINTS:
        ratios = []
        for wide in (True, False):
            with jax.enable_x64(wide):
                ratios.append(speed_up(family, *sizes))
        timing.print_row(family.__name__, *(f"{n:,}" for n in sizes), *ratios)
