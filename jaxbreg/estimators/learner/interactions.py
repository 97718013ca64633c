"""The pairs and triples of axes in which a fit's residuals have most structure."""

import math
from typing import NamedTuple

import numpy as np

from jaxbreg.data.pairs import pair_sums
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.sums import Residuals

PAIR_BINS = 8
MOST_AXES = 136  # The time for triples grows as the cube of their number.
#: A table's smooth part is that in these five low harmonics of its bins.
HARMONICS = np.cos(np.outer(np.arange(1, 6), np.arange(PAIR_BINS) + 0.5) * np.pi / PAIR_BINS)


class Interaction(NamedTuple):
    axes: list[Axis]
    gain: float  # This is rough, and in nats.

    @property
    def cost(self) -> float:
        """Minus the log of its prior probability, in any order of the axes."""
        return sum(axis.cost for axis in self.axes) - math.log(math.factorial(len(self.axes)))


def interactions(rows: TiledPool, axes: list[Axis], residuals: Residuals) -> list[Interaction]:
    """The pair with most smooth structure, that with most of any kind, and the best triple."""
    axes = axes[:MOST_AXES]
    gains = *_pair_gains(rows, axes, residuals), _triple_gains(rows, axes, residuals)
    return [
        Interaction([axes[i] for i in np.unravel_index(gain.argmax(), gain.shape)], gain.max())
        for gain in gains
    ]


def _pair_gains(rows: TiledPool, axes: list[Axis], residuals: Residuals) -> np.ndarray:
    """The gains (2, d, d) of the smooth part of each pair's table, and of all of it."""
    table = rows.bins(PAIR_BINS, axes).astype(np.uint8)
    cells = rows.joined(rows.view.cells)
    codes = np.array([table[axis.slot].take(cells[axis.slot]) for axis in axes])
    bins, d = codes.max(1).astype(int) + 1, len(axes)
    slopes, curvatures = (pair_sums(codes, bins, rows.joined(part)) for part in residuals[1:])
    scaled = slopes / np.sqrt(curvatures + 1)

    tables = np.zeros((2, d * PAIR_BINS, d * PAIR_BINS))
    occur = np.flatnonzero(np.arange(PAIR_BINS) < bins[:, None])
    tables[:, occur[:, None], occur] = scaled, scaled**2 - curvatures / (curvatures + 1)
    scaled, excess = tables.reshape(2, d, PAIR_BINS, d, PAIR_BINS).swapaxes(2, 3)
    waves = 2 * HARMONICS @ scaled @ HARMONICS.T / PAIR_BINS
    gains = np.array([np.maximum(waves**2 - 1, 0).sum((2, 3)), excess.sum((2, 3))]) / 2
    return np.where(np.tri(d, dtype=bool), -np.inf, gains)


def _triple_gains(rows: TiledPool, axes: list[Axis], residuals: Residuals) -> np.ndarray:
    """The gain (d, d, d) of the product of three axes' signs, which shows parity."""
    weights, d = np.asarray(rows.head.weights), len(axes)
    samples, positions = weights.nonzero()
    slopes = single(np.asarray(residuals.slope)[samples, positions] * weights[samples, positions])
    places = np.asarray(rows.view.places)[samples, [[axis.slot] for axis in axes], positions]
    signs, products = single(np.where(places > 0, 1, -1)), np.zeros((d, d, d))
    for i in range(d - 2):
        later = signs[i + 1 :]
        products[i, i + 1 :, i + 1 :] = np.triu(later * (signs[i] * slopes) @ later.T, 1)
    return products**2 / (2 * (slopes @ slopes) + 2)
