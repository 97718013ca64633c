"""Projection pursuit: a direction, other than a column, along which the samples differ."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.tiles import Tiles
from jaxbreg.estimators.learner.rows import TiledPool
from jaxbreg.estimators.learner.sums import over_tiles
from jaxbreg.estimators.learner.view import FADED
from jaxbreg.estimators.padded import padded

#: Each frequency, in radians a standard deviation, has this many starts.
FREQUENCIES, STARTS = (1.0, 1.7, 2.6), 24
#: The iteration takes this many steps on the first tiles, and then two on all the rows.
ROUGH_STEPS = 14
DAMPING = 0.3  # It keeps the iteration from swinging between two points.


def find_direction(
    rows: TiledPool, slopes: Array, moments: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A whitened unit vector w at which |Σ slope · exp(iω w·z)|² peaks, and its height.

    `moments` has Σ slope · (1, z)(1, z)ᵀ. The shift and the changes of spread in it give starts.
    """
    d = len(rows.columns)
    _, by_spread = np.linalg.eigh(moments[1 : d + 1, 1 : d + 1])
    starts = rng.standard_normal((len(FREQUENCIES), STARTS, d))
    starts[:, :3] = [moments[0, 1 : d + 1], *by_spread.T[[0, -1]]]
    starts = padded(starts.reshape(-1, d), len(FREQUENCIES) * STARTS, rows.slots - 1)
    directions, heights = jax.device_get(
        _pursue(rows.tiles, rows.head, rows.view.lifted, slopes, starts)
    )
    return directions[heights.argmax(), :d], float(heights.max())


@partial(jit, serial=True)
def _pursue(
    tiles: Tiles, head: Tiles, lifted: Array, slopes: Array, starts: Array
) -> tuple[Array, Array]:
    """FastICA's fixed-point iteration (Hyvärinen, 1999), with a complex wave as its contrast."""
    omega = np.repeat(FREQUENCIES, STARTS)[:, None]

    def step(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        directions, is_rough = state[0], turn < ROUGH_STEPS
        frequencies = (omega * directions / (2 * jnp.pi)).astype(lifted.dtype)

        def waves(lifted: Array, slopes: Array, weights: Array) -> tuple[list[Array], None]:
            fading, z = lifted[FADED, 0], lifted[FADED, 1:]
            factors = slopes * fading * jnp.where(is_rough, weights, 1)
            with_ones = jnp.where(jnp.arange(len(z) + 1)[:, None] == 0, 1, lifted[FADED])
            weighted, turns = stored(((with_ones * factors[None]).T, frequencies @ z))
            return [_sine(turns + phase) @ weighted for phase in (0.25, 0)], None

        read = dataclasses.replace(tiles, counts=select(is_rough, head.counts, tiles.counts))
        (cosines, sines), _ = over_tiles(waves, read, lifted, slopes, head.weights)
        real, imaginary = cosines[:, :1], sines[:, :1]
        heights = real**2 + imaginary**2
        moved = _unit(
            imaginary * cosines[:, 1:] - real * sines[:, 1:] + omega * heights * directions
        )
        sides = jnp.sign((moved * directions).sum(1, keepdims=True))
        return _unit(moved + DAMPING * sides * directions), heights[:, 0]

    return lax.fori_loop(0, ROUGH_STEPS + 2, step, (_unit(starts), jnp.zeros(len(starts))))


def _unit(directions: Array) -> Array:
    directions = directions + 1e-15
    return directions / jnp.linalg.norm(directions, axis=1, keepdims=True)


def _sine(turns: Array) -> Array:
    """sin(2π turns) to 0.001. XLA's sine is not vectorised."""
    rest = turns - jnp.floor(turns + 0.5)
    parabola = 8 * rest * (1 - 2 * jnp.abs(rest))
    return parabola * (0.775 + 0.225 * jnp.abs(parabola))
