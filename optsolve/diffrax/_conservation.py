"""The linear quantities that a vector field conserves, for a steady state's derivative.

If `L f(y) = 0` everywhere, the Jacobian is singular, and `L y = L y0` says which of
many equilibria is reached. Subtracting `L (y - y0)` from the rates, in the directions
that they never take, isolates that one, and makes it a function of `y0`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from optsolve._linear.qr import rank_tolerance
from optsolve._linear.vectors import (
    Matrix,
    Vector,
    divide,
    epsilon,
    largest,
    matmul,
    matvec,
    norm,
)


def _laws(samples: Float[Array, "n k"]) -> tuple[Matrix, Matrix]:
    """`L`, padded with zero rows, and the directions that `samples` never take.

    With `U^T samples V = [[B, *], [C, *]]` and `B` regular, `L = [-C B^-1, I] U^T`. `U`
    and `V` are held constant, which changes no derivative while the rank stays.
    """
    fixed = lax.stop_gradient(samples)
    left, values, right = jnp.linalg.svd(fixed, full_matrices=False)
    null = values <= rank_tolerance(samples.shape[1], samples.dtype) * values[0]
    turned = matmul(matmul(left.T, samples), right.T)
    identity = jnp.eye(len(values), dtype=samples.dtype)
    regular = jnp.where(null[:, None] | null[None], identity, turned)
    coupling = jnp.where(null[:, None] & ~null[None], turned, 0)
    laws = (
        jnp.where(null[:, None], identity, 0)
        - jnp.linalg.solve(regular.T, coupling.T).T
    )
    return matmul(laws, left.T), left


def restoring_rates(
    rates: Callable[[Vector], Vector], y0: Vector, steady: Vector
) -> Callable[[Vector], Vector]:
    """What to add to `rates`. It is zero in value, and only has derivatives."""
    size = lax.stop_gradient(jnp.maximum(jnp.abs(y0), jnp.abs(steady)))
    size = jnp.where(size > 0, size, jnp.where(largest(size) > 0, largest(size), 1))
    # Upwards only, since amounts are seldom allowed to be negative.
    offsets = np.random.default_rng(0).uniform(0, 0.5, (2 * len(y0) + 2, len(y0)))
    samples = jax.vmap(rates)(steady[None] + offsets.astype(y0.dtype) * size[None]).T
    finite = jnp.isfinite(samples).all()
    samples = jnp.where(finite, samples, 0)
    speeds = norm(samples)
    speeds = jnp.where(speeds > 0, speeds, size)
    laws, directions = _laws(samples / speeds[:, None])
    laws = laws / speeds[None]
    laws = divide(laws, lax.stop_gradient(matvec(jnp.abs(laws), size))[:, None])
    # What held near the end may not have held all the way.
    held = finite & (largest(matvec(laws, steady - y0)) <= epsilon(y0.dtype) ** (1 / 3))

    def restoring(y: Vector) -> Vector:
        pull = -speeds * matvec(directions, matvec(laws, y - y0))
        return jnp.where(held, pull - lax.stop_gradient(pull), 0)

    return restoring
