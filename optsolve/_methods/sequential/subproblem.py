"""SQP's local model: a convex, elastic quadratic programme for the step.

The Lagrangian's Hessian is made positive definite while it is factorised on the last
working set. Near a minimum that changes it only across the active constraints, which
leaves the step Newton's own, as in Gill and Wong's convexification schemes. The
linearised constraints are elastic, so there is a step even when they contradict each
other (Nocedal and Wright, section 18.5).
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optsolve._batching.control import when
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Flag,
    Matrix,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    entry,
    epsilon,
    largest,
    matmul,
    matvec,
    stack,
)
from optsolve._programmes.basis import (
    Basis,
    Pivot,
    best,
    conjugate,
    flat_level,
    negligible,
    spanning,
)
from optsolve._programmes.homotopy import follow
from optsolve._programmes.kkt import FirstOrder
from optsolve._programmes.path import OPTIMAL, Path, Sides, is_working
from optsolve._programmes.program import Program, Rows
from optsolve._programmes.scaling import Scales, equilibrate

# For each unknown and row: far more than a sound subproblem takes.
_MOST_PIVOTS = 10
# Two forms of one curved constraint have linearisations that disagree a little. A row
# that the others bring to this share of its violation needs no place of its own.
_LEEWAY = 0.5


class Trust(NamedTuple):
    """How far the model is believed."""

    size: Vector  # of each unknown
    radius: Scalar  # the longest step along any one direction, in sizes
    boldness: (
        Scalar  # how many times the usual step to take where the model curves down
    )
    level: Scalar  # how much the objective changes over a size
    penalty: Rows


class Step(NamedTuple):
    direction: Vector
    side: Sides
    duals: Rows  # of the problem itself
    prices: Rows  # the sizes of the convex model's duals
    basis: Basis
    is_newton: Flag  # whether the curvature that was added left it unchanged
    is_flat: Flag  # whether any was added along the working set
    solved: Flag
    saddle: Vector  # a direction of negative curvature, one size long; or zero


def _curvature_weights(hessian: Matrix, trust: Trust) -> Vector:
    """Stands in for the diagonal, which an indefinite matrix may lack."""
    floor = epsilon(hessian.dtype) * trust.level / trust.size**2
    # Two passes of Ruiz's equilibration, from the unknowns' sizes.
    improve = lambda size: once(matvec(jnp.abs(hessian), size) / size + floor)
    return improve(1 / jnp.sqrt(improve(trust.size)))


class _Convex(NamedTuple):
    """`program`'s Hessian is the given one plus `normals^T diag(added) normals`."""

    program: Program
    basis: Basis
    normals: Matrix  # a row that only one direction changes, for each direction
    added: Vector
    curves_down: Array  # for each direction, before that


def _convexify(program: Program, priority: Rows, trust: Trust) -> _Convex:
    def decide(pivot: Pivot) -> tuple[Scalar, Array]:
        reach, dtype = largest(pivot.direction / trust.size), trust.size.dtype
        slope = jnp.abs(dot(pivot.direction, program.linear))
        # With neither slope nor curvature, prefer not to move.
        flat = jnp.abs(pivot.curvature) <= flat_level(jnp.ones_like(reach))
        slope += jnp.where(flat, epsilon(dtype) ** 0.5 * trust.level * reach, 0)
        within_radius = slope * reach / (trust.radius * pivot.square)
        # As Gill and Murray do, keep the factors bounded. A definite matrix passes.
        stable = largest(jnp.where(pivot.rivals, pivot.coupling, 0))
        down = (pivot.curvature < -negligible(dtype)) & ~pivot.is_active
        flipped = jnp.abs(pivot.curvature) / jnp.where(down, trust.boldness, 1)
        used = jnp.maximum(flipped, jnp.maximum(within_radius, stable))
        added = pivot.square * (used - pivot.curvature)
        return used, stack([added, down.astype(dtype)])

    basis, hessian = spanning(program.rows, priority), program.hessian
    weights = _curvature_weights(hessian, trust)
    basis, (added, down) = conjugate(basis, hessian, weights, decide, 2)
    identity = np.eye(len(added), dtype=added.dtype)
    normals = once(jnp.where(basis.active[:, None], basis.take(program.rows), identity))
    convex = lambda: hessian + matmul(normals.T, added[:, None] * normals)
    hessian = once(when((added > 0).any(), convex, hessian))
    program = dataclasses.replace(program, hessian=hessian)
    return _Convex(program, basis, normals, added, down > 0)


