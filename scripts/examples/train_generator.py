"""Train a generator on a ring of 8 narrow normals with each loss, and with a hand-written MMD."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbreg as jb

ANGLES = np.arange(8) * np.pi / 4
MODES, SD = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), 0.1
LAYERS, STEPS = (2, 64, 64, 2), 3000
LEAST_SHARE = 1 / 32  # of the points, for a mode to count as found


def mmd(x, y):
    def kernel(a, b):
        squares = jnp.square(a[:, None] - b[None]).sum(-1)
        return sum(jnp.exp(-squares / (2 * width**2)) for width in (0.1, 0.25, 0.5, 1, 2)).mean()

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


LOSSES = mmd, jb.l1_loss, jb.l2_loss, jb.kl_loss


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


if __name__ == "__main__":
    for loss in LOSSES:
        share, modes = train(loss, seed=0)
        print(f"{loss.__name__:9}{share:4.0%} of the points are near a mode, at {modes} modes of 8")
