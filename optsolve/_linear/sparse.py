"""Sparse matrices as operators, and their factorisation by SuperLU on the host."""

import hashlib
import threading
from collections import OrderedDict
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Array, Inexact, Int

from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._linear.conditioning import is_singular
from optsolve._linear.direct import AbstractDirectSolver, Factors, verdict
from optsolve._linear.vectors import all_finite, epsilon, probe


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


# That ordering is slow on 3-D grids without the mode; narrow panels suit its low fill.
_SYMMETRIC: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "options": {"SymmetricMode": True},
    "panel_size": 4,
}


class _HostFactors:
    """SuperLU's factors of a square matrix, or else of the augmented system."""

    def __init__(self, matrix: Any):
        self.wide = matrix.shape[0] < matrix.shape[1]
        tall = matrix.T if self.wide else matrix
        self.length, self.count = tall.shape
        self.scale = np.ones(self.count, np.abs(matrix.data).dtype)
        if self.length != self.count:
            norms = scipy.sparse.linalg.norm(tall, axis=0)
            self.scale = 1 / np.where(norms > 0, norms, 1).astype(self.scale.dtype)
            tall = tall @ scipy.sparse.diags_array(self.scale)
            # A small identity block keeps the condition number from being squared.
            weight = epsilon(matrix.dtype) ** 0.25
            identity = weight * scipy.sparse.eye_array(self.length, dtype=matrix.dtype)
            matrix = scipy.sparse.block_array([[identity, tall], [tall.T.conj(), None]])
        self.matrix = matrix.tocsc()
        self.lu = self._factorise(self.matrix)

    @staticmethod
    def _factorise(matrix: Any) -> Any:
        if not np.isfinite(matrix.data).all():
            return None
        # With pivots on the diagonal, ordering for symmetry about halves the fill.
        dominant = np.all(2.5 * np.abs(matrix.diagonal()) >= abs(matrix).sum(axis=0))
        try:
            return scipy.sparse.linalg.splu(matrix, **(_SYMMETRIC if dominant else {}))
        except RuntimeError:  # SuperLU met an exactly zero pivot
            return None

    def solve(self, vector: np.ndarray, transposed: bool) -> np.ndarray:
        minimum_norm = transposed != self.wide
        if self.lu is None:
            return np.full(self.length if minimum_norm else self.count, np.nan)
        if self.length == self.count:
            return self.lu.solve(vector, "T" if transposed else "N")
        rhs = np.zeros(self.length + self.count, vector.dtype)
        if minimum_norm:
            rhs[self.length :] = self.scale * vector
            return self.lu.solve(rhs, "T")[: self.length]
        rhs[: self.length] = vector
        return self.scale * self.lu.solve(rhs)[self.length :]


# Factors cannot live in a JAX array, so the last few are kept here, keyed by content.
_recent: OrderedDict[bytes, _HostFactors] = OrderedDict()
_recent_lock = threading.Lock()
_KEPT = 2


def _host_factors(shape: tuple[int, int], *arrays: np.ndarray) -> _HostFactors:
    digest = hashlib.sha256(repr((shape, [x.dtype for x in arrays])).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    key = digest.digest()
    with _recent_lock:
        if key not in _recent:
            while len(_recent) >= _KEPT:
                _recent.popitem(last=False)
            values, rows, columns = arrays
            real = (rows < shape[0]) & (columns < shape[1])
            entries = values[real], (rows[real], columns[real])
            _recent[key] = _HostFactors(scipy.sparse.csc_array(entries, shape=shape))
        _recent.move_to_end(key)
        return _recent[key]


def _solve_on_host(shape: tuple[int, int], transposed: bool, *arrays: Any) -> Any:
    *matrix, vector = map(np.asarray, arrays)
    return _host_factors(shape, *matrix).solve(vector, transposed).astype(vector.dtype)


class SparseFactors(Factors):
    matrix: SparseMatrix

    def solve(self, vector: Array, transposed: bool = False) -> Array:
        shape = self.matrix.shape
        arrays = [*jax.tree.leaves(self.matrix), vector]
        x = jax.pure_callback(
            partial(_solve_on_host, shape, transposed),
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
        )
        return factors, verdict(all_finite(matrix.values), singular)
