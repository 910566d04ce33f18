"""Functions from Moré, Garbow and Hillstrom, "Testing unconstrained optimization
software" (1981), each with its standard start. MINPACK is tested on the same ones."""

import jax.numpy as jnp
import numpy as np

N = 10
INDEX = np.arange(1.0, N + 1)
GRID = INDEX / (N + 1)


def rosenbrock(x):
    return jnp.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def powell_badly_scaled(x):
    return jnp.array([1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001])


def helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    radius = jnp.hypot(x[0], x[1])
    return jnp.array([10 * (x[2] - 10 * turns), 10 * (radius - 1), x[2]])


def powell_singular(x):
    a, b, c, d = x
    return jnp.array(
        [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]
    )


def brown_almost_linear(x):
    return jnp.append(x[:-1] + x.sum() - (N + 1), x.prod() - 1)


def _neighbours(x):
    padded = jnp.pad(x, 1)
    return padded[:-2], padded[2:]


def boundary_value(x):
    return 2 * x - sum(_neighbours(x)) + (x + GRID + 1) ** 3 / (2 * (N + 1) ** 2)


def integral_equation(x):
    green = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return x + green @ (x + GRID + 1) ** 3 / (2 * (N + 1))


def broyden_tridiagonal(x):
    before, after = _neighbours(x)
    return (3 - 2 * x) * x - before - 2 * after + 1


def broyden_banded(x):
    band = np.tri(N, k=1) - np.tri(N, k=-6) - np.eye(N)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


def brown_badly_scaled(x):
    return jnp.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(x):
    powers = jnp.array([x[1], x[1] ** 2, x[1] ** 3])
    return np.array([1.5, 2.25, 2.625]) - x[0] * (1 - powers)


def jennrich_sampson(x):
    return 2 + 2 * INDEX - jnp.exp(INDEX * x[0]) - jnp.exp(INDEX * x[1])


def wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return jnp.array([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def brown_dennis(x):
    t = np.arange(1, 21) / 5
    first, second = x[0] + t * x[1] - np.exp(t), x[2] + x[3] * np.sin(t) - np.cos(t)
    return first**2 + second**2


def penalty(x):
    return jnp.append(1e-5**0.5 * (x - 1), x @ x - 0.25)


SYSTEMS = {
    rosenbrock: [-1.2, 1],
    powell_badly_scaled: [0, 1],
    helical_valley: [-1, 0, 0],
    powell_singular: [3, -1, 0, 1],
    brown_almost_linear: np.full(N, 0.5),
    boundary_value: GRID * (GRID - 1),
    integral_equation: GRID * (GRID - 1),
    broyden_tridiagonal: -np.ones(N),
    broyden_banded: -np.ones(N),
}
# With the least sum of squares, as published.
MINIMA = {
    brown_badly_scaled: ([1, 1], 0),
    beale: ([1, 1], 0),
    jennrich_sampson: ([0.3, 0.4], 124.362),
    wood: ([-3, -1, -3, -1], 0),
    brown_dennis: ([25, 5, -5, -1], 85822.2),
    penalty: (INDEX, 7.08765e-5),
}
