"""Data with a leading axis of individuals, as `global_fit` and `mixed_fit` take it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from optsolve._api.arrays import with_floats
from optsolve._api.flatten import Statement, flatten
from optsolve._fits.data import Data
from optsolve._fits.missing import without_gaps
from optsolve._fits.residuals import predict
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


def split_rows(data: Data) -> tuple[Data, Data]:
    """The arrays that have a row for each individual, and everything else."""
    leaves = jax.tree.leaves(data.y)
    spread = lambda parts: (
        parts
        and [jnp.broadcast_to(x, y.shape) for x, y in zip(parts, leaves, strict=True)]
    )
    data = dataclasses.replace(data, sigma=spread(data.sigma), mask=spread(data.mask))
    has_rows = lambda x: eqx.is_array(x) and x.shape[:1] == leaves[0].shape[:1]
    # A model's own arrays belong to nobody, whatever their length.
    rows = eqx.filter(dataclasses.replace(data, model=None), has_rows)
    rest = eqx.filter(dataclasses.replace(data, model=None), has_rows, inverse=True)
    return rows, dataclasses.replace(rest, model=data.model)


def joined(row: Data, rest: Data) -> Data:
    data = eqx.combine(row, dataclasses.replace(rest, model=None))
    return dataclasses.replace(data, model=rest.model)


def individual(data: Data, index: int = 0) -> Data:
    rows, rest = split_rows(data)
    return joined(jax.tree.map(lambda x: x[index], rows), rest)


def flatten_first(statement: Statement) -> tuple[Problem, Vector, Layout]:
    """The first individual's problem, its start, and the layout of its output."""
    first = dataclasses.replace(statement, args=individual(statement.args, 0))
    problem, y0, rebuild = flatten(first)
    fun = jax.eval_shape(lambda y: rebuild(*problem.function(y))[0], y0)
    return problem, y0, Layout.of(fun, y0.dtype)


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
    filled = for_each(lambda d: dataclasses.replace(without_gaps(d), model=None), data)
    return dataclasses.replace(filled, model=data.model)


def _first_outputs(data: Data, params: PyTree, density: Any) -> PyTree:
    one = individual(data, 0)
    mean = jax.tree.unflatten(jax.tree.structure(one.y), predict(one, params))
    return mean, density(one.y, mean, one.x, params) if callable(density) else None


def with_float_data(data: Data, params: PyTree, density: Any = None) -> Data:
    """With floats for the integers that the model or its `density` computes with."""

    def use(data: Data) -> None:
        _first_outputs(data, params, density)

    return with_floats(use, data)


def call_first(data: Data, params: PyTree, density: Any = None) -> PyTree:
    """The model and its `density`, called once for the first individual."""
    return _first_outputs(with_float_data(data, params, density), params, density)


def call_model(statement: Statement, density: Any = None, *_: Any) -> PyTree:
    return call_first(statement.args, statement.whole(statement.unknowns), density)
