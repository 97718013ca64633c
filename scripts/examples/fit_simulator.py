"""Fit a simulator to data of which a tenth is gross outliers, by minimising a distance.

The simulator is a skewed law, loc + scale · (exp(skew · noise) − 1) / skew. Matching three moments
would identify it on clean data.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbreg as jb

TRUTH = np.array([2.0, 1.5, 0.4])  # loc, scale, skew


def simulate(parameters, noise):
    loc, scale, skew = parameters
    return loc + scale * jnp.expm1(skew * noise) / skew


def moment_gap(simulated, data):
    def moments(sample):
        centred = sample - sample.mean()
        return jnp.stack([sample.mean(), sample.std(), jnp.cbrt((centred**3).mean())])

    return jnp.square(moments(simulated) - moments(data)).sum()


def minimise(distance, data, noise, steps):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def step(state, _):
        parameters, inner = state
        gradient = jax.grad(lambda at: distance(simulate(at, noise), data))(parameters)
        updates, inner = optimiser.update(gradient, inner)
        return (parameters + updates, inner), None

    start = jnp.array([0.0, 1.0, 0.1])
    return jax.lax.scan(step, (start, optimiser.init(start)), length=steps)[0][0]


def compare(rows=2000, steps=200):
    rng = np.random.default_rng(0)
    clean, noise = simulate(TRUTH, rng.normal(size=rows)), rng.normal(size=rows)
    data = jnp.where(np.arange(rows) < rows // 10, rng.normal(60, 20, rows), clean)
    losses = {"kl_loss": jb.kl_loss, "moments": moment_gap}
    return {name: np.asarray(minimise(loss, data, noise, steps)) for name, loss in losses.items()}


if __name__ == "__main__":
    print(f"{'':10}{'loc':>7}{'scale':>7}{'skew':>7}")
    for name, fitted in ({"truth": TRUTH} | compare()).items():
        print(f"{name:10}" + "".join(f"{value:7.2f}" for value in fitted))
