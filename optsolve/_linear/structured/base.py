"""What the structured operators share: Lineax's interface and input checks."""

import abc
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from optsolve._linear.direct import DENSE_LIMIT, Factors, LogDet
from optsolve._linear.krylov import TAGS
from optsolve._linear.vectors import matvec

Factorised = tuple[Factors, Int[Array, ""]]  # with the result code of any solve


class StructuredFactors(Factors):
    @abc.abstractmethod
    def log_det(self, operator: Any) -> LogDet:
        """The determinant of the operator that was factorised, differentiable in it."""


class Structured(lx.AbstractLinearOperator):
    """An operator on flat vectors, all of whose parts have one dtype."""

    tags: eqx.AbstractVar[frozenset[object]]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self)[-1].dtype

    @abc.abstractmethod
    def factorise(self) -> Factorised:
        """Only for an operator whose parts are `explicit`."""

    @abc.abstractmethod
    def magnitudes(self, x: Inexact[Array, " n"]) -> Float[Array, " m"]:
        """The size of the terms in each entry of `mv(x)`, which sets its rounding."""

    @abc.abstractmethod
    def main_diagonal(self) -> Inexact[Array, " n"]: ...

    @abc.abstractmethod
    def scaled(self, factor: Inexact[Array, ""]) -> "Structured": ...

    def plus_diagonal(self, entries: Inexact[Array, " n"]) -> "Structured | None":
        """The sum with a diagonal matrix, if that has the same structure."""
        return None

    def all_tags(self) -> frozenset[object]:
        """The given tags, and those that follow from them or from the structure."""
        definite = {lx.positive_semidefinite_tag, lx.negative_semidefinite_tag}
        implied = set()
        if lx.diagonal_tag in self.tags:
            implied = {lx.symmetric_tag, lx.tridiagonal_tag}
        if self.tags & definite and jnp.issubdtype(self.dtype, np.floating):
            implied.add(lx.symmetric_tag)
        return self.tags | implied

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape[1:], self.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape[:1], self.dtype)

    def as_matrix(self) -> Inexact[Array, "m n"]:
        rows, columns = self.shape
        if rows * columns > DENSE_LIMIT:
            raise ValueError(
                f"This `{type(self).__name__}` would be a dense {rows} x {columns} "
                f"matrix, over the limit of {DENSE_LIMIT:,} entries. Leave `solver` to "
                "its default, or if the operator is part of a sum or product, use a "
                "Krylov solver such as `lineax.CG`."
            )
        return jax.vmap(self.mv, out_axes=1)(jnp.eye(columns, dtype=self.dtype))


def _as_function(operator: Structured) -> lx.FunctionLinearOperator:
    structure, tags = operator.in_structure(), operator.all_tags()
    return lx.FunctionLinearOperator(operator.mv, structure, tags)


def _conjugate(part: Any) -> Any:
    return lx.conj(part) if isinstance(part, lx.AbstractLinearOperator) else part.conj()


def map_parts(function: Any, operator: Structured) -> Any:
    """Apply `function` to each array and operator that `operator` itself holds."""
    is_part = lambda x: x is not operator and isinstance(x, lx.AbstractLinearOperator)
    return jax.tree.map(function, operator, is_leaf=is_part)


for _tag, _holds in TAGS.items():
    _holds.register(Structured, lambda operator, tag=_tag: tag in operator.all_tags())
lx.linearise.register(Structured, lambda operator: operator)
lx.materialise.register(Structured, lambda operator: operator)
lx.conj.register(Structured, lambda operator: map_parts(_conjugate, operator))
lx.diagonal.register(Structured, lambda operator: operator.main_diagonal())
lx.tridiagonal.register(Structured, lambda x: lx.tridiagonal(_as_function(x)))


def as_tags(tags: Any) -> frozenset[object]:
    return frozenset(tags if hasattr(tags, "__iter__") else [tags])


def as_array(x: Any, argument: str) -> Array:
    if not isinstance(x, jax.Array | list | tuple) and hasattr(x, "__array__"):
        x = (
            np.ma.filled(x.astype(float), np.nan)
            if np.ma.is_masked(x)
            else np.asarray(x)
        )
        x = x.astype(float) if x.dtype.kind in "biu" else x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{argument} must be an array of numbers, but is a `{type(x).__name__}`."
        ) from error


def check_shape(x: Any, wanted: tuple[Any, ...], argument: str, reason: str) -> None:
    """A string in `wanted` stands for any size, the same wherever it recurs."""
    sizes: dict[str, int] = {}
    named = lambda name, size: (
        sizes.setdefault(name, size) if type(name) is str else name
    )
    fits = len(x.shape) == len(wanted) and all(
        size == named(name, size) for size, name in zip(x.shape, wanted, strict=True)
    )
    if not fits:
        hint = " Use `jax.vmap` for a batch." * (len(x.shape) > len(wanted))
        raise ValueError(
            f"{argument} has shape {x.shape}, but must have shape "
            f"({', '.join(map(str, wanted))}): {reason}.{hint}"
        )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_trace_rule(trace: Any, operator: Any, factors: Factors) -> LogDet:
    """The factors' determinant, with Jacobi's formula as its derivative.

    `trace(operator, factors, change)` is that of `operator^-1 @ change`.
    """
    return factors.slogdet()


@with_trace_rule.defjvp
def _jacobi(trace: Any, primals: Any, tangents: Any) -> tuple[LogDet, LogDet]:
    sign, log_abs = with_trace_rule(trace, *primals)
    change = trace(*primals, tangents[0])
    # The real part changes the magnitude, and the rest turns the sign.
    turn = change - change.real.astype(change.dtype)
    return (sign, log_abs), (sign * turn, change.real)


def block_product(blocks: Inexact[Array, "k m m"], x: Inexact[Array, " k*m"]) -> Array:
    return jax.vmap(matvec)(blocks, x.reshape(blocks.shape[:2])).ravel()
