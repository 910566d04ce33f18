"""Running parts of a batch on the host's threads.

XLA's CPU runtime runs two independent loops of one program one after the other, because
it gives them the same scratch memory. So to use every core, the program calls back to
the host, which runs a second program on parts of the batch. Only `batch_map` asks for
this, by naming its axis `THREADED`: a solve under `vmap` never calls the host.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from optsolve._batching.levels import Level

Function = Callable[..., list[Any]]

_PARTS_PER_CORE = 4  # so that a core with easy problems takes more of them


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # only Linux has it
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def part_size(size: int) -> int:
    return math.ceil(size / (cores() * _PARTS_PER_CORE))


def on_threads(run: Function, step: int, level: Level, *args: Any) -> list[Any]:
    """All the lanes of `level`, by a function that takes `step` of them."""
    pairs = zip(args, level.batched, strict=True)
    like = lambda x, size: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype)
    parts = [
        like(x, step) if b else jax.ShapeDtypeStruct(x.shape, x.dtype) for x, b in pairs
    ]
    lowered, wide = jax.jit(run).lower(*parts), jax.enable_x64.value
    program, results = (
        lowered.compile(),
        [like(x, level.size) for x in lowered.out_info],
    )

    def run_part(inputs: list[Any], outputs: list[np.ndarray], start: int) -> None:
        # An uneven last part overlaps the one before it, and writes the same values.
        lanes = slice(min(start, level.size - step), start + step)
        part = [
            x[lanes] if b else x for x, b in zip(inputs, level.batched, strict=True)
        ]
        with jax.enable_x64(wide):  # a new thread has only the global setting
            for output, found in zip(outputs, program(*part), strict=True):
                output[lanes] = found

    def on_host(*arrays: Any) -> list[np.ndarray]:
        outputs = [np.empty(x.shape, x.dtype) for x in results]
        each = partial(run_part, list(map(np.asarray, arrays)), outputs)
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(each, range(0, level.size, step)))
        return outputs

    return jax.pure_callback(on_host, results, *args)
