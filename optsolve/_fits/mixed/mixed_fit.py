"""`mixed_fit`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from optsolve._api.arguments import accepts
from optsolve._api.compilation import compiled, is_eager
from optsolve._api.failure import advice
from optsolve._api.flatten import Statement
from optsolve._api.solve import Settings
from optsolve._batching.errors import raise_if
from optsolve._fits.data import Data, Model, checked_data
from optsolve._fits.front_end import Entry, starting_values
from optsolve._fits.individuals import (
    call_model,
    count_individuals,
    individual,
    with_float_data,
)
from optsolve._fits.intervals import Inference, check_choice
from optsolve._fits.mixed.cohort import Cohort, Held, Traced
from optsolve._fits.mixed.effects import checked_random, with_blocks
from optsolve._fits.mixed.estimate import Likelihood, estimate, unstarted
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.mixed.marginal import Approximation
from optsolve._fits.mixed.outer import small_program
from optsolve._fits.mixed.population import NOISE_TERMS
from optsolve._fits.mixed.report import assembled
from optsolve._fits.mixed.start import Start, glance, inherited, starting
from optsolve._fits.mixed.subject import predictions
from optsolve._jax.closure import is_tracer
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._problem.problem import check_dense_size
from optsolve._solution import RESULT_NAMES, SUCCESS, to_code

_MOST_POINTS = 10_000  # of quadrature, for each individual
_MOST_NODES = 100  # beyond, the outer weights underflow
_MOST_EFFECTS = 32  # their factorisation is unrolled


class _Options(NamedTuple):
    start: Start
    how: Approximation
    inference: Inference


def _fitted(
    cohort: Cohort, statement: Statement, settings: Settings, options: _Options
) -> tuple[MixedFit, None]:
    start, how, inference = options
    each = cohort.map(glance, start.random)
    begin = small_program(starting, cohort.held)
    population, theta, box = begin(start, cohort.summed(each))
    check_dense_size(
        len(each.finite), len(theta) ** 2, "array of Hessians", "Fit fewer."
    )
    likelihood = Likelihood(cohort, population, box, how)
    first = unstarted(cohort, theta, len(population.basis), each.observations)
    limit = settings.max_steps
    found = estimate(likelihood, first, limit, settings.throw, settings.progress)
    return assembled(statement, likelihood, found, inference, limit), None


@partial(compiled, uses=call_model)
def _compiled(statement: Statement, *rest: Any) -> tuple[MixedFit, None]:
    data = with_float_data(statement.args, statement.whole(statement.unknowns))
    statement = dataclasses.replace(statement, args=data)
    return _fitted(Traced.of(statement), statement, *rest)


def with_noise(
    data: Data, noise: Any, earlier: MixedFit | None
) -> tuple[Data, tuple[str, ...]]:
    """`data` with any density of the user's, and the noise levels to estimate."""
    if data.sigma is not None or data.covariance is not None:
        raise TypeError(
            "`sigma` must be a function `(predicted, x, params)` here. Put known "
            'standard deviations in `x`, and pass `lambda _, x, p: x["sd"]`.'
        )
    if data.sigma_of is not None:
        if noise is not None:
            raise ValueError("`sigma` replaces `noise`. Give one of them.")
        return data, ()
    if noise is None and earlier is not None:
        if not earlier.noise:
            raise ValueError(
                "The earlier fit had a function as `sigma` or `noise`, and a result "
                "holds arrays only. Pass that function again."
            )
        return data, tuple(earlier.noise)
    if not callable(noise):
        check_choice(
            "noise", "additive" if noise is None else noise, tuple(NOISE_TERMS)
        )
        return data, NOISE_TERMS[noise or "additive"]
    if not accepts(noise, 4):
        raise TypeError(
            "`noise` must take four arguments, `(y, predicted, x, params)`. A function "
            "that gives standard deviations goes in `sigma`."
        )
    if data.below is not None:
        raise ValueError(
            "`below` and `above` need normal noise. With your own `noise`, put the "
            "flags in `x` and return the log probability there."
        )
    return dataclasses.replace(data, density=noise), ()


def _checked_start(
    statement: Statement,
    random: Any,
    correlated: Any,
    levels: tuple[str, ...],
    earlier: MixedFit | None,
) -> Start:
    unknowns, factor, noise = statement.unknowns, None, {}
    if random is not None:
        effects, spreads = checked_random(random, unknowns)
    elif earlier is not None:
        effects, spreads = earlier._random, [earlier._variation.spread[0]]
    else:
        raise TypeError(
            "`random` must give a starting standard deviation for each parameter that "
            'varies between individuals, as in `random={"rate": 0.3}`.'
        )
    if random is not None or correlated is not None:
        effects = with_blocks(effects, correlated, unknowns)
    if earlier is not None:
        factor, noise = inherited(earlier, effects)
    factor = factor if random is None else None
    return Start(unknowns, statement.bounds, spreads, factor, noise, effects, levels)


