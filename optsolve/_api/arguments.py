"""Checking the arguments of an entry point, before anything is traced."""

import difflib
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from optsolve._api.unknowns import refuse_a_pair_for_each, spread_over, with_every_key
from optsolve._derivatives.adjoints import ImplicitAdjoint, RecursiveCheckpointAdjoint
from optsolve._jax.closure import is_tracer
from optsolve._methods.bracketing import BracketMethod
from optsolve._methods.method import Solver
from optsolve._problem.compression import Sparse
from optsolve._problem.layout import is_complex
from optsolve._problem.losses import LOSSES

_OPTIONS = ("lower", "upper", "jac", "autodiff_mode", "preconditioner", "resume")


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` takes this many positional arguments, as far as we see."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def check_function(fn: Any, name: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"`{name}` must be a function of `(y, args)`, but got {fn!r}.")
    if not accepts(fn, 2):
        raise TypeError(
            f"`{name}` must take two arguments, `(y, args)`, but its signature is "
            f"`{inspect.signature(fn)}`. Put any extra inputs together in `args`."
        )


def check_solver(solver: Any, entry: str) -> None:
    if isinstance(solver, Solver):
        return
    if isinstance(solver, type) and issubclass(solver, Solver):
        fix = f"Call it: `{solver.__name__}()`."
    elif type(solver).__module__.startswith("optimistix"):
        fix = f"That one is Optimistix's; use `optsolve.{type(solver).__name__}`."
    else:
        fix = f"Unlike SciPy's, the order is `{entry}(fn, solver, y0, args)`."
    raise TypeError(
        "`solver` must be an optsolve solver such as `optsolve.Auto()`, but got "
        f"{eqx.tree_pformat(solver, width=200)}. {fix}"
    )


def check_adjoint(adjoint: Any) -> None:
    if not isinstance(adjoint, ImplicitAdjoint | RecursiveCheckpointAdjoint):
        raise TypeError(
            "`adjoint` must be `optsolve.ImplicitAdjoint()` or "
            f"`optsolve.RecursiveCheckpointAdjoint()`, but got {adjoint!r}."
        )


def checked_max_steps(max_steps: Any, needed_by: str | None) -> int | None:
    if max_steps is None:
        if needed_by:
            raise ValueError(
                f"{needed_by} needs a whole number for `max_steps`, not `None`."
            )
        return None
    try:
        steps = operator.index(max_steps)
    except TypeError as error:
        raise TypeError(
            f"`max_steps` must be a Python integer or `None`, but got {max_steps!r}."
        ) from error
    if steps < 0:
        raise ValueError(f"`max_steps` must not be negative, but got {steps}.")
    return min(steps, 2**31 - 2)


def check_loss(loss: Any, f_scale: Any) -> None:
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"`loss` must be one of {list(LOSSES)}, but got {loss!r}.")
    if not is_tracer(f_scale) and not np.all(np.asarray(f_scale) > 0):
        raise ValueError(f"`f_scale` must be positive, but got {f_scale}.")


class Options(NamedTuple):
    bounds: Any
    jacobian: Any
    preconditioner: Any
    resume: Any
    bounds_name: str  # as the user wrote it


def _ordered(ends: tuple[Any, Any]) -> tuple[Any, Any]:
    """The ends of a bracket may come in either order."""
    if not all(map(eqx.is_array_like, ends)):
        return ends
    xp = jnp if any(map(is_tracer, ends)) else np
    return xp.minimum(*ends), xp.maximum(*ends)


def merge_options(options: Any, bounds: Any, jacobian: Any, solver: Any) -> Options:
    """Fold `options` into the arguments that mean the same."""
    options = {} if options is None else options
    if not isinstance(options, dict):
        raise TypeError(
            f"`options` must be a dict or `None`, but got {options!r}. Inputs for "
            "`fn` go together in `args`."
        )
    if options.get("y0_simplex") is False:  # Optimistix's default, spelt out
        options = {name: x for name, x in options.items() if name != "y0_simplex"}
    for name in options:
        if name not in _OPTIONS:
            close = difflib.get_close_matches(str(name), _OPTIONS, 1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise ValueError(
                f"`options` has the unknown key {name!r}. {hint}The options are "
                f"{list(_OPTIONS)}; tolerances are arguments of the solver."
            )
    written = {"bounds": "`bounds`", "jacobian": "`jacobian`"}
    if "lower" in options or "upper" in options:
        if bounds is not None:
            raise ValueError(
                "Bounds are in both `bounds` and `options`. Give them once."
            )
        bounds = options.get("lower"), options.get("upper")
        bounds = _ordered(bounds) if isinstance(solver, BracketMethod) else bounds
        written["bounds"] = '`options["lower"]` and `options["upper"]`'
    for name in ("jac", "autodiff_mode"):
        if name in options:
            if not (isinstance(jacobian, str) and jacobian == "auto"):
                raise ValueError(
                    f"`options[{name!r}]` and `jacobian` mean the same. Give one."
                )
            jacobian, written["jacobian"] = options[name], f'`options["{name}"]`'
    known = (
        jacobian in ("auto", "fwd", "bwd")
        if isinstance(jacobian, str)
        else callable(jacobian)
    )
    if isinstance(jacobian, type) or not (known or isinstance(jacobian, Sparse)):
        raise ValueError(
            f'{written["jacobian"]} must be "auto", "fwd", "bwd", `optsolve.Sparse()` '
            f"or a function `(y, args) -> matrix`, but got {jacobian!r}."
        )
    preconditioner = options.get("preconditioner")
    for name, given in [("jacobian", jacobian), ("preconditioner", preconditioner)]:
        if callable(given):
            check_function(given, name)
    return Options(
        bounds, jacobian, preconditioner, options.get("resume"), written["bounds"]
    )


class Bounds(eqx.Module):
    lower: PyTree
    upper: PyTree
    may_freeze: bool = eqx.field(static=True)


def checked_bounds(
    bounds: Any, unknowns: PyTree, name: str = "`bounds`"
) -> Bounds | None:
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            f"`bounds` must be a pair `(lower, upper)`, but got {bounds!r}. Unlike in "
            "SciPy's `minimize`, it is not one pair for each unknown."
        )
    if bounds[0] is None and bounds[1] is None:
        return None
    refuse_a_pair_for_each(bounds, unknowns)
    lower, upper = (with_every_key(bound, unknowns) for bound in bounds)
    lower = spread_over(lower, unknowns, -np.inf, f"The lower bound in {name}")
    upper = spread_over(upper, unknowns, np.inf, f"The upper bound in {name}")
    may_freeze = False
    for (path, x), low, high in zip(
        jax.tree.leaves_with_path(unknowns),
        *map(jax.tree.leaves, (lower, upper)),
        strict=True,
    ):
        where = f"`y0{jax.tree_util.keystr(path)}`"
        finite = [is_tracer(b) or np.isfinite(b).any() for b in (low, high)]
        if is_complex(x) and any(finite):
            raise ValueError(
                f"{name} limits {where}, which is complex. Use `None` there, or "
                "make its real and imaginary parts separate unknowns."
            )
        if is_tracer(low) or is_tracer(high):
            may_freeze |= all(finite)
            continue
        if not np.all(np.asarray(low) <= np.asarray(high)):
            raise ValueError(
                f"{name} for {where} are crossed or NaN: lower is {low} and upper is "
                f"{high}. The order is `(lower, upper)`."
            )
        may_freeze |= bool(np.any(np.asarray(low) == np.asarray(high)))
    # As arrays, so that new values do not recompile.
    as_array = lambda x: x if eqx.is_array(x) else np.asarray(x, float)
    lower, upper = jax.tree.map(as_array, (lower, upper))
    return Bounds(lower, upper, may_freeze)
