"""Equally weighted observations from weighted rows."""

import math
from typing import NamedTuple

import numpy as np

from jaxbreg.data.copies import is_original, merged, originals, with_origins
from jaxbreg.data.ranks import standardised_ranks
from jaxbreg.data.rows import Data

MOST_OBSERVATIONS = 400_000_000  # NumPy's hypergeometric draws stop at 10⁹.
CLIPPING_BIAS = 0.5  # Clipped weights may bias a count by this many of its standard errors.
RELATED = 2.5  # A single correlation of this many standard errors is significant at about 1%.
# Copies are few if they are at most this share of the rows, or repeat this share of the distinct.
FEW_COPIES, FEW_COPIED = 0.2, 0.1


class Observations(NamedTuple):
    """How many observations each row gives, and which rows are the same ones."""

    counts: np.ndarray
    origins: np.ndarray | None

    def by_cell(self, cells: np.ndarray) -> np.ndarray:
        return np.bincount(cells, self.counts * is_original(cells, self.origins))


def without_copies(x: Data, y: Data) -> tuple[Data, Data, np.ndarray]:
    """Each set of copies as one row, and how many times each row of x and then y counts.

    Most copies are made at random, and count once. If their number varies with the row, it is part
    of the sample's law. A few copies then all count, beside their original. Many become sampling
    weights, since such a sample may by chance lack a large set, which no labelling would show.
    """
    raw = x.expanded(), y.expanded()
    (first, of_x), (second, of_y) = map(_counted, raw, originals(*raw))
    first, second = with_origins(first, second)
    if first is raw[0] and second is raw[1]:  # Counts are quicker to test as they are.
        return x, y, np.ones(len(x.points) + len(y.points), int)
    return first, second, np.append(of_x, of_y)


def _counted(sample: Data, first: np.ndarray | None) -> tuple[Data, np.ndarray]:
    if first is None:
        return sample, np.ones(len(sample.points), int)
    copies = np.bincount(first, minlength=len(first))
    once, copies = merged(sample, first, sample.weights / copies[first]), copies[copies > 0]
    if not varies_with(copies, once.points):
        return once, np.ones_like(copies)
    if len(copies) >= (1 - FEW_COPIES) * len(first) or np.mean(copies > 1) <= FEW_COPIED:
        return once, copies
    return merged(sample, first), np.ones_like(copies)


def varies_with(sizes: np.ndarray, points: np.ndarray) -> bool:
    """Whether sizes (n,) are correlated with a column's ranks, or with their squares."""
    z = standardised_ranks(points)
    features = np.c_[z, standardised_ranks(np.square(z))]
    scores = np.einsum("n,nk->k", sizes - sizes.mean(), features)
    limit = np.sqrt(RELATED**2 + 2 * np.log(features.shape[1]))
    return bool(np.abs(scores).max() > limit * sizes.std() * np.sqrt(len(sizes)))


def observation_counts(sample: Data, rng: np.random.Generator) -> np.ndarray:
    """How many equally weighted observations each row gives."""
    weights = sample.weights
    if sample.equally_weighted and math.isclose(sample.size, len(weights)):
        return np.ones(len(weights), int)
    if sample.are_counts:
        expected = weights * sample.size
        if sample.size > MOST_OBSERVATIONS:
            return rng.poisson(weights * MOST_OBSERVATIONS)
    else:
        # Rejection sampling: the rows that are kept are independent draws of the weighted law.
        expected = np.minimum(weights / _clipping_weight(weights), 1)
        expected *= min(sample.size / expected.sum(), 1)
    if np.allclose(expected, np.round(expected), rtol=0, atol=1e-6):
        return np.round(expected).astype(int)
    counts = (expected + rng.random(len(weights))).astype(int)
    counts[weights.argmax()] = max(counts[weights.argmax()], 1)
    return counts


def _clipping_weight(weights: np.ndarray) -> float:
    """The lowest weight at which the heavier rows can be clipped with a bias well within noise.

    Against the largest weight, one very heavy row would have nearly all the others rejected.
    """
    descending = np.sort(weights)[::-1]
    unclipped = descending.cumsum() / descending  # The heavier rows' total is in each one's units.
    lost = unclipped - np.arange(1, len(weights) + 1)
    allowed = np.logical_and.accumulate(lost <= CLIPPING_BIAS * np.sqrt(unclipped))
    return float(descending[allowed][-1])
