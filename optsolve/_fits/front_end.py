"""What the four fits do alike: state the problem, run it, and raise if it failed."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._api.compilation import Staged, arrays_of, stage, with_stand_in
from optsolve._api.entry_points import can_stage, prepare
from optsolve._api.failure import raise_on_failure, what_is_left
from optsolve._api.flatten import Statement, settled, staged_fn
from optsolve._api.solve import Settings, solve
from optsolve._driver.reporting import announcing
from optsolve._fits.data import Data, argument_names
from optsolve._fits.fit import Fit
from optsolve._fits.residuals import count_observations, like_y, predict, with_float_x
from optsolve._methods.method import Solver
from optsolve._problem.optimality import Kind
from optsolve._solution import RESULTS, RUNNING, Solution, check_single, to_code

F = TypeVar("F", bound=Fit)
# From a statement, its settings and whether its functions are `Staged`, to the fit and
# what is `left`.
Compute = Callable[[Statement, Settings, bool], tuple[F, Any]]


def _staged_data(statement: Statement, part: Callable[[Data], Data]) -> Data:
    """With traces of its functions, for that `part` of it."""
    data, params = statement.args, statement.whole(statement.unknowns)
    one = eqx.filter_eval_shape(part, data)

    def staged(function: Any, *before: PyTree) -> Staged | None:
        call = partial(with_float_x, function)
        return function and stage(call, (*before, one.x, params), statement)

    data = dataclasses.replace(data, model=staged(data.model))
    if data.sigma_of is None and data.density is None:
        return data
    mean = like_y(one, eqx.filter_eval_shape(lambda: predict(part(data), params)))
    return dataclasses.replace(
        data,
        sigma_of=staged(data.sigma_of, mean),
        density=staged(data.density, mean, mean),
    )


def _staged_args(statement: Statement, part: Callable[[Data], Data] | None) -> Any:
    if isinstance(statement.args, Data):
        return _staged_data(statement, part or (lambda data: data))
    function, data = statement.args
    own = dataclasses.replace(statement, fn=function, args=data)
    return staged_fn(own), arrays_of(data)


def starting_values(p0: PyTree, kind: type[Fit]) -> PyTree:
    """`p0`, or the estimates of an earlier fit."""
    if not isinstance(p0, Solution):
        return p0
    check_single(p0, "p0")
    if type(p0) is not kind:
        raise TypeError(
            f"`p0` is a `{type(p0).__name__}`, but this function returns a "
            f"`{kind.__name__}`. Pass a fit of the same kind, or its parameters."
        )
    return p0.value


class Entry(NamedTuple):
    """A kind of fit."""

    name: str
    kind: Kind
    fn: Callable[[PyTree, Any], Any]  # of the parameters and the data
    argument: str = "model"  # what the user calls the function inside that
    raise_on_failure: Callable[[Any, str, Any, Any], None] = raise_on_failure
    part: Callable[[Any], Any] | None = None  # of the data, if `fn` takes only that

    def left(self, solution: Solution, settings: Settings) -> Any:
        """The number that an error reports. It is found inside the compiled program."""
        entry = "minimise" if self.kind == "minimum" else self.name
        return what_is_left(solution, entry) if settings.throw else None

    def run(
        self, compute: Compute[F], solver: Solver, p0: PyTree, data: Any, **options: Any
    ) -> F:
        """`options` are a solve's."""
        with argument_names(self.argument), announcing(options.get("progress")):
            statement, settings = prepare(
                self.kind, self.fn, solver, p0, data, **options
            )
            statement = settled(statement, self.part)
            stages = can_stage(statement, settings)
            fit, left = with_stand_in(
                lambda: _staged_args(statement, self.part) if stages else None,
                lambda args: compute(
                    dataclasses.replace(statement, args=args), settings, True
                ),
                lambda: compute(statement, settings, False),
            )
        # Outside the `jit`, so that an eager call raises an ordinary exception.
        if settings.throw:
            measure = "minus the log likelihood" if self.kind == "minimum" else None
            self.raise_on_failure(fit, self.name, left, measure)
        return fit


def solve_unless_empty(statement: Statement, settings: Settings) -> Solution:
    empty = count_observations(statement.args) == 0
    refused = jnp.where(empty, to_code(RESULTS.no_data), RUNNING)
    return solve(statement, settings, refused)
