"""Which parameters vary between individuals, and how their spreads are tied."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from optsolve._api.unknowns import spread_over, with_every_key
from optsolve._jax.closure import is_tracer
from optsolve._solution import named_entries


class Spread(eqx.Module):
    """An entry of `mixed_fit`'s `random` that is more than a starting value.

    Such an effect is correlated with no other.

    Attributes:
        value: The standard deviation.
        fixed: Hold it at `value`.
        shared: Give all the entries of an array one spread, and hold their typical
            values at `p0`. With `params["visit"][x["occasion"]]` in the model, that is
            variation between occasions, or a nested group.
    """

    value: Any
    _: dataclasses.KW_ONLY
    fixed: bool = eqx.field(static=True, default=False)
    shared: bool = eqx.field(static=True, default=False)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A leaf of `p0` that varies."""

    first: int  # its place among the flat parameters
    shape: tuple[int, ...]
    fixed: bool
    shared: bool

    @property
    def places(self) -> range:
        return range(self.first, self.first + int(np.prod(self.shape)))


@dataclasses.dataclass(frozen=True)
class Random:
    """The effects are numbered in the order of the flat parameters."""

    places: tuple[int, ...]  # of each effect
    size: int  # of the flat parameters
    treedef: Any  # of the caller's `random`
    slots: tuple[Slot, ...]
    blocks: tuple[tuple[int, ...], ...] = ()  # of effects that are correlated

    def slot_of(self, effect: int) -> Slot:
        return next(x for x in self.slots if self.places[effect] in x.places)

    @property
    def spreads(self) -> list[list[int]]:
        """The effects that have each spread, fixed or not."""
        groups: dict[Any, list[int]] = {}
        for effect in range(len(self.places)):
            slot = self.slot_of(effect)
            groups.setdefault(slot if slot.shared else effect, []).append(effect)
        return list(groups.values())

    @property
    def estimated(self) -> list[list[int]]:
        return [group for group in self.spreads if not self.slot_of(group[0]).fixed]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The entries of the covariance that are estimated, below its diagonal."""
        return sorted((i, j) for b in self.blocks for i in b for j in b if i > j)

    def flags(self, places: Any) -> np.ndarray:
        return np.isin(np.arange(self.size), list(places))

    @property
    def pinned(self) -> np.ndarray:
        """The typical values that stay at `p0`."""
        return self.flags(i for x in self.slots if x.shared for i in x.places)

    def scattered(self, effects: Float[Array, "*rows k"]) -> Float[Array, "*rows n"]:
        """With zeros for the parameters that do not vary."""
        if len(self.places) == self.size:
            return effects
        zero, source = jnp.zeros_like(effects[..., :1]), enumerate(self.places)
        own = {place: effects[..., i : i + 1] for i, place in source}
        return jnp.concatenate([own.get(i, zero) for i in range(self.size)], -1)

    def unflatten(self, x: Float[Array, "*rows k"], pooled: bool = False) -> PyTree:
        """Shaped like `random`. If `pooled`, a shared leaf has one entry for all."""
        flat = self.scattered(x)

        def leaf(slot: Slot) -> Array:
            if pooled and slot.shared:
                return flat[..., slot.first]
            own = flat[..., slot.first : slot.places.stop]
            return own.reshape(x.shape[:-1] + slot.shape)

        return self.treedef.unflatten(map(leaf, self.slots))


def _only_given(given: PyTree, tree: PyTree) -> PyTree:
    if type(given) is dict and type(tree) is dict:
        return {key: _only_given(x, tree[key]) for key, x in given.items()}
    return tree


class _Given(NamedTuple):
    """What `random` says of one leaf of `p0`."""

    start: Any
    fixed: Any
    shared: Any


def _for_each_leaf(random: PyTree, unknowns: PyTree) -> Iterator[_Given]:
    is_spread = lambda x: isinstance(x, Spread)

    def field(name: str, missing: Any) -> list[Any]:
        plain = lambda x: x if name == "value" else False
        pick = lambda x: getattr(x, name) if is_spread(x) else plain(x)
        given = with_every_key(jax.tree.map(pick, random, is_leaf=is_spread), unknowns)
        return jax.tree.leaves(spread_over(given, unknowns, missing, "`random`"))

    fields = field("value", np.nan), field("fixed", False), field("shared", False)
    return map(_Given, *fields)


def _varying(given: _Given, shape: tuple[int, ...]) -> np.ndarray:
    """The entries of a leaf that vary."""
    start = given.start
    known = np.broadcast_to(1 if is_tracer(start) else start, shape).ravel()
    if ((known <= 0) | np.isinf(known)).any():
        raise ValueError(
            f"`random` must hold positive standard deviations, but holds {start}. "
            "Use `None` for a parameter that does not vary."
        )
    if np.all(given.shared) and np.size(start) != 1:
        raise ValueError(
            f"A shared `Spread` in `random` has one value for all, but holds {start}."
        )
    return np.flatnonzero(~np.isnan(known))


def checked_random(random: PyTree, unknowns: PyTree) -> tuple[Random, list[Any]]:
    """Also the starting spreads, in parts."""
    leaves, treedef = jax.tree.flatten(unknowns)
    first, places, spreads, slots = 0, [], [], []
    for given, leaf in zip(_for_each_leaf(random, unknowns), leaves, strict=True):
        own, module = _varying(given, leaf.shape), jnp if is_tracer(given.start) else np
        places += (first + own).tolist()
        start = given.start if module is jnp else np.asarray(given.start, float)
        spreads.append(module.broadcast_to(start, leaf.shape).ravel()[own])
        flags = bool(np.any(given.fixed)), bool(np.any(given.shared))
        slots.append(Slot(first, leaf.shape, *flags) if len(own) else None)
        first += leaf.size
    if not places:
        raise ValueError(
            "`random` names no parameter. Give a starting standard deviation for each "
            "that varies between individuals, or use `global_fit`."
        )
    slots, treedef = jax.tree.flatten(_only_given(random, treedef.unflatten(slots)))
    return Random(tuple(places), first, treedef, tuple(slots)), spreads


def parameter_names(unknowns: PyTree) -> list[str]:
    zeros = jax.tree.map(lambda x: np.zeros(x.shape), unknowns)
    return [name for name, _ in named_entries(zeros, 0, "p")]


def _effects_named(name: Any, names: dict[int, str]) -> list[int]:
    """A name may stand for all the entries under it, and an index for `p[index]`."""
    text = name if isinstance(name, str) else f"p[{name}]"
    under = lambda x: x == text or x.startswith((f"{text}[", f"{text}."))
    if found := [effect for effect, x in names.items() if under(x)]:
        return found
    raise ValueError(
        f"`correlated` names {name!r}, which is not among {list(names.values())}. "
        "Those are the parameters in `random` whose spread is neither fixed nor shared."
    )


def with_blocks(random: Random, correlated: Any, unknowns: PyTree) -> Random:
    names = parameter_names(unknowns)
    slots = map(random.slot_of, range(len(random.places)))
    free = {
        effect: names[random.places[effect]]
        for effect, slot in enumerate(slots)
        if not (slot.fixed or slot.shared)
    }
    if correlated is None or isinstance(correlated, int | np.bool_):
        blocks = [list(free)] if correlated else []
    elif isinstance(correlated, list | tuple) and all(
        isinstance(block, list | tuple | set) for block in correlated
    ):
        named = lambda block: [i for x in block for i in _effects_named(x, free)]
        blocks = list(map(named, correlated))
    else:
        raise TypeError(
            "`correlated` must be a boolean, or a list of blocks of names such as "
            f'`[("clearance", "volume")]`, but got {correlated!r}.'
        )
    used = [effect for block in blocks for effect in block]
    if repeated := [free[i] for i in free if used.count(i) > 1]:
        raise ValueError(
            f"`correlated` names {repeated} twice. Join the blocks that overlap."
        )
    kept = sorted(tuple(sorted(block)) for block in blocks if len(block) > 1)
    return dataclasses.replace(random, blocks=tuple(kept))
