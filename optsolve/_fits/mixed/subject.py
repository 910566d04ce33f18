"""One individual's joint density: of the observations, and of the effects `u`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array, Bool, Float, PyTree

from optsolve._api.flatten import Statement, flat_like
from optsolve._derivatives.attach import is_inexact
from optsolve._fits.data import Data
from optsolve._fits.fitted import differentiable
from optsolve._fits.individuals import flatten_first, for_each, individual
from optsolve._fits.missing import without_gaps
from optsolve._fits.mixed.population import Population
from optsolve._fits.residuals import predict
from optsolve._jax.closure import Closure, split_arrays, trace
from optsolve._jax.jaxprs import rewrite
from optsolve._jax.modes import supported_modes
from optsolve._linear.vectors import Scalar, Vector, matvec
from optsolve._problem.layout import Layout, is_complex
from optsolve._problem.problem import Problem, jacobian_rows

_LOG_ROOT_TAU = float(np.log(2 * np.pi) / 2)


def predictions(params: PyTree, data: Data) -> list[Array]:
    """`predict`, in the order of arguments that a `Statement` wants."""
    return predict(data, params)


def _without_backsolve(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """Diffrax's `BacksolveAdjoint` has first derivatives only, and they approximate
    those of the loop inside it, which has all."""
    if eqn.primitive.name != "custom_vjp_call":
        return eqn
    body = eqn.params["call_jaxpr"]
    loops = (e.source_info.traceback for e in body.eqns if e.primitive.name == "while")
    callers = {
        frame.function_name for stack in loops if stack for frame in stack.frames
    }
    if "_loop_backsolve" not in callers:
        return eqn
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})


class Row(eqx.Module):
    """One individual's data. Masked entries hold harmless numbers."""

    x: PyTree
    y: Float[Array, " m"]
    mask: Bool[Array, " m"] | None

    @property
    def observed(self) -> Any:
        return np.bool_(self.y.size > 0) if self.mask is None else self.mask.any()


class Study(eqx.Module):
    """What all individuals share. Its functions take the arrays of an `x` first."""

    problem: Problem  # its function gives the flat predictions of flat parameters
    density: Closure | None  # of `(y, predicted, parameters)`, if the user gave one
    population: Population

    def predicted(self, row: Row, params: Vector) -> Float[Array, " m"]:
        function = self.problem.function
        function = dataclasses.replace(function, params=[*function.params, *row.x])
        problem = dataclasses.replace(self.problem, function=function)
        return differentiable(problem)(params)[0]

    def joint(self, row: Row, u: Vector, theta: Vector) -> tuple[Scalar, Array | None]:
        """Minus the log of the joint density, less the effects' constant.

        For normal noise, also the predictions and their standard deviations.
        """
        typical, factor, noise = self.population.parts(theta)
        params = typical + self.population.random.scattered(matvec(factor, u))
        mean = self.predicted(row, params)
        if row.mask is not None and self.density is None:
            mean = jnp.where(row.mask, mean, 1)
        if self.density is None:
            sd = noise_sd(noise, mean)
            terms = (
                jnp.square((mean - row.y) * (1 / sd)) / 2 + jnp.log(sd) + _LOG_ROOT_TAU
            )
            moments = jnp.stack([mean, jnp.broadcast_to(sd, mean.shape)])
        else:
            terms, moments = -self.density(row.x, row.y, mean, params), None
        if row.mask is not None:
            terms = jnp.where(row.mask, terms, 0)
        return terms.sum() + jnp.square(u).sum() / 2, moments


def noise_sd(noise: dict[str, Any], mean: Array) -> Array:
    if "proportional" not in noise:
        return noise["additive"]
    if "additive" not in noise:
        return noise["proportional"] * jnp.abs(mean)
    return jnp.sqrt(noise["additive"] ** 2 + jnp.square(noise["proportional"] * mean))


def _traced(
    first: Data,
    noise: Any,
    whole: Callable[[Vector], PyTree],
    y0: Vector,
    outputs: Layout,
) -> tuple[Closure, Closure | None]:
    """The model and the user's density, if any, of the arrays of anybody's `x`."""
    arrays, with_arrays = split_arrays(first.x)

    def flat(x: list[Array], params: Vector) -> tuple[Array, list[Array]]:
        data = dataclasses.replace(first, x=with_arrays(x))
        return outputs.flatten(predict(data, whole(params))), []

    def density(x: list[Array], y: Array, mean: Array, params: Vector) -> Array:
        treedef = jax.tree.structure(first.y)
        y, mean = (treedef.unflatten(outputs.unflatten(a)) for a in (y, mean))
        terms = noise(y, mean, with_arrays(x), whole(params))
        if jax.tree.map(np.shape, terms) != jax.tree.map(np.shape, y):
            raise ValueError(
                "`noise` must return the log density of each observation, shaped like "
                f"{eqx.tree_pformat(y)}, but it returned {eqx.tree_pformat(terms)}."
            )
        return outputs.flatten(jax.tree.leaves(terms))

    model, y = trace(flat, arrays, y0), jnp.zeros(outputs.size, y0.dtype)
    model = dataclasses.replace(model, jaxpr=rewrite(model.jaxpr, _without_backsolve))
    return model, trace(density, arrays, y, y, y0) if callable(noise) else None


def _row(data: Data, outputs: Layout) -> Row:
    data = without_gaps(data)
    x = list(filter(eqx.is_array, jax.tree.leaves(data.x)))
    y = outputs.flatten(jax.tree.leaves(data.y))
    if data.mask is None or y.size == 0:
        return Row(x, y, None)
    mask = flat_like(data.mask, outputs) != 0
    # The user's density may be undefined at a made-up value, but not at a real one.
    return Row(x, jnp.where(mask, y, jnp.where(mask.any(), y[mask.argmax()], 1)), mask)


def _with_defined_padding(
    model: Closure, y0: Vector, data: Data, outputs: Layout
) -> Data:
    """Where the model is NaN at a masked point, make its `x` a gap, to be filled.

    Reverse mode would otherwise multiply that NaN by zero.
    """
    moving = [False] * (len(model.jaxpr.in_avals) - 1) + [True]
    if (
        data.mask is None
        or len(data.mask) > 1
        or not all(supported_modes(model, moving))
    ):
        return data
    value, rows = jacobian_rows(lambda y: model(_row(data, outputs).x, y)[0], y0)
    finite = jnp.isfinite(value + rows.sum(0))
    bad = ~finite.reshape(data.mask[0].shape) & ~data.mask[0]
    alike = lambda x: eqx.is_array(x) and is_inexact(x) and x.shape == bad.shape
    gap = lambda x: jnp.where(bad, np.nan, x) if alike(x) else x
    return dataclasses.replace(data, x=jax.tree.map(gap, data.x))


def traced(
    statement: Statement, noise: Any
) -> tuple[Problem, Vector, Closure | None, Row]:
    """The model, its flat start, the user's density if any, and everybody's rows."""
    problem, y0, outputs = flatten_first(statement)
    if any(map(is_complex, problem.layout.leaves + outputs.leaves)):
        raise TypeError("`mixed_fit` needs real parameters and real observations.")
    whole = lambda params: statement.whole(problem.layout.unflatten(params))
    model, density = _traced(individual(statement.args, 0), noise, whole, y0, outputs)
    row = lambda data: _row(_with_defined_padding(model, y0, data, outputs), outputs)
    rows = for_each(row, statement.args)
    return dataclasses.replace(problem, function=model), y0, density, rows