def _saddle(at: FirstOrder, basis: Basis, curves_down: Array, size: Vector) -> Vector:
    """The direction that curves down most, the way that is more feasible."""
    reaches = jnp.abs(basis.directions / size[None]).max(1)
    k = best(jnp.where(curves_down, 1 / reaches, 0))
    direction = entry(basis.directions, k) / entry(reaches, k)
    change, unit = matvec(at.jacobian, direction), divide(1, at.moved_by(size))
    forth, back = (dot(unit, at.violation(at.values + x)) for x in (change, -change))
    return jnp.where(back < forth, -direction, direction)


def _warm_start(
    at: FirstOrder, program: Program, trust: Trust, side: Sides, duals: Rows
) -> tuple[_Convex, Path]:
    """The last working set, with the rows that were left violated still so."""
    equal = at.lower == at.upper
    violated = (jnp.abs(side) == 2) & (at.violation(at.values) > 0)
    # A row with no dual is left out, so that a saddle is seen where it only touches.
    # Bounds go early, since they leave exact zeros in the basis.
    priority = 1 + 2 * equal.astype(duals.dtype) + at.is_bound.astype(duals.dtype)
    priority = jnp.where((equal | (duals != 0)) & ~violated, priority, 0)
    convex = _convexify(program, priority, trust)
    held = convex.basis.working(len(side))
    side = jnp.where(
        held, jnp.where(equal, 1, jnp.sign(side)), jnp.where(violated, side, 0)
    )
    paid = jnp.where(side < 0, -program.penalty, program.penalty)
    duals = jnp.where(held, duals, jnp.where(violated, paid, 0))
    return convex, Path.start(convex.basis, side, duals)


def _step(
    at: FirstOrder, convex: _Convex, path: Path, scales: Scales, size: Vector
) -> Step:
    # Curvature added across a row that stays active only shifts that row's dual.
    first, shift = convex.basis, once(convex.added * matvec(convex.normals, path.x))
    stays = first.active & first.take(is_working(path.side))
    own = path.duals + first.scatter(jnp.where(stays, shift, 0), len(path.side))
    duals = scales.duals(path._replace(duals=own).signed_duals(convex.program))
    saddle = lambda: _saddle(at, first.unscaled(scales), convex.curves_down, size)
    return Step(
        path.x * scales.columns,
        path.side,
        duals,
        jnp.abs(scales.duals(path.duals)),
        path.basis.unscaled(scales),
        ((shift == 0) | stays).all(),
        ((convex.added > 0) & ~stays).any(),
        (path.code == OPTIMAL) & all_finite(path.x) & all_finite(duals),
        when(convex.curves_down.any(), saddle, jnp.zeros_like(size)),
    )


def subproblem(
    at: FirstOrder, hessian: Matrix, trust: Trust, side: Sides, duals: Rows
) -> Step:
    """The step from `at`, starting from the sides and duals of the last one."""
    limits = at.lower - at.values, at.upper - at.values
    terms = jnp.where(at.is_bound, 0, at.terms)
    softness = trust.penalty, terms, _LEEWAY * at.violation(at.values)
    program = Program(hessian, at.gradient, at.jacobian, *limits, *softness, at.boxed)
    program, scales = equilibrate(program, trust.size)
    scaled = trust._replace(
        size=trust.size / scales.columns, level=trust.level * scales.objective
    )
    duals = duals * scales.objective / scales.rows
    convex, path = _warm_start(at, program, scaled, side, duals)
    # The next step makes up for any error in this one, so it need not be refined.
    path = follow(
        convex.program, path, _MOST_PIVOTS * sum(at.jacobian.shape), refine=False
    )
    return once(_step(at, convex, path, scales, trust.size))