def _checked_approximation(
    data: Data, method: Any, nodes: Any, k: int
) -> Approximation:
    check_choice("method", method, ("laplace", "foce"))
    if data.density is not None and method == "foce":
        raise ValueError(
            '`method="foce"` needs the expected information, which is not known for '
            'your own `noise`. Use `method="laplace"`, or `sigma`, `below` and `above`.'
        )
    if not isinstance(nodes, int | np.integer) or nodes < 1:
        raise ValueError(f"`nodes` must be a positive integer, but got {nodes!r}.")
    if k > _MOST_EFFECTS:
        raise ValueError(
            f"`random` has {k} effects, over the limit of {_MOST_EFFECTS}."
        )
    if nodes > _MOST_NODES or int(nodes) ** k > _MOST_POINTS:
        most = min(int(_MOST_POINTS ** (1 / k) + 1e-9), _MOST_NODES)
        raise ValueError(
            f"`nodes={nodes}` with {k} effects is {int(nodes) ** k:,} quadrature "
            f"points for each individual: too many. Use `nodes={most}` or fewer."
        )
    return Approximation(method == "foce", int(nodes))


_ADVICE = {  # where a solve's own would offer a solver
    "stalled": (
        "The fit can make no more progress, yet this point is no maximum. Start "
        "closer, or give fewer parameters an effect."
    ),
    "nonlinear_max_steps_reached": "Raise `max_steps`, or start closer.",
}


def _describe(code: Any, steps: Any, index: Any, cost: Any) -> str:
    name = RESULT_NAMES[int(code)]
    message = (
        f"`mixed_fit` ended with `RESULTS.{name}` after {int(steps)} steps. "
        f"{advice(code, cost, _ADVICE.get(name))}"
    )
    if index < 0:
        return message
    return (
        f"{message} The first to fail was individual {int(index)}: check its data, and "
        "that its predictions are finite, and for proportional noise not zero."
    )


def _raise_on_failure(fit: MixedFit, *_: Any) -> None:
    code = to_code(fit.result)
    if is_tracer(code) or np.asarray(code) != SUCCESS:
        details: Any = fit.stats["num_steps"], fit.stats["failed_individual"], fit.fun
        raise_if(code != SUCCESS, _describe, code, *details)


_ENTRY = Entry(
    "mixed_fit", "least_squares", predictions, "model", _raise_on_failure, individual
)


def mixed_fit(
    model: Model,
    x: PyTree,
    y: PyTree,
    p0: PyTree,
    *,
    random: PyTree = None,
    correlated: bool | list[tuple[str, ...]] | None = None,
    noise: str | Callable[..., Any] | None = None,
    sigma: Callable[..., Any] | None = None,
    method: str = "laplace",
    nodes: int = 1,
    mask: PyTree = None,
    below: PyTree = None,
    above: PyTree = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    interval: str = "wald",
    level: float = 0.95,
    errors: str = "model",
    max_steps: int | None = 256,
    throw: bool = True,
    progress: bool = False,
) -> MixedFit:
    """Fit a population by maximum likelihood: individual `i` has `p + effect_i`.

    The effects are normal, so fit the logarithm of a parameter that must be positive.
    Individuals are spread over cores or devices as by `batch_map`.

    Args:
        model: `model(x, params)` for one individual, as for `curve_fit`.
        x: Times, doses and covariates: any pytree. An array with a leading axis as long
            as `y`'s has a row for each individual, and any other is shared.
        y: Real observations, with a leading axis of individuals.
        p0: The typical parameters to start from, as any pytree. Or an earlier fit,
            which also gives the defaults of `random`, `correlated` and `noise`.
        random: The starting standard deviation of each parameter that varies, or a
            `Spread`: a pytree like `p0` with `None` elsewhere. A dict may leave those
            keys out.
        correlated: True to estimate the correlations between all the effects, or a list
            of blocks of their names. Effects outside the blocks are independent.
        noise: `"additive"`, the default; `"proportional"`; or `"combined"`, whose
            variances add. Or a function `(y, predicted, x, params)` of one individual
            that gives each observation's log density; its own parameters go in `p0`.
        sigma: In place of `noise`, a function `(predicted, x, params)` of one
            individual that gives each observation's standard deviation.
        method: `"laplace"` uses the exact Hessian in the effects. `"foce"` uses the
            expected information, with interaction, and needs one derivative less.
        nodes: Points of adaptive Gauss-Hermite quadrature for each effect. At most 100,
            and 10,000 for all effects together.
        mask: Booleans like `y`, true where it is observed.
        below: As for `curve_fit`.
        above: As for `curve_fit`.
        bounds: On the typical values, as for `curve_fit`. They do not limit effects.
        interval: As for `curve_fit`. Profiles cover the parameters of `p0`.
        level: As for `curve_fit`.
        errors: `"model"`, or `"sandwich"` for White's estimate over the individuals.
        max_steps: The most points to try after the first, or `None` for no limit.
        throw: Whether a failure raises an error. If not, read `result` or `success`.
        progress: Show a tqdm bar.
    """
    inference = Inference(interval, level, errors)
    data = checked_data(model, x, y, sigma, mask, below, above)
    count_individuals(data)
    typical = starting_values(p0, MixedFit)
    earlier = None if typical is p0 else p0
    data, levels = with_noise(data, noise, earlier)

    def compute(statement: Statement, settings: Settings, staged: bool) -> Any:
        start = _checked_start(statement, random, correlated, levels, earlier)
        how = _checked_approximation(data, method, nodes, len(start.random.places))
        options = _Options(start, how, inference)
        if staged and not inference.profile and is_eager((statement, start)):
            return _fitted(Held(statement), statement, settings, options)
        return _compiled.with_last(options)(statement, settings, staged)

    given = {"bounds": bounds, "max_steps": max_steps, "throw": throw}
    solver = LevenbergMarquardt()
    return _ENTRY.run(compute, solver, typical, data, progress=progress, **given)
