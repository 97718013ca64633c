"""The test behind every finding: whether some rows are the same share of both tables.

A surprise is −log of a p-value. Each candidate has a part of the level, and its penalty is −log of
that part, so a surprise that exceeds its penalty is significant by weighted Bonferroni.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxbreg.estimators.pool import Pool


def surprise(shares: Any, sizes: Any) -> Any:
    """Of the G-test with Yates's correction, for two shares of so many observations."""
    (a, b), (n, m) = shares, (np.maximum(size, 1e-9) for size in sizes)
    mean = np.clip((n * a + m * b) / (n + m), 1e-15, 1 - 1e-15)
    excess = np.sign(a - b) * np.maximum(np.abs(a - b) * n * m / (n + m) - 0.5, 0)
    half_g = 0.0
    for size, moved in (n, excess), (m, -excess):
        for expected, more in (size * mean, moved), (size * (1 - mean), -moved):
            half_g += (expected + more) * np.log1p(np.maximum(more / expected, 1e-15 - 1))
    half_g = np.maximum(half_g, 0)
    return half_g + np.log1p(np.pi * half_g) / 2


class Change(NamedTuple):
    """Some cells, and their share of each table's rows that were in question."""

    cells: np.ndarray
    shares: tuple[float, float]
    size: float  # the difference, as a share of all rows
    surprise: float
    penalty: float

    @property
    def margin(self) -> float:
        """Positive if it is significant."""
        return self.surprise - self.penalty

    @property
    def side(self) -> int:
        """The table that has more of it."""
        return int(self.shares[1] > self.shares[0])


class Cells(NamedTuple):
    """A partition of the rows, and each cell's mass in each table, shape (2, cells).

    A cell without mass is out of the question, and shares are of the rows that remain.
    """

    pool: Pool
    of_row: np.ndarray
    mass: np.ndarray

    @classmethod
    def of(cls, pool: Pool, of_row: np.ndarray, count: int) -> "Cells":
        return cls(
            pool, of_row, np.stack([np.bincount(of_row, w, count) for w in (pool.p, pool.q)])
        )

    def only(self, kept: np.ndarray) -> "Cells":
        return self._replace(mass=self.mass * kept)

    @property
    def sizes(self) -> np.ndarray:
        return self.mass.sum(1) * self.pool.sizes

    @property
    def shares(self) -> np.ndarray:
        return self.mass / np.maximum(self.mass.sum(1, keepdims=True), 1e-300)

    @property
    def counts(self) -> np.ndarray:
        """The observations in each cell, of both tables."""
        return np.array(self.pool.sizes) @ self.mass

    def test(self, score: np.ndarray, penalty: float) -> Change:
        """Of a mask of the cells, or of a score from 0 to 1 for each, which is quasi-binomial."""
        shares, counts = self.shares @ score, self.counts
        mean = counts @ score / max(counts.sum(), 1e-300)
        dispersion = 1.0
        if score.dtype != bool and 0 < mean < 1:
            variance = np.average(np.square(score - mean), weights=counts)
            dispersion = max(variance / (mean * (1 - mean)), 1e-6)
        found = surprise(shares, self.sizes / dispersion)
        if found > penalty:
            effect = _design_effect(self.pool, ((score - mean) * (counts > 0))[self.of_row])
            found = surprise(shares, self.sizes / (dispersion * effect))
        size = abs(shares[1] - shares[0]) * self.mass.sum(1).min()
        return Change(
            score, tuple(np.minimum(shares, 1).tolist()), float(size), float(found), penalty
        )

    def best_subset(self, eligible: np.ndarray, penalty: float) -> Change:
        """Of the eligible cells, the most surprising ones, at the price of choosing them."""
        shares, total = self.shares, np.count_nonzero(self.counts)
        order = np.flatnonzero(eligible & (self.counts > 0))
        gap, mean = np.abs(np.diff(shares[:, order], axis=0)[0]), shares[:, order].mean(0)
        order = order[np.argsort(-gap / np.sqrt(mean * (1 - mean) + 1e-300), kind="stable")]
        chosen = np.zeros(len(eligible), bool)
        if not len(order):
            return self.test(chosen, penalty)
        k = np.arange(1, len(order) + 1)
        penalties = penalty + np.log((total - k + 1) / k).cumsum() + np.log(k * (k + 1))
        best = np.argmax(surprise(shares[:, order].cumsum(1), self.sizes) - penalties)
        chosen[order[: best + 1]] = True
        return self.test(chosen, penalties[best])


def best(changes: Any) -> Change:
    return max(changes, key=lambda change: change.margin)


def _design_effect(pool: Pool, centred: np.ndarray) -> float:
    """How many times weights and groups raise the variance of the difference, at least 1."""
    sides = list(zip((pool.p, pool.q), pool.sizes, strict=True))
    plain = sum(weights @ np.square(centred) / size for weights, size in sides)
    variance = sum(pool.variance(centred, weights) / size for weights, size in sides)
    if pool.groups is not None:  # a group in both tables cancels what its rows have in common
        variance = min(
            variance, np.square(np.bincount(pool.groups, (pool.p - pool.q) * centred)).sum()
        )
    return max(variance / max(plain, 1e-300), 1.0)
