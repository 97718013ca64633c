"""Rows that are equal although chance would not make them so, and are therefore one observation.

Joins and resampling make such copies within a sample. Parts and extensions of a table make them
across two. Taken for new observations, they would pose as point masses.
"""

from typing import NamedTuple

import numpy as np

from jaxbreg.data.ranks import largest_by_chance
from jaxbreg.data.rows import Data

# A repeated row is a real point mass if its count exceeds `MOST_COPIES`, `MOST_SHARE` of its
# sample, and `JUMP` times the count of any row that is not one.
MOST_COPIES, MOST_SHARE, JUMP = 10, 0.01, 3
MOST_DRAWN = 0.1  # If the other sample holds more of the repeated rows, they may be point masses.
FEWEST_DISTINCT = 20  # Fewer distinct rows cannot show how fine their columns are.
EVEN_GAPS = 0.05  # Two neighbouring gaps that differ by less than this share count as even.
BEYOND_CHANCE = 4  # Copies repeat this many times as often as the columns' resolution explains.
STANDARD_ERRORS = 3  # Independent samples pass for sharing rows about once in a thousand.


class _Tally(NamedTuple):
    """Two samples' distinct rows, which of them each row is, and their counts (2, k) in each."""

    points: np.ndarray
    of_rows: list[np.ndarray]
    counts: np.ndarray

    @classmethod
    def of(cls, x: Data, y: Data) -> "_Tally | None":
        """None if no two rows are equal, or if a row may stand for several observations."""
        keys = np.append(row_keys(x.points), row_keys(y.points))
        if x.are_counts or y.are_counts or np.diff(np.sort(keys)).all():
            return None
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        of_rows = np.split(places, [len(x.points)])
        counts = np.stack([np.bincount(rows, minlength=len(first)) for rows in of_rows])
        return cls(np.concatenate([x.points, y.points])[first], of_rows, counts)

    @property
    def source(self) -> int | None:
        """The sample that has all of the other's rows and more, if one does."""
        has_all = self.counts.all(1)
        return int(has_all.argmax()) if has_all.sum() == 1 else None

    @property
    def is_point_mass(self) -> np.ndarray:
        return np.any([counts > _most_copies(counts) for counts in self.counts], 0)

    @property
    def is_shared(self) -> bool:
        """A source's rows are taken as shared, unless the other sample heaps up on some of them."""
        limit = -STANDARD_ERRORS if self.source is None else STANDARD_ERRORS
        return _dispersion(self.counts) < limit

    @property
    def observations(self) -> np.ndarray:
        """How many observations each distinct row stands for, in samples that share some.

        If one sample is the other's source, its counts say so. Otherwise chance and copying cannot
        be told apart, and a row is one observation. Heaps are the exception: they show as unshared
        rows that repeat far more than the shared ones.
        """
        most = self.counts.max(0)
        if self.source is not None:
            return np.where(self.is_point_mass, most, self.counts[self.source])
        is_several, in_both = self.is_point_mass, self.counts.all(0)
        for counts in self.counts:
            is_alone = (counts > 0) & ~in_both
            if is_alone.any() and counts[is_alone].mean() > 2 * counts[in_both].mean():
                is_several |= is_alone
        return np.where(is_several, most, 1)


def merge_copies(x: Data, y: Data) -> tuple[Data, Data]:
    """Each sample's copies as one weighted row, with `origins` if the two share observations.

    A table of counts is treated as its raw rows are. Rows with groups are not merged.
    """
    x, y = x.expanded(), y.expanded()
    of_x, of_y = originals(x, y)
    return with_origins(merged(x, of_x), merged(y, of_y))


def originals(x: Data, y: Data) -> list[np.ndarray | None]:
    """For each sample, the first row of each row's set of copies, or None if it has no copies.

    If either sample's rows repeat beyond chance, all equal rows but the point masses are copies.
    """
    tally = _Tally.of(x, y) if x.groups is None else None
    if tally is None or not any(_has_copies(tally, side, x.categorical) for side in (0, 1)):
        return [None, None]
    by_sample: list[np.ndarray | None] = []
    is_point_mass = tally.is_point_mass
    for rows in tally.of_rows:
        _, first, places = np.unique(rows, return_index=True, return_inverse=True)
        by_sample.append(np.where(is_point_mass[rows], np.arange(len(rows)), first[places]))
    return by_sample


def merged(sample: Data, originals: np.ndarray | None, weights: np.ndarray | None = None) -> Data:
    """The original rows, each with the sum of its copies' weights: their own, or `weights`."""
    if originals is None:
        return sample
    sums = np.bincount(originals, sample.weights if weights is None else weights, len(originals))
    return sample.take(sums > 0, sums[sums > 0], sample.size_with(sums))


def with_origins(x: Data, y: Data) -> tuple[Data, Data]:
    """If the samples share observations, the rows of each observation get one code in `origins`.

    Among equal rows that are several observations, the k-th of x is taken for the k-th of y.
    """
    tally = _Tally.of(x, y)
    if tally is None or not tally.is_shared:
        tally = _of_shared_column(x, y)
    if tally is None:
        return x, y
    observations = tally.observations
    first = observations.cumsum() - observations
    of_x, of_y = (
        first[rows] + places_among_equals(rows) % observations[rows] for rows in tally.of_rows
    )
    return x._replace(origins=of_x), y._replace(origins=of_y)


def is_original(values: np.ndarray, origins: np.ndarray | None) -> np.ndarray:
    """A mask of the rows that count towards how often a value occurs: one of each observation."""
    if origins is None:
        return np.ones(len(values), bool)
    rows = np.arange(len(values))
    chosen = np.zeros(origins.max() + 1, int)
    chosen[origins] = rows
    return (chosen[origins] == rows) | (values[chosen[origins]] != values)


