"""The directions in which a fit can move without leaving its active constraints."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from optsolve._linear.vectors import Matrix, Vector
from optsolve._problem.problem import Problem, jacobian_rows
from optsolve._programmes.basis import spanning
from optsolve._programmes.program import Program
from optsolve._programmes.scaling import equilibrate

# An unknown on a bound is eliminated only if the others matter this much less.
_LAST_RESORT = 2.0**-10


def _null_space(
    normals: Float[Array, "m n"],
    held: Bool[Array, " m"],
    y: Vector,
    on_bound: Bool[Array, " n"],
) -> Matrix:
    """Rows that span the null space of the `held` normals, and rows of zeros.

    Each independent normal eliminates one unknown. Row `k` moves unknown `k` by one,
    and the eliminated ones to make up for it.
    """
    normals = jnp.where(held[:, None], normals, 0)
    identity = jnp.eye(len(y), dtype=y.dtype)
    none, size = jnp.zeros(len(held), y.dtype), jnp.where(y == 0, 1, jnp.abs(y))
    program = Program.exact(0 * identity, 0 * size, normals, none, none, boxed=False)
    scaled, scales = equilibrate(*lax.stop_gradient((program, size)))
    basis = spanning(
        jnp.where(on_bound[None], _LAST_RESORT, 1) * scaled.rows, held.astype(y.dtype)
    )
    # The choice of pivots has no derivative. The inverse that it leads to does.
    rows = scales.rows[:, None] * normals * scales.columns[None]
    square = jnp.where(basis.active[:, None], basis.take(rows), identity)
    inverse = jnp.linalg.inv(square).T
    directions = inverse * scales.columns[None] / scales.columns[:, None]
    return jnp.where(basis.active[:, None], 0, directions)


def free_directions(
    problem: Problem,
    y: Vector,
    values: Callable[[Vector], list[Array]],
    multipliers: PyTree,
) -> Matrix:
    """`values` gives those of the constraints. A frozen unknown counts as one more."""
    constraints, box = problem.constraints, problem.box
    assert constraints is not None
    normals = jacobian_rows(lambda y: values(y)[0], y)[1].T
    held = constraints.layout.flatten(multipliers) != 0
    held |= constraints.lower == constraints.upper
    frozen = on_bound = jnp.zeros(len(y), bool)
    if box is not None:
        frozen, on_bound = box.frozen, (y == box.lower) | (y == box.upper)
    pins = np.eye(len(y), dtype=y.dtype)
    normals = jnp.concatenate([pins, jnp.where(frozen[None], 0, normals)])
    return _null_space(normals, jnp.append(frozen, held), y, on_bound)
