"""Log-determinants from factors that exist already, and their derivatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from optsolve._batching.containment import gate, invalidate, shield
from optsolve._linear.direct import Factors, LogDet
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.sparse import SparseFactors
from optsolve._linear.structured.base import StructuredFactors, with_trace_rule
from optsolve._linear.triangular import DiagonalFactors
from optsolve._solution import RESULTS, SUCCESS, to_code


def _dense_trace(operator: Any, factors: Factors, change: Any) -> Array:
    identity = jnp.eye(operator.in_size(), dtype=operator.matrix.dtype)
    columns = jax.vmap(partial(solve_factorised, operator, factors))(identity)
    return (columns * change.matrix).sum()


def _diagonal_trace(operator: Any, _: Factors, change: Any) -> Array:
    return (change.diagonals / operator.diagonals).sum()


def log_det(operator: Any, factors: Factors) -> LogDet:
    """The determinant of an `explicit` operator with these factors."""
    if isinstance(factors, StructuredFactors):
        return factors.log_det(operator)
    if isinstance(factors, SparseFactors):
        raise ValueError(
            "`slogdet` does not take a sparse matrix, because its derivative would be "
            "dense work. Use `optsolve.Banded` or another structure, or `.todense()`."
        )
    trace = _diagonal_trace if isinstance(factors, DiagonalFactors) else _dense_trace
    return with_trace_rule(trace, operator, factors)


@jax.custom_jvp
def judged_log_det(operator: Any, factors: Factors, code: Int[Array, ""]) -> LogDet:
    """`(0, -inf)` if singular and NaN if unknown. Either has a NaN derivative."""
    sign, log_abs = log_det(operator, factors)
    known = (code == SUCCESS) & jnp.isfinite(log_abs)
    zero = (code == to_code(RESULTS.singular)) & ~jnp.isnan(log_abs)
    sign = jnp.where(known, sign, jnp.where(zero, 0, sign * np.nan))
    return sign, jnp.where(known, log_abs, jnp.where(zero, -np.inf, log_abs * np.nan))


@judged_log_det.defjvp
def _contained(primals: Any, tangents: Any) -> tuple[LogDet, LogDet]:
    """A failed lane adds nothing to a derivative that masks it out."""
    value = judged_log_det(*primals)
    ok = jnp.isfinite(value[1])
    operator, factors = shield(primals[:2], ok)
    change = gate(tangents[0], ok)
    _, slopes = jax.jvp(lambda x: log_det(x, factors), (operator,), (change,))
    sign, log_abs = (invalidate(slope, ~ok, tangents[0]) for slope in slopes)
    return value, (sign, log_abs)
