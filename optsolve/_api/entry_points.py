"""`root_find`, `fixed_point`, `least_squares` and `minimise`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from optsolve._api import arguments
from optsolve._api.arrays import as_arrays
from optsolve._api.compilation import (
    Staged,
    arrays_of,
    compiled,
    python_contents,
    with_stand_in,
)
from optsolve._api.constraints import Constraint, checked_constraints
from optsolve._api.failure import raise_on_failure, what_is_left
from optsolve._api.flatten import Statement, call_all, has_only_fn, settled, staged_fn
from optsolve._api.multistart import with_checked_starts
from optsolve._api.solve import ENTRY_POINTS, Settings, solve
from optsolve._api.unknowns import split_unknowns
from optsolve._derivatives.adjoints import ImplicitAdjoint, RecursiveCheckpointAdjoint
from optsolve._driver.reporting import announcing
from optsolve._methods.external import External
from optsolve._methods.method import Solver
from optsolve._problem.optimality import Kind
from optsolve._solution import Solution

Fn = Callable[[Any, Any], Any]
Adjoint = ImplicitAdjoint | RecursiveCheckpointAdjoint


def prepare(
    kind: Kind,
    fn: Fn,
    solver: Solver,
    y0: PyTree,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    bounds: Any = None,
    jacobian: Any = "auto",
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: Adjoint = ImplicitAdjoint(),
    throw: bool = True,
    tags: Any = frozenset(),
    history: bool = False,
    progress: bool = False,
    loss: str = "linear",
    f_scale: ArrayLike = 1.0,
    constraints: Sequence[Constraint] | Constraint = (),
) -> tuple[Statement, Settings]:
    """Check everything that can be checked without tracing."""
    arguments.check_function(fn)
    arguments.check_solver(solver, ENTRY_POINTS[kind])
    arguments.check_adjoint(adjoint)
    arguments.check_loss(loss, f_scale)
    unrolled = isinstance(adjoint, RecursiveCheckpointAdjoint)
    bounded_by = "`history=True`" if history else "This `adjoint`" if unrolled else None
    max_steps = arguments.checked_max_steps(max_steps, bounded_by)
    merged = arguments.merge_options(options, bounds, jacobian, solver)
    unknowns, others = split_unknowns(y0)
    scale = f_scale if eqx.is_array(f_scale) else np.asarray(f_scale, float)
    statement = Statement(
        fn=fn,
        unknowns=unknowns,
        others=others,
        args=as_arrays(args, "`args`"),
        bounds=arguments.checked_bounds(merged.bounds, unknowns, merged.bounds_name),
        jacobian=merged.jacobian,
        preconditioner=merged.preconditioner,
        f_scale=None if loss == "linear" else scale,
        kind=kind,
        has_aux=bool(has_aux),
        loss=loss,
        tags=frozenset(tags if isinstance(tags, Iterable) else [tags]),
        constraints=checked_constraints(constraints),
    )
    solver = with_checked_starts(solver, unknowns, statement.bounds)
    flags = bool(throw), bool(history), bool(progress)
    # An `External` solver runs as Python, and so sees any change by itself.
    static = max_steps, *flags, python_contents((solver, adjoint), External)
    return statement, Settings(solver, adjoint, merged.resume, *static)


@partial(compiled, uses=call_all, in_parts=True)
def _compiled(statement: Statement, settings: Settings) -> tuple[Solution, Any]:
    solution = solve(statement, settings)
    entry = ENTRY_POINTS[statement.kind]
    return solution, what_is_left(solution, entry) if settings.throw else None


def can_stage(statement: Statement, settings: Settings) -> bool:
    """Whether a trace of `fn` will do. An `External` solver needs `args` whole."""
    is_external = lambda x: isinstance(x, External)
    parts = jax.tree.leaves(settings.solver, is_external)
    return has_only_fn(statement) and not any(map(is_external, parts))


def _run(kind: Kind, **arguments: Any) -> Solution:
    statement, settings = prepare(kind, **arguments)

    def run(fn: Staged) -> tuple[Solution, Any]:
        given = dataclasses.replace(statement, fn=fn, args=arrays_of(statement.args))
        return _compiled.staged(given, settings)

    with announcing(settings.progress):
        statement = settled(statement)
        solution, left = with_stand_in(
            lambda: staged_fn(statement) if can_stage(statement, settings) else None,
            run,
            partial(_compiled, statement, settings),
        )
    # Outside the `jit`, so that an eager call raises an ordinary exception.
    if settings.throw:
        raise_on_failure(solution, ENTRY_POINTS[kind], left)
    return solution


def root_find(
    fn: Fn,
    solver: Solver,
    y0: PyTree,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    jacobian: Any = "auto",
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: Adjoint = ImplicitAdjoint(),
    throw: bool = True,
    tags: frozenset[object] = frozenset(),
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Find `y` such that `fn(y, args) = 0`.

    Args:
        fn: `fn(y, args)`, from pytrees to a pytree. It may close over traced values.
        solver: `Auto()`, a root finder, a least-squares solver or a minimiser.
        y0: The start. Its floating and complex leaves are the unknowns, as are integers
            in plain containers. Other leaves ride along unchanged.
        args: Anything else that `fn` needs.
        options: `"lower"` and `"upper"` mean `bounds`; `"jac"` and `"autodiff_mode"`
            mean `jacobian`. `"preconditioner"` is for a Krylov solver: an operator, or
            a function of `(y, args)` that returns one. `"resume"` takes an earlier
            solution's `state`, and continues for up to `max_steps` more steps.
        bounds: `(lower, upper)`, each a scalar, `None` or a pytree like `y0`. `fn` is
            never evaluated outside them. `lower == upper` freezes an unknown.
            A dict may leave out the unknowns that have no bound.
        jacobian: `"auto"`, `"fwd"`, `"bwd"`, `Sparse()`, or a function of `(y, args)`
            that returns a matrix or a Lineax operator.
        has_aux: Whether `fn` returns a pair `(output, aux)`.
        max_steps: The most points to try after the first, or `None` for no limit.
        adjoint: How the solve is differentiated.
        throw: Whether a failure raises an error. If not, read `result` or `success`.
        tags: Lineax tags for the Jacobian, passed to a linear solver that you choose.
        history: Record the objective and the step size at each step.
        progress: Show a tqdm bar.
    """
    return _run("root", **locals())


