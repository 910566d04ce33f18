"""What a solve returns."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PyTree

from optsolve._extras import require

if TYPE_CHECKING:
    import pandas


class RESULTS(eqx.Enumeration):
    """How a solve ended. `RESULTS[solution.result]` is the message."""

    successful = ""
    max_steps_reached = (
        "The iterative linear solver ran out of steps. Raise its `max_steps`, or give "
        "it a preconditioner."
    )
    singular = (
        "The matrix or Jacobian is singular to working precision, so it does not "
        "determine the unknowns. Look for a redundant equation or an unknown that has "
        "no effect, or try another start. For a linear system, `lineax.SVD()` gives "
        "the minimum-norm answer."
    )
    breakdown = (
        "The matrix lacks a property that the solver needs, such as definiteness. In a "
        "linear solve, check that the operator's tags are true and that any `state` is "
        "this operator's, or use another solver. In "
        "`quadratic_program`, `P` is not convex: check its sign, or use `minimise`."
    )
    stagnation = (
        "The iterative linear solver stopped making progress. Give it a "
        "preconditioner or a longer `restart`."
    )
    conlim = (
        "The operator's condition number exceeds the linear solver's `conlim`. Rescale "
        "the problem, or raise `conlim`."
    )
    nonfinite_input = (
        "The input holds NaN or infinity, or the function or its derivative is not "
        "finite at the start. Check the data and the starting point. In `curve_fit`, "
        "leave out missing observations with `mask`."
    )
    nonlinear_max_steps_reached = (
        "The solver reached `max_steps` before it converged. Raise `max_steps`, start "
        "closer to the solution, or try `Auto`."
    )
    nonlinear_divergence = (
        "The iterates are running away, so there may be no finite solution. Check the "
        "function's sign, add `bounds`, or lower the step size if the solver has one."
    )
    nonfinite = (
        "The function was NaN or infinite at every point that the solver tried next. "
        "Use `bounds` to keep the unknowns where it is defined."
    )
    stalled = (
        "The solver can make no more progress, yet this point is not a solution. There "
        "may be none nearby or within the bounds, or the function may be noisy or not "
        "smooth. Try another start, or `Auto`."
    )
    bad_bracket = (
        "The function does not change sign between the bounds, or is NaN at one of "
        "them. Move the bounds, or pass `expand_if_necessary=True`."
    )
    bad_bounds = "A lower bound is NaN or above its upper bound. Check `bounds`."
    no_data = "Every observation is masked out, so there is nothing to fit."
    external_error = (
        "The `External` solver raised an exception or returned non-finite values. The "
        "exception is logged by the `optsolve` logger."
    )
    external_unverified = (
        "The `External` solver's answer does not solve the problem that `fn` states. "
        "Tighten that solver's tolerance or loosen `External`'s. If it obeys "
        "constraints that `fn` does not state, pass `verify=False`."
    )
    infeasible = (
        "No point satisfies all the constraints, or none near the start does. Look for "
        "limits that contradict each other or `bounds`."
    )
    unbounded = (
        "The objective falls without limit along a direction that the constraints "
        "allow. Check its sign, or add the missing constraint."
    )


RESULT_NAMES = tuple(
    name
    for name in RESULTS._name_to_item  # pyright: ignore[reportAttributeAccessIssue]
)
RUNNING = np.int32(-1)


def to_code(result: eqx.Enumeration) -> Any:
    """The integer behind a result, which is what loops carry."""
    return jax.tree.leaves(result)[0]


def from_code(code: Any) -> RESULTS:
    return jax.tree.map(lambda _: code, RESULTS.successful)


SUCCESS = to_code(RESULTS.successful)


def outcome(
    *cases: tuple[Any, RESULTS], otherwise: RESULTS | None = None
) -> Int[Array, ""]:
    """The code of the first case that holds; failing that `otherwise`, or `RUNNING`."""
    code: Any = RUNNING if otherwise is None else to_code(otherwise)
    for holds, result in reversed(cases):
        code = lax.select(holds, to_code(result), code)
    return code


class History(NamedTuple):
    """One entry for the start and one for each step; NaN once the solve has ended."""

    objective: Float[Array, " max_steps+1"]
    step_size: Float[Array, " max_steps+1"]


class _Static(eqx.Module):
    item: Any = eqx.field(static=True)


def _hide_non_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if eqx.is_array_like(x) else _Static(x), tree)


def _reveal(tree: PyTree) -> PyTree:
    hidden = lambda x: isinstance(x, _Static)
    return jax.tree.map(lambda x: x.item if hidden(x) else x, tree, is_leaf=hidden)


def _brief(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    concrete = not any(isinstance(x, Tracer) for x in leaves)
    if concrete and sum(np.size(x) for x in leaves) <= 12:
        show = lambda x: np.array2string(np.asarray(x), precision=6, separator=", ")
        tree = jax.tree.map(lambda x: _Text(show(x)) if eqx.is_array(x) else x, tree)
    return eqx.tree_pformat(tree, width=1_000)


class _Text(str):
    __repr__ = str.__str__


def named_entries(tree: PyTree, axes: int, root: str) -> Iterator[tuple[str, Any]]:
    """Each number's name, and its values along the first `axes` axes."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not eqx.is_inexact_array(leaf):
            continue
        name = "".join(
            f".{key.key}" if hasattr(key, "key") else str(key) for key in path
        )
        name, leaf = name[1:] if name[:1] == "." else root + name, np.asarray(leaf)
        for index in np.ndindex(leaf.shape[axes:]):
            yield name + (str(list(index)) if index else ""), leaf[(..., *index)]


