"""Which entry of `x` a plot has along its horizontal axis."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree


def names_in(x: PyTree) -> list[str]:
    name = lambda path: jax.tree_util.keystr(path, simple=True, separator=".")
    return [name(path) for path, _ in jax.tree.leaves_with_path(x)]


def per_observation(x: PyTree, shape: tuple[int, ...]) -> dict[int, np.ndarray]:
    """The leaves that have an entry for each observation, each spread to `shape`."""
    leaves = jax.tree.leaves(x)
    has_rows = len(shape) > 1 and any(np.shape(leaf) == shape for leaf in leaves)
    # With as many individuals as observations, a vector beside rows is a covariate.
    shared = not (has_rows and shape[:1] == shape[-1:])
    fits = lambda x: x.shape == shape or shared and x.shape == shape[-1:]
    arrays = (
        (i, np.asarray(leaf)) for i, leaf in enumerate(leaves) if eqx.is_array(leaf)
    )
    return {i: np.broadcast_to(leaf, shape) for i, leaf in arrays if fits(leaf)}


def varies(column: np.ndarray) -> bool:
    """Within some individual. A covariate of a long table is repeated in every row."""
    rows = column.reshape(-1, column.shape[-1])
    return any(len(np.unique(row[row == row])) > 1 for row in rows)


def horizontal(x: PyTree, shape: tuple[int, ...], along: Any) -> int | None:
    """The place of that leaf, or `None` if `x` has none to offer."""
    names, columns = names_in(x), per_observation(x, shape)
    if along is not None:
        if named := [i for i in columns if names[i] == str(along)]:
            return named[0]
        raise ValueError(
            f"`along` must name an entry of `x` with a number for each observation, "
            f"one of {[names[i] for i in columns]}, but is {along!r}."
        )
    choices = [i for i, column in columns.items() if varies(column)] or list(columns)
    if len(choices) > 1:
        options = [names[i] for i in choices]
        raise ValueError(
            f"Any of {options} in `x` could be the horizontal axis. Name one, as in "
            f"`along={options[-1]!r}`."
        )
    return choices[0] if choices else None


def required(x: PyTree, shape: tuple[int, ...], along: Any) -> int:
    if (place := horizontal(x, shape, along)) is None:
        raise ValueError(
            f"`x` must hold an array of {shape[-1]} numbers to plot `y` against, but "
            f"is {eqx.tree_pformat(x)}."
        )
    return place
