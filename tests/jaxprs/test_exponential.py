import jax
import numpy as np
import pytest

from optsolve._jax.exponential import exp

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def test_within_two_units_in_the_last_place(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    whole_range = random.uniform(np.log(info.tiny) + 1, np.log(info.max) - 0.01, 50_000)
    x = np.r_[whole_range, random.normal(size=50_000)].astype(dtype)
    expected = np.exp(x.astype(np.longdouble))
    error = np.abs(np.asarray(jax.jit(exp)(x)) - expected)
    assert (error <= 2 * np.spacing(expected.astype(dtype))).all()


def test_special_values(dtype):
    huge = np.finfo(dtype).max
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, huge, -huge, 710, -800], dtype)
    expected = [1, 1, np.inf, 0, np.nan, np.inf, 0, np.inf, 0]
    np.testing.assert_array_equal(jax.jit(exp)(x), expected)
