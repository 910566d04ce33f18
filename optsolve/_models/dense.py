"""Models that hold a dense Jacobian."""

from functools import partial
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
from optsolve._linear.lu import plain_lu, single_use
from optsolve._linear.primitive import solve
from optsolve._linear.qr import rank_tolerance
from optsolve._linear.system import System
from optsolve._linear.vectors import (
    Scalar,
    Vector,
    divide,
    dot,
    epsilon,
    mask,
    matvec,
    normaliser,
    tiny,
    vecmat,
)
from optsolve._models.model import Linearisation, Model, unit_residual, without_zeros
from optsolve._problem.problem import Point, Problem
from optsolve._solution import SUCCESS

# A step that achieves less of the Gauss-Newton decrease was truncated by its solver.
_WHOLE_STEP = 0.9


def _jacobian_at(problem: Problem, point: Point) -> Float[Array, "m n"]:
    if point.derivative is None:
        return once(problem.with_jacobian(point.y)[1].T).T
    return point.derivative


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
    rows: Float[Array, "n n+1"]  # `J = Q R diag(units)`, beside `z = Q^T r / |r|`
    units: Vector


class QRModel(Model):
    """Any dense Jacobian. Factorising `[J r]` avoids the normal equations."""

    def _substitute(
        self, upper: Array, vector: Array, transposed: bool = False
    ) -> Array:
        return self.solve(upper, TriangularFactors(upper), vector, transposed)

    def _newton(
        self, rows: Array, units: Vector, merit: Scalar
    ) -> tuple[Vector, Scalar]:
        """The step `-R^-1 z |r|`, which lowers `|r|^2` by a share `|z|^2`."""
        upper = kernels.with_nonzero_diagonal(rows[:, :-1], epsilon(rows.dtype))
        rotated = rows[:, -1]
        return self._substitute(upper, rotated) * (-merit / units), dot(
            rotated, rotated
        )

    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        columns, merit = _jacobian_at(self.problem, point).T, self.merit(point)
        residual, sizes = unit_residual(point, merit), jnp.abs(columns)
        sums = sizes.sum(1)
        inverse_units = normaliser(sums)
        units, columns = 1 / inverse_units, columns * inverse_units[:, None]
        gradient = None
        if self.problem.box is not None:
            gradient = matvec(columns, residual) * units
            columns = mask(self.problem.box.free(point.y, gradient)[:, None], columns)
        rows = _factor_rows(once(jnp.concatenate([columns, residual[None]])))
        upper = rows[:, :-1]
        here = Linearisation(
            point.y,
            merit,
            *self._newton(rows, units, merit),
            finite=jnp.asarray(True),
            solved=jnp.asarray(False),
            data=_Triangle(rows, units),
            gradient=vecmat(rows[:, -1], upper) * units
            if gradient is None
            else gradient,
            lengths=jnp.sqrt(jnp.square(lax.stop_gradient(upper)).sum(0)) * units,
            constant=sums.sum() == 0,
        )
        return self.summarise(here, point.value, lambda v: vecmat(v, sizes))

    def image(self, here: Linearisation, step: Vector) -> Vector:
        return matvec(here.data.rows[:, :-1], here.data.units * step)

    def damped(
        self, here: Linearisation, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        # Least squares on `R` stacked over `sqrt(damping) I`: Moré (1978), section 3.
        rows, units = here.data
        n = len(rows)
        top = rows.T * jnp.pad(units / scale, (0, 1), constant_values=1)[:, None]
        bottom = jnp.sqrt(damping) * jnp.eye(n + 1, n, dtype=rows.dtype)
        rows = kernels.triangularise(once(jnp.concatenate([top, bottom], axis=1)), n)
        step = self._substitute(rows[:, :n], rows[:, n])
        turned = self._substitute(rows[:, :n], step, transposed=True)
        return step * (-here.merit / scale), dot(turned, turned) / dot(step, step)

    def along_kink(self, here: Linearisation, beyond: Linearisation) -> Linearisation:
        """Any mixture of the gradients on the two sides of a kink is a gradient there.

        The mixture with the least decrement gives a step that stays on the kink, and is
        zero at a minimum (Wolfe, 1975). A gradient is `R^T z`, so we mix in `z`.
        """
        rows, units = here.data
        upper, rotated = rows[:, :-1], rows[:, -1]
        independent = kernels.diagonal(upper) != 0
        jump = mask(independent, (beyond.gradient - here.gradient) / units)
        solvable = kernels.with_nonzero_diagonal(upper, 1.0)
        turn = mask(independent, self._substitute(solvable, jump, transposed=True))
        share = lax.stop_gradient(
            jnp.clip(divide(-dot(rotated, turn), dot(turn, turn)), 0, 1)
        )
        rows = jnp.concatenate([upper, (rotated + share * turn)[:, None]], axis=1)
        newton, decrement = self._newton(rows, units, here.merit)
        return here._replace(
            newton=newton,
            decrement=decrement,
            gradient=here.gradient + share * jump * units,
            data=_Triangle(rows, units),
        )


class GivenSolverModel(QRModel):
    """Takes the undamped step from the user's direct solver, such as `lineax.SVD`."""

    solver: lx.AbstractLinearSolver

    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        jacobian = _jacobian_at(self.problem, point)
        here = super().linearise(point._replace(derivative=jacobian), previous)
        free = self.problem.free(point.y, here.gradient)
        tags = self.problem.tags if self.problem.seeks_zero else ()
        # Zeroing a held column would break what the tags promise. The whole step is
        # then of use only while no bound holds an unknown.
        masked = free is not None and not tags
        matrix = jnp.where(free[None], jacobian, 0) if masked else jacobian  # pyright: ignore[reportOptionalSubscript]
        system = System(lx.MatrixLinearOperator(matrix, tags), self.solver, {})
        step, code, _ = solve(system.factorised(), -point.value)
        # A solver that truncates or fails must not pass a short step off as the error.
        whole = self.predict(here, step)[0] >= _WHOLE_STEP * here.decrement
        whole &= masked or free is None or free.all()
        return here._replace(
            newton=lax.select((code == SUCCESS) & whole, step, here.newton)
        )


class _Square(NamedTuple):
    # Column after column, as forward mode gives it. As a matrix, XLA would transpose it
    # between branches.
    entries: Float[Array, " n*n"]
    residual: Vector
    factors: Factors | None

    @property
    def jacobian(self) -> Float[Array, "n n"]:
        return self.entries.reshape(2 * self.residual.shape).T


def _multiply_abs(matrix: Float[Array, "n n"], vector: Vector) -> Vector:
    return (jnp.abs(matrix.T) * vector[:, None]).sum(
        0
    )  # fused, so `|matrix|` is not stored


class LUModel(Model):
    """A square dense Jacobian, whose factors may serve several steps."""

    keeps_factors: bool = eqx.field(static=True)

    @property
    def is_square(self) -> bool:
        return True

    def linearise(self, point: Point, previous: Linearisation | None) -> Linearisation:
        return self._with(point, _jacobian_at(self.problem, point))

    def reuse(self, point: Point, previous: Linearisation) -> Linearisation:
        old = previous.data
        here = self._with(point, old.jacobian, old.factors, previous.lengths)
        return here._replace(data=old._replace(residual=point.value))

    def _with(
        self,
        point: Point,
        jacobian: Float[Array, "n n"],
        factors: Factors | None = None,
        lengths: Vector | None = None,
    ) -> Linearisation:
        factorise = (
            plain_lu if self.keeps_factors or self.differentiable else single_use
        )
        factors = factors or factorise(lax.stop_gradient(jacobian))
        merit, size = self.merit(point), jnp.abs(point.value)
        rounding = self.rounding(point.y, partial(_multiply_abs, jacobian))
        vanishing = (rounding < tiny(size.dtype)) & (size > 0)
        here = Linearisation(
            point.y,
            merit,
            newton=once(-self.solve(jacobian, factors, point.value)),
            decrement=jnp.ones_like(merit),
            finite=jnp.isfinite(merit + rounding.sum()),
            solved=(size <= rounding).all(),
            data=_Square(
                jacobian.T.ravel(), point.value, factors if self.keeps_factors else None
            ),
            lengths=lengths,
            underflowing=vanishing.any() & (point.y != 0).any(),
        )
        return self.complete(here) if self.keeps_factors else here

    def complete(self, here: Linearisation) -> Linearisation:
        if here.gradient is not None:
            return here
        jacobian, residual = here.data.jacobian, here.data.residual
        gradient = matvec(
            jacobian.T, unit_residual(Point(here.y, residual, None), here.merit)
        )
        lengths = jnp.abs(jacobian.T).sum(1) if here.lengths is None else here.lengths
        constant = (gradient == 0).all()
        here = here._replace(gradient=gradient, lengths=lengths, constant=constant)
        return self.summarise(here, residual, partial(_multiply_abs, jacobian))

    def image(self, here: Linearisation, step: Vector) -> Vector:
        return matvec(here.data.jacobian, step)


class SecantModel(LUModel):
    """Broyden's rank-one update in place of a new Jacobian."""

    def reuse(self, point: Point, previous: Linearisation) -> Linearisation:
        # The least change that fits the step, with unknowns measured by their effect.
        jacobian, residual = previous.data.jacobian, previous.data.residual
        step = point.y - previous.y
        unit = (
            without_zeros(lax.stop_gradient(jnp.abs(jacobian).sum(0))) / previous.merit
        )
        miss = point.value - residual - matvec(jacobian, step)
        weights = divide(unit * step, dot(unit * step, unit * step)) * unit
        return self._with(point, jacobian + miss[:, None] * weights[None])
