"""Ranks, which no outlier or unit can move."""

import numpy as np


def unit_ranks(points: np.ndarray) -> np.ndarray:
    """Each column's middle ranks, with mean 0 and variance 1. A constant column is all 0."""
    ranks = np.empty(points.shape[::-1])
    for own, column in zip(ranks, points.T, strict=True):
        _, of_row, counts = np.unique(column, return_inverse=True, return_counts=True)
        own[:] = (counts.cumsum() - counts / 2)[of_row] - len(column) / 2
        own /= own.std() or 1
    return ranks.T


def middle_ranks(counts: np.ndarray) -> np.ndarray:
    """From 0 to 1, of distinct values in order with these counts."""
    return (counts.cumsum() - counts / 2) / counts.sum()


def normal_quantiles(ranks: np.ndarray) -> np.ndarray:
    """Tukey's approximation, which is finite at 0 and 1."""
    return 4.91 * (ranks**0.14 - (1 - ranks) ** 0.14)
