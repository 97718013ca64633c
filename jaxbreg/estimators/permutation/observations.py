"""Equally weighted observations from weighted rows."""

import math

import numpy as np

from jaxbreg.estimators.copies import merged, originals
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.ranks import unit_ranks

MOST_OBSERVATIONS = 400_000_000  # NumPy's hypergeometric draws stop at 10⁹
CLIPPING_BIAS = 0.5  # in standard errors of the number of rows that are clipped
RELATED = 2.5  # in standard errors, for one column


def without_copies(x: Data, y: Data) -> list[Data]:
    """Each set of copies as one row. Their number is its weight only if it varies with the row.

    Uneven weights cost many rows in `observation_counts`, and most copies are made at random.
    """
    samples, raw = [x, y], (x.expanded(), y.expanded())
    for side, (sample, first) in enumerate(zip(raw, originals(*raw), strict=True)):
        if first is not None:
            copies = np.bincount(first, minlength=len(first))
            related = varies_with(copies[copies > 0], sample.points[copies > 0])
            samples[side] = merged(
                sample, first, sample.weights / (1 if related else copies[first])
            )
    return samples


def varies_with(sizes: np.ndarray, points: np.ndarray) -> bool:
    """Whether sizes (n,) are correlated with a column's ranks, or with their squares."""
    z = unit_ranks(points)
    features = np.c_[z, unit_ranks(np.square(z))]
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
    unclipped = descending.cumsum() / descending  # the heavier rows' total, in units of each weight
    lost = unclipped - np.arange(1, len(weights) + 1)
    allowed = np.logical_and.accumulate(lost <= CLIPPING_BIAS * np.sqrt(unclipped))
    return float(descending[allowed][-1])
