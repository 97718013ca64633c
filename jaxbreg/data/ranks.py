"""Ranks, quantiles and bins of weighted values. No outlier or change of units can move a rank."""

from typing import NamedTuple

import numpy as np

ROUNDING = 1e-9  # A sum of weights may miss a round level by this share of the total.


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
