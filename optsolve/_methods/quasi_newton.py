"""Minimisers that learn the inverse Hessian (Nocedal and Wright, 6 and 7)."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from optsolve._linear.vectors import Flag, Matrix, Scalar, Vector, dot, matvec
from optsolve._methods.descent import DescentMethod, Secant
from optsolve._methods.method import Norm
from optsolve._problem.problem import Problem, check_dense_size


def _outer(a: Vector, b: Vector) -> Matrix:
    return a[:, None] * b[None]


class BFGS(DescentMethod):
    """BFGS with a strong Wolfe line search, for up to a few hundred unknowns.

    `use_inverse` is accepted for Optimistix's sake; the inverse is always what is kept.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    use_inverse: bool = True
    verbose: Any = False

    def check(self, problem: Problem) -> None:
        size = problem.size
        check_dense_size(size, size, "inverse Hessian", "Use `optsolve.LBFGS`.")

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def forget(self, weights: Vector) -> Matrix:
        return jnp.eye(len(weights), dtype=weights.dtype) * weights[None]

    def learn(self, memory: Matrix, secant: Secant, blank: Flag) -> Matrix:
        image = matvec(memory, secant.change)
        # The update soon shrinks a matrix that is too large but is slow to grow one
        # that is too small, so after the first step scale only up (Al-Baali, 1998).
        ratio = secant.curvature / dot(secant.change, image)
        factor = jnp.where(blank, ratio, jnp.clip(ratio, 1, 100))
        return self._update(factor * memory, factor * image, secant)

    def _update(self, inverse: Matrix, image: Vector, secant: Secant) -> Matrix:
        along = secant.step / secant.curvature
        half = along * (secant.curvature + dot(secant.change, image)) / 2 - image
        return inverse + (_outer(along, half) + _outer(half, along))

    def head(self, memory: Matrix, gradient: Vector) -> tuple[Vector, Vector, Matrix]:
        step = -matvec(memory, gradient)
        return step, step, memory


class DFP(BFGS):
    """The Davidon-Fletcher-Powell update, with a stricter line search than BFGS's.

    `use_inverse` is as for `BFGS`.
    """

    wolfe_curvature: ClassVar[float] = 0.3

    def _update(self, inverse: Matrix, image: Vector, secant: Secant) -> Matrix:
        gained = _outer(secant.step, secant.step / secant.curvature)
        return inverse + gained - _outer(image, image / dot(secant.change, image))


class _Pairs(NamedTuple):
    """Newest first. An unused row has a weight of zero."""

    steps: Float[Array, "k n"]
    changes: Float[Array, "k n"]
    weights: Float[Array, " k"]
    diagonal: Vector


class LBFGS(DescentMethod):
    """BFGS from the last `history_length` steps, in memory linear in the unknowns.

    `use_inverse` is as for `BFGS`.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    use_inverse: bool = True
    history_length: int = 10
    verbose: Any = False

    def __check_init__(self) -> None:
        if self.history_length < 1:
            raise ValueError(
                f"`history_length` must be at least 1, but got {self.history_length}."
            )

    def forget(self, weights: Vector) -> _Pairs:
        rows = jnp.zeros((self.history_length, len(weights)), weights.dtype)
        return _Pairs(rows, rows, rows[:, 0], weights)

    def learn(self, memory: _Pairs, secant: Secant, blank: Flag) -> _Pairs:
        push = lambda rows, new: jnp.concatenate([new[None], rows[:-1]])
        ratio = secant.curvature / dot(secant.change, memory.diagonal * secant.change)
        return _Pairs(
            push(memory.steps, secant.step),
            push(memory.changes, secant.change),
            push(memory.weights, 1 / secant.curvature),
            ratio * memory.diagonal,
        )

    def head(self, memory: _Pairs, gradient: Vector) -> tuple[Vector, Vector, _Pairs]:
        def remove(rest: Vector, pair: tuple[Array, ...]) -> tuple[Vector, Scalar]:
            step, change, weight = pair
            share = weight * dot(step, rest)
            return rest - share * change, share

        def restore(total: Vector, pair: tuple[Array, ...]) -> tuple[Vector, None]:
            step, change, weight, share = pair
            return total + (share - weight * dot(change, total)) * step, None

        rest, shares = lax.scan(remove, -gradient, memory[:3])
        pairs = (*memory[:3], shares)
        step, _ = lax.scan(restore, memory.diagonal * rest, pairs, reverse=True)
        return step, step, memory
