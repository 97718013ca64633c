"""A finding, the words that all kinds share, and their test: whether some rows' shares differ.

A significance is −log of a p-value. A search divides its level among its tests, as in
Bonferroni's method.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import ROUNDING

TINY = 1e-15  # This keeps divisors and the arguments of logarithms from 0.
HEAVY_ROWS = 8  # A heavy row's weight is the eighth largest, which no single outlier can set.

#: The chance of any finding between samples of one law is at most this.
LEVEL = 0.05
TIE_BREAK = 1e-6  # Significances that are closer than this differ only by rounding.
UNITS_OF_TIME = {86_400: "day", 3600: "hour", 60: "minute", 1: "second"}
LISTED = 3  # A sentence names this many items of a long list, and counts the others.


def g_test(shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The significance, with Yates's correction, of shares (2, ...) of `sizes` observations."""
    (a, b), (n, m) = shares, np.maximum(sizes, TINY)
    mean = np.clip((n * a + m * b) / (n + m), TINY, 1 - TINY)
    excess = np.sign(a - b) * np.maximum(np.abs(a - b) * n * m / (n + m) - 0.5, 0)
    half_g = 0.0
    for size, moved in (n, excess), (m, -excess):
        for expected, more in (size * mean, moved), (size * (1 - mean), -moved):
            half_g += (expected + more) * np.log1p(np.maximum(more / expected, TINY - 1))
    half_g = np.maximum(half_g, 0)
    return half_g + np.log1p(np.pi * half_g) / 2  # This approximates the tail of χ²(1).


class Change(NamedTuple):
    """A mask of a partition's cells, their share of each table, and the test of those shares."""

    cells: np.ndarray
    of_row: np.ndarray  # This is each row's cell.
    shares: tuple[float, float]
    size: float  # This is the difference of the shares, as a share of all rows.
    significance: float = 0.0
    threshold: float = np.inf

    @property
    def margin(self) -> float:
        """The margin is positive if the change is significant."""
        return self.significance - self.threshold

    @property
    def side(self) -> int:
        """The table in which the cells have the larger share."""
        return int(self.shares[1] > self.shares[0])

    def with_test_of(self, other: "Change") -> "Change":
        return self._replace(significance=other.significance, threshold=other.threshold)


