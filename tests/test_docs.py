"""Every Python block of the manual runs, and prints the text block that follows it."""

import re
from pathlib import Path

import jax
import pytest

import optsolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n?```text\n(.*?)^```\n)?", re.M | re.S)


@pytest.fixture
def jax_defaults(standard_promotion):
    """A reader starts in float32, and a page may turn on float64."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


def as_case(page):
    marks = [] if page.name == "README.md" else [pytest.mark.slow]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize(
    "page", [as_case(p) for p in PAGES if BLOCK.search(p.read_text())]
)
def test_page(page, capsys, jax_defaults, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "__main__"}
    for code, expected in BLOCK.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out == expected, code


def test_every_result_has_a_fix():
    page = (ROOT / "docs" / "failures.md").read_text()
    listed = set(re.findall(r"^\| `(\w+)` \|", page, re.M))
    assert listed == set(optsolve._solution.RESULT_NAMES)


def test_every_export_is_in_the_reference():
    page = (ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"^::: optsolve\.(\w+)", page, re.M)) >= set(optsolve.__all__)
