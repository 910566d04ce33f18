"""Differentiating a power whose base is zero and stays zero.

The slope of `x**h` at `x = 0` is infinite for `h < 1`, and so is a higher derivative
for any fractional `h`. In a Hill curve with a zero dose, `x` is `dose / c`, which no
change in `c` moves. The derivative in `c` is then zero, but the chain rule multiplies
the infinite slope by that zero and gives NaN.

So in the derivatives of a power, and of the products and quotients that lead to its
base, a factor of exactly zero wins. Every other number is JAX's own. Where the base
does move, the slope stays infinite. So a zero cotangent does not win: `cos(x**0.5)`
sends one back from `x = 0`, and its slope there is -1/2.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad
from jaxtyping import Array

from optsolve._jax.jaxprs import as_call, is_control_flow, rewrite
from optsolve._jax.manual_axes import vary_together
from optsolve._jax.primitives import batch_elementwise, primitive_of

# What the first operand of a product is. The second is always a slope.
Role = Literal["slope", "tangent", "cotangent"]
_TRANSPOSED = {"slope": "slope", "tangent": "cotangent", "cotangent": "tangent"}


def _zero_wins(a: Array, b: Array, role: Role) -> Array:
    return jnp.where((a == 0) & (role != "cotangent") | (b == 0), 0, a * b)


def _times(a: Array, b: Array, role: Any = "slope") -> Array:
    """`a * b`, but zero times infinity is zero. It is a primitive because it looks at
    its operands and must still count as linear in each."""
    return _times_p.bind(*vary_together((a, b)), role=role)


def _transpose(cotangent: Any, a: Any, b: Any, role: Role) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    if ad.is_undefined_primal(a):
        return [_times(cotangent, b, _TRANSPOSED[role]), None]
    return [None, _times(a, cotangent)]


_times_p = primitive_of(
    "optsolve_times", _zero_wins, lambda a, b, role: a.update(weak_type=False)
)
ad.defjvp(
    _times_p,
    lambda da, a, b, role: _times(da, b, role),
    lambda db, a, b, role: _times(a, db, role),
)
ad.primitive_transposes[_times_p] = _transpose
batch_elementwise(_times_p)

Slope = Callable[[Array, Array, Array], Array]  # from both operands and the result


def _with_slopes(operation: Callable[..., Array], *slopes: Slope) -> Any:
    """`operation`, with a partial derivative in each operand that a zero overrules."""
    function = jax.custom_jvp(operation)

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        out = function(*primals)
        first, *rest = [
            _times(tangent, slope(primals[0], primals[1], out), "tangent")
            for tangent, slope in zip(tangents, slopes, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return out, sum(rest, first)

    return function


_product = _with_slopes(lambda a, b: a * b, lambda a, b, _: b, lambda a, b, _: a)
_quotient = _with_slopes(
    lambda a, b: a / b, lambda a, b, _: 1 / b, lambda a, b, out: -_quotient(out, b)
)
_power = _with_slopes(
    lambda x, h: x**h,
    lambda x, h, _: _times(h, _power(x, h - 1)),
    lambda x, h, out: _times(out, jnp.log(jnp.where(x == 0, 1, x))),
)
_RULES = {lax.mul_p: _product, lax.div_p: _quotient, lax.pow_p: _power}


def _is_real(eqn: Any) -> bool:
    dtypes = {v.aval.dtype for v in (*eqn.invars, *eqn.outvars)}
    return len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), np.floating)


def _replaced(eqn: Any) -> core.JaxprEqn:
    apply = lambda *xs: _RULES[eqn.primitive](*jnp.broadcast_arrays(*xs))
    call = jax.make_jaxpr(apply)(*(v.aval for v in eqn.invars))
    return as_call(eqn, call)


def _rewrite_powers(jaxpr: core.Jaxpr) -> core.Jaxpr:
    bases, eqns = set(), []  # `bases` are those of powers, and what they are made from
    for eqn in reversed(jaxpr.eqns):
        is_power = eqn.primitive is lax.pow_p and _is_real(eqn)
        in_base = any(id(v) in bases for v in eqn.outvars)
        bases.update(map(id, eqn.invars if in_base else eqn.invars[:is_power]))
        wanted = is_power or in_base and eqn.primitive in _RULES and _is_real(eqn)
        eqns.append(_replaced(eqn) if wanted else eqn)
    return jaxpr.replace(eqns=eqns[::-1]) if bases else jaxpr


_rewritten: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def with_powers_of_zero(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return rewrite(
        closed, enters=is_control_flow, finish=_rewrite_powers, memory=_rewritten
    )
