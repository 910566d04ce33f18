"""`mixed_fit`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from optsolve._api.arguments import accepts
from optsolve._api.compilation import compiled
from optsolve._api.flatten import Statement
from optsolve._api.solve import Settings
from optsolve._batching.errors import raise_if
from optsolve._fits.data import Model, checked_data
from optsolve._fits.front_end import Entry
from optsolve._fits.individuals import (
    call_model,
    count_individuals,
    individual,
    with_float_data,
)
from optsolve._fits.intervals import Inference, check_choice
from optsolve._fits.mixed.estimate import Likelihood, estimate, unstarted
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.mixed.marginal import Approximation
from optsolve._fits.mixed.population import (
    NOISE_TERMS,
    Population,
    Random,
    checked_random,
)
from optsolve._fits.mixed.report import assembled
from optsolve._fits.mixed.subject import Row, Study, predictions, traced
from optsolve._linear.vectors import Vector
from optsolve._methods.levenberg_marquardt import LevenbergMarquardt
from optsolve._problem.optimality import Box
from optsolve._problem.problem import Problem, check_dense_size
from optsolve._solution import RESULT_NAMES, RESULTS, from_code, to_code

_MOST_POINTS = 10_000  # of quadrature, for each individual
_MOST_NODES = 100  # beyond, the outer weights underflow
_MOST_EFFECTS = 32  # their factorisation is unrolled


class _Options(NamedTuple):
    random: Random
    correlated: bool
    how: Approximation
    inference: Inference
    max_steps: int | None
    throw: bool
    progress: bool


def _starting_noise(problem: Problem, rows: Row, typical: Vector, noise: Any) -> dict:
    """As if the individuals did not differ, which errs on the safe, large side."""
    if callable(noise):
        return {}
    function, typical = problem.function, problem.project(typical)
    mean = jax.vmap(lambda row: function(row.x, typical)[0])(rows)
    used = jnp.isfinite(mean - rows.y) & (True if rows.mask is None else rows.mask)
    size = lambda x: jnp.sqrt(jnp.square(x).mean(where=used))
    sizes = {
        "additive": size(mean - rows.y),
        "proportional": size((mean - rows.y) / jnp.hypot(mean, rows.y).clip(1e-30)),
    }
    usable = lambda x: lax.stop_gradient(jnp.where(x > 0, x, 1))
    return {name: usable(sizes[name]) for name in NOISE_TERMS[noise]}


def _widened(box: Box | None, theta: Vector) -> Box:
    """Bounds on the typical values, and none on the rest of `theta`."""
    far = jnp.full_like(theta, np.inf)
    if box is None:
        return Box(-far, far, False)
    own = np.s_[: len(box.lower)]
    return Box(
        (-far).at[own].set(box.lower), far.at[own].set(box.upper), box.may_freeze
    )


@partial(compiled, uses=call_model)
def _compiled(
    statement: Statement, noise: Any, spreads: Vector, options: _Options
) -> MixedFit:
    data = with_float_data(statement.args, statement.whole(statement.unknowns), noise)
    statement = dataclasses.replace(statement, args=data)
    problem, typical, density, rows = traced(statement, noise)
    spreads = lax.stop_gradient(spreads.astype(typical.dtype))
    levels = _starting_noise(problem, rows, typical, noise)
    population = Population(spreads, levels, options.random, options.correlated)
    theta = population.start(typical)
    check_dense_size(len(rows.y), len(theta) ** 2, "array of Hessians", "Fit fewer.")
    study = Study(problem, density, population)
    likelihood = Likelihood(study, rows, _widened(problem.box, theta), options.how)
    start = unstarted(theta, len(rows.y), len(spreads))
    found = estimate(likelihood, start, *options[-3:])
    return assembled(statement, likelihood, found, options.inference, options.max_steps)


def _checked_approximation(
    noise: Any, method: Any, nodes: Any, k: int
) -> Approximation:
    check_choice("method", method, ("laplace", "foce"))
    if not callable(noise):
        check_choice("noise", noise, tuple(NOISE_TERMS))
    elif not accepts(noise, 4):
        raise TypeError(
            "`noise` must take four arguments, `(y, predicted, x, params)`."
        )
    elif method == "foce":
        raise ValueError(
            '`method="foce"` needs the expected information, which is not known for '
            'your own `noise`. Use `method="laplace"`.'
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


def _describe(code: Any, steps: Any, index: Any) -> str:
    message = (
        f"`mixed_fit` ended with `RESULTS.{RESULT_NAMES[int(code)]}` after "
        f"{int(steps)} steps. {RESULTS[from_code(np.asarray(code))]}"
    )
    if index < 0:
        return message
    return (
        f"{message} The first to fail was individual {int(index)}: check its data, and "
        "that its predictions are finite, and for proportional noise not zero."
    )


def _raise_on_failure(fit: MixedFit, *_: Any) -> None:
    details: Any = fit.stats["num_steps"], fit.stats["failed_individual"]
    raise_if(~fit.success, _describe, to_code(fit.result), *details)


_ENTRY = Entry(
    "mixed_fit", "least_squares", predictions, "model", _raise_on_failure, individual
)


def mixed_fit(
    model: Model,
    x: PyTree,
    y: PyTree,
    p0: PyTree,
    *,
    random: PyTree,
    correlated: bool = False,
    noise: str | Callable[..., Any] = "additive",
    method: str = "laplace",
    nodes: int = 1,
    mask: PyTree = None,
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
    Individuals are spread over devices as by `batch_map`.

    Args:
        model: `model(x, params)` for one individual, as for `curve_fit`.
        x: Times, doses and covariates: any pytree. An array with a leading axis as long
            as `y`'s has a row for each individual, and any other is shared.
        y: Real observations, with a leading axis of individuals.
        p0: The typical parameters to start from, as any pytree.
        random: The starting standard deviation of each parameter that varies: a pytree
            like `p0` with `None` elsewhere. A dict may leave those keys out.
        correlated: Whether to estimate the correlations between the effects.
        noise: `"additive"`, `"proportional"`, or `"combined"`, whose variances add. Or
            a function `(y, predicted, x, params)` of one individual that gives each
            observation's log density; its own parameters go in `p0`.
        method: `"laplace"` uses the exact Hessian in the effects. `"foce"` uses the
            expected information, with interaction, and needs one derivative less.
        nodes: Points of adaptive Gauss-Hermite quadrature for each effect. At most 100,
            and 10,000 for all effects together.
        mask: Booleans like `y`, true where it is observed.
        bounds: On the typical values, as for `curve_fit`. They do not limit effects.
        interval: As for `curve_fit`. Profiles cover the parameters of `p0`.
        level: As for `curve_fit`.
        errors: `"model"`, or `"sandwich"` for White's estimate over the individuals.
        max_steps: The most points to try after the first, or `None` for no limit.
        throw: Whether a failure raises an error. If not, read `result` or `success`.
        progress: Show a tqdm bar.
    """
    inference = Inference(interval, level, errors)
    data = checked_data(model, x, y, None, mask)
    count_individuals(data)

    def compute(statement: Statement, settings: Settings) -> tuple[MixedFit, None]:
        varying, spreads = checked_random(random, statement.unknowns)
        how = _checked_approximation(noise, method, nodes, len(spreads))
        run = settings.max_steps, settings.throw, bool(progress)
        options = _Options(varying, bool(correlated), how, inference, *run)
        return _compiled(statement, noise, spreads, options), None

    options = {"bounds": bounds, "max_steps": max_steps, "throw": throw}
    return _ENTRY.run(compute, LevenbergMarquardt(), p0, data, **options)
