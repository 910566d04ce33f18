"""The solution's tangent, from a condition `c(y, params) = 0` that holds there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Bool, Float

from optsolve._batching.control import when
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.any_mode import transpose_only
from optsolve._derivatives.attach import Perturbation
from optsolve._derivatives.plan import Plan
from optsolve._jax.fusion import once
from optsolve._linear.choice import choose_solver, is_iterative
from optsolve._linear.direct import AbstractDirectSolver, DirectState
from optsolve._linear.krylov import function_operator, loosened
from optsolve._linear.lu import LU
from optsolve._linear.primitive import Solved, solve
from optsolve._linear.sparse import SparseMatrix
from optsolve._linear.structured.parts import magnitudes, transposed
from optsolve._linear.system import System, constant
from optsolve._linear.vectors import (
    Flag,
    Vector,
    divide,
    largest,
    mask,
    normaliser,
    probe,
)
from optsolve._problem.problem import Problem, check_dense_size, jacobian_rows
from optsolve._solution import SUCCESS

Map = Callable[[Array], Array]
_DRIFT = 0.2  # a double root gives 1/2
_ENTRY_ROUNDING = 256  # in epsilons: room for a sum of many rounded entries


class Setting(NamedTuple):
    """What the implicit rule knows about one solve."""

    problem: Problem
    plan: Plan
    y: Vector
    value: Float[Array, " m"]
    change: Perturbation  # of the parameters, then of the unknowns that bounds hold
    free: Bool[Array, " n"] | None
    converged: Flag
    throw: bool

    @property
    def params(self) -> list[Array]:
        return self.change.primals[:-1]


def solve_tangent(system: System, rhs: Array, singular: Flag, throw: bool) -> Array:
    """Zero where `singular`, in both directions: the caller reports that.

    So the flag must be computed `once`, or a copy that differs would hide the zero.
    """
    rhs = jnp.where(singular, 0, rhs)
    return jnp.where(singular, 0, solve(system, rhs, tangent=True, throw=throw).value)


def _dense_operator(setting: Setting, condition: Map) -> Any:
    problem, y, free = setting.problem, setting.y, setting.free
    rows = len(y) if setting.plan.on_gradient else problem.outputs
    check_dense_size(
        rows, len(y), "Jacobian", "Give `ImplicitAdjoint` a Krylov `linear_solver`."
    )
    matrix = jacobian_rows(condition, y)[1].T
    if free is not None:
        pins = jnp.diag((~free).astype(y.dtype))
        matrix = jnp.where(free[None], matrix, 0)
        if setting.plan.on_gradient:
            matrix = jnp.where(free[:, None], matrix, pins)
        else:
            matrix = jnp.concatenate([matrix, pins])
    return lx.MatrixLinearOperator(matrix, _tags(setting))


def _tags(setting: Setting) -> Any:
    """Only a solver that the user chose is told of structure, or needs to be."""
    plan, tags = setting.plan, setting.problem.tags
    if plan.solver is None:
        return ()
    definite = {lx.positive_semidefinite_tag}
    if plan.on_gradient:  # the tags of a minimum describe its Hessian, pinned or not
        return definite if setting.problem.seeks_zero else definite | tags
    if isinstance(plan.solver, lx.CG) and not tags:
        return definite
    return tags if setting.free is None else ()


def _sparse_operator(setting: Setting, condition: Map) -> Any:
    problem, y, free = setting.problem, setting.y, setting.free
    if problem.compression is None:
        matrix = problem.sparse_jacobian(y)
    elif setting.plan.on_gradient:
        matrix = problem.compression.of_hessian().evaluate(condition, y)
    else:
        matrix = problem.compression.evaluate(condition, y)
    if free is None:
        return matrix.operator()
    kept = free[matrix.columns]
    kept = kept & free[matrix.rows] if setting.plan.on_gradient else kept
    stacked = matrix.with_values(mask(kept, matrix.values)).above_diagonal(
        (~free).astype(y.dtype)
    )
    if setting.plan.on_gradient:  # the pins go on the diagonal itself
        stacked = SparseMatrix(
            stacked.values, stacked.rows % len(y), stacked.columns, matrix.shape
        )
    return stacked.operator()


def _structured_operator(setting: Setting, condition: Map) -> Any:
    problem = setting.problem
    if problem.compression is None:
        return problem.structured_jacobian(setting.y)
    return problem.compression.banded(condition, setting.y)


def _linearised(setting: Setting, condition: Map, y: Vector) -> Map:
    """Products with the condition's Jacobian at `y`."""
    if setting.plan.on_gradient and not setting.problem.modes.forward:
        pull = jax.vjp(condition, y)[1]  # a Hessian is symmetric
        return lambda v: pull(v)[0]
    return jax.linearize(condition, y)[1]


def _free_operator(
    setting: Setting, condition: Map, backward: bool
) -> tuple[Any, Array]:
    """The operator times a unit that brings it to order one, and that unit."""
    y, free = setting.y, setting.free
    push = _linearised(setting, condition, y)
    if backward:
        (image,) = jax.linear_transpose(push, y)(_probe_like(setting.value))
    else:
        image = push(mask(free, _probe_like(y)))
    unit = normaliser(largest(image))

    def multiply(v: Vector) -> Array:
        image = unit * push(mask(free, v))
        return image if free is None else jnp.where(free, image, v)

    return function_operator(multiply, y, _tags(setting)), unit


def _probe_like(x: Array) -> Array:
    return probe(len(x), x.dtype) + jnp.zeros_like(x)


