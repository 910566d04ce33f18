"""A solution, or a batch of them, as text."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np

from optsolve._fits.fit import Fit
from optsolve._fits.global_result import GlobalFit
from optsolve._fits.march import Ending
from optsolve._fits.mixed.fit import MixedFit
from optsolve._fits.profile import Profile
from optsolve._solution import (
    RESULT_NAMES,
    RESULTS,
    SUCCESS,
    Solution,
    check_concrete,
    named_entries,
    to_code,
)

_MOST_ROWS = 40
_MOST_INDICES = 10
_STRONG_CORRELATION = 0.9


def _table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = lambda row: zip(row, alignments, widths, strict=False)
    return ["  ".join(f"{x:{a}{w}}" for x, a, w in cells(row)).rstrip() for row in rows]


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
        rows = ([name, f"{x:.6g}"] for name, x in named_entries(solution.value, 0, "y"))
        return [*lines, "", *_parameter_table(["unknown", "value"], rows)]
    if not solution.success:
        if isinstance(solution, MixedFit) and solution._people.failed.any():
            lines.append(
                f"Individuals that failed: {_indices(solution._people.failed)}"
            )
        return [*lines, "", *_estimate_table(solution)]
    if solution._individuals is not None:
        lines[0] += f", for {_plural(solution._individuals, 'individual')}"
    if (count := solution.dof + solution.rank) > 0:
        lines.append(
            f"{_plural(count, 'observation')}, rank {solution.rank}, "
            f"{_plural(solution.dof, 'degree')} of freedom"
        )
    criteria = {"AIC": solution.aic, "BIC": solution.bic}
    criteria = {"log likelihood": solution.log_likelihood, **criteria}
    if known := [f"{name} {x:.3f}" for name, x in criteria.items() if np.isfinite(x)]:
        lines.append(", ".join(known))
    notes = [*_correlations(solution), *_profile_notes(solution._profile)]
    lines += ["", *_estimate_table(solution)]
    if isinstance(solution, MixedFit):
        lines += _variation_table(solution)
    if isinstance(solution, GlobalFit):
        own = lambda tree: solution._sharing.parted(tree)[0]
        lines += [
            "",
            *_spread_table(
                own(solution.value),
                own(solution.stderr),
                np.ones(solution._individuals, bool),
            ),
        ]
    return [*lines, "", *notes]


def _variation_table(fit: MixedFit) -> list[str]:
    def row(name: str, value: Any, error: Any, remark: str = "") -> list[str]:
        if error == 0:
            return [name, f"{value:.4g}", "fixed", "-", remark]
        relative = f"{error / abs(value):.0%}" if error < 10 * abs(value) else "-"
        return [name, f"{value:.4g}", f"{error:.3g}", relative, remark]

    names, variation = fit._effect_names(), jax.device_get(fit._variation)
    (spreads, errors), shrinkage = variation.spread, np.asarray(fit._flat_shrinkage)
    rows = [
        row(
            f"spread of {name}",
            spreads[x[0]],
            errors[x[0]],
            f"{shrinkage[x].mean():.1%}",
        )
        for name, x in fit._spread_names().items()
    ]
    correlation, errors = variation.correlation
    for i, j in sorted(pair[::-1] for pair in fit._random.pairs):
        name = f"correlation of {names[i]}, {names[j]}"
        rows.append(row(name, correlation[i, j], errors[i, j]))
    for name, level in jax.device_get(fit.noise).items():
        rows.append(row(f"{name} noise", level, variation.noise_stderr[name]))
    header = ["variation", "value", "stderr", "RSE", "shrinkage"]
    return ["", *_table([header, *rows], "<>>>>")]


def _estimate_table(fit: Fit) -> list[str]:
    kind = "" if fit._profile is None else " profile"
    level = f"{100 * fit._level:g}%{kind}"
    entries = zip(*(named_entries(x, 0, "p") for x in fit._estimates()), strict=True)
    rows = (
        [name, f"{x:.6g}", f"{error:.3g}", f"{low:.5g}", f"{high:.5g}"]
        for (name, x), (_, error), (_, low), (_, high) in entries
    )
    header = ["parameter", "value", "stderr", f"{level} lower", "upper"]
    return _parameter_table(header, rows)


def _correlations(fit: Fit) -> list[str]:
    names = [name for name, _ in named_entries(fit._covered(), 0, "p")]
    matrix = np.asarray(fit.correlation)
    if len(names) != len(matrix):  # a complex parameter has one name for two rows
        return []
    pairs = np.argwhere(np.triu(np.abs(matrix) > _STRONG_CORRELATION, 1))
    lines = [
        f"{names[i]} and {names[j]} have correlation {matrix[i, j]:.3f}"
        for i, j in pairs[:_MOST_INDICES]
    ]
    return lines + ["..."] * (len(pairs) > _MOST_INDICES)


def _profile_notes(profile: Profile | None) -> list[str]:
    if profile is None:
        return []
    names = [name for name, _ in named_entries(profile.limits[0], 0, "p")]
    endings = np.asarray(profile.endings)
    if (endings == Ending.BETTER).any():
        pairs = zip(names, np.asarray(profile.better), strict=True)
        point = ", ".join(f"{name} = {x:.6g}" for name, x in pairs)
        return [
            f"Profiling found a better minimum than the fit's, near {point}. There are "
            "no limits until that is fitted: start there, or use `Multistart`."
        ]
    reasons = {
        Ending.NO_LIMIT: "does not exist: the data allow any value up to {}",
        Ending.LOST: (
            "was not found: with that parameter held further out, the model is not "
            "finite, the refits fail, or the cost jumps or is lost in rounding. Try "
            "`bounds`, its logarithm, or float64"
        ),
    }
    limits = [[x for _, x in named_entries(side, 0, "p")] for side in profile.limits]
    return [
        f"The {('lower', 'upper')[side]} limit of {names[i]} "
        + reasons[Ending(endings[side, i])].format(f"{limits[side][i]:g}")
        + "."
        for i, side in np.argwhere(endings.T != Ending.FOUND)[:_MOST_ROWS]
        if limits[0][i] != limits[1][i]  # a frozen parameter needs no remark
    ]


def _indices(flags: Any) -> str:
    found = np.argwhere(flags).tolist()
    shown = [str(i[0] if len(i) == 1 else tuple(i)) for i in found[:_MOST_INDICES]]
    return ", ".join(shown + ["..."] * (len(found) > _MOST_INDICES))


def _spread_table(value: Any, stderr: Any, solved: np.ndarray) -> list[str]:
    def row(name: str, values: np.ndarray, errors: np.ndarray) -> list[str]:
        # Entries of the data, not means of two, which infinite errors would make NaN.
        ranked = lambda x, q: np.sort(x[solved])[round(q * (solved.sum() - 1))]
        spread = [f"{ranked(values, q):.4g}" for q in (0.05, 0.5, 0.95)]
        return [name, *spread, f"{ranked(errors, 0.5):.3g}"]

    entries = (named_entries(x, solved.ndim, "p") for x in (value, stderr))
    pairs = zip(*entries, strict=True)
    rows = (row(name, values, errors) for (name, values), (_, errors) in pairs)
    return _parameter_table(["parameter", "5%", "median", "95%", "median stderr"], rows)


def _across_fits(fit: Fit, solved: np.ndarray) -> list[str]:
    value, stderr, *_ = fit._estimates()
    lines = _spread_table(value, stderr, solved)
    errors = [x for _, x in named_entries(stderr, solved.ndim, "p")]
    remarks = {"infinite stderr": np.isinf(errors).any(0)}
    if fit._profile is not None:
        ended = lambda how: (np.asarray(fit._profile.endings) == how).any((-2, -1))  # pyright: ignore[reportOptionalMemberAccess]
        limits = [x for _, x in named_entries(fit._profile.limits, solved.ndim, "p")]
        remarks["an infinite profile limit"] = np.isinf(limits).any(0)
        remarks["refits that failed short of a limit"] = ended(Ending.LOST) & solved
        remarks["a better minimum found by profiling"] = ended(Ending.BETTER)
    return lines + [
        f"{remark} in {_plural(flags.sum(), 'fit')}: {_indices(flags)}"
        for remark, flags in remarks.items()
        if flags.any()
    ]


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

    For one solve: its outcome and a table of its unknowns. A `Fit` adds standard
    errors, intervals, correlations above 0.9, and why any profile limit is missing. A
    `MixedFit` adds spreads and noise, with relative standard errors and shrinkage. For
    a batch from `jax.vmap`: how many ended in each way, which failed, the spread of
    steps, and for fits the spread of each parameter among the successes.
    """
    check_concrete(solution_or_fit, "summary")
    describe = _of_batch if np.ndim(solution_or_fit.success) else _of_one
    return "\n".join(describe(solution_or_fit)).rstrip()
