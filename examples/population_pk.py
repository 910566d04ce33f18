"""A population pharmacokinetic analysis, from a NONMEM-style table to a saved fit.

Run it with the path of your own CSV, or with none to analyse a simulated study. The
columns are ID, TIME, AMT, RATE, EVID, MDV, DV, WT and OCC, and "." is missing. Doses
are infusions, and a sample below the limit of quantification has any DV under `LIMIT`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import optsolve
from optsolve import Spread, plot

jax.config.update("jax_enable_x64", True)

LIMIT = 0.3  # mg/L
OCCASIONS = 2


def infused(x: dict, rate: jax.Array) -> jax.Array:
    """At each row, what is left of all the earlier doses if they decay at `rate`."""
    since, rate = x["TIME"][:, None] - x["TIME"][None], rate[:, None]
    during = jnp.clip(since, 0, x["AMT"] / x["RATE"])
    entered = -x["RATE"] * jnp.expm1(-rate * during) / rate
    return (entered * jnp.exp(-rate * jnp.maximum(since - during, 0))).sum(1)


def clearance(x: dict, p: dict) -> jax.Array:
    """It differs between occasions, which are so far apart that no dose lasts."""
    size = p["weight"] * jnp.log(x["WT"] / 70)
    return jnp.exp(p["log_cl"] + size + p["visit"][x["OCC"] - 1])


def one_compartment(x: dict, p: dict) -> jax.Array:
    volume = jnp.exp(p["log_v"])
    return infused(x, clearance(x, p) / volume) / volume


def two_compartments(x: dict, p: dict) -> jax.Array:
    volume, flow = jnp.exp(p["log_v"]), jnp.exp(p["log_q"])
    out = clearance(x, p) / volume
    there, back = flow / volume, flow / jnp.exp(p["log_vp"])
    total = out + there + back
    fast = (total + jnp.sqrt(total**2 - 4 * out * back)) / 2
    slow = out * back / fast
    phases = (fast - back) * infused(x, fast) + (back - slow) * infused(x, slow)
    return phases / (volume * (fast - slow))


def as_rows(table: pd.DataFrame) -> tuple[np.ndarray, dict, np.ndarray, dict]:
    """The subjects, and `x`, `y` and the flags of a fit, with a row for each."""
    table = table.sort_values(["ID", "TIME"], kind="stable")
    ids, rows, real = optsolve.group(table, "ID")
    dose = real & (rows["EVID"] == 1)
    x = {name: rows[name] for name in ("TIME", "WT", "OCC")}
    x["AMT"] = np.where(dose, rows["AMT"], 0)
    x["RATE"] = np.where(dose, rows["RATE"], 1)
    flags = {"mask": real & (rows["MDV"] == 0), "below": rows["DV"] < LIMIT}
    return ids, x, np.maximum(rows["DV"], LIMIT), flags


def simulated_table(subjects: int, seed: int) -> pd.DataFrame:
    rng, hours = np.random.default_rng(seed), np.array([0, 1, 1.5, 2.5, 4, 8, 14, 24])
    time, dose = np.append(hours, hours + 168), np.tile(hours == 0, OCCASIONS)
    tables = []
    for subject in range(101, 101 + subjects):
        cl, v = rng.multivariate_normal([1.6, 3.0], [[0.09, 0.04], [0.04, 0.06]])
        own = {"log_cl": cl, "log_v": v, "log_q": 2.3, "log_vp": 3.4, "weight": 0.75}
        own["visit"] = rng.normal(0, 0.15, OCCASIONS)
        x = {"TIME": time, "AMT": 100.0 * dose, "RATE": np.full(len(time), 100.0)}
        x |= {"WT": round(rng.normal(75, 14)), "OCC": 1 + (time >= 168)}
        level = two_compartments(x, own) * rng.normal(1, 0.1, len(time))
        table = pd.DataFrame({"ID": subject, **x, "EVID": 1 * dose, "MDV": 1 * dose})
        table.loc[~dose, ["AMT", "RATE"]] = np.nan
        tables.append(table.assign(DV=np.where(dose, np.nan, level.round(3))))
    return pd.concat(tables)


def main(path: str | None = None) -> None:
    if path is None:
        simulated_table(40, 0).to_csv(path := "study.csv", index=False, na_rep=".")
    ids, x, y, flags = as_rows(pd.read_csv(path, na_values="."))

    p0 = {"log_cl": 1.0, "log_v": 3.0, "weight": 1.0, "visit": np.zeros(OCCASIONS)}
    options = {
        "random": {"log_cl": 0.3, "log_v": 0.3, "visit": Spread(0.2, shared=True)},
        "correlated": [("log_cl", "log_v")],
        "noise": "proportional",
        "method": "foce",
        **flags,
    }
    simple = optsolve.mixed_fit(one_compartment, x, y, p0, **options)
    p0 |= {"log_q": 2.0, "log_vp": 3.0}
    fit = optsolve.mixed_fit(two_compartments, x, y, p0, **options)
    print(optsolve.summary(fit), end="\n\n")
    print(optsolve.compare(simple, fit, names=["one", "two"]).round(3), end="\n\n")
    optsolve.save("fit.npz", fit)

    given, key = (two_compartments, x, y, fit), jax.random.key(0)
    plot.fits(*given, along="TIME", labels=ids, **flags).savefig("individuals.png")
    plot.diagnostics(*given, along="TIME", **flags).savefig("diagnostics.png")
    after_dose = {**x, "HOURS": x["TIME"] % 168}
    given = two_compartments, after_dose, y, fit, key
    plot.predictive_check(*given, along="HOURS", **flags).savefig("check.png")

    # A new patient, of whom only the first two samples are in.
    _, x, y, flags = as_rows(simulated_table(1, 1))
    flags["mask"] &= x["TIME"] <= 1.5
    patient = optsolve.fit_individuals(two_compartments, x, y, fit, **flags)[0]
    own = {name: column[0] for name, column in x.items()}
    forecast = patient.derive(lambda p: two_compartments(own, p)[5], predict=True)
    low, high = forecast.interval
    print(f"At 8 hours: {forecast.value:.2f} ({low:.2f} to {high:.2f}), seen {y[0, 5]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
