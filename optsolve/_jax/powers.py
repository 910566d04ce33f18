"""Giving a fractional power of zero a finite slope.

The slope of `x**h` at `x = 0` is infinite for `h < 1`. In a Hill curve with a zero
dose, `x` is `dose / c`, and the chain rule multiplies that slope by zero, which gives
NaN. A slope that is only huge gives the right zero, in every mode and to every order.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array

from optsolve._jax.jaxprs import CONTROL_FLOW, rewrite


@jax.custom_jvp
def _power(x: Array, h: Array) -> Array:
    return lax.pow(x, h)


def _jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, h), (dx, dh), out = primals, tangents, _power(*primals)
    terms = []
    if not isinstance(dx, SymbolicZero):
        infinite = (x == 0) & (h < 1)
        huge = float(jnp.finfo(x.dtype).max) ** 0.25  # its square does not overflow
        slope = _power(jnp.where(infinite, 1, x), h - 1)
        terms.append(dx * (h * jnp.where(infinite, huge, slope)))
    if not isinstance(dh, SymbolicZero):
        terms.append(dh * (out * jnp.log(jnp.where(x == 0, 1, x))))
    return out, sum(terms[1:], terms[0])


_power.defjvp(_jvp, symbolic_zeros=True)


def _replace(eqn: Any) -> core.JaxprEqn:
    if eqn.primitive is not lax.pow_p:
        return eqn
    base, exponent = eqn.invars
    real = all(jnp.issubdtype(v.aval.dtype, np.floating) for v in eqn.invars)
    if not real or (isinstance(exponent, core.Literal) and exponent.val >= 1):
        return eqn
    power = jax.make_jaxpr(lambda *xs: _power(*jnp.broadcast_arrays(*xs)))
    params = {"call_jaxpr": power(base.aval, exponent.aval)}
    return eqn.replace(primitive=primitives.closed_call_p, params=params)


def with_finite_slopes(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return rewrite(closed, _replace, lambda eqn: eqn.primitive.name in CONTROL_FLOW)
