"""JAX's upgrade flags turn custom rules and checkpoints into high-level operations."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optsolve._jax.closure import trace
from optsolve._jax.modes import forward_variant, supported_modes
from optsolve._jax.powers import with_powers_of_zero
from optsolve._jax.sparsity import detect_pattern

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture
def upgrade():
    """Sets flags, but not in JAX 0.10, where what they select is unfinished."""
    before = {}

    def turn_on(*names):
        for name in names if jax.__version_info__ >= (0, 11) else ():
            before[name] = jax.config.values[name]
            jax.config.update(name, True)

    yield turn_on
    for name, value in before.items():
        jax.config.update(name, value)


def decay(rate):
    term = diffrax.ODETerm(lambda t, y, _: -rate * y)
    saveat = diffrax.SaveAt(ts=jnp.linspace(0, 1, 3))
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, saveat=saveat).ys


def with_own_rule(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, g: (g.sum(),))
    return wrapped


def test_only_equinoxs_own_rule_is_dropped(upgrade):
    upgrade("jax_custom_vjp3", "jax_remat3")
    variant = lambda f: forward_variant(trace(f, 0.7))
    assert not supported_modes(variant(with_own_rule(decay)), [True]).forward
    times = np.linspace(0, 1, 3)
    slope = jax.jacfwd(variant(jax.checkpoint(decay)))(0.7)
    np.testing.assert_allclose(slope, -times * np.exp(-0.7 * times), atol=1e-7)


def test_sparsity_is_found_through_them(upgrade):
    upgrade("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3")
    shifted = jax.custom_vjp(lambda x: jnp.roll(x, 1))
    shifted.defvjp(lambda x: (shifted(x), None), lambda _, g: (jnp.roll(g, -1),))
    function = jax.checkpoint(lambda x: jax.nn.relu(x) * shifted(x))
    found = detect_pattern(jax.make_jaxpr(function)(jnp.ones(6)), 0).toarray()
    np.testing.assert_array_equal(found, np.eye(6) + np.roll(np.eye(6), 1, 0) > 0)


def test_a_zero_dose_inside_a_checkpoint(upgrade):
    upgrade("jax_custom_jvp3", "jax_remat3")
    response = jax.checkpoint(lambda c: ((jnp.arange(2.0) / c) ** 0.5).sum())
    closed = with_powers_of_zero(jax.make_jaxpr(response)(4.0))
    slope = jax.grad(lambda c: jax.extend.core.jaxpr_as_fun(closed)(c)[0])(4.0)
    assert slope == pytest.approx(-1 / 16)
