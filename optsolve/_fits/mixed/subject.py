"""One individual's joint density: of the observations, and of the effects `u`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.flatten import Statement, flatten
from optsolve._derivatives.attach import is_inexact
from optsolve._fits.data import Data
from optsolve._fits.fitted import differentiable
from optsolve._fits.individuals import for_anybody, given
from optsolve._fits.missing import without_gaps
from optsolve._fits.mixed.population import KnownPopulation, Parts, Population
from optsolve._fits.noise import noise_sd
from optsolve._fits.normal import Flat, Observed, flat_sigma, real_layout
from optsolve._fits.residuals import call_on, like_y, predict
from optsolve._jax.closure import Closure, split_arrays, trace
from optsolve._jax.jaxprs import only_last
from optsolve._jax.modes import supported_modes, without_backsolve
from optsolve._linear.vectors import Scalar, Vector, matvec
from optsolve._problem.differences import Taylor, cubic_by_differences
from optsolve._problem.layout import Layout
from optsolve._problem.optimality import Box
from optsolve._problem.problem import Problem, check_dense_size


def predictions(params: PyTree, data: Data) -> list[Array]:
    """`predict`, in the order of arguments that a `Statement` wants."""
    return predict(data, params)


class Row(NamedTuple):
    """One individual's data."""

    x: list[Array]
    observed: Observed

    @property
    def count(self) -> Any:
        y, mask, _ = self.observed
        return np.int32(y.size) if mask is None else mask.sum(dtype=np.int32)


class Study(eqx.Module):
    """What all individuals share. Its functions take the arrays of an `x` first."""

    problem: Problem  # its function gives the flat predictions of flat parameters
    sigma: Closure | None  # of `(predicted, parameters)`, if the user gave one
    density: Closure | None  # likewise, of `(y, predicted, parameters)`


class Subject(NamedTuple):
    study: Study
    population: Population | KnownPopulation
    row: Row
    cubic: Taylor | None = None  # that stands in for a costly model

    def parameters(self, u: Vector, parts: Parts) -> Vector:
        return parts.typical + self.population.random.scattered(matvec(parts.factor, u))

    def near(self, u: Vector, theta: Vector) -> "Subject":
        """Ready to be differentiated there often, by the model's Jacobian alone."""
        problem, random = given(self.study.problem, self.row.x), self.population.random
        if not problem.is_costly:
            return self
        n, seen = problem.size, self.row.observed.where_seen
        check_dense_size(problem.outputs * n, n**2, "third derivative", "Fit fewer.")

        def with_jacobian(params: Vector) -> tuple[Array, Array]:
            value, jacobian, _ = problem.with_jacobian(params)
            return seen(value), seen(jacobian.T).T

        if (box := problem.box) is not None:  # it limits no effect
            varies = random.flags(random.places)
            lower = jnp.where(varies, -np.inf, box.lower)
            box = Box(lower, jnp.where(varies, np.inf, box.upper), True)
        params = self.parameters(u, self.population.parts(theta))
        return self._replace(cubic=cubic_by_differences(with_jacobian, params, box))

    def joint(self, u: Vector, theta: Vector) -> tuple[Scalar, Any]:
        """Minus the log of the joint density, less the effects' constant.

        For normal noise, also the predictions and their standard deviations.
        """
        (x, observed), study, parts = self.row, self.study, self.population.parts(theta)
        params, prior = self.parameters(u, parts), jnp.square(u).sum() / 2
        if self.cubic is None:
            mean = differentiable(given(study.problem, x))(params)[0]
        else:
            mean = self.cubic(params)
        if study.density is not None:
            terms = study.density(x, observed.y, mean, params)
            return prior - observed.where_seen(terms).sum(), None
        mean = observed.where_seen(mean, 1)
        if study.sigma is None:
            sd = noise_sd(parts.noise, mean)
        else:
            sd = observed.where_seen(study.sigma(x, mean, params), 1)
        moments = mean, jnp.broadcast_to(sd, mean.shape)
        return prior + observed.costs(mean, sd).sum(), moments


def _row(data: Data, outputs: Layout) -> Row:
    data = without_gaps(data)
    y, mask, side = Observed.of(data, outputs)
    if mask is not None and y.size and data.density is not None:
        # The user's density may be undefined at a made-up value, but not at a real one.
        y = jnp.where(mask, y, jnp.where(mask.any(), y[mask.argmax()], 1))
    return Row(split_arrays(data.x)[0], Observed(y, mask, side))


def _with_defined_padding(
    problem: Problem, y0: Vector, outputs: Layout, data: Data
) -> Data:
    """Where the model is NaN at a masked point, make its `x` a gap, to be filled.

    Reverse mode would otherwise multiply that NaN by zero.
    """
    moving = only_last(problem.function.jaxpr.jaxpr)
    reverses = all(supported_modes(problem.function, moving))
    if data.mask is None or len(data.mask) > 1 or not reverses:
        return data
    value, jacobian, _ = given(problem, _row(data, outputs).x).with_jacobian(y0)
    finite = jnp.isfinite(value + jacobian.sum(1))
    bad = ~finite.reshape(data.mask[0].shape) & ~data.mask[0]
    alike = lambda x: eqx.is_array(x) and is_inexact(x) and x.shape == bad.shape
    gap = lambda x: jnp.where(bad, np.nan, x) if alike(x) else x
    return dataclasses.replace(data, x=jax.tree.map(gap, data.x))


def _checked_density(data: Data, y: PyTree, mean: PyTree, params: PyTree) -> PyTree:
    assert data.density is not None
    terms = call_on(data.density, y, mean, data.x, params)
    if jax.tree.map(np.shape, terms) != jax.tree.map(np.shape, y):
        raise ValueError(
            "`noise` must return the log density of each observation, shaped like "
            f"{eqx.tree_pformat(y)}, but it returned {eqx.tree_pformat(terms)}."
        )
    return jax.tree.leaves(terms)


def study_of(statement: Statement) -> tuple[Study, Vector, Callable[[Data], Row]]:
    """From one individual's statement. Also the flat start, and how to read anybody."""
    first, (problem, y0, rebuild) = statement.args, flatten(statement)
    predicted = jax.eval_shape(lambda y: rebuild(*problem.function(y))[0], y0)
    real_layout(list(problem.layout.leaves))
    outputs = real_layout(predicted, y0.dtype)
    arrays, with_arrays = split_arrays(first.x)
    whole = lambda params: statement.whole(problem.layout.unflatten(params))
    own = lambda x: dataclasses.replace(first, x=with_arrays(x))

    def model(x: list[Array], params: Vector) -> tuple[Flat, list[Array]]:
        return outputs.flatten(predict(own(x), whole(params))), []

    def sigma(x: list[Array], mean: Flat, params: Vector) -> Any:
        return flat_sigma(own(x), whole(params), outputs, mean)

    def density(x: list[Array], y: Flat, mean: Flat, params: Vector) -> Flat:
        trees = (like_y(first, outputs.unflatten(a)) for a in (y, mean))
        return outputs.flatten(_checked_density(own(x), *trees, whole(params)))  # pyright: ignore[reportCallIssue]

    flat = jnp.zeros(outputs.size, y0.dtype)
    shared = for_anybody(problem, model, arrays, y0)
    study = Study(
        dataclasses.replace(shared, function=without_backsolve(shared.function)),
        None if first.sigma_of is None else trace(sigma, arrays, flat, y0),
        None if first.density is None else trace(density, arrays, flat, flat, y0),
    )
    padded = lambda data: _with_defined_padding(study.problem, y0, outputs, data)
    return study, y0, lambda data: _row(padded(data), outputs)
