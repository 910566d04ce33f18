"""The derivative of the iterations themselves."""

from collections.abc import Callable
from functools import partial

from jaxtyping import Array

from optsolve._derivatives.attach import Rule
from optsolve._jax.closure import trace
from optsolve._jax.jaxprs import evaluate


def unrolled_rule(iterate: Callable[[], list[Array]]) -> tuple[Rule, list[Array]]:
    """The rule that differentiates `iterate()`, and the traced values that it uses."""
    traced = trace(iterate)
    replay = partial(evaluate, traced.jaxpr)
    return lambda change, *_: change.push(replay), traced.params
