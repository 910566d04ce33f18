"""A dense quadratic programme."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
    Vector,
    epsilon,
    largest,
)

Rows = Float[Array, " m"]

# Time grows as the cube of the size, and at these limits a solve takes minutes.
_MOST_UNKNOWNS, _MOST_ENTRIES = 2_000, 2**24


def check_program_size(unknowns: int, rows: int) -> None:
    if unknowns > _MOST_UNKNOWNS or unknowns * rows > _MOST_ENTRIES:
        found = f"{unknowns:,} unknowns" + (f" and {rows:,} constraints" * (rows > 0))
        raise ValueError(
            f"This problem has {found}. The constrained solvers are dense: they are "
            f"meant for a few hundred unknowns, and their limit is {_MOST_UNKNOWNS:,} "
            f"unknowns and {_MOST_ENTRIES:,} unknowns times constraints. Use `bounds` "
            "alone with `minimise`, `jax.vmap` over independent parts, or a sparse "
            "solver such as OSQP or IPOPT."
        )


class Program(eqx.Module):
    """Minimise `x hessian x / 2 + linear x` with `lower <= rows x <= upper`."""

    hessian: Float[Array, "n n"]
    linear: Vector
    rows: Float[Array, "m n"]
    lower: Rows
    upper: Rows
    penalty: Rows  # the cost of a unit of violation; infinite for a hard row
    terms: Rows  # if the limits were computed, the size of what they were computed from
    leeway: Rows  # by which a row may contradict the others, and be left out
    boxed: bool = eqx.field(static=True)  # whether the last `n` rows are the identity

    @classmethod
    def exact(cls, *arrays: Array, boxed: bool) -> "Program":
        """From the Hessian to the upper limits, with every row hard."""
        zero = jnp.zeros_like(arrays[-1])
        return cls(
            *arrays, penalty=zero + jnp.inf, terms=zero, leeway=zero, boxed=boxed
        )

    @property
    def diagonal(self) -> Vector:
        size = len(self.linear)
        return jnp.abs(jnp.where(np.eye(size, dtype=bool), self.hessian, 0).sum(0))

    @property
    def weights(self) -> Vector:
        """What rounding in the curvature is relative to. The floor is for a direction
        that leaves the Hessian's null space only by its own rounding."""
        diagonal = self.diagonal
        most = largest(diagonal)
        size = jnp.where(most > 0, most, 1)
        return diagonal + MANY_ROUNDINGS * epsilon(most.dtype) * size

    def limits(self, side: Int[Array, " m"]) -> Rows:
        """The limit that each row is at or beyond, and zero for a row between them."""
        return jnp.where(side < 0, self.lower, jnp.where(side > 0, self.upper, 0))

    def on_bounds(self, x: Vector, side: Int[Array, " m"]) -> Vector:
        """`x`, exactly on the bounds that are in the working set."""
        if not self.boxed:
            return x
        return jnp.where(side[-len(x) :] == 0, x, self.limits(side)[-len(x) :])
