"""Learn a power grid's hidden costs and line limit through a QP layer, in float32.

Each hour, an operator meets the demand at least cost from four plants. Two of them
share a transmission line. We see the fuel prices, the demand and a noisy record of what
each plant produced, and recover the rest by gradient descent through the operator's
quadratic programme. A few hours ask for more than the grid can give. Their programmes
are infeasible, the loss masks them out, and they add exactly zero to the gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optsolve

HOURS, BLACKOUTS, EPOCHS = 512, 8, 300
ON_THE_LINE = np.float32([1, 1, 0, 0])
TRUE = {"slopes": np.float32([1.0, 2.0, 3.0, 1.5]), "line": np.float32(1.2)}


def dispatch(grid: dict, prices: jax.Array, demand: jax.Array) -> optsolve.Solution:
    """A plant's marginal cost is its fuel price plus its slope times its output."""
    return optsolve.quadratic_program(
        jnp.diag(grid["slopes"]),
        prices,
        A=np.ones(4, np.float32),
        b=demand,
        G=ON_THE_LINE,
        h=grid["line"],
        bounds=(0, 1),
        throw=False,
    )


every_hour = jax.vmap(dispatch, (None, 0, 0))


def loss(logs: dict, prices: jax.Array, demand: jax.Array, seen: jax.Array) -> tuple:
    solution = every_hour(jax.tree.map(jnp.exp, logs), prices, demand)
    errors = jnp.square(solution.value - seen).mean(1)
    return jnp.mean(errors, where=solution.success), jnp.sum(~solution.success)


def simulate() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    prices = rng.uniform(0, 2, (HOURS, 4)).astype(np.float32)
    demand = rng.uniform(0.5, 2.7, HOURS).astype(np.float32)
    demand[:BLACKOUTS] = 4.5
    noise = rng.normal(0, 0.02, (HOURS, 4)).astype(np.float32)
    return prices, demand, np.asarray(every_hour(TRUE, prices, demand).value) + noise


def main() -> None:
    data, optimiser = simulate(), optax.adam(3e-2)

    @jax.jit
    def train(logs: dict, state: optax.OptState) -> tuple:
        report, gradient = jax.value_and_grad(loss, has_aux=True)(logs, *data)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(logs, updates), state, report

    logs = jax.tree.map(jnp.zeros_like, TRUE)
    state = optimiser.init(logs)
    for epoch in range(EPOCHS + 1):
        logs, state, (value, failed) = train(logs, state)
        if epoch % 100 == 0:
            print(f"Root mean square error at epoch {epoch}: {value**0.5:.4f}")
    print(f"Infeasible hours: {failed} of {HOURS}")
    grid = jax.tree.map(np.exp, logs)
    for plant, pair in enumerate(zip(grid["slopes"], TRUE["slopes"], strict=True)):
        print("Slope of plant {}: {:.3f} (truly {:.1f})".format(plant, *pair))
    print(f"Line limit: {grid['line']:.3f} (truly {TRUE['line']:.1f})")


if __name__ == "__main__":
    main()
