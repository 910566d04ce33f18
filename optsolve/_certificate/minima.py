"""Whether a point is a minimum, from gradients at points close by.

A difference of gradients is a product with the Hessian `H`. Each probe goes downhill by
the rounding floor, in a direction conjugate to those before it. So the shares of them
that cancel the slope add up to the Newton correction (Nocedal and Wright, section 5.1),
and a share below 1 means that the slope changed sign within the probe. That holds at a
kink too, and not where the slope is infinite or only fades.

A solve ends on a saddle when symmetry hid a direction from it. So each probe has a part
that owes nothing to the gradient, and one that curves down shows where to go on.
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from optsolve._certificate.findings import (
    Candidate,
    Examiner,
    Findings,
    Probe,
)
from optsolve._linear.vectors import (
    Flag,
    Scalar,
    Vector,
    bump,
    count,
    divide,
    dot,
    generic,
    largest,
    mask,
    matvec,
    stack,
    tiny,
    vecmat,
)
from optsolve._models.model import Local
from optsolve._problem.tolerance import noise_share, overflows_soon

# Up to this many unknowns the probes span every direction.
_MOST_PROBES = 8
_BRACKETED = 0.99  # a share of exactly 1 is also what a slope that vanishes gives
_AT_FLOOR = 2  # probes: the most correction that rounding explains
GENERIC = 0.25  # the part of a probe that owes nothing to the gradient
_CLEAR_OF_NOISE = 8
_BENT = 0.01  # of the change in slope. A kink at the start of a probe gives a half
_CANCELLED = 256  # roundings of the whole fall: a slope's, times how far it has led
_ESCAPE = 16  # probes: how far from a saddle to start again


class Record(NamedTuple):
    """Lengths are in units of the probes' reach."""

    # For each probe: the step, `H step`, and what any model makes of that.
    rows: Float[Array, "3 k n"]
    filled: Int[Array, ""]
    failures: Int[Array, ""]  # the latest probes that found no finite value
    bent: Flag  # whether any probe has met something that no parabola fits

    @property
    def turned(self) -> Flag:
        """Whether to probe uphill, since downhill has no value."""
        return self.failures == 1

    @property
    def blind(self) -> Flag:
        return self.failures > 1


class Analysis(NamedTuple):
    pivots: Float[Array, " k"]  # `step . H step`, and no less than `noise`
    shares: Float[Array, " k"]
    resolution: Scalar  # the size of `y`
    noise: Scalar  # the rounding of the gradient
    curves_down: Bool[Array, " k"]
    unresolved: Flag  # whether the noise hid the curvature in some direction
    error: Vector  # the shares of the steps
    unexplained: Vector  # the gradient that is left after that
    remainder: Vector  # a guess at the correction for it
    along_kink: Any = None  # the same by the model here alone, since another's differs


def _is_bent(here: Local, there: Local) -> Flag:
    """The trapezoid rule on the slopes gives a parabola's rise exactly."""
    step = there.y - here.y
    before, after = dot(here.gradient, step), dot(there.gradient, step)
    miss = there.merit - here.merit - (before + after) / 2
    return jnp.abs(miss) > _BENT * jnp.abs(after - before)


