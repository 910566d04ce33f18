"""One cycle of right-preconditioned GMRES (Saad, 2003, sections 6.5 and 9.3).

Lineax's runs every cycle to its full length, against the whole basis at each step. This
one stops at its goal and reads only the vectors that exist: `matrix_free` in
tests/benchmarks/scale.py compares them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact, Int

from optsolve._batching.control import any_lane, while_loop
from optsolve._linear.iterative import Cycle, Equations, Values, inner, length
from optsolve._linear.vectors import Flag, Scalar, count, divide, entry, epsilon, matvec

# A cycle that only confirms an answer must still find most of the error that is left.
_LEAST_GAIN = 0.1


class _Arnoldi(NamedTuple):
    """`A M V = V H`, with the Hessenberg matrix held as `rotation @ H = R`."""

    basis: Inexact[Array, "restart n"]  # the rows from `size` on are not yet written
    following: Values  # the next row
    rotation: Inexact[Array, "restart+1 restart+1"]
    columns: Inexact[Array, "restart restart+1"]  # of `R`; zero once a lane has ended
    left: Scalar  # the share of the residual's length that remains
    size: Int[Array, ""]  # the same in all lanes, so that no index is batched
    going: Flag


def _with_row(rows: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0)


def _per_lane(constant: Array, lane: Values) -> Array:
    """`constant`, typed as batched, which on a mesh it must be to take a lane's row."""
    return jnp.where(lane[0] == 0, constant, constant)


def _orthogonalise(basis: Array, size: Array, vector: Values) -> tuple[Values, Array]:
    """Modified Gram-Schmidt, with which GMRES is backward stable in a single pass."""

    def project_out(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, weights = carry
        weight = inner(entry(basis, k), vector)
        return vector - weight * entry(basis, k), _with_row(weights, weight, k)

    weights = _per_lane(jnp.zeros(len(basis) + 1, vector.dtype), vector)
    return lax.fori_loop(count(), size, project_out, (vector, weights))


def _extend(equations: Equations, goal: Scalar, state: _Arnoldi) -> _Arnoldi:
    k, dtype = state.size, state.basis.dtype
    basis = _with_row(state.basis, state.following, k)
    image = equations.multiply(equations.precondition(state.following))
    image, column = _orthogonalise(basis, k + 1, image)
    column, below = matvec(state.rotation, column), length(image)
    diagonal = jnp.hypot(jnp.abs(entry(column, k)), below)
    # If the image lies among the earlier ones, the operator is singular on this space.
    taken = state.going & ~(diagonal <= epsilon(dtype) * length(column))
    # The Givens rotation that clears the entry below the diagonal.
    cos = entry(column, k) / diagonal.astype(dtype)
    sin = (below / diagonal).astype(dtype)
    upper, lower = entry(state.rotation, k), entry(state.rotation, k + 1)
    rotation = _with_row(state.rotation, cos.conj() * upper + sin * lower, k)
    rotation = _with_row(rotation, cos * lower - sin * upper, k + 1)
    left = jnp.where(taken, state.left * sin.real, state.left)
    column = jnp.where(taken, _with_row(column, diagonal.astype(dtype), k), 0)
    return _Arnoldi(
        basis,
        image * divide(1, below).astype(dtype),
        jnp.where(taken, rotation, state.rotation),
        _with_row(state.columns, column, k),
        left,
        k + 1,
        taken & (left > goal),
    )


def _combination(state: _Arnoldi) -> Values:
    """`V R^-1 Q^H e_1`, by back substitution."""

    def add(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (total, rest), k = carry, state.size - 1 - done
        column = entry(state.columns, k)
        weight = divide(entry(rest, k), entry(column, k))
        term = jnp.where(weight == 0, 0, weight * entry(state.basis, k))
        return total + term, rest - weight * column

    start = jnp.zeros_like(state.following), state.rotation[:, 0]
    return lax.fori_loop(count(), state.size, add, start)[0]


def gmres_cycle(
    restart: int, equations: Equations, x: Values, residual: Values, _: Any
) -> Cycle:
    restart, dtype = min(restart, len(x)), x.dtype
    # Only the residual's length is known inside a cycle. Suppose that it keeps its
    # shape, and aim at half of the tolerance in case it does not.
    goal = 0.5 / equations.residual_excess(residual)
    goal = jnp.clip(goal, epsilon(dtype), _LEAST_GAIN)
    size = length(residual)
    state = while_loop(
        lambda state: any_lane(state.going) & (state.size < restart),
        lambda state: _extend(equations, goal, state),
        _Arnoldi(
            _per_lane(lax.empty((restart, len(x)), dtype), residual),
            residual * divide(1, size).astype(dtype),
            _per_lane(jnp.eye(restart + 1, dtype=dtype), residual),
            _per_lane(jnp.zeros((restart, restart + 1), dtype), residual),
            jnp.ones_like(size),
            count(),
            size > 0,
        ),
    )
    correction = equations.precondition(size.astype(dtype) * _combination(state))
    return Cycle(correction, correction, count(1), state.left <= goal)
