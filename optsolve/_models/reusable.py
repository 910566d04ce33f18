"""Models that can keep a Jacobian and its factors for several steps."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float

from optsolve._batching.control import branch
from optsolve._linear.vectors import Flag, Vector, norm
from optsolve._models.model import Local, Quadratic
from optsolve._problem.problem import Evaluation


class Linearised(NamedTuple):
    residual: Float[Array, " m"]
    jacobian: Any
    factors: Any


class Reusable(Quadratic):
    # The Jacobian is kept while each step cuts the residual to this share.
    reuse_below: float = eqx.field(static=True, default=0.0, kw_only=True)

    @abc.abstractmethod
    def linearised(self, seen: Evaluation) -> Linearised: ...

    @abc.abstractmethod
    def solved(self, y: Vector, data: Linearised) -> Local: ...

    def reused(self, seen: Evaluation, last: Local) -> Linearised:
        return last.data._replace(residual=seen.value)

    def at(self, seen: Evaluation) -> Local:
        return self.solved(seen.y, self.linearised(seen))

    def updated(self, seen: Evaluation, last: Local, wanted: Flag) -> tuple[Local, Any]:
        if not self.reuse_below:
            return self.at(seen), self.derivative is None
        reuse = wanted & (norm(seen.value) <= self.reuse_below * last.merit)
        data = branch(
            reuse, lambda: self.reused(seen, last), lambda: self.linearised(seen)
        )
        return self.solved(seen.y, data), ~reuse
