"""The rules of the linear-solve primitive."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax.interpreters import partial_eval as pe
from numpy.testing import assert_allclose

import optsolve as ox
from optsolve._jax.jaxprs import all_equations
from tests import stacks

pytestmark = pytest.mark.slow


def _solve(matrix, vector):
    return ox.linear_solve(matrix, vector).value


def _by_primitive(p):
    return _solve(jnp.diag(p) + np.array([[2, 1], [-1, 0.0]]), p**2)


def _by_cramer(p):
    a, b = p[0] + 2, p[1]
    return np.array([[0, -1], [1, 0.0]]) @ p**2 / (a * b + 1) + (
        jnp.array([b, a]) * p**2 / (a * b + 1)
    )


@pytest.mark.parametrize("stack", stacks.GRID + stacks.CONTROL_FLOW, ids=stacks.name)
def test_grid(stack):
    stacks.check(stack, _by_primitive, _by_cramer)


def _random(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0), (2, 1)], ids=str)
def test_shared_and_batched_operands(axes, size):
    def batch(x, axis):
        return x[0] if axis is None else np.moveaxis(x, 0, axis)

    def gradients(solve, matrix, vector):
        each = lambda *xs: solve(*xs).sum()
        total = lambda *xs: jax.vmap(each, axes)(*xs).sum()
        return [
            derivative(matrix, vector)
            for wrt in (0, 1, (0, 1))
            for derivative in (
                jax.grad(total, wrt),
                jax.vmap(jax.grad(each, wrt), axes),
            )
        ]

    operands = map(batch, (_random(4, size, size), _random(4, size)), axes)
    both = lambda *xs: [gradients(f, *xs) for f in (_solve, jnp.linalg.solve)]
    jax.tree.map(assert_allclose, *stacks.run(both, *operands))


@pytest.mark.parametrize("order", [1, -1])
def test_nested_batches_that_share_different_operands(order):
    def gradient(solve, *operands):
        inner, outer = [(0, None), (None, 0)][::order]
        total = lambda *xs: (jax.vmap(jax.vmap(solve, inner), outer)(*xs) ** 2).sum()
        return jax.grad(total, (0, 1))(*operands)

    both = lambda *xs: [gradient(f, *xs) for f in (_solve, jnp.linalg.solve)]
    jax.tree.map(assert_allclose, *stacks.run(both, _random(4, 3, 3), _random(5, 3)))


def test_it_is_transposed_in_the_vector():
    matrix, vector = _random(3, 3), np.arange(1.0, 4)
    solve = lambda b: ox.linear_solve(matrix, b, throw=False).value
    (found,) = jax.linear_transpose(solve, vector)(vector)
    assert_allclose(found, np.linalg.solve(matrix.T, vector))


def _equations(name, function, *args):
    """Those that the outputs need."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [eqn for eqn in all_equations(jaxpr) if eqn.primitive.name == name]


MATRIX, VECTORS = _random(64, 64), _random(5, 64)  # large enough for LAPACK
_total = lambda a, bs: (jax.vmap(_solve, (None, 0))(a, bs) ** 2).sum()


@pytest.mark.parametrize(
    "function",
    [
        _total,
        jax.grad(_total, (0, 1)),
        jax.vmap(jax.grad(lambda a, b: _solve(a, b) @ b), (None, 0)),
        jax.hessian(_total, 1),
    ],
    ids=["vmap", "grad-vmap", "vmap-grad", "hessian"],
)
def test_a_shared_operator_is_factorised_once(function):
    (factorisation,) = _equations("lu", function, MATRIX, VECTORS)
    assert factorisation.invars[0].aval.shape == MATRIX.shape
    lowered = jax.jit(function).lower(MATRIX, VECTORS).as_text()
    calls = [line for line in lowered.splitlines() if "getrf" in line]
    assert len(calls) == 1 and "(tensor<64x64xf64>)" in calls[0]


@pytest.mark.parametrize("function", [_total, jax.grad(_total, (0, 1))])
def test_a_small_shared_operator_is_factorised_once(function):
    assert len(_equations("argmax", function, MATRIX[:6, :6], VECTORS[:, :6])) == 1


def test_the_transpose_reuses_the_factorisation():
    gradient = jax.grad(lambda a, b: _solve(a, b) @ b, (0, 1))
    solves = _equations("optsolve_linear_solve", gradient, MATRIX, VECTORS[0])
    assert [eqn.params["plan"].transposed for eqn in solves] == [False, True]
    assert len(_equations("lu", gradient, MATRIX, VECTORS[0])) == 1


def test_a_zero_tangent_costs_no_solve():
    def with_start(start):
        operator = lx.MatrixLinearOperator(MATRIX)
        solver, options = lx.GMRES(1e-8, 1e-8), {"y0": start}
        return ox.linear_solve(operator, VECTORS[0], solver, options=options).value

    def unused(b):
        return (jax.jit(lambda b: (_solve(MATRIX, b), b))(b)[1] ** 2).sum()

    count = lambda f: len(_equations("optsolve_linear_solve", f, VECTORS[0]))
    assert count(lambda x: jax.jvp(with_start, (x,), (x,))) == 1
    assert count(lambda x: jax.jvp(lambda b: _solve(MATRIX, b), (x,), (x,))) == 2
    assert count(jax.grad(unused)) == 1  # the primal solve, which may have to raise
