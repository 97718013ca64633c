"""The pairs, triples and directions of columns in which a fit's residuals have most structure."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.data.ranks import pair_sums
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.posterior import Posterior
from jaxbreg.estimators.learner.rows import single, total
from jaxbreg.estimators.learner.view import FADED
from jaxbreg.estimators.padded import padded

PAIR_BINS = 8
#: A table's smooth part is that in these five low harmonics of its bins.
HARMONICS = np.cos(np.outer(np.arange(1, 6), np.arange(PAIR_BINS) + 0.5) * np.pi / PAIR_BINS)
#: Each frequency, in radians a standard deviation, has this many starts.
FREQUENCIES, STARTS = (1.0, 1.7, 2.6), 24
#: The iteration takes this many steps on the head of the rows, and then two on all the rows.
ROUGH_STEPS = 14
DAMPING = 0.3  # It keeps the iteration from swinging between two points.


def pair_gains(fit: Posterior, axes: list[Axis]) -> np.ndarray:
    """The gains (2, d, d) in nats of the smooth part of each pair's table, and of all of it."""
    codes = fit.rows.bins(PAIR_BINS, axes)[1][[axis.slot for axis in axes]]
    bins, d = codes.max(1).astype(int) + 1, len(axes)
    slopes, curvatures = (pair_sums(codes, bins, part) for part in fit.residuals[1:])
    scaled = slopes / np.sqrt(curvatures + 1)

    tables = np.zeros((2, d * PAIR_BINS, d * PAIR_BINS))
    occur = np.flatnonzero(np.arange(PAIR_BINS) < bins[:, None])
    tables[:, occur[:, None], occur] = scaled, scaled**2 - curvatures / (curvatures + 1)
    scaled, excess = tables.reshape(2, d, PAIR_BINS, d, PAIR_BINS).swapaxes(2, 3)
    waves = 2 * HARMONICS @ scaled @ HARMONICS.T / PAIR_BINS
    gains = np.array([np.maximum(waves**2 - 1, 0).sum((2, 3)), excess.sum((2, 3))]) / 2
    return np.where(np.tri(d, dtype=bool), -np.inf, gains)


def triple_gains(fit: Posterior, axes: list[Axis]) -> np.ndarray:
    """The gain (d, d, d) of the product of three axes' signs, which shows parity."""
    rows, d = fit.rows, len(axes)
    slopes = single(fit.residuals[1, rows.head] * rows.head_factors)
    places = rows.joined(view.places for view in rows.views)
    places = places[:, rows.head][[axis.slot for axis in axes]]
    signs, products = single(np.where(places > 0, 1, -1)), np.zeros((d, d, d))
    for i in range(d - 2):
        later = signs[i + 1 :]
        products[i, i + 1 :, i + 1 :] = np.triu(later * (signs[i] * slopes) @ later.T, 1)
    return products**2 / (2 * (slopes @ slopes) + 2)


def find_direction(fit: Posterior, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """A whitened unit vector w at which |Σ slope · exp(iω w·z)|² peaks, and its height.

    This is projection pursuit by FastICA's fixed-point iteration (Hyvärinen, 1999), with a complex
    wave as its contrast. The residuals' shift and changes of spread are among its starts.
    """
    rows, d, moments = fit.rows, len(fit.rows.columns), fit.product_sums[FADED, 0]
    _, by_spread = np.linalg.eigh(moments[1 : d + 1, 1 : d + 1])
    starts = rng.standard_normal((len(FREQUENCIES), STARTS, d))
    starts[:, :3] = [moments[0, 1 : d + 1], *by_spread.T[[0, -1]]]
    omega = np.repeat(FREQUENCIES, STARTS)[:, None]
    directions = _unit(padded(starts.reshape(-1, d), len(omega), rows.slots - 1))
    faded = rows.joined(np.asarray(view.lifted)[FADED] for view in rows.views)
    slopes = fit.residuals[1]
    head = rows.tiled(faded[:, rows.head]), rows.tiled(slopes[rows.head] * rows.head_factors)
    for tiles in ROUGH_STEPS * [head] + 2 * [(rows.tiled(faded), rows.tiled(slopes))]:
        waves = partial(_waves, single(omega * directions / (2 * np.pi)))
        cosines, sines = total([*map(waves, *tiles)])
        real, imaginary = cosines[:, :1], sines[:, :1]
        heights = real**2 + imaginary**2
        moved = _unit(
            imaginary * cosines[:, 1:] - real * sines[:, 1:] + omega * heights * directions
        )
        sides = np.sign((moved * directions).sum(1, keepdims=True))
        directions = _unit(moved + DAMPING * sides * directions)
    return directions[heights.argmax(), :d], float(heights.max())


@partial(jit, serial=True)
def _waves(frequencies: Array, faded: Array, slopes: Array) -> list[Array]:
    """The sums of slope · (1, z) times the cosine, and the sine, of 2π frequency · z."""
    with_ones = jnp.where(jnp.arange(len(faded))[:, None] == 0, 1, faded)
    weighted, turns = stored(((with_ones * (slopes * faded[0])[None]).T, frequencies @ faded[1:]))
    return [_sine(turns + phase) @ weighted for phase in (0.25, 0)]


def _unit(directions: np.ndarray) -> np.ndarray:
    directions = directions + 1e-15
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _sine(turns: Array) -> Array:
    """sin(2π turns) to 0.001. XLA's sine is not vectorised."""
    rest = turns - jnp.floor(turns + 0.5)
    parabola = 8 * rest * (1 - 2 * jnp.abs(rest))
    return parabola * (0.775 + 0.225 * jnp.abs(parabola))
