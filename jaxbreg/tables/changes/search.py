"""Backward elimination of changes, for any measure of the evidence for one.

`ends` are 0, the changes and the number of rows. Windows (3, k) are the rows at which each starts,
splits and ends. A `Gain` scores such rows, and a `Move` gives each window's best split and score.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Gain = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
Move = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

WINDOWS_AT_ONCE = 512
LEAST_REACH = 5  # splits tried on each side of the last one


def blocks(rows: int, shortest: int) -> np.ndarray:
    """The ends of as many segments as the rows can hold."""
    return np.linspace(0, rows, rows // shortest + 1).astype(int)


def windows_of(ends: np.ndarray) -> np.ndarray:
    """Each change between its neighbours."""
    return np.array([ends[:-2], ends[1:-1], ends[2:]])


def rows_since(ends: np.ndarray) -> np.ndarray:
    """For each row, how many of its segment come before it."""
    return np.arange(ends[-1]) - np.repeat(ends[:-1], np.diff(ends))


def search_cost(rows: int, start: Any, split: Any, end: Any) -> np.ndarray:
    """The logarithm of how many separate splits with sides this long the rows could hold."""
    return np.log(rows / (split - start) + rows / (end - split))


def eliminate(ends: np.ndarray, move: Move, threshold: float) -> np.ndarray:
    """Move the changes and drop the weakest, until each has over `threshold` nats of evidence."""
    ends = ends.copy()
    while True:
        evidence = np.empty(len(ends) - 2)
        for first in range(min(len(evidence), 2)):  # Two neighbours must not move at once.
            ends[1:-1][first::2], evidence[first::2] = move(windows_of(ends)[:, first::2])
        if len(kept := without_weakest(ends, evidence, threshold)) == len(ends):
            return ends
        ends = kept


def without_weakest(ends: np.ndarray, evidence: np.ndarray, threshold: float) -> np.ndarray:
    """A weak change stays if a neighbour is weaker, since it will gain that neighbour's rows."""
    # Ties go to every second change, so that a constant stretch is halved in each round.
    order = np.lexsort([np.arange(len(evidence)) % 2, evidence]).argsort()
    around = np.r_[np.inf, order, np.inf]
    is_least = order < np.minimum(around[:-2], around[2:])
    return np.delete(ends, 1 + np.flatnonzero(is_least & (evidence <= threshold)))


def best_splits(gain: Gain, shortest: int, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The split of each window with the most gain, by ever finer grids, and that gain."""
    if (count := windows.shape[1]) > WINDOWS_AT_ONCE:
        halves = (best_splits(gain, shortest, half) for half in np.array_split(windows, 2, 1))
        rows, gains = zip(*halves, strict=True)
        return np.concatenate(rows), np.concatenate(gains)
    start, split, end = windows[:, :, None]
    low, high = start + shortest, end - shortest
    stride = np.maximum(split - low, high - split)
    reach = min(max(WINDOWS_AT_ONCE // count // 4, LEAST_REACH), max(stride.max(), 1))
    while True:
        stride = -(-stride // reach)
        tried = np.clip(split + stride * np.arange(-reach, reach + 1), low, high)
        gains = gain(start, tried, end)
        split = np.take_along_axis(tried, gains.argmax(1)[:, None], 1)
        if stride.max() <= 1:
            return split[:, 0], gains.max(1)
