"""The Lagrangian of a constrained problem, and its derivatives."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from optsolve._jax.closure import trace
from optsolve._linear.vectors import Vector, dot
from optsolve._problem.constraints import KKT, Rows
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box, LeastSquares, Minimum, Optimality
from optsolve._problem.problem import Problem


def _derived(
    problem: Problem, function: Any, optimality: Optimality, **more: Any
) -> Problem:
    """Another function of the unknowns, to which no option of `problem` applies."""
    blank = dict.fromkeys(
        ("given_jacobian", "preconditioner", "compression", "constraints")
    )
    changes = {
        "function": function,
        "optimality": optimality,
        "mode": "auto",
        "tags": frozenset(),
    }
    return dataclasses.replace(problem, **blank, **changes, **more)


def constraint_values(problem: Problem) -> Problem:
    """The constraints' values, as a problem that can form their Jacobian."""
    assert problem.constraints is not None
    return _derived(problem, problem.constraints.function, LeastSquares(problem.box))


def weighted_constraints(problem: Problem, duals: Rows, y: Vector) -> Problem:
    """What the constraints add to the Lagrangian."""
    values = constraint_values(problem).function
    weighted = trace(lambda y: (dot(duals, values(y)[0])[None], []), y)
    return _derived(problem, weighted, Minimum(problem.box))


def hessian(problem: Problem, y: Vector) -> Float[Array, "n n"]:
    """The objective's Hessian, even if it has only first derivatives."""
    if not problem.is_costly:
        # The gradient has been traced already, so only its derivative can be at fault.
        with contextlib.suppress(
            TypeError, ValueError, RuntimeError, NotImplementedError
        ):
            return trace(problem.hessian, y)(y)
    return problem.differenced(y).hessian


def _kkt_conditions(problem: Problem, y: Vector, side: Array, held: Array) -> KKT:
    """`side` is that of the bounds. The duals that are `held` are frozen at zero."""
    box, free = problem.box, jnp.full_like(y, np.inf)
    lower, upper = (-free, free) if box is None else (box.lower, box.upper)
    room = jnp.where(held, 0, jnp.full(len(held), np.inf, y.dtype))
    side = jnp.zeros(len(y), side.dtype) if box is None else side
    box = Box(jnp.append(lower, -room), jnp.append(upper, room), True)
    return KKT(box, jnp.append(side, held.astype(side.dtype)))


def kkt_problem(
    problem: Problem, y: Vector, duals: Rows, side: Int[Array, " m+n"]
) -> tuple[Problem, Vector, Callable[[Vector], tuple[Vector, Rows]]]:
    """The problem whose stationary point is `y` with its duals; that point; and how to
    take such a point apart again.

    `side` covers the constraints, then the bounds. The problem's extras are all the
    outputs of `problem`.
    """
    constraints, (size, count) = problem.constraints, (len(y), len(duals))
    assert constraints is not None
    # No more than `size` are active, so the rest need not enlarge the system.
    rows = np.arange(count) if count <= size else jnp.argsort(side[:count] == 0)[:size]
    held = side[rows] == 0

    def split(z: Vector) -> tuple[Vector, Rows]:
        if count <= size:
            return z[:size], z[size:]
        places = jnp.zeros_like(duals).at[rows]
        return z[:size], places.set(z[size:], unique_indices=True)

    def lagrangian(z: Vector) -> tuple[Array, list[Array]]:
        value, extras = problem.function(z[:size])
        gaps = constraints.gaps(constraints.function(z[:size])[0], side[:count])
        total = problem.objective(value) + dot(z[size:], gaps[rows])
        return total[None], [value, *extras]

    z = jnp.append(y, duals[rows])
    layout = Layout.of(jax.ShapeDtypeStruct(z.shape, z.dtype))
    return (
        _derived(
            problem,
            trace(lagrangian, z),
            _kkt_conditions(problem, y, side[count:], held),
            layout=layout,
            output_epsilon=problem.epsilon,
        ),
        z,
        split,
    )
