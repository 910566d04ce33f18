"""`mixed_fit` on the field's own data sets, against the same method in other code."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

from optsolve import group, mixed_fit

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")
SLOW = pytest.mark.slow


def assert_agrees(fit, expected, errors="stderr", prefix="sd_"):
    def named(value, spread, noise):
        sigma = {"sigma": noise["additive"]} if noise else {}
        return value | {prefix + name: x for name, x in spread.items()} | sigma

    assert abs(fit.log_likelihood - expected["loglik"]) < 1e-3
    stderr = named(fit.stderr, fit.spread_stderr, fit.noise_stderr)
    for name, x in named(fit.value, fit.spread, fit.noise).items():
        key = (
            "sd_herd"
            if name == "sd_intercept" and "sd_herd" in expected[errors]
            else name
        )
        assert abs(x - expected["estimate"][key]) < 0.01 * expected["stderr"][key]
        assert_allclose(stderr[name], expected[errors][key], 0.01)


def oral_dose(x, p):
    ke, ka, clearance = (jnp.exp(p[name]) for name in ("lKe", "lKa", "lCl"))
    decay = jnp.exp(-ke * x["time"]) - jnp.exp(-ka * x["time"])
    return x["dose"] * ke * ka / (clearance * (ka - ke)) * decay


def oral_dose_by(adjoint):
    def model(x, p):
        rates = jnp.exp(jnp.array([p["lKa"], p["lKe"]]))
        flows = lambda t, y, k: jnp.array([-k[0] * y[0], k[0] * y[0] - k[1] * y[1]])
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(flows),
            diffrax.Tsit5(),
            t0=0.0,
            t1=x["time"][-1],
            dt0=0.1,
            y0=jnp.array([x["dose"][0], 0.0]),
            args=rates,
            saveat=diffrax.SaveAt(ts=x["time"]),
            stepsize_controller=diffrax.PIDController(rtol=1e-10, atol=1e-10),
            adjoint=adjoint,
            throw=False,
        )
        return solution.ys[:, 1] * jnp.exp(p["lKe"] - p["lCl"])

    return model


def theophylline(table, model, scale=1.0, **options):
    _, x, _ = group(table("theoph_long"), "subject")
    p0 = {"lKe": -2.5, "lKa": 0.5, "lCl": -3.2}
    p0 = {name: p + np.log(scale) for name, p in p0.items()}
    random = {"lKa": 0.6 * scale, "lCl": 0.17 * scale}
    return mixed_fit(model, x, x["conc"], p0, random=random, **options)


@pytest.mark.slow
def test_theophylline_from_far_starts(table, by_r):
    expected = by_r["theoph"]["fits"]["laplace"]
    for scale in (3, 1 / 3):
        fit = theophylline(table, oral_dose, scale)
        assert_agrees(fit, expected)
    for name in fit.effects:
        assert_allclose(fit.effects[name], expected["modes"][name], atol=1e-5)
        assert_allclose(fit.effect_stderr[name], expected["conditional_sd"][name], 1e-4)


@pytest.mark.parametrize(
    ("options", "entry"),
    [
        pytest.param({"method": "foce"}, "gauss_newton", marks=SLOW),
        pytest.param({"nodes": 5}, "agh5", marks=SLOW),
    ],
)
def test_theophylline(table, by_r, options, entry):
    assert_agrees(
        theophylline(table, oral_dose, **options), by_r["theoph"]["fits"][entry]
    )


@SLOW
@pytest.mark.parametrize(
    ("adjoint", "method", "entry"),
    [
        (diffrax.RecursiveCheckpointAdjoint(), "laplace", "laplace"),
        (diffrax.BacksolveAdjoint(), "foce", "gauss_newton"),
    ],
)
def test_theophylline_as_an_ode(table, by_r, adjoint, method, entry):
    fit = theophylline(table, oral_dose_by(adjoint), method=method)
    expected = by_r["theoph"]["fits"][entry]
    assert_agrees(fit, expected)
    for name, x in fit.value.items():
        assert_allclose(x, expected["estimate"][name], 1e-4)


@SLOW
def test_sleep_study(table, by_r):
    _, x, _ = group(table("sleepstudy"), "subject")
    model = lambda days, p: p["intercept"] + p["slope"] * days
    p0, random = {"intercept": 200, "slope": 0}, {"intercept": 10, "slope": 10}
    fit = mixed_fit(model, x["days"], x["reaction"], p0, random=random, correlated=True)
    assert_agrees(fit, by_r["sleepstudy"]["fits"]["exact"])
    assert_allclose(fit.effect_correlation[0, 1], 0.08132, 1e-3)


@pytest.mark.parametrize(
    ("nodes", "entry"), [pytest.param(1, "laplace", marks=SLOW), (9, "agh9")]
)
@pytest.mark.slow
def test_cattle_disease(table, by_r, nodes, entry):
    _, x, mask = group(table("cbpp"), "herd")
    periods = ["period2", "period3", "period4"]

    def model(x, p):
        contrasts = jnp.array([0, *(p[name] for name in periods)])
        return jax.nn.sigmoid(p["intercept"] + contrasts[x["period"] - 1])

    binomial = lambda y, chance, x, _: stats.binom.logpmf(y, x["size"], chance)
    options = {"random": {"intercept": 1}, "noise": binomial, "mask": mask}
    p0 = dict.fromkeys(["intercept", *periods], 0)
    fit = mixed_fit(model, x, x["incidence"], p0, nodes=nodes, **options)
    assert_agrees(fit, by_r["cbpp"]["fits"][entry])


@pytest.mark.slow
def test_phenobarbital_as_nonmem(table, by_r):
    _, x, mask = group(table("phenobarb"), "subject")
    x["dose"] = np.where(mask, np.nan_to_num(x["dose"]), 0)

    def model(x, p):
        clearance = p["Cl"] * x["weight"] * jnp.exp(p["b_Cl"])
        volume = p["V"] * x["weight"] * (1 + p["V_apgar"] * (x["apgar"] < 5))
        volume *= jnp.exp(p["b_V"])
        since = x["time"][:, None] - x["time"][None]
        left = jnp.exp(-(clearance / volume)[0] * jnp.maximum(since, 0))
        return jnp.where(since > 0, x["dose"] * left, 0).sum(1) / volume

    frozen = {"b_Cl": 0.0, "b_V": 0.0}
    fit = mixed_fit(
        model,
        x,
        x["conc"],
        {"Cl": 0.014, "V": 0.33, "V_apgar": 0.1, **frozen},
        random={"b_Cl": 0.5, "b_V": 0.06},
        noise="proportional",
        method="foce",
        mask=mask & ~np.isnan(x["conc"]),
        bounds=(frozen, frozen),
        errors="sandwich",
    )
    expected = by_r["phenobarb_proportional"]["fits"]["gauss_newton"]
    assert abs(fit.log_likelihood + 435.5735) < 1e-3 and fit.rank == 6

    def named(value, spread, noise):
        return [
            *map(value.get, ["Cl", "V", "V_apgar"]),
            *spread.values(),
            *noise.values(),
        ]

    errors = np.array(list(expected["stderr_sandwich"].values()))
    misses = np.subtract(
        named(fit.value, fit.spread, fit.noise), [*expected["estimate"].values()]
    )
    assert_allclose(misses / errors, 0, atol=0.01)
    assert_allclose(
        named(fit.stderr, fit.spread_stderr, fit.noise_stderr), errors, 0.01
    )
