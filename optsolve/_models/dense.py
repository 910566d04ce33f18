"""Trust-region models that hold a dense Jacobian."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._batching.control import when
from optsolve._jax.fusion import once
from optsolve._linear import kernels
from optsolve._linear.direct import Factors, TriangularFactors
from optsolve._linear.lu import plain_lu
from optsolve._linear.primitive import solve, solve_factorised
from optsolve._linear.qr import rank_tolerance
from optsolve._linear.system import System
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    divide,
    dot,
    epsilon,
    matvec,
    normaliser,
    vecmat,
)
from optsolve._models.model import Model, Modeller, unit_residual
from optsolve._problem.problem import Point, Problem
from optsolve._solution import SUCCESS


def _jacobian_at(problem: Problem, point: Point) -> Float[Array, "m n"]:
    if point.derivative is None:
        return problem.with_jacobian(point.y)[1]
    return point.derivative


def _back_substitute(upper: Array, vector: Array, transposed: bool = False) -> Array:
    operator = lx.MatrixLinearOperator(upper)
    return solve_factorised(operator, TriangularFactors(upper), vector, transposed)


def _factor_rows(columns: Float[Array, "n+1 m"]) -> Float[Array, "n n+1"]:
    """`[R z]` for `[J r]`. A column that depends on the others gets a row of zeros."""
    n, m = len(columns) - 1, columns.shape[1]
    negligible = rank_tolerance(m, columns.dtype) / m**0.5
    rows = kernels.triangularise(columns, n, negligible)
    if n <= kernels.SMALL:
        return rows
    # LAPACK does not set dependent columns aside, so redo its small factor.
    deficient = (jnp.abs(jnp.diagonal(rows)) <= negligible).any()
    redo = lambda: kernels.gram_schmidt(rows.T, n, negligible)[1]
    return when(deficient, redo, rows)


class _Triangle(NamedTuple):
    rows: Float[Array, "n n+1"]  # `J = Q R diag(units)`, beside `Q^T r / |r|`
    units: Vector
    blind: Flag


class ByQR(Modeller):
    """Any dense Jacobian. Factorising `[J r]` avoids the normal equations."""

    def linearise(self, point: Point, previous: Model | None) -> Model:
        columns = _jacobian_at(self.problem, point).T
        level, n = self.level(point), len(columns)
        residual = unit_residual(point, level)
        rounding = vecmat(self.problem.spacing(point.y), jnp.abs(columns))
        sizes = jnp.abs(columns).sum(1)
        inverse_units = normaliser(sizes)
        units, columns = 1 / inverse_units, columns * inverse_units[:, None]
        gradient = None
        if self.problem.bounded:
            gradient = matvec(columns, residual) * units
            free = self.problem.free(point.y, gradient)
            assert free is not None
            columns = jnp.where(free[:, None], columns, 0)
        rows = _factor_rows(once(jnp.concatenate([columns, residual[None]])))
        upper, rotated = rows[:, :n], rows[:, n]
        if gradient is None:
            gradient = vecmat(rotated, upper) * units
        solvable = kernels.with_nonzero_diagonal(upper, epsilon(upper.dtype))
        step = _back_substitute(solvable, rotated)
        lengths = jnp.sqrt(jnp.square(lax.stop_gradient(upper)).sum(0)) * units
        return self.build(
            point,
            previous,
            level,
            rounding,
            gradient,
            lengths,
            newton=step * (-level * inverse_units),
            decrement=dot(rotated, rotated),
            data=_Triangle(rows, units, sizes.sum() == 0),
        )

    def is_blind(self, model: Model) -> Flag:
        return model.data.blind

    def image(self, model: Model, step: Vector) -> Vector:
        return matvec(model.data.rows[:, :-1], model.data.units * step)

    def damped(self, model: Model, damping: Scalar) -> tuple[Vector, Scalar]:
        rows, units, _ = model.data
        n = len(rows)
        top = rows.T * jnp.pad(units / model.scale, (0, 1), constant_values=1)[:, None]
        bottom = jnp.sqrt(damping) * jnp.eye(n + 1, n, dtype=rows.dtype)
        rows = kernels.triangularise(once(jnp.concatenate([top, bottom], axis=1)), n)
        step = _back_substitute(rows[:, :n], rows[:, n])
        turned = _back_substitute(rows[:, :n], step, transposed=True)
        rate = dot(turned, turned) / dot(step, step)
        return step * (-model.level / model.scale), rate


class ByGivenSolver(ByQR):
    """Takes the undamped step from the user's direct solver, such as `lineax.SVD`."""

    solver: lx.AbstractLinearSolver

    def linearise(self, point: Point, previous: Model | None) -> Model:
        jacobian = _jacobian_at(self.problem, point)
        model = super().linearise(point._replace(derivative=jacobian), previous)
        free = self.problem.free(point.y, model.gradient)
        tags = self.problem.tags if free is None and self.seeks_zero else ()
        matrix = jacobian if free is None else jnp.where(free[None], jacobian, 0)
        system = System(lx.MatrixLinearOperator(matrix, tags), self.solver, {})
        step, code, _ = solve(system.factorised(), -point.value)
        # A solver that truncates or fails must not pass a short step off as the error.
        usable = (code == SUCCESS) & (
            self.predict(model, step)[0] >= 0.9 * model.decrement
        )
        return model._replace(newton=lax.select(usable, step, model.newton))


class _Square(NamedTuple):
    jacobian: Float[Array, "n n"]
    residual: Vector | None
    factors: Factors | None


class ByLU(Modeller):
    """A square dense Jacobian, whose factors can serve several steps."""

    reused: bool = eqx.field(static=True)

    def linearise(self, point: Point, previous: Model | None) -> Model:
        return self._with(point, previous, _jacobian_at(self.problem, point))

    def reuse(self, point: Point, previous: Model) -> Model:
        return self._with(
            point, previous, previous.data.jacobian, previous.data.factors
        )

    def _with(
        self,
        point: Point,
        previous: Model | None,
        jacobian: Float[Array, "n n"],
        factors: Factors | None = None,
    ) -> Model:
        level, sizes = self.level(point), jnp.abs(jacobian)
        fresh = factors is None or previous is None
        factors = factors or plain_lu(lax.stop_gradient(jacobian))
        kept = (point.value, factors) if self.reused else (None, None)
        return self.build(
            point,
            previous,
            level,
            (sizes * self.problem.spacing(point.y)[None]).sum(1),
            vecmat(unit_residual(point, level), jacobian),
            sizes.sum(0) if fresh else previous.lengths,  # pyright: ignore[reportOptionalMemberAccess]
            newton=-solve_factorised(
                lx.MatrixLinearOperator(jacobian), factors, point.value
            ),
            decrement=jnp.ones_like(level),
            data=_Square(jacobian, *kept),
        )

    def image(self, model: Model, step: Vector) -> Vector:
        return matvec(model.data.jacobian, step)


class BySecant(ByLU):
    """Broyden's rank-one update in place of a new Jacobian."""

    def reuse(self, point: Point, previous: Model) -> Model:
        jacobian, residual, _ = previous.data
        step, unit = point.y - previous.y, previous.scale / previous.level
        miss = point.value - residual - matvec(jacobian, step)
        weights = divide(unit * step, dot(unit * step, unit * step)) * unit
        return self._with(point, previous, jacobian + miss[:, None] * weights[None])
