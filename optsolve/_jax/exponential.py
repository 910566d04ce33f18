"""`exp` written out in arithmetic, for native loops.

LLVM sees XLA's `exp` as one small call, so it unrolls a short loop of them before it
would vectorise it. That leaves a fit of a dozen observations spending a third of its
time in scalar exponentials. Written out, the loop is vectorised, and even a single
exponential is quicker for needing no division.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import Array, Float

from optsolve._jax.fusion import once

# ln 2, split so that the first part times any exponent is exact, even in float32.
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469058e-4
_LONGEST_UNROLLED = 48


def exp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`2^k exp(r)` with `|r| <= ln(2) / 2`, to about one unit in the last place."""
    info, constant = jnp.finfo(x.dtype), x.dtype.type
    integer = np.dtype(f"int{info.bits}").type
    limit = constant(info.maxexp)  # well past both overflow and underflow
    x = lax.select(x > limit, lax.full_like(x, limit), x)
    x = lax.select(x < -limit, lax.full_like(x, -limit), x)
    k = lax.floor(x * constant(1 / math.log(2)) + constant(0.5))
    r = x - k * constant(_LN2_HIGH) - k * constant(_LN2_LOW)
    degree = 13 if info.bits == 64 else 7
    terms, power = [constant(1 / math.factorial(i)) for i in range(2, degree + 1)], r
    while len(terms) > 1:  # Estrin's scheme: few operations wait for each other
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [a + b * power for a, b in pairs] + terms[len(terms) // 2 * 2 :]
        power = power * power
    series = 1 + (r + r * r * terms[0])

    def two_to(power: Array) -> Array:
        # Adding this puts the biased exponent in the mantissa's lowest bits.
        shifted = power + constant(2**info.nmant + info.maxexp - 1)
        bits = lax.bitcast_convert_type(shifted, integer) << integer(info.nmant)
        return lax.bitcast_convert_type(bits, x.dtype)

    half = lax.floor(k * constant(0.5))  # `2^k` alone may be out of range
    return once(series * two_to(half) * two_to(k - half))


_exp_p = core.Primitive("optsolve_exp")
_exp_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_exp_p, mlir.lower_fun(exp, multiple_results=False))


def written_out(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive is not lax.exp_p or eqn.params.get("accuracy") is not None:
        return eqn
    out: Any = eqn.outvars[0].aval
    if out.dtype in ("float32", "float64") and out.size <= _LONGEST_UNROLLED:
        return eqn.replace(primitive=_exp_p, params={})
    return eqn
