"""What the direct solvers share: factors, and Lineax's interface over them."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int, PyTree

from optsolve._linear.kernels import substitute
from optsolve._linear.vectors import concatenate_leaves, split_like
from optsolve._solution import RESULTS, SUCCESS, to_code

DENSE_LIMIT = 2**28  # entries: 2 GiB in float64

LogDet = tuple[Inexact[Array, ""], Float[Array, ""]]  # sign, and log of the magnitude


def log_product(pivots: Array, swaps: Any = 0, *scales: Array) -> LogDet:
    """The determinant from the pivots, the row exchanges and the equilibration."""
    sign = jnp.sign(pivots).prod()
    log_abs = jnp.log(jnp.abs(pivots)).sum() - sum(jnp.log(x).sum() for x in scales)
    return jnp.where(swaps % 2 == 0, sign, -sign), log_abs


class Factors(eqx.Module):
    """A factorised matrix."""

    @abc.abstractmethod
    def solve(self, vector: Array, transposed: bool = False) -> Array: ...

    def slogdet(self) -> LogDet:
        """The determinant that the factors hold, with no derivative."""
        raise NotImplementedError


class DirectState(eqx.Module):
    factors: Factors
    code: Int[Array, ""]
    structures: Any = eqx.field(static=True)  # of the input and the output, flattened
    transposed: bool = eqx.field(static=True, default=False)
    conjugated: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(
        cls, operator: lx.AbstractLinearOperator, factors: Factors, code: Any = SUCCESS
    ) -> "DirectState":
        leaves, treedef = jax.tree.flatten(
            (operator.in_structure(), operator.out_structure())
        )
        return cls(factors, code, (tuple(leaves), treedef))


def verdict(finite: Bool[Array, ""], singular: Bool[Array, ""]) -> Int[Array, ""]:
    code = jnp.where(singular, to_code(RESULTS.singular), SUCCESS)
    return jnp.where(finite, code, to_code(RESULTS.nonfinite_input))


class AbstractDirectSolver(lx.AbstractLinearSolver[DirectState]):
    """Lineax's solver interface, for anything that produces `Factors`."""

    @abc.abstractmethod
    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        """The factors, and the result code of any solve with them."""

    def init(
        self, operator: lx.AbstractLinearOperator, options: dict[str, Any]
    ) -> DirectState:
        return DirectState.of(operator, *self.factorise(operator))

    def compute(
        self, state: DirectState, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        leaves, treedef = state.structures
        flat = concatenate_leaves(vector, np.result_type(*(x.dtype for x in leaves)))
        if state.conjugated:
            x = state.factors.solve(flat.conj(), state.transposed).conj()
        else:
            x = state.factors.solve(flat, state.transposed)
        result = jax.tree.map(lambda _: state.code, lx.RESULTS.successful)
        return split_like(x, treedef.unflatten(leaves)[state.transposed]), result, {}

    def transpose(
        self, state: DirectState, options: dict[str, Any]
    ) -> tuple[DirectState, dict[str, Any]]:
        flags = not state.transposed, state.conjugated
        return DirectState(state.factors, state.code, state.structures, *flags), options

    def conj(
        self, state: DirectState, options: dict[str, Any]
    ) -> tuple[DirectState, dict[str, Any]]:
        flags = state.transposed, not state.conjugated
        return DirectState(state.factors, state.code, state.structures, *flags), options

    def assume_full_rank(self) -> bool:
        return True


def common_dtype(*parts: Any) -> np.dtype:
    """The inexact type that holds all of these arrays and operators."""
    is_operator = lambda x: isinstance(x, lx.AbstractLinearOperator)
    leaves = jax.tree.leaves(
        [x.out_structure() if is_operator(x) else x for x in parts]
    )
    inexact = [x for x in leaves if jnp.issubdtype(x.dtype, np.inexact)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*inexact, np.float32 if inexact else float)


def square_matrix(operator: lx.AbstractLinearOperator, solver: str) -> Array:
    if operator.in_size() != operator.out_size():
        raise ValueError(
            f"`{solver}` needs a square operator, but this one is "
            f"{operator.out_size()} x {operator.in_size()}. Use `optsolve.QR()`."
        )
    return operator.as_matrix()


def times(x: Array, scale: Array) -> Array:
    return x * scale.astype(x.dtype)


class TriangularFactors(Factors):
    """An upper triangular matrix, which is its own factorisation."""

    upper: Inexact[Array, "n n"]

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        return substitute(self.upper, vector, lower=False, transposed=transposed)
