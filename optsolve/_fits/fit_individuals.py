"""`fit_individuals`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.compilation import compiled
from optsolve._api.flatten import Statement
from optsolve._api.solve import Settings
from optsolve._api.unknowns import split_unknowns
from optsolve._batching.errors import raise_if
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.attach import Perturbation, attach_derivative
from optsolve._fits.covariance import safe_sqrt
from optsolve._fits.curve_fit import curve_fit
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.fit import Fit, Uncertainty
from optsolve._fits.front_end import Entry
from optsolve._fits.global_result import GlobalFit
from optsolve._fits.individuals import (
    call_model,
    count_individuals,
    for_each,
    individual,
    with_float_data,
)
from optsolve._fits.mixed.cohort import Traced
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.mixed.marginal import (
    Approximation,
    conditional,
    following,
    mode_inverse,
)
from optsolve._fits.mixed.mode import find_mode
from optsolve._fits.mixed.population import KnownPopulation
from optsolve._fits.mixed.subject import Row, Subject, predictions
from optsolve._fits.residuals import like_y
from optsolve._fits.simulate import check_fit
from optsolve._jax.closure import split_arrays
from optsolve._linear.vectors import Vector, all_finite, matmul
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._problem.layout import Layout
from optsolve._solution import (
    RESULT_NAMES,
    RESULTS,
    SUCCESS,
    Solution,
    from_code,
    outcome,
    to_code,
)


def _tangents(
    rebuild: Callable[[list[Any]], tuple[Subject, Vector]],
    how: Approximation,
    change: Perturbation,
    outputs: list[Array],
    _: Any,
) -> list[Array]:
    subject, theta = rebuild(change.primals)
    inverse = mode_inverse(subject, outputs[0], theta)

    def moved(*inputs: Array) -> list[Array]:
        subject, theta = rebuild(list(inputs))
        u = following(subject, inverse, outputs[0], theta)
        return [u, *conditional(subject, how, u, theta)]

    return change.push(moved)


def _one(
    statement: Statement, cohort: Traced, fit: MixedFit, throw: bool, row: Row
) -> Fit:
    theta = cohort.start
    layout = Layout.of(statement.unknowns, theta.dtype)
    known = KnownPopulation(fit._variation.factor, fit.noise, fit._random)
    known = jax.tree.map(lambda x: x.astype(theta.dtype), known)
    subject = Subject(cohort.study, known, row)

    def search() -> tuple[Any, list[Array]]:
        typical = jnp.zeros(len(known.factor), theta.dtype)
        peak = find_mode(subject, theta, typical, jnp.asarray(False))
        near = subject._replace(cubic=peak.cubic)
        return peak.settled, [peak.u, *conditional(near, fit._how, peak.u, theta)]

    settled, found = scheduled(search)
    code = outcome(
        (~fit.success, fit.result),
        (~all_finite(row.observed.y), RESULTS.nonfinite_input),
        (~all_finite(found[1]), RESULTS.nonfinite),
        (~settled, RESULTS.stalled),
        otherwise=RESULTS.successful,
    )
    (inputs, rebuild), solved = split_arrays((subject, theta)), code == SUCCESS
    rule = partial(_tangents, rebuild, fit._how)
    u, cost, root = attach_derivative(rule, inputs, found, solved, solved, throw)
    params = subject.parameters(
        jnp.where(solved, u, 0), subject.population.parts(theta)
    )
    root = fit._random.scattered(jnp.where(solved, root, np.nan))
    covariance, value = matmul(root.T, root), statement.whole(layout.unflatten(params))
    stderr = layout.unflatten(safe_sqrt(jnp.diagonal(covariance)))
    errors = covariance, stderr, jnp.int32(0), row.count, fit._noise, None, None
    solution = Solution(value, from_code(code), cost, None, {}, None, None)
    return Fit(solution, Uncertainty(*errors), fit._level)


@partial(compiled, uses=call_model)
def _compiled(
    statement: Statement, settings: Settings, fit: MixedFit
) -> tuple[Fit, None]:
    data = with_float_data(statement.args, statement.whole(statement.unknowns))
    cohort = Traced.of(dataclasses.replace(statement, args=data))
    one = partial(_one, statement, cohort, fit, settings.throw)
    return jax.vmap(one)(cohort.rows), None


def _describe(code: Any) -> str:
    return (
        f"`fit_individuals` ended with `RESULTS.{RESULT_NAMES[int(code)]}`. Check that "
        "`fit` succeeded, that gaps in `y` are masked, and that the predictions for "
        "that individual are finite."
    )


def _raise_on_failure(fits: Fit, *_: Any) -> None:
    check = lambda code: raise_if(code != SUCCESS, _describe, code)
    jax.vmap(check)(to_code(fits.result))


_ENTRY = Entry(
    "fit_individuals",
    "least_squares",
    predictions,
    "model",
    _raise_on_failure,
    individual,
)


def _with_shared_held(data: Data, fit: GlobalFit, throw: bool) -> Fit:
    own, shared = fit._sharing.parted(split_unknowns(fit.value)[0])
    first = fit._individual(fit.value, 0)
    start = eqx.combine(jax.tree.map(lambda x: jnp.median(x, 0), own), first)
    given = [jax.tree.map(lambda x, far=far: far, own) for far in (-np.inf, np.inf)]
    if fit._bounds is not None:
        given = [fit._sharing.parted(fit._individual(x, 0))[0] for x in fit._bounds]
    lower, upper = (eqx.combine(side, shared) for side in given)

    def one(data: Data) -> Fit:
        options: Any = {k: like_y(data, x) for k, x in data.lists.items()}
        options.setdefault("sigma", data.sigma_of)
        options |= {"bounds": (lower, upper), "throw": throw, "level": fit._level}
        absolute = fit._noise.parameters == 0
        return curve_fit(
            data.model, data.x, data.y, start, absolute_sigma=absolute, **options
        )

    return for_each(one, data)


def fit_individuals(
    model: Model,
    x: PyTree,
    y: PyTree,
    fit: Fit,
    *,
    mask: PyTree = None,
    sigma: PyTree = None,
    below: PyTree = None,
    above: PyTree = None,
    throw: bool = True,
) -> Fit:
    """Each new individual's most probable parameters, with the population held fixed.

    The result is a batch with a `Fit` for each row of `y`. Its `stderr` holds
    conditional standard deviations, so `derive` forecasts with them. An individual with
    no observations gets the typical values and the population's spread.

    Given a global fit, it holds the shared parameters and fits the others, as
    `curve_fit` would. The other arguments are as for the fit.
    """
    check_fit(fit)
    data = checked_data(model, x, y, sigma, mask, below, above)
    count_individuals(data)
    fit._noise.check_prediction(sigma)
    if isinstance(fit, GlobalFit):
        return _with_shared_held(data, fit, throw)
    if not isinstance(fit, MixedFit):
        raise TypeError(
            "`fit` must be of a population, from `mixed_fit` or `global_fit`. To fit "
            "individuals that share nothing, map `curve_fit` over them."
        )
    if data.sigma is not None:
        raise TypeError("`sigma` must be the function that `mixed_fit` was given.")
    compute, solver = _compiled.with_last(fit), LevenbergMarquardt()
    return _ENTRY.run(compute, solver, fit.value, data, throw=throw)
