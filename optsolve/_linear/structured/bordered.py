"""An operator with a few dense rows and columns added."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Int

from optsolve._batching.control import when, while_loop
from optsolve._linear.determinant import log_det
from optsolve._linear.direct import Factors, LogDet, common_dtype, times
from optsolve._linear.lu import LUFactors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.sparse import is_sparse
from optsolve._linear.structured import parts
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    StructuredFactors,
    as_array,
    as_tags,
    check_shape,
    with_slopes,
)
from optsolve._linear.structured.refinement import (
    checked,
    is_stable,
    unrefined,
)
from optsolve._linear.system import constant
from optsolve._linear.vectors import count, matmul, matvec, probe, vecmat

# Room for each costs a column of the border, whether or not it is needed.
_MOST_SHIFTS = 8


def as_columns(x: Array) -> Array:
    return jnp.expand_dims(x, 1) if x.ndim == 1 else x


class Bordered(Structured):
    """The block matrix `[[a, b], [c, d]]`, solved through the Schur complement of `a`.

    In a regular whole, `a` may be singular or nearly so in up to 8 directions, unless
    it is sparse or a `Kronecker`. Beyond that the result may be `RESULTS.breakdown`.

    Args:
        a: Any square operator or matrix, of size `n`.
        b: Shape `(n, r)`, or `(n,)` for one column.
        c: Shape `(r, n)`, or `(n,)` for one row.
        d: Shape `(r, r)`, or a scalar for one row and column.
        tags: Lineax tags.
    """

    a: lx.AbstractLinearOperator
    b: Inexact[Array, "n r"]
    c: Inexact[Array, "r n"]
    d: Inexact[Array, "r r"]
    tags: frozenset[object] = eqx.field(static=True)

    def __init__(self, a: Any, b: Any, c: Any, d: Any, *, tags: Any = ()):
        a, b = parts.as_operator(a, "`a`"), as_columns(as_array(b, "`b`"))
        c, d = as_array(c, "`c`"), as_array(d, "`d`")
        dtype, self.tags = common_dtype(a, b, c, d), as_tags(tags)
        c, d = jnp.atleast_2d(c, d)
        check_shape(b, (a.in_size(), "r"), "`b`", "a row for each row of `a`")
        check_shape(c, b.shape[::-1], "`c`", "that of `b`, transposed")
        check_shape(d, (len(c), len(c)), "`d`", "a column for each column of `b`")
        self.a = parts.flat(a, dtype)
        self.b, self.c, self.d = (x.astype(dtype) for x in (b, c, d))

    @property
    def shape(self) -> tuple[int, int]:
        size = sum(self.b.shape[-2:])
        return size, size

    def mv(self, vector: Array) -> Array:
        x, y = jnp.split(vector, [len(self.b)])
        top = self.a.mv(x) + matvec(self.b, y)
        return jnp.concatenate([top, matvec(self.c, x) + matvec(self.d, y)])

    def magnitudes(self, x: Array) -> Array:
        x, y = x[: len(self.b)], jnp.abs(x[len(self.b) :])
        top = parts.magnitudes(self.a, x) + matvec(jnp.abs(self.b), y)
        bottom = parts.long_sums(self.c, x) + matvec(jnp.abs(self.d), y)
        return jnp.concatenate([top, bottom])

    def transpose(self) -> "Bordered":
        a, tags = parts.transposed(self.a), lx.transpose_tags(self.tags)
        return Bordered(a, self.c.T, self.b.T, self.d.T, tags=tags)

    def main_diagonal(self) -> Array:
        top = lx.diagonal(self.a).astype(self.dtype)
        return jnp.concatenate([top, jnp.diagonal(self.d)])

    def scaled(self, factor: Array) -> "Bordered":
        return Bordered(*(x * factor for x in (self.a, self.b, self.c, self.d)))

    def plus_diagonal(self, entries: Array) -> "Bordered":
        top, bottom = jnp.split(entries, [len(self.b)])
        a = self.a + lx.DiagonalLinearOperator(top)
        return Bordered(a, self.b, self.c, self.d + jnp.diag(bottom))

    def widened(self, shifts: "_Shifts") -> "Bordered":
        """The same system, with `shifts` added to `a` and taken off by a wider border.

        Each new unknown is a copy of the one in its place. So a weak `a` is
        deflated, and the solution and the size of the determinant are unchanged.
        """
        extra, rank = len(shifts.places), len(self.d)
        if extra == 0:
            return self
        axes = jax.nn.one_hot(shifts.places, len(self.b), dtype=self.dtype)
        added = lx.DiagonalLinearOperator(vecmat(shifts.sizes, axes))
        corner = jnp.diag(jnp.pad(-jnp.ones_like(shifts.sizes), (rank, 0)))
        return Bordered(
            parts.explicit(self.a + added),
            jnp.concatenate([self.b, -axes.T * shifts.sizes[None]], axis=1),
            jnp.concatenate([self.c, axes]),
            jnp.pad(self.d, (0, extra)) + corner,
        )

    def _eliminated(self, shifts: "_Shifts") -> "_Deflated":
        wider = self.widened(shifts)
        leading = unrefined(parts.factorise(wider.a)[0])
        solved = jax.vmap(leading.solve, 1, 1)(wider.b)
        complement = LUFactors.of(wider.d - matmul(wider.c, solved))
        return _Deflated(_Schur(leading, complement, solved, wider.c), shifts)

    def _one_more(self, factors: "_Deflated", index: Array) -> "_Shifts":
        """With a shift where `a` is weakest, that makes its row diagonally dominant."""
        magnified = factors.schur.leading.solve(probe(len(self.b), self.dtype))
        place = lax.argmax(jnp.abs(magnified), 0, np.int32)
        entry = self.main_diagonal()[place]
        row = self.magnitudes(jnp.ones(self.shape[0], self.dtype))[place]
        size = times(jnp.where(entry == 0, 1, jnp.sign(entry)), 2 * row)
        places, sizes = factors.shifts
        return _Shifts(places.at[index].set(place), sizes.at[index].set(size))

    def factorise(self) -> Factorised:
        # A regular whole leaves `a` no more weak directions than the border has.
        most = min(*self.b.shape, _MOST_SHIFTS) if _takes_shifts(self.a) else 0
        none = _Shifts(jnp.zeros(most, np.int32), jnp.zeros(most, self.dtype))
        if most == 0:
            return checked(self, self._eliminated(none))

        def attempt(carry: Any) -> Any:
            _, shifts, tries, _ = carry
            factors = self._eliminated(shifts)
            unstable = ~is_stable(self, factors) & (tries < most)
            more = when(unstable, lambda: self._one_more(factors, tries), shifts)
            return factors, more, tries + 1, unstable

        blank = jax.eval_shape(self._eliminated, none)
        blank = jax.tree.map(lambda x: lax.full_like(x, 0), blank)
        start = blank, none, count(), jnp.asarray(True)
        return checked(self, while_loop(lambda x: x[-1], attempt, start, self)[0])


def _takes_shifts(part: Any) -> bool:
    """Whether adding to its diagonal keeps its structure."""
    if not isinstance(part, Structured):
        return not is_sparse(part)
    adds = type(part).plus_diagonal is not Structured.plus_diagonal
    return adds and _takes_shifts(getattr(part, "a", None))


class _Shifts(NamedTuple):
    """Of the diagonal of `a`. Those that are not needed are zero."""

    places: Int[Array, " k"]
    sizes: Inexact[Array, " k"]


class _Deflated(StructuredFactors):
    schur: "_Schur"  # of the `widened` system
    shifts: _Shifts

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        padded = jnp.pad(vector, (0, len(self.shifts.places)))
        return self.schur.solve(padded, transposed)[: len(vector)]

    def log_det(self, operator: Bordered) -> LogDet:
        sign, log_abs = _log_det(operator.widened(self.shifts), self.schur)
        return (-1) ** len(self.shifts.places) * sign, log_abs


class _Schur(Factors):
    """The factors of `a`, and of its Schur complement `d - c a^-1 b`."""

    leading: Factors
    complement: LUFactors
    solved: Inexact[Array, "n r"]  # `a^-1 b`
    c: Inexact[Array, "r n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        top, bottom = jnp.split(vector, [len(self.solved)])
        if transposed:
            y = self.complement.solve(bottom - vecmat(top, self.solved), True)
            x = self.leading.solve(top - vecmat(y, self.c), True)
            return jnp.concatenate([x, y])
        x = self.leading.solve(top)
        y = self.complement.solve(bottom - matvec(self.c, x))
        return jnp.concatenate([x - matvec(self.solved, y), y])


class _RefinedOnce(Factors):
    """Enough for stable factors, and it holds fewer vectors than `Refined`."""

    factors: _Schur
    operator: Bordered

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        operator = self.operator.T if transposed else self.operator
        x = self.factors.solve(vector, transposed)
        return x + self.factors.solve(vector - operator.mv(x), transposed)


@jax.custom_jvp
def _log_det(operator: Bordered, factors: _Schur) -> LogDet:
    """`det(a) det(d - c a^-1 b)`."""
    sign, log_abs = log_det(operator.a, factors.leading)
    other_sign, other_log = factors.complement.slogdet()
    return sign * other_sign, log_abs + other_log


@_log_det.defjvp
def _jacobi(primals: Any, tangents: Any) -> tuple[LogDet, LogDet]:
    """The trace of `a^-1 da`, plus that of `R dM [-a^-1 b; I]`, where `R` holds the
    border's rows of the whole inverse. Those are refined: taken from the complement,
    they would lose the square of the condition of `a`."""
    (operator, factors), change = primals, tangents[0]
    leading = partial(log_det, factors=factors.leading)
    (unit, _), (turn, growth) = jax.jvp(leading, (operator.a,), (change.a,))
    whole = _RefinedOnce(factors, constant(operator))
    identity = jnp.eye(len(operator.d), dtype=operator.dtype)

    def term(b: Array, corner: Array) -> Array:
        axis = jnp.pad(corner, (len(b), 0))
        row = solve_factorised(operator, whole, axis, transposed=True)
        column = jnp.append(-solve_factorised(operator.a, factors.leading, b), corner)
        return (row * jax.jvp(lambda x: x.mv(column), (operator,), (change,))[1]).sum()

    trace = jax.vmap(term)(operator.b.T, identity).sum()
    trace += turn * unit.conj() + growth.astype(trace.dtype)
    return with_slopes(_log_det(operator, factors), trace)
