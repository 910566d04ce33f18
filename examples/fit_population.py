"""From a long table of blood samples to estimates with intervals, for 1,000 people.

Each has their own elimination capacity and volume, and their own sampling times. All
share one absorption rate, and a derivative says how much the estimates depend on the
value assumed for it. This needs the `diffrax`, `pandas` and `plot` extras.
"""

import tempfile
import time
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import optsolve
from optsolve import plot

jax.config.update("jax_enable_x64", True)

INDIVIDUALS = 1_000
HOURS = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 10, 12, 16, 24])
DOSE = 300.0  # mg
HALF_SATURATION = 5.0  # mg/L
ABSORPTION = 1.2  # per hour
TYPICAL = {"log_capacity": np.log(20), "log_volume": np.log(30)}  # mg/h and L
NOISE = 0.05


def concentrations(x: dict, p: dict) -> jax.Array:
    """An oral dose, absorbed at first order and eliminated by a saturable enzyme."""
    capacity, volume = jnp.exp(p["log_capacity"]), jnp.exp(p["log_volume"])

    def rates(t: jax.Array, amounts: tuple, _: None) -> tuple:
        gut, body = amounts
        eliminated = capacity * body / (HALF_SATURATION * volume + body)
        return -x["absorption"] * gut, x["absorption"] * gut - eliminated

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(rates),
        diffrax.Tsit5(),
        t0=0.0,
        t1=x["hours"][-1],
        dt0=0.1,
        y0=(DOSE, 0.0),
        saveat=diffrax.SaveAt(ts=x["hours"]),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        throw=False,  # a failed ODE solve is then only a rejected trial point
    )
    return solution.ys[1] / volume


def simulate() -> tuple[pd.DataFrame, dict]:
    """A row for each sample, of which a tenth were never taken; and the truth."""
    random = np.random.default_rng(0)
    truth = jax.tree.map(lambda p: random.normal(p, 0.25, INDIVIDUALS), TYPICAL)
    x = {"hours": HOURS, "absorption": ABSORPTION}
    exact = np.ravel(jax.vmap(concentrations, (None, 0))(x, truth))
    names = [f"S{i:04}" for i in range(INDIVIDUALS)]
    rows = pd.MultiIndex.from_product([names, HOURS], names=["subject", "hours"])
    table = pd.DataFrame({"level": random.normal(exact, NOISE * exact)}, rows)
    return table[random.random(len(table)) < 0.9].reset_index(), truth


@jax.jit
def fit_all(columns: dict, mask: jax.Array, absorption: jax.Array) -> optsolve.Fit:
    def fit(hours: jax.Array, level: jax.Array, mask: jax.Array) -> optsolve.Fit:
        return optsolve.curve_fit(
            concentrations,
            {"hours": hours, "absorption": absorption},
            level,
            TYPICAL,
            sigma=level,  # the noise is proportional
            mask=mask,
            solver=optsolve.LevenbergMarquardt(rtol=1e-6, atol=1e-6),
            throw=False,
        )

    return jax.vmap(fit)(columns["hours"], columns["level"], mask)


def mean_log_volume(absorption: jax.Array, columns: dict, mask: jax.Array) -> jax.Array:
    fits = fit_all(columns, mask, absorption)
    return jnp.mean(fits.value["log_volume"], where=fits.success)


def timed(label: str, function: object, *args: object) -> object:
    """Call `function` twice, since the first call also compiles."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        seconds.append(time.perf_counter() - start)
    print(f"{label}: {seconds[1]:.2f} s ({seconds[0]:.1f} s with compilation)")
    return result


def main() -> None:
    table, truth = simulate()
    subjects, columns, mask = optsolve.group(table, "subject")
    fits = timed("Time to fit", fit_all, columns, mask, ABSORPTION)
    estimates = fits.to_frame().set_index(subjects)
    print(estimates.head().round(3).to_string())

    print(f"Converged: {int(fits.success.sum())} of {INDIVIDUALS}")
    for name, true in truth.items():
        error = np.median(np.abs(np.expm1(estimates[name] - true)))
        print(f"Median error in {name.removeprefix('log_')}: {error:.2%}")
        covered = (estimates[f"{name}_lower"] < true) & (
            true < estimates[f"{name}_upper"]
        )
        print(f"95% intervals of {name} that hold the truth: {covered.mean():.1%}")

    x = {"hours": columns["hours"], "absorption": ABSORPTION}
    figure = plot.fits(concentrations, x, columns["level"], fits, mask=mask)
    figure.savefig(path := Path(tempfile.gettempdir(), "fit_population.png"))
    print(f"The first twelve fits are drawn in {path}")

    gradient = jax.jit(jax.grad(mean_log_volume))
    slope = timed("Time to differentiate", gradient, ABSORPTION, columns, mask)
    up, down = (mean_log_volume(ABSORPTION + h, columns, mask) for h in (1e-3, -1e-3))
    print(f"Slope of the mean log volume in the absorption rate: {slope:.5f}")
    print(f"The same by finite differences: {(up - down) / 2e-3:.5f}")


if __name__ == "__main__":
    main()
