"""The implicit JVP. Reverse mode and higher orders follow from it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from optsolve._batching.containment import invalidate, link
from optsolve._batching.errors import refuse_on_use
from optsolve._derivatives.any_mode import FirstOrderOnlyError, any_mode
from optsolve._derivatives.attach import Perturbation, Rule
from optsolve._derivatives.fit_tangent import by_residual
from optsolve._derivatives.plan import Plan
from optsolve._derivatives.tangent import Setting, by_condition
from optsolve._jax.closure import split_arrays
from optsolve._linear.vectors import Flag, Vector, mask
from optsolve._problem.optimality import LeastSquares
from optsolve._problem.problem import Problem

_SINGULAR = (
    "The derivative of this solve is undefined: the Jacobian at the solution is "
    "singular, or the solution is on a kink of `fn`, or an iterative solver could not "
    "invert the Jacobian. If the equations conserve a quantity, replace one of them by "
    "that conservation law. If a parameter has no effect, freeze it with `bounds`. If "
    "there are more unknowns than equations, add a penalty that picks one solution. "
    "`ImplicitAdjoint(linear_solver=lineax.SVD())` gives a pseudoinverse, and "
    "`throw=False` gives NaN instead of this error."
)


def _active_set(
    problem: Problem, y: Vector, condition: Callable[[], Vector], bounds: Perturbation
) -> tuple[Bool[Array, " n"] | None, Vector | None]:
    """Which unknowns are free, and the tangent that bounds give the others."""
    active = problem.optimality.active(y, lambda: lax.stop_gradient(condition()))
    if active is None:
        return None, None
    at_lower, at_upper = active
    follow = lambda lower, upper: jnp.where(at_lower, lower, mask(at_upper, upper))
    return ~(at_lower | at_upper), bounds.push(follow) if bounds.tangents else None


def _solution_tangent(
    setting: Setting,
    residual: Callable[..., Array],
    condition: Callable[..., Array],
    at_kink: Flag,
) -> Vector:
    problem, plan, change = setting.problem, setting.plan, setting.change
    by_default = plan.form == "dense" and plan.solver is None
    try:
        if problem.kind == "least_squares" and by_default:
            dy, singular = by_residual(setting, residual)
        else:
            dy, singular = by_condition(setting, condition)
    except FirstOrderOnlyError as error:
        if problem.kind != "minimum":
            raise
        # The value of a minimum can still be differentiated.
        return refuse_on_use(link(change.tangents, setting.y), str(error))
    if setting.free is not None:
        dy = jnp.where(setting.free, dy, change.tangents[-1] if change.live[-1] else 0)
    singular |= at_kink
    if not setting.throw:
        return invalidate(dy, singular, change.tangents)
    # A failed solve raises its own error, which says more.
    return invalidate(dy, singular & setting.converged, change.tangents, _SINGULAR)


def _solution_change(
    setting: Setting, bounds: Perturbation, at_kink: Flag
) -> tuple[Vector | None, Perturbation]:
    """The tangent of `y`, or `None` for zero; and the change that drives it. `setting`
    has the parameters' change, and knows nothing yet of which unknowns are free."""
    problem, plan, y, params = setting.problem, setting.plan, setting.y, setting.change
    flat = any_mode(problem, params.live, plan.form == "dense", extras=False)
    residual = lambda *xs: flat(*xs)[0]
    # A root that is solved for through normal equations is a least-squares solution.
    optimality = problem.optimality
    if plan.on_gradient and problem.seeks_zero:
        optimality = LeastSquares(problem.box)
    condition = lambda *xs: optimality.condition(partial(residual, *xs[:-1]), xs[-1])
    free, held = _active_set(problem, y, lambda: condition(*params.primals, y), bounds)
    driven = params.plus(y, held)
    if not driven.tangents:
        return None, driven
    setting = setting._replace(change=driven, free=free)
    return _solution_tangent(setting, residual, condition, at_kink), driven


def _tangents(
    rebuild: Callable[[list[Any]], tuple[Problem, Plan, Flag]],
    throw: bool,
    change: Perturbation,
    outputs: list[Array],
    converged: Flag,
) -> list[Array]:
    problem, plan, at_kink = rebuild(change.primals)
    y, count = outputs[0], len(problem.function.params)
    params = change.part(0, count)
    dy, driven = _solution_change(
        Setting(problem, plan, y, outputs[1], params, None, converged, throw),
        change.part(count, count + 2 * (problem.box is not None)),
        at_kink,
    )
    if dy is None:
        return [jnp.zeros_like(x) for x in outputs]
    everything = any_mode(problem, params.live, plan.form == "dense", extras=True)
    if problem.kind != "minimum":
        return [dy, *params.plus(y, dy).push(everything)]
    # The envelope theorem: moving the free unknowns does not change a minimum's value.
    d_value, *d_aux = driven.push(everything)
    if d_aux:
        d_aux = params.plus(y, dy).push(everything)[1:]
    return [dy, d_value, *d_aux]


def implicit_rule(
    problem: Problem, plan: Plan, at_kink: Flag, throw: bool
) -> tuple[Rule, list[Array]]:
    """The rule, and the inputs that it is a rule in: parameters first, then bounds."""
    inputs, rebuild = split_arrays((problem, plan, at_kink))
    return partial(_tangents, rebuild, throw), inputs
