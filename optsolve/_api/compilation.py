"""Compiling an entry point once, however its function is written again.

In a notebook each call may bring a new lambda, or a new Python float. Such a function
is traced, which is quick, and runs its Python branches on real numbers. Its constants
then become inputs, and a program that has been compiled before is used again.
"""

import dataclasses
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from optsolve._jax.canonical import fingerprint, with_constants_as_inputs
from optsolve._jax.closure import is_tracer
from optsolve._jax.jaxprs import evaluate

REMEMBERED = 256  # programs
_ARRAYS = jax.Array, np.ndarray, np.generic


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rest:
    """A pytree without its arrays. Types count, since `1 == 1.0 == True`."""

    treedef: Any
    others: tuple[tuple[type, Any] | None, ...]

    def combine(self, arrays: Any) -> PyTree:
        rest = iter(arrays)
        return self.treedef.unflatten(
            [next(rest) if x is None else x[1] for x in self.others]
        )


def split(tree: PyTree) -> tuple[list[Any], _Rest]:
    leaves, treedef = jax.tree.flatten(tree)
    others = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
    return [x for x in leaves if isinstance(x, _ARRAYS)], _Rest(treedef, others)


class Call(NamedTuple):
    """A jitted function, with its arguments already flattened."""

    jitted: Callable[..., Any]
    rest: _Rest
    arrays: list[Any]

    def run(self) -> Any:
        outputs, rest = self.jitted(self.rest, *self.arrays)
        return rest.combine(outputs)


class compiled:
    """`equinox.filter_jit` with a third of its cost for each call."""

    def __init__(self, function: Callable[..., Any]):
        def flat(rest: _Rest, *arrays: Any) -> tuple[list[Any], _Rest]:
            return split(function(*rest.combine(arrays)))

        flat.__name__ = function.__name__
        self._jitted = jax.jit(flat)

    def given(self, *args: Any) -> Call:
        arrays, rest = split(args)
        return Call(self._jitted, rest, arrays)

    def __call__(self, *args: Any) -> Any:
        return self.given(*args).run()


class OtherTypesError(Exception):
    """A `Staged` function was asked for other types than it was traced with."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    jaxpr: Any
    outputs: _Rest


class Staged(eqx.Module):
    """A function as it was traced for one set of arguments."""

    constants: list[Any]
    program: _Program = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        inputs, jaxpr = [*self.constants, *split(args)[0]], self.program.jaxpr
        types = lambda xs: [(x.shape, x.dtype) for x in xs]
        if types(map(jax.typeof, inputs)) != types(jaxpr.in_avals):
            raise OtherTypesError
        return self.program.outputs.combine(evaluate(jaxpr, *inputs))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    item: Any = dataclasses.field(compare=False)


@lru_cache(REMEMBERED)
def _first_seen(keyed: _Keyed) -> Any:
    return keyed.item


def stage(function: Callable[..., Any], *args: Any) -> Staged | None:
    """`function` for arguments like `args`, or `None` if it holds a traced value."""
    arrays, rest = split(args)
    run = lambda *arrays: split(function(*rest.combine(arrays)))
    closed, (_, outputs) = jax.make_jaxpr(run, return_shape=True)(*arrays)
    if closed.effects or any(map(is_tracer, closed.consts)):
        return None
    jaxpr, constants = with_constants_as_inputs(closed)
    program = _first_seen(
        _Keyed((fingerprint(jaxpr), outputs), _Program(jaxpr, outputs))
    )
    return Staged(constants, program)


def arrays_of(tree: PyTree) -> PyTree:
    """What a `Staged` function still needs of an argument."""
    return jax.tree.map(lambda x: x if isinstance(x, _ARRAYS) else None, tree)


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Slot:
    staged: Staged | None


@partial(jax.jit, static_argnums=0)
def _slot(make: Callable[[PyTree], Staged | None], rest: _Rest, *arrays: Any) -> _Slot:
    """Only ever traced, for the sake of `jit`'s cache."""
    try:
        return _Slot(make(rest.combine(arrays)))
    except Exception:  # the plain call will succeed, or say what is wrong
        return _Slot(None)


def reusing_programs(
    run: Callable[[Staged | None], Any],
    make: Callable[[PyTree], Staged | None],
    inputs: PyTree,
) -> Any:
    """`run(make(inputs))` for an eager call where that works, and else `run(None)`."""
    arrays, rest = split(inputs)
    if any(map(is_tracer, arrays)) or not jax.sharding.get_abstract_mesh().empty:
        return run(None)
    slot = _slot.eval_shape(make, rest, *arrays)
    try:
        return run(slot.staged)
    except OtherTypesError:
        slot.staged = None
        return run(None)
