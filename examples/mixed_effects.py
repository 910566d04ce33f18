"""Nonlinear mixed effects of an oral dose: typical values, spreads and noise."""

import jax
import jax.numpy as jnp
import numpy as np

import optsolve

jax.config.update("jax_enable_x64", True)

TYPICAL = {"log_ke": -2.5, "log_ka": 0.5, "log_cl": -3.2}
SPREAD = {"log_ke": 0.2, "log_ka": 0.6, "log_cl": 0.25}
NOISE = 0.5


def concentration(x: dict, p: dict) -> jax.Array:
    ke, ka, cl = jnp.exp(p["log_ke"]), jnp.exp(p["log_ka"]), jnp.exp(p["log_cl"])
    decay = jnp.exp(-ke * x["time"]) - jnp.exp(-ka * x["time"])
    return x["dose"] * ke * ka / (cl * (ka - ke)) * decay


def simulate(subjects: int) -> tuple[dict, np.ndarray]:
    rng = np.random.default_rng(0)
    times = np.geomspace(0.25, 24, 11) * rng.uniform(0.9, 1.1, (subjects, 11))
    x = {"time": times, "dose": rng.uniform(3, 6, subjects)}
    own = {name: rng.normal(TYPICAL[name], SPREAD[name], subjects) for name in TYPICAL}
    return x, rng.normal(jax.vmap(concentration)(x, own), NOISE)


def main() -> None:
    x, y = simulate(96)
    p0 = {"log_ke": -2.0, "log_ka": 0.0, "log_cl": -3.0}
    fit = optsolve.mixed_fit(concentration, x, y, p0, random=dict.fromkeys(p0, 0.3))
    print(optsolve.summary(fit))


if __name__ == "__main__":
    main()
