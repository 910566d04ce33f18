"""What the driver asks of a solver."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import PyTree

from optsolve._iteration.convergence import Evidence
from optsolve._iteration.tolerance import Tolerance
from optsolve._jax.closure import is_tracer
from optsolve._linear.vectors import Flag, Scalar, Vector
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem

_SPARE_SHARE = 0.1  # of `max_steps`: what a stage may spend on a long shot


class Context(NamedTuple):
    problem: Problem
    y0: Vector
    tolerance: Tolerance
    host: Callable[[Callable[..., Any], Vector], Vector]  # runs an outside solver
    bracket: tuple[Vector, Vector] | None  # the bounds, even if a method may leave them
    unrolled: int = 0  # checkpoints per level, if the iterations are differentiated


class Proposal(NamedTuple):
    """A solver's reply to one evaluation."""

    trial: Vector  # where to evaluate next
    accepted: Flag  # whether the point just evaluated is now the answer so far
    evidence: Evidence  # about that answer
    jacobians: Any = 0  # how many the solver took for itself


class Stage(NamedTuple):
    method: "Method"
    restart: bool = False  # from `y0`, not from the best point so far
    most_steps: int | None = None  # before the next stage takes over
    second_opinion: bool = False  # whether it also runs after a success, to look lower
    wanted_steps: int = 0  # more than `most_steps`, if the solve has plenty to spare

    def step_limit(self, budget: int | None) -> int | None:
        if self.most_steps is None:
            return None
        spare = self.wanted_steps if budget is None else int(_SPARE_SHARE * budget)
        return max(self.most_steps, min(self.wanted_steps, spare))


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
    """One algorithm, as a state machine: it is told a value and asks for the next.

    The driver evaluates the function, keeps trial points within the bounds, counts, and
    remembers the answer. A method never judges it. A state holds arrays only.
    """

    kind: eqx.AbstractClassVar[Kind]
    takes_constraints: ClassVar[bool] = False  # if so its state has `duals` and `side`

    def check(self, problem: Problem) -> None:
        """Raise if this method cannot solve `problem`."""

    def leaves_bracket(self) -> bool:
        return False

    def stages(self, problem: Problem) -> list[Stage]:
        return [Stage(self)]

    @abc.abstractmethod
    def wants_derivative(self, problem: Problem) -> bool:
        """Whether each `Point` should come with its derivative."""

    def blank_point(self, problem: Problem, y: Vector) -> Point:
        """Zeros, in the shape of what it is told."""
        shape = () if self.kind == "minimum" else (problem.outputs,)
        derivative = jnp.zeros((*shape, len(y)), y.dtype)
        wanted = self.wants_derivative(problem)
        return Point(y, jnp.zeros(shape, y.dtype), derivative if wanted else None)

    def is_smooth(self) -> bool:
        """Whether its iterates are differentiable functions of the problem."""
        return True

    def checks_finiteness(self) -> bool:
        """Whether it finds a non-finite value or derivative for itself, for free."""
        return False

    def forms_matrix(self, problem: Problem) -> bool:
        """Whether it holds a dense matrix, so that the adjoint may too."""
        return False

    def krylov(self, problem: Problem) -> tuple[lx.AbstractLinearSolver, bool] | None:
        """Its iterative linear solver, and whether that solves the normal equations."""
        return None

    def has_quick_pass(self, problem: Problem) -> bool:
        return False

    def quick_pass(
        self, context: Context, point: Point, finite: Flag, state: Any
    ) -> tuple[Flag, Proposal, Any]:
        """Whether the evaluation needs nothing more, and the reply to it. If it does,
        `advance` is told the same point, with the state that this returns.

        The driver repeats it in a loop of its own, which carries only what it changes.
        """
        raise TypeError(f"`{type(self).__name__}` has no quick pass.")

    @abc.abstractmethod
    def start(self, context: Context, y: Vector) -> tuple[Vector, Any]:
        """The first point to evaluate, and the state."""

    @abc.abstractmethod
    def advance(
        self, context: Context, point: Point, finite: Flag, state: Any
    ) -> tuple[Proposal, Any]: ...


Norm = Callable[[PyTree], Scalar] | None
