"""Rules for `scan` and `while`.

A short scan is unrolled, which is exact. Otherwise the pattern of one step is found
once, and the carry's dependence is spread along it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from optsolve._jax.sparsity import patterns
from optsolve._jax.sparsity.patterns import Pattern, positions
from optsolve._jax.sparsity.values import Constant, Value, join, seed, separate, size_of

Run = Callable[[Any, Sequence[Value]], list[Value]]

# In units of one equation on small arrays: about a second in all.
_MAX_UNROLLED_COST = 5_000
_ELEMENTS_PER_UNIT_COST = 5_000


def while_loop(
    run: Run, eqn: JaxprEqn, inputs: Sequence[Value]
) -> Sequence[Pattern | None]:
    inputs = inputs[eqn.params["cond_nconsts"] :]
    num_consts = eqn.params["body_nconsts"]
    consts, carry = inputs[:num_consts], inputs[num_consts:]
    return _summarise(run, eqn.params["body_jaxpr"], consts, carry, [], length=None)


def scan(run: Run, eqn: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Pattern | None]:
    params = eqn.params
    if "num_consts" in params:
        num_consts, num_carry = params["num_consts"], params["num_carry"]
    else:
        num_consts, num_carry, _ = map(len, params["ft_in"].unpack())
    consts, rest = inputs[:num_consts], inputs[num_consts:]
    carry, xs = rest[:num_carry], rest[num_carry:]
    body, length = params["jaxpr"], params["length"]
    if _cost(eqn) > _MAX_UNROLLED_COST:
        return _summarise(run, body, consts, carry, xs, length)

    x_avals = body.in_avals[num_consts + num_carry :]
    ys: list[Sequence[Value]] = [()] * length
    for i in range(length)[:: -1 if params["reverse"] else 1]:
        slices = [_slice(x, aval, i) for x, aval in zip(xs, x_avals, strict=True)]
        outputs = run(body, [*consts, *carry, *slices])
        carry, ys[i] = outputs[:num_carry], outputs[num_carry:]
    width = _num_unknowns(inputs)
    return [join([value], width) for value in carry] + [
        join([y[j] for y in ys], width) for j in range(len(eqn.outvars) - num_carry)
    ]


def _cost(eqn: JaxprEqn) -> float:
    size = sum(size_of(var.aval) for var in eqn.outvars)
    inner = sum(_cost(e) for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return repeats * (1 + inner) + size / _ELEMENTS_PER_UNIT_COST


def _num_unknowns(values: Sequence[Value]) -> int:
    widths = (patterns.width(v.pattern) for v in values if v.pattern is not None)
    return next(widths, 0)


def _slice(x: Value, aval: Any, i: int) -> Value:
    if x.pattern is not None:
        return Value(aval, x.pattern[i * size_of(aval) : (i + 1) * size_of(aval)])
    if x.source is not None:
        return Value(aval, source=(Constant(lambda a: [np.asarray(a)[i]], [x]), 0))
    return Value(aval)


def _summarise(
    run: Run,
    body: Any,
    consts: Sequence[Value],
    carry: Sequence[Value],
    xs: Sequence[Value],
    length: int | None,
) -> Sequence[Pattern | None]:
    inputs = [*consts, *carry, *xs]
    width, num_carry = _num_unknowns(inputs), len(carry)
    first_x = len(consts) + num_carry
    active_consts = [i for i, value in enumerate(consts) if value.is_active]
    active_xs = [i for i, value in enumerate(xs, first_x) if value.is_active]

    # One step's pattern, with columns for the active consts, the carry and active xs.
    avals = body.in_avals
    roles = (active_consts, range(len(consts), first_x), active_xs)
    seeded = [i for role in roles for i in role]
    arguments = [*consts, *map(Value, avals[len(consts) :])]
    for i, value in zip(seeded, seed([avals[i] for i in seeded]), strict=True):
        arguments[i] = value
    outputs = run(body, arguments)
    const_size, carry_size, x_size = (
        sum(size_of(avals[i]) for i in role) for role in roles
    )

    def by_role(values: Sequence[Value]) -> tuple[Pattern, Pattern, Pattern]:
        step = join(values, const_size + carry_size + x_size)
        end = const_size + carry_size
        return step[:, :const_size], step[:, const_size:end], step[:, end:]

    const_pattern = join([inputs[i] for i in active_consts], width)
    x_pattern = join([inputs[i] for i in active_xs], width)
    # x_rows[t, j] is the row of `x_pattern` for element j of step t's slices.
    num_steps, blocks, offset = length or 0, [], 0
    for i in active_xs:
        blocks.append(offset + positions((num_steps, size_of(avals[i]))))
        offset += inputs[i].size
    x_rows = np.hstack([np.zeros((num_steps, 0), int), *blocks])

    from_consts, from_carry, from_x = by_role(outputs[:num_carry])
    any_step = patterns.links(np.arange(x_size), x_rows, (x_size, offset))
    start = (
        join(carry, width)
        + patterns.compose(from_consts, const_pattern)
        + patterns.compose(from_x, patterns.compose(any_step, x_pattern))
    )
    carry_pattern = patterns.spread(from_carry, start, length)
    results = separate(carry_pattern, body.out_avals[:num_carry])

    for y in outputs[num_carry:]:
        from_consts, from_carry, from_x = by_role([y])
        shared = patterns.compose(from_consts, const_pattern)
        shared = shared + patterns.compose(from_carry, carry_pattern)
        entries, rows = from_x.tocoo(), positions((num_steps, y.size))
        patterns.check_size(num_steps * entries.nnz)
        own_step = patterns.links(
            rows[:, entries.row], x_rows[:, entries.col], (rows.size, offset)
        )
        results.append(
            patterns.take(shared, np.tile(np.arange(y.size), num_steps))
            + patterns.compose(own_step, x_pattern)
        )
    return results