def check_concrete(solution: Any, caller: str) -> None:
    if not isinstance(solution, Solution):
        raise TypeError(
            f"`{caller}` needs a `Solution` or a `Fit`, but got a "
            f"`{type(solution).__name__}`. Pass the whole result, not its `value`."
        )
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(solution)):
        raise TypeError(
            f"`{caller}` needs numbers, but the solution is being traced. Return it "
            f"from `jit` or `vmap`, and call `{caller}` on the result."
        )


def check_single(solution: "Solution", argument: str) -> None:
    if shape := np.shape(to_code(solution.result)):
        raise ValueError(
            f"`{argument}` is a batch of shape {shape}. Pick one, as in "
            f"`{argument}[0]`, or call this under `jax.vmap`."
        )


def _distinct(names: Iterable[str]) -> list[str]:
    """Parameters `k` and `k_lower` would otherwise give two columns one name."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def frame(codes: np.ndarray, columns: Iterable[tuple[str, Any]]) -> "pandas.DataFrame":
    """A row for each of `codes`, which is the shape of every column."""
    pandas = require("pandas", "pandas", "`to_frame`")
    names, arrays = zip(
        ("result", np.array(RESULT_NAMES)[codes]), *columns, strict=True
    )
    table = pandas.DataFrame(dict(enumerate(map(np.ravel, arrays))))
    table.columns = _distinct(names)
    if codes.ndim > 1:
        table.index = pandas.MultiIndex.from_product(list(map(range, codes.shape)))
    return table


@eqx.filter_jit
def _take(solution: Any, places: tuple[Int[Array, "..."], ...]) -> Any:
    return jax.tree.map(lambda x: x[places] if eqx.is_array(x) else x, solution)


class Solution(eqx.Module):
    """The outcome of a solve. Its leaves are arrays, so `jax.jit` can return it.

    A batch of them, from `jax.vmap`, is indexed like a NumPy array of that shape:
    `solutions[7]` is one, and `solutions[solutions.success]` is a smaller batch.

    Attributes:
        value: The solution, shaped like `y0`. After a failure, the best finite point
            seen, or `y0`.
        result: A `RESULTS` member.
        success: Whether `result` is `RESULTS.successful`, as a boolean array.
        fun: The function's output at `value`.
        aux: The function's auxiliary output at `value`, if `has_aux=True`.
        stats: `num_steps`, `max_steps`, `num_evaluations` and `num_jacobians`.
        history: With `history=True`, arrays `objective` and `step_size`. Each has an
            entry for the start and for each step, then NaN up to `max_steps`. The
            objective of a residual is half its sum of squares. A rejected step has
            size zero.
        state: The solver's state, from which a solve can be resumed or a factorisation
            reused. Its contents are private.
        multipliers: For each constraint, the derivative of the minimum in its active
            limit, and zero where no limit is active. Empty without constraints.
    """

    # Functions and strings in these three are stored as static nodes.
    _value: PyTree
    _aux: PyTree
    _state: PyTree
    result: RESULTS
    fun: PyTree
    stats: dict[str, Int[Array, ""] | None]
    history: History | None
    multipliers: tuple[PyTree, ...]
    _root_name: ClassVar[str] = "y"

    def __init__(
        self,
        value: PyTree,
        result: RESULTS,
        fun: PyTree,
        aux: PyTree,
        stats: dict[str, Any],
        history: History | None,
        state: PyTree,
        multipliers: tuple[PyTree, ...] = (),
    ):
        self._value, self._aux, self._state = _hide_non_arrays((value, aux, state))
        self.result, self.fun, self.stats, self.history = result, fun, stats, history
        self.multipliers = multipliers

    @property
    def value(self) -> PyTree:
        return _reveal(self._value)

    @property
    def aux(self) -> PyTree:
        return _reveal(self._aux)

    @property
    def state(self) -> PyTree:
        return _reveal(self._state)

    @property
    def success(self) -> Bool[Array, ""]:
        return to_code(self.result) == SUCCESS

    def __getitem__(self, index: Any) -> Self:
        shape = np.shape(to_code(self.result))
        if not shape:
            raise TypeError(
                f"This `{type(self).__name__}` is not a batch, so it cannot be indexed "
                "or unpacked. Its unknowns are in `.value`."
            )
        traced = any(isinstance(x, Tracer) for x in jax.tree.leaves(index))
        grids: Any = (jnp if traced else np).indices(shape, np.int32)
        return _take(self, tuple(grid[index] for grid in grids))

    def _columns(self, axes: int) -> Iterator[tuple[str, np.ndarray]]:
        return named_entries(self.value, axes, self._root_name)

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas table with a row for each problem. It needs the `pandas` extra.

        `result` names the outcome, and each unknown has a column named by its path,
        such as `rate` or `y[0]`. A `Fit` adds `rate_stderr`, `rate_lower` and
        `rate_upper`; with `bounds`, `rate_lower_is_bound` and `rate_upper_is_bound`
        mark a limit that is only the bound. A name that an earlier column has taken
        gets a trailing `_`.
        """
        check_concrete(self, "to_frame")
        codes = np.asarray(to_code(self.result))
        return frame(codes, self._columns(codes.ndim))

    def __repr__(self) -> str:
        code = to_code(self.result)
        if isinstance(code, Tracer) or not eqx.is_array(code):
            outcome = "traced"
        elif code.ndim == 0:
            outcome, steps = RESULT_NAMES[int(code)], self.stats.get("num_steps")
            outcome += "" if steps is None else f", {steps} steps"
        else:
            outcome = f"{int(self.success.sum())} of {code.size} successful"
        return f"{type(self).__name__}({outcome}, value={_brief(self.value)})"
