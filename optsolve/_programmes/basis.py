"""The factorisation behind an active-set method: a basis of conjugate directions.

Each of the `n` directions has one of three roles (Best, "Quadratic Programming with
Computer Programs", 2017). An *active* one changes one constraint of the working set by
one and no other. A *free* one changes none, has unit curvature, and is conjugate to all
the other directions. A *flat* one changes none and has no curvature.

So a KKT system is solved by products alone, and a change of working set is an update of
rank one or two. There is no triangular solve or library call to split a native loop.
The updates let errors build up, which callers remove by working on true residuals.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt

from optsolve._batching.control import when, while_loop
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Matrix,
    Scalar,
    Vector,
    count,
    dot,
    entry,
    epsilon,
    matmul,
    matvec,
    tiny,
    vecmat,
)
from optsolve._programmes.scaling import Scales

Index = UInt[Array, ""]

FREE, FLAT = np.int32(-1), np.int32(-2)


def rounding(dtype: Any) -> float:
    """The error in a sum, relative to the sum of its terms' sizes."""
    return FEW_ROUNDINGS * epsilon(dtype)


def negligible(dtype: Any) -> float:
    """A share that may be the error of many updates, so is never divided by."""
    return epsilon(dtype) ** (2 / 3)


def one_hot(index: Index, size: int) -> Bool[Array, " size"]:
    return lax.iota(np.uint32, size) == index


def best(score: Float[Array, " k"]) -> Index:
    return once(lax.argmax(score, 0, np.uint32))


class Basis(NamedTuple):
    directions: Matrix  # one in each row
    roles: Int[Array, " n"]  # `FREE`, `FLAT`, or the constraint that it changes

    @property
    def active(self) -> Bool[Array, " n"]:
        return self.roles >= 0

    def take(self, by_row: Array) -> Array:
        """Each active direction's entry of `by_row`, and anything for the others."""
        rows = jnp.maximum(self.roles, 0).astype(np.uint32)
        return by_row.at[rows].get(mode="promise_in_bounds")

    def gather(self, by_row: Float[Array, " m"]) -> Vector:
        return jnp.where(self.active, self.take(by_row), 0)

    def scatter(self, by_direction: Vector, rows: int) -> Float[Array, " rows"]:
        """The transpose of `gather`."""
        match = self.roles[:, None] == lax.iota(np.int32, rows)[None]
        return jnp.where(match, by_direction[:, None], 0).sum(0)

    def working(self, rows: int) -> Bool[Array, " rows"]:
        return (self.roles[:, None] == lax.iota(np.int32, rows)[None]).any(0)

    def step(self, slopes: Vector, gaps: Vector) -> Vector:
        """The Newton step that also closes each active direction's gap."""
        weights = jnp.where(self.roles == FREE, -slopes, gaps)
        return once(vecmat(once(weights), self.directions))

    def solve(
        self, hessian: Matrix, force: Vector, gaps: Float[Array, " m"]
    ) -> tuple[Vector, Float[Array, " m"]]:
        """`x` and `u` with `hessian x + rows^T u = force`, `rows x = gaps`."""
        x = self.step(-matvec(self.directions, force), self.gather(gaps))
        duals = matvec(self.directions, force - matvec(hessian, x))
        return x, self.scatter(duals, len(gaps))

    def rates(self, normal: Vector) -> tuple[Vector, Vector]:
        """How fast each direction changes a constraint, and how fast for its length.

        The second is zero where the first may be nothing but error.
        """
        rates = once(matvec(self.directions, normal))
        squares = jnp.square(self.directions).sum(1) + tiny(rates.dtype)
        strengths = jnp.square(rates) / squares
        # An exact zero, such as a bound leaves, passes on no rounding.
        seen = jnp.where(self.directions == 0, 0, jnp.square(normal)[None]).sum(1)
        real = strengths > negligible(rates.dtype) ** 2 * seen
        return rates, once(jnp.where(real, strengths, 0))

    def unscaled(self, scales: Scales) -> "Basis":
        """The same basis for the programme that `scales` was applied to."""
        units = jnp.where(
            self.active, self.gather(scales.rows), jnp.sqrt(scales.objective)
        )
        directions = units[:, None] * self.directions * scales.columns[None]
        return Basis(directions, self.roles)

    def _with_role(self, directions: Matrix, k: Index, role: Any) -> "Basis":
        chosen = one_hot(k, len(directions))
        return Basis(directions, jnp.where(chosen, role.astype(np.int32), self.roles))

    def exchange(self, k: Index, row: Index, rates: Vector) -> "Basis":
        """Give direction `k`, which is flat or active, to constraint `row`."""
        new = once(entry(self.directions, k) / entry(rates, k))
        others = self.directions - rates[:, None] * new[None]
        chosen = one_hot(k, len(rates))[:, None]
        return self._with_role(jnp.where(chosen, new[None], others), k, row)

    def restrict(self, row: Index, rates: Vector) -> "Basis":
        """Give constraint `row` the one combination of free directions that moves it.

        A Householder reflection turns the others to leave it alone.
        """
        free = jnp.where(self.roles == FREE, rates, 0)
        k, square = best(jnp.abs(free)), once(dot(free, free))
        pivot, combined = entry(free, k), once(vecmat(free, self.directions))
        length = jnp.where(pivot < 0, -1, 1) * jnp.sqrt(square)
        mirror = combined + length * entry(self.directions, k)
        mirror, new = once((mirror / (square + length * pivot), combined / square))
        along = jnp.where((self.roles == FREE)[:, None], mirror[None], new[None])
        others = self.directions - rates[:, None] * along
        chosen = one_hot(k, len(rates))[:, None]
        return self._with_role(jnp.where(chosen, new[None], others), k, row)

    def release(self, row: Index, hessian: Matrix, weights: Vector) -> "Basis":
        """Take `row` out of the working set. `weights` are as for `conjugate`."""
        chosen = self.roles == row.astype(np.int32)
        k = best(chosen.astype(weights.dtype))
        direction = entry(self.directions, k)
        coupling = once(matvec(self.directions, once(matvec(hessian, direction))))
        curvature = entry(coupling, k)
        curved = curvature > flat_level(dot(direction * direction, weights))
        inverse = once(jnp.where(curved, lax.rsqrt(curvature), 0))
        new = once(direction * jnp.where(curved, inverse, 1))
        others = self.directions - (coupling * inverse)[:, None] * new[None]
        directions = jnp.where(chosen[:, None], new[None], others)
        return self._with_role(directions, k, jnp.where(curved, FREE, FLAT))


