"""`throw=True`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optsolve._batching.errors import raise_if
from optsolve._linear.vectors import largest
from optsolve._solution import (
    RESULT_NAMES,
    RESULTS,
    SUCCESS,
    Solution,
    from_code,
    to_code,
)


def _describe(entry: str, measure: str, code: Any, steps: Any, size: Any = None) -> str:
    seen = (
        ""
        if size is None
        else f" after {int(steps)} steps, with {measure} {float(size):.6g}"
    )
    return (
        f"`{entry}` ended with `RESULTS.{RESULT_NAMES[int(code)]}`{seen}. "
        f"{RESULTS[from_code(np.asarray(code))]}"
    )


_MEASURES = {
    "minimise": "objective",
    "likelihood_fit": "minus the log likelihood",
    "quadratic_program": "objective",
    "fixed_point": "largest change",
    "linear_solve": "",
}
# One object for each entry point, so that JAX can cache programs that contain it.
_describers: dict[str, Any] = {}


def raise_on_failure(solution: Solution, entry: str, left: Any = None) -> None:
    """`left` is the objective, or the residual that should have been small."""
    code = to_code(solution.result)
    measure = _MEASURES.get(entry, "largest residual")
    describe = _describers.setdefault(entry, partial(_describe, entry, measure))
    details = [code, solution.stats["num_steps"]] + ([] if left is None else [left])
    raise_if(code != SUCCESS, describe, *details)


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
    return jnp.array([largest(x).astype(np.float32) for x in parts]).max(initial=0)
