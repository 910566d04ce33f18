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
from optsolve._iteration.acceptance import ACCEPTABLE, GOOD, POOR
from optsolve._iteration.convergence import Evidence, judge
from optsolve._linear.vectors import (
    MANY_ROUNDINGS,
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
from optsolve._problem.optimality import Box
from optsolve._solution import RESULTS, RUNNING, to_code
from optsolve._statistics.mixed.marginal import Mode

# Decrements. Within a standard error the cost is nearly quadratic, and the noise of an
# ODE solve or of rounding may hide a decrease: a smaller decrement then shows one.
# Every mode is sought afresh there, once. Within a tenth, a stall is a success.
_NEAR, _FAINT = 1.0, 0.01
_PATIENCE = 5  # steps there without progress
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


def _model(box: Box, at: Evaluation, scale: Vector) -> _Model:
    free, eps = box.free(at.theta, at.gradient), epsilon(scale.dtype)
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
    trial = box.project(best.theta + model.unscaled(step))
    step = trial - best.theta
    return trial, -dot(step, best.gradient + matvec(best.hessian, step) / 2)


def _evidence(state: State) -> Evidence:
    model, best = state.model, state.best
    newton = model.unscaled(model.parts / model.values)
    tolerance = epsilon(best.cost.dtype) ** (2 / 3)
    # As a parameter runs away, its standard error outgrows the steps that it takes.
    size = jnp.maximum(jnp.abs(best.theta) / 10, 1 / model.scale)
    settled = (jnp.abs(newton) <= _SETTLED * size).all()
    stuck = (state.idle >= _PATIENCE) | (state.radius < tolerance)
    at_floor = stuck & (model.decrement <= _FAINT)
    failures = map(to_code, (RESULTS.nonfinite, RESULTS.stalled))
    evidence = Evidence(
        error=jnp.sqrt(model.decrement / tolerance),
        at_floor=at_floor,
        spurious=~settled,
        diverging=at_floor & ~settled,
        exhausted=stuck,
        failure=jnp.where(state.failed.any(), *failures),
    ).refusing(~best.found.all(), RESULTS.stalled)
    return evidence.refusing(~jnp.isfinite(best.cost), RESULTS.nonfinite_input)


def _ratio(state: State, new: Evaluation, model: _Model, predicted: Scalar) -> Scalar:
    """Of the actual decrease to the predicted one, or a stand-in for it."""
    before = state.model.decrement
    ratio = jnp.where(predicted > 0, (state.best.cost - new.cost) / predicted, -1)
    ratio = jnp.where(before <= _FAINT, -1, ratio)
    rounding = MANY_ROUNDINGS * epsilon(ratio.dtype) * jnp.abs(new.cost)
    hidden = jnp.maximum(before, new.cost - state.best.cost) < _NEAR + rounding
    ratio = jnp.where(hidden & (model.decrement < before) | new.moved, 1, ratio)
    return jnp.where(new.found.all(), ratio, -1)


def _resized(state: State, step: Vector, ratio: Scalar) -> Scalar:
    length = norm(state.model.scale * step)
    grown = jnp.maximum(state.radius, jnp.where(ratio > GOOD, 3 * length, 0))
    return jnp.where(ratio < POOR, length / 3, grown)


def _advance(evaluate: Callable[..., Evaluation], box: Box, state: State) -> State:
    first, best, before = state.evaluations == 0, state.best, state.model.decrement
    trial, predicted = _trial(box, state)
    recheck = state.recheck & (before < _NEAR)
    new = evaluate(jnp.where(first, best.theta, trial), best, recheck)
    model = _model(box, new, state.model.scale)
    ratio = _ratio(state, new, model, predicted)
    accepted, radius = (
        first | (ratio > ACCEPTABLE),
        _resized(state, trial - best.theta, ratio),
    )
    progress = accepted & (model.decrement < before / 4)
    state = State(
        best=select(accepted, new, best),
        model=select(accepted, model, state.model),
        radius=jnp.where(first, jnp.maximum(norm(model.parts), 1), radius),
        failed=~new.found,
        recheck=state.recheck & ~recheck | new.moved,
        idle=jnp.where((before <= _FAINT) & ~progress, state.idle + 1, 0),
        evaluations=state.evaluations + 1,
        code=state.code,
    )
    return state._replace(code=judge(_evidence(state)))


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
