"""Bookkeeping for primitives that remember the `vmap`s applied to them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from optsolve._jax.jaxprs import on_mesh, with_inputs_on_mesh


class Level(NamedTuple):
    """One `vmap`. Operands carry their batch axes in front, outermost level first."""

    size: Any
    batched: tuple[bool, ...]
    mesh_axis: Any = None  # where the batch is explicitly sharded

    @property
    def in_axes(self) -> tuple[int | None, ...]:
        return tuple(0 if batched else None for batched in self.batched)


Levels = tuple[Level, ...]


def add_level(
    axis: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    jaxpr: core.ClosedJaxpr,
    levels: Levels,
) -> tuple[list[Any], core.ClosedJaxpr, Levels]:
    """The operands, jaxpr and levels of a primitive after one more `vmap`."""
    pairs = zip(args, dims, strict=True)
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    batched = tuple(dim is not None for dim in dims)
    if axis.explicit_mesh_axis is not None:
        mesh = jax.typeof(args[batched.index(True)]).sharding.mesh
        jaxpr = with_inputs_on_mesh(jaxpr, mesh)
    level = Level(axis.size, batched, axis.explicit_mesh_axis)
    return moved, jaxpr, (level, *levels)


def lockstep(function: Callable[..., Any], levels: Levels) -> Callable[..., Any]:
    for level in reversed(levels):
        function = jax.vmap(function, level.in_axes, axis_size=level.size)
    return function


def output_avals(
    operands: Sequence[Any], jaxpr: core.ClosedJaxpr, levels: Levels
) -> list[Any]:
    avals = jaxpr.out_avals
    meshes = [aval.sharding.mesh for aval in operands if hasattr(aval, "sharding")]
    for mesh in {*meshes, jax.sharding.get_abstract_mesh()}:
        if mesh.explicit_axes:
            avals = [on_mesh(aval, mesh) for aval in avals]
    for size, _, mesh_axis in reversed(levels):
        avals = [core.unmapped_aval(size, 0, aval, mesh_axis) for aval in avals]
    return avals


def lane_avals(avals: Sequence[Any], level: Level) -> list[Any]:
    pairs = zip(avals, level.in_axes, strict=True)
    return [core.mapped_aval(level.size, axis, aval) for aval, axis in pairs]
