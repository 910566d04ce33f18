"""What detection knows about each array in a jaxpr."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context

from optsolve._jax.sparsity import patterns
from optsolve._jax.sparsity.patterns import Pattern, Shape


class Constant:
    """The outputs of an equation on constants, computed only if a rule asks.

    Each eager operation costs a compilation, and most constants are never looked at.
    """

    def __init__(
        self, compute: Callable[..., Sequence[Any]], inputs: Sequence["Value"] = ()
    ) -> None:
        self._compute = compute
        self._inputs = [value.source for value in inputs if value.source is not None]
        self._is_done = False
        self._outputs: Sequence[Any] | None = None

    def outputs(self) -> Sequence[Any] | None:
        # An explicit stack, as an unrolled loop makes chains too long to recurse on.
        pending: list[Constant] = [self]
        while pending:
            waiting = [c for c, _ in pending[-1]._inputs if not c._is_done]
            if waiting:
                pending.extend(waiting)
            elif not (ready := pending.pop())._is_done:
                ready._evaluate()
        return self._outputs

    def _evaluate(self) -> None:
        self._is_done = True
        inputs, self._inputs = self._inputs, []
        arguments = []
        for constant, index in inputs:
            if constant._outputs is None:
                return
            arguments.append(constant._outputs[index])
        try:
            with eval_context():
                self._outputs = self._compute(*arguments)
        except Exception:
            # A collective, say, cannot run by itself. Unknown is always safe.
            self._outputs = None


@dataclass(frozen=True)
class Value:
    aval: Any
    pattern: Pattern | None = None  # None: no derivative with respect to the unknowns.
    source: tuple[Constant, int] | None = None
    # The primitive at which the pattern outgrew memory. That is an error only if the
    # value goes on to reach the output.
    too_dense_at: str | None = None

    @property
    def shape(self) -> Shape:
        return shape_of(self.aval)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_active(self) -> bool:
        return self.pattern is not None or self.too_dense_at is not None

    def constant(self) -> np.ndarray | None:
        if self.source is None:
            return None
        constant, index = self.source
        outputs = constant.outputs()
        return None if outputs is None else np.asarray(outputs[index])


def known(aval: Any, array: Any) -> Value:
    if isinstance(array, Tracer):
        return Value(aval)
    if isinstance(array, (bool, int, float, complex)):
        return Value(aval, source=(Constant(lambda: [np.array(array, aval.dtype)]), 0))
    return Value(aval, source=(Constant(lambda: [array]), 0))


def shape_of(aval: Any) -> Shape:
    return tuple(getattr(aval, "shape", ()))


def size_of(aval: Any) -> int:
    return math.prod(shape_of(aval))


def has_derivative(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, np.inexact)


def seed(avals: Sequence[Any]) -> list[Value]:
    """Values whose elements, end to end, are the unknowns."""
    pieces = separate(patterns.identity(sum(map(size_of, avals))), avals)
    return [Value(aval, piece) for aval, piece in zip(avals, pieces, strict=True)]


def join(values: Sequence[Value], num_columns: int) -> Pattern:
    """The pattern of the values' elements, end to end."""
    if any(value.too_dense_at is not None for value in values):
        raise patterns.TooDenseError
    pieces = [
        patterns.empty(v.size, num_columns) if v.pattern is None else v.pattern
        for v in values
    ]
    return patterns.stack(pieces or [patterns.empty(0, num_columns)])


def separate(joined: Pattern, avals: Sequence[Any]) -> list[Pattern | None]:
    """The inverse of `join`."""
    edges = pairwise(accumulate(map(size_of, avals), initial=0))
    return [
        joined[start:stop] if has_derivative(aval) and stop > start else None
        for aval, (start, stop) in zip(avals, edges, strict=True)
    ]
