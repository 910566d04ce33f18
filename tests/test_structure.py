"""The package's public surface and the direction of its imports."""

import ast
import inspect
import subprocess
import sys
import types
from pathlib import Path

import pytest

import optsolve
import optsolve.diffrax
import optsolve.plot

PACKAGE = Path(optsolve.__file__).parent
TOP = ["__init__", "compat", "diffrax", "plot"]
LAYERS = [
    *TOP,
    *["_fits", "_api", "_derivatives", "_driver", "_certificate", "_methods"],
    *["_models", "_programmes", "_problem", "_linear", "_batching", "_xla", "_jax"],
    *["_solution", "_extras"],
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{a.name}") for a in node.names)
            elif isinstance(node, ast.Import):
                yield from ((layer, a.name) for a in node.names)


def test_imports_point_down():
    inside = [(a, b.split(".")[1]) for a, b in imports() if b.startswith("optsolve.")]
    assert [(a, b) for a, b in inside if LAYERS.index(b) < LAYERS.index(a)] == []


def test_no_function_of_the_core_has_over_eighteen_locals():
    def functions(code):
        inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
        return [code, *(x for each in inner for x in functions(each))]

    core = LAYERS[LAYERS.index("_derivatives") : LAYERS.index("_jax")]
    paths = [path for layer in core for path in (PACKAGE / layer).rglob("*.py")]
    found = [
        x for path in paths for x in functions(compile(path.read_text(), path, "exec"))
    ]
    assert len(found) > 500
    assert [x for x in found if len({*x.co_varnames, *x.co_cellvars}) > 18] == []


def test_no_private_or_peer_imports():
    private = ("jax._src", "equinox.internal", "optimistix")
    found = {(layer, name) for layer, name in imports() if name.startswith(private)}
    others = {pair for pair in found if pair != ("_jax", "equinox.internal")}
    assert all(layer == "diffrax" and "optimistix" in name for layer, name in others)


def test_importing_needs_no_extra_and_changes_no_setting():
    program = """
import sys, jax
extras = ["diffrax", "optimistix", "matplotlib", "tqdm", "optax"]
sys.modules.update(dict.fromkeys(extras))
before = dict(jax.config.values)
import optsolve
assert before.items() <= jax.config.values.items()
import optsolve.diffrax
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert "pip install diffrax" in result.stderr.splitlines()[-1]


def describe(name, item):
    if (
        not callable(item)
        or item is optsolve.RESULTS
        or name.endswith(("Solution", "Fit"))
    ):
        return name
    signature = inspect.signature(item.__init__ if inspect.isclass(item) else item)
    shown = []
    for p in signature.parameters.values():
        default = getattr(p.default, "__name__", None) or repr(p.default)
        star = "*" if p.kind is p.KEYWORD_ONLY else ""
        shown.append(star + p.name + ("" if p.default is p.empty else f"={default}"))
    return f"{name}({', '.join(x for x in shown if x != 'self')})"


def public_surface():
    lines = [f"RESULTS.{name}" for name in optsolve._solution.RESULT_NAMES]
    for module in (optsolve, optsolve.compat, optsolve.diffrax, optsolve.plot):
        prefix = f"{module.__name__}.".removeprefix("optsolve.")
        lines += [describe(prefix + x, getattr(module, x)) for x in module.__all__]
    return sorted(lines)


def test_public_names_and_signatures_are_pinned():
    """A line here is a promise: add to the file, but never change or remove one."""
    pinned = (Path(__file__).parent / "public_surface.txt").read_text().splitlines()
    assert public_surface() == pinned


@pytest.mark.parametrize("name", ["value", "aux", "state", "success"])
def test_a_solution_keeps_its_properties(name):
    assert isinstance(getattr(optsolve.Solution, name), property)
