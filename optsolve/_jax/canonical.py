"""Jaxprs that differ only in their constants, as one object that `jit` recognises."""

import enum
import hashlib
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optsolve._jax.closure import is_tracer

_READABLE = type(None), int, float, complex, str, enum.Enum, np.dtype, np.generic


def _is_float(atom: Any) -> bool:
    aval: Any = atom.aval
    return isinstance(atom, core.Literal) and jnp.issubdtype(aval.dtype, np.inexact)


def with_constants_as_inputs(
    closed: core.ClosedJaxpr, floats: bool
) -> tuple[core.ClosedJaxpr, list[Any]]:
    """A jaxpr that takes its constants first, and those. If `floats`, they include the
    numbers that are written in its own equations."""
    jaxpr, inputs, values = closed.jaxpr, [*closed.jaxpr.constvars], [*closed.consts]

    def lift(atom: Any) -> Any:
        if not (floats and _is_float(atom)):
            return atom
        inputs.append(core.Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))
        return inputs[-1]

    eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    outputs = list(map(lift, jaxpr.outvars))
    info = jaxpr.debug_info._replace(arg_names=None)
    lifted = jaxpr.replace(
        constvars=[],
        invars=[*inputs, *jaxpr.invars],
        outvars=outputs,
        eqns=eqns,
        debug_info=info,
    )
    return core.ClosedJaxpr(lifted, []), values


def digest(array: Any) -> bytes:
    """Of an array's present contents."""
    if jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).digest()


class Fingerprint(NamedTuple):
    """Two programs compute the same if both parts are equal."""

    readable: Hashable  # operations, types and numbers
    # Whatever else the operations hold. A derivative rule or a callback is a Python
    # function, which many libraries make anew each time that they are traced.
    opaque: tuple[Any, ...]


# A solve inside a function is thousands of equations, but `jit` gives the same object.
_known: WeakKeyDictionary[Any, Fingerprint] = WeakKeyDictionary()


def _read(param: Any, opaque: list[Any]) -> Hashable:
    if isinstance(param, tuple | list):
        return tuple(_read(x, opaque) for x in param)
    if isinstance(param, _READABLE):
        return type(param), param
    if not isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        opaque.append(param)
        return type(param)
    inner = fingerprint(param)
    opaque.append(inner.opaque)
    return inner.readable


def fingerprint(closed: core.Jaxpr | core.ClosedJaxpr) -> Fingerprint:
    if closed in _known:
        return _known[closed]
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    results = (v for eqn in jaxpr.eqns for v in eqn.outvars)
    variables = [*jaxpr.constvars, *jaxpr.invars, *results]
    numbers, opaque = {v: i for i, v in enumerate(variables)}, []

    def name(atom: Any) -> Hashable:
        literal = isinstance(atom, core.Literal)
        return (atom.aval, digest(atom.val)) if literal else numbers[atom]

    def equation(eqn: core.JaxprEqn) -> Hashable:
        params = _read(sorted(eqn.params.items()), opaque)
        return eqn.primitive, tuple(map(name, eqn.invars)), params

    readable = (
        tuple(v.aval for v in variables),
        tuple(is_tracer(x) or digest(x) for x in getattr(closed, "consts", ())),
        tuple(map(equation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )
    # A frozenset remembers its hash, and a tuple does not.
    return _known.setdefault(closed, Fingerprint(frozenset([readable]), tuple(opaque)))


def shelves(most: int) -> Callable[..., list[Any]]:
    """A cache of the latest keys, each with a list for the caller to fill."""
    shelf = lru_cache(most)(lambda key: [])

    def shelf_for(*key: Any) -> list[Any]:
        try:
            return shelf(key)
        except TypeError:  # it holds something that cannot be hashed
            return []

    return shelf_for
