"""Sparing an eager call the checks that an earlier one like it has passed.

They take several times as long as a small solve. Two calls are alike if they differ
only in the values of JAX arrays that reached the compiled program untouched.
"""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
from jaxtyping import PyTree

from optsolve._api.arrays import as_array
from optsolve._api.compilation import REMEMBERED, Call, Staged, split
from optsolve._jax.closure import is_tracer


@dataclasses.dataclass
class _Earlier:
    call: Call | None = None  # each array that was given is replaced by its index


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Memory:
    recall: Callable[..., _Earlier]


@jax.jit
def _memory() -> _Memory:
    """By way of `jit`, there is one for each state of JAX's configuration."""
    return _Memory(lru_cache(REMEMBERED)(lambda *_: _Earlier()))


def _recall(*key: Any) -> _Earlier:
    try:
        return _memory().recall(*key)
    except TypeError:  # it holds something that cannot be hashed
        return _Earlier()


def _closed_over(call: Call) -> list[Any]:
    is_staged = lambda x: isinstance(x, Staged)
    parts = jax.tree.leaves(call.rest.combine(call.arrays), is_staged)
    return jax.tree.leaves(list(filter(is_staged, parts)))


def _with_indices(call: Call, given: list[Any]) -> Call | None:
    """`None` unless it is clear which of the arrays in `call` were given."""
    index = {id(x): i for i, x in enumerate(given)}
    untouched = index.keys() <= set(map(id, call.arrays))
    twice = len(index) < len(given) or any(id(x) in index for x in _closed_over(call))
    if twice or not untouched or any(map(is_tracer, call.arrays)):
        return None
    return call._replace(arrays=[index.get(id(x), x) for x in call.arrays])


def skipping_repeated_checks(
    check_and_run: Callable[[], tuple[Any, Call]], data: PyTree, options: PyTree
) -> Any:
    """The result of `check_and_run`, which may read any value in `options`."""
    (given, rest), (values, settings) = split(data), split(options)
    if values or not all(isinstance(x, jax.Array) and not is_tracer(x) for x in given):
        return check_and_run()[0]
    earlier = _recall(rest, settings, *map(jax.typeof, given))
    if earlier.call is None:
        result, call = check_and_run()
        # Another library's array may be changed in place, and still be the same key.
        if all(as_array(x, "") is x for x in jax.tree.leaves((data, options))):
            earlier.call = _with_indices(call, given)
        return result
    arrays = [given[x] if type(x) is int else x for x in earlier.call.arrays]
    return earlier.call._replace(arrays=arrays).run()
