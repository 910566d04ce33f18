"""Using a compiled program again only if the user's functions still mean the same.

`jax.jit` knows a function by its identity. So it misses a change to a global or to an
object that the function reads, and compiles again for the same lambda written twice.
Here each call traces the user's functions, which is quick, and a program is known by
that trace. Where the trace can stand in for the function, its constants become inputs,
so that new values compile nothing.
"""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from optsolve._batching.control import any_lane
from optsolve._batching.held import held
from optsolve._jax.canonical import (
    digest,
    fingerprint,
    shelves,
    with_constants_as_inputs,
)
from optsolve._jax.closure import is_tracer
from optsolve._jax.contents import contents
from optsolve._jax.jaxprs import evaluate

_shelf_for = shelves(512)  # a program has two keys
_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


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


def _split(tree: PyTree) -> tuple[list[Any], _Rest]:
    leaves, treedef = jax.tree.flatten(tree)
    others = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
    return [x for x in leaves if isinstance(x, _ARRAYS)], _Rest(treedef, others)


def arrays_of(tree: PyTree) -> PyTree:
    """What a `Staged` function still needs of an argument."""
    return jax.tree.map(lambda x: x if isinstance(x, _ARRAYS) else None, tree)


def _foreign_nodes(treedef: Any) -> Iterator[Any]:
    """The class and static data of each node, but for ours, which hold no function."""
    if (node := treedef.node_data()) and not node[0].__module__.startswith("optsolve."):
        yield node
    for child in treedef.children():
        yield from _foreign_nodes(child)


def python_contents(tree: PyTree, skipped: Any = ()) -> int:
    """A hash of the functions that `tree` holds, which no trace of `fn` shows. Arrays
    and parts of the `skipped` types are left out."""
    leaves, treedef = jax.tree.flatten(tree, lambda x: isinstance(x, skipped))
    others = (x for x in leaves if not isinstance(x, (_ARRAYS, skipped)))
    return contents([*_foreign_nodes(treedef), *others])


class _OtherTypesError(Exception):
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
        inputs, jaxpr = [*self.constants, *_split(args)[0]], self.program.jaxpr
        types = lambda xs: [(x.shape, x.dtype) for x in xs]
        if types(map(jax.typeof, inputs)) != types(jaxpr.in_avals):
            raise _OtherTypesError
        return self.program.outputs.combine(evaluate(jaxpr, *inputs))


def _identity(source: PyTree) -> Any:
    """Weak in functions, so that a dead lambda's arrays are freed."""
    rest = _split(source)[1]
    weak = lambda x: weakref.ref(x) if inspect.isfunction(x) else x
    return rest.treedef, tuple(x and (x[0], weak(x[1])) for x in rest.others)


def stage(
    function: Callable[..., Any], args: tuple[Any, ...], source: PyTree
) -> Staged:
    """`function`, traced now for arguments like `args`.

    `source` holds the user's functions. While it is the same, the opaque parts of the
    trace are compared by their contents, or an ODE model would compile at every call.
    """
    arrays, rest = _split(args)
    run = lambda *arrays: _split(function(*rest.combine(arrays)))
    closed, (_, outputs) = jax.make_jaxpr(run, return_shape=True)(*arrays)
    # Inside a larger program a number stays a constant, which the compiler can use.
    eager = not any(map(is_tracer, [*arrays, *closed.consts]))
    jaxpr, constants = with_constants_as_inputs(closed, floats=eager)
    readable, opaque = fingerprint(jaxpr)
    if shelf := _shelf_for(readable, outputs, opaque):
        return Staged(constants, shelf[0])
    alike = _shelf_for(readable, outputs, _identity(source), contents(jaxpr))
    if not alike:
        alike[:] = shelf[:] = [_Program(jaxpr, outputs)]
    return Staged(constants, alike[0])


def _meaning(uses: Callable[..., Any], args: tuple[Any, ...]) -> Hashable | None:
    """The trace of `uses(*args)` with its constants, if their values are known."""
    try:
        staged = stage(lambda *xs: _split(uses(*xs))[0], args, args)
        return staged.program, tuple(map(digest, staged.constants))
    except Exception:  # the solve itself will succeed, or say what is wrong
        return None


