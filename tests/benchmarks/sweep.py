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


def _scalar_root(function, start, low, high):
    def family(_, __, batch):
        targets = np.random.default_rng(0).uniform(low, high, batch)
        fn = lambda y, target: function(y) - target
        return each_target("root_find", "Newton", fn, jnp.full(1, start), targets)

    return family


def _with_gradient(solve):
    """Of the sum of squares of what `solve` gives, which stands as the answer."""

    def loss(x):
        value, solved = solve(x)
        return jnp.square(value).sum(), solved.all()

    return jax.grad(loss, has_aux=True)


def inversion(_, units, batch):
    """Bracketed inverses of a monotone layer, and the gradient in its weights."""
    random = np.random.default_rng(0)
    targets, shifts = (jnp.asarray(random.normal(size=n)) for n in (batch, units))

    def program(library):
        method = library.Bisection(tolerance(), tolerance())
        given = {"options": {"lower": -20.0, "upper": 20.0}, "throw": False}

        def invert(weights, target):
            fn = lambda y, _: y + jnp.tanh(y * weights + shifts).mean() - target
            solution = library.root_find(fn, method, jnp.zeros(()), **given)
            return timing.answer_of(library, solution)

        return _with_gradient(lambda w: jax.vmap(invert, (None, 0))(w, targets))

    return program, jnp.asarray(random.uniform(0.5, 2, units))


def implicit_steps(unknowns, _, steps):
    """Backward Euler for reaction and diffusion, and the gradient in the start."""
    field = lambda y: jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1) + y - y**3
    fn = lambda y, last: y - last - 0.01 * field(y)

    def program(library):
        method = library.Newton(tolerance(), tolerance())

        def step(y, _):
            solution = library.root_find(fn, method, y, y, throw=False)
            return solution.value, timing.answer_of(library, solution)

        return _with_gradient(lambda y: jax.lax.scan(step, y, length=steps)[1])

    return program, jnp.asarray(np.random.default_rng(0).uniform(0.1, 0.5, unknowns))


FAMILIES = {
    f.__name__: f
    for f in (fit, costly_fit, minimum, root, layer, inversion, implicit_steps)
} | {
    "logarithm": _scalar_root(lambda y: y + jnp.log(y), 1.0, 0, 10),
    "erf": _scalar_root(jax.scipy.special.erf, 0.0, -0.99, 0.99),
    "sine": _scalar_root(lambda y: y - 0.5 * jnp.sin(y), 1.0, 0.1, 3),
}
# The family, then the numbers of unknowns, observations and problems.
POINTS = [
    ("fit", 1, 5, 1_000_000),
    ("fit", 3, 16, 10),
    ("fit", 3, 5_000, 30),
    ("fit", 8, 64, 1_000),
    ("fit", 16, 200, 100),
    ("fit", 200, 1_000, 10),
    ("costly_fit", 4, 20, 300),
    ("root", 1, 1, 1_000_000),
    ("logarithm", 1, 1, 100_000),
    ("erf", 1, 1, 100_000),
    ("sine", 1, 1, 100_000),
    ("inversion", 1, 16, 1_024),
    ("implicit_steps", 1, 1, 1_000),
    ("implicit_steps", 32, 32, 1_000),
    ("root", 3, 3, 30_000),
    ("root", 8, 8, 1_000),
    ("root", 16, 16, 1_000),
    ("root", 48, 48, 100),
    ("root", 200, 200, 10),
    ("minimum", 2, 8, 10_000),
    ("minimum", 32, 200, 100),
    ("minimum", 128, 1_000, 10),
    ("layer", 2, 2, 100_000),
    ("layer", 16, 16, 3_000),
    ("layer", 200, 200, 10),
    ("layer", 200, 200, 256),
]


def speed_up(family, *sizes):
    program, inputs = FAMILIES[family](*sizes)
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
        timing.print_row(family, *(f"{n:,}" for n in sizes), *ratios)
