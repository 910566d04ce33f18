"""Data with a leading axis of individuals, as `global_fit` and `mixed_fit` take it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optsolve._api.arrays import with_floats
from optsolve._api.flatten import Statement, flatten
from optsolve._fits.data import Data
from optsolve._fits.missing import without_gaps
from optsolve._fits.residuals import call_functions
from optsolve._jax.closure import is_tracer, trace
from optsolve._jax.powers import with_powers_of_zero
from optsolve._linear.vectors import Vector
from optsolve._problem.layout import Layout
from optsolve._problem.problem import Problem


def count_individuals(data: Data) -> int:
    """Their number, once `x` and `y` are known to agree on it."""
    shapes = [y.shape for y in jax.tree.leaves(data.y)]
    if (
        data.covariance is not None
        or len({s[:1] for s in shapes if s}) != 1
        or () in shapes
    ):
        raise ValueError(
            f"`y` must have a leading axis of individuals, but has shape {shapes}. "
            "`optsolve.group` makes such arrays from a long table."
        )
    if all(len(shape) == 1 for shape in shapes):
        raise ValueError(
            f"`y` has shape {shapes}, like a column of a long table. `optsolve.group` "
            "gives it a row for each individual. If each individual does have one "
            "observation, pass `y[:, None]`."
        )
    count, given = shapes[0][0], [np.shape(x) for x in jax.tree.leaves(data.x)]
    if count == 0:
        raise ValueError(f"`y` has shape {shapes}, and so holds no individual.")
    has_rows = any(len(s) > 1 and s[0] == count for s in given)
    if (count, count) in shapes and count > 1 and (count,) in given and not has_rows:
        raise ValueError(
            f"`x` holds a vector of {count} numbers, which could be one for each "
            "individual or one for each observation. Give it the shape of `y`, as with "
            "`np.broadcast_to(x, y.shape)`."
        )
    return count


def _without_functions(data: Data) -> Data:
    return dataclasses.replace(data, **dict.fromkeys(data.functions))


def split_rows(data: Data) -> tuple[Data, Data]:
    """The arrays that have a row for each individual, and everything else."""
    leaves = jax.tree.leaves(data.y)
    spread = lambda x, y: (jnp if is_tracer(x) else np).broadcast_to(x, y.shape)
    lists = {name: list(map(spread, x, leaves)) for name, x in data.lists.items()}
    has_rows = lambda x: eqx.is_array(x) and x.shape[:1] == leaves[0].shape[:1]
    # A function's own arrays belong to nobody, whatever their length.
    arrays = _without_functions(dataclasses.replace(data, **lists))
    rows, rest = eqx.partition(arrays, has_rows)
    return rows, dataclasses.replace(rest, **data.functions)


def joined(row: Data, rest: Data) -> Data:
    data = eqx.combine(row, _without_functions(rest))
    return dataclasses.replace(data, **rest.functions)


def individual(data: Data) -> Data:
    """The first."""
    rows, rest = split_rows(data)
    return joined(jax.tree.map(lambda x: x[0], rows), rest)


def flatten_first(statement: Statement) -> tuple[Problem, Vector, Layout]:
    """The first individual's problem, its start, and the layout of its output."""
    first = dataclasses.replace(statement, args=individual(statement.args))
    problem, y0, rebuild = flatten(first)
    fun = jax.eval_shape(lambda y: rebuild(*problem.function(y))[0], y0)
    return problem, y0, Layout.of(fun, y0.dtype)


def for_anybody(
    problem: Problem, function: Callable[..., Any], arrays: list[Array], y: Vector
) -> Problem:
    """`problem`, with `function(arrays, y)` as its own. `given` fills in `arrays`."""
    traced = trace(function, arrays, y)
    traced = dataclasses.replace(traced, jaxpr=with_powers_of_zero(traced.jaxpr))
    return dataclasses.replace(problem, function=traced, layout=Layout.of(y))


def given(problem: Problem, arrays: list[Array]) -> Problem:
    params = [*problem.function.params, *arrays]
    function = dataclasses.replace(problem.function, params=params)
    return dataclasses.replace(problem, function=function)


def for_each(function: Callable[..., Any], data: Data, *own: PyTree) -> Any:
    """`function(data, *own)` of each individual."""
    rows, rest = split_rows(data)
    return eqx.filter_vmap(lambda row, *own: function(joined(row, rest), *own))(
        rows, *own
    )


def without_any_gaps(data: Data) -> Data:
    """`without_gaps` for each individual, so that none borrows another's `x`."""
    if data.mask is None:
        return data
    filled = for_each(lambda one: _without_functions(without_gaps(one)), data)
    return dataclasses.replace(filled, **data.functions)


def with_float_data(data: Data, params: PyTree) -> Data:
    """With floats for the integers that the user's functions compute with."""

    def use(data: Data) -> None:
        call_functions(individual(data), params)

    return with_floats(use, data)


def call_first(data: Data, params: PyTree) -> PyTree:
    """The user's functions, called once for the first individual."""
    return call_functions(individual(with_float_data(data, params)), params)


def call_model(statement: Statement, *_: Any) -> PyTree:
    return call_first(statement.args, statement.whole(statement.unknowns))
