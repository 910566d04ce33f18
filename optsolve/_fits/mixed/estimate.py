"""The population's maximum likelihood, and its derivatives in the data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from optsolve._batching.containment import invalidate
from optsolve._derivatives.attach import (
    Perturbation,
    attach_derivative,
    floats_in,
    with_floats_in,
)
from optsolve._driver.reporting import ProgressBar
from optsolve._fits.covariance import Covariance, from_hessian
from optsolve._fits.mixed.cohort import Cohort
from optsolve._fits.mixed.marginal import (
    Approximation,
    Marginal,
    Mode,
    Terms,
    expand,
    following,
    mode_inverse,
)
from optsolve._fits.mixed.mode import find_mode
from optsolve._fits.mixed.outer import Expansion, Maximum, maximise
from optsolve._fits.mixed.population import Population
from optsolve._fits.mixed.subject import Row, Study, Subject
from optsolve._jax.closure import split_arrays
from optsolve._linear.vectors import Flag, Vector, matvec
from optsolve._problem.optimality import Box
from optsolve._solution import SUCCESS

_SINGULAR = (
    "The derivative of this fit is undefined: the data do not determine every "
    "parameter. Freeze those with an infinite `stderr`, using `bounds`."
)


class Likelihood(NamedTuple):
    cohort: Any  # a `Cohort`
    population: Population
    box: Box
    how: Approximation


def _visit(study: Study, _: Vector, shared: tuple, row: Row, last: Mode) -> Marginal:
    population, how, theta, before, recheck = shared
    subject = Subject(study, population, row)
    start = last.u + matvec(last.slope, theta - before)
    peak = find_mode(subject, theta, jnp.where(jnp.isfinite(start), start, 0), recheck)
    return expand(subject._replace(cubic=peak.cubic), how, peak.u, theta, peak.settled)


def _expansion(
    likelihood: Likelihood, theta: Vector, last: Expansion, recheck: Flag
) -> Expansion:
    cohort, population, _, how = likelihood
    shared = population, how, theta, last.theta, recheck
    each = cohort.map(_visit, shared, last.each.mode)
    return Expansion(theta, cohort.summed(each.terms), each)


def unstarted(cohort: Cohort, theta: Vector, effects: int, counts: Any) -> Expansion:
    """`counts` are each individual's observations."""
    n, k, none = len(theta), effects, 0 * counts
    zeros = lambda *shape: cohort.arrays.zeros((len(counts), *shape), theta.dtype)
    terms = Terms(zeros(), zeros(n), zeros(n, n), zeros(n, n), none, counts, none)
    modes = Mode(zeros(k), zeros(k, n), zeros(k), zeros(k))
    return Expansion(theta, cohort.summed(terms), Marginal(terms, modes))


def covariance_at(
    box: Box, theta: Vector, total: Terms, conditional: bool = False
) -> Covariance:
    """`conditional` holds the parameters on a bound, and not only the frozen."""
    held = ~box.free(theta, total.gradient)
    free = jnp.diag((~held if conditional else ~box.frozen).astype(theta.dtype))
    return from_hessian(total.hessian, total.gradient, theta, free, held)[0]


def _tangents(
    rebuild: Callable[[list[Any]], Likelihood],
    like: Expansion,
    throw: bool,
    change: Perturbation,
    outputs: list[Array],
    _: Any,
) -> list[Array]:
    """The implicit function theorem, for the modes and then for `theta`."""
    here, at = rebuild(change.primals), with_floats_in(like, outputs)
    subject = lambda x, row: Subject(x.cohort.study, x.population, row)
    respond = lambda row, u: mode_inverse(subject(here, row), u, at.theta)
    inverses = jax.vmap(respond)(here.cohort.rows, at.each.mode.u)

    def evaluated(*inputs: Array) -> Expansion:
        there, theta = rebuild(list(inputs[:-1])), inputs[-1]

        def one(row: Row, u: Vector, inverse: Array) -> Marginal:
            inverse = jnp.where(row.count > 0, inverse, 0)
            u = following(subject(there, row), inverse, u, theta)
            return expand(subject(there, row), there.how, u, theta, jnp.asarray(True))

        each = jax.vmap(one)(there.cohort.rows, at.each.mode.u, inverses)
        return Expansion(theta, there.cohort.summed(each.terms), each)

    def bound(*inputs: Array) -> Vector:
        box = rebuild(list(inputs)).box
        return jnp.where(at.theta <= box.lower, box.lower, box.upper)

    free = here.box.free(at.theta, at.total.gradient)
    d_held = jnp.where(free, 0, change.push(bound))
    pushed = change.plus(at.theta, d_held).push(
        lambda *xs: evaluated(*xs).total.gradient
    )
    inverse = covariance_at(here.box, at.theta, at.total, conditional=True)
    d_theta = d_held - inverse.units * matvec(inverse.matrix, inverse.units * pushed)
    singular = ~inverse.identified[: here.population.random.size].all()
    error = _SINGULAR if throw else None
    d_theta = invalidate(d_theta, singular, change.tangents, error)
    return change.plus(at.theta, d_theta).push(lambda *xs: floats_in(evaluated(*xs)))


def estimate(
    likelihood: Likelihood,
    start: Expansion,
    max_steps: int | None,
    throw: bool = False,
    progress: bool = False,
) -> Maximum:
    held = likelihood.cohort.held
    inputs, rebuild = split_arrays(likelihood)
    if not held:
        likelihood, start = rebuild(lax.stop_gradient(inputs)), lax.stop_gradient(start)
    bar = ProgressBar("step") if progress else None
    observe = None if bar is None else bar.count_step
    evaluate = partial(_expansion, likelihood)
    end = maximise(evaluate, start, likelihood.box, max_steps, observe, held)
    if bar is not None:
        bar.close_after(end.code)
    if held:
        return end
    like = jax.tree.map(lambda x: np.zeros((), x.dtype), end.best)
    rule, solved = partial(_tangents, rebuild, like, throw), end.code == SUCCESS
    floats = floats_in(end.best)
    floats = attach_derivative(rule, inputs, floats, solved, solved, throw)
    return end._replace(best=with_floats_in(end.best, floats))
