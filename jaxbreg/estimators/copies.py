"""Rows that are copies, from a join or a resampling, and so are not new observations."""

import numpy as np

from jaxbreg.estimators.data import Data, effective_size

# A row is a real point mass if it repeats more than both, and `JUMP` times more than the next.
MOST_COPIES, MOST_SHARE, JUMP = 10, 0.01, 3
MOST_SHARED = 0.1  # of the repeated rows, that the other sample may hold too
FEWEST_DISTINCT = 20
EVEN_GAPS = 0.05  # the relative difference between two gaps that count as even
BEYOND_CHANCE = 4  # times as many repeated rows as the columns' resolution explains


def merge_copies(x: Data, y: Data) -> tuple[Data, Data]:
    """Each set of copies as one weighted row. Unmerged, it would look like a point mass.

    A table of counts is treated as its raw rows are. Rows with groups are left as they are.
    """
    x, y = x.expanded(), y.expanded()
    of_x, of_y = originals(x, y)
    return merged(x, of_x), merged(y, of_y)


def originals(x: Data, y: Data) -> tuple[np.ndarray | None, np.ndarray | None]:
    """For each sample, the first row of each row's set of copies, or None if it has no copies."""
    if x.groups is not None:
        return None, None
    x_keys, y_keys = row_keys(x.points), row_keys(y.points)
    return _originals(x, x_keys, y_keys), _originals(y, y_keys, x_keys)


def merged(sample: Data, originals: np.ndarray | None, weights: np.ndarray | None = None) -> Data:
    """The original rows, each with the sum of its copies' weights: their own, or `weights`."""
    if originals is None:
        return sample
    sums = np.bincount(originals, sample.weights if weights is None else weights, len(originals))
    share = effective_size(sums) / effective_size(sample.weights)
    return sample.take(sums > 0, sums[sums > 0], sample.size * share)


def _originals(sample: Data, keys: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """Equal rows are copies if chance does not explain them, and the other sample lacks them."""
    if sample.are_counts or np.diff(np.sort(keys)).all():
        return None
    distinct, first, group, counts = np.unique(keys, True, True, True)
    most = max(MOST_COPIES, MOST_SHARE * len(keys))
    for count in np.unique(counts):
        most = max(most, JUMP * count) if count <= most else most
    few = (counts > 1) & (counts <= most)
    if len(distinct) < FEWEST_DISTINCT or not few.any():
        return None
    if np.isin(distinct[few], others).mean() > MOST_SHARED:
        return None
    chance = _chance_of_equal_rows(sample.points[first], few, sample.categorical)
    if few.mean() <= BEYOND_CHANCE * len(distinct) * chance:
        return None
    return np.where(few[group], first[group], np.arange(len(keys)))


def _chance_of_equal_rows(
    distinct: np.ndarray, repeated: np.ndarray, categorical: tuple[bool, ...]
) -> float:
    """For two independent draws. A column that finer ones determine adds nothing."""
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
        else:  # no two rows are left to part, so only the column's kind and order can tell
            steps = np.sign(np.diff(rows[:, j] / 2))
            is_free = not any(categorical[j : j + 1]) and steps.min() < 0 < steps.max()
        chance *= chances[j] if is_free else 1
    return chance


def _chance_of_a_tie(values: np.ndarray) -> float:
    """From the ties among them or, if it is more, from how fully they fill a grid."""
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
