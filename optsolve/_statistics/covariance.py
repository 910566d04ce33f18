"""The covariance of fitted parameters, from the Jacobian at the solution."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from optsolve._api.flatten import Statement, flatten
from optsolve._api.unknowns import split_unknowns
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.any_mode import any_mode
from optsolve._derivatives.attach import Perturbation, attach_derivative
from optsolve._jax.closure import split_arrays
from optsolve._linear import kernels
from optsolve._linear.vectors import Vector, all_finite, epsilon, norm, normaliser
from optsolve._problem.losses import robust_residual
from optsolve._problem.problem import Problem, jacobian_rows
from optsolve._solution import Solution
from optsolve._statistics.gram import inverse_gram


class Uncertainty(NamedTuple):
    covariance: Float[Array, "n n"]
    stderr: PyTree
    rank: Int[Array, ""]
    dof: Int[Array, ""]


class _Fitted(eqx.Module):
    """A solved fit. Its problem gives the residuals before any robust loss."""

    problem: Problem
    y: Vector
    f_scale: Any
    observations: Int[Array, ""]
    loss: str = eqx.field(static=True)
    absolute_sigma: bool = eqx.field(static=True)

    @property
    def free(self) -> Bool[Array, " n"]:
        if not self.problem.may_freeze:
            return jnp.ones(self.problem.size, bool)
        return jnp.not_equal(self.problem.lower, self.problem.upper)  # pyright: ignore[reportArgumentType]


def _under_loss(
    fitted: _Fitted, residual: Float[Array, " m"], columns: Float[Array, "n m"]
) -> tuple[Array, Array]:
    """Weight each observation by the curvature of its loss, as SciPy does."""
    if fitted.loss == "linear":
        return residual, columns
    robust = partial(robust_residual, loss=fitted.loss, f_scale=fitted.f_scale)
    slope = jax.grad(lambda r: jnp.square(robust(r)).sum() / 2)
    curvature = jax.jvp(slope, (residual,), (residual * 0 + 1,))[1]
    weights = jnp.sqrt(jnp.maximum(curvature, epsilon(residual.dtype)))
    return robust(residual), columns * weights[None]


def _sqrt(x: Array) -> Array:
    """With a finite derivative at zero, where frozen parameters and exact fits land."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _estimate(
    fitted: _Fitted, residual: Float[Array, " m"], columns: Float[Array, "n m"]
) -> Uncertainty:
    free = fitted.free
    residual, columns = _under_loss(fitted, residual, columns)
    columns = jnp.where(free[:, None], columns, 0)
    units = normaliser(norm(columns))
    inverse, independent, identified = inverse_gram(columns * units[:, None])
    rank = independent.sum(dtype=np.int32)
    dof = fitted.observations - rank
    if not fitted.absolute_sigma:
        unit = normaliser(norm(residual))  # so that no square overflows
        variance = jnp.square(residual * unit).sum()
        variance /= jnp.maximum(dof, 1).astype(variance.dtype)
        inverse, units = inverse * variance, units / unit
        identified &= dof > 0

    def reported(x: Array, known: Array, moves: Array) -> Array:
        x = jnp.where(moves, jnp.where(known, x, np.inf), 0)
        return jnp.where(all_finite(columns), x, np.nan)

    both = lambda flags: flags[:, None] & flags[None]
    covariance = inverse * (units[:, None] * units[None])
    return Uncertainty(
        reported(covariance, both(identified), both(free)),
        reported(_sqrt(kernels.diagonal(inverse)) * units, identified, free),
        rank,
        dof,
    )


def _tangents(
    rebuild: Callable[[list[Any]], _Fitted], change: Perturbation, *_: Any
) -> list[Array]:
    def estimate(*inputs: Array) -> list[Array]:
        fitted = rebuild(list(inputs))
        params = fitted.problem.function.params
        live = change.live[: len(params)]
        function = any_mode(fitted.problem, live, extras=False, dense=True)
        found = jacobian_rows(lambda y: function(*params, y)[0], fitted.y)
        return list(_estimate(fitted, *found)[:2])

    return change.push(estimate)


def _at_solution(fitted: _Fitted) -> Uncertainty:
    residual, jacobian, _ = fitted.problem.with_jacobian(fitted.y)
    return _estimate(fitted, residual, jacobian.T)


def uncertainty_of(
    statement: Statement,
    solution: Solution,
    observations: Int[Array, ""],
    absolute_sigma: bool,
) -> Uncertainty:
    """`observations` is the number of real residuals that are not masked out."""
    unknowns = split_unknowns(solution.value)[0]
    problem, y, _ = flatten(
        dataclasses.replace(statement, unknowns=unknowns, loss="linear")
    )
    if problem.size == 0 or problem.outputs == 0:
        unknown = jnp.full((problem.size,) * 2, np.nan, y.dtype)
        stderr = problem.layout.unflatten(jnp.diagonal(unknown))
        return Uncertainty(unknown, stderr, jnp.zeros_like(observations), observations)
    if not any(problem.modes):
        raise TypeError(
            "Standard errors need the derivative of `model`, but it calls the host "
            "through a callback, or mixes a `custom_vjp` with a `while_loop`. Give it "
            "a `jax.custom_jvp`, or use `least_squares` with a derivative-free solver."
        )
    fitted = _Fitted(
        problem, y, statement.f_scale, observations, statement.loss, absolute_sigma
    )
    *spreads, rank, _ = scheduled(lambda: _at_solution(fitted))
    spreads = [jnp.where(solution.success, x, np.nan) for x in spreads]
    rank = jnp.where(solution.success, rank, 0)

    # A success can have infinite errors, so lanes are contained whatever `throw` is.
    usable, (inputs, rebuild) = all_finite(spreads[1]), split_arrays(fitted)
    covariance, stderr = attach_derivative(
        partial(_tangents, rebuild), inputs, spreads, usable, usable, throw=False
    )
    stderr = problem.layout.unflatten(stderr)
    return Uncertainty(covariance, stderr, rank, observations - rank)
