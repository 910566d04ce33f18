"""Sparse matrices as operators, and their factorisation by SuperLU on the host."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Inexact, Int

from optsolve._extras import require
from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._linear.conditioning import is_singular
from optsolve._linear.direct import AbstractDirectSolver, Factors, verdict
from optsolve._linear.vectors import all_finite, probe


class SparseMatrix(eqx.Module):
    """Coordinate format. Repeated entries add up and out-of-range ones are padding."""

    values: Inexact[Array, " nnz"]
    rows: Int[Array, " nnz"]
    columns: Int[Array, " nnz"]
    shape: tuple[int, int] = eqx.field(static=True)

    def __call__(self, vector: Inexact[Array, " n"]) -> Inexact[Array, " m"]:
        terms = self.values * vector.at[self.columns].get(mode="fill", fill_value=0)
        return jax.ops.segment_sum(terms, self.rows, self.shape[0])

    @property
    def T(self) -> "SparseMatrix":
        m, n = self.shape
        return SparseMatrix(self.values, self.columns, self.rows, (n, m))

    def with_values(self, values: Inexact[Array, " nnz"]) -> "SparseMatrix":
        return SparseMatrix(values, self.rows, self.columns, self.shape)

    def above_diagonal(self, diagonal: Inexact[Array, " n"]) -> "SparseMatrix":
        """This matrix stacked on top of a diagonal one."""
        m, n = self.shape
        index = jnp.arange(n, dtype=self.rows.dtype)
        return SparseMatrix(
            jnp.concatenate([self.values, diagonal]),
            jnp.concatenate([self.rows, m + index]),
            jnp.concatenate([self.columns, index]),
            (m + n, n),
        )

    def operator(self) -> lx.FunctionLinearOperator:
        structure = jax.ShapeDtypeStruct(self.shape[1:], self.values.dtype)
        return lx.FunctionLinearOperator(self, structure, closure_convert=False)


def is_sparse(operator: lx.AbstractLinearOperator) -> bool:
    return isinstance(getattr(operator, "fn", None), SparseMatrix)


def is_jax_sparse(x: Any) -> bool:
    return type(x).__module__.startswith("jax.experimental.sparse")


def sparse_matrix(x: Any, argument: str) -> SparseMatrix:
    if hasattr(x, "to_bcoo"):
        x = x.to_bcoo()
    if x.ndim == 2 and hasattr(x, "row"):
        rows, columns = x.row, x.col
    elif x.ndim == 2 and hasattr(x, "indptr"):
        entries = jnp.arange(len(x.data), dtype=x.indptr.dtype)
        outer = jnp.searchsorted(x.indptr, entries, side="right") - 1
        rows, columns = (outer, x.indices)[:: -1 if type(x).__name__ == "CSC" else 1]
    elif x.ndim == 2 and x.n_sparse == 2:
        rows, columns = x.indices.T
    else:
        raise ValueError(
            f"{argument} must be a 2-D sparse matrix with no batch or dense axes, "
            f"but is {x!r}. Use `jax.vmap` for a batch."
        )
    values = x.data if jnp.issubdtype(x.dtype, np.inexact) else x.data.astype(float)
    return SparseMatrix(
        values, rows.astype(np.int32), columns.astype(np.int32), x.shape
    )


class SparseFactors(Factors):
    matrix: SparseMatrix

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        require("scipy", "scipy", "A sparse factorisation")
        from optsolve._linear.superlu import solve_on_host

        shape = self.matrix.shape
        arrays = [*jax.tree.leaves(self.matrix), vector]
        x = jax.pure_callback(
            partial(solve_on_host, shape, transposed),
            jax.ShapeDtypeStruct((shape[not transposed],), vector.dtype),
            *arrays,
            vmap_method="sequential",
        )
        return vary(x, varying_axes(arrays))


class SparseLU(AbstractDirectSolver):
    """SciPy's SuperLU, for a JAX sparse matrix of any shape and full rank.

    It runs on the host, through a callback. The factorisation is reused for the
    transpose and for further right-hand sides.
    """

    def factorise(
        self, operator: lx.AbstractLinearOperator
    ) -> tuple[Factors, Int[Array, ""]]:
        if not is_sparse(operator):
            raise ValueError(
                f"`SparseLU` needs a JAX sparse matrix, but got a "
                f"{type(operator).__name__}. Pass a `BCOO`, or use `optsolve.LU()`."
            )
        matrix: SparseMatrix = operator.fn  # pyright: ignore[reportAttributeAccessIssue]
        factors = SparseFactors(matrix)
        sizes = matrix.with_values(jnp.abs(matrix.values))
        m, n = matrix.shape
        wide = m < n
        singular = is_singular(
            factors.solve(probe(max(m, n), matrix.values.dtype), wide),
            partial(factors.solve, transposed=not wide),
            sizes.T if wide else sizes,
            matrix.T if wide else matrix,
        )
        return factors, verdict(all_finite(matrix.values), singular)
