"""What is rewritten for the vector units gives the values that NumPy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from optsolve._jax.packing import packed
from optsolve._xla.kernel import with_native_loops
from optsolve._xla.unrolling import ROLLABLE, rolled

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
# Short, rollable, folded with and without a remainder, and by either axis.
SHAPES = [(7,), (12,), (33,), (64,), (301,), (3, 13), (45, 2), (11, 11)]


def in_native_loop(function, rows):
    """`function` of each row, with the check that something was rewritten."""
    each = lambda rows: with_native_loops(lambda: lax.map(function, rows))
    assert "optsolve_rewritten" in str(jax.make_jaxpr(each)(rows))
    return jax.jit(each)(rows)


def awkward(shape, dtype):
    """Plain, negative and tied values, signed zeros, and what is not finite."""
    x = RANDOM.normal(size=(8, np.prod(shape))).astype(dtype)
    x[1], x[2], x[3], x[4] = -abs(x[1]) - 1, x[2].round(), -0.0, -np.inf
    x[3, 5], x[5, [2, -1]], x[6, -2], x[7, 1] = 0.0, np.nan, np.inf, -np.nan
    return x.reshape(8, *shape)


def reductions(xp, x):
    along = [
        f(x, axis) for f in (xp.sum, xp.max, xp.min, xp.argmax) for axis in (0, -1)
    ]
    return [*along, x.sum(), x.max(), (x > -2).all(), (x > 2).any(), (x > 0).sum()]


def elementwise(xp, x):
    size = xp.abs(x)
    return [xp.exp(x), xp.log(size), xp.log1p(size), xp.sin(x), xp.tanh(x), size**x]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.usefixtures("standard_promotion")
def test_reductions_and_costly_functions(shape, dtype):
    both = lambda xp, x: reductions(xp, x) + elementwise(xp, x)
    rows, close = awkward(shape, dtype), 300 * np.finfo(dtype).eps
    found = in_native_loop(lambda x: both(jnp, x), rows)
    with np.errstate(all="ignore"):
        expected = zip(*(both(np, x) for x in rows), strict=True)
    for ours, numpys in zip(found, expected, strict=True):
        assert_allclose(ours, numpys, close, close)


def test_a_reduction_too_large_for_a_native_loop():
    rows = RANDOM.normal(size=(2, 3, 5_003))
    found = in_native_loop(lambda x: (x.sum(1), x.min(), x.sum()), rows)
    expected = rows.sum(2), rows.min((1, 2)), rows.sum((1, 2))
    for ours, numpys in zip(found, expected, strict=True):
        assert_allclose(ours, numpys, 1e-11)


SMALL_PRODUCTS = ["ij,j->i", "ij,ik->kj", "ij,ij->i", "ij,k->kji"]
LARGE_PRODUCTS = ["mn,n->m", "m,mn->n", "mn,nm->", "jkn,nk->kj", "kn,njk->jk"]
LARGE_PRODUCTS += ["njk,kjn->kj", "imk,mi->k"]


@pytest.mark.parametrize("pattern", SMALL_PRODUCTS + LARGE_PRODUCTS)
def test_products(pattern):
    sizes = {"i": 35, "j": 13, "k": 2, "m": 141, "n": 203}
    operands = pattern.split("-")[0].split(",")
    a, b = (RANDOM.normal(size=[sizes[i] for i in axes]) for axes in operands)
    [found] = in_native_loop(lambda a: jnp.einsum(pattern, a, b), a[None])
    assert_allclose(found, np.einsum(pattern, a, b), 1e-12, 1e-13)


def test_dead_code_changes_no_value_at_any_length():
    xs = [np.arange(1.0, size + 1) for size in ROLLABLE]
    roll = jax.jit(lambda seed: [rolled(x, seed) for x in xs])
    for seed in (-1.5, np.nan):
        assert_array_equal(np.concatenate(roll(seed)), np.concatenate(xs))


def test_packing_keeps_every_leaf():
    tree = {
        "small": (np.ones((2, 3), np.float32), np.zeros(0), np.float64(2), np.True_),
        "others": (np.arange(100), jax.random.key(0)),
    }
    held = jax.jit(packed)(tree)
    assert len(jax.tree.leaves(held)) == 5
    same = lambda a, b: a.dtype == b.dtype and a.shape == b.shape and (a == b).all()
    assert jax.tree.all(jax.tree.map(same, held.unpacked(), tree))