@dataclasses.dataclass(frozen=True)
class Partition:
    """Each row's cell, and each cell's mass in each table, shape (2, cells).

    A cell is set aside by giving it no mass. Shares are then of the rows that remain.
    """

    pool: Pool
    of_row: np.ndarray
    mass: np.ndarray

    @classmethod
    def of(cls, pool: Pool, of_row: np.ndarray, count: int) -> "Partition":
        mass = [np.bincount(of_row, weights, count) for weights in (pool.p, pool.q)]
        return cls(pool, of_row, np.stack(mass))

    def only(self, kept: np.ndarray) -> "Partition":
        return Partition(self.pool, self.of_row, self.mass * kept)

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.mass.sum(1) * self.pool.sizes

    @cached_property
    def shares(self) -> np.ndarray:
        return self.mass / np.maximum(self.mass.sum(1, keepdims=True), TINY)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each cell's mass in both tables, in units of one observation."""
        return np.array(self.pool.sizes) @ self.mass

    @cached_property
    def observations(self) -> np.ndarray:
        """How many rows, or groups, each cell has. Unlike `counts`, this favours neither table."""
        return self.pool.observations_in(self.of_row, self.mass.shape[1])

    def measure(self, cells: np.ndarray) -> Change:
        """The shares of a mask of the cells, with no test."""
        of_x, of_y = np.minimum(self.shares @ cells, 1).tolist()
        size = abs(of_y - of_x) * (self.sizes / self.pool.sizes).min()
        return Change(cells, self.of_row, (of_x, of_y), float(size))

    def restated(self, change: Change) -> Change | None:
        """A change among fewer cells, with its shares of these, if they show most of it too."""
        whole = self.measure(change.cells)
        shows = whole.side == change.side and whole.size > change.size / 2
        return change._replace(shares=whole.shares) if shows else None

    def test(self, score: np.ndarray, level: float, search_cost: float = 0) -> Change:
        """Tests a mask of the cells, or a score from 0 to 1 for each, which is quasi-binomial."""
        change = self.measure(score)._replace(threshold=search_cost - math.log(level))
        shares = np.array(change.shares)
        if shares[0] == shares[1]:
            return change
        mean, dispersion = shares @ self.sizes / max(self.sizes.sum(), TINY), 1.0
        if score.dtype != bool and 0 < mean < 1:
            variance = self.counts @ np.square(score - mean) / self.sizes.sum()
            dispersion = max(variance / (mean * (1 - mean)), TINY)
        significance = g_test(shares, self.sizes / dispersion)
        # Design effects cost a pass over the rows, and can only lower the significance.
        if significance > change.threshold:
            effects = _design_effects(self.pool, ((score - mean) * (self.counts > 0))[self.of_row])
            rarer = self.mass @ (score if mean < 0.5 else 1 - score)
            effects += _effect_of_unseen_rows(self.pool, rarer)
            significance = g_test(shares, self.sizes / (dispersion * effects))
        return change._replace(significance=float(significance))

    def best_subset(self, eligible: np.ndarray, level: float) -> Change:
        """Tests the subset of the eligible cells that is most significant, net of the search."""
        shares, total = self.shares, np.count_nonzero(self.counts)
        order = np.flatnonzero(eligible & (self.counts > 0))
        gap, mean = np.abs(shares[1, order] - shares[0, order]), shares[:, order].mean(0)
        order = order[np.argsort(-gap / np.sqrt(mean * (1 - mean) + TINY), kind="stable")]
        chosen = np.zeros(len(eligible), bool)
        if not len(order):
            return self.test(chosen, level)
        # The subsets of k cells divide 1 / k(k + 1) of the level equally.
        k = np.arange(1, len(order) + 1)
        costs = np.log((total - k + 1) / k).cumsum() + np.log(k * (k + 1))
        last = np.argmax(g_test(shares[:, order].cumsum(1), self.sizes) - costs)
        chosen[order[: last + 1]] = True
        return self.test(chosen, level, costs[last])


def shares_of(rows: np.ndarray, pool: Pool) -> Change:
    """The shares of a mask of the rows, with their significance."""
    return Partition.of(pool, rows.astype(np.uint8), 2).test(np.array([False, True]), 1)


def strongest(changes: Iterable[Change]) -> Change:
    return max(changes, key=lambda change: change.margin)


def _design_effects(pool: Pool, centred: np.ndarray) -> np.ndarray:
    """How many times weights and groups raise the variance of each table's mean, at least 1."""
    tables = np.stack([pool.p, pool.q])
    independent = tables @ np.square(centred) / pool.sizes + TINY
    variance = sum(pool.variance(centred, w) / n for w, n in zip(tables, pool.sizes, strict=True))
    # These count the other rows in a row's group. The floor divides the excess of weights alone.
    mates = np.full(2, 0.01)
    if pool.groups is not None:
        # A group in both tables cancels what its rows have in common.
        totals = np.bincount(pool.groups, (pool.p - pool.q) * centred)
        variance = min(variance, float(totals @ totals))
        mates += [np.square(np.bincount(pool.groups, w)).sum() / (w @ w) - 1 for w in tables]
    # Kish's effect is 1 + ρ × mates. Under the null hypothesis the tables have the same intraclass
    # correlation ρ, so it is estimated from the excess variance of both.
    return 1 + max(variance - independent.sum(), 0) * mates / (independent @ mates)