class Minimum(Examiner):
    rows: ClassVar[int] = 2  # of the record

    @property
    def reads_model(self) -> bool:
        return True

    def blank(self, y: Vector) -> Any:
        rows = jnp.zeros((self.rows, min(len(y), _MOST_PROBES), len(y)), y.dtype)
        return Record(rows, count(), count(), jnp.asarray(False))

    def _least_sizes(self, candidate: Candidate) -> Vector:
        sizes = self.tolerance.sizes(candidate.extent)
        return jnp.where(sizes > candidate.extent, sizes, 0)

    def _reach(self, candidate: Candidate) -> Vector:
        """The floor. An unknown near zero gets more, or the rounding of the others
        would swamp its probe."""
        floor = self.tolerance.floor(candidate.here.y, candidate.extent)
        return floor + self.problem.epsilon**0.5 * self._least_sizes(candidate)

    def _changes(
        self, candidate: Candidate, there: Local, reach: Vector
    ) -> list[Vector]:
        here, weight = candidate.here, self.model.weight
        change = there.gradient * divide(weight(there), weight(here)) - here.gradient
        free = self.problem.free(here.y, here.gradient)
        return [(there.y - here.y) / reach, mask(free, change) * reach]

    def _recorded(
        self, candidate: Candidate, probe: Probe, old: Record, reach: Vector
    ) -> Record:
        first, there = probe.count == 0, probe.there
        usable = there.finite & (there.y != candidate.here.y).any()
        slot = usable & (jnp.arange(old.rows.shape[1], dtype=np.int32) == old.filled)
        new = stack(self._changes(candidate, there, reach))
        rows = jnp.where(slot[None, :, None], new[:, None], old.rows)
        return Record(
            jnp.where(first, 0, rows),
            jnp.where(first, 0, bump(old.filled, usable)),
            jnp.where(first | usable, 0, old.failures + 1),
            ~first & (old.bent | usable & _is_bent(candidate.here, there)),
        )

    def _analysis(
        self, candidate: Candidate, record: Record, slope: Vector, reach: Vector
    ) -> Analysis:
        steps, images = record.rows[:2]
        resolution = largest(candidate.here.y / reach)
        strongest = largest(images.ravel()) * len(slope) ** 0.5
        noise = 2 * self.problem.epsilon * resolution * strongest + tiny(slope.dtype)
        measured = (steps * images).sum(1)
        pivots = jnp.maximum(measured, noise)
        shares = -matvec(steps, slope) / pivots
        unexplained = slope + vecmat(shares, images)
        used = jnp.arange(len(steps), dtype=np.int32) < record.filled
        # What is unexplained is at least as far off as the weakest probe says.
        weakest = jnp.where(used, pivots / jnp.square(steps).sum(1), jnp.inf).min()
        # Beside the floor of a curved valley, the valley itself seems to curve down.
        valley = largest(slope) / jnp.maximum(resolution, 1)
        return Analysis(
            pivots,
            shares,
            resolution,
            noise,
            curves_down=measured < -_CLEAR_OF_NOISE * (noise + valley),
            unresolved=(used & (measured <= _CLEAR_OF_NOISE * noise)).any(),
            error=vecmat(shares, steps),
            unexplained=unexplained,
            remainder=(jnp.clip(unexplained, -noise, noise) - unexplained) / weakest,
        )

    def _directions(self, candidate: Candidate) -> Any:
        free = self.problem.free(candidate.here.y, candidate.here.gradient)
        return self.problem.size if free is None else free.sum(dtype=np.int32)

    def _is_flat(self, candidate: Candidate, gradient: Vector) -> Flag:
        """Whether the noise of `fn` hides what moving any unknown by its size does."""
        here, objective = candidate.here, self.problem.objective(candidate.value)
        size = jnp.minimum(jnp.abs(objective), candidate.first_objective - objective)
        effects = (
            jnp.abs(gradient)
            * self.model.weight(here)
            * self.tolerance.sizes(candidate.extent)
        )
        return (effects <= noise_share(self.problem) * size).all()

    def _hidden(self, candidate: Candidate, found: Analysis, bracketed: Flag) -> Scalar:
        """The most slope that could go unseen, if a direction showed no curvature."""
        here, problem, resolution = candidate.here, self.problem, found.resolution
        rounding = found.noise * resolution * self.model.weight(here)
        # A gradient that stops dead may have cancelled, at the size that it once had.
        fall = jnp.abs(candidate.first_objective - problem.objective(candidate.value))
        hidden = jnp.where(bracketed, 2, _CLEAR_OF_NOISE) * rounding
        hidden += _CANCELLED * problem.epsilon * fall
        hidden += tiny(fall.dtype) / problem.epsilon
        # Or it may have underflowed, in the reciprocal of a square.
        hidden = jnp.where(overflows_soon(jnp.square(largest(here.y))), jnp.inf, hidden)
        return jnp.where(found.unresolved | ~bracketed, hidden, 0)

    def _lead(
        self, candidate: Candidate, record: Record, found: Analysis, kink: Flag
    ) -> tuple[Vector, Any]:
        """Where to probe next, and how much of a generic direction to add."""
        return -found.unexplained, GENERIC

    def _next_step(
        self, candidate: Candidate, record: Record, found: Analysis, kink: Flag
    ) -> tuple[Vector, Scalar]:
        """Conjugate to the steps so far; and the length of the lead that it follows."""
        (steps, images, *_), here = record.rows, candidate.here
        lead, aside = self._lead(candidate, record, found, kink)
        length, other = largest(lead), generic(len(lead), record.filled, lead.dtype)
        guide = divide(lead, length) + jnp.where(length > 0, aside, 1) * other
        guide = mask(self.problem.free(here.y, here.gradient), guide)
        step = guide - vecmat(matvec(images, guide) / found.pivots, steps)
        return step, length

    def _error(self, candidate: Candidate, correction: Vector) -> Scalar:
        return self.tolerance.error(correction, candidate.here.y)

    def _findings(
        self, candidate: Candidate, record: Record, found: Analysis, reach: Vector
    ) -> Findings:
        """Its `point` is the correction, in probes."""
        here, worst = candidate.here, largest(found.shares)
        bracketed = (worst < _BRACKETED) & ~record.blind
        saddle = found.curves_down.any()
        noisy = self._is_flat(candidate, self.problem.projected(here.y, here.gradient))
        # Where the slope is smooth, a stall leaves a share near `sqrt(epsilon)`. An
        # outside solver may stop further off.
        jumps = (worst > self.problem.epsilon**0.25) & record.bent
        correction = found.error + found.remainder
        needed = jnp.minimum(self._directions(candidate), _MOST_PROBES)
        return Findings(
            correction,
            done=record.blind | saddle | (record.filled >= needed),
            accurate=bracketed & (self._error(candidate, correction * reach) <= 1),
            at_floor=bracketed & (largest(correction) <= _AT_FLOOR) | noisy,
            improvable=saddle,
            at_kink=candidate.stuck & bracketed & jumps & ~noisy,
            hidden=self._hidden(candidate, found, bracketed),
        )

    def _completed(
        self, candidate: Candidate, found: Analysis, findings: Findings, step: Vector
    ) -> Findings:
        """`findings`, given the `step` that would be probed next."""
        # Noise can explain a stall, but so can a fading slope. A new start tells which.
        by_noise = findings.at_floor & (largest(findings.point) > _AT_FLOOR)
        doubtful = candidate.stuck & by_noise
        return findings._replace(improvable=findings.improvable | doubtful)

    def _restart(
        self, candidate: Candidate, found: Analysis, steps: Array, correction: Vector
    ) -> Vector:
        """Off a saddle; or by the correction, as far as a local model is trusted."""
        reach = self._reach(candidate)
        escape = _ESCAPE * vecmat(found.curves_down.astype(reach.dtype), steps)
        sizes = self.tolerance.sizes(candidate.extent)
        stretch = 2 * largest(correction * reach / sizes)
        return jnp.where(
            found.curves_down.any(), escape, correction / jnp.maximum(stretch, 1)
        )

    def examine(
        self, candidate: Candidate, probe: Probe, memory: Any
    ) -> tuple[Findings, Any]:
        here, reach = candidate.here, self._reach(candidate)
        slope = self.problem.projected(here.y, here.gradient) * reach
        record = self._recorded(candidate, probe, memory, reach)
        found = self._analysis(candidate, record, slope, reach)
        findings = self._findings(candidate, record, found, reach)
        step, length = self._next_step(candidate, record, found, findings.at_kink)
        findings = self._completed(candidate, found, findings, length * step)
        step = divide(step, largest(step))
        step = jnp.where((dot(step, slope) > 0) != record.turned, -step, step)
        offset = self._restart(candidate, found, record.rows[0], findings.point)
        offset = jnp.where(findings.done, offset, step)
        point = here.y + reach * jnp.where(jnp.isfinite(offset), offset, 0)
        return findings._replace(point=point), record
