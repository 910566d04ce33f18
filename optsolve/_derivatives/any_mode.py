"""Making a function that allows one derivative mode allow all of them.

The implicit rule needs second derivatives, and reverse mode on top. An ODE solve
offers forward mode alone. So we form its Jacobian as a matrix in the mode that works,
and apply that: a matrix product can be transposed, and the matrix is differentiated in
turn by the same means.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from optsolve._batching.containment import invalidate
from optsolve._batching.scheduled import scheduled
from optsolve._derivatives.attach import Perturbation, is_inexact
from optsolve._jax.closure import Closure
from optsolve._jax.jaxprs import all_equations, evaluate
from optsolve._jax.modes import forward_variant, supported_modes
from optsolve._linear.vectors import vecmat
from optsolve._problem.layout import Layout
from optsolve._problem.problem import Problem, check_dense_size, directions

Function = Callable[..., list[Array]]

_DIRECTIONS_AT_ONCE = 32
_FEW_INPUTS = 16
_LARGEST_MATRIX = 2**22


class FirstOrderOnlyError(TypeError):
    """`fn` has no second derivatives."""


@contextmanager
def _reverse_errors() -> Iterator[None]:
    """The first reverse pass is known to work, so one that fails is a second."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise FirstOrderOnlyError(
            "This derivative needs second derivatives of `fn`, but `fn` allows only "
            "first-order reverse mode, through a `custom_vjp` or Diffrax's "
            "`BacksolveAdjoint`. Use Diffrax's default adjoint, or a `jax.custom_jvp`."
        ) from error


def _with_jacobian(
    function: Function, live: list[bool], forward: bool, *xs: Array
) -> Any:
    """The outputs, and their Jacobian with a row for each live input."""

    def both(*xs: Array) -> tuple[Array, list[Array]]:
        outputs = function(*xs)
        return Layout.of(outputs).flatten(outputs), outputs

    flat, x = Perturbation(list(xs), live, []).flattened(both, forward)
    if forward:
        push = lambda v: jax.jvp(flat, (x,), (v,), has_aux=True)[1:]
        if len(x) <= 2 * _DIRECTIONS_AT_ONCE:
            rows, outputs = jax.vmap(push, out_axes=(0, None))(directions(len(x), x))
            return [*outputs, rows]
        one = lambda i: push(jax.nn.one_hot(i, len(x), dtype=x.dtype) + 0 * x)[0]
        rows = lax.map(one, jnp.arange(len(x)), batch_size=_DIRECTIONS_AT_ONCE)
        return [*function(*xs), rows]
    with _reverse_errors():
        value, pull, outputs = jax.vjp(flat, x, has_aux=True)
        return [*outputs, jax.vmap(pull)(directions(len(value), value))[0].T]


def _by_matrices(
    function: Function,
    forward: bool,
    most_inputs: int,
    reverse_form: Function | None = None,
    quick_form: Function | None = None,
) -> Function:
    """`reverse_form` is the same function in a form that allows one reverse pass, and
    `quick_form` a cheaper way to its value. A large matrix with more than `most_inputs`
    rows is not formed if reverse mode alone can do without it."""
    reverse_form = reverse_form if forward else function

    @jax.custom_jvp
    def wrapped(*xs: Array) -> list[Array]:
        return scheduled(lambda: (quick_form or function)(*xs))

    def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        change = Perturbation.of(primals, tangents)
        inputs, quick = Layout.of(change.moving), None
        if reverse_form is not None and inputs.size > _FEW_INPUTS:
            count = Layout.of(jax.eval_shape(function, *primals)).size
            if inputs.size > most_inputs and inputs.size * count > _LARGEST_MATRIX:
                with _reverse_errors():
                    return wrapped(*primals), change.push(reverse_form)
            if forward and inputs.size > 8 * count:
                quick = partial(_with_jacobian, reverse_form, change.live, False)
        extended = partial(_with_jacobian, function, change.live, forward)
        extended = _by_matrices(extended, forward, most_inputs, quick_form=quick)
        *outputs, rows = extended(*primals)
        n, m = rows.shape
        check_dense_size(m, n, "Jacobian of an ODE solve", "Use `DirectAdjoint`.")
        tangent = vecmat(inputs.flatten(change.tangents).astype(rows.dtype), rows)
        return outputs, Layout.of(outputs).unflatten(tangent)

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _with_given_jacobian(jacobian: Closure, function: Function) -> Function:
    """For a `fn` that JAX can differentiate in its parameters but not in `y`."""

    def at(y: Array, *params: Array) -> list[Array]:
        return function(*params, y)

    @jax.custom_jvp
    def wrapped(given: Closure, y: Array, *params: Array) -> list[Array]:
        return at(y, *params)

    def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        given, y, *params = primals
        outputs = wrapped(*primals)
        derivatives = Perturbation.of(params, tangents[2:]).push(partial(at, y))
        if not isinstance(tangents[1], SymbolicZero):
            # Only the residual's dependence on `y` is known: the rest must be loud.
            moved = given(y).mv(tangents[1])
            unknown = [invalidate(d, jnp.array(True), moved) for d in derivatives[1:]]
            derivatives = [derivatives[0] + moved, *unknown]
        return outputs, derivatives

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return lambda *xs: wrapped(jacobian, xs[-1], *xs[:-1])


def _floats_of(closure: Closure, keep: list[bool]) -> Function:
    jaxpr = closure.jaxpr
    return lambda *xs: list(compress(evaluate(jaxpr, *xs), keep))


def transpose_only(problem: Problem) -> bool:
    """Whether, without a dense Jacobian, `any_mode` gives only products with `J^T`."""
    in_y = [False] * len(problem.function.params) + [True]
    modes = supported_modes(problem.function, in_y)
    large = problem.size * problem.outputs > _LARGEST_MATRIX
    return large and modes.reverse and not modes.forward


def any_mode(problem: Problem, live: list[bool], dense: bool, extras: bool) -> Function:
    """`(*params, y) -> [flat output, *extras]`, differentiable in every mode and order.

    Only inexact extras are returned, and only if asked for. `dense` says that the
    Jacobian in `y` is going to be formed anyway.
    """
    native, variant = problem.function, forward_variant(problem.function)
    avals = native.jaxpr.out_avals
    keep = [i == 0 or (extras and is_inexact(aval)) for i, aval in enumerate(avals)]
    moving = [*live, True]
    modes = supported_modes(native, moving)
    inputs = sum(x.size for x in compress(native.params, live)) + problem.size
    if all(modes):
        # Nested loops are slow to compile in reverse, and few inputs are cheap forward.
        loops = sum(
            e.primitive.name == "scan" for e in all_equations(native.jaxpr.jaxpr)
        )
        if loops < 2 or inputs > _FEW_INPUTS:
            return _floats_of(native, keep)
    most_inputs = problem.size if dense else 0
    if supported_modes(variant, moving).forward:
        reverse_form = _floats_of(native, keep) if modes.reverse else None
        return _by_matrices(_floats_of(variant, keep), True, most_inputs, reverse_form)
    if modes.reverse:
        return _by_matrices(_floats_of(native, keep), False, most_inputs)
    given = problem.given_jacobian if problem.seeks_zero else None
    if given is not None and all(supported_modes(native, [*live, False])):
        return _with_given_jacobian(given, _floats_of(native, keep))
    raise TypeError(
        "The solution cannot be differentiated, because `fn` cannot: it calls the host "
        "through a callback, or mixes a `custom_vjp` with a `while_loop`. Give that "
        "part of `fn` a `jax.custom_jvp`."
    )
