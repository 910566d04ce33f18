"""Giving the outputs of a finished solve a derivative, with failures contained."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from optsolve._batching.containment import gate, invalidate, shield
from optsolve._jax.manual_axes import retype, varying_axes
from optsolve._problem.layout import Layout


class Perturbation(NamedTuple):
    """Some arrays, and the tangents of those that have one. A zero is never formed."""

    primals: list[Array]
    live: list[bool]
    tangents: list[Array]

    def part(self, start: int, stop: int) -> "Perturbation":
        live, skipped = self.live[start:stop], sum(self.live[:start])
        tangents = self.tangents[skipped : skipped + sum(live)]
        return Perturbation(self.primals[start:stop], live, tangents)

    def plus(self, primal: Array, tangent: Array | None) -> "Perturbation":
        tangents = self.tangents if tangent is None else [*self.tangents, tangent]
        return Perturbation(
            [*self.primals, primal], [*self.live, tangent is not None], tangents
        )

    def moved(self, moving: list[Array]) -> list[Array]:
        rest = iter(moving)
        return [
            next(rest) if on else x
            for x, on in zip(self.primals, self.live, strict=True)
        ]

    @property
    def moving(self) -> list[Array]:
        return list(compress(self.primals, self.live))

    def flattened(
        self, function: Callable[..., Any], forward: bool = True
    ) -> tuple[Callable[[Array], Any], Array]:
        """`function` of one flat vector of the live arrays, and that vector.

        Under `shard_map` the vector varies over devices if any part does, so each part
        gets its own type back. In reverse mode that would sum a Jacobian over devices.
        """
        layout, axes = Layout.of(self.moving), list(map(varying_axes, self.moving))

        def of_vector(x: Array) -> Any:
            parts = layout.unflatten(x)
            parts = list(map(retype, parts, axes)) if forward else parts
            return function(*self.moved(parts))

        return of_vector, layout.flatten(self.moving)

    def push(self, function: Callable[..., Any]) -> Any:
        """The tangent of `function(*primals)`."""
        at = lambda moving: function(*self.moved(moving))
        return jax.jvp(at, (self.moving,), (self.tangents,))[1]

    @classmethod
    def of(cls, primals: Any, tangents: Any) -> "Perturbation":
        live = [
            not isinstance(t, SymbolicZero) and is_inexact(p)
            for p, t in zip(primals, tangents, strict=True)
        ]
        return cls(list(primals), live, list(compress(tangents, live)))


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, np.inexact)


def _is_float_array(x: Any) -> bool:
    return eqx.is_array(x) and is_inexact(x)


def floats_in(tree: Any) -> list[Array]:
    """The leaves that can have a derivative."""
    return list(filter(_is_float_array, jax.tree.leaves(tree)))


def with_floats_in(tree: Any, floats: list[Array]) -> Any:
    rest = iter(floats)
    return jax.tree.map(lambda x: next(rest) if _is_float_array(x) else x, tree)


# From the inputs and the outputs, and whether the solve converged, to output tangents.
Rule = Callable[[Perturbation, list[Array], Bool[Array, ""]], list[Array]]


def attach_derivative(
    rule: Rule,
    inputs: list[Array],
    outputs: list[Array],
    usable: Bool[Array, ""],
    converged: Bool[Array, ""],
    throw: bool,
) -> list[Array]:
    """`outputs`, as functions of `inputs` whose tangents `rule` gives.

    `rule` must close over no traced value. It sees only lanes that are `usable`; the
    derivative of any other is NaN.
    """

    @jax.custom_jvp
    def solved(inputs: list[Array], outputs: list[Array], flags: Any) -> list[Array]:
        return outputs

    def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        inputs, _, (usable, converged) = primals
        # Recursing makes the outputs differentiable in the rule: higher orders follow.
        outputs = solved(*primals)
        change = Perturbation.of(inputs, tangents[0])
        if not change.tangents:
            return outputs, [jnp.zeros_like(x) for x in outputs]
        if throw:  # a failure has already raised
            return outputs, rule(change, outputs, converged)
        safe_inputs, safe_outputs = shield((inputs, outputs), usable)
        safe = Perturbation(safe_inputs, change.live, gate(change.tangents, usable))
        derivatives = rule(safe, safe_outputs, converged)
        return outputs, [invalidate(d, ~usable, change.tangents) for d in derivatives]

    solved.defjvp(jvp, symbolic_zeros=True)
    return solved(inputs, outputs, (usable, converged))


@jax.custom_jvp
def independent_of(start: Array, y: Array) -> Array:
    """`y`. Its tangent in `start` alone is an array of zeros, where Equinox's filtered
    transformations would otherwise give `None`."""
    return y


@partial(independent_of.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    y, dy = primals[1], tangents[1]
    return y, jnp.zeros_like(y) if isinstance(dy, SymbolicZero) else dy
