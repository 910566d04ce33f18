"""The model of many individuals, each with unknowns of its own and some shared.

The Jacobian is block diagonal with a border. Factorising each individual's `[A B r]`
leaves a few rows in the shared unknowns alone, and those are factorised together.
Time and memory are linear in the number of individuals.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from optsolve._jax.fusion import once
from optsolve._jax.modes import forward_variant
from optsolve._linear import kernels
from optsolve._linear.qr import rank_tolerance
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    dot,
    epsilon,
    matvec,
    norm,
    normaliser,
)
from optsolve._models.model import Local, Quadratic, finite_or_worst, unit_residual
from optsolve._problem.problem import Evaluation, Problem

Columns = Float[Array, "individuals k+s m"]


class Blocks(eqx.Module):
    """The flat unknowns are each individual's in turn, and then the shared ones."""

    individuals: int = eqx.field(static=True)
    own: int = eqx.field(static=True)

    def split(self, y: Array) -> tuple[Array, Array]:
        size = self.individuals * self.own
        return y[:size].reshape(self.individuals, self.own), y[size:]

    def join(self, own: Array, shared: Array) -> Array:
        return jnp.concatenate([own.ravel(), shared])

    def spread(self, y: Array) -> Array:
        """A row for each individual: its own entries, then the shared."""
        own, shared = self.split(y)
        return jnp.concatenate([own, jnp.tile(shared[None], (len(own), 1))], axis=1)

    def gather(self, rows: Array) -> Vector:
        """The transpose of `spread`."""
        return self.join(rows[:, : self.own], rows[:, self.own :].sum(0))

    def columns(self, push: Callable[[Vector], Array], y: Vector) -> Columns:
        """The Jacobian, from its products. One moves an unknown of every individual."""
        size = self.own + len(self.split(y)[1])
        each = lambda e: jnp.tile(e[None, : self.own], (self.individuals, 1))
        seeded = lambda e: push(self.join(each(e), e[self.own :]) + 0 * y)
        rows = jax.vmap(seeded)(jnp.eye(size, dtype=y.dtype))
        return rows.reshape(size, self.individuals, -1).swapaxes(0, 1)


def products(problem: Problem, y: Vector) -> Callable[[Vector], Array]:
    if not problem.modes.forward:
        return problem.jacobian_operator(y).mv
    function = forward_variant(problem.function)
    return lambda v: jax.jvp(lambda y: function(y)[0], (y,), (v,))[1]


def _triangle(columns: Array, steps: int, negligible: float) -> Array:
    if steps == 0:
        return columns[:, :0].T
    return kernels.gram_schmidt(columns, steps, negligible)[1]


def _substitute(rows: Array, vector: Vector, transposed: bool = False) -> Vector:
    if len(rows) == 0:
        return vector
    upper = kernels.with_nonzero_diagonal(rows[:, : len(rows)], epsilon(rows.dtype))
    return kernels.substitute(upper, vector, lower=False, transposed=transposed)


class _Factor(NamedTuple):
    """The rows of `[R z]`, as in `QRModel`."""

    own: Float[Array, "individuals k k+s+1"]
    shared: Float[Array, "s s+1"]

    @classmethod
    def of(cls, columns: Array, more: Array, own: int, negligible: float) -> "_Factor":
        """`columns` end with the residual. `more` adds rows in the shared unknowns."""
        size = columns.shape[1] - 1
        rows = jax.vmap(lambda x: _triangle(x, size, negligible))(once(columns))
        left = rows[:, own:, own:].reshape(-1, size + 1 - own)
        left = jnp.concatenate([left, more]).T
        return cls(
            rows[:, :own], _triangle(left, size - own, negligible * len(rows) ** 0.5)
        )

    @property
    def border(self) -> Float[Array, "individuals k s"]:
        return self.own[:, :, self.own.shape[1] : -1]

    def step(self) -> tuple[Array, Vector]:
        """`R^-1 z`."""
        shared = _substitute(self.shared, self.shared[:, -1])
        rest = self.own[:, :, -1] - (self.border * shared[None, None]).sum(2)
        return jax.vmap(_substitute)(self.own, rest), shared

    def solve_transposed(self, own: Array, shared: Vector) -> tuple[Array, Vector]:
        own = jax.vmap(_substitute, (0, 0, None))(self.own, own, True)
        rest = shared - (self.border * own[:, :, None]).sum((0, 1))
        return own, _substitute(self.shared, rest, True)


class BorderedModel(Quadratic):
    """The residuals must be each individual's in turn, and equally many."""

    blocks: Blocks

    def updated(self, seen: Evaluation, last: Local, wanted: Flag) -> tuple[Local, Any]:
        return self.at(seen), 1

    def at(self, seen: Evaluation) -> Local:
        blocks, y, merit = self.blocks, seen.y, norm(seen.value)
        columns = blocks.columns(products(self.problem, y), y)
        residual = unit_residual(seen, merit).reshape(len(columns), 1, -1)
        gradient = blocks.gather((columns * residual).sum(2))
        own, shared = blocks.split(blocks.gather(jnp.abs(columns).sum(2)))
        inverse_units = normaliser(blocks.join(own, shared / len(columns)))
        free = self.problem.free(y, gradient)
        weights = inverse_units if free is None else jnp.where(free, inverse_units, 0)
        columns = columns * blocks.spread(weights)[:, :, None]
        length = columns.shape[2]
        factor = _Factor.of(
            jnp.concatenate([columns, residual], axis=1),
            jnp.zeros((0, len(shared) + 1), y.dtype),
            blocks.own,
            rank_tolerance(length, y.dtype) / length**0.5,
        )
        rotated = blocks.join(factor.own[:, :, -1], factor.shared[:, -1])
        squares = blocks.gather(jnp.square(lax.stop_gradient(columns)).sum(2))
        return Local(
            y,
            finite_or_worst(merit, y, gradient),
            gradient,
            newton=blocks.join(*factor.step()) * (-merit * inverse_units),
            decrement=dot(rotated, rotated),
            lengths=jnp.sqrt(squares) / inverse_units,
            data=(factor, 1 / inverse_units),
        )

    def image(self, here: Local, step: Vector) -> Vector:
        factor, units = here.data
        own = (factor.own[:, :, :-1] * self.blocks.spread(units * step)[:, None]).sum(2)
        shared = matvec(factor.shared[:, :-1], self.blocks.split(units * step)[1])
        return self.blocks.join(own, shared)

    def damped(
        self, here: Local, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        (factor, units), blocks = here.data, self.blocks

        def stacked(rows: Any, ratios: Vector) -> Array:
            """`R` in the scaled unknowns, over `sqrt(damping) I`."""
            top = rows * jnp.pad(ratios, (0, 1), constant_values=1)[None]
            bottom = jnp.sqrt(damping) * jnp.eye(*rows.shape, dtype=rows.dtype)
            return jnp.concatenate([top, bottom])

        own = jax.vmap(stacked)(factor.own, blocks.spread(units / scale))
        shared = stacked(factor.shared, blocks.split(units / scale)[1])
        factor = _Factor.of(own.swapaxes(1, 2), shared, blocks.own, 0.0)
        parts = factor.step()
        step = blocks.join(*parts)
        turned = blocks.join(*factor.solve_transposed(*parts))
        return step * (-here.merit / scale), dot(turned, turned) / dot(step, step)
