"""Showing a solve's progress on the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from optsolve._extras import require
from optsolve._linear.vectors import Scalar


@jax.custom_batching.custom_vmap
def _worst_lane(x: Array) -> Array:
    return x


@_worst_lane.def_vmap
def _(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return _worst_lane(jnp.nanmax(x, initial=-jnp.inf)), False


def print_step(step: Int[Array, ""], objective: Scalar) -> None:
    jax.debug.print("Step {}: objective {}", step, objective)


def _tqdm(**options: Any) -> Any:
    return require("tqdm.auto", "progress", "`progress=True`").tqdm(**options)


_notices: list[Any] = []


def _withdraw_notices() -> None:
    while _notices:
        _notices.pop().close()


@contextlib.contextmanager
def announcing(progress: bool | None) -> Iterator[None]:
    """Say at once that a call is compiling, until its bar opens."""
    if not progress:
        yield
        return
    _notices.append(_tqdm(bar_format="compiling", leave=False))
    try:
        yield
    finally:
        _withdraw_notices()


class ProgressBar:
    """A tqdm bar that opens at the first tick, so one program can be run many times."""

    def __init__(self, unit: str, total: int | None = None):
        self._open = lambda: _tqdm(total=total, unit=unit)
        self._bar: Any = None

    def advance(self, by: Any, objective: Any = None) -> None:
        if self._bar is None:
            _withdraw_notices()
            self._bar = self._open()
        if objective is not None:
            self._bar.set_postfix(objective=float(objective), refresh=False)
        self._bar.update(int(by))

    def _close(self, _: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def count_step(self, step: Int[Array, ""], objective: Scalar) -> None:
        jax.debug.callback(self.advance, 1, _worst_lane(objective))

    def count(self, by: Int[Array, ""]) -> None:
        jax.debug.callback(self.advance, by)

    def close_after(self, result: Array) -> None:
        jax.debug.callback(self._close, _worst_lane(result.astype(jnp.float32)))
