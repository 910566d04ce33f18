"""Fixed-point iteration, plain and accelerated."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float, PyTree

from optsolve._linear.cholesky import CholeskyFactors
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.vectors import Flag, Vector, divide, epsilon, matvec, norm, vecmat
from optsolve._methods.method import Norm
from optsolve._methods.stepping import AbstractSolver
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point


def _check_damping(damp: Any) -> None:
    if isinstance(damp, int | float) and not damp < 1:
        raise ValueError(f"`damp` must be below 1, but got {damp}.")


class FixedPointIteration(AbstractSolver):
    """Repeats `y = damp * y + (1 - damp) * fn(y)`. It needs a contraction."""

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    damp: Any = 0.0
    verbose: Any = False
    kind: ClassVar[Kind] = "fixed_point"

    def __check_init__(self) -> None:
        _check_damping(self.damp)

    def step(self, point: Point, state: None) -> tuple[Vector, None]:
        return point.y + (1 - self.damp) * point.value, state


class _Differences(NamedTuple):
    """Between successive points, newest first, scaled to a unit change in residual."""

    residuals: Float[Array, "k n"]
    targets: Float[Array, "k n"]
    gram: Float[Array, "k k"]
    residual: Vector
    target: Vector
    started: Flag


class Anderson(AbstractSolver):
    """Anderson (1965) acceleration: mixes the last `history_length` iterates so as to
    cancel their residuals. The first choice for large fixed points.

    Args:
        history_length: How many iterates are mixed.
        damp: The share of each iterate that is kept, as for `FixedPointIteration`.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    history_length: int = 6
    damp: Any = 0.0
    verbose: Any = False
    kind: ClassVar[Kind] = "fixed_point"

    def __check_init__(self) -> None:
        _check_damping(self.damp)
        if self.history_length < 1:
            raise ValueError(
                f"`history_length` must be at least 1, but got {self.history_length}."
            )

    def init(self, y: Vector) -> _Differences:
        depth = min(self.history_length, len(y))
        rows = jnp.zeros((depth, len(y)), y.dtype)
        gram = jnp.zeros((depth, depth), y.dtype)
        return _Differences(rows, rows, gram, y, y, jnp.asarray(False))

    def step(self, point: Point, state: _Differences) -> tuple[Vector, _Differences]:
        residual = point.value
        target = point.y + (1 - self.damp) * residual
        change = residual - state.residual
        unit = jnp.where(state.started, divide(1, norm(change)), 0)
        push = lambda rows, new: jnp.concatenate([unit * new[None], rows[:-1]])
        residuals = push(state.residuals, change)
        targets = push(state.targets, target - state.target)
        products = matvec(residuals, residuals[0])
        older = jnp.concatenate([products[1:, None], state.gram[:-1, :-1]], axis=1)
        gram = jnp.concatenate([products[None], older])
        # The Gram matrix has a unit diagonal, so this ridge is relative to it.
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        ridged = gram + epsilon(gram.dtype) ** (2 / 3) * identity
        factors = CholeskyFactors.of(lax.stop_gradient(ridged))
        operator = lx.MatrixLinearOperator(ridged)
        weights = solve_factorised(operator, factors, matvec(residuals, residual))
        state = _Differences(
            residuals, targets, gram, residual, target, jnp.asarray(True)
        )
        return target - vecmat(weights, targets), state
