"""Data as people hold it gives the result of clean floats, or names what is wrong."""

import datetime
import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import optsolve
from optsolve import curve_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

LM = optsolve.LevenbergMarquardt()
X = np.arange(5.0)
Y = 2 + 0.5 * X
GAP = X == 2
KELVIN = np.arange(300, 1201, 100)
GLOW = 40 + 4.5e-8 * KELVIN.astype(float) ** 4


def line(x, p):
    return p[0] + p[1] * x


def fit_line(x=X, y=Y, **options):
    return curve_fit(line, x, y, np.ones(2), **options)


@pytest.fixture
def float32(standard_promotion):
    with jax.enable_x64(False):
        yield


def glow(x, p):
    return p[0] + p[1] * x**4


def test_integers_do_not_wrap_around(float32):
    fit = lambda x: curve_fit(glow, x, GLOW, (1.0, 1e-8)).value
    for x in (KELVIN, pd.Series(KELVIN), KELVIN.tolist()):
        assert_allclose(fit(x), [40, 4.5e-8], rtol=1e-4)


def test_integers_in_args_may_be_measurements_indices_or_keys(float32):
    def residuals(p, args):
        nothing = 0 * jax.random.uniform(args["key"])
        level = p[:2][args["furnace"]] + nothing
        return level + p[2] * args["kelvin"] ** 4 - GLOW, args["count"] + 1

    args = {"furnace": np.arange(10) % 2, "kelvin": KELVIN, "count": np.array(3)}
    solve = lambda args: optsolve.least_squares(
        residuals, LM, np.array([1, 1, 1e-8]), args, has_aux=True
    )
    solution = jax.jit(solve)(args | {"key": jax.random.PRNGKey(0)})
    assert_allclose(solution.value, [40, 40, 4.5e-8], rtol=1e-4)
    assert solution.aux == 4 and solution.aux.dtype == np.int32


def test_an_index_beside_unsigned_integers_under_strict_promotion():
    model = lambda x, p: p[:2][x[0]] + p[2] * (x[1] - 3) + 0 * x[2] * p[0]
    x = np.array([0, 1, 0, 1, 1]), X.astype(np.uint8), X.astype(int)
    assert_allclose(curve_fit(model, x, Y, np.ones(3)).value, [3.5, 3.5, 0.5])


def test_a_model_shaped_like_its_integers_is_not_rounded():
    fit = curve_fit(jnp.full_like, np.arange(5), Y + 0.25, 1.0)
    assert_allclose(fit.value, 3.25)


def test_integers_beyond_32_bits(float32):
    big = [3 * 10**9, 5 * 10**9]
    for vector in (np.array(big), big, pl.Series(big)):
        solution = optsolve.linear_solve(pd.DataFrame([[2, 1], [1, 3]]), vector)
        assert_allclose(solution.value, [8e8, 1.4e9], rtol=1e-6)
    assert_allclose(optsolve.batch_map(jnp.sqrt, pd.Series(big)), np.sqrt(big), 1e-6)


@pytest.mark.parametrize("column", [pd.Series, pl.Series, pd.Index, pd.array])
def test_columns_are_arrays(column):
    y, sigma = np.where(GAP, np.nan, Y + X**2 / 9), 1 + X
    found = fit_line(column(X), column(y), sigma=column(sigma), mask=column(~GAP))
    assert_allclose(
        found.value, np.polyfit(X[~GAP], y[~GAP], 1, w=1 / sigma[~GAP])[::-1]
    )


def _miss(p, args):
    return line(args["x"], p) - args["y"]


@pytest.mark.parametrize("column", [pd.Series, pl.Series])
def test_columns_in_args_start_and_bounds(column):
    args, bounds = {"x": column(X), "y": column(Y)}, (column([0.0, 0.0]), 9)
    solution = optsolve.least_squares(
        _miss, LM, column([1.0, 1.0]), args, bounds=bounds
    )
    assert_allclose(solution.value, [2, 0.5])


def test_gaps_in_columns_are_nan():
    gappy = [2.0, 2.5, None, 3.5, 4]
    decimals = [x and decimal.Decimal(x) for x in gappy]
    for y in (pd.array(gappy), pl.Series(gappy), pd.Series(decimals)):
        assert_allclose(fit_line(y=y, sigma=X + 1, mask=~GAP).value, [2, 0.5])


def test_masked_arrays_leave_observations_out():
    wrong, hide = np.where(GAP, 99, Y), lambda a: np.ma.array(a, mask=GAP)
    for given in (
        {"y": hide(wrong)},
        {"y": wrong, "x": hide(X)},
        {"y": wrong, "sigma": hide(X + 1)},
        {"y": wrong, "mask": hide(X >= 0)},
    ):
        fit = fit_line(**{"sigma": X + 1, **given})
        assert_allclose(fit.value, [2, 0.5])
        assert fit.dof == 2
    assert fit_line(y=hide(wrong), sigma=X + 1, mask=X > 0).dof == 1


DAYS = pd.date_range("2024-01-01", periods=5)


@pytest.mark.parametrize(
    "x",
    [
        DAYS.to_numpy(),
        pd.Series(DAYS.tz_localize("UTC")),
        DAYS - DAYS[0],
        pl.Series([datetime.date(2024, 1, day) for day in range(1, 6)]),
        list(DAYS.to_pydatetime()),
    ],
)
def test_dates_are_refused_with_their_conversion(x):
    with pytest.raises(TypeError, match=r"`x` holds dates.*timedelta64"):
        fit_line(x)


def test_text_is_refused():
    with pytest.raises(TypeError, match=r"`y` must hold numbers.*'2,5'.*to_numeric"):
        fit_line(y=pd.Series([2, "2,5", 3, 3.5, 4]))
    with pytest.raises(TypeError, match="`args` holds dates"):
        optsolve.least_squares(_miss, LM, np.ones(2), {"x": DAYS, "y": Y})


def _bowl(y, _):
    return (y[0] - 2) ** 2 + (y[1] - 7) ** 2


@pytest.mark.parametrize(
    "bounds", [[(0, 10), (0, 10)], ((0, 10), (0, 10)), [(0, 5), (1, None)]]
)
def test_a_pair_of_bounds_for_each_unknown_is_refused(bounds):
    with pytest.raises(ValueError, match=r"write `bounds=\(\[0, [01]\], \[(10|5), "):
        optsolve.minimise(_bowl, optsolve.BFGS(), np.ones(2), bounds=bounds)


def test_lower_and_upper_keep_their_meaning():
    for bounds, answer in [(((0, 1), (3, 5)), [2, 5]), ([(0, 0), (1, 9)], [1, 7])]:
        solution = optsolve.minimise(_bowl, optsolve.BFGS(), np.ones(2), bounds=bounds)
        assert_allclose(solution.value, answer)
