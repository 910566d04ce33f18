"""`nox -s NAME` runs one of these in a virtual environment of its own."""

import shutil
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PYTHONS = ["3.11", "3.13"]  # with JAX 0.10 and the newest JAX
# What leans hardest on JAX's internals, and so runs on both, optimised.
CORE_TESTS = [
    "tests/batching",
    "tests/jaxprs/test_any_function.py",
    "tests/xla/test_vectorise.py",
    "tests/linear/test_primitive.py",
    "tests/derivatives/test_transformations.py",
    "tests/methods/test_contract.py",
    "tests/test_batch_map.py",
]
SMOKE_TESTS = ["tests/batching", "tests/api/test_recompilation.py"]
SMOKE_TESTS += ["tests/test_docs.py::test_page[README.md]"]
PLAIN_TESTS = ["tests/batching", "tests/methods/test_certificate.py"]
OPTIMISED = {"XLA_FLAGS": ""}  # see tests/conftest.py
# In JAX 0.12 two more fail without optsolve: with SCAN3 a reversed scan runs forwards,
# and with CUSTOM_JVP3 Diffrax's default adjoint has no derivative.
UPGRADE_FLAGS = ["CUSTOM_VJP3", "REMAT3", "REMAT_BARRIER_NO_COTANGENTS"]
UPGRADE_FLAGS += ["ENABLE_CUSTOM_PRNG"]

nox.options.sessions = ["lint", "types", "docs", "tests"]
nox.options.error_on_missing_interpreters = True


@nox.session
def tests(session: nox.Session) -> None:
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session(python=PYTHONS[-1])
def slow(session: nox.Session) -> None:
    """The cases that `tests` and `core` leave out."""
    session.install("-e", ".[test]")
    others = [f"--ignore={path}" for path in CORE_TESTS]
    session.run("pytest", "-n", "auto", "-m", "slow", *others, *session.posargs)


@nox.session(python=PYTHONS)
def core(session: nox.Session) -> None:
    """The core tests with XLA's optimisations on."""
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", "-m", "", *CORE_TESTS, env=OPTIMISED)


@nox.session(python=PYTHONS[-1])
def upgraded(session: nox.Session) -> None:
    """The core tests under JAX's upgrade flags, which show its next defaults."""
    session.install("-e", ".[test]")
    flags = {f"JAX_{name}": "1" for name in UPGRADE_FLAGS}
    session.run("pytest", "-n", "auto", "-m", "", *CORE_TESTS, env=flags)


@nox.session(python=PYTHONS[-1])
def plain(session: nox.Session) -> None:
    """Some tests without the rewrites for speed, or those that are named."""
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", "--plain-xla", *session.posargs or PLAIN_TESTS)


@nox.session(python=PYTHONS[-1])
def smoke(session: nox.Session) -> None:
    """A few tests on JAX 0.11."""
    session.install("-e", ".[test]", "jax==0.11.*")
    session.run("pytest", "-n", "auto", *SMOKE_TESTS, env=OPTIMISED)


@nox.session
def lint(session: nox.Session) -> None:
    session.install("ruff~=0.17.8")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(python=PYTHONS[0])  # the oldest that must work
def types(session: nox.Session) -> None:
    session.install("-e", ".[examples]", "pyright==1.1.414")
    session.run("pyright")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into `site/`."""
    session.install("-e", ".[docs]")
    session.run("mkdocs", "build", "--strict", "--config-file", ".mkdocs.yml")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Print the tables of docs/benchmarks.md and draw its chart."""
    session.install("-e", ".[test]")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


_BASE_INSTALL = """
import optsolve
root = optsolve.root_find(lambda y, _: y - 2, optsolve.Newton(), 0.0).value
assert abs(root - 2) < 1e-6
fit = optsolve.curve_fit(lambda x, p: p * x, [1, 2, 3], [2.1, 3.9, 6.0], 1.0)
assert fit.interval[0] < 2 < fit.interval[1]
try:
    import optsolve.diffrax
except ImportError as error:
    assert "pip install diffrax" in str(error), error
else:
    raise SystemExit("optsolve.diffrax imported without its extra")
"""


@nox.session(python=PYTHONS)
@nox.parametrize("source", ["wheel", "git"])
def package(session: nox.Session, source: str) -> None:
    """Install as a user would, and run the main example away from the checkout."""
    scratch = Path(session.create_tmp()).resolve()
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        session.run("pip", "wheel", "--quiet", "--no-deps", "-w", str(scratch), ".")
        target = next(scratch.glob("optsolve-*.whl")).as_uri()
    shutil.copy(ROOT / "examples" / "fit_population.py", scratch)
    session.chdir(scratch)
    session.install(f"optsolve @ {target}")
    session.run("python", "-c", _BASE_INSTALL, log=False)
    session.install(f"optsolve[diffrax,pandas,plot] @ {target}")
    session.run("python", "fit_population.py")
