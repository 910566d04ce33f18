"""SciPy's SuperLU, on the host."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from optsolve._linear.vectors import epsilon

# That ordering is slow on 3-D grids without the mode; narrow panels suit its low fill.
_SYMMETRIC: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "options": {"SymmetricMode": True},
    "panel_size": 4,
}
# A row is dense if it has this many entries, and this many times the average.
_DENSE_ROW, _DENSER = 32, 8
_DEMOTION = 2.0**-30
_STABLE = 1e-10  # a backward error that one step of refinement takes to rounding


class _DenseRowsLast:
    """Factors in which a dense row is a pivot of last resort.

    As a pivot it would fill in every row below it. Scaled down, it is chosen only when
    little else is left, which amounts to eliminating a border by its Schur complement.
    """

    def __init__(self, matrix: Any, dense: np.ndarray):
        self.matrix = matrix.astype(np.promote_types(matrix.dtype, np.float64))
        self.scale = np.where(dense, _DEMOTION, 1)
        scaled = scipy.sparse.diags_array(self.scale) @ self.matrix
        # With little fill, wide panels and supernodes only double the time.
        self.lu = scipy.sparse.linalg.splu(scaled.tocsc(), panel_size=1, relax=1)

    def is_stable(self) -> bool:
        b = np.random.default_rng(0).normal(size=len(self.scale))
        x = self._solve(b, "N")
        terms = abs(self.matrix) @ abs(x) + abs(b)
        return bool((abs(b - self.matrix @ x) <= _STABLE * terms).all())

    def _solve(self, b: np.ndarray, trans: str) -> np.ndarray:
        if trans == "T":
            return self.scale * self.lu.solve(b, trans)
        return self.lu.solve(self.scale * b)

    def solve(self, b: np.ndarray, trans: str = "N") -> np.ndarray:
        x = self._solve(b, trans)
        matrix = self.matrix.T if trans == "T" else self.matrix
        return x + self._solve(b - matrix @ x, trans)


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
        counts = np.bincount(matrix.indices, minlength=matrix.shape[0])
        dense = counts > max(_DENSE_ROW, _DENSER * counts.mean())
        try:
            if dense.any() and (factors := _DenseRowsLast(matrix, dense)).is_stable():
                return factors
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


def solve_on_host(shape: tuple[int, int], transposed: bool, *arrays: Any) -> Any:
    *matrix, vector = map(np.asarray, arrays)
    return _host_factors(shape, *matrix).solve(vector, transposed).astype(vector.dtype)
