"""Transformations that map a function of a 2-vector to another, so that they stack."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

POINT = np.array([1.3, 0.7])
_WEIGHTS = np.array([0.6, -1.1])
_LANES = np.array([[1.0, 1.0], [1.2, 0.9], [0.8, 1.1]])


def vmap(f):
    return lambda x: np.array([1.0, -0.5, 2.0]) @ jax.vmap(f)(x[None] * _LANES)


def jvp(f):
    return lambda x: jax.jvp(f, (x,), (_WEIGHTS * x + 0.3,))[1]


def grad(f):
    # The cotangent depends on the value, so higher orders differentiate both.
    return jax.grad(lambda x: _WEIGHTS @ f(x) ** 2)


def scan(f):
    return lambda x: lax.scan(lambda c, _: (c + f(c) / 50, None), x, length=2)[0]


def cond(f):
    return lambda x: lax.cond(x[0] > 1.1, f, jnp.sin, x)


def checkpoint(f):
    return jax.checkpoint(f)


def jit(f):
    return jax.jit(f)


# Every stack of depth 3. A `jit` at either end would add nothing: `run` puts one
# outside, and each entry point has one inside.
_ENDS = [vmap, jvp, grad]
GRID = [*itertools.product(_ENDS, [jit, *_ENDS], _ENDS), (vmap,), (jvp,), (grad,)]
CONTROL_FLOW = [
    (grad, checkpoint),
    (grad, vmap, checkpoint),
    (grad, checkpoint, grad),
    (grad, scan),
    (vmap, jvp, scan),
    (grad, scan, vmap),
    (grad, cond),
    (grad, vmap, cond),
]


def name(stack):
    return "-".join(transform.__name__ for transform in stack)


def apply(stack, f):
    for transform in reversed(stack):
        f = transform(f)
    return f


def run(f, *args):
    return jax.jit(f)(*args)


def check(stack, solve, closed_form):
    both = lambda x: (apply(stack, solve)(x), apply(stack, closed_form)(x))
    found, exact = run(both, POINT)
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=1e-6 * abs(exact).max())
