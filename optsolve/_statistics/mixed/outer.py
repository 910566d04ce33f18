"""Newton's method on the population, in a trust region.

The general solvers take a function of the unknowns alone, and would compile it once for
its gradient and again for its Hessian and the errors. Here an evaluation starts from
the last one's modes and is the bulk of the program, so it stands once, in this loop.
The cost is a log likelihood, so Newton's decrement is the squared error in standard
errors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from optsolve._batching.control import select, while_loop
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    count,
    dot,
    epsilon,
    matvec,
    norm,
    vecmat,
)
from optsolve._solution import RESULTS, RUNNING, outcome, to_code
from optsolve._statistics.mixed.marginal import Mode

_ACCEPTABLE, _POOR, _GOOD = 1e-4, 0.25, 0.75  # actual over predicted decrease
# A decrement of 0.03 standard errors. Below it the noise of an ODE solve or of rounding
# may hide a decrease, so steps are judged by the decrement, and a stall is a success.
_FAINT = 1e-3
_PATIENCE = 5  # faint steps without progress
_NEAR = 1.0  # the decrement at which every mode is sought afresh, once
_SETTLED = 0.1  # a step that is small beside the unknown, or its least standard error
_DAMPINGS = 2.0 ** np.arange(-40, 0.5, 0.5)  # shares of one that is surely enough


class Evaluation(NamedTuple):
    theta: Vector
    cost: Scalar
    gradient: Vector
    hessian: Float[Array, "n n"]
    scores: Float[Array, "individuals n"]
    modes: Mode
    found: Bool[Array, " individuals"]
    moved: Flag  # whether somebody's mode changed peak, which changes the cost


class _Model(NamedTuple):
    """The quadratic, in the eigenvectors of the scaled Hessian of the free unknowns."""

    scale: Vector
    values: Vector
    vectors: Float[Array, "n n"]
    parts: Vector  # of the gradient
    free: Bool[Array, " n"]
    saddle: Flag

    @property
    def decrement(self) -> Scalar:
        return jnp.where(self.saddle, np.inf, dot(self.parts, self.parts / self.values))

    def unscaled(self, step: Vector) -> Vector:
        return jnp.where(self.free, matvec(self.vectors, step) / self.scale, 0)


class State(NamedTuple):
    best: Evaluation
    model: _Model
    radius: Scalar
    failed: Bool[Array, " individuals"]  # at the latest trial
    recheck: Flag
    idle: Int[Array, ""]
    evaluations: Int[Array, ""]
    code: Int[Array, ""]


Box = tuple[Vector, Vector]


def held_by(box: Box, at: Evaluation) -> Bool[Array, " n"]:
    low, high = at.theta <= box[0], at.theta >= box[1]
    return low & (at.gradient > 0) | high & (at.gradient < 0) | low & high


def _model(box: Box, at: Evaluation, scale: Vector) -> _Model:
    free, eps = ~held_by(box, at), epsilon(scale.dtype)
    hessian = jnp.where(free[:, None] & free[None] & at.found.all(), at.hessian, 0)
    # The scores give a scale also where the cost happens not to curve.
    information = jnp.where(free & at.found.all(), jnp.square(at.scores).mean(0), 0)
    sizes = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diagonal(hessian)), information))
    scale = jnp.maximum(scale / 2, sizes)
    scale = jnp.where(scale > 0, scale, 1)
    values, vectors = jnp.linalg.eigh(hessian / scale[:, None] / scale[None])
    parts = vecmat(jnp.where(free, at.gradient, 0) / scale, vectors)
    # Where the cost curves down, go as far as if it curved up as much.
    sizes = jnp.maximum(jnp.abs(values), eps ** (2 / 3))
    return _Model(scale, sizes, vectors, parts, free, values[0] < -(eps ** (1 / 3)))


def _trial(box: Box, state: State) -> tuple[Vector, Scalar]:
    """The least damped step that fits the region, and its predicted decrease."""
    model, best, radius = state.model, state.best, state.radius
    shares = np.append(0, _DAMPINGS).astype(radius.dtype)
    dampings = shares[:, None] * (norm(model.parts) / radius)
    steps = -model.parts[None] / (model.values[None] + dampings)
    step = steps[(norm(steps) <= radius).at[-1].set(True).argmax()]
    # On a saddle there is no slope to follow, so go a standard error down its side.
    push = jnp.minimum(radius, 1) * jnp.where(model.parts[0] > 0, -1, 1).astype(
        step.dtype
    )
    stuck = model.saddle & (jnp.abs(step[0]) < jnp.abs(push))
    step = step.at[0].set(jnp.where(stuck, push, step[0]))
    trial = jnp.clip(best.theta + model.unscaled(step), *box)
    step = trial - best.theta
    return trial, -dot(step, best.gradient + matvec(best.hessian, step) / 2)


def _verdict(state: State) -> Int[Array, ""]:
    model, best = state.model, state.best
    newton, eps = model.unscaled(model.parts / model.values), epsilon(best.cost.dtype)
    # As a parameter runs away, its standard error outgrows the steps that it takes.
    size = jnp.maximum(jnp.abs(best.theta) / 10, 1 / model.scale)
    settled = (jnp.abs(newton) <= _SETTLED * size).all()
    stuck = (state.idle >= _PATIENCE) | (state.radius < eps ** (2 / 3))
    close = model.decrement <= jnp.where(stuck, _FAINT, eps ** (2 / 3))
    return outcome(
        (~jnp.isfinite(best.cost), RESULTS.nonfinite_input),
        (~best.found.all(), RESULTS.stalled),
        (close & settled, RESULTS.successful),
        (close & stuck, RESULTS.nonlinear_divergence),
        (stuck & state.failed.any(), RESULTS.nonfinite),
        (stuck, RESULTS.stalled),
    )


def _advance(evaluate: Callable[..., Evaluation], box: Box, state: State) -> State:
    first, best, before = state.evaluations == 0, state.best, state.model.decrement
    trial, predicted = _trial(box, state)
    trial = jnp.where(first, best.theta, trial)
    recheck = state.recheck & (before < _NEAR)
    new = evaluate(trial, best, recheck)
    model, valid = _model(box, new, state.model.scale), new.found.all()

    ratio = jnp.where(valid & (predicted > 0), (best.cost - new.cost) / predicted, -1)
    noise = 4 * epsilon(trial.dtype) * jnp.abs(best.cost)
    faint = valid & (before <= jnp.maximum(_FAINT, 16 * noise))
    ratio = jnp.where(faint, jnp.where(model.decrement < before, 1, -1), ratio)
    accepted = first | (ratio > _ACCEPTABLE) | valid & new.moved
    length = norm(state.model.scale * (trial - best.theta))
    grown = jnp.where(
        ratio > _GOOD, jnp.maximum(state.radius, 3 * length), state.radius
    )
    radius = jnp.where((ratio < _POOR) & ~new.moved, length / 3, grown)
    progress = accepted & (model.decrement < before / 4)
    state = State(
        best=select(accepted, new, best),
        model=select(accepted, model, state.model),
        radius=jnp.where(first, jnp.maximum(norm(model.parts), 1), radius),
        failed=~new.found,
        recheck=state.recheck & ~recheck | new.moved,
        idle=jnp.where(faint & ~progress, state.idle + 1, 0),
        evaluations=state.evaluations + 1,
        code=state.code,
    )
    return state._replace(code=_verdict(state))


def maximise(
    evaluate: Callable[[Vector, Evaluation, Flag], Evaluation],
    start: Evaluation,
    box: Box,
    max_steps: int | None,
    refused: Any,
    observe: Callable[..., None] | None,
) -> State:
    """`start` gives the first `theta` and modes; the rest of it is zeros."""
    one = jnp.ones_like(start.theta)
    state = State(
        best=start,
        model=_Model(0 * one, one, jnp.diag(one), one, one > 0, jnp.asarray(True)),
        radius=one[0],
        failed=jnp.zeros_like(start.found),
        recheck=jnp.asarray(True),
        idle=count(),
        evaluations=count(),
        code=jnp.asarray(refused),
    )

    def going(state: State) -> Flag:
        go = state.code == RUNNING
        return go if max_steps is None else go & (state.evaluations <= max_steps)

    def step(state: State) -> State:
        state = _advance(evaluate, box, state)
        if observe is not None:
            observe(state.evaluations, state.best.cost)
        return state

    state = while_loop(going, step, state)
    tired = to_code(RESULTS.nonlinear_max_steps_reached)
    return state._replace(code=jnp.where(state.code == RUNNING, tired, state.code))
