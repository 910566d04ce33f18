"""One solve from many starts."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from optsolve._api.arguments import Bounds
from optsolve._api.arrays import as_array, from_nested
from optsolve._api.flatten import Statement, flatten
from optsolve._api.unknowns import split_unknowns
from optsolve._derivatives.adjoints import ImplicitAdjoint
from optsolve._derivatives.attach import (
    Perturbation,
    attach_derivative,
    floats_in,
    with_floats_in,
)
from optsolve._extras import require
from optsolve._jax.closure import Closure, is_tracer, trace
from optsolve._linear.vectors import Scalar, Vector, norm
from optsolve._methods.multistart import Multistart
from optsolve._problem.layout import Layout
from optsolve._problem.losses import robust_residual
from optsolve._problem.problem import Problem
from optsolve._solution import RESULTS, Solution

# Even steps between bounds this far apart would leave the lower decades empty.
_WIDE_RATIO = 1e3
# The estimated errors of two solves that agree are both within a few tolerances.
_TOLERANCES_APART = 10


def _stacked(starts: PyTree, unknowns: PyTree) -> PyTree:
    """`starts` as a pytree like `unknowns`, with a leading axis."""
    slots, treedef = jax.tree.flatten(unknowns, lambda x: x is None)
    if type(unknowns) in (list, tuple):
        starts = as_array(starts, "`starts`")
        table = eqx.is_array(starts) and starts.ndim == 2  # a column for each unknown
        if table or type(starts) in (list, tuple):
            starts = type(unknowns)(starts.T if table else starts)
    mismatch = ValueError(
        "`Multistart(starts=...)` must be a count, or a pytree like `y0` whose arrays "
        f"have one more, leading axis. `y0` is {eqx.tree_pformat(unknowns)} and "
        f"`starts` is {eqx.tree_pformat(starts)}."
    )
    try:
        pairs = [
            (None if y is None else from_nested(as_array(x, "`starts`")), y)
            for x, y in zip(treedef.flatten_up_to(starts), slots, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise mismatch from error
    found = [(x.shape, y.shape) for x, y in pairs if x is not None and y is not None]
    if any(not a or a != (*found[0][0][:1], *b) for a, b in found):
        raise mismatch
    return treedef.unflatten(x for x, _ in pairs)


def with_checked_starts(solver: Any, unknowns: PyTree, bounds: Bounds | None) -> Any:
    """`solver`; checked here, where the bounds are still numbers, if it has starts."""
    if not isinstance(solver, Multistart):
        return solver
    if not isinstance(solver.starts, int):
        return Multistart(solver.solver, _stacked(solver.starts, unknowns))
    sides = (None, None) if bounds is None else (bounds.lower, bounds.upper)

    def spans(low: Any, high: Any) -> bool:
        finite = [True if is_tracer(x) else np.isfinite(x) for x in (low, high)]
        known = not is_tracer(low) and not is_tracer(high)
        apart = np.less(low, high) if known else True
        return bool(np.any(finite[0] & finite[1] & apart))

    if not any(map(spans, *map(jax.tree.leaves, sides))):
        raise ValueError(
            f"`Multistart(starts={solver.starts})` spreads its starts over `bounds`, "
            "but no unknown has two finite bounds. Give them, or pass `starts` as a "
            "pytree like `y0` with a leading axis."
        )
    return solver


def _spread(count: int, problem: Problem, y0: Vector) -> Float[Array, "count n"]:
    qmc = require("scipy.stats", "scipy", "`Multistart` with a number of starts").qmc
    power = (count - 1).bit_length()
    corners = qmc.Sobol(problem.size, scramble=False).random_base2(power)
    # The middles of the sequence's cells: a model is often singular on a bound.
    shares = (corners[:count] + 0.5 / 2**power).astype(y0.dtype)
    assert problem.box is not None
    low, high = problem.box.lower[None], problem.box.upper[None]
    wide = (low > 0) & (high > _WIDE_RATIO * low)
    even = (1 - shares) * low + shares * high
    starts = jnp.where(wide, low ** (1 - shares) * high**shares, even)
    return jnp.where(jnp.isfinite(low) & jnp.isfinite(high), starts, y0[None])


def _level(statement: Statement, solution: Solution) -> Scalar:
    """What the best solve has least of."""
    if statement.kind == "minimum":
        return solution.fun
    flat = lambda tree: Layout.of(tree).flatten(tree)
    if statement.kind == "fixed_point":
        before, after = (split_unknowns(x)[0] for x in (solution.value, solution.fun))
        left = norm(flat(after) - flat(before))
    else:
        residual = flat(solution.fun)
        left = norm(robust_residual(residual, statement.loss, statement.f_scale))
    solved = solution.success & (statement.kind != "least_squares")
    return jnp.where(solved, 0, left)


def _best(levels: Array, solved: Bool[Array, " starts"]) -> Array:
    eligible = (solved | ~solved.any()) & ~jnp.isnan(levels)
    return jnp.argmin(jnp.where(eligible, levels, np.inf))


def _agree(
    solver: Multistart, problem: Problem, starts: Array, ends: Array, y: Array
) -> Any:
    """Whether each end is `y`, to what a flat minimum or a loose tolerance allows."""
    given = lambda x: max(
        (jnp.max(t).astype(y.dtype) for t in jax.tree.leaves(x)), default=0
    )
    share = problem.epsilon ** (1 / 3) + _TOLERANCES_APART * given(solver.rtol)
    # An unknown that ends at zero has only its starts to give it a size.
    size = jnp.abs(y) + problem.epsilon ** (1 / 6) * jnp.abs(starts).max(0)
    allowed = share * size + _TOLERANCES_APART * given(solver.atol)
    return (jnp.abs(ends - y[None]) <= allowed[None]).all(1)


def _answer(solution: Solution) -> tuple[PyTree, ...]:
    return solution._value, solution.fun, solution._aux, solution.multipliers


def _tangents(one: Closure, change: Perturbation, *_: Any) -> list[Array]:
    """Those of the best solve alone, which is done again."""
    again = lambda *xs: dataclasses.replace(one, params=list(xs[:-1]))(xs[-1])
    return change.push(lambda *xs: floats_in(_answer(again(*xs))))


def best_of_starts(
    solve: Callable[..., Solution], statement: Statement, settings: Any, refused: Any
) -> Solution:
    solver: Multistart = settings.solver
    if settings.resume is not None:
        raise ValueError(
            '`options["resume"]` continues one solve, so pass the solver that is '
            "inside the `Multistart`."
        )
    problem, y0, _ = flatten(statement)
    layout = problem.layout
    local = dataclasses.replace(
        settings, solver=solver.local(statement.kind, statement.constraints)
    )
    if problem.size == 0 or problem.outputs == 0:
        return solve(statement, local, refused)
    if isinstance(solver.starts, int):
        others = _spread(solver.starts, problem, y0)
    else:
        others = jax.vmap(layout.flatten)(solver.starts)
    starts = lax.stop_gradient(jnp.concatenate([y0[None], others]))

    def from_start(y: Vector) -> Solution:
        moved = dataclasses.replace(statement, unknowns=layout.unflatten(y))
        return solve(moved, local, refused)

    one = trace(from_start, y0)

    def search(y: Vector) -> tuple[Solution, Scalar, Vector]:
        found = lax.stop_gradient(one)(y)
        end = layout.flatten(split_unknowns(found.value)[0])
        return found, lax.stop_gradient(_level(statement, found)), end

    solutions, levels, ends = eqx.filter_vmap(search)(starts)
    index = _best(levels, solutions.success)
    best = solutions[index]
    agreeing = solutions.success & _agree(solver, problem, starts, ends, ends[index])
    stats = best.stats | {"num_agreeing": agreeing.sum(dtype=np.int32)}

    # An implicit derivative needs only the solution; an unrolled one, the same path.
    start = (ends if isinstance(settings.adjoint, ImplicitAdjoint) else starts)[index]
    usable = best.success | (best.result == RESULTS.nonlinear_max_steps_reached)
    rule = partial(_tangents, dataclasses.replace(one, params=[]))
    flags = usable, best.success, settings.throw
    inputs, floats = [*one.params, start], floats_in(_answer(best))
    floats = attach_derivative(rule, inputs, floats, *flags)
    answer = with_floats_in(_answer(best), floats)
    where = lambda solution: (*_answer(solution), solution.stats)
    return eqx.tree_at(where, best, (*answer, stats), is_leaf=lambda x: x is None)
