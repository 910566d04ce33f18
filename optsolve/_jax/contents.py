"""A hash of the Python values that a jaxpr's operations hold.

A derivative rule, a callback or a Lineax operator is a new object in each trace, so its
identity says nothing. It means the same if it has the same code, and the same values in
its closure, its attributes and the globals that it names. A difference that does not
matter costs only a compilation.
"""

import enum
import gc
import sys
import sysconfig
import types
from collections.abc import Iterator
from functools import cached_property, partial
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
# The globals of what is installed there are taken to be constant.
_LIBRARIES = tuple(sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib"))

# A jaxpr or a rule from `jit`'s cache keeps its first meaning, as it does in plain JAX.
_known: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _is_users(module: Any) -> bool:
    name = getattr(module, "__name__", "").partition(".")[0]
    ours = name in sys.stdlib_module_names or name == "optsolve"
    return not ours and not str(getattr(module, "__file__", "")).startswith(_LIBRARIES)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _globals_read(function: types.FunctionType) -> list[Any]:
    """Those of its own module, and of the user's modules that it names."""
    if not _is_users(sys.modules.get(function.__globals__.get("__name__", ""))):
        return []
    names, found, scopes = list(_names(function.__code__)), [], [function.__globals__]
    for scope in scopes:
        found += (read := [scope[name] for name in names if name in scope])
        modules = [x for x in read if isinstance(x, types.ModuleType) and _is_users(x)]
        scopes += [vars(x) for x in modules if not any(vars(x) is s for s in scopes)]
    return found


def _parts(x: Any) -> list[Any]:
    if isinstance(x, types.FunctionType):
        own = x.__code__, x.__closure__, x.__defaults__, x.__kwdefaults__
        return [*own, *_globals_read(x)]
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, type):
        written = _is_users(sys.modules.get(x.__module__))
        kept = lambda name: name == "__call__" or not name.startswith(("__", "_abc"))
        own = [v for name, v in vars(x).items() if kept(name)] if written else []
        return [x.__qualname__, *own, *x.__bases__ * written]
    if isinstance(x, jax.tree_util.PyTreeDef):
        return [x.node_data(), *x.children()]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, Trace):
        return []
    in_c = isinstance(type(x).__call__, types.WrapperDescriptorType)
    if callable(x) and in_c and hasattr(x, "__wrapped__"):
        return [x.__wrapped__]  # pyright: ignore[reportFunctionMemberAccess]
    if isinstance(x, tuple | list) or not getattr(x, "__dict__", None):
        return gc.get_referents(x)
    lazy = lambda name: isinstance(getattr(type(x), name, None), cached_property)
    return [type(x), *(v for name, v in vars(x).items() if not lazy(name))]


def _is_thunk(x: Any) -> bool:
    """JAX's wrapper of a rule, which stores its result and so changes once used."""
    is_closure = isinstance(x, types.FunctionType) and x.__closure__ is not None
    return is_closure and x.__globals__.get("__name__", "").startswith("jax.")


def contents(jaxpr: core.ClosedJaxpr) -> int:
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
        if type(x) is tuple:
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

    return of_jaxpr(jaxpr)
