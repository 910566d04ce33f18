"""Calling a solver that JAX cannot trace."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optsolve._api.flatten import Statement
from optsolve._jax.closure import split_arrays
from optsolve._jax.manual_axes import vary, varying_axes
from optsolve._linear.vectors import Vector
from optsolve._problem.layout import Layout

_log = logging.getLogger("optsolve")


def call_host(
    statement: Statement, layout: Layout, solver: Callable[[Any, Any], Any], y: Vector
) -> Vector:
    """`solver(y, args)` on NumPy arrays; NaN if it raises."""
    unknowns = layout.unflatten(y)
    arrays, rebuild = split_arrays((statement.whole(unknowns), statement.args))
    slots, treedef = jax.tree.flatten(unknowns, lambda x: x is None)
    wanted = [x is not None for x in slots]

    def on_host(*arrays: Any) -> list[np.ndarray]:
        try:
            answer = solver(*rebuild([np.array(x) for x in arrays]))
            if (
                type(answer) in (list, tuple, np.ndarray)
                and treedef.node_data() in _SEQUENCES
            ):
                answer = treedef.node_data()[0](answer)
            parts = [
                x
                for x, keep in zip(treedef.flatten_up_to(answer), wanted, strict=True)
                if keep
            ]
            pairs = zip(parts, layout.leaves, strict=True)
            return [
                np.asarray(x).astype(like.dtype).reshape(like.shape)
                for x, like in pairs
            ]
        except Exception:  # one problem's failure must not lose the rest of its batch
            _log.warning("An `External` solver failed.", exc_info=True)
            return [np.full(like.shape, np.nan, like.dtype) for like in layout.leaves]

    leaves = jax.pure_callback(
        on_host, list(layout.leaves), *arrays, vmap_method="sequential"
    )
    return vary(layout.flatten(layout.treedef.unflatten(leaves)), varying_axes(arrays))


_SEQUENCES = ((list, None), (tuple, None))
