"""A replacement for `jax.scipy.optimize.minimize` and `optimistix.compat.minimize`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from optsolve._api.entry_points import minimise
from optsolve._methods.quasi_newton import BFGS
from optsolve._solution import RESULTS

__all__ = ["OptimizeResults", "minimize"]


class OptimizeResults(NamedTuple):
    """The outcome of `minimize`. Of its fields, `x` and `fun` are differentiable.

    Attributes:
        x: The minimum, or after a failure the best point seen.
        success: Whether it is a minimum.
        status: 0 for success, 1 if `maxiter` was reached, and 3 for any other failure.
        fun: The objective at `x`.
        jac: Its gradient there.
        hess_inv: BFGS's estimate of the inverse Hessian.
        nfev: How many times the objective was evaluated.
        njev: How many times its gradient was.
        nit: How many line searches were completed.
    """

    x: Float[Array, " n"]
    success: Bool[Array, ""]
    status: Int[Array, ""]
    fun: Float[Array, ""]
    jac: Float[Array, " n"]
    hess_inv: Float[Array, "n n"]
    nfev: Int[Array, ""]
    njev: Int[Array, ""]
    nit: Int[Array, ""]


class _Unpacking(eqx.Module):
    """A Module and not a closure, so that a second call does not recompile."""

    fun: Callable[..., Any]

    def __call__(self, x: Array, args: tuple[Any, ...]) -> Any:
        return self.fun(x, *args)


def minimize(
    fun: Callable[..., Any],
    x0: Float[Array, " n"],
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Minimise the scalar `fun(x, *args)` by BFGS. A failure is reported, never raised.

    Args:
        fun: The objective.
        x0: The start, a 1-D array.
        args: A tuple of further arguments for `fun`.
        method: `"BFGS"`, in any case.
        tol: The relative and absolute tolerance on `x`. 1e-5 by default.
        options: `"maxiter"`, the most points to try after the first (by default no
            limit), and `"norm"`, a function that measures the error (`max_norm`).
    """
    if not isinstance(method, str) or method.lower() != "bfgs":
        raise ValueError(
            f'`method` must be "BFGS", but got {method!r}. For others, use `minimise`.'
        )
    if not eqx.is_array(x0) or x0.ndim != 1 or x0.size == 0:
        raise ValueError(
            f"`x0` must be a non-empty 1-D array, but got {eqx.tree_pformat(x0)}. "
            "`optsolve.minimise` takes any pytree."
        )
    if not isinstance(args, tuple):
        raise TypeError(f"`args` must be a tuple, but got {args!r}. Write `(value,)`.")
    options = options or {}
    if unknown := sorted(set(options) - {"maxiter", "norm"}):
        raise ValueError(f'`options` takes "maxiter" and "norm", but has {unknown}.')
    tol, norm = 1e-5 if tol is None else tol, options.get("norm", float("inf"))
    measure: Any = None if norm == float("inf") else norm
    if not (measure is None or callable(norm)):
        raise ValueError(
            '`options["norm"]` must be a function such as `two_norm`, or `inf`, '
            f"but got {norm!r}."
        )
    solution = minimise(
        _Unpacking(fun),
        BFGS(tol, tol, measure),
        x0,
        args,
        max_steps=options.get("maxiter"),
        throw=False,
    )
    out_of_steps = solution.result == RESULTS.nonlinear_max_steps_reached
    run = solution.state.run.unpacked()
    [(here, line, _)] = run.slots
    return OptimizeResults(
        x=solution.value,
        success=solution.success,
        status=jnp.select([solution.success, out_of_steps], [0, 1], 3),
        fun=solution.fun,
        jac=here.gradient,
        hess_inv=line.memory,
        nfev=run.evaluations,
        njev=run.jacobians,
        nit=line.searches,
    )
