"""Fits whose answers NIST and R have published."""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optsolve import curve_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")


def oral_dose(x, logs):
    (times, dose), (ke, ka, clearance) = x, jnp.exp(logs)
    decay = jnp.exp(-ke * times) - jnp.exp(-ka * times)
    return dose * ke * ka / (clearance * (ka - ke)) * decay


def by_subject(reference, name, subjects):
    """Each column of a data set, with a row for each subject."""
    table = np.loadtxt(reference / "data" / name, delimiter=",", skiprows=1)
    return table.T.reshape(table.shape[1], subjects, -1)[1:]


def printed(reference, data_set, row):
    """The numbers, as text, in each matching row of a data set's published tables."""
    text = (reference / "data" / "published.md").read_text()
    section = text.split(f"## {data_set}\n")[1].split("\n## ")[0]
    rows = re.findall(rf"(?m)^\| (?:{row}) \|(.*)", section)
    return [re.findall(r"-?\d+\.\d+(?:e-\d+)?", row) for row in rows]


def assert_as_printed(found, texts):
    """To a unit in the last place, since R stops at a looser tolerance than ours."""
    for x, text in zip(np.ravel(found), np.ravel(texts), strict=True):
        assert abs(x - float(text)) <= 10.0 ** -len(text.partition(".")[2]), (x, text)


def assert_single_fit(fits, index, texts):
    noise = np.sqrt(np.square(fits.fun[index]).sum() / int(fits.dof[index]))
    pairs = np.column_stack([fits.value[index], fits.stderr[index]])
    assert_as_printed(np.append(pairs, noise), texts)


@pytest.mark.slow
def test_nist_standard_deviations(reference, standard_promotion):
    problems = runpy.run_path(str(reference / "problems.py"))["nist_problems"]()
    model, digits = lambda x, b: x[0](b, (x[1], 0.0)), {}
    for problem in problems[1::2]:
        # Its residuals are rounding noise, and so are its certified deviations.
        if not problem.name.startswith("Lanczos1"):
            predictors, response = problem.args
            fit = curve_fit(
                model, (problem.fn, predictors), response, problem.y0, max_steps=1000
            )
            digits[problem.name] = -np.log10(
                abs(fit.stderr / problem.certified_sd - 1).max()
            )
    assert len(digits) == 26
    assert {name: n for name, n in digits.items() if not n >= 5} == {}


def test_theophylline_by_subject(reference):
    _, doses, times, observed = by_subject(reference, "theoph.csv", 12)
    one = lambda x, y: curve_fit(oral_dose, x, y, np.array([-2.5, 0.5, -3.0]))
    fits = jax.vmap(one)((times, doses), observed)
    assert_as_printed(fits.value, printed(reference, "Theoph", r"\d+"))
    for subject in (1, 4):
        texts = printed(reference, "Theoph", f"Subject {subject}")
        assert_single_fit(fits, subject - 1, texts)


def test_indomethacin_by_subject(reference):
    times, observed = by_subject(reference, "indometh.csv", 6)
    phase = lambda t, size, log_rate: size * jnp.exp(-jnp.exp(log_rate) * t)
    model = lambda t, p: phase(t, *p[:2]) + phase(t, *p[2:])
    one = lambda t, y: curve_fit(model, t, y, np.array([2.0, 1.0, 0.5, -1.0]))
    fits = jax.vmap(one)(times, observed)
    assert_as_printed(fits.value, printed(reference, "Indometh", r"\d+"))
    assert_single_fit(fits, 0, printed(reference, "Indometh", "Subject 1"))
