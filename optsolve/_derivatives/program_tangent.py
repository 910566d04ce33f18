"""The derivative of a quadratic programme's solution, from its KKT conditions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from optsolve._batching.containment import invalidate
from optsolve._derivatives.attach import Perturbation, attach_derivative
from optsolve._driver.programme import Optimum
from optsolve._jax.closure import split_arrays
from optsolve._linear.system import constant
from optsolve._linear.vectors import Flag, Scalar, Vector, dot, matvec, vecmat
from optsolve._programmes.basis import FLAT, Basis
from optsolve._programmes.program import Program, Rows
from optsolve._solution import SUCCESS

Pair = tuple[Vector, Rows]

_NOT_UNIQUE = (
    "The derivative of this quadratic programme is undefined: its minimum is not "
    "unique. Add a small multiple of the identity to `P`, which picks one minimum. "
    "`throw=False` gives NaN instead of this error."
)


def _objective(program: Program, x: Vector) -> Scalar:
    return dot(x, matvec(program.hessian, x) / 2 + program.linear)


def _solve_kkt(program: Program, basis: Basis, working: Array, rhs: Pair) -> Pair:
    """The solver's last basis inverts the KKT matrix, so nothing is factorised."""

    # One vector, since JAX 0.10 cannot transpose a solve if only a part is a tangent.
    split = lambda vector: jnp.split(vector, [len(rhs[0])])

    def multiply(vector: Array) -> Array:
        x, duals = split(vector)
        force = vecmat(jnp.where(working, duals, 0), program.rows)
        values = jnp.where(working, matvec(program.rows, x), duals)
        return jnp.concatenate([matvec(program.hessian, x) + force, values])

    def invert(vector: Array) -> Array:
        force, values = split(vector)
        x, duals = basis.solve(lax.stop_gradient(program.hessian), force, values)
        return jnp.concatenate([x, jnp.where(working, duals, values)])

    def refined(multiply: Callable[[Array], Array], vector: Array) -> Array:
        first = invert(vector)
        return first + invert(vector - multiply(first))

    whole = jnp.concatenate(rhs)
    x, duals = split(lax.custom_linear_solve(multiply, whole, refined, symmetric=True))
    return x, duals


def _tangents(
    rebuild: Callable[[list[Any]], tuple[Program, Basis, Array]],
    throw: bool,
    change: Perturbation,
    outputs: list[Array],
    converged: Flag,
) -> list[Array]:
    program, basis, side = rebuild(change.primals)
    x, duals, _ = outputs

    def conditions(*inputs: Array) -> tuple[Pair, Scalar]:
        """Negated; and the Lagrangian, whose change is the minimum's."""
        program = rebuild(list(inputs))[0]
        gaps = jnp.where(side != 0, program.limits(side) - matvec(program.rows, x), 0)
        force = (
            matvec(program.hessian, x) + program.linear + vecmat(duals, program.rows)
        )
        return (-force, gaps), _objective(program, x) - dot(duals, gaps)

    driving, d_minimum = change.push(conditions)
    moved = _solve_kkt(program, constant(basis), side != 0, driving)
    undefined = (basis.roles == FLAT).any() & converged
    error = _NOT_UNIQUE if throw else None
    return [
        *(invalidate(d, undefined, change.tangents, error) for d in moved),
        d_minimum,
    ]


def differentiable(program: Program, optimum: Optimum, throw: bool) -> list[Array]:
    """The minimiser, the duals and the minimum, as functions of `program`."""
    inputs, rebuild = split_arrays((program, optimum.basis, optimum.side))
    outputs = [optimum.x, optimum.duals, _objective(constant(program), optimum.x)]
    solved = optimum.code == SUCCESS
    rule = partial(_tangents, rebuild, throw)
    return attach_derivative(rule, inputs, outputs, solved, solved, throw)
