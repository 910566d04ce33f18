"""Visiting every individual: in one traced program, or from Python's threads."""

import abc
import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from optsolve._api import threads
from optsolve._api.batch_map import map_in_trace
from optsolve._api.compilation import compiled
from optsolve._api.flatten import Statement
from optsolve._batching.scheduled import scheduled
from optsolve._fits.data import Data
from optsolve._fits.individuals import for_each, individual, joined, split_rows
from optsolve._fits.mixed.subject import Row, Study, study_of
from optsolve._linear.vectors import Vector

# A call has room for this many individuals, or for this many numbers of their data. It
# is told how many it holds, so that no other count compiles anything.
_MOST_INDIVIDUALS, _MOST_NUMBERS = 256, 2**16
_PARTS_PER_CORE = 2  # so that a core that is done can take more

# Of the study, the flat start, what all are given, and one's row and own input.
Visit = Callable[[Study, Vector, Any, Row, Any], PyTree]


class Cohort(abc.ABC):
    held: bool
    arrays: Any  # NumPy or `jax.numpy`, whichever its results are of

    @abc.abstractmethod
    def map(self, visit: Visit, shared: Any, own: PyTree = None) -> PyTree: ...

    def summed(self, each: PyTree) -> PyTree:
        with np.errstate(all="ignore"):  # a failure is counted instead
            return jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), each)


class Traced(eqx.Module, Cohort):
    study: Study
    start: Vector
    rows: Row  # with a leading axis

    held, arrays = False, jnp

    @classmethod
    def of(cls, statement: Statement) -> "Traced":
        first = dataclasses.replace(statement, args=individual(statement.args))
        study, start, read = study_of(first)
        return cls(study, start, for_each(read, statement.args))

    def map(self, visit: Visit, shared: Any, own: PyTree = None) -> PyTree:
        def one(items: tuple[Row, Any, Any]) -> PyTree:
            row, own, given = items
            return scheduled(
                lambda: visit(
                    self.study, self.start, eqx.combine(given, rest), row, own
                )
            )

        # These may come from an earlier map, and so be on its mesh.
        given, rest = eqx.partition(shared, eqx.is_array)
        repeated = lambda x: jnp.broadcast_to(x, (len(self.rows.observed.y), *x.shape))
        return map_in_trace(one, (self.rows, own, jax.tree.map(repeated, given)))


@partial(compiled, uses=None)
def _part(visit: Visit, statement: Statement, shared: Any, part: Any) -> PyTree:
    """`statement` lacks the arrays that have a row for each individual."""
    items, count = part
    item = lambda index: jax.tree.map(lambda x: x[index], items)

    @jax.jit  # so that it is traced once
    def one(rows: Data, own: Any) -> PyTree:
        data = joined(rows, statement.args)
        study, start, read = study_of(dataclasses.replace(statement, args=data))
        return visit(study, start, shared, read(data), own)

    def store(index: Array, found: PyTree) -> PyTree:
        put = partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put, found, one(*item(index)))

    room = len(jax.tree.leaves(items)[0])
    empty = lambda x: jnp.zeros((room, *x.shape), x.dtype)
    found = jax.tree.map(empty, one.eval_shape(*item(0)))
    return lax.fori_loop(np.int32(0), count, store, found)


class Held(Cohort):
    """For concrete data, and functions that are `Staged`."""

    held, arrays = True, np

    def __init__(self, statement: Statement):
        self._rows, rest = split_rows(jax.device_get(statement.args))
        self._statement = dataclasses.replace(statement, args=rest)
        leaves = jax.tree.leaves(self._rows)
        numbers = max(sum(x[0].size for x in leaves), 1)
        self._room = min(max(_MOST_NUMBERS // numbers, 1), _MOST_INDIVIDUALS)
        parts = _PARTS_PER_CORE * threads.cores()
        self._step = min(math.ceil(len(leaves[0]) / parts), self._room)

    def map(self, visit: Visit, shared: Any, own: PyTree = None) -> PyTree:
        items, step = (self._rows, own), self._step
        filled = lambda part: (threads.part_of(part, 0, self._room), np.int32(step))
        run = _part.ahead_of_time(visit, self._statement, shared, filled(items))
        return threads.on_threads(lambda part: run(filled(part)), items, step)
