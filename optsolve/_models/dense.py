"""Models that hold a dense Jacobian."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Float

from optsolve._batching.control import select, when
from optsolve._jax.fusion import once
from optsolve._linear import kernels
from optsolve._linear.direct import TriangularFactors
from optsolve._linear.lu import LUFactors
from optsolve._linear.primitive import solve
from optsolve._linear.qr import rank_tolerance
from optsolve._linear.system import System
from optsolve._linear.vectors import (
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    epsilon,
    mask,
    matvec,
    norm,
    normaliser,
    vecmat,
)
from optsolve._models.model import (
    UNIMPORTANT,
    Derivative,
    Local,
    Quadratic,
    finite_or_worst,
    unit_residual,
    without_zeros,
)
from optsolve._models.reusable import Linearised, Reusable
from optsolve._problem.problem import Evaluation, Problem
from optsolve._solution import SUCCESS

# A step that achieves less of the Gauss-Newton decrease was truncated by its solver.
_WHOLE_STEP = 0.9

Rows = Float[Array, "n n+1"]


def _jacobian_in(problem: Problem, seen: Evaluation) -> Float[Array, "m n"]:
    if seen.jacobian is None:
        return once(problem.with_jacobian(seen.y)[1].T).T
    return seen.jacobian


def _factor_rows(columns: Float[Array, "n+1 m"], negligible: float) -> Rows:
    """`[R z]` for `[J r]`. A column that depends on the others gets a row of zeros."""
    n = len(columns) - 1
    rows = kernels.triangularise(columns, n, negligible)
    if n <= kernels.SMALL:
        return rows
    # LAPACK does not set dependent columns aside, so redo its small factor.
    deficient = (jnp.abs(jnp.diagonal(rows)) <= negligible).any()
    redo = lambda: kernels.gram_schmidt(rows.T, n, negligible)[1]
    return when(deficient, redo, rows)


class Triangle(NamedTuple):
    rows: Rows  # `J = Q R diag(units)`, beside `z = Q^T r / |r|`
    units: Vector


class QRModel(Quadratic):
    """Any dense Jacobian. Factorising `[J r]` avoids the normal equations."""

    @property
    def derivative(self) -> Derivative:
        return "jacobian"

    def _free_rows(self, here: Local) -> Rows:
        """The factor without the columns that a bound holds."""
        free, rows = self.problem.free(here.y, here.gradient), here.data.rows
        if free is None:
            return rows
        return mask(jnp.pad(free, (0, 1), constant_values=True)[None], rows)

    def at(self, seen: Evaluation) -> Local:
        problem, merit = self.problem, norm(seen.value)
        columns = _jacobian_in(problem, seen).T
        sums = jnp.abs(columns).sum(1)
        columns, units = columns * normaliser(sums)[:, None], 1 / normaliser(sums)
        columns = jnp.concatenate([columns, unit_residual(seen, merit)[None]])
        negligible = rank_tolerance(problem.outputs, units.dtype) / problem.outputs**0.5
        rows = _factor_rows(once(columns), negligible)
        here = Local(
            seen.y,
            finite_or_worst(merit, seen.y, sums),
            gradient=vecmat(rows[:, -1], rows[:, :-1]) * units,
            lengths=jnp.sqrt(jnp.square(lax.stop_gradient(rows[:, :-1])).sum(0))
            * units,
            data=Triangle(rows, units),
        )
        if problem.box is not None:
            rows = _factor_rows(self._free_rows(here).T, negligible)
        # The step `-R^-1 z |r|` lowers `|r|^2` by a share `|z|^2`.
        upper = kernels.with_nonzero_diagonal(rows[:, :-1], epsilon(rows.dtype))
        step = self.solve(upper, TriangularFactors(upper), rows[:, -1])
        decrement = dot(rows[:, -1], rows[:, -1])
        return here._replace(newton=step * (-merit / units), decrement=decrement)

    def factor_columns(self, here: Local) -> Float[Array, "n n"] | None:
        exact = self.problem.given_jacobian is None
        return here.data.rows[:, :-1].T * here.data.units[:, None] if exact else None

    def image(self, here: Local, step: Vector) -> Vector:
        return matvec(here.data.rows[:, :-1], here.data.units * step)

    def step_against(self, here: Local, gradient: Vector) -> Vector:
        rows, units = here.data
        upper = kernels.with_nonzero_diagonal(rows[:, :-1], epsilon(rows.dtype))
        factors = TriangularFactors(upper)
        half = factors.solve(gradient / units, transposed=True)
        return factors.solve(half) * (-here.merit / units)

    def damped(
        self, here: Local, scale: Vector, damping: Scalar
    ) -> tuple[Vector, Scalar]:
        ratios = jnp.pad(here.data.units / scale, (0, 1), constant_values=1)
        step, rate = kernels.ridge(self._free_rows(here).T * ratios[:, None], damping)
        return step * (-here.merit / scale), rate

    def within_bounds(self, here: Local, variance: Any = None) -> tuple[Vector, Scalar]:
        """Damped by a penalty that is unimportant anywhere within the bounds."""
        if (box := self.problem.box) is None:
            return super().within_bounds(here)
        variance = (
            self.in_errors(jnp.ones_like(here.merit)) ** -2
            if variance is None
            else variance
        )
        free = self.problem.epsilon**0.75 * without_zeros(here.lengths)
        scale = jnp.maximum(here.merit / box.widths, free)
        step = self.damped(here, scale, variance * UNIMPORTANT**2 / (4 * len(scale)))[0]
        found = step, self.predict(here, step)[0]
        return select(all_finite(found[1]), found, (here.newton, here.decrement))


class GivenSolverModel(QRModel):
    """Takes the undamped step from the user's direct solver, such as `lineax.SVD`."""

    solver: lx.AbstractLinearSolver

    def at(self, seen: Evaluation) -> Local:
        jacobian = _jacobian_in(self.problem, seen)
        here = super().at(seen._replace(jacobian=jacobian))
        free = self.problem.free(seen.y, here.gradient)
        tags = self.problem.tags if self.problem.seeks_zero else ()
        # Zeroing a held column would break what the tags promise. The whole step is
        # then of use only while no bound holds an unknown.
        masked = free is not None and not tags
        matrix = jnp.where(free[None], jacobian, 0) if masked else jacobian  # pyright: ignore[reportOptionalSubscript]
        system = System(lx.MatrixLinearOperator(matrix, tags), self.solver, {})
        step, code, _ = solve(system.factorised(), -seen.value)
        # A solver that truncates or fails must not pass a short step off as the error.
        whole = self.predict(here, step)[0] >= _WHOLE_STEP * here.decrement
        whole &= masked or free is None or free.all()
        newton = lax.select((code == SUCCESS) & whole, step, here.newton)
        return here._replace(newton=newton)


