"""The loop around every Krylov method, and the one verdict on its answer.

A method only proposes a correction. The residual that its recurrence carries drifts
from the true one, so that is computed after each cycle, and it alone is judged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Int

from optsolve._batching.control import select, when, while_loop
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    count,
    epsilon,
    largest,
    norm,
    probe,
)
from optsolve._solution import RESULTS, outcome

Map = Callable[[Array], Array]
Values = Inexact[Array, " n"]

# In epsilons of `|A| |x|`: what rounding may leave in a product of many operations.
_PRODUCT_ROUNDING = 64
# A solve gives up if its rate would not bring this gain, or its goal, within its limit
# of steps. Under a low limit, it is judged on this many.
_WORTHWHILE, _HORIZON = 1e3, 1_000


class Equations(NamedTuple):
    """`A x = b`, with `b` of order one, and the accuracy that is asked of `x`."""

    multiply: Map
    precondition: Map
    b: Values
    rtol: Any
    atol: Any
    norm: Callable[[Array], Scalar]
    inexact: bool  # the caller judges `x` by its effect, so a small residual is enough

    def residual_excess(self, residual: Values) -> Scalar:
        """The residual in units of its tolerance."""
        return self._excess(residual, self.atol + self.rtol * jnp.abs(self.b))

    def excess(self, residual: Values, x: Values, change: Values) -> Scalar:
        """At most one if both the residual and the last change in `x` are tolerable.

        A small residual alone can hide a large error along a weak direction.
        """
        excess = self.residual_excess(residual)
        if self.inexact:
            return excess
        allowed = self.atol * jnp.minimum(largest(x), 1) + self.rtol * jnp.abs(x)
        moving = jnp.where(excess == 0, 0, self._excess(change, allowed))
        return jnp.maximum(excess, moving)

    def _excess(self, error: Values, allowed: Array) -> Scalar:
        # The lower limit keeps the ratio, and its square, within range.
        least = epsilon(allowed.dtype) ** 2
        return self.norm(jnp.abs(error) / jnp.maximum(allowed, least))


class Cycle(NamedTuple):
    """What a method proposes."""

    correction: Values
    last_change: Values
    steps: Int[Array, ""]
    completed: Flag  # whether its own recurrence says that it reached its goal


# Of the equations, `x`, its residual and the number of steps that are left.
Method = Callable[[Equations, Values, Values, Array], Cycle]


class _Iterate(NamedTuple):
    x: Values
    residual: Values
    length: Scalar
    excess: Scalar
    steps: Int[Array, ""]
    improving: Flag


def length(x: Values) -> Scalar:
    return norm(jnp.abs(x))


def inner(a: Values, b: Values) -> Inexact[Array, ""]:
    """On long vectors this is twice as quick as a product and a sum."""
    return jnp.vdot(a, b, precision="highest")


def _restart(equations: Equations, method: Method, limit: int, old: _Iterate) -> Any:
    cycle = method(equations, old.x, old.residual, limit - old.steps)
    x = old.x + cycle.correction
    residual = equations.b - equations.multiply(x)
    size, excess = length(residual), equations.excess(residual, x, cycle.last_change)
    slowest = jnp.clip(excess, 1, _WORTHWHILE) ** (-1 / max(limit, _HORIZON))
    # A gain that the recurrence claims and the true residual lacks is lost to rounding.
    improving = size < old.length * jnp.where(cycle.completed, 0.5, slowest)
    improving |= excess < old.excess / 2
    new = _Iterate(x, residual, size, excess, old.steps + cycle.steps, improving)
    kept = old._replace(steps=new.steps, length=size, improving=jnp.asarray(False))
    return select(jnp.isfinite(size), new, kept)


def _is_at_rounding_floor(equations: Equations, x: Values, residual: Values) -> Flag:
    """Whether `x` solves a system within rounding of this one, and means something."""
    eps, size, target = epsilon(x.dtype), largest(x), largest(equations.b)
    # Products with two generic vectors give the size of each row: one might cancel.
    probes = probe(2 * len(x), x.dtype).reshape(2, -1)
    terms = size * jnp.abs(lax.map(equations.multiply, probes)).max(0)
    stable = largest(residual) <= _PRODUCT_ROUNDING * eps * (largest(terms) + target)
    # A large row may hide an unsolved small one, and a huge `x` is stable for any
    # singular system. So each row must also have a third of its digits right.
    allowed = equations.atol + eps ** (1 / 3) * jnp.minimum(terms, target)
    return stable & (jnp.abs(residual) <= allowed).all()


def iterate(
    equations: Equations, method: Method, start: Values | None, limit: int
) -> tuple[Values, Int[Array, ""], Int[Array, ""]]:
    """The solution, its result code and the number of steps taken."""
    x = jnp.zeros_like(equations.b) if start is None else start
    residual = equations.b if start is None else equations.b - equations.multiply(x)
    # Always run a cycle: even for `b = 0`, it shows whether the operator is finite.
    excess = jnp.full((), np.inf, x.real.dtype)
    last = while_loop(
        lambda it: (it.excess > 1) & it.improving & (it.steps < limit),
        lambda it: _restart(equations, method, limit, it),
        _Iterate(x, residual, length(residual), excess, count(), jnp.asarray(True)),
    )
    solved = last.excess <= 1
    if not equations.inexact:
        at_floor = lambda: _is_at_rounding_floor(equations, last.x, last.residual)
        solved = when(~solved, at_floor, solved)
    code = outcome(
        (solved, RESULTS.successful),
        (~jnp.isfinite(last.length) & (last.steps <= 1), RESULTS.nonfinite_input),
        (~jnp.isfinite(last.length), RESULTS.breakdown),
        (last.steps >= limit, RESULTS.max_steps_reached),
        otherwise=RESULTS.stagnation,
    )
    return last.x, code, last.steps
