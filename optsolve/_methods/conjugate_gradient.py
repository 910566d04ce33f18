"""Nonlinear conjugate gradients (Nocedal and Wright, 5.2)."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import PyTree

from optsolve._linear.vectors import Flag, Scalar, Vector, divide, dot, normaliser
from optsolve._methods.descent import DescentMethod, Secant
from optsolve._methods.method import Norm


def polak_ribiere(gradient: Vector, previous: Vector, direction: Vector) -> Scalar:
    """The Polak-Ribière weight of the last direction, for `NonlinearCG`."""
    weight = divide(dot(gradient, gradient - previous), dot(previous, previous))
    return jnp.maximum(weight, 0)


def fletcher_reeves(gradient: Vector, previous: Vector, direction: Vector) -> Scalar:
    """The Fletcher-Reeves weight of the last direction, for `NonlinearCG`."""
    return divide(dot(gradient, gradient), dot(previous, previous))


def hestenes_stiefel(gradient: Vector, previous: Vector, direction: Vector) -> Scalar:
    """The Hestenes-Stiefel weight of the last direction, for `NonlinearCG`."""
    change = gradient - previous
    return divide(dot(gradient, change), dot(direction, change))


def dai_yuan(gradient: Vector, previous: Vector, direction: Vector) -> Scalar:
    """The Dai-Yuan weight of the last direction, for `NonlinearCG`."""
    return divide(dot(gradient, gradient), dot(direction, gradient - previous))


class _Memory(NamedTuple):
    """In coordinates `y / units`."""

    units: Vector
    gradient: Vector
    direction: Vector
    reach: Scalar  # the reciprocal of the curvature along the last step
    longest_reach: Scalar


class NonlinearCG(DescentMethod):
    """Conjugate gradients with a strong Wolfe line search, keeping only a few vectors.

    Args:
        method: `polak_ribiere`, `fletcher_reeves`, `hestenes_stiefel`, `dai_yuan`, or
            a function like them. It takes the `gradient`, the `previous` one and the
            last `direction`, as flat vectors, and gives the weight of that direction.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    method: Callable[[Vector, Vector, Vector], Scalar] = polak_ribiere
    verbose: Any = False
    wolfe_curvature: ClassVar[float] = 0.1

    def forget(self, weights: Vector) -> _Memory:
        zeros, one = jnp.zeros_like(weights), jnp.ones((), weights.dtype)
        return _Memory(jnp.sqrt(weights), zeros, zeros, one, 0 * one)

    def learn(self, memory: _Memory, secant: Secant, blank: Flag) -> _Memory:
        step = secant.step / memory.units
        reach = dot(step, step / secant.curvature)
        longest = jnp.maximum(reach, 0.9 * memory.longest_reach)
        return memory._replace(reach=reach, longest_reach=longest)

    def head(self, memory: _Memory, gradient: Vector) -> tuple[Vector, Vector, _Memory]:
        gradient = gradient * memory.units
        unit = normaliser(jnp.abs(gradient).sum())
        new, old = gradient * unit, memory.gradient * unit
        weight = self.method(new, old, memory.direction * unit)
        direction = weight * memory.direction * unit - new
        # Powell's (1977) restart: successive gradients should be nearly orthogonal.
        square = dot(new, new)
        useful = (jnp.abs(dot(new, old)) < 0.2 * square) & (dot(direction, new) < 0)
        direction = jnp.where(useful, direction, -new)
        length = divide(-dot(direction, gradient), dot(direction, direction))
        return (
            memory.units * direction * (length * memory.reach),
            memory.units * gradient * memory.longest_reach,
            memory._replace(gradient=gradient, direction=direction / unit),
        )
