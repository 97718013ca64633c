"""Train a generator on a ring of 8 narrow normals with each loss, and with a hand-written MMD.

    python scripts/benchmark_losses.py

It exits with status 1 unless L1 and L2 put 80% of the points within 3 standard deviations of a
mode, in no more time than the MMD at 1,024 rows a batch, and every loss finds all 8 modes.
"""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbreg as jb

ANGLES = np.arange(8) * np.pi / 4
MODES, SD = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), 0.1
LAYERS, STEPS, SEEDS = (2, 64, 64, 2), 3000, range(3)
LEAST_SHARE = 1 / 32  # of the points, for a mode to count as found


def mmd(x, y):
    def kernel(a, b):
        squares = jnp.square(a[:, None] - b[None]).sum(-1)
        return sum(jnp.exp(-squares / (2 * width**2)) for width in (0.1, 0.25, 0.5, 1, 2)).mean()

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


def generate(layers, key, rows):
    values = jax.random.normal(key, (rows, LAYERS[0]))
    for weights, bias in layers[:-1]:
        values = jax.nn.relu(values @ weights + bias[None])
    return values @ layers[-1][0] + layers[-1][1][None]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def trained_points(loss, rows, steps, key):
    optimiser, keys = optax.adam(2e-3), jax.random.split(key, 5)
    layers = [
        (jax.random.normal(key, (a, b)) / a**0.5, jnp.zeros(b))
        for key, a, b in zip(keys, LAYERS, LAYERS[1:], strict=False)
    ]

    def step(state, key):
        (layers, inner), (mode, noise, latent) = state, jax.random.split(key, 3)
        data = jax.random.choice(mode, MODES, (rows,)) + SD * jax.random.normal(noise, (rows, 2))
        gradient = jax.grad(lambda at: loss(generate(at, latent, rows), data))(layers)
        updates, inner = optimiser.update(gradient, inner)
        return (optax.apply_updates(layers, updates), inner), None

    state = layers, optimiser.init(layers)
    (layers, _), _ = jax.lax.scan(step, state, jax.random.split(keys[3], steps))
    return generate(layers, keys[4], 10_000)


def train(loss, seed):
    """The share of points near a mode, and how many modes are found, at 256 rows a batch."""
    points = np.asarray(trained_points(loss, 256, STEPS, jax.random.key(seed)))
    shares = (np.linalg.norm(points[:, None] - MODES, axis=2) < 3 * SD).mean(0)
    return shares.sum(), (shares >= LEAST_SHARE).sum()


def step_seconds(loss, steps=50):
    """Of processor time at 1,024 rows a batch: compiling, and then one step."""
    began = time.process_time()
    program = trained_points.lower(loss, 1024, steps, jax.random.key(0)).compile()
    compiled = time.process_time()
    program(jax.random.key(0)).block_until_ready()
    return compiled - began, (time.process_time() - compiled) / steps


def main():
    print("loss     near a mode, by seed   modes   ms a step   compiling")
    found = {}
    for loss in mmd, jb.l1_loss, jb.l2_loss, jb.kl_loss:
        shares, modes = np.array([train(loss, seed) for seed in SEEDS]).T
        compiling, seconds = step_seconds(loss)
        found[loss] = shares.mean(), modes.min(), seconds
        by_seed = " ".join(f"{share:6.0%}" for share in shares)
        times = f"{1000 * seconds:12.0f}{compiling:10.1f} s"
        print(f"{loss.__name__:9}{by_seed}{modes.min():8.0f}{times}", flush=True)
    sharp = all(
        found[loss][0] >= 0.8 and found[loss][2] <= found[mmd][2]
        for loss in (jb.l1_loss, jb.l2_loss)
    )
    return sharp and all(modes == 8 for _, modes, _ in found.values())


if __name__ == "__main__":
    sys.exit(not main())
