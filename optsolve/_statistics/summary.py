"""A solution, or a batch of them, as text."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from optsolve._jax.closure import is_tracer
from optsolve._solution import RESULT_NAMES, RESULTS, SUCCESS, Solution, to_code
from optsolve._statistics.fit import Fit

_MOST_ROWS = 40
_MOST_INDICES = 10


def check_concrete(solution: Any, caller: str) -> None:
    if not isinstance(solution, Solution):
        raise TypeError(
            f"`{caller}` needs a `Solution` or a `Fit`, but got a "
            f"`{type(solution).__name__}`. Pass the whole result, not its `value`."
        )
    if any(map(is_tracer, jax.tree.leaves(solution))):
        raise TypeError(
            f"`{caller}` needs numbers, but the solution is being traced. Return it "
            f"from `jit` or `vmap`, and call `{caller}` on the result."
        )


def _table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = lambda row: zip(row, alignments, widths, strict=False)
    return ["  ".join(f"{x:{a}{w}}" for x, a, w in cells(row)).rstrip() for row in rows]


def _entries(tree: PyTree, batch_axes: int, root: str) -> Iterator[tuple[str, Any]]:
    """Each number's name, and its values across the batch."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not eqx.is_inexact_array(leaf):
            continue
        name = "".join(
            f".{key.key}" if hasattr(key, "key") else str(key) for key in path
        )
        name, leaf = name[1:] if name[:1] == "." else root + name, np.asarray(leaf)
        for index in np.ndindex(leaf.shape[batch_axes:]):
            yield name + (str(list(index)) if index else ""), leaf[(..., *index)]


def _parameter_table(header: list[str], rows: Iterator[list[str]]) -> list[str]:
    shown = list(islice(rows, _MOST_ROWS + 1))
    lines = _table([header, *shown[:_MOST_ROWS]], "<>>>>") if shown else []
    return lines + ["..."] * (len(shown) > _MOST_ROWS)


def _plural(count: Any, noun: str) -> str:
    return f"{int(count)} {noun}{'' if count == 1 else 's'}"


def _of_one(solution: Solution) -> list[str]:
    outcome = RESULT_NAMES[int(to_code(solution.result))]
    steps = solution.stats.get("num_steps")
    lines = [outcome if steps is None else f"{outcome} after {_plural(steps, 'step')}"]
    if not solution.success:
        lines.append(RESULTS[solution.result])
    if not isinstance(solution, Fit):
        rows = ([name, f"{x:.6g}"] for name, x in _entries(solution.value, 0, "y"))
        return [*lines, "", *_parameter_table(["unknown", "value"], rows)]
    if solution.success:
        lines.append(
            f"{_plural(solution.dof + solution.rank, 'observation')}, rank "
            f"{solution.rank}, {_plural(solution.dof, 'degree')} of freedom"
        )
    pairs = zip(
        _entries(solution.value, 0, "p"), _entries(solution.stderr, 0, "p"), strict=True
    )
    rows = ([name, f"{x:.6g}", f"{error:.3g}"] for (name, x), (_, error) in pairs)
    return [*lines, "", *_parameter_table(["parameter", "value", "stderr"], rows)]


def _indices(flags: Any) -> str:
    found = np.argwhere(flags).tolist()
    shown = [str(i[0] if len(i) == 1 else tuple(i)) for i in found[:_MOST_INDICES]]
    return ", ".join(shown + ["..."] * (len(found) > _MOST_INDICES))


def _across_fits(fit: Fit, solved: np.ndarray) -> list[str]:
    def row(name: str, values: np.ndarray, errors: np.ndarray) -> list[str]:
        # Entries of the data, not means of two, which infinite errors would make NaN.
        ranked = lambda x, q: np.sort(x[solved])[round(q * (solved.sum() - 1))]
        spread = [f"{ranked(values, q):.4g}" for q in (0.05, 0.5, 0.95)]
        return [name, *spread, f"{ranked(errors, 0.5):.3g}"]

    stderr = list(_entries(fit.stderr, solved.ndim, "p"))
    pairs = zip(_entries(fit.value, solved.ndim, "p"), stderr, strict=True)
    rows = (row(name, values, errors) for (name, values), (_, errors) in pairs)
    lines = _parameter_table(
        ["parameter", "5%", "median", "95%", "median stderr"], rows
    )
    vague = np.isinf([errors for _, errors in stderr]).any(0)
    if vague.any():
        lines.append(
            f"infinite stderr in {_plural(vague.sum(), 'fit')}: {_indices(vague)}"
        )
    return lines


def _of_batch(solution: Solution) -> list[str]:
    codes = np.asarray(to_code(solution.result))
    solved = codes == SUCCESS
    lines = [f"{solved.sum()} of {codes.size} successful"]
    if codes.size == 0:
        return lines
    if solution.stats.get("num_steps") is not None:
        steps = np.asarray(solution.stats["num_steps"])
        spread = np.quantile(steps, [0, 0.5, 0.95, 1], method="nearest")
        lines.append("steps: min {}, median {}, 95% {}, max {}".format(*spread))
    failures = [
        [RESULT_NAMES[code], str((codes == code).sum()), _indices(codes == code)]
        for code in np.unique(codes[~solved])
    ]
    if failures:
        lines += ["", *_table([["failure", "count", "indices"], *failures], "<><")]
    if isinstance(solution, Fit) and solved.any():
        lines += ["", *_across_fits(solution, solved)]
    return lines


def summary(solution_or_fit: Solution) -> str:
    """Describe a result as text.

    For one solve: its outcome and a table of its unknowns, with standard errors if it
    is a `Fit`. For a batch from `jax.vmap`: how many ended in each way, which failed,
    the spread of steps, and for fits the spread of each parameter among the successes.
    """
    check_concrete(solution_or_fit, "summary")
    describe = _of_batch if np.ndim(solution_or_fit.success) else _of_one
    return "\n".join(describe(solution_or_fit)).rstrip()
