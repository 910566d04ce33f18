"""The Lagrangian of a constrained problem, and its derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from optsolve._jax.closure import trace
from optsolve._linear.vectors import Vector, divide, dot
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


def _differenced(problem: Problem, y: Vector, size: Vector) -> Float[Array, "n n"]:
    """The Hessian from differences of the gradient, at points within the bounds."""
    step = problem.epsilon**0.5 * size
    up, down = problem.project(y + step), problem.project(y - step)
    moved = jnp.where(up - y >= y - down, up, down)
    points = jnp.where(np.eye(len(y) + 1, len(y), dtype=bool), moved[None], y[None])
    gradients = lax.map(lambda y: problem.with_gradient(y)[1], points)
    rows = divide(gradients[:-1] - gradients[-1:], (moved - y)[:, None])
    known = (moved != y)[:, None] & (moved != y)[None]
    return jnp.where(known, (rows + rows.T) / 2, 0)


def hessian(problem: Problem, y: Vector, size: Vector) -> Float[Array, "n n"]:
    """The objective's Hessian, even if it has only first derivatives."""
    try:
        return trace(problem.hessian, y)(y)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        # The gradient has been traced already, so only its derivative can be at fault.
        return _differenced(problem, y, size)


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
        return z[:size], jnp.zeros_like(duals).at[rows].set(
            z[size:], unique_indices=True
        )

    def lagrangian(z: Vector) -> tuple[Array, list[Array]]:
        value, extras = problem.function(z[:size])
        gaps = constraints.gaps(constraints.function(z[:size])[0], side[:count])
        return (problem.objective(value) + dot(z[size:], gaps[rows]))[None], [
            value,
            *extras,
        ]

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
