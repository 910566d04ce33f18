"""Running parts of a batch on the host's threads, from Python.

XLA's CPU runtime runs two independent loops of one program one after the other, because
it gives them the same scratch memory. So each core runs the program on its own part.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from optsolve._jax.jaxprs import rewrite

# A part has one of few sizes, so that a batch of another size seldom compiles. The
# largest makes Python's share small, and still leaves a core that is done more to take.
_PART_SIZES = 1, 4, 16, 64, 256, 1024


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # only Linux has it
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def part_size(items: int, most: int) -> int:
    return max(n for n in _PART_SIZES if n <= max(min(items // cores(), most), 1))


def with_callbacks_in_turn(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Code outside JAX need not be safe to call from two threads at once."""
    lock = threading.Lock()

    def locked(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive.name != "pure_callback":
            return eqn

        def callback(*args: Any) -> Any:
            with lock:
                return eqn.params["callback"](*args)

        return eqn.replace(params={**eqn.params, "callback": callback})

    return rewrite(closed, locked)


def part_of(xs: PyTree, start: int, step: int) -> PyTree:
    """So many items of NumPy arrays. Copies of the last make up for any that lack."""

    def cut(x: np.ndarray) -> np.ndarray:
        short = start + step - len(x)
        own = x[start : start + step]
        return own if short <= 0 else np.concatenate([own, x[-1:].repeat(short, 0)])

    return jax.tree.map(cut, xs)


def on_threads(
    run: Callable[[PyTree], PyTree],
    xs: PyTree,
    step: int,
    done: Callable[[int], None] = lambda _: None,
) -> PyTree:
    """The NumPy result for all `xs`, by a function that takes `step` of them."""
    xs, wide = jax.tree.map(np.asarray, xs), jax.enable_x64.value
    size = len(jax.tree.leaves(xs)[0])
    is_array = lambda x: isinstance(x, jax.Array)

    def run_part(start: int) -> PyTree:
        with jax.enable_x64(wide):  # a new thread has only the global setting
            return jax.block_until_ready(run(part_of(xs, start, step)))

    def empty(x: Any) -> Any:
        return np.empty((size, *x.shape[1:]), x.dtype) if is_array(x) else x

    starts, whole, treedef = range(0, size, step), [], None
    with ThreadPoolExecutor(cores()) as pool:
        for start, part in zip(starts, pool.map(run_part, starts), strict=True):
            leaves, treedef = jax.tree.flatten(part)
            whole, real = whole or list(map(empty, leaves)), min(step, size - start)
            for output, x in zip(whole, leaves, strict=True):
                if is_array(x):
                    output[start : start + real] = np.asarray(x)[:real]
            done(real)
    return jax.tree.unflatten(treedef, whole)
