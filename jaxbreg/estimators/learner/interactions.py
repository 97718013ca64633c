"""The pairs and triples of axes in which a fit's residuals have most structure."""

import numpy as np

from jaxbreg.estimators.learner import sums
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.rows import TiledPool, each, total, total_variance
from jaxbreg.estimators.learner.sums import PAIR_BINS, Residuals
from jaxbreg.estimators.padded import padded

LENGTHS = 12, 24, 48, 88, 136  # that the axes are padded to
# Five low harmonics of the bins.
HARMONICS = np.cos(np.outer(np.arange(1, 6), np.arange(PAIR_BINS) + 0.5) * np.pi / PAIR_BINS)

#: Some axes, and a rough gain in nats.
Interaction = tuple[list[Axis], float]


def best_pairs(rows: TiledPool, axes: list[Axis], residuals: list[Residuals]) -> list[Interaction]:
    """The pair with most smooth structure, and that with most structure of any kind."""
    slots, count = _slots(axes)
    bins = rows.bins(PAIR_BINS, axes[:count])
    both = total(each(sums.pairs, rows.cells, bins, slots, count, residuals))[: count // 2, :count]
    scaled = both.real / np.sqrt(both.imag + 1)
    rough = (scaled**2 - both.imag / (both.imag + 1)).sum(2) / 2
    waves = HARMONICS @ scaled.reshape(*rough.shape, PAIR_BINS, PAIR_BINS) @ HARMONICS.T
    smooth = np.maximum((2 * waves / PAIR_BINS) ** 2 - 1, 0).sum((2, 3)) / 2

    def best(gains: np.ndarray) -> Interaction:
        shift, first = np.unravel_index(gains.argmax(), gains.shape)
        return [axes[first], axes[(first + shift + 1) % count]], gains.max()

    return [best(smooth), best(rough)]


def best_triple(rows: TiledPool, axes: list[Axis], residuals: list[Residuals]) -> Interaction:
    """By the product of their signs, which shows a parity that no pair does."""
    (slots, count), places = _slots(axes), [view.places for view in rows.views]
    slopes = total(each(sums.triples, places, slots, count, residuals))[:count, :count, :count]
    i, j, k = np.indices(slopes.shape, sparse=True)
    gains = np.where((i < j) & (j < k), slopes**2 / (2 * total_variance(residuals) + 2), 0)
    return [axes[i] for i in np.unravel_index(gains.argmax(), gains.shape)], gains.max()


def _slots(axes: list[Axis]) -> tuple[np.ndarray, np.int32]:
    slots = np.array([axis.slot for axis in axes[: LENGTHS[-1]]], np.int32)
    return padded(slots, next(n for n in LENGTHS if n >= len(slots))), np.int32(len(slots))
