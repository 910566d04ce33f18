"""Minimisers with no line search."""

from typing import Any, ClassVar

import jax
from jaxtyping import PyTree

from optsolve._linear.vectors import Vector
from optsolve._methods.method import Norm, Stage, check_non_negative
from optsolve._methods.stepping import AbstractSolver
from optsolve._problem.optimality import Kind
from optsolve._problem.problem import Point, Problem


class GradientDescent(AbstractSolver):
    """Gradient descent with a fixed `learning_rate`."""

    learning_rate: Any
    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"

    def __check_init__(self) -> None:
        check_non_negative("GradientDescent", "learning_rate", self.learning_rate)

    def step(self, point: Point, state: None) -> tuple[Vector, None]:
        return point.y - self.learning_rate * point.derivative, state


class OptaxMinimiser(AbstractSolver):
    """Runs an Optax optimiser, such as `optax.adam(1e-2)`, until it converges.

    Args:
        optim: The optimiser. It sees the unknowns as the pytree that `y0` is.
    """

    optim: Any
    rtol: Any = None
    atol: PyTree = None
    norm: Norm = None
    verbose: Any = False
    kind: ClassVar[Kind] = "minimum"

    def __check_init__(self) -> None:
        if not (hasattr(self.optim, "init") and hasattr(self.optim, "update")):
            raise TypeError(
                "`OptaxMinimiser(optim)` needs an optimiser such as `optax.adam(1e-2)` "
                f"as its first argument, but got {self.optim!r}. Optax comes with "
                "`pip install optax`."
            )

    def stages(self, problem: Problem) -> list[Stage]:
        return _OnPytrees(optim=self.optim, problem=problem).stages(problem)

    def step(self, point: Point, state: PyTree) -> tuple[Vector, PyTree]:
        raise TypeError("An `OptaxMinimiser` steps only inside a solve.")


class _OnPytrees(AbstractSolver):
    optim: Any
    problem: Problem
    rtol: None = None
    atol: None = None
    kind: ClassVar[Kind] = "minimum"

    def init(self, y: Vector) -> PyTree:
        return self.optim.init(self.problem.layout.unflatten(y))

    def step(self, point: Point, state: PyTree) -> tuple[Vector, PyTree]:
        problem, layout = self.problem, self.problem.layout
        assert point.derivative is not None
        gradient, y = layout.unflatten(point.derivative), layout.unflatten(point.y)
        extras = {}
        if type(self.optim).__name__ == "GradientTransformationExtraArgs":
            # Optax's own line searches ask for these.
            value_at = lambda y: problem.objective(
                problem.function(problem.project(layout.flatten(y)))[0]
            )
            extras = {"value": point.value, "grad": gradient, "value_fn": value_at}
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes integers and floats
            updates, state = self.optim.update(gradient, state, y, **extras)
        return point.y + layout.flatten(updates), state
