"""What the sparse and the matrix-free models share: they have no triangular factor."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from optsolve._linear.vectors import Flag, Scalar, Vector, divide, dot, norm
from optsolve._models.model import Linearisation, Model


class InexactModel(Model):
    """Its `data` has a field `residual`."""

    square: bool = eqx.field(static=True)  # solve `J s = -r`, not its least squares

    @property
    def is_square(self) -> bool:
        return self.square

    @abc.abstractmethod
    def damped_step(self, here: Linearisation, weights: Vector) -> Vector:
        """The minimiser of `|r + J s|^2 + |weights s|^2` in the free unknowns."""

    def damped(
        self, here: Linearisation, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        step = self.damped_step(here, jnp.sqrt(damping) * scale)
        # Jensen's lower bound on the rate needs no second solve.
        length = norm(scale * step)
        return step, divide(length, -dot(here.gradient, step)) * (length / here.merit)

    def with_step(
        self,
        here: Linearisation,
        newton: Vector,
        image: Float[Array, " m"],
        needed: Flag,
    ) -> Linearisation:
        """`here` with its Newton step. A solve that got nowhere bounds no error."""
        unit = divide(1, here.merit)
        decrement = -dot((2 * here.data.residual + image) * unit, image * unit)
        failed = needed & (newton == 0).all()
        return here._replace(
            newton=jnp.where(failed, jnp.inf, newton), decrement=decrement
        )