class LUModel(Reusable):
    """A square dense Jacobian."""

    @property
    def derivative(self) -> Derivative:
        return None if self.reuse_below else "jacobian"

    def factorised(self, seen: Evaluation, jacobian: Array) -> Linearised:
        factors = LUFactors.of(lax.stop_gradient(jacobian))
        # By columns, as forward mode gives it. A matrix would be transposed by XLA
        # between branches.
        return Linearised(seen.value, jacobian.T.ravel(), factors)

    def linearised(self, seen: Evaluation) -> Linearised:
        return self.factorised(seen, _jacobian_in(self.problem, seen))

    def exact_factors(self, here: Local) -> LUFactors | None:
        approximate = self.reuse_below or self.problem.given_jacobian is not None
        return None if approximate else here.data.factors

    def matrix(self, data: Linearised) -> Float[Array, "n n"]:
        return data.jacobian.reshape(2 * data.residual.shape).T

    def solved(self, y: Vector, data: Linearised) -> Local:
        newton = once(-self.solve(self.matrix(data), data.factors, data.residual))
        merit = finite_or_worst(norm(data.residual), y, data.factors.sizes)
        return Local(y, merit, newton=newton, data=data)

    def complete(self, here: Local) -> Local:
        columns = self.matrix(here.data).T
        unit = here.data.residual * divide(1, here.merit)
        lengths = jnp.abs(lax.stop_gradient(columns)).sum(1)
        return here._replace(gradient=matvec(columns, unit), lengths=lengths)

    def image(self, here: Local, step: Vector) -> Vector:
        return matvec(self.matrix(here.data), step)


class SecantModel(LUModel):
    """Broyden's rank-one update in place of a new Jacobian."""

    def reused(self, seen: Evaluation, last: Local) -> Linearised:
        # The least change that fits the step, with unknowns measured by their effect.
        jacobian, step = self.matrix(last.data), seen.y - last.y
        unit = without_zeros(self.complete(last).lengths) / last.merit
        miss = seen.value - last.data.residual - matvec(jacobian, step)
        weights = divide(unit * step, dot(unit * step, unit * step)) * unit
        return self.factorised(seen, jacobian + miss[:, None] * weights[None])