def _effect_of_unseen_rows(pool: Pool, masses: np.ndarray) -> np.ndarray:
    """A further design effect for the table that has less mass in the tested cells.

    A weighted table may lack such rows only because they are heavy and seldom sampled. The effect
    fades as its mass in the cells grows past the weight of a heavy row.
    """
    side, effects = masses.argmin(), np.zeros(2)
    weights = (pool.p, pool.q)[side] * pool.observation_share
    weights = weights[weights > 0]
    heavy = np.quantile(weights, max(1 - HEAVY_ROWS / len(weights), 0.5))
    effects[side] = max(heavy * pool.sizes[side] - 1, 0) * heavy / (heavy + masses[side])
    return effects


@dataclasses.dataclass(frozen=True)
class Finding:
    """One way in which two tables differ. It prints as its `text`.

    Attributes:
        kind: "absent", "missing", "appeared", "vanished", "share", "point mass", "range", "moved",
            "spread", "rescaled", "rounded", "relation" or "segment".
        columns: those that it is about.
        text: the finding in plain words.
        size: roughly the least share of a table's rows that would have to change to undo it.
        shares: of x and of y, for the rows that the text describes. Like every number in the
            text, they are those of the whole tables.
        pvalue: adjusted for everything that was tried.
        details: the other numbers and values of its kind, by name.

    >>> result = jb.compare(x, np.where(np.arange(len(y)) % 4, y, -999), permutations=99)
    >>> [f.details for f in result.findings if f.kind == "point mass"]
    [{'value': -999.0}]
    """

    kind: str
    columns: tuple[str, ...]
    text: str
    size: float
    shares: tuple[float, float]
    pvalue: float
    details: dict[str, object]

    def __str__(self) -> str:
        return self.text


class Detection(NamedTuple):
    """A finding, with a mask of its rows and its test."""

    finding: Finding
    rows: np.ndarray
    change: Change

    @classmethod
    def of(
        cls, kind: str, columns: Sequence[str], text: str, change: Change, **details: object
    ) -> "Detection":
        pvalue = LEVEL * math.exp(-max(change.margin, 0))
        finding = Finding(kind, tuple(columns), text, change.size, change.shares, pvalue, details)
        return cls(finding, change.cells[change.of_row], change._replace(of_row=np.empty(0)))

    def changed(self, **fields: Any) -> "Detection":
        return self._replace(finding=dataclasses.replace(self.finding, **fields))


def percent(share: float, more_digits: int = 0) -> str:
    """A share with two digits at least, so that only none reads 0% and only all reads 100%."""
    if (nearest := min(share, 1 - share)) < ROUNDING:
        return f"{abs(share):.0%}"
    places = -1 - math.floor(math.log10(float(f"{nearest:.2g}")))
    return f"{share:.{more_digits + max(1, places)}%}"


def against(shares: Sequence[float], names: Sequence[str]) -> str:
    """The shares of y and of x, with one more digit if they would otherwise read alike."""
    are_alike = percent(shares[0]) == percent(shares[1])
    of_x, of_y = (percent(share, int(are_alike)) for share in shares)
    return f"{of_y} of {names[1]}, against {of_x} of {names[0]}"


def listed(items: Sequence[str]) -> str:
    if len(items) > LISTED + 1:
        items = [*items[:LISTED], f"{len(items) - LISTED:,} more"]
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def shortened(text: str, longest: int = 60) -> str:
    """The text, without its middle if it is too long."""
    tail = (longest - 1) // 3
    if len(text) <= longest:
        return text
    return text[: longest - 1 - tail].rstrip() + "…" + text[len(text) - tail :].lstrip()


def quoted(word: str) -> str:
    return repr(shortened(word))


def duration(seconds: float) -> tuple[float, str]:
    """A length of time in the unit that suits it, and that unit as it follows a number."""
    length = next((length for length in UNITS_OF_TIME if seconds >= 2 * length), 1)
    return seconds / length, f" {UNITS_OF_TIME[length]}s"
