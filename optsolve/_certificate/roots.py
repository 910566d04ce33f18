"""Whether a point is a root.

A short Newton correction does not prove it: the correction is short next to a pole
too, or where the slope is infinite. So each residual must also be small beside its own
change over a probe as long as the rounding floor. Moving away from a pole changes a
residual by less than its size, however far one goes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from optsolve._batching.control import select
from optsolve._certificate.findings import (
    SINGULAR,
    STALLED,
    Candidate,
    Examiner,
    Findings,
    Probe,
)
from optsolve._linear.vectors import (
    FEW_ROUNDINGS,
    Flag,
    Scalar,
    Vector,
    all_finite,
    divide,
    dot,
    generic,
    largest,
    norm,
    tiny,
)

# So many Newton corrections change a residual by twice its size, even at a double root.
_OVERSHOOT = 16
# In a large system, one probe leaves some residual unchanged by chance. With no
# Jacobian, a second probe shows a slow mode that a fast one hid, and a stall gets more.
_MOST_PROBES, _PROBES_AT_CONVERGENCE, _PROBES_AT_STALL = 4, 2, 6
# A solve that has gone this far beyond its start must cut the residual to this share,
# or in half precision to its rounding.
_FAR, _FALLEN = 8, 1e-3
_COARSEST = 1e-3  # of an unknown: the most error that rounding inside `fn` excuses
_SLOWER = 4  # than the slowest mode that the probes have shown, another may be
_MOST_OF_IT = 0.5  # of the squared residual

Changes = Float[Array, " m"]


def widest_changes(candidate: Candidate, probe: Probe, before: Changes) -> Changes:
    """The most that any probe has changed each residual."""
    change = jnp.abs(probe.seen.value - candidate.value)
    widest = jnp.where(jnp.isfinite(change), jnp.maximum(before, change), before)
    return jnp.where(probe.count == 0, 0, widest)


def vanishes(candidate: Candidate, changes: Changes) -> Flag:
    return (2 * jnp.abs(candidate.value) <= changes).all()


class Root(Examiner):
    """The error is the Newton correction, if the model has one."""

    def blank(self, y: Vector) -> Any:
        return jnp.zeros(self.problem.outputs, y.dtype), jnp.asarray(False)

    def _is_within(self, candidate: Candidate, changes: Changes, error: Vector) -> Flag:
        """Whether such an error in `y` moves each residual by as much as it is."""
        floor = self.tolerance.floor(candidate.here.y, candidate.extent)
        moved = changes * largest(error / floor)
        moved = self.problem.optimality.rounding(moved, error)
        return (jnp.abs(candidate.value) <= moved).all()

    def _is_reachable(self, candidate: Candidate, changes: Changes) -> Any:
        """Whether the correction removes the residual. A bound, or a surplus equation,
        can leave it short and yet lead to no root."""
        here = candidate.here
        if here.decrement is None:
            return True
        negligible = self._is_within(candidate, changes, self.tolerance.at(here.y))
        return (here.decrement >= _MOST_OF_IT) | negligible

    def _with_hidden(
        self, findings: Findings, candidate: Candidate, changes: Changes
    ) -> Findings:
        problem, y = self.problem, candidate.here.y
        first = jnp.sqrt(2 * candidate.first_objective)
        epsilon, far = problem.epsilon, largest(y) > _FAR * largest(candidate.y0)
        # A residual that no probe changed may have cancelled, or have underflowed while
        # the rounding of the others hid it.
        floor = self.tolerance.floor(y, candidate.extent)
        others = FEW_ROUNDINGS * largest(changes) * largest(problem.spacing(y) / floor)
        hidden = epsilon * first + jnp.where(far, others, 0)
        hidden = jnp.where((changes == 0).any(), hidden, 0)
        hidden += tiny(y.dtype) / epsilon
        # A fixed point's residual is a difference, which far out is all rounding.
        rounding = problem.optimality.rounding(0, FEW_ROUNDINGS * epsilon * largest(y))
        hidden += jnp.where(far, rounding * epsilon**-0.2, 0)
        # And there the floor is wider than the function's own features.
        left = rounding + jnp.where(findings.accurate, 0, candidate.here.merit)
        passed = findings.accurate | findings.at_floor
        fallen = max(_FALLEN, 2 * FEW_ROUNDINGS * epsilon) * first
        hidden = jnp.where(passed & far & (left > fallen), jnp.inf, hidden)
        return findings._replace(hidden=hidden)

    def _next_probe(
        self,
        candidate: Candidate,
        probe: Probe,
        newton: Vector,
        short: Array,
        floor: Vector,
    ) -> Vector:
        aside = floor * generic(len(floor), probe.count, floor.dtype)
        step = jnp.where(probe.count == 0, jnp.copysign(aside, newton), aside)
        step += jnp.where(short, _OVERSHOOT * newton, 0)
        # A root may lie at the edge of where the function is defined.
        undefined = (probe.count > 0) & ~all_finite(probe.seen.value)
        return self.within_bounds(candidate.here.y, jnp.where(undefined, -step, step))

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        here, changes = candidate.here, widest_changes(candidate, probe, memory[0])
        floor = self.tolerance.floor(here.y, candidate.extent)
        newton = jnp.zeros_like(floor) if here.newton is None else here.newton
        # If the first probe changed nothing, rounding inside `fn` is coarser than it.
        constant = (changes == 0).all()
        coarse = jnp.where(probe.count > 1, memory[1], constant & (probe.count == 1))
        short = jnp.abs(newton) <= floor + jnp.where(coarse, _COARSEST * abs(here.y), 0)
        holds = vanishes(candidate, changes)
        reached = holds & self._is_reachable(candidate, changes)
        # The only test where the Jacobian is singular, as when a quantity is conserved.
        rounding = FEW_ROUNDINGS * self.problem.spacing(here.y)
        at_floor = reached & short.all()
        at_floor |= holds & self._is_within(candidate, changes, rounding)
        accurate = reached & (self.tolerance.error(newton, here.y) <= 1)
        enough = jnp.where(candidate.stuck, at_floor, holds)
        enough |= probe.count >= _MOST_PROBES
        findings = Findings(
            self._next_probe(candidate, probe, newton, short, floor),
            done=(probe.count > 0) & enough,
            accurate=accurate,
            at_floor=at_floor,
            failure=jnp.where(constant, SINGULAR, STALLED),
        )
        return self._with_hidden(findings, candidate, changes), (changes, coarse)


class _Recurrence(NamedTuple):
    """Lengths are in floors. `C` is the Jacobian of the residual `c`."""

    unexplained: Vector  # `c + C error`
    error: Vector
    direction: Vector
    image: Vector  # `C direction`, of unit length
    weakest: Scalar  # the least that `C` has stretched a probe

    @classmethod
    def begin(cls, residual: Vector) -> "_Recurrence":
        zeros = jnp.zeros_like(residual)
        return cls(residual, zeros, zeros, zeros, zeros[0] + jnp.inf)

    def most_error(self, noise: Scalar) -> Vector:
        """What is unexplained is at least as far off as the weakest probe says."""
        left = norm(self.unexplained)
        beyond_noise = divide(jnp.maximum(left - noise, 0), left)
        rest = _SLOWER * jnp.abs(self.unexplained) * beyond_noise / self.weakest
        return jnp.abs(self.error) + rest


class FixedPoint(Root):
    """Measures the error of an iteration that has no Jacobian.

    Its own step is no measure: that is short in any slow direction. But differences of
    the residual are products with its Jacobian, and conjugate residuals (Saad, 2003,
    section 6.9) on them solve `C error = -c`.
    """

    def blank(self, y: Vector) -> Any:
        return jnp.zeros_like(y), _Recurrence.begin(jnp.zeros_like(y))

    def _extended(
        self, old: _Recurrence, step: Vector, change: Vector, noise: Scalar
    ) -> _Recurrence:
        overlap = dot(change, old.image)
        step, change = step - overlap * old.direction, change - overlap * old.image
        # A change within the noise shows only that the slope is no larger than that.
        size = jnp.maximum(norm(change), noise) + tiny(step.dtype)
        direction, image = step / size, change / size
        share = -dot(old.unexplained, image)
        return _Recurrence(
            old.unexplained + share * image,
            old.error + share * direction,
            direction,
            image,
            jnp.minimum(old.weakest, size / norm(step)),
        )

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        y, changes = candidate.here.y, widest_changes(candidate, probe, memory[0])
        floor = self.tolerance.floor(y, candidate.extent)
        noise = FEW_ROUNDINGS * norm(self.problem.spacing(y) / floor)
        step, change = probe.seen.y - y, probe.seen.value - candidate.value
        found = select(
            probe.count > 0,
            self._extended(memory[1], step / floor, change / floor, noise),
            _Recurrence.begin(candidate.value / floor),
        )
        error = found.most_error(noise)
        most = jnp.where(candidate.stuck, _PROBES_AT_STALL, _PROBES_AT_CONVERGENCE)
        enough = probe.count >= jnp.minimum(most, len(y))
        enough |= ~(norm(found.unexplained) > noise)
        direction = divide(found.unexplained, largest(found.unexplained), 1)
        accurate = self.tolerance.error(error * floor, y) <= 1
        findings = Findings(
            self.within_bounds(y, floor * direction),
            done=(probe.count > 0) & enough,
            accurate=accurate,
            at_floor=largest(error) <= 1 + noise / found.weakest,
        )
        return self._with_hidden(findings, candidate, changes), (changes, found)
