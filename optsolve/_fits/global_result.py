"""What `global_fit` returns, and how its parameters are laid out."""

import dataclasses
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from optsolve._api.unknowns import split_unknowns
from optsolve._fits.elimination import Own
from optsolve._fits.fit import Fit, Uncertainty, estimate_columns
from optsolve._problem.layout import Layout
from optsolve._solution import Solution, check_concrete, frame, to_code

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True)
class Sharing:
    """One individual's unknowns, as two trees with `None` for each other's leaves."""

    own: Layout
    shared: Layout

    def combined(self, own: Float[Array, "*rows k"], shared: Array) -> PyTree:
        unflatten = (
            self.own.unflatten if own.ndim == 1 else jax.vmap(self.own.unflatten)
        )
        return eqx.combine(unflatten(own), self.shared.unflatten(shared))

    def parted(self, tree: PyTree) -> tuple[PyTree, PyTree]:
        def part(layout: Layout) -> PyTree:
            marks = layout.treedef.unflatten([True] * len(layout.leaves))
            keep = lambda mark, x: x if mark else None
            return jax.tree.map(keep, marks, tree, is_leaf=lambda x: x is None)

        return part(self.own), part(self.shared)

    @property
    def flags(self) -> PyTree:
        """True at each shared leaf, and false at the others."""
        marked = lambda x, flag: x.treedef.unflatten([flag] * len(x.leaves))
        return eqx.combine(marked(self.own, False), marked(self.shared, True))

    def flattened(self, tree: PyTree, individuals: int) -> tuple[Array, Array]:
        """The inverse of `combined`, for a row for each individual."""
        own, shared = self.parted(tree)
        flatten = jax.vmap(self.own.flatten, axis_size=individuals)
        return flatten(own), self.shared.flatten(shared)


class GlobalFit(Fit):
    """A `Fit` whose unshared leaves have a leading axis of individuals."""

    _own: Own
    _sharing: Sharing = eqx.field(static=True)

    def __init__(
        self,
        solution: Solution,
        uncertainty: Uncertainty,
        level: float,
        own: Own,
        sharing: Sharing,
    ):
        super().__init__(solution, uncertainty, level)
        self._own, self._sharing = own, sharing

    @property
    def _individuals(self) -> int:
        return self._own.coupling.shape[-3]

    def _individual(self, params: PyTree, index: Any) -> PyTree:
        own = self._sharing.parted(params)[0]
        return eqx.combine(jax.tree.map(lambda x: x[index], own), params)

    def _variances(self, jacobian: Float[Array, "m n"]) -> Float[Array, " m"]:
        unflatten = Layout.of(split_unknowns(self.value)[0]).unflatten
        by_blocks = lambda row: self._sharing.flattened(
            unflatten(row), self._individuals
        )
        own, shared = jax.vmap(by_blocks, out_axes=(1, 0))(jacobian)
        return jnp.maximum(self._own.variances(own, shared), 0)

    def _covered(self) -> PyTree:
        return self._sharing.parted(self._stderr)[1]

    def _estimates(self) -> tuple[PyTree, ...]:
        return tuple(self._sharing.parted(x)[1] for x in super()._estimates())

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each individual. A batch of fits gives their shared parameters."""
        check_concrete(self, "to_frame")
        if np.ndim(self.success):
            return super().to_frame()
        repeated = lambda x: np.broadcast_to(x, (self._individuals, *x.shape))
        parts = map(self._sharing.parted, super()._estimates())
        trees = [eqx.combine(own, jax.tree.map(repeated, rest)) for own, rest in parts]
        return frame(
            repeated(np.asarray(to_code(self.result))), estimate_columns(trees, 1)
        )

    __repr__ = Solution.__repr__
