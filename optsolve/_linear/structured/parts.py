"""Any Lineax operator as a part of a structured one, and the solver for them all."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Inexact

from optsolve._linear.cholesky import Cholesky
from optsolve._linear.direct import AbstractDirectSolver, common_dtype
from optsolve._linear.krylov import tags_of
from optsolve._linear.lu import LU
from optsolve._linear.qr import QR
from optsolve._linear.sparse import SparseLU, is_jax_sparse, is_sparse, sparse_matrix
from optsolve._linear.structured.banded import Banded
from optsolve._linear.structured.base import (
    Factorised,
    Structured,
    as_array,
    check_shape,
    map_parts,
)
from optsolve._linear.triangular import Triangular
from optsolve._linear.vectors import matvec, norm

Operator = lx.AbstractLinearOperator


def as_operator(x: Any, argument: str, square: bool = True) -> Operator:
    if is_jax_sparse(x):
        x = sparse_matrix(x, argument).operator()
    elif not isinstance(x, Operator):
        x = as_array(x, argument)
        reason = "a matrix or an operator, such as `lineax.DiagonalLinearOperator`"
        check_shape(x, ("m", "n"), argument, reason)
        x = lx.MatrixLinearOperator(x.astype(common_dtype(x)))
    if square:
        shape = jax.ShapeDtypeStruct((x.out_size(), x.in_size()), float)
        check_shape(shape, ("n", "n"), argument, "square")
    return x


def flat(operator: Any, dtype: Any) -> Operator:
    """`operator` on flat vectors of `dtype`. If it is so already, it stays lazy."""
    structures = operator.in_structure(), operator.out_structure()
    fits = lambda x: getattr(x, "ndim", None) == 1 and x.dtype == dtype
    if all(map(fits, structures)):
        return operator
    operator = explicit(operator)
    if isinstance(operator, Structured):
        cast = lambda x: flat(x, dtype) if isinstance(x, Operator) else x.astype(dtype)
        return map_parts(cast, operator)
    if is_sparse(operator):
        return operator.fn.with_values(operator.fn.values.astype(dtype)).operator()
    return lx.MatrixLinearOperator(operator.matrix.astype(dtype), operator.tags)


def _in_one_dtype(operator: Structured, x: Array) -> tuple[Any, Array]:
    dtype = common_dtype(operator, x)
    return flat(operator, dtype), x.astype(dtype)


def _diagonal(operator: Operator) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return lx.diagonal(operator)


def _structure_of(operator: Any) -> Structured | None:
    """See through Lineax's tags, multiples and sums with a diagonal."""
    if isinstance(operator, Structured):
        return operator
    if isinstance(operator, lx.AddLinearOperator):
        terms = operator.operator1, operator.operator2
        for one, other in terms, terms[::-1]:
            inner = _structure_of(one) if lx.is_diagonal(other) else None
            if inner is not None:
                inner, shift = _in_one_dtype(inner, _diagonal(other))
                return inner.plus_diagonal(shift)
    wrapped = getattr(operator, "operator", None)
    inner = None if wrapped is None else _structure_of(wrapped)
    if inner is None or isinstance(operator, lx.TaggedLinearOperator):
        return inner
    if isinstance(operator, lx.NegLinearOperator):
        return inner.scaled(-jnp.ones((), inner.dtype))
    if isinstance(operator, lx.MulLinearOperator | lx.DivLinearOperator):
        inner, scalar = _in_one_dtype(inner, jnp.asarray(operator.scalar))
        divided = isinstance(operator, lx.DivLinearOperator)
        return inner.scaled(1 / scalar if divided else scalar)
    return None


def has_structure(operator: Operator) -> bool:
    holds = lambda x: isinstance(x, Structured)
    if not any(map(holds, jax.tree.leaves(operator, holds))):
        return False
    return holds(operator) or eqx.filter_eval_shape(_structure_of, operator) is not None


def _with_tags(operator: Structured, tags: frozenset[object]) -> Structured:
    copy = object.__new__(type(operator))
    for field in dataclasses.fields(operator):
        value = tags if field.name == "tags" else getattr(operator, field.name)
        object.__setattr__(copy, field.name, value)
    return copy


def _explicit_part(part: Any) -> Any:
    part = explicit(part) if isinstance(part, Operator) else part
    # The tests of a whole read every number that its parts store.
    has_corners = isinstance(part, Banded) and len(part.diagonals) > 1
    return part.without_corners() if has_corners else part


def explicit(operator: Operator) -> Any:
    """The same map, as a structure with explicit parts, or a sparse or dense matrix."""
    if (structure := _structure_of(operator)) is not None:
        return _with_tags(map_parts(_explicit_part, structure), tags_of(operator))
    if is_sparse(operator):
        return operator
    dtype, square = common_dtype(operator), operator.in_size() == operator.out_size()
    if square and lx.is_diagonal(operator):
        return Banded(lx.diagonal(operator).astype(dtype)[None], 0, 0)
    if square and lx.is_tridiagonal(operator):
        main, below, above = (x.astype(dtype) for x in lx.tridiagonal(operator))
        rows = jnp.pad(above, (1, 0)), main, jnp.pad(below, (0, 1))
        return Banded(jnp.stack(rows), 1, 1)
    return lx.MatrixLinearOperator(
        operator.as_matrix().astype(dtype), tags_of(operator)
    )


def transposed(part: Any) -> Operator:
    return part.fn.T.operator() if is_sparse(part) else part.T


def dense_solver(operator: Operator) -> AbstractDirectSolver:
    if operator.in_size() != operator.out_size():
        return QR()
    if lx.is_lower_triangular(operator) or lx.is_upper_triangular(operator):
        return Triangular()
    if lx.is_positive_semidefinite(operator) or lx.is_negative_semidefinite(operator):
        return Cholesky()
    return LU()


def factorise(part: Any) -> Factorised:
    if isinstance(part, Structured):
        return part.factorise()
    return (SparseLU() if is_sparse(part) else dense_solver(part)).factorise(part)


def magnitudes(part: Any, x: Inexact[Array, " n"]) -> Float[Array, " m"]:
    if isinstance(part, Structured):
        return part.magnitudes(x)
    if is_sparse(part):
        return part.fn.with_values(jnp.abs(part.fn.values))(jnp.abs(x))
    return matvec(jnp.abs(part.matrix), jnp.abs(x))


def long_sums(rows: Inexact[Array, "r n"], x: Inexact[Array, " n"]) -> Array:
    """`magnitudes` for a few long rows, whose rounding errors add in squares."""
    return jnp.abs(matvec(rows, x)) + norm(jnp.abs(rows * x[None]))


class ByStructure(AbstractDirectSolver):
    """Each structure's own factorisation."""

    def factorise(self, operator: Operator) -> Factorised:
        return factorise(explicit(operator))
