"""Holding a pytree of many small arrays as a few.

Each output of a program costs time to compile and to return, and each output of a batch
has to be put together from its tiles. A solver's state has dozens, and is seldom read.
"""

import dataclasses
import math
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from optsolve._jax.manual_axes import vary_together

T = TypeVar("T")

_LARGEST_PACKED = 64  # elements: a larger array costs more to copy than to return


def _is_small(x: Any) -> bool:
    aval = jax.typeof(x)
    plain = isinstance(aval.dtype, np.dtype) and not any(aval.sharding.spec)
    fixed = all(isinstance(size, int) for size in aval.shape)
    return plain and fixed and aval.size <= _LARGEST_PACKED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Generic[T]):
    buffers: dict[str, Array]  # one for each dtype
    others: list[Array]
    treedef: Any = dataclasses.field(metadata={"static": True})
    # The buffer and the shape of each leaf, or `None` if it is one of the others.
    places: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    def unpacked(self) -> T:
        def parts(dtype: str) -> list[Array]:
            shapes = [at[1] for at in self.places if at and at[0] == dtype]
            flat = lax.split(self.buffers[dtype], list(map(math.prod, shapes)))
            return list(map(lax.reshape, flat, shapes))

        found = {dtype: iter(parts(dtype)) for dtype in self.buffers}
        others = iter(self.others)
        return self.treedef.unflatten(
            [next(found[at[0]] if at else others) for at in self.places]
        )


def packed(tree: T) -> Packed[T]:
    leaves, treedef = jax.tree.flatten(tree)
    parts, others, places = {}, [], []
    for x in leaves:
        if _is_small(x):
            aval = jax.typeof(x)
            parts.setdefault(aval.dtype.name, []).append(lax.reshape(x, (aval.size,)))
            places.append((aval.dtype.name, aval.shape))
        else:
            others.append(x)
            places.append(None)
    parts = vary_together(parts)
    buffers = {dtype: lax.concatenate(xs, 0) for dtype, xs in parts.items()}
    return Packed(buffers, others, treedef, tuple(places))
