"""Giving a fractional power of zero a finite slope.

The slope of `x**h` at `x = 0` is infinite for `h < 1`. In a Hill curve with a zero
dose, `x` is `dose / c`, and the chain rule multiplies that slope by zero, which gives
NaN. A slope that is only huge gives the right zero, in every mode and to every order.
"""

from functools import partial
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


def _log_of_size(x: Array) -> Array:
    return jnp.log(jnp.where(x == 0, 1, jnp.abs(x)))


@jax.custom_jvp
def _power_by_log(x: Array, h: Array) -> Array:
    """Several times quicker where the logarithm is needed anyway."""
    size = jnp.where(x == 0, jnp.where(h > 0, 0, np.inf), jnp.exp(h * _log_of_size(x)))
    sign = jnp.where(
        h / 2 == jnp.floor(h / 2), 1, jnp.where(h == jnp.floor(h), -1, np.nan)
    )
    return jnp.where(h == 0, 1, jnp.where(x < 0, sign, 1) * size)


def _jvp(power: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, h), (dx, dh), out = primals, tangents, power(*primals)
    terms, fixed_exponent = [], isinstance(dh, SymbolicZero)
    if not isinstance(dx, SymbolicZero):
        infinite = (x == 0) & (h < 1)
        huge = float(jnp.finfo(x.dtype).max) ** 0.25  # its square does not overflow
        if fixed_exponent:
            slope = power(jnp.where(infinite, 1, x), h - 1)
        else:
            slope = _power_by_log(x, jnp.where(infinite, 1, h - 1))
        terms.append(dx * (h * jnp.where(infinite, huge, slope)))
    if not fixed_exponent:
        terms.append(dh * (out * jnp.where(x < 0, np.nan, _log_of_size(x))))
    return out, sum(terms[1:], terms[0])


for _each in (_power, _power_by_log):
    _each.defjvp(partial(_jvp, _each), symbolic_zeros=True)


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
