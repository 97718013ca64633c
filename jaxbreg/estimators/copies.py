"""Rows that are copies, from a join or a resampling, and so are not new observations."""

import numpy as np

from jaxbreg.estimators.data import Data, effective_size


def merge_copies(x: Data, y: Data) -> tuple[Data, Data]:
    """Each set of copies as one weighted row. Unmerged, it would look like a point mass.

    Equal rows are copies, rather than chance ties, if they seldom occur in the other sample and
    some column's values are not on a grid. A table of counts is treated as its raw rows are.
    """
    if x.groups is not None:
        return x, y
    x, y = x.expanded(), y.expanded()
    x_keys, y_keys = _keys(x.points), _keys(y.points)
    return _merged(x, x_keys, y_keys), _merged(y, y_keys, x_keys)


def _merged(sample: Data, keys: np.ndarray, others: np.ndarray) -> Data:
    distinct, first, group, counts = np.unique(keys, True, True, True)
    few = (counts > 1) & (counts <= max(10, len(keys) / 100))  # more is a real point mass
    if sample.are_counts or not few.any() or np.isin(distinct[few], others).mean() > 0.1:
        return sample
    if all(map(_on_grid, sample.points.T)):
        return sample
    home = np.where(few[group], first[group], np.arange(len(keys)))
    weights = np.bincount(home, sample.weights, len(keys))
    kept = weights > 0
    share = effective_size(weights) / effective_size(sample.weights)
    return sample.take(kept, weights[kept], sample.size * share)


def _on_grid(column: np.ndarray) -> bool:
    gaps = np.diff(np.unique(column))
    return len(gaps) < 20 or bool(gaps.min() > np.median(gaps) / 4)


def _keys(points: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row, which sorts far faster than the rows do."""
    keys = np.zeros(len(points), np.uint64)
    for column in points.T:
        keys = (keys ^ (column + 0.0).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys
