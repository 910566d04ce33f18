"""Structured linear solves: how their cost grows, and a band beside SciPy's."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.linalg

import optsolve
from tests.benchmarks import timing

# How to build each operator, and the shapes of its parts for `n` unknowns.
OPERATORS = {
    "`Banded`, 5 diagonals a side": (
        lambda x: optsolve.Banded(x.at[5].add(8), 5, 5),
        lambda n: [(11, n)],
    ),
    "`BlockDiagonal`, 4 x 4": (
        lambda x: optsolve.BlockDiagonal(x + 6 * np.eye(4)[None]),
        lambda n: [(n // 4, 4, 4)],
    ),
    "`BlockTridiagonal`, 4 x 4": (
        lambda a, b, c: optsolve.BlockTridiagonal(a, b + 9 * np.eye(4)[None], c),
        lambda n: [(n // 4 - 1, 4, 4), (n // 4, 4, 4), (n // 4 - 1, 4, 4)],
    ),
    "`LowRankUpdate`, rank 20": (
        lambda d, u: optsolve.LowRankUpdate(lx.DiagonalLinearOperator(1 + d**2), u),
        lambda n: [(n,), (n, 20)],
    ),
}


def normal(shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape))


def gaussian_gradient(make, shapes, size):
    """The program for a solve, a determinant and their gradient, and its bytes."""

    def density(parts, y):
        operator = make(*parts)
        solution = optsolve.linear_solve(operator, y, throw=False)
        return y @ solution.value + optsolve.slogdet(operator, state=solution.state)[1]

    inputs = [normal(shape) for shape in shapes(size)], normal((size,))
    program = jax.jit(jax.value_and_grad(density)).lower(*inputs).compile()
    assert np.isfinite(program(*inputs)[0])
    used = program.memory_analysis()
    memory = used.temp_size_in_bytes + used.argument_size_in_bytes
    return lambda: program(*inputs), memory + used.output_size_in_bytes


def growth(size=100_000):
    timing.print_header(
        "Operator", f"{size:,} unknowns, ms", "10x: time", "10x: memory"
    )
    for name, case in OPERATORS.items():
        programs = [gaussian_gradient(*case, n) for n in (size, 10 * size)]
        runs, (small, large) = zip(*programs, strict=True)
        short, long = timing.fastest(runs, seconds=1)
        ratios = f"{long / short:.1f}x", f"{large / small:.1f}x"
        timing.print_row(name, timing.milliseconds(short), *ratios)


def beside_scipy():
    timing.print_header("Banded systems", "Diagonals a side", "Ours, ms", "SciPy, ms")
    for count, size, side in (1, 100_000, 2), (1, 100_000, 5), (1_000, 200, 5):
        bands, vectors = normal((count, 2 * side + 1, size)), normal((count, size))
        on_host = list(zip(np.asarray(bands), np.asarray(vectors), strict=True))

        def solve(diagonals, vector, side=side):
            operator = optsolve.Banded(diagonals, side, side)
            return optsolve.linear_solve(operator, vector, throw=False).value

        def loop(side=side, on_host=on_host):
            return [scipy.linalg.solve_banded((side, side), *x) for x in on_host]

        inputs = (bands, vectors) if count > 1 else (bands[0], vectors[0])
        ours = timing.compiled(jax.vmap(solve) if count > 1 else solve, *inputs).run
        np.testing.assert_allclose(ours().reshape(count, size), loop(), 1e-5, 1e-8)
        times = map(timing.milliseconds, timing.fastest([ours, loop], seconds=1))
        timing.print_row(f"{count:,} of size {size:,}", str(side), *times)


def report():
    beside_scipy()
    print()
    growth()
