"""The test behind every finding: whether some rows are the same share of both tables.

A surprise is −log of a p-value. Each candidate has a part of the level, and its penalty is −log of
that part, so a surprise that exceeds its penalty is significant by weighted Bonferroni.
"""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.data.pool import Pool

HEAVY_ROWS = 8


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


@dataclasses.dataclass(frozen=True)
class Partition:
    """A partition of the rows, and each cell's mass in each table, shape (2, cells).

    A cell without mass is out of the question, and shares are of the rows that remain.
    """

    pool: Pool
    of_row: np.ndarray
    mass: np.ndarray

    @classmethod
    def of(cls, pool: Pool, of_row: np.ndarray, count: int) -> "Partition":
        return cls(
            pool, of_row, np.stack([np.bincount(of_row, w, count) for w in (pool.p, pool.q)])
        )

    def only(self, kept: np.ndarray) -> "Partition":
        return Partition(self.pool, self.of_row, self.mass * kept)

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.mass.sum(1) * self.pool.sizes

    @cached_property
    def shares(self) -> np.ndarray:
        return self.mass / np.maximum(self.mass.sum(1, keepdims=True), 1e-300)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each cell's mass in both tables, in units of one observation."""
        return np.array(self.pool.sizes) @ self.mass

    def observations(self) -> np.ndarray:
        """How many rows, or groups, each cell has. Unlike `counts`, this favours neither table."""
        return self.pool.observations_in(self.of_row, self.mass.shape[1])

    def test(self, score: np.ndarray, penalty: float) -> Change:
        """Of a mask of the cells, or of a score from 0 to 1 for each, which is quasi-binomial."""
        shares = np.minimum(self.shares @ score, 1)
        mean = shares @ self.sizes / max(self.sizes.sum(), 1e-300)
        dispersion, found = 1.0, 0.0
        if score.dtype != bool and 0 < mean < 1:
            variance = self.counts @ np.square(score - mean) / self.sizes.sum()
            dispersion = max(variance / (mean * (1 - mean)), 1e-6)
        if shares[0] != shares[1]:
            found = surprise(shares, self.sizes / dispersion)
        if found > penalty:  # the effects can only lower it, and cost a pass over the rows
            effects = _design_effects(self.pool, ((score - mean) * (self.counts > 0))[self.of_row])
            rarer = self.mass @ (score if mean < 0.5 else 1 - score)
            effects += _effect_of_unseen_rows(self.pool, rarer)
            found = surprise(shares, self.sizes / (dispersion * effects))
        size = abs(shares[1] - shares[0]) * (self.sizes / self.pool.sizes).min()
        return Change(score, tuple(shares.tolist()), float(size), float(found), penalty)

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


def noise_of(pool: Pool) -> float:
    """The variance of a difference of means, for independent values of variance 1."""
    return sum(1 / size for size in pool.sizes)


def best(changes: Iterable[Change]) -> Change:
    return max(changes, key=lambda change: change.margin)


def _design_effects(pool: Pool, centred: np.ndarray) -> np.ndarray:
    """How many times weights and groups raise the variance of each table's mean, at least 1."""
    tables = np.stack([pool.p, pool.q])
    plain = tables @ np.square(centred) / pool.sizes + 1e-300
    variance = sum(pool.variance(centred, w) / n for w, n in zip(tables, pool.sizes, strict=True))
    others = np.full(2, 0.01)  # in a row's group
    if pool.groups is not None:
        # A group in both tables cancels what its rows have in common.
        totals = np.bincount(pool.groups, (pool.p - pool.q) * centred)
        variance = min(variance, float(totals @ totals))
        others += [np.square(np.bincount(pool.groups, w)).sum() / (w @ w) - 1 for w in tables]
    # Under one law both have one correlation within groups, so each takes its groups' part.
    return 1 + max(variance - plain.sum(), 0) * others / (plain @ others)


def _effect_of_unseen_rows(pool: Pool, masses: np.ndarray) -> np.ndarray:
    """The rows that a table lacks may be heavy ones, unless it has enough others to judge by."""
    side, effects = masses.argmin(), np.zeros(2)
    weights = (pool.p, pool.q)[side] * pool.observation_share
    weights = weights[weights > 0]
    heavy = np.quantile(weights, max(1 - HEAVY_ROWS / len(weights), 0.5))
    effects[side] = max(heavy * pool.sizes[side] - 1, 0) * heavy / (heavy + masses[side])
    return effects