def flat_level(square: Array) -> Array:
    """The curvature that rounding can give a direction of this weighted square."""
    return 2 * rounding(square.dtype) * square


def spanning(rows: Float[Array, "m n"], priority: Float[Array, " m"]) -> Basis:
    """A basis for an independent set of the rows of positive priority, highest first.

    The directions left over are marked flat, until `conjugate` has seen them.
    """
    size = rows.shape[1]

    def hold_next(carry: tuple[Basis, Array]) -> tuple[Basis, Array]:
        basis, priority = carry
        row = best(priority)
        rates, strengths = basis.rates(entry(rows, row))
        strengths = jnp.where(basis.active, 0, strengths)
        k = best(strengths)
        basis = when(
            entry(strengths, k) > 0, lambda: basis.exchange(k, row, rates), basis
        )
        return basis, jnp.where(one_hot(row, len(rows)), 0, priority)

    start = Basis(jnp.eye(size, dtype=rows.dtype), jnp.full(size, FLAT)), priority
    return while_loop(lambda carry: (carry[1] > 0).any(), hold_next, start, rows)[0]


class Pivot(NamedTuple):
    """One direction, as `conjugate` meets it. Curvatures are relative to `square`."""

    direction: Vector
    square: Scalar  # of its weighted length
    curvature: Scalar
    coupling: Vector  # with the directions still to come
    curvatures: Vector  # of those
    rivals: Bool[Array, " n"]  # those that could have been chosen instead
    is_active: Flag


def conjugate(
    basis: Basis,
    hessian: Matrix,
    weights: Vector,
    decide: Callable[[Pivot], tuple[Scalar, Float[Array, " k"]]],
    width: int,
) -> tuple[Basis, Float[Array, "k n"]]:
    """Make a `spanning` basis conjugate, by Cholesky's method with diagonal pivoting.

    `weights` is the size of the Hessian's diagonal, or a stand-in that is positive.
    `decide` gives the relative curvature to use, zero for a flat direction, and `width`
    notes, which are returned for each direction. The active directions come last. They
    are not changed by each other, but `decide` sees them as if they were, so that it
    sees the inertia of the whole Hessian.
    """
    size, active = len(hessian), basis.active
    diagonal = np.eye(size, dtype=bool)

    def meet(
        directions: Matrix, rest: Matrix, waiting: Array, squares: Vector
    ) -> tuple[Index, Pivot]:
        curvatures = once(jnp.where(diagonal, rest, 0).sum(0) / squares)
        rivals = once(waiting & (~active | ~(waiting & ~active).any()))
        k = best(jnp.where(rivals, curvatures, -jnp.inf))
        others, square = waiting & ~one_hot(k, size), entry(squares, k)
        coupling = entry(rest, k) * lax.rsqrt(squares) * lax.rsqrt(square)
        return k, Pivot(
            entry(directions, k),
            square,
            entry(curvatures, k),
            jnp.where(others, coupling, 0),
            curvatures,
            rivals & others,
            entry(active, k),
        )

    def eliminate(carry: Any) -> Any:
        kept, directions, rest, waiting, squares, notes = carry
        # A direction may shrink, but the rounding in `rest` stays.
        squares = once(jnp.maximum(squares, matvec(directions * directions, weights)))
        k, pivot = meet(directions, rest, waiting, squares)
        curvature, note = once(decide(pivot))
        chosen, curved = one_hot(k, size), curvature > 0
        inverse = once(jnp.where(curved, lax.rsqrt(curvature * pivot.square), 0))
        waiting &= ~chosen
        column = once(jnp.where(waiting, entry(rest, k) * inverse, 0))
        new = once(pivot.direction * jnp.where(curved, inverse, 1))
        others = directions - column[:, None] * new[None]
        directions = once(jnp.where(chosen[:, None], new[None], others))
        kept = Basis(
            jnp.where(pivot.is_active, kept.directions, directions),
            jnp.where(chosen & curved & ~active, FREE, kept.roles),
        )
        rest = rest - column[:, None] * column[None]
        notes = jnp.where(chosen[None], note[:, None], notes)
        return kept, directions, rest, waiting, squares, notes

    reduced = matmul(once(matmul(basis.directions, hessian)), basis.directions.T)
    start = basis.directions, reduced, jnp.ones(size, bool)
    start = (
        basis,
        *start,
        jnp.zeros_like(weights),
        jnp.zeros((width, size), weights.dtype),
    )
    step = lambda carry: (carry[0] + 1, eliminate(carry[1]))
    kept, *_, notes = while_loop(lambda c: c[0] < size, step, (count(), start))[1]
    return kept, notes
