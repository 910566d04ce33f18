"""What a violated constraint costs in the subproblem, in the problem's own units."""

from typing import NamedTuple

import jax.numpy as jnp

from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Scalar,
    Vector,
    divide,
    dot,
    epsilon,
    matvec,
)
from optsolve._programmes.kkt import FirstOrder
from optsolve._programmes.program import Rows

# A dual is seldom this many times what the units suggest, so rows start out hard.
_FIRST_STIFFNESS = 1e3
# The merit function charges at least this much, or it would ignore a row with no dual.
_LEAST_STIFFNESS = 0.1
# A row violated by this share of its span is far from where its linearisation holds.
_ASTRAY = 0.5


def spans(at: FirstOrder, size: Vector) -> Rows:
    """How much each row matters: its change over a size, plus the way to its limit."""
    way = jnp.minimum(jnp.abs(at.values - at.lower), jnp.abs(at.values - at.upper))
    return jnp.where(at.is_bound | (way == jnp.inf), 0, at.moved_by(size) + way)


def variation(at: FirstOrder, hessian: Matrix, size: Vector) -> Scalar:
    """How much the model can change over a size."""
    return dot(size, jnp.abs(at.gradient) + matvec(jnp.abs(hessian), size))


class Penalty(NamedTuple):
    """A unit of each row's violation costs `stiffness * units`."""

    first_level: Scalar  # the objective's change over a size at the start; never zero
    level: Scalar  # the same here, if it is larger
    units: Rows
    stiffness: Scalar

    @classmethod
    def unknown(cls, rows: Rows) -> "Penalty":
        zero = jnp.zeros((), rows.dtype)
        return cls(zero, zero, jnp.zeros_like(rows), zero + _FIRST_STIFFNESS)

    def at(
        self, at: FirstOrder, hessian: Matrix, size: Vector, in_use: Flag
    ) -> "Penalty":
        """While a penalty is being paid it stays put, so that there is one function to
        minimise."""
        pull = dot(jnp.abs(at.gradient), size)
        first = variation(at, hessian, size)
        first = jnp.where(
            self.first_level > 0, self.first_level, jnp.where(first > 0, first, 1)
        )
        level = jnp.where(in_use, self.level, jnp.maximum(pull, first))
        units = jnp.where(at.is_bound, 0, divide(level, spans(at, size), level))
        return Penalty(
            first, level, jnp.where(in_use, self.units, units), self.stiffness
        )

    def costs(self, at: FirstOrder) -> Rows:
        return jnp.where(at.is_bound, jnp.inf, self.stiffness * self.units)

    def least_weights(self, at: FirstOrder, size: Vector) -> Rows:
        share = jnp.minimum(dot(jnp.abs(at.gradient), size) / self.level, 1)
        return _LEAST_STIFFNESS * share * self.units

    def strays(self, at: FirstOrder, before: Rows) -> Flag:
        """An objective may outgrow any penalty, so the violation has a ceiling too."""
        worst = lambda values: (self.units * at.violation(values)).max(initial=0)
        return worst(at.values) > worst(before) + _ASTRAY * self.level

    @property
    def is_rigid(self) -> Flag:
        """Whether the objective is lost in the rounding of the penalty."""
        return self.stiffness * epsilon(self.stiffness.dtype) > 1

    def stiffer(self, wanted: Flag, factor: float) -> "Penalty":
        factor_used = jnp.where(wanted & ~self.is_rigid, factor, 1)
        return self._replace(stiffness=self.stiffness * factor_used)