def _of_shared_column(x: Data, y: Data) -> _Tally | None:
    """The finest column that shows shared observations, whose other cells may have been edited."""
    best, most = None, 0
    limit = largest_by_chance(x.points.shape[1], STANDARD_ERRORS)
    for j, (of_x, of_y) in enumerate(zip(x.points.T, y.points.T, strict=True)):
        values, totals = np.unique(np.append(of_x, of_y), return_counts=True)
        if most < len(values) < totals.sum():
            in_x = np.diff(np.searchsorted(np.sort(of_x), values, "right"), prepend=0)
            if _dispersion(np.stack([in_x, totals - in_x])) < -limit:
                best, most = j, len(values)
    return None if best is None else _Tally.of(x.columns([best]), y.columns([best]))


def _dispersion(counts: np.ndarray) -> float:
    """How unevenly the samples split their repeated rows, in standard errors, from counts (2, k).

    Under any two laws, a row's count in x given its total is a mixture of binomials, and so varies
    at least as much as one binomial. This is the score test of that dispersion, as by Potthoff and
    Whittinghill, with each repeated row weighted alike. Shared observations split too evenly.
    """
    share = counts[0].sum() / counts.sum()
    a, b = counts[:, counts.sum(0) > 1].astype(float)
    odds, pairs = share / (1 - share), (a + b) * (a + b - 1)
    excess = (a * (a - 1) / odds + b * (b - 1) * odds - 2 * a * b) / pairs
    return float(excess.sum() / np.sqrt((2 / pairs).sum()))


def places_among_equals(codes: np.ndarray) -> np.ndarray:
    """How many earlier rows have each row's code."""
    order = np.argsort(codes, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(codes[order], codes[order])
    return places


def _has_copies(tally: _Tally, side: int, categorical: tuple[bool, ...]) -> bool:
    """Whether one sample's rows repeat more than the other sample and their columns explain."""
    is_held = tally.counts[side] > 0
    is_repeated = (tally.counts[side] > 1) & ~tally.is_point_mass
    if is_held.sum() < FEWEST_DISTINCT or not is_repeated.any():
        return False
    if _are_drawn(tally.counts[1 - side, is_repeated]):
        return False
    chance = _chance_of_equal_rows(tally.points[is_held], is_repeated[is_held], categorical)
    return bool(is_repeated[is_held].mean() > BEYOND_CHANCE * is_held.sum() * chance)


def _most_copies(counts: np.ndarray) -> float:
    """The count above which a row is a point mass."""
    most = max(MOST_COPIES, MOST_SHARE * counts.sum())
    for count in np.unique(counts):
        most = max(most, JUMP * count) if count <= most else most
    return most


def _are_drawn(counts: np.ndarray) -> bool:
    """Whether a sample with these counts of the other's repeated rows draws them independently.

    Poisson counts that are positive with chance h exceed 1 with a chance of at least h² / 2. Half
    of that allows for noise.
    """
    held = np.mean(counts > 0)
    return bool(held > MOST_DRAWN and np.mean(counts > 1) > held**2 / 4)


def _chance_of_equal_rows(
    distinct: np.ndarray, repeated: np.ndarray, categorical: tuple[bool, ...]
) -> float:
    """The chance that two independent rows are equal, as a product over the columns.

    A column that finer ones determine, as a postcode does a city, adds no factor.
    """
    chances = [
        np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
        if any(categorical[j : j + 1])
        # Heaps are on a coarser grid than the column's other values.
        else max(_chance_of_a_tie(column), _chance_of_a_tie(column[repeated]))
        for j, column in enumerate(distinct.T)
    ]
    finest, *others = np.argsort(chances, kind="stable")
    rows = distinct[np.argsort(distinct[:, finest])]
    chance, cells = chances[finest], np.unique(rows[:, finest], return_inverse=True)[1]
    for j in others:
        if cells.max() < len(rows) - 1:
            _, finer = np.unique(row_keys(np.c_[cells, rows[:, j]]), return_inverse=True)
            is_free, cells = finer.max() > cells.max(), finer
        else:
            # The finer columns already tell all rows apart, so they determine any column. A number
            # is still taken as independent, unless it rises or falls with the finest column.
            steps = np.sign(np.diff(rows[:, j] / 2))
            is_free = not any(categorical[j : j + 1]) and steps.min() < 0 < steps.max()
        chance *= chances[j] if is_free else 1
    return chance


def _chance_of_a_tie(values: np.ndarray) -> float:
    """The chance that two values are equal, from their ties or from how fully they fill a grid."""
    distinct, counts = np.unique(values, return_counts=True)
    tied = float(counts @ (counts - 1) / len(values) ** 2)
    if len(distinct) < 3:
        return tied
    # The share of a grid that is filled is about the share of gaps that are one step.
    gaps = np.log(np.diff(distinct / 2) + 1e-320)
    steps = np.unique(gaps.round(6), return_counts=True)[1].max() - 1
    # After a logarithm or the like, a full grid still has evenly spaced neighbours.
    even = np.count_nonzero(np.abs(np.diff(gaps)) < EVEN_GAPS)
    return max(tied, max(steps, even * (even > len(gaps) / 3)) / len(distinct) ** 2)


def row_keys(points: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row, which sorts far faster than the rows do."""
    keys = np.zeros(len(points), np.uint64)
    for column in points.T:
        keys = (keys ^ (column + 0.0).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys
