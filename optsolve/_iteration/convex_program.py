"""Solving a convex programme to working precision, with a verdict to rely on."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from optsolve._batching.control import while_loop
from optsolve._iteration.convergence import Evidence, judge
from optsolve._linear.vectors import Flag, Scalar, Vector, all_finite
from optsolve._models.constrained.basis import (
    FLAT,
    Basis,
    Pivot,
    conjugate,
    flat_level,
    negligible,
    spanning,
)
from optsolve._models.constrained.homotopy import follow
from optsolve._models.constrained.path import OPTIMAL, Path, Sides, is_working
from optsolve._models.constrained.program import Program, Rows, equilibrate
from optsolve._solution import RESULTS, RUNNING, outcome, to_code

# A step is one pivot for each this many unknowns and rows, so that one `max_steps`
# serves every size.
_SIZE_PER_PIVOT = 16
# Pivots between factorisations, besides one for each unknown, which is what one costs.
_UPDATES = 24


class Optimum(NamedTuple):
    x: Vector
    duals: Rows
    side: Sides
    basis: Basis  # of the working set, in the programme's own units
    code: Int[Array, ""]
    steps: Int[Array, ""]


def _judge_pivot(pivot: Pivot) -> tuple[Scalar, Array]:
    """The curvature, or zero if it is only rounding; and 1 if it shows a saddle."""
    curvature, slack = pivot.curvature, negligible(pivot.curvature.dtype)
    flat = curvature <= flat_level(jnp.ones_like(curvature))
    # Every 2 x 2 minor of a semidefinite matrix is non-negative.
    minors = slack * (jnp.abs(pivot.curvatures) + slack) - pivot.coupling**2
    saddle = flat & ((curvature < -slack) | (minors < 0).any())
    return jnp.where(flat, 0, curvature), saddle.astype(curvature.dtype)[None]


def _refactorise(program: Program, path: Path) -> tuple[Path, Flag]:
    """A new basis for the same working set, and whether the Hessian is convex."""
    equal, working = program.lower == program.upper, is_working(path.side)
    priority = jnp.where(working, jnp.where(equal, 2, 1), 0).astype(path.x.dtype)
    basis = spanning(program.rows, priority)
    basis, saddles = conjugate(basis, program.hessian, program.weights, _judge_pivot, 1)
    lost = working & ~basis.working(len(working))
    path = path._replace(
        basis=basis,
        side=jnp.where(lost, 0, path.side),
        duals=jnp.where(lost, 0, path.duals),
        fresh=path.fresh | lost.any(),
        implied=jnp.zeros_like(lost),
        refinements=jnp.zeros_like(path.refinements),
    )
    return path, (saddles == 0).all()


def _round(program: Program, most_pivots: int, path: Path) -> Path:
    """Factorise and pivot. Only a new basis is trusted to prove a failure."""
    path, convex = _refactorise(program, path)
    before = path.pivots
    code = outcome((~convex & (before == 0), RESULTS.breakdown))
    limit = jnp.minimum(before + len(path.x) + _UPDATES, most_pivots)
    path = follow(program, path._replace(code=code), limit, refine=True)
    final = (path.code == OPTIMAL) | (path.pivots <= before + 1)
    final |= path.code == to_code(RESULTS.unbounded)
    return path._replace(code=jnp.where(final, path.code, RUNNING))


def _refusal(program: Program) -> Int[Array, ""]:
    lower, upper = program.lower, program.upper
    finite = all_finite(program.hessian) & all_finite(program.linear)
    crossed = ~(lower <= upper)
    size = len(program.linear) * program.boxed
    return outcome(
        (crossed[len(lower) - size :].any(), RESULTS.bad_bounds),
        (crossed.any() | ~(finite & all_finite(program.rows)), RESULTS.nonfinite_input),
        (((lower == jnp.inf) | (upper == -jnp.inf)).any(), RESULTS.infeasible),
    )


def solve_program(program: Program, max_steps: int | None) -> Optimum:
    """The minimum of a programme whose rows are all hard."""
    count, size = program.rows.shape
    per_step = math.ceil((count + size) / _SIZE_PER_PIVOT)
    most_pivots = min(2**30, 2**30 if max_steps is None else max_steps * per_step)
    scaled, scales = equilibrate(program, jnp.ones_like(program.linear))
    blank = Basis(jnp.zeros_like(program.hessian), jnp.full(size, FLAT))
    side = jnp.where(program.lower == program.upper, 1, 0).astype(jnp.int32)
    path = Path.start(blank, side, jnp.zeros_like(program.lower))
    path = while_loop(
        lambda path: (path.code == RUNNING) & (path.pivots <= most_pivots),
        lambda path: _round(scaled, most_pivots, path),
        path._replace(code=_refusal(program)),
        program,
    )
    x = scales.columns * path.x
    evidence = Evidence(
        at_floor=path.code == OPTIMAL, exhausted=True, failure=path.code
    )
    evidence = evidence.refusing(~all_finite(x), RESULTS.nonfinite)
    evidence = evidence.refusing(
        path.code == RUNNING, RESULTS.nonlinear_max_steps_reached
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
        judge(evidence),
        (jnp.minimum(path.pivots, most_pivots) + per_step - 1) // per_step,
    )
