"""Fit 200 patients on repeated infusions, whose kidney function changes over time.

Each patient has their own infusion times, which the ODE solver is told of through
`jump_ts`, and their own measurements of kidney function, which are interpolated. A
gradient through all the fits then says how the estimates depend on an assumption.
This needs the `diffrax` extra.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import optsolve

jax.config.update("jax_enable_x64", True)

PATIENTS = 200
RATE, DURATION = 500.0, 1.0  # of an infusion: mg per hour, and hours
SAMPLED = np.array([2.5, 4, 7, 11, 15, 19, 23, 27, 31, 36])  # hours
MEASURED = np.array([0.0, 12, 24, 36])  # when kidney function was measured
TYPICAL = {"log_clearance": np.log(4.0), "log_volume": np.log(30.0)}  # L/h and L
EXPONENT = 0.75  # clearance is taken to go as this power of kidney function
NOISE = 0.05


def log_levels(x: dict, p: dict) -> jax.Array:
    clearance, volume = jnp.exp(p["log_clearance"]), jnp.exp(p["log_volume"])
    starts, stops = x["starts"], x["starts"] + DURATION

    def rate(t: jax.Array, amount: jax.Array, _: None) -> jax.Array:
        infused = RATE * jnp.sum((starts <= t) & (t < stops))
        kidney = jnp.interp(t, MEASURED, x["kidney"])
        return infused - clearance * kidney ** x["exponent"] * amount / volume

    # The rate has a jump at each end of an infusion, and a kink at each measurement.
    jumps = jnp.sort(jnp.concatenate([starts, stops, MEASURED[1:-1]]))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(rate),
        diffrax.Tsit5(),
        t0=0.0,
        t1=SAMPLED[-1],
        dt0=0.1,
        y0=0.0,
        saveat=diffrax.SaveAt(ts=SAMPLED),
        stepsize_controller=diffrax.PIDController(1e-8, 1e-8, jump_ts=jumps),
        throw=False,  # a failed ODE solve is then only a rejected trial point
    )
    return jnp.log(solution.ys / volume)


def simulate() -> tuple[dict, np.ndarray, dict]:
    """Each patient's records, their observed log levels, and the truth."""
    random = np.random.default_rng(0)
    records = {
        "starts": np.arange(0, 32, 8) + random.uniform(0.1, 1, (PATIENTS, 4)),
        "kidney": random.lognormal(-0.3, 0.25, (PATIENTS, len(MEASURED))),
    }
    truth = jax.tree.map(lambda p: random.normal(p, 0.25, PATIENTS), TYPICAL)
    exact = jax.vmap(lambda x, p: log_levels({**x, "exponent": EXPONENT}, p))
    return records, random.normal(exact(records, truth), NOISE), truth


def mean_log_clearance(
    exponent: jax.Array, records: dict, observed: jax.Array
) -> tuple[jax.Array, optsolve.Fit]:
    def fit(record: dict, y: jax.Array) -> optsolve.Fit:
        x = {**record, "exponent": exponent}
        return optsolve.curve_fit(log_levels, x, y, TYPICAL, throw=False)

    fits = jax.vmap(fit)(records, observed)
    return jnp.mean(fits.value["log_clearance"], where=fits.success), fits


def main() -> None:
    records, observed, truth = simulate()
    study = jax.jit(jax.value_and_grad(mean_log_clearance, has_aux=True))
    (_, fits), slope = study(EXPONENT, records, observed)

    print(f"Converged: {int(fits.success.sum())} of {PATIENTS}")
    for name, true in truth.items():
        error = np.median(np.abs(np.expm1(fits.value[name] - true)))
        print(f"Median error in {name.removeprefix('log_')}: {error:.2%}")
    up, down = (study(EXPONENT + h, records, observed)[0][0] for h in (1e-2, -1e-2))
    print(f"Slope of the mean log clearance in the exponent: {slope:.5f}")
    print(f"The same by finite differences: {(up - down) / 2e-2:.5f}")


if __name__ == "__main__":
    main()
