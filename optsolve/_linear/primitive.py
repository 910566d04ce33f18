"""The linear-solve primitive and its rules.

Its operands are the arrays of a `System` and then a flat right-hand side. Like
`scheduled`, it records each `vmap` as a level instead of applying it, so a shared
operator stays shared and the schedule is chosen at lowering. The derivative rules are
written for one lane and mapped over those levels.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.interpreters import ad, mlir
from jaxtyping import Array, Inexact, Int

from optsolve._batching import schedule
from optsolve._batching.containment import gate, invalidate, shield
from optsolve._batching.errors import raise_on_use
from optsolve._batching.levels import Levels, add_level, lockstep, output_avals
from optsolve._jax.closure import split_arrays
from optsolve._jax.manual_axes import vary, vary_arrays, varying_axes
from optsolve._jax.primitives import define_batching, opaque_primitive
from optsolve._linear.direct import DirectState, Factors
from optsolve._linear.lu import LU
from optsolve._linear.system import System, constant
from optsolve._linear.vectors import all_finite
from optsolve._solution import RESULTS, SUCCESS, to_code

_TANGENT_FAILED = (
    "The linear solve for a derivative failed: the operator is singular, or an "
    "iterative solver did not converge. Give that solver more steps or a "
    "preconditioner, or pass `throw=False` to get NaN instead of this error."
)


class Solved(NamedTuple):
    value: Inexact[Array, " n"]
    code: Int[Array, ""]
    num_steps: Int[Array, ""]


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """Everything about a solve that is not an array."""

    rebuild: Callable[[list[Any]], System]
    transposed: bool
    tangent: bool
    throw: bool
    judged: bool  # whether the caller deals with a non-finite answer itself

    def __repr__(self) -> str:
        flags = [f for f in ("transposed", "tangent", "throw") if getattr(self, f)]
        return f"({', '.join(flags)})"

    def compute(self, *args: Any) -> list[Array]:
        *leaves, vector = args
        system = self.rebuild(leaves)
        x, code, steps = system.compute(vector, self.transposed, self.tangent)
        if self.tangent:
            # Nobody reads a tangent's code, so failure shows as NaN. A zero cotangent
            # comes from a masked lane and must give zero whatever the operator is.
            x = jnp.where(code == SUCCESS, x, np.nan)
            x = jnp.where((vector == 0).all(), 0, x)
        elif not self.judged:
            x = jnp.where(all_finite(x) & (code != to_code(RESULTS.singular)), x, 0)
        return vary([x, code, steps], varying_axes(args))


solve_p = opaque_primitive("optsolve_linear_solve")


def solve(
    system: System,
    vector: Inexact[Array, " m"],
    *,
    transposed: bool = False,
    tangent: bool = False,
    throw: bool = False,
    judged: bool = False,
) -> Solved:
    """Solve `operator x = vector`, or with the transpose.

    A `tangent` solve is part of a derivative: it fails loudly in its value. `throw`
    says whether such a failure, here or in a derivative of this solve, is an error.
    """
    only_operator = dataclasses.replace(constant(system), operator=system.operator)
    axes = varying_axes((split_arrays(only_operator)[0], vector))
    # The casts are outside the primitive, so JAX sums their cotangents over devices.
    leaves, rebuild = split_arrays(vary_arrays(only_operator, axes))
    args = [*leaves, vary(vector, axes)]
    plan = _Plan(rebuild, transposed, tangent, throw, judged)
    jaxpr = jax.make_jaxpr(plan.compute)(*args)
    return Solved(*solve_p.bind(*args, jaxpr=jaxpr, plan=plan, levels=()))


def solve_factorised(
    operator: lx.AbstractLinearOperator,
    factors: Factors,
    vector: Inexact[Array, " m"],
    transposed: bool = False,
) -> Inexact[Array, " n"]:
    """A solve inside an iteration, which judges the answer by its effect."""
    # Every direct solver computes alike once it has its factors.
    system = System(operator, LU(), {}, DirectState.of(operator, factors))
    return solve(system, vector, transposed=transposed, judged=True).value


def _abstract_eval(*avals: Any, jaxpr: Any, plan: _Plan, levels: Levels) -> list[Any]:
    return output_avals(avals, jaxpr, levels)


def _checked(run: Callable[..., Any], plan: _Plan, *args: Any) -> list[Array]:
    x, code, steps = run(*args)
    if plan.tangent and plan.throw:
        x = raise_on_use(x, jnp.isnan(x).any(-1) & (code != SUCCESS), _TANGENT_FAILED)
    return [x, code, steps]


def _impl(*args: Any, jaxpr: Any, plan: _Plan, levels: Levels) -> list[Array]:
    run = lambda *xs: schedule.run_in_lockstep(*xs, jaxpr=jaxpr, levels=levels)
    return _checked(run, plan, *args)


def _lower(ctx: Any, *args: Any, jaxpr: Any, plan: _Plan, levels: Levels) -> Any:
    run = schedule.runner(ctx, jaxpr, levels)
    return mlir.lower_fun(lambda *xs: _checked(run, plan, *xs))(ctx, *args)


def _batch(
    axis: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: Any,
    plan: _Plan,
    levels: Levels,
) -> tuple[list[Any], list[int | None]]:
    args, jaxpr, levels = add_level(axis, args, dims, jaxpr, levels)
    shared = all(dim is None for dim in dims[:-1])
    if shared and plan.rebuild(args[:-1]).state is None:
        # Factorise before the solve, where only the operator's own levels apply.
        lane = lambda *xs: _solve_like(
            plan, plan.rebuild([*xs[:-1]]).factorised(), xs[-1]
        )
        return list(lockstep(lane, levels)(*args)), [0] * 3
    return solve_p.bind(*args, jaxpr=jaxpr, plan=plan, levels=levels), [0] * 3


def _solve_like(plan: _Plan, system: System, vector: Array) -> Solved:
    flags = ("transposed", "tangent", "throw", "judged")
    return solve(system, vector, **{name: getattr(plan, name) for name in flags})


def _lane_jvp(
    plan: _Plan, args: list[Array], live: list[bool], tangents: list[Array]
) -> tuple[Solved, Array]:
    """With `B` the operator or its transpose, `x = B^+ b` and `r = b - B x`,

    `dx = B^+ (db - dB x) + B^+ B^+H dB^H r + (I - B^+ B) dB^H B^+H x`

    (Golub and Pereyra, 1973). The second term vanishes if `B` has full row rank, and
    the third if it has full column rank.
    """
    *leaves, vector = args
    system = plan.rebuild(leaves).factorised()
    solved = _solve_like(plan, system, vector)
    ok = solved.code == SUCCESS
    gated, x = gate(tangents, ok), solved.value
    if any(live[:-1]):
        leaves, vector, x = shield((leaves, vector, x), ok)
    d_rhs = gated.pop() if live[-1] else None

    def inverse(v: Array, adjoint: bool = False) -> Array:
        v = jnp.where(ok, v.conj() if adjoint else v, 0)
        transposed = plan.transposed != adjoint
        out = solve(system, v, transposed=transposed, tangent=True, throw=plan.throw)
        return jnp.where(ok, out.value.conj() if adjoint else out.value, 0)

    def d_multiply(v: Array, adjoint: bool = False) -> Array:
        def multiply(moving: list[Array]) -> Array:
            rest = iter(moving)
            moved = [
                next(rest) if on else a for a, on in zip(leaves, live, strict=False)
            ]
            transposed = plan.transposed != adjoint
            out = plan.rebuild(moved).multiply(v.conj() if adjoint else v, transposed)
            return out.conj() if adjoint else out

        return jax.jvp(multiply, (list(compress(leaves, live)),), (gated,))[1]

    along_null = None
    if any(live[:-1]):
        multiply = lambda v: plan.rebuild(leaves).multiply(v, plan.transposed)
        d_rhs = -d_multiply(x) if d_rhs is None else d_rhs - d_multiply(x)
        full_rank = system.solver.assume_full_rank()
        if len(vector) > len(x) or not full_rank:
            d_rhs += inverse(d_multiply(vector - multiply(x), True), True)
        if len(vector) < len(x) or not full_rank:
            along_null = d_multiply(inverse(x, True), True)
            d_rhs -= multiply(along_null)
    assert d_rhs is not None
    dx = inverse(d_rhs) if along_null is None else inverse(d_rhs) + along_null
    dx = invalidate(dx, ~ok, tangents, _TANGENT_FAILED if plan.throw else None)
    return solved, dx


def _live(plan: _Plan, args: Sequence[Any], tangents: Sequence[Any]) -> list[bool]:
    """Derivatives flow through the operator's arrays and the vector alone."""
    operator = len(split_arrays(plan.rebuild([*args[:-1]]).operator)[0])
    matters = lambda i: i < operator or i == len(args) - 1
    return [matters(i) and type(t) is not ad.Zero for i, t in enumerate(tangents)]


