"""Ranks, quantiles and bins of weighted values, and the screen of all pairs of binned columns.

No outlier or change of units can move a rank.
"""

from typing import NamedTuple

import numpy as np

ROUNDING = 1e-9  # A sum of weights may miss a round level by this share of the total.
TINY = 1e-12  # This keeps a standardised divisor from being 0.
Z = 1.959964  # This many standard errors make a 95% interval.
PRIOR_ROWS = 5  # These are added to each bin, so that a rare one cannot dominate its pair.
ROWS_AT_ONCE = 2048  # The indicators of this many rows' bins stay in a core's cache.


class Ranking(NamedTuple):
    """A column's distinct values in order, the weight of each, and the index of each row's."""

    values: np.ndarray
    counts: np.ndarray
    of_row: np.ndarray

    @classmethod
    def of(cls, column: np.ndarray, weights: np.ndarray | None = None) -> "Ranking":
        values, of_row = np.unique(column, return_inverse=True)
        return cls(values, np.bincount(of_row, weights), of_row)

    @property
    def ranks(self) -> np.ndarray:
        """Each distinct value's middle rank, from 0 to 1."""
        return middle_ranks(self.counts)


def middle_ranks(counts: np.ndarray) -> np.ndarray:
    """The ranks, from 0 to 1, of distinct values in order that have these counts or weights."""
    return (counts.cumsum() - counts / 2) / counts.sum()


def standardised_ranks(points: np.ndarray) -> np.ndarray:
    """Each column's middle ranks, with mean 0 and variance 1. A constant column is all 0."""
    rankings = map(Ranking.of, points.T)
    ranks = np.reshape([r.ranks[r.of_row] - 0.5 for r in rankings], points.shape[::-1]).T
    deviations = ranks.std(0)
    return ranks / np.where(deviations > 0, deviations, 1)


def normal_quantiles(ranks: np.ndarray) -> np.ndarray:
    """Normal scores by Joiner and Rosenblatt's Tukey-lambda law, which is finite at 0 and 1."""
    return 4.91 * (ranks**0.14 - (1 - ranks) ** 0.14)


def equal_bins(ranks: np.ndarray, count: int) -> np.ndarray:
    """The bin of each middle rank, among `count` bins of equal weight. Ties share a bin."""
    return np.minimum(ranks * count + ROUNDING, count - 1).astype(np.min_scalar_type(-count))


def quantiles(values: np.ndarray, weights: np.ndarray, *levels: float) -> np.ndarray:
    """Weighted quantiles. Where a level falls between two values, it takes their midpoint."""
    if weights.min() == weights.max():  # A plain sort is several times as fast as an argsort.
        values = np.sort(values)
    else:
        order = np.argsort(values)
        values, weights = values[order], weights[order]
    below = np.cumsum(weights)
    places = np.searchsorted(below, below[-1] * np.add.outer([-ROUNDING, ROUNDING], levels))
    low, high = values[np.minimum(places, len(values) - 1)]
    return low / 2 + high / 2


def quantile(values: np.ndarray, weights: np.ndarray, level: float = 0.5) -> float:
    return quantiles(values, weights, level)[0]


def largest_by_chance(count: int, errors: float) -> float:
    """The z-score that any of `count` exceeds about as seldom as a single one exceeds `errors`."""
    return float(np.sqrt(errors**2 + 2 * np.log(count)))


def pair_sums(codes: np.ndarray, bins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The total weight of the rows in each pair of bins, as a symmetric matrix.

    Args:
        codes: shape (d, n), each row's bin in each column.
        bins: shape (d,), how many bins of each column the matrix has, in turn.
        weights: shape (n,), of either sign.
    """
    levels = np.concatenate([np.arange(count, dtype=codes.dtype) for count in bins])
    sums = np.zeros((len(levels), len(levels)), np.float32)
    for sign in 1, -1:  # A matrix times its own transpose takes half the time of other products.
        signed = np.flatnonzero(sign * weights > 0)
        for first in range(0, len(signed), ROWS_AT_ONCE):
            rows = signed[first : first + ROWS_AT_ONCE]
            indicators = np.repeat(codes.take(rows, 1), bins, axis=0) == levels[:, None]
            roots = indicators * np.sqrt(sign * weights[rows], dtype=np.float32)
            sums += sign * (roots @ roots.T)
    return sums


def associations(codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How strongly each pair of columns is related, in standard errors. The shape is (d, d).

    It is a χ² of the correlations between the indicators of their bins, less its mean under
    independence. The diagonal is −inf.

    Args:
        codes: shape (d, n), each row's bin in each column.
        weights: shape (n,). Positive ones sum to 1. Any negative ones sum to −1, and are a second
            sample, whose covariances are subtracted. The statistic is then that of a change.
    """
    # The second bin of only two says nothing that the first does not.
    tops = codes.max(1).astype(int)
    bins = tops + (tops != 1)
    starts = bins.cumsum() - bins
    covariance, variances = np.zeros((bins.sum(), bins.sum()), np.float32), []
    for sign in np.unique(np.sign(weights[weights != 0])).tolist():
        joint = pair_sums(codes, bins, np.maximum(sign * weights, 0))
        shares = np.diag(joint)
        covariance += sign * (joint - np.outer(shares, shares))
        variances.append(shares * (1 - shares))
    precisions = 1 / (np.mean(variances, 0) + PRIOR_ROWS / len(weights))
    squares = np.square(covariance, out=covariance) * precisions * precisions[:, None]
    totals = np.add.reduceat(np.add.reduceat(squares, starts, 0), starts, 1) / (weights @ weights)
    terms = np.outer(bins, bins)
    statistics = (totals - terms) / np.sqrt(2 * terms)
    np.fill_diagonal(statistics, -np.inf)
    return statistics
