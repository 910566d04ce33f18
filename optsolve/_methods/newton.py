"""Newton's method for roots, and its variants that take fewer Jacobians."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import PyTree

from optsolve._batching.control import when
from optsolve._linear.vectors import Scalar, Vector, all_finite, count
from optsolve._methods.method import (
    STUCK,
    Context,
    Norm,
    Proposal,
    Stage,
    Turn,
    model_of,
)
from optsolve._methods.residual_method import ResidualMethod
from optsolve._methods.trust_region import estimated_error, is_polished
from optsolve._models.dense import LUModel, SecantModel
from optsolve._models.model import Quadratic
from optsolve._models.reusable import Reusable
from optsolve._models.steps import Region
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Problem
from optsolve._solution import RUNNING

# From this size a Jacobian and its factors cost many times a step with old ones.
_WORTH_REUSING = 64
# A Jacobian is kept while each step cuts the residual to this share. The costlier a new
# one is assumed to be, the slower the convergence that is put up with.
_NEWTON_RATE, _CHORD_RATE, _BROYDEN_RATE = 0.25, 0.55, 0.65
# Full steps that may gain nothing, once damping has failed too.
_WANDER = 16
# An unknown that grows by this factor may have leapt onto a plateau, from which damping
# would never return. So that point is kept only if it cuts the residual to this share.
_LEAP, _AFTER_LEAP = 10, 1e-3
# A full step on a power or an exponential leaves at most `1 / e` of the residual.
_CONVERGING = 0.4
_ASTRAY = 4  # such steps that any other counts for, towards a stall


class _Memory(NamedTuple):
    region: Region
    last_merit: Scalar  # of the latest point, which need not be the best


class Newton(ResidualMethod):
    """Newton's method, with a dogleg trust region that takes over from poor starts.

    It takes full steps for as long as they gain, even uphill, since a stiff kink can be
    crossed no other way. A large Jacobian is reused while they converge quickly. A
    Krylov `linear_solver` makes the method matrix-free. `kappa` and
    `cauchy_termination` are accepted for Optimistix's sake; the shared stopping rule
    replaces both.
    """

    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    kappa: float = 0.01
    linear_solver: lx.AbstractLinearSolver | None = None
    cauchy_termination: bool = True
    verbose: Any = False
    kind: ClassVar[Kind] = "root"

    def reuse_below(self, problem: Problem) -> float:
        return _NEWTON_RATE if problem.size >= _WORTH_REUSING else 0.0

    def model(self, problem: Problem) -> Quadratic:
        model = super().model(problem)
        if isinstance(model, Reusable) and getattr(model, "square", True):
            return dataclasses.replace(model, reuse_below=self.reuse_below(problem))
        return model

    def stages(self, problem: Problem) -> list[Stage]:
        # The driver's stall rule is the watchdog of Nocedal and Wright, section 15.6.
        return [
            Stage(self, _ASTRAY * self.patience, damped=False),
            Stage(self, 2 * self.patience),
            Stage(self, _ASTRAY * _WANDER, from_start=True, damped=False),
        ]

    def start(self, context: Context) -> tuple[Vector, Any]:
        y, region = super().start(context)
        return y, _Memory(region, jnp.zeros((), y.dtype))

    def _full_step(self, context: Context, turn: Turn, last_merit: Scalar) -> Proposal:
        there, model = turn.there, model_of(self, context)
        leapt = ((jnp.abs(there.y) > _LEAP * turn.extent) & (turn.extent > 0)).any()
        better = there.merit < jnp.where(leapt, _AFTER_LEAP, 1) * turn.here.merit
        accepted = turn.deciding(better | is_polished(context, turn))[0]
        trial = context.problem.project(there.y + there.newton)
        goes_on = there.finite & all_finite(trial) & (trial != there.y).any()
        return Proposal(
            trial,
            accepted,
            jnp.where(accepted, estimated_error(context, model, turn), jnp.inf),
            # After an overshoot it may converge for many steps before it sets a record.
            wasted=jnp.where(there.merit < _CONVERGING * last_merit, count(1), _ASTRAY),
            ending=jnp.where(goes_on, RUNNING, STUCK),
            jammed=jnp.asarray(False),
        )

    def step(self, context: Context, turn: Turn, state: Any) -> tuple[Proposal, Any]:
        full = self._full_step(context, turn, state.last_merit), state.region

        def damped() -> tuple[Proposal, Region]:
            # In a batch the others come along. They have no region yet, and its NaN
            # would reach an unrolled derivative.
            own = turn._replace(fresh=turn.fresh | ~turn.damped)
            proposal, region = super(Newton, self).step(context, own, state.region)
            return proposal._replace(wasted=proposal.wasted.astype(np.int32)), region

        proposal, region = when(turn.damped, damped, full)
        return proposal, _Memory(region, turn.there.merit)


class Chord(Newton):
    """Newton's method with one Jacobian, renewed only when convergence slows.

    `linear_solver`, `kappa` and `cauchy_termination` are as for `Newton`.
    """

    def reuse_below(self, problem: Problem) -> float:
        return _CHORD_RATE


class Broyden(Newton):
    """Broyden's (1965) method: one true Jacobian, then rank-one updates to it.

    It suits functions whose Jacobian is costly. The true one is taken again whenever a
    step disappoints. `linear_solver`, `kappa` and `cauchy_termination` are as for
    `Newton`.
    """

    def model(self, problem: Problem) -> Quadratic:
        model = super().model(problem)
        if isinstance(model, LUModel):
            return SecantModel(problem, reuse_below=_BROYDEN_RATE)
        return model

    def reuse_below(self, problem: Problem) -> float:
        return _BROYDEN_RATE
