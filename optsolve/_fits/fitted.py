"""A solved fit as its errors see it, and those errors with their derivatives."""

import abc
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from optsolve._api.flatten import Statement, flatten
from optsolve._api.unknowns import split_unknowns
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.any_mode import any_mode
from optsolve._derivatives.attach import Perturbation, attach_derivative, is_inexact
from optsolve._fits.constrained import free_directions
from optsolve._fits.covariance import Directions
from optsolve._jax.closure import split_arrays
from optsolve._linear.vectors import Flag, Vector, all_finite
from optsolve._problem.lagrangian import constraint_values
from optsolve._problem.problem import Problem
from optsolve._solution import Solution


class Errors(NamedTuple):
    """Over the flat parameters."""

    covariance: Float[Array, "k k"]
    stderr: Vector
    rank: Int[Array, ""]
    saddle: Flag | None = None
    blocks: tuple[Array, ...] = ()  # the rest of a covariance too large to form

    @property
    def spreads(self) -> list[Array]:
        return [self.covariance, self.stderr, *self.blocks]


def at_solution(statement: Statement, solution: Solution) -> tuple[Problem, Vector]:
    """The problem with no robust loss, and its flat solution."""
    unknowns = split_unknowns(solution.value)[0]
    problem, y, _ = flatten(
        dataclasses.replace(statement, unknowns=unknowns, loss="linear")
    )
    if problem.size and problem.outputs and not any(problem.modes):
        raise TypeError(
            "Standard errors need the derivative of `fn`, but it calls the host "
            "through a callback, or mixes a `custom_vjp` with a `while_loop`. Give it "
            "a `jax.custom_jvp`, or use `least_squares` or `minimise` with a "
            "derivative-free solver."
        )
    return problem, y


def differentiable(
    problem: Problem, live: list[bool] | None = None, extras: bool = False
) -> Callable[[Vector], list[Array]]:
    """The problem's outputs as a function of `y`, in every mode and order.

    `live` marks the closed-over values that are being differentiated; all, if `None`.
    """
    params = problem.function.params
    live = list(map(is_inexact, params)) if live is None else live[: len(params)]
    return partial(any_mode(problem, live, dense=True, extras=extras), *params)


class Fitted(eqx.Module):
    problem: Problem
    y: Vector
    multipliers: tuple[Any, ...] = eqx.field(default=(), kw_only=True)
    curvature: Any = eqx.field(default=None, kw_only=True)  # that the solve ended with

    @property
    def free(self) -> Directions:
        """The directions in which the parameters can move without leaving the model.

        Freezing a parameter takes one away, and so does an active constraint. An active
        bound does not, as in SciPy.
        """
        problem = self.problem
        if problem.constraints is not None:
            values = differentiable(constraint_values(problem))
            return free_directions(problem, self.y, values, self.multipliers)
        if not problem.may_freeze:
            return None
        moves = ~problem.box.frozen  # pyright: ignore[reportOptionalMemberAccess]
        return jnp.diag(moves.astype(self.y.dtype))

    @abc.abstractmethod
    def errors(self, live: list[bool] | None) -> Errors:
        """`live` is `None` unless the result is being differentiated."""


def _tangents(
    rebuild: Callable[[list[Any]], Fitted], change: Perturbation, *_: Any
) -> list[Array]:
    return change.push(lambda *xs: rebuild(list(xs)).errors(change.live).spreads)


def errors_of(fitted: Fitted, success: Flag) -> Errors:
    """NaN after a failure, and differentiable where they are finite."""
    problem = fitted.problem
    if problem.size == 0 or problem.outputs == 0:
        unknown = jnp.full((problem.size,) * 2, np.nan, fitted.y.dtype)
        return Errors(unknown, jnp.diagonal(unknown), jnp.zeros((), np.int32))
    found = scheduled(lambda: fitted.errors(None))
    spreads = [jnp.where(success, x, np.nan) for x in found.spreads]
    # A success can have infinite errors, so lanes are contained whatever `throw` is.
    usable, (inputs, rebuild) = all_finite(spreads[1]), split_arrays(fitted)
    covariance, stderr, *blocks = attach_derivative(
        partial(_tangents, rebuild), inputs, spreads, usable, usable, throw=False
    )
    rank = jnp.where(success, found.rank, 0)
    return Errors(covariance, stderr, rank, found.saddle, tuple(blocks))
