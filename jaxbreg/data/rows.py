"""A checked sample, and the ways to select its rows that respect their weights."""

import math
from typing import NamedTuple

import numpy as np

from jaxbreg.core.sample import Sample
from jaxbreg.data.ranks import ROUNDING

#: A table of counts is expanded to its raw rows if they are at most this many rows and cells.
EXPANDED_ROWS, EXPANDED_CELLS = 200_000, 20_000_000
#: A larger table has each row split into parts of at most 1 / PARTS of the mass, and into enough
#: parts that a repeated value still repeats.
PARTS, FEWEST_PARTS = 10_000, 3


class Data(NamedTuple):
    """Finite points (n, d), positive weights (n,) that sum to 1, and the number of observations.

    For sampling weights `size` is their effective size. For counts it is their sum, which is more.
    Rows with one code in `groups` (n,) depend on each other, and two samples share their codes.
    `categorical` says which columns hold category codes, and is empty if none does. If two samples
    share observations, `origins` (n,) has the same code for the rows that are one observation.
    """

    points: np.ndarray
    weights: np.ndarray
    size: float
    groups: np.ndarray | None = None
    categorical: tuple[bool, ...] = ()
    origins: np.ndarray | None = None

    @property
    def are_counts(self) -> bool:
        return self.size > effective_size(self.weights) * (1 + ROUNDING)

    @property
    def equally_weighted(self) -> bool:
        return bool(np.ptp(self.weights) <= ROUNDING * self.weights[0])

    @property
    def observation_share(self) -> np.ndarray:
        """The share of each row that is one observation, which leave-one-out fits remove."""
        if self.are_counts:
            return np.minimum(1 / (self.weights * self.size), 1)
        return np.ones_like(self.weights)

    def size_with(self, weights: np.ndarray) -> float:
        """The size that these sampling weights, in any units, would leave in place of its own."""
        return self.size * effective_size(weights) / effective_size(self.weights)

    def take(self, rows: np.ndarray, weights: np.ndarray, size: float) -> "Data":
        """Some rows, with new weights in any units and a new size."""
        groups, origins = (
            None if codes is None else codes[rows] for codes in (self.groups, self.origins)
        )
        weights = weights / weights.sum()
        return Data(self.points[rows], weights, size, groups, self.categorical, origins)

    def columns(self, places: list[int]) -> "Data":
        flags = tuple(self.categorical[j] for j in places) if self.categorical else ()
        return self._replace(points=self.points[:, places], categorical=flags if any(flags) else ())

    def only(self, kept: np.ndarray) -> "Data":
        """`kept` is a mask of the rows or, for counts, the share to keep of each."""
        rows = kept > 0
        weights = (self.weights * kept)[rows]
        size = self.size * weights.sum() if self.are_counts else self.size_with(weights)
        return self.take(rows, weights, size)

    def expanded(self) -> "Data":
        """Counts as repeated rows, so that whatever looks for ties finds those of the raw rows."""
        if not self.are_counts:
            return self
        parts = repeats(self.weights, self.size, self.points.shape[1])
        rows = np.repeat(np.arange(len(parts)), parts)
        return self.take(rows, (self.weights / parts)[rows], self.size)

    def thinned(self, most: int, rng: np.random.Generator) -> tuple[np.ndarray, "Data"]:
        """Up to `most` rows, ascending, and the sample that they make of the same distribution.

        This is priority sampling (Duffield, Lund and Thorup, 2007). Rows heavier than a threshold
        are all kept. Lighter ones are kept with a chance in proportion to their weight, and then
        weigh the threshold.
        """
        count = len(self.weights)
        if count <= most:
            return np.arange(count), self
        if self.equally_weighted and not self.are_counts:  # This case needs no draw for each row.
            rows = np.sort(rng.choice(count, most, replace=False))
            return rows, self.take(rows, np.ones(most), self.size * most / count)
        priorities = self.weights / (1 - rng.random(count))
        order = np.argpartition(-priorities, most)
        rows, threshold = np.sort(order[:most]), priorities[order[most]]
        weights = np.maximum(self.weights[rows], threshold)
        if self.are_counts:  # Each light row is now one observation.
            size = min(weights.sum() / threshold, self.size)
        else:
            size = self.size_with(weights)
        return rows, self.take(rows, weights, size)

    def split_counts(self, folds: int, rng: np.random.Generator) -> tuple["Data", np.ndarray]:
        """Each row's observations, dealt at random into a row for each fold; and the folds."""
        observations = np.round(1 / self.observation_share).astype(int)
        parts = rng.multinomial(observations, np.full(folds, 1 / folds))
        rows, labels = np.nonzero(parts)
        weights = self.weights[rows] * parts[rows, labels] / observations[rows]
        return self.take(rows, weights, self.size), labels


def deal(strata: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A random fold for each item. They are dealt in turn, so each has its share of a stratum."""
    order = rng.permutation(len(strata))
    labels = np.empty(len(strata), int)
    labels[order[np.argsort(strata[order], kind="stable")]] = np.arange(len(strata)) % folds
    return labels


def repeats(weights: np.ndarray, size: float, columns: int) -> np.ndarray:
    """How many rows to make of each row of a table of counts, whose weights sum to 1."""
    counts = np.maximum(np.round(weights * size), weights > 0)
    if size > min(EXPANDED_ROWS, EXPANDED_CELLS / max(columns, 1)):
        counts = np.minimum(counts, np.maximum(np.ceil(weights * PARTS), FEWEST_PARTS))
    return counts.astype(int)


def as_samples(*samples: Data) -> list[Sample]:
    """A `Sample` with a size holds counts, so sampling weights get none. One column is 1-D."""
    return [
        Sample(
            points[:, 0] if points.shape[1] == 1 else points,
            weights,
            None if math.isclose(size, effective_size(weights)) else size,
        )
        for points, weights, size, *_ in samples
    ]


def effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))
