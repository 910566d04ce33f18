"""Changing the working set by one row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from optsolve._batching.control import branch, select, when
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    dot,
    entry,
)
from optsolve._programmes.basis import FLAT, Index, best, negligible, one_hot, rounding
from optsolve._programmes.path import (
    Path,
    Sides,
    Target,
    interval,
    is_working,
)
from optsolve._programmes.program import Program, Rows
from optsolve._solution import RESULTS, outcome


class Event(NamedTuple):
    row: Index
    sign: Int[Array, ""]  # which end of its interval the row reaches
    distance: Scalar  # infinite if there is no event


def first_to_block(moving: Rows, speed: Rows, low: Rows, high: Rows) -> Event:
    """The ratio test."""
    room = jnp.maximum(jnp.where(speed > 0, high - moving, moving - low), 0)
    distance = once(jnp.where(speed == 0, jnp.inf, room / jnp.abs(speed)))
    row = best(-distance)
    sign = jnp.where(entry(speed, row) > 0, np.int32(1), np.int32(-1))
    return once(Event(row, sign, entry(distance, row)))


def _cross(program: Program, path: Path, event: Event) -> Path:
    """Move a row to its next side, where its other quantity becomes the moving one."""
    chosen = one_hot(event.row, len(path.side))
    leaves, equal = is_working(path.side), program.lower == program.upper
    side = jnp.where(leaves & equal, 2 * event.sign, path.side + event.sign)
    fixed = jnp.where(side == 0, 0, jnp.where(side < 0, -1, 1) * program.penalty)
    moving = jnp.where(leaves, program.limits(path.side), path.duals)
    return path._replace(
        side=jnp.where(chosen, side, path.side),
        duals=jnp.where(chosen & leaves, fixed, path.duals),
        moving=jnp.where(chosen, moving, path.moving),
    )


def _is_implied(
    program: Program, side: Sides, row: Index, speed: Rows, sizes: Scalar
) -> Flag:
    """Whether the working set satisfies a row that depends on it. The limits alone say
    so, free of the error in `x`."""
    dtype, excess = speed.dtype, -dot(speed, program.limits(side))
    falls = (speed * side.astype(dtype) < 0) & (program.lower != program.upper)
    falls &= ~one_hot(row, len(side))
    contradiction = negligible(dtype) * sizes + entry(program.leeway, row)
    return ~(excess > jnp.where(falls.any(), rounding(dtype) * sizes, contradiction))


def _displace(
    program: Program, path: Path, event: Event, target: Target, rates: Any
) -> Path:
    """Admit a row that depends on the working set, by shifting duals until one ends.

    If none does, the combination is Farkas's proof that no point is feasible.
    """
    basis, (rates, strengths) = path.basis, rates
    chosen, dtype = one_hot(event.row, len(path.side)), rates.dtype
    shares = once(basis.scatter(jnp.where(strengths > 0, rates, 0), len(chosen)))
    shares = jnp.where(chosen, 1, -shares)
    entered = _cross(program, path, event)
    speed = once(event.sign.astype(dtype) * shares)
    block = first_to_block(entered.moving, speed, *interval(program, entered.side))
    blocked = block.distance < jnp.inf
    sizes = dot(jnp.abs(shares), target.sizes)
    implied = _is_implied(program, entered.side, event.row, speed, sizes)

    def exchange() -> Path:
        k = best((basis.roles == block.row.astype(np.int32)).astype(dtype))
        shifted = entered._replace(
            basis=select(
                block.row == event.row, basis, basis.exchange(k, event.row, rates)
            ),
            moving=entered.moving + block.distance * speed,
            implied=jnp.zeros_like(chosen),
        )
        return _cross(program, shifted, block)

    aside = path._replace(
        implied=path.implied | chosen,
        code=outcome((~implied & ~blocked, RESULTS.infeasible)),
    )
    return when(blocked & ~implied, exchange, aside)


def _enter(
    program: Program, path: Path, event: Event, target: Target, ray: Bool[Array, " n"]
) -> Path:
    """Add a row to the working set: in place of `ray`, if it blocked that direction."""
    basis = path.basis
    rates, strengths = basis.rates(entry(program.rows, event.row))
    flat = jnp.where(ray, 2, jnp.where(basis.roles == FLAT, strengths, 0))

    def independent() -> Path:
        grown = branch(
            (flat > 0).any(),
            lambda: basis.exchange(best(flat), event.row, rates),
            lambda: basis.restrict(event.row, rates),
        )
        return _cross(program, path._replace(basis=grown), event)

    return branch(
        (ray | ~basis.active & (strengths > 0)).any(),
        independent,
        lambda: _displace(program, path, event, target, (rates, strengths)),
    )


def _leave(program: Program, path: Path, event: Event) -> Path:
    basis = path.basis.release(event.row, program.hessian, program.weights)
    path = path._replace(basis=basis, implied=jnp.zeros_like(path.implied))
    return _cross(program, path, event)


def pivot(
    program: Program, path: Path, event: Event, target: Target, ray: Bool[Array, " n"]
) -> Path:
    return branch(
        is_working(entry(path.side, event.row)),
        lambda: _leave(program, path, event),
        lambda: _enter(program, path, event, target, ray),
    )
