"""`summary`, `history`, `progress` and the plots."""

import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
import scipy.stats
from matplotlib import pyplot
from numpy.testing import assert_allclose

import optsolve
from optsolve import curve_fit, plot, summary

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.arange(5.0)
Y = np.array([1.0, 3, 4, 8, 9])
P0 = {"offset": 0.0, "slope": 0.0}
# Complete; all missing; an unmasked NaN; only one observation.
YS = np.stack([Y, Y * np.nan, np.where(X == 1, np.nan, Y), Y])
MASKS = np.stack([X >= 0, X < 0, X >= 0, X == 2])


def line(x, p):
    return p["offset"] + p["slope"] * x


def rosenbrock(y, _):
    return jnp.array([1 - y[0], 10 * (y[1] - y[0] ** 2)])


def solve(y0, **options):
    solver = optsolve.LevenbergMarquardt()
    return optsolve.least_squares(rosenbrock, solver, y0, throw=False, **options)


@pytest.fixture(scope="module")
def batch():
    one = lambda y, mask: curve_fit(line, X, y, P0, mask=mask, throw=False)
    return jax.jit(jax.vmap(one))(YS, MASKS)


@pytest.fixture(scope="module")
def solves():
    starts = np.array([[-1.2, 1], [1.1, 1.2], [-50, 50]])
    return jax.jit(jax.vmap(lambda y0: solve(y0, history=True, max_steps=30)))(starts)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def member(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def words(text):
    return [row.split() for row in text.splitlines()]


def test_summary_of_one_fit(batch):
    exact, rows = scipy.stats.linregress(X, Y), words(summary(member(batch, 0)))
    assert rows[0][0] == "successful"
    assert " ".join(rows[1]) == "5 observations, rank 2, 3 degrees of freedom"
    assert rows[-2][:3] == ["offset", "0.8", f"{exact.intercept_stderr:.3g}"]
    limits = [f"{x:.5g}" for x in scipy.stats.t.interval(0.95, 3, 2.1, exact.stderr)]
    assert rows[-1] == ["slope", "2.1", f"{exact.stderr:.3g}", *limits]
    assert "Every observation is masked" in summary(member(batch, 1))


def test_summary_of_a_batch(batch):
    text = summary(batch)
    assert text.startswith("2 of 4 successful\nsteps: min 0, median ")
    assert ["no_data", "1", "1"] in words(text)
    assert ["nonfinite_input", "1", "2"] in words(text)
    assert text.endswith("infinite stderr in 1 fit: 3")


def test_summary_of_nested_large_and_empty_batches(batch):
    nested = member(batch, np.array([[0, 0], [1, 0]]))
    assert ["no_data", "1", "(1,", "0)"] in words(summary(nested))
    assert summary(member(batch, np.ones(50, int))).endswith("8, 9, ...")
    assert summary(member(batch, slice(0))) == "0 of 0 successful"


def test_summary_of_plain_solutions(solves):
    assert words(summary(member(solves, 1)))[-2:] == [["y[0]", "1"], ["y[1]", "1"]]
    linear = optsolve.linear_solve(2 * np.eye(2), np.ones(2))
    assert words(summary(linear))[-1] == ["y[1]", "0.5"]


def test_summary_needs_a_concrete_solution(batch):
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(summary)(batch)
    with pytest.raises(TypeError, match="not its `value`"):
        summary(batch.value)


def test_a_fit_prints_briefly(batch):
    assert repr(batch).startswith("Fit(2 of 4 successful, value=")
    assert len(repr(member(batch, 0))) < 80


def test_each_lane_has_its_own_history(solves):
    objective, step_size = map(np.asarray, solves.history)
    assert objective.shape == step_size.shape == (3, 31)
    assert_allclose(objective[0, 0], 24.2 / 2)
    for lane, steps in enumerate(solves.stats["num_steps"].tolist()):
        assert (np.diff(objective[lane, : steps + 1]) <= 0).all()
        assert np.isnan(objective[lane, steps + 1 :]).all()
        assert_allclose(objective[lane, steps], (solves.fun[lane] ** 2).sum() / 2)
    assert np.nansum(step_size[0]) >= 2.2  # the distance from the start to the solution


def test_progress_draws_a_bar(capsys):
    solution = solve(np.array([-1.2, 1]), progress=True)
    jax.effects_barrier()
    assert solution.success and "objective=" in capsys.readouterr().err


def test_history_and_progress_leave_no_trace_when_off():
    program = str(jax.make_jaxpr(solve)(np.ones(2)))
    assert "callback" not in program and "[257]" not in program


def test_the_band_of_a_line_is_the_textbook_one(batch):
    [ax] = plot.fits(line, X, Y, member(batch, 0), level=0.9).axes
    points, curve = ax.lines
    assert_allclose(points.get_ydata(), Y)
    assert_allclose(curve.get_ydata(), 0.8 + 2.1 * curve.get_xdata())
    x, edge = ax.collections[0].get_paths()[0].vertices.T
    variance = np.square(0.8 + 2.1 * X - Y).sum() / 3 * (1 / 5 + (x - 2) ** 2 / 10)
    assert_allclose(
        abs(edge - 0.8 - 2.1 * x), scipy.stats.t.ppf(0.95, 3) * variance**0.5
    )


def test_each_individual_gets_a_panel(batch):
    axes = plot.fits(line, X, YS, batch, mask=MASKS).axes
    titles = ["0", "1: no_data", "2: nonfinite_input", "3: infinite stderr"]
    assert [ax.get_title() for ax in axes] == titles
    assert [len(ax.lines[0].get_xdata()) for ax in axes] == [5, 0, 4, 1]
    assert [len(ax.collections) for ax in axes] == [1, 0, 0, 0]


def test_covariates_and_given_axes(batch):
    figure, ax = pyplot.subplots()
    model = lambda x, p: x["shift"] + line(x["time"], p)
    x = {"time": X, "shift": np.arange(4.0) + 10}
    assert plot.fits(model, x, YS, batch, individuals=[0], axes=ax) is figure
    assert_allclose(ax.lines[1].get_ydata()[0], 10.8)


def test_convergence_curves(solves):
    objective, step_size = plot.convergence(solves).axes
    assert len(objective.lines) == len(step_size.lines) == 3
    assert objective.get_yscale() == "log"
    assert_allclose(objective.lines[0].get_ydata()[0], 24.2 / 2)


def test_plot_mistakes(batch, solves, monkeypatch):
    with pytest.raises(ValueError, match="history=True"):
        plot.convergence(batch)
    with pytest.raises(ValueError, match="`y` must be"):
        plot.fits(line, X, Y, batch)
    with pytest.raises(ValueError, match="`individuals`"):
        plot.fits(line, X, YS, batch, individuals=[4])
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot.convergence(solves)
