"""Solving a convex programme: scale it, follow the active-set path, certify its end.

A path can lose its way in rounding. After a refusal it is first taken up again from its
last working set. Failing that the Hessian may be singular to working precision. With a
larger diagonal it is well conditioned and has much the same active set, so the path is
followed for such programmes in turn, and last for the true one again.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from optsolve._batching.control import select, when, while_loop
from optsolve._certificate.constrained import solves_programme
from optsolve._linear.vectors import Vector, all_finite, count, epsilon
from optsolve._programmes.basis import Basis
from optsolve._programmes.convex import cold_start, one_round, refusal
from optsolve._programmes.path import OPTIMAL, Path, Sides
from optsolve._programmes.program import Program, Rows
from optsolve._programmes.scaling import equilibrate, natural_units
from optsolve._solution import RESULTS, RUNNING, SUCCESS, outcome, to_code

# A step is one pivot for each this many unknowns and rows, so that one `max_steps`
# serves every size.
_SIZE_PER_PIVOT = 16
# The share that is added to the diagonal at each attempt, as a power of epsilon.
_SHIFTS = np.array([np.inf, np.inf, 1 / 3, 2 / 3, np.inf, np.inf])
_FIRST_SHIFTED, _LAST = 2, len(_SHIFTS) - 1
_BREAKDOWN = to_code(RESULTS.breakdown)
_PATIENCE = 4  # pivots for each unknown and row; a sound path takes one or two


class Optimum(NamedTuple):
    x: Vector
    duals: Rows
    side: Sides
    basis: Basis  # of the working set, in the programme's own units
    code: Int[Array, ""]
    steps: Int[Array, ""]


class _Attempt(NamedTuple):
    path: Path
    index: Int[Array, ""]


def _shifted(program: Program, index: Int[Array, ""]) -> Program:
    dtype = program.linear.dtype
    share = jnp.asarray(epsilon(dtype) ** _SHIFTS, dtype)[index]
    added = jnp.diag(share * program.diagonal)
    return dataclasses.replace(program, hessian=program.hessian + added)


def _concluded(program: Program, attempt: _Attempt) -> _Attempt:
    """The verdict on a path that has ended, or the start of the next attempt."""
    path, index = attempt
    certified = solves_programme(program, path) & (path.code != _BREAKDOWN)
    optimal = certified | (path.code == OPTIMAL)
    solved = certified & jnp.asarray(np.isinf(_SHIFTS))[index]
    lost = optimal | (path.code == RUNNING)
    code = jnp.where(lost, to_code(RESULTS.stalled), path.code)
    code = jnp.where(solved, SUCCESS, code)
    following = jnp.maximum(index + 1, jnp.where(optimal, 0, _FIRST_SHIFTED))
    final = solved | (index == _LAST) | (code == _BREAKDOWN)
    final |= (index == _FIRST_SHIFTED) & (code == to_code(RESULTS.infeasible))
    final |= (index > _FIRST_SHIFTED) & (code == to_code(RESULTS.unbounded))
    final |= (following == _FIRST_SHIFTED) & (program.diagonal == 0).all()
    warm = Path.start(path.basis, path.side, path.duals)
    anew = select(optimal & (following != _FIRST_SHIFTED), warm, cold_start(program))
    anew = anew._replace(pivots=path.pivots)
    return _Attempt(select(final, path._replace(code=code), anew), following)


def _advance(program: Program, most_pivots: int, attempt: _Attempt) -> _Attempt:
    path = one_round(_shifted(program, attempt.index), most_pivots, attempt.path)
    wandered = path.pivots > _PATIENCE * sum(program.rows.shape)
    wandered &= (attempt.index == 0) & (program.diagonal != 0).any()
    attempt = attempt._replace(path=path)
    ended = (path.code != RUNNING) | wandered
    return when(ended, lambda: _concluded(program, attempt), attempt)


def solve_program(program: Program, max_steps: int | None) -> Optimum:
    """The minimum of a programme whose rows are all hard."""
    size = len(program.linear)
    per_step = math.ceil(sum(program.rows.shape) / _SIZE_PER_PIVOT)
    most_pivots = min(2**30, 2**30 if max_steps is None else max_steps * per_step)
    scaled, scales = equilibrate(program, natural_units(program))
    path = while_loop(
        lambda a: (a.path.code == RUNNING) & (a.path.pivots <= most_pivots),
        lambda attempt: _advance(scaled, most_pivots, attempt),
        _Attempt(cold_start(scaled)._replace(code=refusal(program)), count()),
        program,
    ).path
    x = scales.columns * path.x
    code = outcome(
        (path.code == RUNNING, RESULTS.nonlinear_max_steps_reached),
        (~all_finite(x), RESULTS.nonfinite),
    )
    x = jnp.where(all_finite(x), x, 0)
    if program.boxed:
        inside = jnp.clip(x, program.lower[-size:], program.upper[-size:])
        x = jnp.where(jnp.isfinite(inside), inside, x)
    return Optimum(
        x,
        scales.duals(path.signed_duals(program)),
        path.side,
        path.basis.unscaled(scales),
        jnp.where(code == RUNNING, path.code, code),
        (jnp.minimum(path.pivots, most_pivots) + per_step - 1) // per_step,
    )
