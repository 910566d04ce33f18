"""What the four fits do alike: state the problem, run it, and raise if it failed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._api.entry_points import prepare
from optsolve._api.failure import raise_on_failure, what_is_left
from optsolve._api.flatten import Statement, settled
from optsolve._api.solve import Settings, solve
from optsolve._fits.data import argument_names
from optsolve._fits.fit import Fit
from optsolve._fits.residuals import count_observations
from optsolve._methods.method import Solver
from optsolve._problem.optimality import Kind
from optsolve._solution import RESULTS, RUNNING, Solution, to_code

F = TypeVar("F", bound=Fit)


class Entry(NamedTuple):
    """A kind of fit."""

    name: str
    kind: Kind
    fn: Callable[[PyTree, Any], Any]  # of the parameters and the data
    argument: str = "model"  # what the user calls the function inside that
    raise_on_failure: Callable[[Any, str, Any], None] = raise_on_failure
    part: Callable[[Any], Any] | None = None  # of the data, if `fn` takes only that

    def left(self, solution: Solution, settings: Settings) -> Any:
        """The number that an error reports. It is found inside the compiled program."""
        if not settings.throw:
            return None
        return what_is_left(
            solution, "minimise" if self.kind == "minimum" else self.name
        )

    def run(
        self,
        compute: Callable[[Statement, Settings], tuple[F, Any]],
        solver: Solver,
        p0: PyTree,
        data: Any,
        **options: Any,
    ) -> F:
        """`compute` gives the fit and what is `left`. `options` are a solve's."""
        with argument_names(self.argument):
            statement, settings = prepare(
                self.kind, self.fn, solver, p0, data, **options
            )
            fit, left = compute(settled(statement, self.part), settings)
        # Outside the `jit`, so that an eager call raises an ordinary exception.
        if settings.throw:
            self.raise_on_failure(fit, self.name, left)
        return fit


def solve_unless_empty(statement: Statement, settings: Settings) -> Solution:
    empty = count_observations(statement.args) == 0
    refused = jnp.where(empty, to_code(RESULTS.no_data), RUNNING)
    return solve(statement, settings, refused)
