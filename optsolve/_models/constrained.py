"""The objective and the constraints, each with its first derivative."""

import jax.numpy as jnp
import numpy as np

from optsolve._jax.fusion import once
from optsolve._linear.vectors import all_finite
from optsolve._models.model import Local, Slope
from optsolve._problem.lagrangian import constraint_values
from optsolve._problem.problem import Evaluation
from optsolve._programmes.kkt import FirstOrder


class Constrained(Slope):
    """Its `data` is a `FirstOrder`, with a row for each constraint, then each bound."""

    @property
    def constraints(self) -> int:
        constraints = self.problem.constraints
        return 0 if constraints is None else len(constraints.lower)

    @property
    def is_boxed(self) -> bool:
        """A programme needs a row, so with no other it gets infinite bounds."""
        return self.problem.box is not None or self.constraints == 0

    @property
    def rows(self) -> int:
        return self.constraints + self.is_boxed * self.problem.size

    def at(self, seen: Evaluation) -> Local:
        here, y, blocks = super().at(seen), seen.y, []
        given, box = self.problem.constraints, self.problem.box
        if given is not None and self.constraints:
            values, jacobian, _ = constraint_values(self.problem).with_jacobian(y)
            blocks.append((values, jacobian, given.lower, given.upper))
        if self.is_boxed:
            free = jnp.full_like(y, np.inf)
            limits = (-free, free) if box is None else (box.lower, box.upper)
            blocks.append((y, np.eye(len(y), dtype=y.dtype), *limits))
        rows = once([jnp.concatenate(parts) for parts in zip(*blocks, strict=True)])
        at = FirstOrder(y, here.merit, here.gradient, *rows, boxed=self.is_boxed)
        finite = all_finite(at.values) & all_finite(at.jacobian)
        finite &= ~(jnp.isnan(at.lower) | jnp.isnan(at.upper)).any()
        return here._replace(merit=jnp.where(finite, here.merit, jnp.inf), data=at)
