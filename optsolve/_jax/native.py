"""Which operations XLA can compile into one native loop on the CPU.

XLA's CPU runtime dispatches each operation separately, which costs far more than the
arithmetic of a small solve. A loop of small operations can be one function instead,
unless it calls a library or the host. Only what is listed here is assumed to qualify:
an operation that is not may cost speed, and nothing else.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from optsolve._jax.jaxprs import all_equations, inner_jaxprs, is_control_flow

_DATA_MOVEMENT = frozenset(
    """broadcast_in_dim copy dynamic_slice dynamic_update_slice empty name
    optimization_barrier platform_index pvary reshape reshard squeeze stage
    stop_gradient""".split()  # noqa: SIM905
)
_ARITHMETIC = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp concatenate conj convert_element_type cos cosh
    digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor gather ge gt imag
    integer_pow iota is_finite le le_to lgamma log log1p log2 logistic lt lt_to max
    min mul ne neg nextafter not one_minus_square or pad polynomial pow real
    reduce_precision rem rev round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square
    stack sub tan tanh tile transpose unstack xor""".split()  # noqa: SIM905
)
# XLA hands larger reductions, and all products, to a library, and it spreads larger
# arrays over threads.
LARGEST_REDUCTION, LARGEST_ARRAY = 4095, 16_384
_TYPICAL_TRIPS = 10  # of a loop whose length is not known


def size_of(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _terms(product: Any) -> int:
    summed = product.params["dimension_numbers"][0][0]
    length = math.prod(product.invars[0].aval.shape[i] for i in summed)
    return size_of(product.outvars[0]) * length


def is_small_product(eqn: Any) -> bool:
    real = eqn.outvars[0].aval.dtype in ("float32", "float64")
    return real and _terms(eqn) <= LARGEST_REDUCTION


def _is_defined_natively(eqn: Any) -> bool:
    """Another library's primitive may be written in JAX, as Equinox's are."""
    primitive = eqn.primitive
    if (
        hasattr(lax, f"{primitive.name}_p")
        or "callback" in primitive.name
        or eqn.effects
    ):
        return False
    try:
        run = partial(primitive.impl, **eqn.params)
        body = jax.make_jaxpr(run)(*(v.aval for v in eqn.invars)).jaxpr
    except Exception:  # it needs concrete values, or has no implementation
        return False
    inside = list(all_equations(body))
    recursive = any(inner.primitive is primitive for inner in inside)
    return not recursive and all(map(stays_native, inside))


def is_too_large(eqn: Any) -> bool:
    name = eqn.primitive.name
    arrays = eqn.outvars if name in _ARITHMETIC else []
    arrays = eqn.invars if name == "optsolve_rewritten" else arrays
    return max(map(size_of, arrays), default=0) > LARGEST_ARRAY


def stays_native(eqn: Any) -> bool:
    """Whether `eqn` itself, apart from any jaxpr inside it, fits in a native loop."""
    name = eqn.primitive.name
    if is_control_flow(eqn) or name in _DATA_MOVEMENT or name.startswith("optsolve_"):
        return not (eqn.effects or is_too_large(eqn))
    if name == "dot_general":
        return is_small_product(eqn)
    if name.startswith("scatter"):  # XLA turns a single update into a slice
        return eqn.invars[1].aval.ndim <= 1
    if name.startswith(("reduce_", "argm")) and "window" not in name:
        return size_of(eqn.invars[0]) <= LARGEST_REDUCTION
    if name not in _ARITHMETIC:
        return _is_defined_natively(eqn)
    dtypes = (v.aval.dtype for v in eqn.outvars)
    real = not any(jnp.issubdtype(dtype, np.complexfloating) for dtype in dtypes)
    return real and not is_too_large(eqn)


def _runs(jaxpr: core.Jaxpr) -> tuple[float, float, bool]:
    """About how many operations run, how many of those are outside any native loop, and
    whether all could be inside one."""
    total, dispatched, native = 0.0, 0.0, True
    for eqn in jaxpr.eqns:
        parts = [_runs(inner) for inner in inner_jaxprs(eqn)] or [(1, 1, True)]
        inside, outside, fits = zip(*parts, strict=True)
        fits, name = stays_native(eqn) and all(fits), eqn.primitive.name
        trips = {"while": _TYPICAL_TRIPS, "scan": eqn.params.get("length")}.get(name)
        total += (trips or 1) * sum(inside)
        dispatched += 1 if trips and fits else (trips or 1) * sum(outside)
        native &= fits
    return total, dispatched, native


def dispatched_share(jaxpr: core.Jaxpr) -> float:
    """The share of its operations that a loop around `jaxpr` would still dispatch."""
    total, dispatched, native = _runs(jaxpr)
    return 0.0 if native else dispatched / total
