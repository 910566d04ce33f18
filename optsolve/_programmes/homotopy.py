"""The parametric active-set method for convex quadratic and linear programmes.

Any working set is optimal for a programme with suitably shifted limits and costs. The
method shrinks those shifts to zero along a straight line, and changes the working set
whenever a constraint reaches its limit or a multiplier reaches zero (Best, 1996;
Ferreau, Bock and Diehl, 2008). It needs no feasible start and no definite Hessian, and
for a linear programme it is the self-dual simplex method. The shifts are irregular, so
two events do not coincide and degeneracy cannot make it cycle.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from optsolve._batching.control import when, while_loop
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Vector,
    bump,
    entry,
    largest,
    matvec,
    probe,
)
from optsolve._programmes.basis import best, negligible, one_hot, rounding
from optsolve._programmes.path import (
    OPTIMAL,
    Marks,
    Path,
    Target,
    correct,
    interval,
    is_working,
)
from optsolve._programmes.pivots import Event, first_to_block, pivot
from optsolve._programmes.program import Program, Rows
from optsolve._solution import RESULTS, RUNNING, outcome, to_code

# Each pass without a change of working set refines the solution. A sound basis gains
# most of the digits in one, so after this many it is not sound.
_MOST_REFINEMENTS = 6


def _inside(target: Rows, low: Rows, high: Rows, working: Marks) -> Rows:
    """Shift each moving quantity well into its interval, by irregular amounts."""
    size = jnp.maximum(jnp.abs(target), jnp.maximum(low - target, target - high))
    duals, values = (jnp.where(kind, size, 0).max() for kind in (working, ~working))
    margin = jnp.where(working, duals, values)
    margin = jnp.minimum(jnp.where(margin > 0, margin, 1), (high - low) / 2)
    margin *= 0.8 + probe(len(target), target.dtype) / 8
    return jnp.clip(target, low + margin, high - margin)


def _along_ray(program: Program, path: Path, slopes: Vector) -> tuple[Array, Rows]:
    """The steepest flat direction, and how fast going down it changes each row."""
    squares = jnp.square(path.basis.directions).sum(1)
    k = best(jnp.abs(slopes) / jnp.sqrt(squares))
    downhill = -jnp.sign(entry(slopes, k)) * entry(path.basis.directions, k)
    speed = matvec(program.rows, downhill)
    lengths = jnp.sqrt(jnp.square(program.rows).sum(1) * entry(squares, k))
    moves = jnp.abs(speed) > negligible(speed.dtype) * lengths
    return one_hot(k, len(slopes)), jnp.where(moves & ~is_working(path.side), speed, 0)


def _next_event(
    program: Program, path: Path, target: Target
) -> tuple[Path, Event, Bool[Array, " n"]]:
    """Follow a sloping flat direction if there is one, and otherwise the line."""
    low, high = interval(program, path.side)
    inside = lambda: _inside(target.moving, low, high, is_working(path.side))
    moving = when(path.fresh, inside, path.moving)
    beyond = target.moving - jnp.clip(target.moving, low, high)
    beyond = jnp.where((jnp.abs(beyond) > target.error) & ~path.implied, beyond, 0)
    sloping = (target.slopes != 0).any()
    down = lambda: _along_ray(program, path, target.slopes)
    ray, speed = when(sloping, down, (jnp.zeros(len(path.x), bool), beyond))
    event = first_to_block(moving, speed, low, high)
    found = event.distance < jnp.inf
    # On the line, `distance` is the way gone over the way that remains.
    ahead = target.moving + (moving - target.moving) / (1 + event.distance)
    ahead = jnp.where(sloping, moving + event.distance * speed, ahead)
    return (
        path._replace(
            moving=jnp.where(found, ahead, moving),
            fresh=path.fresh & (sloping | ~found) | sloping & ~found,
            has_ray=path.has_ray | sloping & ~found,
        ),
        event,
        ray,
    )


def _touching(program: Program, path: Path, target: Target) -> Event:
    """A row at its limit with no dual. It is held there, as a bound would be."""
    # A row held in error is released again, so this can be generous.
    reach = target.error + rounding(path.x.dtype) * largest(path.x)
    near = lambda limit: jnp.abs(target.moving - limit) <= reach
    at_upper, idle = near(program.upper), (path.side == 0) & ~path.tried
    wanted = idle & (near(program.lower) | at_upper) & ~path.basis.active.all()
    row = best(wanted.astype(target.error.dtype))
    sign = jnp.where(entry(at_upper, row), np.int32(1), np.int32(-1))
    return Event(row, sign, jnp.where(wanted.any(), 0, jnp.inf).astype(path.x.dtype))


def _pass(program: Program, refine: bool, path: Path) -> Path:
    path, target = correct(program, path)
    path, event, ray = _next_event(program, path, target)
    optimal = (event.distance == jnp.inf) & ~ray.any()
    ready = optimal & (target.settled | (not refine))
    event = once(when(ready, lambda: _touching(program, path, target), event))
    found = event.distance < jnp.inf
    stalled = ~found & (path.refinements >= _MOST_REFINEMENTS)
    ending = jnp.where(path.has_ray, to_code(RESULTS.unbounded), OPTIMAL)
    path = path._replace(
        tried=path.tried | one_hot(event.row, len(path.side)) & ready & found,
        pivots=bump(path.pivots, found & ~ready),
        refinements=jnp.where(found, 0, path.refinements + 1),
        code=jnp.where(ready & ~found, ending, outcome((stalled, RESULTS.stalled))),
    )
    return when(found, lambda: pivot(program, path, event, target, ray), path)


def follow(program: Program, path: Path, most_pivots: Any, refine: bool) -> Path:
    """Go on until the path ends, or `path.pivots` has passed `most_pivots`.

    With `refine`, it is not `OPTIMAL` until the true residuals are down to rounding.
    """
    going = lambda path: (path.code == RUNNING) & (path.pivots <= most_pivots)
    return while_loop(going, lambda path: _pass(program, refine, path), path, program)
