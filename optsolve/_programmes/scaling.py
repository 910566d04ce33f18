"""Scaling a programme's rows and columns, so that angles and sizes mean something."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from optsolve._batching.control import while_loop
from optsolve._jax.fusion import once
from optsolve._linear.vectors import (
    Scalar,
    Vector,
    count,
    divide,
    largest,
    matvec,
    normaliser,
    vecmat,
)
from optsolve._programmes.program import Program, Rows

# Each pass takes the units of one more neighbouring unknown out of a sparse row.
_BALANCING_PASSES = 3
# Geometric scaling goes on until a pass changes no column by this many binary digits.
_SETTLED, _MOST_PASSES = 0.125, 64


def _sizes(program: Program) -> Float[Array, "k n"]:
    """The constraints, with the root of the Hessian's diagonal as one more row."""
    general = len(program.rows) - program.boxed * len(program.linear)
    curvature = jnp.sqrt(program.diagonal)[None]
    return jnp.concatenate([jnp.abs(program.rows[:general]), curvature])


def geometric_columns(sizes: Float[Array, "k n"]) -> Vector:
    """The columns' factors that, with some for the rows, bring the entries that are not
    zero nearest to one on a logarithmic scale (Curtis and Reid, 1972).

    Unlike balancing sums, this undoes any change of units, however sparse the matrix.
    """
    present = (sizes > 0) & (sizes < jnp.inf)
    logs, pattern = jnp.log2(jnp.where(present, sizes, 1)), present.astype(sizes.dtype)
    by_row, by_column = ((logs.sum(i), pattern.sum(i)) for i in (1, 0))

    def improve(carry: tuple[Vector, Scalar, Array]) -> tuple[Vector, Scalar, Array]:
        columns, _, passes = carry
        rows = -divide(by_row[0] + matvec(pattern, columns), by_row[1])
        better = -divide(by_column[0] + vecmat(rows, pattern), by_column[1])
        return better, largest(better - columns), passes + 1

    going = lambda carry: (carry[1] > _SETTLED) & (carry[2] < _MOST_PASSES)
    start = jnp.zeros_like(logs[0]), jnp.ones((), logs.dtype), count()
    return 2.0 ** while_loop(going, improve, start, logs)[0]


def natural_units(program: Program) -> Vector:
    """The unknowns' sizes, up to a common factor. The costs relate those that share no
    constraint."""
    costs = jnp.abs(program.linear)[None]
    return geometric_columns(jnp.concatenate([_sizes(program), costs]))


class Scales(eqx.Module):
    """Powers of two: `x = columns * scaled x`, and the rest multiply what they name."""

    columns: Vector
    rows: Rows
    objective: Scalar

    def duals(self, scaled: Rows) -> Rows:
        return scaled * self.rows / self.objective


def equilibrate(program: Program, columns: Vector) -> tuple[Program, Scales]:
    """Balance the sums of the rows and columns, from a first guess at `columns`."""
    sizes = _sizes(program)
    for _ in range(_BALANCING_PASSES):
        sums = once(vecmat(once(divide(1, matvec(sizes, columns))), sizes))
        columns = once(divide(1, sums, columns))
    columns = once(1 / normaliser(columns))
    rows = program.rows * columns[None]
    by_row = once(normaliser(jnp.abs(rows).sum(1)))
    linear, curvature = program.linear * columns, largest(program.diagonal * columns**2)
    objective = once(normaliser(jnp.where(curvature > 0, curvature, largest(linear))))
    scaled = dataclasses.replace(
        program,
        hessian=program.hessian * (objective * columns)[:, None] * columns[None],
        linear=objective * linear,
        rows=by_row[:, None] * rows,
        lower=by_row * program.lower,
        upper=by_row * program.upper,
        penalty=program.penalty * (objective / by_row),
        terms=by_row * program.terms,
        leeway=by_row * program.leeway,
    )
    return once(scaled), Scales(columns, by_row, objective)
