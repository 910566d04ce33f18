"""Iterative refinement, for factors that may be less stable than dense LU.

The measure is the backward error of Oettli and Prager: the largest ratio of an entry of
the residual to the terms that were summed in it (Higham, 2002, chapters 7 and 12).
"""

from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from optsolve._batching.control import when, while_loop
from optsolve._linear.conditioning import is_singular_in_parts
from optsolve._linear.direct import Factors, LogDet, times, verdict
from optsolve._linear.structured.base import Factorised, Structured, StructuredFactors
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    all_finite,
    count,
    epsilon,
    largest,
    probe,
    tiny,
)
from optsolve._solution import RESULTS, to_code

# Backward errors, as powers of epsilon: where refinement stops, the most that it may
# leave, and the most that unrefined factors may have if their determinant is to count.
# Its slope loses twice the digits that they do.
_GOAL, _TOLERATED, _STABLE = 0.8, 0.75, 0.7
_MOST_STEPS = 12


def _tolerance(x: Array, power: float = _TOLERATED) -> float:
    """A row that sums all of `x` cannot be evaluated better than the second term."""
    return epsilon(x.dtype) ** power + len(x) ** 0.5 * epsilon(x.dtype)


class _Refinement(NamedTuple):
    x: Inexact[Array, " n"]
    residual: Inexact[Array, " n"]
    error: Scalar
    correction: Scalar
    shrinking: Flag
    steps: Int[Array, ""]


def _backward_error(operator: Structured, b: Array, x: Array, residual: Array) -> Array:
    underflow = tiny(x.dtype) / epsilon(x.dtype)
    return largest(
        jnp.abs(residual) / (operator.magnitudes(x) + jnp.abs(b) + underflow)
    )


def _lenient_error(operator: Any, b: Array, x: Array, residual: Array) -> Scalar:
    """The backward error, with no entry of `x` counted as far below the largest.

    Where the solution is zero or nearly so, all the terms of a row are rounding errors
    (Arioli, Demmel and Duff, 1989). Comparing entries supposes that their units are
    alike, so if the columns say otherwise, it is done only for rows with a zero in `b`.
    """
    far_below = epsilon(x.dtype) ** 0.5
    rows = operator.magnitudes(jnp.ones_like(x))
    alike = operator.T.magnitudes((1 / rows).astype(x.dtype)).min() > far_below
    lifted = jnp.maximum(jnp.abs(x), far_below * largest(x)).astype(x.dtype)
    excused = alike | (b == 0)
    return jnp.maximum(
        _backward_error(operator, b, lifted, jnp.where(excused, residual, 0)),
        _backward_error(operator, b, x, jnp.where(excused, 0, residual)),
    )


def _refine(operator: Structured, solve: Any, b: Array) -> _Refinement:
    eps = epsilon(b.dtype)

    def step(old: _Refinement) -> _Refinement:
        correction = solve(old.residual)
        x, size = old.x + correction, largest(correction)
        residual = b - operator.mv(x)
        error = _backward_error(operator, b, x, residual)
        # The first correction may be as large as a first solution that was all error.
        shrinking = (size < old.correction / 2) | (old.steps < 2)
        shrinking |= error < old.error / 2
        return _Refinement(x, residual, error, size, shrinking, old.steps + 1)

    unknown = jnp.full((), np.inf, b.real.dtype)
    return while_loop(
        lambda it: (it.error > eps**_GOAL) & it.shrinking & (it.steps < _MOST_STEPS),
        step,
        _Refinement(jnp.zeros_like(b), b, unknown, unknown, jnp.asarray(True), count()),
        operator,
    )


class Refined(StructuredFactors):
    """Factors whose solutions are checked against the operator, and NaN if wrong."""

    factors: Factors
    operator: Structured
    stable: Flag  # whether the factors are right unrefined, as a determinant needs

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        operator: Any = self.operator.T if transposed else self.operator
        solve = partial(self.factors.solve, transposed=transposed)
        x, residual, error, *_ = _refine(operator, solve, vector)
        lenient = lambda: _lenient_error(operator, vector, x, residual)
        error = when(error > _tolerance(x), lenient, error)
        return jnp.where(error <= _tolerance(x), x, np.nan)

    def log_det(self, operator: Any) -> LogDet:
        assert isinstance(self.factors, StructuredFactors)
        sign, log_abs = self.factors.log_det(operator)
        return sign, jnp.where(self.stable, log_abs, np.nan)


def unrefined(factors: Factors) -> Factors:
    """For a part of an operator whose solutions are refined as a whole."""
    return factors.factors if isinstance(factors, Refined) else factors


def _probed(operator: Structured, factors: Factors, units: Array) -> tuple[Array, ...]:
    """A generic right-hand side, its unrefined solution, and the backward error."""
    generic = probe(operator.shape[0], operator.dtype)
    b = times(generic, operator.magnitudes(generic * units))
    x = factors.solve(b)
    return b, x, _backward_error(operator, b, x, b - operator.mv(x))


def needs_no_refinement(operator: Structured, factors: Factors, units: Array) -> Flag:
    b, _, error = _probed(operator, factors, units)
    return error <= _tolerance(b, _GOAL)


def checked(operator: Structured, factors: Factors, units: Array) -> Factorised:
    """Factors from block elimination, judged for unknowns of about these `units`.

    A singular leading block is no failure in itself. Its zero pivots are lifted, which
    gives the factors of a nearby matrix, and refinement often makes up the difference
    (Govaerts and Pryce, 1990).
    """
    b, x, error = _probed(operator, factors, units)
    stable = error <= _tolerance(b, _STABLE)
    refined = lambda: attrgetter("x", "error")(_refine(operator, factors.solve, b))
    x, error = when(~stable, refined, (x, error))
    solve_transposed = partial(factors.solve, transposed=True)
    singular = is_singular_in_parts(x, solve_transposed, operator) | (b == 0).any()
    parts = jax.tree.leaves(eqx.filter(operator, eqx.is_inexact_array))
    finite = jnp.array([all_finite(part) for part in parts]).all()
    broken = to_code(RESULTS.breakdown)
    code = jnp.where(
        stable | (error <= _tolerance(b)) | ~finite, verdict(finite, singular), broken
    )
    return Refined(factors, operator, stable), code
