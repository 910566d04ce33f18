"""Conjugate gradients and BiCGStab (Saad, 2003, algorithms 9.1 and 7.7).

Lineax's test their scalars against fixed thresholds. Its CG stops at once if the
preconditioner is negative, and gives NaN for a small or a large float32 operator. Its
BiCGStab gives NaN if half a step is exact. These need no threshold and no sign.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from optsolve._batching.control import while_loop
from optsolve._linear.iterative import Cycle, Equations, Values, inner
from optsolve._linear.vectors import Flag, count, divide, epsilon, largest


class _Step(NamedTuple):
    change: Values
    residual: Values
    memory: Any
    broken: Flag  # whether another step would divide by zero


class _Run(NamedTuple):
    correction: Values
    step: _Step
    steps: Int[Array, ""]
    completed: Flag


def _run(
    advance: Callable[[Values, Any], _Step],
    memory: Any,
    equations: Equations,
    x: Values,
    residual: Values,
    budget: Array,
) -> Cycle:
    floor = epsilon(x.dtype) * largest(residual)

    def body(run: _Run) -> _Run:
        step = advance(run.step.residual, run.step.memory)
        correction = run.correction + step.change
        excess = equations.excess(step.residual, x + correction, step.change)
        completed = (excess <= 1) | ~(largest(step.residual) > floor)
        return _Run(correction, step, run.steps + 1, completed)

    zeros, no = jnp.zeros_like(x), jnp.asarray(False)
    run = while_loop(
        lambda run: ~run.completed & ~run.step.broken & (run.steps < budget),
        body,
        _Run(zeros, _Step(zeros, residual, memory, no), count(), no),
    )
    # After a breakdown the last change is zero, which says nothing of the error.
    change = jnp.where(run.step.broken, run.correction, run.step.change)
    return Cycle(run.correction, change, run.steps, run.completed)


def cg_cycle(equations: Equations, x: Values, residual: Values, budget: Array) -> Cycle:
    def advance(residual: Values, memory: tuple[Values, Array]) -> _Step:
        direction, previous = memory
        preconditioned = equations.precondition(residual)
        weight = inner(residual, preconditioned)
        direction = preconditioned + divide(weight, previous) * direction
        image = equations.multiply(direction)
        step = divide(weight, inner(direction, image))
        memory = direction, weight
        return _Step(step * direction, residual - step * image, memory, step == 0)

    memory = jnp.zeros_like(x), jnp.zeros((), x.dtype)
    return _run(advance, memory, equations, x, residual, budget)


def bicgstab_cycle(
    equations: Equations, x: Values, shadow: Values, budget: Array
) -> Cycle:
    def advance(residual: Values, memory: tuple[Values, Array]) -> _Step:
        direction, ratio = memory
        rho = inner(shadow, residual)
        direction = residual + rho * ratio * direction
        first = equations.precondition(direction)
        image = equations.multiply(first)
        alpha = divide(rho, inner(shadow, image))
        halfway = residual - alpha * image
        second = equations.precondition(halfway)
        turn = equations.multiply(second)
        omega = divide(inner(turn, halfway), inner(turn, turn))
        memory = direction - omega * image, divide(alpha, rho * omega)
        change = alpha * first + omega * second
        return _Step(change, halfway - omega * turn, memory, memory[1] == 0)

    memory = jnp.zeros_like(x), jnp.zeros((), x.dtype)
    return _run(advance, memory, equations, x, shadow, budget)
