"""Sparse Jacobians from a few directional derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optsolve._extras import require
from optsolve._linear.sparse import SparseMatrix
from optsolve._linear.structured.banded import Banded

# Up to this many diagonals, a band on the device is quicker than SuperLU on the host.
_NARROW_BAND = 25


class _Pattern:
    """Hashed by content, so that an equal pattern does not recompile."""

    def __init__(self, pattern: Any):
        import scipy.sparse

        if hasattr(pattern, "to_bcoo"):
            pattern = pattern.to_bcoo()
        if hasattr(pattern, "nse"):
            indices = np.asarray(pattern.indices)
            indices = indices[(indices < pattern.shape).all(1)]
            entries = np.ones(len(indices)), tuple(indices.T)
            pattern = scipy.sparse.coo_array(entries, shape=pattern.shape)
        if not scipy.sparse.issparse(pattern):
            pattern = np.asarray(pattern)
        if len(pattern.shape) != 2:
            raise ValueError(
                f"`Sparse(pattern)` needs a matrix, but got shape {pattern.shape}. "
                "Give one row for each output and one column for each unknown."
            )
        matrix = self.matrix = scipy.sparse.csr_array(pattern != 0)
        self._key = matrix.shape, matrix.indptr.tobytes(), matrix.indices.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pattern) and self._key == other._key


class Sparse(eqx.Module):
    """Pass as `jacobian=` to evaluate and factorise the Jacobian as a sparse matrix.

    It is for roots, fixed points and least squares, and needs forward-mode derivatives.
    A square system whose pattern is a band of up to 25 diagonals is solved as `Banded`,
    on the device. Any other is factorised by SciPy's SuperLU, through a host callback.
    A direct `linear_solver` is refused. `Sparse` needs the `scipy` extra.

    Args:
        pattern: A NumPy, SciPy or JAX sparse matrix that is non-zero wherever the
            Jacobian can be, with a row for each flattened output and a column for each
            flattened unknown. By default it is detected, and holds at every `y`.
    """

    _pattern: _Pattern | None = eqx.field(static=True)

    def __init__(self, pattern: Any = None):
        require("scipy", "scipy", "`Sparse`")
        self._pattern = None if pattern is None else _Pattern(pattern)

    @property
    def pattern(self) -> Any:
        return None if self._pattern is None else self._pattern.matrix


@dataclasses.dataclass(frozen=True, eq=False)
class Compression:
    """Columns that share no row get one colour, and one derivative gives them all."""

    pattern: Any
    colours: np.ndarray

    @classmethod
    def of(cls, pattern: Any) -> "Compression":
        from optsolve._problem.colouring import colour_columns  # needs SciPy

        return cls(pattern, colour_columns(pattern))

    def of_hessian(self) -> "Compression":
        """For the Hessian of a sum of squares that has this Jacobian."""
        ones = self.pattern.astype(np.int32)
        return Compression.of(((ones.T @ ones) != 0).tocsr())

    @property
    def band(self) -> tuple[int, int] | None:
        """The diagonals below and above the main one, if a square pattern has few."""
        entries = self.pattern.tocoo()
        below = entries.row.astype(np.int64) - entries.col
        lower, upper = int(below.max(initial=0)), int(-below.min(initial=0))
        square = entries.shape[0] == entries.shape[1]
        return (lower, upper) if square and lower + upper < _NARROW_BAND else None

    def banded(
        self, function: Callable[[Array], Array], y: Float[Array, " n"]
    ) -> Banded:
        assert self.band is not None
        (lower, upper), matrix = self.band, self.evaluate(function, y)
        diagonals = jnp.zeros((lower + upper + 1, len(y)), matrix.values.dtype)
        places = diagonals.at[upper + matrix.rows - matrix.columns, matrix.columns]
        return Banded(places.set(matrix.values, unique_indices=True), lower, upper)

    def evaluate(
        self, function: Callable[[Array], Array], y: Float[Array, " n"]
    ) -> SparseMatrix:
        colours = jnp.asarray(self.colours, np.int32)
        count = int(self.colours.max(initial=0)) + 1
        seeds = (
            jax.nn.one_hot(colours, count, dtype=y.dtype, axis=0)
            + jnp.zeros_like(y)[None]
        )
        compressed = jax.vmap(lambda seed: jax.jvp(function, (y,), (seed,))[1])(seeds)
        entries = self.pattern.tocoo()
        rows, columns = (jnp.asarray(x, np.int32) for x in entries.coords)
        values = compressed[self.colours[entries.col], entries.row]
        return SparseMatrix(values, rows, columns, entries.shape)