def _solve_a_probe(system: System, dtype: Any, backward: bool = False) -> Solved:
    """A singular system still solves some right-hand sides, but not a generic one."""
    system = constant(system)
    size = system.operator.in_size() if backward else system.operator.out_size()
    if is_iterative(system.solver):
        tolerance = jnp.asarray(0.01 / size**0.5, dtype)
        solver = loosened(system.solver, tolerance)
        system = System(system.operator, solver, system.options, system.state)
    return solve(system, probe(size, dtype), transposed=backward)


class _Linearisation(NamedTuple):
    """The system of the implicit rule, and what is needed to doubt it.

    At a double root the solver stops a little short, where the Jacobian is tiny but not
    singular. Its inverse there says nothing about the true solution. The sign of this
    is that the Jacobian changes by its own size over the error left in `y`.
    """

    setting: Setting
    system: System
    condition: Map
    as_rhs: Map  # from a value of the condition to a right-hand side of `system`

    def left(self) -> Array:
        """It is rounding error, so two copies compiled apart could be 0 and 1e-16."""
        return once(self.as_rhs(self.condition(self.setting.y)))

    def drift(self, step: Vector, direction: Vector) -> Array:
        """How much `step` changes the Jacobian's product with `direction`."""
        setting = self.setting
        there = setting.problem.project(setting.y + step)
        if setting.problem.modes.forward:
            image = jax.jvp(self.condition, (there,), (direction,))[1]
        else:
            image = _linearised(setting, self.condition, there)(direction)
        return self.as_rhs(image) - self.system.operator.mv(direction)

    def entries_drift(self) -> Flag:
        """The test for a matrix, whose entries make it free of units."""
        operator: Any = self.system.operator
        left = self.left()
        error = solve(self.system, -left).value
        drift = self.drift(error, error)
        scale = magnitudes(transposed(operator), jnp.ones_like(left))
        # A small entry is only known to the rounding of its row's largest, like the
        # slope of a saturated `tanh`. A change of that size is no evidence.
        noise = _ENTRY_ROUNDING * self.setting.problem.epsilon * largest(scale * error)
        row_sizes = magnitudes(operator, jnp.abs(error) + divide(noise, scale))
        turn = solve(self.system, drift).value
        turned = largest(scale * turn) > _DRIFT * largest(scale * error)
        return turned | (jnp.abs(drift) > _DRIFT * row_sizes).any()

    def products_drift(self, amplified: Vector) -> Flag:
        """The test from products alone. `amplified` solves a probe."""
        left = self.left()

        def invert(rhs: Array, _: None) -> tuple[Array, Array]:
            x = mask(self.setting.free, solve(self.system, rhs).value)
            return self.drift(x, x), largest(x)

        def turned() -> Flag:
            error, turn = lax.scan(invert, -left, length=2)[1]
            return turn > _DRIFT * error

        # The test costs two more solves, so first try the worst error that is possible.
        amplified = mask(self.setting.free, amplified)
        worst = self.drift(largest(left) * amplified, amplified)
        return when(~(largest(worst) < _DRIFT / 20), turned, jnp.array(False))

    def is_singular(self, backward: bool) -> Flag:
        system, converged = self.system, self.setting.converged
        if backward:
            return _solve_a_probe(system, self.setting.y.dtype, True).code != SUCCESS
        if (factors := self.setting.plan.factors) is not None:  # as yet untested
            singular = lambda: factors.is_singular(system.operator.as_matrix())
            return scheduled(lambda: singular() | converged & self.entries_drift())
        if isinstance(system.solver, AbstractDirectSolver):
            drifts = scheduled(self.entries_drift)
            return (system.state.code != SUCCESS) | converged & drifts
        amplified, code, _ = _solve_a_probe(system, self.setting.y.dtype)
        drifts = self.entries_drift
        if self.setting.plan.form == "free":
            drifts = lambda: self.products_drift(amplified)
        failed = code != SUCCESS  # and then so would the test's own solves, slowly
        return scheduled(lambda: when(converged & ~failed, drifts, failed))


def by_condition(
    setting: Setting, condition: Callable[..., Array]
) -> tuple[Vector, Flag]:
    """The free unknowns' tangent, and whether it is undefined."""
    problem, plan, y, free = setting.problem, setting.plan, setting.y, setting.free
    at_params = lambda y: condition(*setting.params, y)
    backward = plan.form == "free" and not plan.on_gradient and transpose_only(problem)
    unit = None
    if plan.form == "free":
        operator, unit = _free_operator(setting, at_params, backward)
    elif plan.form == "dense":
        operator = _dense_operator(setting, at_params)
    elif plan.form == "structured":
        operator = _structured_operator(setting, at_params)
    else:
        operator = _sparse_operator(setting, at_params)

    def as_rhs(x: Array) -> Array:
        x = x if unit is None else unit * x
        if free is None:
            return x
        return mask(free, x) if plan.on_gradient else jnp.pad(x, (0, len(y)))

    solver = choose_solver(operator, plan.solver)
    options = problem.krylov_options(y) if plan.form == "free" else {}
    if plan.factors is None:
        system = System(operator, solver, options).factorised()
    else:
        system = System(
            operator, LU(), {}, DirectState.of(operator, constant(plan.factors))
        )
    driving = as_rhs(-setting.change.push(condition))
    singular = jnp.asarray(operator.out_size() < len(y) and not plan.pseudoinverse)
    if not plan.pseudoinverse:
        linearisation = _Linearisation(setting, system, at_params, as_rhs)
        singular |= once(linearisation.is_singular(backward))
    return solve_tangent(system, driving, singular, setting.throw), singular
