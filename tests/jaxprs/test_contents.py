"""What a rule or a callback holds is read, and what it does not hold is ignored."""

import collections
import functools
import logging
import sys
import types

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special

from optsolve._jax.contents import contents

settings = types.ModuleType("settings")
held = scale = None


class Simulator:
    def __init__(self, gain):
        self.table, self.log = pd.DataFrame({"gain": [gain]}), logging.getLogger("sim")

    def run(self, x):
        self.log.debug("running")
        return x * self.table["gain"].iloc[0]


def read(function):
    call = lambda x: jax.pure_callback(lambda x: function(x), x, x)
    return contents(jax.make_jaxpr(call)(1.0))


@pytest.mark.parametrize(
    "make",
    [
        lambda k: -k,
        lambda k: {"ab"[k - 1]: 0},
        lambda k: np.r_[np.zeros(5000), k, np.zeros(5000)],
        lambda k: collections.deque([k]),
        lambda k: range(k),
        lambda k: functools.partial(pow, k),
        lambda k: functools.cache(lambda: k),
        lambda k: jax.jit(lambda: k),
        lambda k: jax.tree.structure({k: 0}),
        lambda k: [scipy.special.erf, scipy.special.erfc][k - 1],
        lambda k: type("Settings", (), {"gain": k})(),
        lambda k: Simulator(k).run,
    ],
)
def test_a_global_is_known_by_its_value(make, monkeypatch):
    def under(k):
        monkeypatch.setattr(sys.modules[__name__], "held", make(k))
        return read(lambda _: held)

    assert under(1) == under(1) != under(2)


def test_a_value_in_another_module_counts_and_a_namesake_does_not(monkeypatch):
    def under(own, namesake):
        settings.scale = own
        monkeypatch.setattr(sys.modules[__name__], "scale", namesake)
        return read(lambda x: settings.scale * x)

    assert under(1, 1) == under(1, 2) != under(2, 2)


def test_running_a_simulator_does_not_change_it():
    run = Simulator(2.0).run
    before = read(run)
    assert run(1.0) == 2 and read(run) == before
