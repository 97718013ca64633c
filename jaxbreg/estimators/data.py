"""A checked sample, and the ways to select its rows that respect their weights."""

from typing import NamedTuple

import numpy as np

#: A table of counts is expanded to its raw rows if they are at most this many rows and cells.
EXPANDED_ROWS, EXPANDED_CELLS = 200_000, 20_000_000
#: A larger table has each row split into parts of at most 1 / PARTS of the mass.
PARTS = 10_000


class Data(NamedTuple):
    """Finite points (n, d), positive weights (n,) that sum to 1, and the number of observations.

    For sampling weights `size` is their effective size. For counts it is their sum, which is more.
    """

    points: np.ndarray
    weights: np.ndarray
    size: float

    @property
    def are_counts(self) -> bool:
        return self.size > effective_size(self.weights) * (1 + 1e-9)

    @property
    def equally_weighted(self) -> bool:
        return bool(np.ptp(self.weights) <= 1e-9 * self.weights[0])

    @property
    def observation_share(self) -> np.ndarray:
        """The share of each row that is one observation, which leave-one-out fits remove."""
        if self.are_counts:
            return np.minimum(1 / (self.weights * self.size), 1)
        return np.ones_like(self.weights)

    def take(self, rows: np.ndarray) -> "Data":
        weights = self.weights[rows]
        share = (
            weights.sum()
            if self.are_counts
            else effective_size(weights) / effective_size(self.weights)
        )
        return Data(self.points[rows], weights / weights.sum(), self.size * share)

    def expanded(self) -> "Data":
        """Counts as repeated rows, so that whatever looks for ties finds those of the raw rows."""
        if not self.are_counts:
            return self
        parts = np.maximum(np.round(self.weights * self.size), 1)
        if self.size > min(EXPANDED_ROWS, EXPANDED_CELLS / self.points.shape[1]):
            parts = np.minimum(parts, np.ceil(self.weights * PARTS))
        rows = np.repeat(np.arange(len(parts)), parts.astype(int))
        return Data(self.points[rows], (self.weights / parts)[rows], self.size)

    def thinned(self, most: int, rng: np.random.Generator) -> tuple[np.ndarray, "Data"]:
        """Up to `most` rows, ascending, and the sample that they make of the same distribution.

        This is priority sampling. Rows heavier than a threshold are all kept. Lighter ones are
        kept with a chance in proportion to their weight, and then weigh the threshold.
        """
        if self.equally_weighted and not self.are_counts:
            rows = np.sort(rng.permutation(len(self.weights))[:most])
            return rows, self.take(rows)
        if len(self.weights) <= most:
            return np.arange(len(self.weights)), self
        priorities = self.weights / (1 - rng.random(len(self.weights)))
        order = np.argpartition(-priorities, most)
        rows, threshold = np.sort(order[:most]), priorities[order[most]]
        weights = np.maximum(self.weights[rows], threshold)
        size = (
            min(weights.sum() / threshold, self.size)  # each light row is now one observation
            if self.are_counts
            else self.size * effective_size(weights) / effective_size(self.weights)
        )
        return rows, Data(self.points[rows], weights / weights.sum(), size)


def effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))