def is_eager(tree: PyTree) -> bool:
    """Whether a call with these arguments runs at once, on one device of this CPU."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    if any(map(is_tracer, arrays)):
        return False
    local = all(len(x.sharding.device_set) == 1 for x in arrays)
    unmeshed = jax.sharding.get_abstract_mesh().empty
    # The operation is for `jit`, which traces even what has no traced operand.
    flag: Any = np.True_
    plain = local and unmeshed and not is_tracer(any_lane(flag))
    return plain and jax.default_backend() == "cpu"


class compiled:
    """`equinox.filter_jit`, for a function whose arguments hold the user's functions.

    `uses` takes the same arguments, and calls each of those once. Only `staged` does
    without it. If `in_parts`, an eager call is `held`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        uses: Any,
        in_parts: bool = False,
    ):
        def flat(_: Hashable, rest: _Rest, *arrays: Any) -> tuple[list[Any], _Rest]:
            return _split(function(*rest.combine(arrays)))

        flat.__name__ = function.__name__
        self._flat, self._uses, self._in_parts = flat, uses, in_parts
        self._jitted = jax.jit(flat, static_argnums=0)

    def _run(self, jitted: Any, meaning: Hashable, args: tuple[Any, ...]) -> Any:
        arrays, rest = _split(args)
        if self._in_parts and is_eager(arrays):
            jitted = partial(_run_in_parts, jitted)
        outputs, rest = jitted(meaning, rest, *arrays)
        return rest.combine(outputs)

    def __call__(self, *args: Any) -> Any:
        if (meaning := _meaning(self._uses, args)) is not None:
            return self._run(self._jitted, meaning, args)
        return self._run(jax.jit(partial(self._flat), static_argnums=0), None, args)

    def staged(self, *args: Any) -> Any:
        """The same, for arguments whose functions are all `Staged`."""
        return self._run(self._jitted, None, args)

    def with_last(self, *last: Any) -> Callable[[Any, Any, bool], Any]:
        """A function of the first two arguments, and of whether they are `staged`."""
        return lambda a, b, staged: (self.staged if staged else self)(a, b, *last)

    def ahead_of_time(self, *args: Any) -> Callable[[Any], Any]:
        """`staged` as a function of its last argument, which any thread may call."""
        arrays, rest = _split(args)
        program = self._jitted.lower(None, rest, *arrays).compile()
        fixed = jax.device_put(_split(args[:-1])[0])

        def run(last: Any) -> Any:
            outputs, others = program(rest, *fixed, *_split(last)[0])
            return others.combine(outputs)

        return run


_parts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _run_in_parts(jitted: Any, meaning: Hashable, rest: _Rest, *arrays: Any) -> Any:
    arrays = tuple(x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays)
    traced = jitted.trace(meaning, rest, *arrays)
    if (jaxpr := traced.jaxpr) not in _parts:
        _parts[jaxpr] = held(jaxpr), traced.out_info[1]
    run, others = _parts[jaxpr]
    return run(*arrays), others


def with_stand_in(
    make: Callable[[], PyTree],
    run: Callable[[PyTree], Any],
    otherwise: Callable[[], Any],
) -> Any:
    """`run(make())` if traces can stand in for the functions, else `otherwise()`."""
    staged = None
    # Under a mesh, the solve chooses the types that it gives the function.
    if jax.sharding.get_abstract_mesh().empty:
        with contextlib.suppress(Exception):  # `otherwise` will say what is wrong
            staged = make()
    is_staged = lambda x: isinstance(x, Staged)
    functions = filter(is_staged, jax.tree.leaves(staged, is_staged))
    constants = (x for function in functions for x in function.constants)
    if staged is not None and all(isinstance(x, _ARRAYS) for x in constants):
        # The second is from a derivative rule that closes over an argument.
        with contextlib.suppress(_OtherTypesError, jax.errors.UnexpectedTracerError):
            return run(staged)
    return otherwise()
