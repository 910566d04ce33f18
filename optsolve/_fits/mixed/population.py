"""The population's parameters, as one vector `theta` without constraints.

It holds the typical values, then the factor `L` of the effects' covariance `L L^T`,
then the noise levels. An individual's effects are `L u`, with standard normal `u`. So
the likelihood is even in each spread, and a spread of zero is an ordinary minimum.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from optsolve._api.unknowns import spread_over, with_every_key
from optsolve._fits.covariance import safe_sqrt
from optsolve._jax.closure import is_tracer
from optsolve._linear.vectors import Vector, concatenate_leaves

NOISE_TERMS = {
    "additive": ("additive",),
    "proportional": ("proportional",),
    "combined": ("additive", "proportional"),
}
# A standard deviation is `knee * sinh(v)`. Above the knee that is a logarithm, in which
# the cost is convex and nearly quadratic, and below it zero can be reached. The knee is
# this share of the start.
_KNEE = 0.1
START = float(np.arcsinh(1 / _KNEE))


@dataclasses.dataclass(frozen=True)
class Random:
    """Which of the flat parameters vary, and how the caller's `random` was shaped."""

    places: tuple[int, ...]
    size: int
    treedef: Any
    leaves: tuple[tuple[int, tuple[int, ...]], ...]  # each one's first place and shape

    def scattered(self, effects: Float[Array, "*rows k"]) -> Float[Array, "*rows n"]:
        """With zeros for the parameters that do not vary."""
        if len(self.places) == self.size:
            return effects
        source = np.zeros(self.size, np.int32)
        source[list(self.places)] = np.arange(len(self.places))
        varies = np.isin(np.arange(self.size), self.places)
        zero = jnp.zeros_like(effects[..., :1])
        parts = [effects[..., i : i + 1] for i in source]
        return jnp.concatenate(
            [x if on else zero for x, on in zip(parts, varies, strict=True)], -1
        )

    def unflatten(self, effects: Float[Array, "*rows k"]) -> PyTree:
        flat, rows = self.scattered(effects), effects.shape[:-1]
        return self.treedef.unflatten(
            flat[..., first : first + int(np.prod(shape))].reshape(rows + shape)
            for first, shape in self.leaves
        )


def _only_given(given: PyTree, tree: PyTree) -> PyTree:
    if type(given) is dict and type(tree) is dict:
        return {key: _only_given(x, tree[key]) for key, x in given.items()}
    return tree


def checked_random(random: PyTree, unknowns: PyTree) -> tuple[Random, Vector]:
    """Also the starting spreads."""
    given = spread_over(with_every_key(random, unknowns), unknowns, np.nan, "`random`")
    leaves, treedef = jax.tree.flatten(unknowns)
    first, places, spreads, slots = 0, [], [], []
    for start, leaf in zip(jax.tree.leaves(given), leaves, strict=True):
        known = np.broadcast_to(1 if is_tracer(start) else start, leaf.shape).ravel()
        if ((known <= 0) | np.isinf(known)).any():
            raise ValueError(
                f"`random` must hold positive standard deviations, but holds {start}. "
                "Use `None` for a parameter that does not vary."
            )
        [own] = np.nonzero(~np.isnan(known))
        places += (first + own).tolist()
        module = jnp if is_tracer(start) else np
        spreads.append(module.broadcast_to(start, leaf.shape).ravel()[own])
        slots.append(_Slot(first, leaf.shape) if len(own) else None)
        first += leaf.size
    if not places:
        raise ValueError(
            "`random` names no parameter. Give a starting standard deviation for each "
            "that varies between individuals, or use `global_fit`."
        )
    slots, treedef = jax.tree.flatten(_only_given(random, treedef.unflatten(slots)))
    shapes = tuple((slot.first, slot.shape) for slot in slots)
    found = Random(tuple(places), first, treedef, shapes)
    return found, concatenate_leaves(spreads, float)


@dataclasses.dataclass(frozen=True)
class _Slot:
    first: int
    shape: tuple[int, ...]


class Parts(NamedTuple):
    typical: Vector
    factor: Float[Array, "k k"]
    noise: dict[str, Array]  # of either sign


class Population(eqx.Module):
    """Spreads and noise levels are measured against their starting values."""

    spreads: Float[Array, " k"]
    noise: dict[str, Array]
    random: Random = eqx.field(static=True)
    correlated: bool = eqx.field(static=True)

    @property
    def _sizes(self) -> list[int]:
        k = len(self.spreads)
        pairs = k * (k - 1) // 2 if self.correlated else 0
        return [self.random.size, k, pairs, len(self.noise)]

    def start(self, typical: Vector) -> Vector:
        alone = len(self.noise) == 1
        rest = np.repeat([START, 0, 0 if alone else START], self._sizes[1:])
        return jnp.concatenate([typical, rest.astype(typical.dtype)])

    def parts(self, theta: Vector) -> Parts:
        typical, spreads, pairs, levels = lax.split(theta, self._sizes)
        k = len(spreads)
        factor = jnp.where(np.eye(k, dtype=bool), _KNEE * jnp.sinh(spreads)[None], 0)
        if len(pairs):
            rows = lax.split(pairs, list(range(k)))
            factor += jnp.stack([jnp.pad(row, (0, k - len(row))) for row in rows])
        # Only one of two noise levels can vanish.
        levels = jnp.exp(levels) if len(levels) == 1 else _KNEE * jnp.sinh(levels)
        noise = {name: x * levels[i] for i, (name, x) in enumerate(self.noise.items())}
        return Parts(typical, self.spreads[:, None] * factor, noise)

    def reported(self, theta: Vector) -> tuple[Vector, Vector, Array, dict[str, Array]]:
        """Typical values, spreads, the effects' correlation matrix and noise levels."""
        typical, factor, noise = self.parts(theta)
        spread = safe_sqrt(jnp.square(factor).sum(1))
        rows = factor / jnp.where(spread > 0, spread, 1)[:, None]
        correlation = (rows[:, None] * rows[None]).sum(2)
        correlation = jnp.where(np.eye(len(rows), dtype=bool), 1, correlation)
        return typical, spread, correlation, jax.tree.map(jnp.abs, noise)
