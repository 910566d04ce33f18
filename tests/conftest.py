import gc
import os
import sys
import types
from importlib.metadata import version
from pathlib import Path

# Compilation is most of the suite's time, and these flags cut it. Set `XLA_FLAGS` to
# anything, even nothing, to test the code that users get; `nox -s core` does.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),
)

# Two devices for the sharding tests. Other tests still run on the first alone.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# Each core has a worker of its own, so OpenBLAS's threads would only wait for it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # tracing makes many objects, and few of them are garbage


def pytest_addoption(parser):
    parser.addoption(
        "--plain-xla", action="store_true", help="leave out the rewrites for speed"
    )


def pytest_configure(config):
    if config.getoption("plain_xla"):
        assert "optsolve" not in sys.modules
        plain = sys.modules["optsolve._xla"] = types.ModuleType("optsolve._xla")
        plain.rolled = lambda x, seed: x
        plain.at_identity = plain.with_native_loops = lambda f, *args: f(*args)


def pytest_ignore_collect(collection_path, config):
    """The rewrites' own tests have nothing to test without them."""
    return config.getoption("plain_xla") and collection_path.name == "xla" or None


@pytest.fixture
def standard_promotion():
    """For tests that run other libraries, or models as users write them."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="session")
def reference():
    """The folder of reference problems and data, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data are not beside this checkout")
    return folder


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    """Thousands of live executables exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def one_device(monkeypatch):
    """As most users have it. Then `batch_map` uses threads."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
