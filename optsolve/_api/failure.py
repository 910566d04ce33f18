"""`throw=True`."""

from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from optsolve._batching.errors import Describe, raise_if
from optsolve._driver.run import NO_CULPRIT, State
from optsolve._jax.closure import is_tracer
from optsolve._linear.vectors import largest
from optsolve._problem.layout import is_complex, widest_real
from optsolve._solution import (
    RESULT_NAMES,
    RESULTS,
    SUCCESS,
    Solution,
    from_code,
    to_code,
)

_MAY_BE_ROUNDING = "stalled", "nonlinear_divergence", "nonlinear_max_steps_reached"


def _culprit(unknowns: tuple[tuple[str, int], ...], output: int, unknown: int) -> str:
    if output < 0:
        return ""
    if unknown < 0:
        return f"Observation or output {output} is not finite at the start. "
    names = [
        name + f"[{i}]" * (size > 1) for name, size in unknowns for i in range(size)
    ]
    return (
        f"At the start, the derivative of observation or output {output} in the "
        f"unknown `{names[unknown]}` is not finite, as where a zero meets an infinite "
        "slope. "
    )


def advice(code: Any, like: Any, message: str | None = None) -> str:
    """The result's message, or this one. `like` has the precision of the solve."""
    message = message or RESULTS[from_code(np.asarray(code))]
    narrow = like is not None and like.dtype != np.float64
    if not narrow or RESULT_NAMES[int(code)] not in _MAY_BE_ROUNDING:
        return message
    return (
        f"{message} Float32 may be too coarse, as where a covariate is far from zero: "
        'centre it, or begin with `jax.config.update("jax_enable_x64", True)`.'
    )


@cache  # one object for each, so that JAX can cache programs that contain it
def _describer(
    entry: str, measure: str, unknowns: tuple[tuple[str, int], ...]
) -> Describe:
    def describe(
        code: Any, steps: Any, output: Any, unknown: Any, size: Any = None
    ) -> str:
        seen = (
            ""
            if size is None
            else f" after {int(steps)} steps, with {measure} {float(size):.6g}"
        )
        return (
            f"`{entry}` ended with `RESULTS.{RESULT_NAMES[int(code)]}`{seen}. "
            f"{_culprit(unknowns, int(output), int(unknown))}"
            f"{advice(code, size)}"
        )

    return describe


_MEASURES = {
    "minimise": "objective",
    "quadratic_program": "objective",
    "fixed_point": "largest change",
    "linear_solve": "",
}


def raise_on_failure(
    solution: Solution, entry: str, left: Any = None, measure: str | None = None
) -> None:
    """`left` is the objective, or the residual that should have been small."""
    code = to_code(solution.result)
    if not is_tracer(code) and code.ndim == 0 and np.asarray(code) == SUCCESS:
        return
    unknowns = tuple(
        (
            jax.tree_util.keystr(path, simple=True, separator=".") or "y",
            x.size * (1 + is_complex(x)),
        )
        for path, x in jax.tree.leaves_with_path(solution.value)
        if eqx.is_inexact_array(x)
    )
    state, culprit = solution.state, NO_CULPRIT
    if isinstance(state, State):
        culprit = jnp.unstack(state.culprit, axis=-1)
    details = [code, solution.stats["num_steps"], *culprit]
    details += [] if left is None else [left]
    measure = measure or _MEASURES.get(entry, "largest residual")
    raise_if(code != SUCCESS, _describer(entry, measure, unknowns), *details)


def what_is_left(solution: Solution, entry: str) -> Any:
    """The number that an error message reports."""
    inexact = lambda tree: [
        x
        for x in jax.tree.leaves(tree)
        if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, np.inexact)
    ]
    parts = inexact(jax.lax.stop_gradient(inexact(solution.fun)))
    if entry == "minimise":
        return parts[0]
    if entry == "fixed_point":
        parts = [
            a - b.astype(a.dtype)
            for a, b in zip(
                parts, jax.lax.stop_gradient(inexact(solution.value)), strict=True
            )
        ]
    dtype = widest_real(*(x.dtype for x in parts))
    return jnp.array([largest(x).astype(dtype) for x in parts], dtype).max(initial=0)
