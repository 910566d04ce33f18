"""Tables in and out: `group`, indexing and `to_frame`."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import optsolve
from optsolve import group

pytestmark = pytest.mark.usefixtures("quick_compilation")

LONG = {
    "who": ["b", "a", "b", "c", "a", "b", "a", "b"],
    "time": [0, 0, 1, 5, 1, 2, 3, 4],
    "level": [1.0, 2.0, 2.1, None, 1.1, None, -1.0, 4.9],
    "note": list("stuvwxyz"),
}


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_a_long_table_is_padded_in_order_of_appearance(kind):
    keys, columns, mask = group(kind(LONG), "who")
    assert keys.tolist() == ["b", "a", "c"] and list(columns) == list(LONG)[1:]
    assert columns["time"].tolist() == [[0, 1, 2, 4], [0, 1, 3, 3], [5, 5, 5, 5]]
    assert columns["note"][1].tolist() == list("twyy")
    assert_array_equal(columns["level"][0], [1, 2.1, np.nan, 4.9])
    assert mask.sum(1).tolist() == [4, 3, 1] and mask[:, 0].all()


def test_an_index_an_empty_table_and_wide_columns():
    shuffled = pd.DataFrame(LONG).iloc[::-1]
    assert group(shuffled, "who")[1]["time"][0].tolist() == [4, 2, 1, 0]
    assert group(shuffled[:0], "who")[2].shape == (0, 0)
    assert group({"id": [7, 3, 7], "x": np.eye(3)}, "id")[1]["x"].shape == (2, 2, 3)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"id": [1.0, np.nan]}, "missing in row 1"),
        (pd.DataFrame({"id": ["a", "b", None]}), "missing in row 2"),
        ({"id": [1, 2], "x": [1]}, "differ in length"),
        ({"ID": [1]}, r"`by` must name.*\['ID'\]"),
        (np.eye(2), "`table` must be a mapping"),
    ],
)
def test_mistakes_in_a_table(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        group(table, "id")


@pytest.fixture(scope="module")
def fits():
    _, columns, mask = group(LONG, "who")
    model, start = lambda t, p: p["line"][0] + p["line"][1] * t, {"line": np.ones(2)}
    one = lambda *data: optsolve.curve_fit(
        model, *data[:2], start, mask=data[2], throw=False
    )
    level = columns["level"]
    return jax.vmap(one)(columns["time"], level, mask & ~np.isnan(level))


def test_a_frame_has_a_row_for_each_fit(fits):
    frame, exact = fits.to_frame(), scipy.stats.linregress([0, 1, 3], [2, 1.1, -1])
    assert frame["result"].tolist() == ["successful", "successful", "no_data"]
    names = [f"line[1]{suffix}" for suffix in ("", "_stderr", "_lower", "_upper")]
    limits = scipy.stats.t.interval(0.95, 1, exact.slope, exact.stderr)
    assert_allclose(frame.loc[1, names].tolist(), [exact.slope, exact.stderr, *limits])
    assert frame.shape == (3, 9) and fits[1].to_frame().shape == (1, 9)
    assert np.isnan(fits.aic[2]) and fits.correlation.shape == (3, 2, 2)


def test_a_batch_is_indexed_as_numpy_would(fits):
    value, pairs = np.asarray(fits.value["line"]), np.array([[0, 1], [2, 0]])
    for index in (
        -1,
        slice(1, None),
        [2, 0],
        fits.success,
        pd.Series([True] * 3),
        None,
    ):
        assert_array_equal(fits[index].value["line"], value[index])
    nested = fits[pairs]
    assert_array_equal(nested[..., 0].covariance, fits.covariance[::2])
    assert nested.to_frame().loc[(1, 0), "result"] == "no_data"
    assert_array_equal(jax.jit(lambda f, i: f[i].dof)(fits, 1), 1)
    assert len(list(fits)) == 3
    with pytest.raises(IndexError):
        fits[0, 1]
    with pytest.raises(TypeError, match="not a batch"):
        fits[0][0]


def test_the_frame_of_plain_solutions():
    solutions = jax.vmap(optsolve.linear_solve, (None, 0))(2 * np.eye(2), np.eye(2))
    assert solutions[1:].to_frame().to_dict("records") == [
        {"result": "successful", "y[0]": 0, "y[1]": 0.5}
    ]


def test_a_nan_among_text_keys_is_missing():
    with pytest.raises(ValueError, match="missing in row 1"):
        group({"who": ["a", np.nan, "b"], "level": [1.0, 2.0, 3.0]}, "who")


def test_text_for_a_gap_is_refused_with_the_fix():
    with pytest.raises(TypeError, match="na_values"):
        optsolve.curve_fit(lambda x, p: p * x, [1.0, 2.0], pd.Series([1.0, "."]), 1.0)


def test_every_column_of_a_frame_has_its_own_name():
    model, x = lambda x, p: p["k"] * x + p["k_lower"], np.arange(4.0)
    fit = optsolve.curve_fit(model, x, [1.0, 3.1, 4.9, 7.0], {"k": 1.0, "k_lower": 0.0})
    table = fit.to_frame()
    assert table.columns.is_unique
    assert_allclose(table["k_lower"], fit.interval[0]["k"])
    assert_allclose(table["k_lower_"], fit.value["k_lower"])


def test_columns_with_the_same_labels_in_another_order_are_refused():
    x = pd.Series([3.0, 1.0, 2.0], ["c", "a", "b"])
    y, line = (2 * x).sort_values(), lambda x, p: p * x
    both = {"x": x, "y": y}
    for mistake in [
        lambda: optsolve.curve_fit(line, x, y, 1.0),
        lambda: optsolve.likelihood_fit(
            lambda p, d: -((p * d["x"] - d["y"]) ** 2), 1.0, both
        ),
        lambda: optsolve.least_squares(
            lambda p, d: p * d["x"] - d["y"], optsolve.Auto(), 1.0, both
        ),
        lambda: group(both, "x"),
    ]:
        with pytest.raises(ValueError, match="different orders"):
            mistake()
    unrelated = pd.Series([6.0, 2.0, 4.0], [10, 11, 12])
    assert_allclose(optsolve.curve_fit(line, x, unrelated, 1.0).value, 2)
