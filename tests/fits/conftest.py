import json

import jax
import pandas
import pytest


@pytest.fixture
def quick_compilation():
    """For tests that compile much and run little."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def by_r(reference):
    """Fits by R and by independent code, for each data set."""
    return json.loads((reference / "statistics.json").read_text())


@pytest.fixture(scope="session")
def table(reference):
    return lambda name: pandas.read_csv(reference / "data" / f"{name}.csv")