def fixed_point(
    fn: Fn,
    solver: Solver,
    y0: PyTree,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    jacobian: Any = "auto",
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: Adjoint = ImplicitAdjoint(),
    throw: bool = True,
    tags: frozenset[object] = frozenset(),
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Find `y` such that `fn(y, args) = y`. The arguments are those of `root_find`."""
    return _run("fixed_point", **locals())


def least_squares(
    fn: Fn,
    solver: Solver,
    y0: PyTree,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    jacobian: Any = "auto",
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: Adjoint = ImplicitAdjoint(),
    throw: bool = True,
    tags: frozenset[object] = frozenset(),
    history: bool = False,
    progress: bool = False,
    loss: str = "linear",
    f_scale: ArrayLike = 1.0,
    constraints: Sequence[Constraint] | Constraint = (),
) -> Solution:
    """Minimise the sum of squares of `fn(y, args)`.

    The arguments are those of `root_find`, and:

    Args:
        loss: `"linear"`, `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`, as SciPy
            defines them.
        f_scale: The size of residual at which a robust loss starts to flatten.
        constraints: As for `minimise`.
    """
    return _run("least_squares", **locals())


def minimise(
    fn: Fn,
    solver: Solver,
    y0: PyTree,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    jacobian: Any = "auto",
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: Adjoint = ImplicitAdjoint(),
    throw: bool = True,
    tags: frozenset[object] = frozenset(),
    history: bool = False,
    progress: bool = False,
    constraints: Sequence[Constraint] | Constraint = (),
) -> Solution:
    """Minimise the scalar `fn(y, args)`.

    The arguments are those of `root_find`, and:

    Args:
        constraints: A `Constraint`, or a list of them, for `SQP` or `Auto`. The
            solution's `multipliers` have an entry for each.
    """
    return _run("minimum", **locals())
