"""The active-set method for a convex programme, in rounds that each begin a basis."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from optsolve._linear.vectors import Flag, Scalar, all_finite
from optsolve._programmes.basis import (
    FLAT,
    Basis,
    Pivot,
    conjugate,
    flat_level,
    negligible,
    spanning,
)
from optsolve._programmes.homotopy import follow
from optsolve._programmes.path import OPTIMAL, Path, is_working
from optsolve._programmes.program import Program
from optsolve._solution import RESULTS, RUNNING, outcome, to_code

# Pivots between factorisations, besides one for each unknown, which is what one costs.
_UPDATES = 24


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


def one_round(program: Program, most_pivots: Any, path: Path) -> Path:
    """Factorise and pivot. Only a new basis is trusted to prove a failure."""
    path, convex = _refactorise(program, path)
    before = path.pivots
    code = outcome((~convex & (before == 0), RESULTS.breakdown))
    limit = jnp.minimum(before + len(path.x) + _UPDATES, most_pivots)
    path = follow(program, path._replace(code=code), limit, refine=True)
    final = (path.code == OPTIMAL) | (path.pivots <= before + 1)
    final |= path.code == to_code(RESULTS.unbounded)
    return path._replace(code=jnp.where(final, path.code, RUNNING))


def refusal(program: Program) -> Int[Array, ""]:
    lower, upper = program.lower, program.upper
    finite = all_finite(program.hessian) & all_finite(program.linear)
    crossed = ~(lower <= upper)
    size = len(program.linear) * program.boxed
    return outcome(
        (crossed[len(lower) - size :].any(), RESULTS.bad_bounds),
        (crossed.any() | ~(finite & all_finite(program.rows)), RESULTS.nonfinite_input),
        (((lower == jnp.inf) | (upper == -jnp.inf)).any(), RESULTS.infeasible),
    )


def cold_start(program: Program) -> Path:
    """With only the equalities in the working set."""
    blank = Basis(jnp.zeros_like(program.hessian), jnp.full(len(program.linear), FLAT))
    side = jnp.where(program.lower == program.upper, 1, 0).astype(jnp.int32)
    return Path.start(blank, side, jnp.zeros_like(program.lower))
