"""A bounded loop that every derivative mode can pass through."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from optsolve._batching.control import when
from optsolve._jax.manual_axes import vary_together

T = TypeVar("T")


def checkpointed_loop(
    keep_going: Callable[[T], Any],
    body: Callable[[T], T],
    start: T,
    most_passes: int,
    checkpoints: int,
) -> T:
    """Nested scans, each storing `checkpoints` states, skipped once the loop ends."""
    depth = max(1, math.ceil(math.log(max(most_passes, 1), checkpoints) - 1e-9))
    length = math.ceil(most_passes ** (1 / depth) - 1e-9)

    def repeated(inner: Callable[[T], T]) -> Callable[[T], T]:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def guarded(carry: T, _: None) -> tuple[T, None]:
            return when(keep_going(carry), lambda: inner(carry), carry), None

        return lambda carry: lax.scan(guarded, carry, length=length)[0]

    for _ in range(depth):
        body = repeated(body)
    return body(vary_together(start))
