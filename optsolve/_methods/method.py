"""What the driver asks of a solver."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import PyTree

from optsolve._batching.control import select
from optsolve._jax.closure import is_tracer
from optsolve._jax.fusion import once
from optsolve._linear.vectors import Flag, Scalar, Vector, largest
from optsolve._models.model import Local, Model
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Evaluation, Problem
from optsolve._problem.tolerance import Tolerance
from optsolve._solution import RESULTS, RUNNING

# The method has no step left to try. Whether it is at a solution is not for it to say.
STUCK = np.int32(-2)
# Users judge a root by its residual too, so go one step further unless this far inside.
ROOT_MARGIN = 1e-3
# Corrections that shrink more slowly than this are counted as if they shrank this fast.
_SLOWEST_RATE = 0.9
_JAMMED = 1e-3  # of the full step


class Context(NamedTuple):
    problem: Problem
    y0: Vector
    tolerance: Tolerance
    host: Any = None  # `host(solver, y)` runs an outside solver
    bracket: tuple[Vector, Vector] | None = None  # the bounds, even if it leaves them
    unrolled: int = 0  # checkpoints per level, if the iterations are differentiated


class Turn(NamedTuple):
    """What a method is told of one evaluation."""

    seen: Evaluation
    there: Local  # its model at that point
    here: Local  # and at the best point before it
    fresh: Flag  # whether the method is to start, or start again, with this point
    damped: Any  # as its `Stage` says
    extent: Vector  # the largest that each unknown has been
    first_objective: Scalar
    no_worse: Flag  # whether `there` is as good as `here`, up to rounding

    def deciding(self, accept: Flag) -> tuple[Flag, Local]:
        """Whether the point is accepted, and the best point after that."""
        accepted = once(
            self.there.finite & jnp.where(self.fresh, self.no_worse, accept)
        )
        return accepted, select(accepted, self.there, self.here)


class Proposal(NamedTuple):
    """A method's reply."""

    trial: Vector  # where to evaluate next
    accepted: Flag  # whether the point just evaluated is now the best
    error: Any  # its own estimate, in tolerances. At 1 the certificate is asked
    # What the step counts towards a stall, if it gained nothing. Zero during a search
    # that ends by itself.
    wasted: Any = 1
    ending: Any = RUNNING  # `STUCK`, or a failure that only the method can know of
    jammed: Any = False  # see `is_jammed`


class Stage(NamedTuple):
    """A method's turn at the problem. The next stage takes over if it fails."""

    method: "Method"
    patience: int  # steps without progress before a stall
    retries: bool = False  # whether a stall is answered by starting the stage again
    from_start: bool = False  # from `y0`, not from the best point so far
    damped: bool = True
    most_steps: int = 2**31 - 1


def remaining_error(previous: Scalar, latest: Scalar) -> Scalar:
    """Corrections that keep shrinking at this rate add up to `latest / (1 - rate)`."""
    return latest / (1 - jnp.fmin(latest / previous, _SLOWEST_RATE))


def is_jammed(context: Context, turn: Turn, wanted: Vector) -> Flag:
    """Whether the step just tried was cut to next to nothing of the one `wanted`.

    Against a kink such steps can gain a little each, for ever.
    """
    y, tolerance = turn.here.y, context.tolerance
    floor = tolerance.floor(y, turn.extent)
    taken = largest((turn.there.y - y) / floor)
    return ~turn.fresh & (taken <= 1) & (taken < _JAMMED * largest(wanted / floor))


def with_root_margin(previous: Scalar, latest: Scalar) -> Scalar:
    return jnp.clip(previous, latest, latest / ROOT_MARGIN)


def check_non_negative(owner: str, name: str, value: Any) -> None:
    for leaf in jax.tree.leaves(value):
        if is_tracer(leaf):
            continue
        if not eqx.is_array_like(leaf):
            raise TypeError(
                f"`{owner}({name}=...)` must be a number, but got {leaf!r}. The first "
                "arguments of a solver are `rtol` and `atol`."
            )
        if not np.all(np.asarray(leaf) >= 0):
            raise ValueError(
                f"`{owner}({name}=...)` must not be negative or NaN, but got {leaf}."
            )


class Solver(eqx.Module):
    """Anything that can be passed as `solver`."""

    rtol: eqx.AbstractVar[Any]
    atol: eqx.AbstractVar[PyTree]
    # By default `rtol = eps^p` and `atol = eps^q |y0|`. Only the start says what units
    # an unknown is in, and that `atol` is what lets it converge to zero.
    default_powers: ClassVar[tuple[float, float]] = (2 / 3, 1.5)

    def __check_init__(self) -> None:
        check_non_negative(type(self).__name__, "rtol", self.rtol)
        check_non_negative(type(self).__name__, "atol", self.atol)

    @abc.abstractmethod
    def stages(self, problem: Problem) -> list[Stage]:
        """The methods to try in turn, each only if those before it failed."""


class Method(Solver):
    """One algorithm, as a state machine: told a value, it proposes the next point.

    The driver evaluates the function, keeps trial points within the bounds, remembers
    the best, and stops. A state holds arrays only.
    """

    kind: eqx.AbstractClassVar[Kind]
    patience: ClassVar[int] = 4
    retries: ClassVar[bool] = False
    starts_at_y0: ClassVar[bool] = True  # and so fails if `fn` is not finite there
    takes_constraints: ClassVar[bool] = False  # if so it reports `Multipliers`
    refusal: ClassVar[RESULTS | None] = None  # its own name for ending at no solution

    def check(self, problem: Problem) -> None:
        """Raise if this method cannot solve `problem`."""

    def stages(self, problem: Problem) -> list[Stage]:
        return [Stage(self, self.patience, self.retries)]

    def model(self, problem: Problem) -> Model:
        """What it needs to know at each point."""
        return Model(problem)

    def tolerance_at(self, tolerance: Tolerance, here: Local) -> Tolerance:
        return tolerance

    def report(self, state: Any) -> Any:
        """What it has found at the best point, besides `y`."""

    def leaves_bracket(self) -> bool:
        return False

    def is_smooth(self) -> bool:
        """Whether its iterates are differentiable functions of the problem."""
        return True

    def forms_matrix(self, problem: Problem) -> bool:
        """Whether it holds a dense matrix, so that the adjoint may too."""
        return False

    def krylov(self, problem: Problem) -> tuple[lx.AbstractLinearSolver, bool] | None:
        """Its iterative linear solver, and whether that solves the normal equations."""
        return None

    @abc.abstractmethod
    def start(self, context: Context) -> tuple[Vector, Any]:
        """The first point to evaluate, and the state."""

    @abc.abstractmethod
    def step(
        self, context: Context, turn: Turn, state: Any
    ) -> tuple[Proposal, Any]: ...


def model_of(method: Method, context: Context) -> Any:
    model = method.model(context.problem)
    return dataclasses.replace(model, differentiable=context.unrolled > 0)


Norm = Callable[[PyTree], Scalar] | None
