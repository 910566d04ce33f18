"""Where the active-set method stands, and the solution on its working set.

Each row has one *moving* quantity, which must stay in an interval: its value outside
the working set, and its dual inside. A dual `u` enters as `P x + q + rows^T u = 0`.
A row with a finite penalty is elastic: its dual stops at the penalty, and the row then
leaves the working set on the violated side. So as the value rises, `side` runs through

    -2: below `lower`   -1: at it   0: between   1: at `upper`   2: above it
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Vector,
    count,
    epsilon,
    largest,
    matvec,
    stack,
    vecmat,
)
from optsolve._programmes.basis import (
    FLAT,
    Basis,
    rounding,
)
from optsolve._programmes.program import Program, Rows
from optsolve._solution import RUNNING

Sides = Int[Array, " m"]
Marks = Bool[Array, " m"]

# A path ends with this, or with the code of a failure. The caller judges what it means.
OPTIMAL = np.int32(-4)


class Path(NamedTuple):
    """How far the method has got."""

    basis: Basis
    side: Sides
    x: Vector  # with `duals`, the solution of the true programme on the working set
    duals: Rows
    moving: Rows  # in the shifted programme
    fresh: Flag  # whether the shifts are yet to be fixed
    implied: Marks  # rows that the working set satisfies, although rounding says not
    tried: Marks  # rows that were offered a place for merely touching their limit
    has_ray: Flag  # if so the costs are dropped, and only feasibility is in question
    extent: Float[Array, " 2"]  # the largest step and the largest force so far
    pivots: Int[Array, ""]
    refinements: Int[Array, ""]
    code: Int[Array, ""]

    @classmethod
    def start(cls, basis: Basis, side: Sides, duals: Rows) -> "Path":
        none, no = jnp.zeros(len(side), bool), jnp.array(False)
        x, extent = jnp.zeros_like(basis.directions[0]), jnp.zeros(2, duals.dtype)
        counters = count(), count(), jnp.asarray(RUNNING)
        return cls(basis, side, x, duals, duals, ~no, none, none, no, extent, *counters)

    def signed_duals(self, program: Program) -> Rows:
        """The duals, without those that rounding has given the wrong sign."""
        wrong = jnp.where(self.side < 0, self.duals > 0, self.duals < 0)
        return jnp.where(wrong & (program.lower != program.upper), 0, self.duals)


class Target(NamedTuple):
    """What the working set's solution gives, and the rounding error in that."""

    moving: Rows
    error: Rows
    sizes: Rows  # of the terms of each row's value
    slopes: Vector  # along flat directions, where they are beyond rounding
    settled: Flag  # whether the last correction was only rounding


def is_working(side: Array) -> Array:
    return jnp.abs(side) == 1


def interval(program: Program, side: Sides) -> tuple[Rows, Rows]:
    lower, upper, penalty = program.lower, program.upper, program.penalty
    equal = lower == upper
    least = jnp.where((side < 0) | equal, -penalty, 0)
    most = jnp.where((side > 0) | equal, penalty, 0)
    low = jnp.where(side == 0, lower, jnp.where(side < 0, -jnp.inf, upper))
    high = jnp.where(side == 0, upper, jnp.where(side < 0, lower, jnp.inf))
    working = is_working(side)
    return once((jnp.where(working, least, low), jnp.where(working, most, high)))


def _rounding_errors(
    program: Program, path: Path, spread: Array
) -> tuple[Rows, Vector]:
    """The sizes of the rows' terms, and the noise in the slope along each direction."""
    size, rows = once(jnp.abs(path.x) + spread[0]), jnp.abs(program.rows)
    linear = jnp.where(path.has_ray, 0, jnp.abs(program.linear))
    terms = matvec(jnp.abs(program.hessian), size) + linear + spread[1]
    terms = once(terms + vecmat(jnp.abs(path.duals), rows))
    noise = rounding(size.dtype) * matvec(jnp.abs(path.basis.directions), terms)
    return once((matvec(rows, size) + program.terms, noise))


def _target(
    program: Program,
    path: Path,
    slopes: Vector,
    spread: Array,
    before: tuple[Vector, Vector],
) -> Target:
    """`before` holds the slopes and the gaps that the last correction started from."""
    basis, working, eps = path.basis, is_working(path.side), rounding(path.x.dtype)
    sizes, noise = _rounding_errors(program, path, spread)
    level = jnp.abs(before[0]) <= noise
    closed = jnp.abs(before[1]) <= eps * basis.gather(sizes)
    return Target(
        jnp.where(working, path.duals, matvec(program.rows, path.x)),
        jnp.where(working, basis.scatter(noise, len(sizes)), eps * sizes),
        sizes,
        jnp.where((basis.roles == FLAT) & (jnp.abs(slopes) > noise), slopes, 0),
        (level & closed).all(),
    )


def correct(program: Program, path: Path) -> tuple[Path, Target]:
    """One step of iterative refinement towards the working set's solution."""
    basis, rows, eps = path.basis, program.rows, epsilon(path.x.dtype)
    linear = jnp.where(path.has_ray, 0, program.linear)
    limits = program.limits(path.side)
    force = once(matvec(program.hessian, path.x) + linear + vecmat(path.duals, rows))
    gaps = once(basis.gather(once(limits - matvec(rows, path.x))))
    before = once(matvec(basis.directions, force)), gaps
    step = basis.step(*before)
    slopes = once(matvec(basis.directions, once(force + matvec(program.hessian, step))))
    # A correction spreads its own rounding over every entry, even one that is zero.
    spread = once(stack([largest(step), largest(force)]))
    path = path._replace(
        x=once(program.on_bounds(path.x + step, path.side)),
        duals=once(path.duals - basis.scatter(slopes, len(rows))),
        extent=jnp.maximum(path.extent, spread),
    )
    target = _target(program, path, slopes, spread + eps * path.extent, before)
    return path, once(target)
