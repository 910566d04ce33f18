"""Newton's method for as long as it simply works.

Most problems of a batch need no safeguard, and for a cheap function the trust region's
bookkeeping costs several times the step. This stage keeps almost no state and has no
branch. It can only succeed, or hand its best point on to the trust region.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, Int

from optsolve._batching.control import select
from optsolve._iteration.convergence import ROOT_CUT, ROOT_MARGIN, corrections_fit
from optsolve._iteration.method import Context, Method, Proposal
from optsolve._jax.fusion import once
from optsolve._linear.direct import Factors
from optsolve._linear.lu import plain_lu, single_use
from optsolve._linear.primitive import solve_factorised
from optsolve._linear.vectors import Flag, Scalar, Vector, bump, count, norm, tiny
from optsolve._problem.problem import Kind, Point, Problem
from optsolve._solution import RESULTS, outcome

_MOST_REJECTIONS = 4
_BACKTRACK = 0.25


class _State(NamedTuple):
    y: Vector
    step: Vector  # from `y` to the trial
    share: Scalar  # of the Newton step that it is
    level: Scalar  # `|r|` at `y`
    error: Scalar  # likewise, in tolerances
    within: Flag  # whether `y` would do, but for the margin
    rejections: Int[Array, ""]


def newton_step(
    point: Point, factorise: Callable[[Array], Factors] = plain_lu
) -> Vector:
    assert point.derivative is not None
    factors = factorise(lax.stop_gradient(point.derivative))
    operator = lx.MatrixLinearOperator(point.derivative)
    return -solve_factorised(operator, factors, point.value)


class EasyNewton(Method):
    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "root"

    def wants_derivative(self, problem: Problem) -> bool:
        return True

    def forms_matrix(self, problem: Problem) -> bool:
        return True

    def checks_finiteness(self) -> bool:
        return True

    def start(self, context: Context, y: Vector) -> tuple[Vector, _State]:
        zero, no = jnp.zeros((), y.dtype), jnp.asarray(False)
        return y, _State(y, jnp.zeros_like(y), zero, zero + jnp.inf, zero, no, count())

    def advance(
        self, context: Context, point: Point, finite: Flag, state: _State
    ) -> tuple[Proposal, _State]:
        problem, (y, residual, jacobian), old = context.problem, point, state
        assert jacobian is not None
        spacing = problem.spacing(y)
        rounding = (jnp.abs(jacobian) * spacing[None]).sum(1)
        if problem.kind == "fixed_point":
            rounding += spacing
        # A non-finite step only ends this stage, unless the steps are differentiated.
        newton = once(newton_step(point, plain_lu if context.unrolled else single_use))
        level = norm(residual)
        finite &= jnp.isfinite(level + rounding.sum())
        solved = finite & (jnp.abs(residual) <= rounding).all()
        accepted = once(solved | finite & (level < (1 - old.share / 4) * old.level))

        error = context.tolerance.error(newton, y)
        cut = accepted & (old.share == 1) & (level < ROOT_CUT * old.level)
        within = cut & corrections_fit(error, old.error)
        onward = y, newton, jnp.ones_like(level), level, error
        back = old.y, _BACKTRACK * old.step, _BACKTRACK * old.share, *old[3:5]
        rejections = bump(old.rejections, ~accepted)
        new = _State(*select(accepted, onward, back), within, rejections)

        underflowing = level < tiny(y.dtype) / problem.epsilon
        hard = (rejections >= _MOST_REJECTIONS) | ~jnp.isfinite(new.error)
        code = outcome(
            (jnp.isinf(new.level), RESULTS.nonfinite_input),
            (solved | old.within | within & (error <= ROOT_MARGIN), RESULTS.successful),
            (hard | underflowing, RESULTS.stalled),
        )
        return Proposal(new.y + new.step, accepted, code), new
