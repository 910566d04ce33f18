"""Seeded problems built around a chosen KKT point, so the answer needs no solver."""

import jax
import numpy as np

N, EQUAL, UNEQUAL = 6, 2, 9


def known_program(rng, rank=N, degenerate=False, units=False):
    """The data, the minimiser and the multipliers."""
    factor = rng.normal(size=(rank, N))
    P = factor.T @ factor + 0.1 * np.eye(N) * (rank == N)
    A, G, x = (rng.normal(size=s) for s in [(EQUAL, N), (UNEQUAL, N), N])
    # One bound is active. Without curvature only a vertex is a unique minimum.
    most = N - EQUAL - 1
    active = rng.permutation(UNEQUAL) < (rng.integers(most + 1) if rank == N else most)
    for_b, for_h = rng.normal(size=EQUAL), -rng.uniform(0.1, 2, UNEQUAL) * active
    slack, first = rng.uniform(0.1, 2, UNEQUAL) * ~active, np.arange(N) == 0
    if degenerate:
        slack *= rng.random(UNEQUAL) < 0.4
        A[1] = 2 * A[0] if rank == N else A[1]
    q = A.T @ for_b + G.T @ for_h - P @ x + first
    data = P, q, A, A @ x, G, G @ x + slack, x - 1.0 * ~first, np.full(N, np.inf)
    if not units:
        return data, x, (for_b, for_h)
    s, a, g, c = (10 ** rng.uniform(-5, 5, size) for size in (N, EQUAL, UNEQUAL, None))
    scales = c * np.outer(s, s), c * s, np.outer(a, s), a, np.outer(g, s), g, 1 / s, 1
    scaled = tuple(map(np.multiply, data, scales))
    return scaled, x / s, (c * for_b / a, c * for_h / g)


def batch(make, seed=0, lanes=64):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda *xs: np.stack(xs), *(make(rng) for _ in range(lanes)))


def objective(xp, y, weights, tilt):
    return xp.sum(weights * xp.exp(y) + y**2 / 2 + tilt * y)


def limited(xp, y, centre):
    return xp.stack([y.sum(), xp.sum((y - centre) ** 2), xp.sum(y**4)])


def known_minima(seed=0, lanes=64):
    """Data for `objective` and `limited`, the minima in `y >= 0`, and multipliers."""
    rng = np.random.default_rng(seed)
    on_bound = (rng.random((lanes, N)) < 0.4) & (np.arange(N) == 0)
    y = rng.uniform(0.2, 1.5, (lanes, N)) * ~on_bound
    weights, centre = rng.uniform(0.2, 2, (lanes, N)), rng.normal(size=(lanes, N))
    active = (rng.random((lanes, 3)) < 0.6) | (np.arange(3) == 0)
    margin = rng.uniform(0.1, 2, (lanes, 3))
    normals = np.stack([np.ones_like(y), 2 * (y - centre), 4 * y**3], 1)
    push = np.einsum("ki,kij->kj", margin * active, normals) - on_bound
    values = np.stack([y.sum(1), ((y - centre) ** 2).sum(1), (y**4).sum(1)], 1)
    upper = values + margin * ~active
    lower = np.where(np.arange(3) == 0, upper, -np.inf)
    data = weights, -weights * np.exp(y) - y - push, centre, lower, upper
    return list(data), y, -margin * active
