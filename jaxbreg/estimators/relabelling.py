"""Exchangeable observations from weighted rows, and their random labellings as x or y."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.estimators.data import Data
from jaxbreg.estimators.padded import padded

MOST_OBSERVATIONS = 400_000_000  # NumPy's hypergeometric draws stop at 10⁹ for both samples
CLIPPING_BIAS = 0.5  # in standard errors of the number of rows that are clipped


def observation_counts(sample: Data, rng: np.random.Generator) -> np.ndarray:
    """How many equally weighted observations each row gives."""
    weights = sample.weights
    if sample.are_counts:
        expected = weights * sample.size
        if sample.size > MOST_OBSERVATIONS:
            return rng.poisson(weights * MOST_OBSERVATIONS)
    else:
        # Rejection sampling: the rows that are kept are independent draws of the weighted law.
        expected = np.minimum(weights / _ceiling(weights), 1)
        expected *= min(sample.size / expected.sum(), 1)
    if np.allclose(expected, np.round(expected), rtol=0, atol=1e-6):
        return np.round(expected).astype(int)
    counts = (expected + rng.random(len(weights))).astype(int)
    counts[weights.argmax()] = max(counts[weights.argmax()], 1)
    return counts


def _ceiling(weights: np.ndarray) -> float:
    """The lowest weight at which the heavier rows can be clipped with a bias well within noise.

    Against the largest weight, one very heavy row would have nearly all the others rejected.
    """
    descending = np.sort(weights)[::-1]
    wanted = descending.cumsum() / descending  # the draws due to the rows down to each
    lost = wanted - np.arange(1, len(weights) + 1)
    allowed = np.logical_and.accumulate(lost <= CLIPPING_BIAS * np.sqrt(wanted))
    return float(descending[allowed][-1])


def labellings(
    counts: np.ndarray, n: int, permutations: int, tile: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """How many of each row's observations are x's, a tile of rows at a time.

    Shape (permutations + 1, tile). In the first labelling x has the first n observations, and in
    the others a random n.
    """
    true = np.clip(n - (counts.cumsum() - counts), 0, counts)
    left, later = np.full(permutations, n), counts.sum()
    for first in range(0, len(counts), tile):
        own = counts[first : first + tile]
        here = rng.hypergeometric(left, later - left, own.sum())
        left, later = left - here, later - own.sum()
        labels = true[first : first + tile]
        if own.max() == 1:  # several times faster
            drawn = rng.permuted(np.arange(len(own)) < here[:, None], axis=1)
        else:
            drawn = np.array([rng.multivariate_hypergeometric(own, count) for count in here])
        yield padded(np.vstack([labels.astype(drawn.dtype), drawn]), permutations + 1, tile)
