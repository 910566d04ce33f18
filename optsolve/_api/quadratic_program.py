"""`quadratic_program`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optsolve._api.arguments import Bounds, checked_bounds, checked_max_steps
from optsolve._api.constraints import as_numbers
from optsolve._api.failure import raise_on_failure
from optsolve._api.unknowns import firm_precision
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.program_tangent import differentiable
from optsolve._driver.programme import solve_program
from optsolve._jax.manual_axes import vary_together
from optsolve._linear.vectors import count
from optsolve._problem.layout import widest_real
from optsolve._programmes.program import Program, check_program_size
from optsolve._solution import Solution, from_code

System = tuple[Array, Array]


def _checked_system(matrix: Any, limits: Any, names: str, size: int) -> System:
    """A matrix with a row for each constraint, and a limit for each row."""
    left, right = (f"`{name}`" for name in names)
    if (matrix is None) != (limits is None):
        given, missing = (right, left) if matrix is None else (left, right)
        raise ValueError(f"{given} is given without {missing}. Pass both or neither.")
    if matrix is None:
        matrix, limits = [], []
    matrix, limits = as_numbers(matrix, left), as_numbers(limits, right)
    if matrix.ndim == 1 and matrix.size in (0, size):
        matrix = matrix.reshape(min(matrix.size, 1), size)
    if matrix.ndim != 2 or matrix.shape[1] != size:
        raise ValueError(
            f"{left} has shape {matrix.shape}, but needs a row for each constraint and "
            f"a column for each of the {size} entries of `q`. Use `jax.vmap` for a "
            "batch."
        )
    if limits.shape not in ((), (len(matrix),)):
        raise ValueError(
            f"{right} has shape {limits.shape}, but must be a scalar or have an entry "
            f"for each of the {len(matrix)} rows of {left}. Use `jax.vmap` for a batch."
        )
    return matrix, limits


def _checked_objective(P: Any, q: Any) -> tuple[Array | None, Array]:
    q = as_numbers(q, "`q`")
    if q.ndim != 1 or q.size == 0:
        raise ValueError(
            f"`q` must be a vector with an entry for each unknown, but has shape "
            f"{q.shape}. Use `jax.vmap` for a batch."
        )
    check_program_size(len(q), 0)
    P = None if P is None else as_numbers(P, "`P`")
    if P is not None and P.shape != 2 * q.shape:
        raise ValueError(
            f"`P` has shape {P.shape}, but must be {2 * q.shape} to match `q`, or "
            "`None` for a linear programme. Use `jax.vmap` for a batch."
        )
    return P, q


def _assemble(
    P: Array | None, q: Array, equal: System, unequal: System, bounds: Bounds | None
) -> Program:
    firm = firm_precision((P, q, equal, unequal))
    dtype, size = widest_real(firm or jnp.result_type(float)), len(q)
    blocks = [(*equal, equal[1]), (unequal[0], -np.inf, unequal[1])]
    if bounds is not None:
        blocks.append((np.eye(size), bounds.lower, bounds.upper))
    elif len(equal[0]) + len(unequal[0]) == 0:  # a row that limits nothing
        blocks.append((np.zeros((1, size)), -np.inf, np.inf))
    cast = lambda x: jnp.asarray(x).astype(dtype)
    lower, upper = (
        jnp.concatenate([jnp.broadcast_to(cast(b[i]), len(b[0])) for b in blocks])
        for i in (1, 2)
    )
    rows = jnp.concatenate([cast(block[0]) for block in blocks])
    hessian = jnp.zeros((size, size), dtype) if P is None else cast(P) / 2
    arrays = hessian + hessian.T, cast(q), rows, lower, upper
    return vary_together(Program.exact(*arrays, boxed=bounds is not None))


@eqx.filter_jit
def _compiled(
    objective: tuple[Array | None, Array],
    equal: System,
    unequal: System,
    bounds: Bounds | None,
    max_steps: int | None,
    throw: bool,
) -> Solution:
    program = _assemble(*objective, equal, unequal, bounds)
    optimum = scheduled(lambda: solve_program(program, max_steps))
    x, duals, minimum = differentiable(program, optimum, throw)
    for_b, for_h, _ = jnp.split(0 - duals, np.cumsum([len(equal[0]), len(unequal[0])]))
    stats = {
        "num_steps": optimum.steps,
        "max_steps": None if max_steps is None else count(max_steps),
    }
    result = from_code(optimum.code)
    return Solution(x, result, minimum, None, stats, None, None, (for_b, for_h))


def quadratic_program(
    P: Any,
    q: Any,
    *,
    A: Any = None,
    b: Any = None,
    G: Any = None,
    h: Any = None,
    bounds: tuple[Any, Any] | None = None,
    max_steps: int | None = 256,
    throw: bool = True,
) -> Solution:
    """Minimise `x @ P @ x / 2 + q @ x` with `A @ x = b` and `G @ x <= h`.

    A dense active-set method, so the answer lies on its active constraints to rounding,
    and on its active bounds exactly. It is meant for up to a few hundred unknowns, and
    refuses more than 2,000. `value`, `fun` and `multipliers` are differentiable in
    every array. If the minimum is not unique, `value` is one of the minima and only
    `fun` has a derivative.

    Args:
        P: A positive semidefinite matrix, or `None` for a linear programme. Only its
            symmetric part counts. One that is not semidefinite gives
            `RESULTS.breakdown`.
        q: A vector with an entry for each unknown.
        A: A row for each equality. Redundant rows are allowed.
        b: The equalities' values.
        G: A row for each inequality.
        h: The inequalities' upper limits. `inf` switches a row off.
        bounds: `(lower, upper)`, each a scalar, a vector or `None`.
        max_steps: The most steps, or `None` for no limit. A step changes the active set
            once for every 16 unknowns and constraints.
        throw: Whether a failure raises an error. If not, read `result` or `success`.

    Returns:
        A `Solution` whose `multipliers` are `(for_b, for_h)`: the derivatives of the
        minimum in `b` and in `h`, so `for_h` is never positive.
    """
    P, q = _checked_objective(P, q)
    equal = _checked_system(A, b, "Ab", len(q))
    unequal = _checked_system(G, h, "Gh", len(q))
    check_program_size(len(q), len(equal[0]) + len(unequal[0]))
    limits = checked_bounds(bounds, q), checked_max_steps(max_steps, None)
    solution = _compiled((P, q), equal, unequal, *limits, bool(throw))
    if throw:
        left = jax.lax.stop_gradient(solution.fun)
        raise_on_failure(solution, "quadratic_program", left)
    return solution
