"""A hash of the Python values that a jaxpr's operations, or a solver, hold.

A derivative rule, a callback or a Lineax operator is a new object in each trace, so its
identity says nothing. It means the same if it has the same code, and the same values in
its closure, its attributes and the globals that it names. A difference that does not
matter costs only a compilation.
"""

import contextlib
import dis
import enum
import gc
import sys
import types
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.core import AbstractValue, Trace, Tracer
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, Sharding

from optsolve._jax.canonical import digest, fingerprint

_PRINTABLE = type(None), int, float, complex, str, bytes, enum.Enum, np.generic
_HASHABLE = np.dtype, AbstractValue, core.Primitive, types.CodeType, types.ModuleType
_HASHABLE += Sharding, Mesh, AbstractMesh
_OF_COMPILED = "__name__", "__wrapped__", "__func__", "__self__"
_PICKLING = "__getstate__", "__reduce__", "__reduce_ex__"
_LIBRARIES = {"diffrax", "equinox", "jax", "lineax", "optsolve"}  # even if editable
_LIBRARIES |= sys.stdlib_module_names

# A jaxpr or a rule from `jit`'s cache keeps its first meaning, as it does in plain JAX.
_known: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _is_users(module: str | None) -> bool:
    """The globals of an installed library are taken to be constant."""
    package = str(module).partition(".")[0]
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return package not in _LIBRARIES and "-packages" not in path


@lru_cache(1024)
def _names(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    """Those that these bytecode operations load, in `code` and its inner functions."""
    own = [x.argval for x in dis.get_instructions(code) if x.opname in operations]
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return *own, *(name for x in inner for name in _names(x, *operations))


def _globals_read(function: types.FunctionType) -> list[Any]:
    """Those of its own module, and of the user's modules that it names."""
    code, scope = function.__code__, function.__globals__
    if not _is_users(scope.get("__name__")):
        return []
    found, opened = [scope.get(name) for name in _names(code, "LOAD_GLOBAL")], set()
    attributes = _names(code, "LOAD_ATTR", "LOAD_METHOD")
    for x in found:  # it grows, for `package.module.value`
        is_module = isinstance(x, types.ModuleType)
        if is_module and x not in opened and _is_users(x.__name__):
            opened.add(x)
            found += map(vars(x).get, attributes)
    return found


def _of_class(kind: type) -> list[Any]:
    if not _is_users(kind.__module__):
        return [kind.__qualname__]
    kept = lambda name: name == "__call__" or not name.startswith(("__", "_abc"))
    return [*kind.__bases__, *(x for name, x in vars(kind).items() if kept(name))]


def _of_instance(x: Any) -> list[Any]:
    """Its state without its caches, as far as its class tells them apart."""
    kind = type(x)
    is_compiled = isinstance(kind.__call__, types.WrapperDescriptorType)
    if is_compiled and callable(x) and hasattr(x, "__name__"):
        # `jit` and `functools.cache` wrap a function, and a method has an owner.
        return [getattr(x, name, None) for name in _OF_COMPILED]
    if any(getattr(kind, name) is not getattr(object, name) for name in _PICKLING):
        with contextlib.suppress(Exception):  # it may refuse to be pickled
            reduced = x.__reduce_ex__(2)  # its fourth and fifth items are iterators
            return [kind, reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    if isinstance(x, tuple | list) or not getattr(x, "__dict__", None):
        return gc.get_referents(x)
    lazy = lambda name: isinstance(getattr(kind, name, None), cached_property)
    return [kind, *(value for name, value in vars(x).items() if not lazy(name))]


def _parts(x: Any) -> list[Any]:
    if isinstance(x, types.FunctionType):
        own = x.__code__, x.__closure__, x.__defaults__, x.__kwdefaults__
        return [*own, *_globals_read(x)]
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, type):
        return _of_class(x)
    if isinstance(x, jax.tree_util.PyTreeDef):
        return [x.node_data(), *x.children()]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    return [] if isinstance(x, Trace) else _of_instance(x)


def _is_thunk(x: Any) -> bool:
    """JAX's wrapper of a rule, which stores its result and so changes once used."""
    is_closure = isinstance(x, types.FunctionType) and x.__closure__ is not None
    return is_closure and x.__globals__.get("__name__", "").startswith("jax.")


def contents(holder: Any) -> int:
    seen: dict[int, tuple[Any, int]] = {}  # holds each object, so that no id is reused

    def of_param(value: Any) -> int:
        if not _is_thunk(thunk := getattr(value, "f", value)):
            return read(value)
        if thunk not in _known:
            _known[thunk] = read(value)
        return _known[thunk]

    def of_jaxpr(closed: Any) -> int:
        if closed not in _known:
            params = (of_param(x) for eqn in closed.eqns for x in eqn.params.values())
            _known[closed] = hash((fingerprint(closed).readable, *params))
        return _known[closed]

    def read(x: Any) -> int:
        if isinstance(x, _PRINTABLE):
            return hash(repr(x))  # -1 and -2 have one hash
        if id(x) not in seen:
            seen[id(x)] = x, 0  # for a cycle
            seen[id(x)] = x, of_object(x)
        return seen[id(x)][1]

    def of_object(x: Any) -> int:
        if type(x) in (tuple, list):
            return hash(tuple(map(read, x)))
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return of_jaxpr(x)
        if isinstance(x, _HASHABLE):
            return hash(x)
        if isinstance(x, Tracer):
            return hash(x.aval)
        if isinstance(x, jax.Array | np.ndarray):
            return hash((x.shape, x.dtype, digest(x)))
        return hash((type(x).__qualname__, *map(read, _parts(x))))

    return read(holder)
