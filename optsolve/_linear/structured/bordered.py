"""An operator with a few dense rows and columns added."""

import dataclasses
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
)
from optsolve._linear.structured.refinement import (
    checked,
    needs_no_refinement,
    unrefined,
)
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

    def eliminated(self, shifts: "_Shifts", solve: Any) -> tuple[Array, Array]:
        """`a^-1 b` and the Schur complement, where `solve` inverts the shifted `a`.

        A wider border takes the shifts off again: each new unknown is a copy of the
        one in its place. The solution and the size of the determinant are unchanged.
        """
        axes = jax.nn.one_hot(shifts.places, len(self.b), dtype=self.dtype, axis=0)
        b = jnp.concatenate([self.b, -axes * shifts.sizes[None]], axis=1)
        solved = jax.vmap(solve, 1, 1)(b)
        corner = jnp.diag(jnp.pad(-jnp.ones_like(shifts.sizes), (len(self.d), 0)))
        corner += jnp.pad(self.d, (0, len(shifts.sizes)))
        rows = jnp.concatenate([matmul(self.c, solved), solved[shifts.places]])
        return solved, corner - rows

    def _factors(self, shifts: "_Shifts") -> "_Schur":
        leading = unrefined(parts.factorise(shifts.added_to(self.a))[0])
        solved, complement = self.eliminated(shifts, leading.solve)
        return _Schur(leading, LUFactors.of(complement), solved, shifts, self.c)

    def _one_more(self, factors: "_Schur", index: Array, units: Array) -> "_Shifts":
        """With a shift where `a` is weakest, that makes its row diagonally dominant."""
        magnified = factors.leading.solve(probe(len(self.b), self.dtype))
        place = lax.argmax(jnp.abs(magnified), 0, np.int32)
        entry = self.main_diagonal()[place]
        row = self.magnitudes(units)[place]
        size = times(jnp.where(entry == 0, 1, jnp.sign(entry)), 2 * row)
        places, sizes = factors.shifts
        return _Shifts(places.at[index].set(place), sizes.at[index].set(size))

    def factorise(self, border_units: Any = 1) -> Factorised:
        """Given the sizes of the border's unknowns, if the others' are one."""
        units = jnp.full(len(self.d), border_units, self.dtype)
        units = jnp.pad(units, (len(self.b), 0), constant_values=1)
        # A regular whole leaves `a` no more weak directions than the border has.
        most = min(*self.b.shape, _MOST_SHIFTS) if _takes_shifts(self.a) else 0
        none = _Shifts(jnp.zeros(most, np.int32), jnp.zeros(most, self.dtype))
        if most == 0:
            return checked(self, self._factors(none), units)

        def attempt(carry: Any) -> Any:
            _, shifts, tries, _ = carry
            factors = self._factors(shifts)
            unstable = ~needs_no_refinement(self, factors, units) & (tries < most)
            more = when(unstable, lambda: self._one_more(factors, tries, units), shifts)
            return dataclasses.replace(factors, c=None), more, tries + 1, unstable

        # The loop leaves `c` out, or it would hold a copy.
        blank = dataclasses.replace(jax.eval_shape(self._factors, none), c=None)
        blank = jax.tree.map(lambda x: lax.full_like(x, 0), blank)
        start = blank, none, count(), jnp.asarray(True)
        factors = while_loop(lambda x: x[-1], attempt, start, self)[0]
        return checked(self, dataclasses.replace(factors, c=self.c), units)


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

    def added_to(self, a: Any) -> Any:
        if len(self.sizes) == 0:
            return a
        diagonal = jnp.zeros(a.in_size(), self.sizes.dtype)
        diagonal = diagonal.at[self.places].add(self.sizes)
        return parts.explicit(a + lx.DiagonalLinearOperator(diagonal))


class _Schur(StructuredFactors):
    """The factors of the shifted `a`, and of its Schur complement `d - c a^-1 b`."""

    leading: Factors
    complement: LUFactors
    solved: Inexact[Array, "n r+k"]  # `a^-1 b`, with a column for each shift
    shifts: _Shifts
    c: Inexact[Array, "r n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        (rank, size), places = self.c.shape, self.shifts.places
        top, bottom = jnp.split(jnp.pad(vector, (0, len(places))), [size])
        if transposed:
            y = self.complement.solve(bottom - vecmat(top, self.solved), True)
            top = (top - vecmat(y[:rank], self.c)).at[places].add(-y[rank:])
            return jnp.concatenate([self.leading.solve(top, True), y[:rank]])
        x = self.leading.solve(top)
        y = self.complement.solve(bottom - jnp.append(matvec(self.c, x), x[places]))
        return jnp.concatenate([x - matvec(self.solved, y), y[:rank]])

    def log_det(self, operator: Bordered) -> LogDet:
        """`det(a) det(d - c a^-1 b)`. Only a derivative uses the new complement."""
        a = self.shifts.added_to(operator.a)
        solve = partial(solve_factorised, a, self.leading)
        complement = lx.MatrixLinearOperator(operator.eliminated(self.shifts, solve)[1])
        sign, log_abs = log_det(a, self.leading)
        other_sign, other_log = log_det(complement, self.complement)
        return (-1) ** len(self.shifts.sizes) * sign * other_sign, log_abs + other_log
