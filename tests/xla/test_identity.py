import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optsolve._jax.jaxprs import all_equations
from optsolve._problem.problem import jacobian_rows

SIZE = 9
CUBE = np.random.default_rng(0).normal(size=(SIZE, SIZE, SIZE))
PRODUCTS = {
    "left": lambda y, w: w[0, :5] @ y,
    "right": lambda y, w: y @ w[0, :, :5],
    "square": lambda y, w: y @ w[0] + w[1] @ y,
    "vector": lambda y, w: w[0, 0] @ y,
    "middle axis": lambda y, w: jnp.tensordot(w[:2, :, :3], y, (1, 0)),
    "itself": lambda y, w: y @ y,
}


def count_products(function, *args):
    equations = all_equations(jax.make_jaxpr(function)(*args).jaxpr)
    return sum(eqn.primitive.name == "dot_general" for eqn in equations)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_jacobian_adds_no_product(name):
    fn = lambda y, w: jnp.sin(PRODUCTS[name](y, w)).ravel()
    ours = lambda y, w: jacobian_rows(lambda y: fn(y, w), y)[1].T
    y = np.linspace(-1, 1, SIZE)
    assert count_products(ours, y, CUBE) == count_products(fn, y, CUBE)
    np.testing.assert_allclose(ours(y, CUBE), jax.jacrev(fn)(y, CUBE), 1e-12)


def test_the_jacobian_is_still_differentiable_in_the_matrix():
    fn = lambda y, w: jnp.sin(w @ y)
    y = np.linspace(-1, 1, SIZE)
    ours = lambda w: jacobian_rows(lambda y: fn(y, w), y)[1].T
    slopes = [
        jax.vmap(jax.grad(lambda w, f=f: (f(w) ** 3).sum()))(CUBE)
        for f in (ours, lambda w: jax.jacrev(fn)(y, w))
    ]
    np.testing.assert_allclose(*slopes, 1e-10)
