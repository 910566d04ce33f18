"""Fit a Gaussian process to data with gaps, then differentiate its prediction.

The covariance is diagonal plus low rank, so the likelihood and its gradient take time
in proportion to the number of observations, and no square matrix of them is formed.
"""

import jax
import jax.numpy as jnp
import lineax
import numpy as np

import optsolve

jax.config.update("jax_enable_x64", True)

START = {"kernel": {"log_amplitude": 0.0, "log_length": 0.0}, "log_noise": -1.0}
TEST_INPUTS = np.array([2.0, 4.0, 6.0])
CENTRES, SPACING = np.linspace(-12, 20, 65, retstep=True)


def features(params: dict, x: jax.Array) -> jax.Array:
    """Bumps whose products sum to the squared-exponential kernel."""
    length = jnp.exp(params["log_length"])
    bumps = jnp.exp(-(((x[:, None] - CENTRES[None, :]) / length) ** 2))
    weight = jnp.sqrt(SPACING / length * np.sqrt(2 / np.pi))
    return jnp.exp(params["log_amplitude"]) * weight * bumps


def covariance(params: dict, x: jax.Array, y: jax.Array) -> optsolve.LowRankUpdate:
    # A missing point becomes an independent zero of unit variance: shapes stay fixed,
    # and it adds nothing to the likelihood.
    seen = ~jnp.isnan(y)
    noise = jnp.where(seen, jnp.exp(2 * params["log_noise"]), 1)
    signal = jnp.where(seen[:, None], features(params["kernel"], x), 0)
    return optsolve.LowRankUpdate(lineax.DiagonalLinearOperator(noise), signal)


def negative_log_likelihood(params: dict, data: tuple) -> jax.Array:
    operator, y = covariance(params, *data), jnp.nan_to_num(data[1])
    weights = optsolve.linear_solve(operator, y, throw=False)
    _, log_determinant = optsolve.slogdet(operator, state=weights.state)
    return (y @ weights.value + log_determinant) / 2


def predict(test_input: jax.Array, params: dict, data: tuple) -> jax.Array:
    operator = covariance(params, *data)
    weights = optsolve.linear_solve(operator, jnp.nan_to_num(data[1])).value
    return features(params["kernel"], test_input[None])[0] @ (weights @ operator.u)


def simulate() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = np.linspace(0, 8, 150)
    y = np.sin(x) + random.normal(0, 0.05, x.shape)
    return x, np.where(random.uniform(size=x.shape) < 0.2, np.nan, y)


def main() -> None:
    data = simulate()
    fitted = optsolve.minimise(negative_log_likelihood, optsolve.BFGS(), START, data)
    params = fitted.value
    print(f"Missing observations: {np.isnan(data[1]).sum()} of {len(data[1])}")
    slope = jax.jit(jax.grad(negative_log_likelihood))(START, data)["log_noise"]
    print(f"Slope in the log of the noise at the start: {slope:.4f}")
    print(f"Amplitude: {np.exp(params['kernel']['log_amplitude']):.4f}")
    print(f"Length: {np.exp(params['kernel']['log_length']):.4f}")
    print(f"Noise: {np.exp(params['log_noise']):.4f} (true value 0.05)")

    with_slope = jax.vmap(jax.value_and_grad(predict), in_axes=(0, None, None))
    means, slopes = jax.jit(with_slope)(TEST_INPUTS, params, data)
    for x, mean, slope in zip(TEST_INPUTS, means, slopes, strict=True):
        print(f"Mean at {x:g}: {mean:.4f} (true value {np.sin(x):.4f})")
        print(f"Slope at {x:g}: {slope:.4f} (true value {np.cos(x):.4f})")


if __name__ == "__main__":
    main()
