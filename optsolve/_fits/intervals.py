"""What kind of interval was asked for, and Wald's."""

import dataclasses
import functools
import numbers
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from optsolve._problem.layout import is_complex

# JAX has no quantile of Student's t. Up to here a table gives it, and beyond, a series
# in `1 / dof` whose first missing term is below 1e-10 for any level up to 0.999999.
_TABULATED = 512
_NODES, _NEWTON_STEPS = 128, 40  # enough to reach rounding in that table


@dataclasses.dataclass(frozen=True)
class Inference:
    """The arguments `interval`, `level` and `errors` of every fit."""

    interval: str
    level: float
    errors: str

    def __post_init__(self) -> None:
        choices = {"interval": ("wald", "profile"), "errors": ("model", "sandwich")}
        for name, known in choices.items():
            check_choice(name, getattr(self, name), known)
        object.__setattr__(self, "level", checked_level(self.level))

    @property
    def profile(self) -> bool:
        return self.interval == "profile"

    @property
    def sandwich(self) -> bool:
        return self.errors == "sandwich"


def check_choice(name: str, given: Any, known: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in known:
        raise ValueError(f"`{name}` must be one of {list(known)}, but got {given!r}.")


def checked_level(level: Any) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(
            f"`level` must be a Python number between 0 and 1, such as 0.95, but got "
            f"{level!r}."
        )
    return float(level)


@functools.cache
def _student_table(level: float) -> np.ndarray:
    """With `t = sqrt(dof) tan(angle)`, the density of the angle is `cos^(dof - 1)`."""
    dof = np.maximum(np.arange(_TABULATED + 1), 1)
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)

    def beyond(angle: np.ndarray) -> np.ndarray:
        half = (np.pi / 2 - angle) / 2
        density = np.sin(np.outer(half, 1 + nodes)) ** (dof[:, None] - 1)
        return density @ weights * half

    angle = np.zeros(len(dof))
    wanted = (1 - level) * beyond(angle)
    for _ in range(_NEWTON_STEPS):  # `beyond` is convex, so they never overshoot
        angle += (beyond(angle) - wanted) / np.cos(angle) ** (dof - 1)
    return np.sqrt(dof) * np.tan(angle)


def critical_value(level: float, dof: Int[Array, "*batch"] | None, dtype: Any) -> Array:
    """An interval's half width in standard errors: Student's on `dof`, else normal."""
    tail = (1 + level) / 2
    z = statistics.NormalDist().inv_cdf(tail)
    if dof is None:
        return jnp.asarray(z, dtype)
    table = jnp.asarray(_student_table(level), dtype)[jnp.clip(dof, 0, _TABULATED)]
    series = [  # Abramowitz and Stegun, 26.7.5
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (z**3 + z) / 4,
        z,
    ]
    inverse = 1 / jnp.maximum(dof, _TABULATED).astype(dtype)
    beyond = functools.reduce(lambda total, term: total * inverse + term, series)
    return jnp.where(dof <= _TABULATED, table, beyond)


def per_entry(x: Float[Array, "*batch"], like: Array) -> Array:
    """One number for each fit, to broadcast against a leaf of a batch of fits."""
    return jnp.expand_dims(x, range(x.ndim, like.ndim)).astype(like.dtype)


def wald(value: PyTree, stderr: PyTree, width: Array) -> tuple[PyTree, PyTree]:
    """`value -+ width * stderr`, and `None` wherever `stderr` is."""

    def limit(sign: int, error: Array, x: Array) -> Array:
        if is_complex(error):
            parts = (limit(sign, part(error), part(x)) for part in (jnp.real, jnp.imag))
            return lax.complex(*parts)
        return x + sign * per_entry(width, error) * error

    def side(sign: int) -> PyTree:
        one = lambda error, x: None if error is None else limit(sign, error, x)
        return jax.tree.map(one, stderr, value, is_leaf=lambda x: x is None)

    return side(-1), side(1)