def _jvp(
    args: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: Any,
    plan: _Plan,
    levels: Levels,
) -> tuple[list[Any], list[Any]]:
    live = _live(plan, args, tangents)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    if not any(live):
        outputs = solve_p.bind(*args, jaxpr=jaxpr, plan=plan, levels=levels)
        return outputs, [zero(x) for x in outputs]
    count = len(args)
    lane = lambda *xs: _lane_jvp(plan, [*xs[:count]], live, [*xs[count:]])
    both = [
        lv._replace(batched=(*lv.batched, *compress(lv.batched, live))) for lv in levels
    ]
    solved, dx = lockstep(lane, tuple(both))(*args, *compress(tangents, live))
    return list(solved), [dx, zero(solved.code), zero(solved.num_steps)]


def _transpose(
    cotangents: Sequence[Any], *args: Any, jaxpr: Any, plan: _Plan, levels: Levels
) -> list[Any]:
    *leaves, vector = args
    if any(map(ad.is_undefined_primal, leaves)):
        raise TypeError("`linear_solve` is linear in `vector` only, not in `operator`.")
    if type(cotangents[0]) is ad.Zero or not ad.is_undefined_primal(vector):
        return [None] * len(args)

    def lane(*xs: Array) -> Array:
        system = plan.rebuild([*xs[:-1]])
        flags = {"transposed": not plan.transposed, "throw": plan.throw}
        return solve(system, xs[-1], tangent=True, **flags).value

    everywhere = tuple(lv._replace(batched=(*lv.batched[:-1], True)) for lv in levels)
    cotangent = lockstep(lane, everywhere)(*leaves, cotangents[0])
    # A vector that a batch shares collects the cotangents of all its lanes.
    shared = tuple(i for i, level in enumerate(levels) if not level.batched[-1])
    return [*(None for _ in leaves), cotangent.sum(shared) if shared else cotangent]


solve_p.def_impl(_impl)
solve_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(solve_p, _lower)
define_batching(solve_p, _batch)
ad.primitive_jvps[solve_p] = _jvp
ad.primitive_transposes[solve_p] = _transpose
