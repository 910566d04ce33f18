"""The tangent of a dense least-squares solution, without the normal equations.

The condition `J^T r = 0` has the Jacobian `H = J^T J + S`, where `S` sums each residual
times its Hessian. Forming `J^T J` would square the condition number, so we change
unknowns by `P = R^-1` from `J = Q R`, and solve with `(J P)^T (J P) + P^T S P`, which
is near the identity. `P` is held constant: any invertible one gives the same answer, so
derivatives of every order stay exact.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float

from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.tangent import Setting, solve_tangent
from optsolve._jax.fusion import once
from optsolve._linear import kernels
from optsolve._linear.lu import LU
from optsolve._linear.primitive import solve
from optsolve._linear.qr import QRFactors, is_rank_deficient
from optsolve._linear.system import System
from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Vector,
    divide,
    dot,
    largest,
    mask,
    matmul,
    matvec,
    norm,
    probe,
    vecmat,
)
from optsolve._problem.problem import check_dense_size, jacobian_rows
from optsolve._solution import SUCCESS

# Of the squared residual, that a step would still remove; and of `J^T J`, along it.
_REMOVABLE, _KEEPS_PACE = 0.01, 0.1


def _change_of_unknowns(
    columns: Float[Array, "n m"], second: Matrix
) -> tuple[Matrix, Flag]:
    """`P^T`, and whether `J` is rank-deficient, in which case `P` only rescales."""
    n, m = columns.shape
    factors = QRFactors.of(jnp.pad(columns, ((0, 0), (0, max(n - m, 0)))).T)
    deficient = is_rank_deficient(factors.upper, m)
    identity = jnp.eye(n, dtype=columns.dtype)
    inverse = jax.vmap(partial(kernels.substitute, factors.upper, lower=False))(
        identity
    )
    sizes = jnp.hypot(norm(columns), jnp.sqrt(jnp.abs(kernels.diagonal(second))))
    rescale = identity * divide(1, sizes, 1)[None]
    return jnp.where(deficient, rescale, inverse * factors.scale[None]), deficient


class _Hessian(NamedTuple):
    """`H` in the new unknowns."""

    change: Matrix  # `P^T`
    basis: Float[Array, "n m"]  # `(J P)^T`
    bend: Matrix  # `P^T S P`
    system: System
    deficient: Flag  # whether `J` is

    @classmethod
    def of(cls, columns: Float[Array, "n m"], second: Matrix) -> "_Hessian":
        change, deficient = scheduled(lambda: _change_of_unknowns(columns, second))
        basis, bend = matmul(change, columns), matmul(matmul(change, second), change.T)
        operator = lx.MatrixLinearOperator(matmul(basis, basis.T) + bend)
        return cls(
            change, basis, bend, System(operator, LU(), {}).factorised(), deficient
        )

    def is_singular(self, setting: Setting, gradient: Vector) -> Flag:
        # If `J` is deficient only `S` holds the solution, and is as uncertain as `y`.
        system, y = self.system, setting.y
        amplified = largest(solve(system, probe(len(y), y.dtype)).value)
        unheld = self.deficient & (amplified * setting.problem.epsilon**0.5 > 1)
        # At a double root `S` keeps pace with `J^T J` although the residual vanishes.
        error = solve(system, matvec(self.change, gradient)).value
        error = divide(error, norm(setting.value))
        image = vecmat(error, self.basis)
        moved, bent = dot(image, image), jnp.abs(dot(error, matvec(self.bend, error)))
        double = (moved > _REMOVABLE) & (bent > _KEEPS_PACE * moved)
        return (system.state.code != SUCCESS) | unheld | double & setting.converged


def by_residual(
    setting: Setting, residual: Callable[..., Array]
) -> tuple[Vector, Flag]:
    """The free unknowns' tangent, and whether it is undefined."""
    y, value, free = setting.y, setting.value, setting.free
    check_dense_size(
        max(len(value), len(y)),
        len(y),
        "Jacobian",
        "Give `ImplicitAdjoint` a Krylov `linear_solver`.",
    )

    def pulled_back(*xs: Array) -> tuple[Vector, Array]:
        here, pull = jax.vjp(partial(residual, *xs[:-1]), xs[-1])
        return pull(value)[0], here

    (gradient, _), (second, columns) = jacobian_rows(
        partial(pulled_back, *setting.params), y
    )
    d_gradient, d_value = setting.change.push(pulled_back)
    if free is not None:
        second = jnp.where(free[:, None] & free[None], second, 0)
        pins = jnp.diag((~free).astype(y.dtype))
        columns = jnp.concatenate([jnp.where(free[:, None], columns, 0), pins], axis=1)
        d_value = jnp.pad(d_value, (0, len(y)))
    hessian = _Hessian.of(columns, second)
    singular = scheduled(partial(hessian.is_singular, setting, mask(free, gradient)))
    singular = once(singular)
    driving = matvec(hessian.basis, d_value)
    driving += matvec(hessian.change, mask(free, d_gradient))
    tangent = solve_tangent(hessian.system, -driving, singular, setting.throw)
    return vecmat(tangent, hessian.change), singular
