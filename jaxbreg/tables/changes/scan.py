"""Candidate changes, from the features' means in neighbouring windows of every length.

Windows (3, m) are the rows at which each starts, splits and ends.
"""

import bisect
from typing import NamedTuple

import numpy as np

from jaxbreg.tables.changes.autoregression import TINY
from jaxbreg.tables.changes.evidence import lowered, search_cost, surprise, weakest
from jaxbreg.tables.changes.features import Features, FeatureSet, Kind
from jaxbreg.tables.changes.memory import Memory, residuals

LEAST_EVIDENCE = 1.5  # nats. It is low, since a missed change would pass for dependence.
MOST_ROUNDS, MOST_PASSES, SETTLED = 12, 4, 1.3
SHAPE_ROWS, MOST_SHAPE_ROWS = 32, 128  # a side with fewer is scanned for level and spread alone
NUMBERS_AT_ONCE = 2**16
MOMENTS = Kind.RANKS, Kind.SQUARES
LIGHT_TAILED = Kind.RANKS, Kind.WAVES, Kind.CLIPPED_VALUES


def candidates(
    features: Features, shortest: int, enough: float, outer: Memory | None
) -> tuple[list[int], Memory] | None:
    """The rows with `enough` evidence, if any, and the dependence in time.

    Each round takes its long-run variances from what the last one's segments leave over.
    """
    n = features.values.shape[1]
    scan, windows, memory = Scan.of(features, shortest), _windows(n, shortest), None
    for _ in range(MOST_ROUNDS):
        windows = scan.promising(windows)
        rows = scan.changes(windows)
        if not (kept := scan.pruned(rows, enough)):
            return None
        memory = memory.updated(rows) if memory else Memory.of(features, rows, outer)
        inflation, dependent = memory.by_feature(features)
        left, long_run = residuals(features.values[dependent], rows), np.zeros(len(dependent))
        long_run[dependent] = np.vecdot(left, left) / n * inflation[dependent]
        if (long_run < SETTLED * scan.variance).all():
            break
        scan = scan._replace(variance=np.maximum(scan.variance, long_run))
    assert memory
    return kept, memory


class Scan(NamedTuple):
    """Cumulative sums (k, n + 1) of the features, and their noise."""

    sums: np.ndarray
    variance: np.ndarray
    models: dict[Kind, FeatureSet]
    shortest: int

    @classmethod
    def of(cls, features: Features, shortest: int) -> "Scan":
        """The noise comes from the differences of neighbouring rows, which few changes touch."""
        k, n = features.values.shape
        sums, variance, models = np.zeros((k, n + 1), np.float32), np.empty(k), {}
        np.cumsum(features.values, axis=1, out=sums[:, 1:])
        for kind, own in features.kinds.items():
            steps = np.diff(features.values[own])
            variance[own] = np.vecdot(steps, steps) / (2 * (n - 1)) + TINY
            steps *= np.float32((2 * variance[own, None]) ** -0.5)
            model = FeatureSet.of(own, steps)
            # A whitening fits its own rows, and so inflates any others. n steps are worth n / 1.5.
            shrinkage = max(1 - 1.5 * model.freedom / n, 0.1) ** 0.5
            models[kind] = model._replace(whitening=shrinkage * model.whitening)
        return cls(sums, variance, models, shortest)

    def evidence(self, windows: np.ndarray) -> np.ndarray:
        """Of the best model or single feature, by the normal approximation, net of the search."""
        n = self.sums.shape[1] - 1
        before, after = np.diff(windows, axis=0).astype(np.float32)
        shorter, evidence = np.minimum(before, after), np.zeros(len(before), np.float32)
        long = np.flatnonzero(
            shorter >= np.clip(n // 256, min(SHAPE_ROWS, n // 32), MOST_SHAPE_ROWS)
        )
        for kind, model in self.models.items():
            step = max(NUMBERS_AT_ONCE // len(model.whitening), 256)
            for at in range(0, len(before if kind in MOMENTS else long), step):
                some = slice(at, at + step) if kind in MOMENTS else long[at : at + step]
                own = self._surprise(model, windows[:, some], before[some], after[some])
                if kind not in LIGHT_TAILED:  # the tail of a mean of a few squares is a gamma's
                    rows = 2 * shorter[some]
                    own = surprise(rows + 2 * np.sqrt(own * rows), rows)
                evidence[some] = np.maximum(evidence[some], own)
        return evidence - search_cost(n, before, after)

    def promising(self, windows: np.ndarray) -> np.ndarray:
        """The strongest first."""
        evidence = self.evidence(windows)
        kept = np.flatnonzero(evidence > LEAST_EVIDENCE)
        return windows[:, kept[np.argsort(-evidence[kept], kind="stable")]]

    def changes(self, windows: np.ndarray) -> list[int]:
        """From promising windows. One that holds a change may have another in the rest of it."""
        ends = [0, self.sums.shape[1] - 1]
        for _ in range(MOST_PASSES):
            if not windows.size:
                break
            for row in self._best_splits(_separate(windows)).tolist():
                place = bisect.bisect(ends, row)
                if min(row - ends[place - 1], ends[place] - row) >= self.shortest:
                    ends.insert(place, row)
            places = np.searchsorted(ends, windows[1], "right")
            windows = np.clip(windows, *np.array(ends)[[places - 1, places]])
            windows = self.promising(windows[:, np.diff(windows, axis=0).min(0) >= self.shortest])
        return ends[1:-1]

    def pruned(self, rows: list[int], threshold: float) -> list[int]:
        """Those that keep this much evidence between their neighbours."""
        while rows:
            ends = [0, *rows, self.sums.shape[1] - 1]
            evidence = self.evidence(np.array([ends[:-2], rows, ends[2:]]))
            if not (dropped := weakest(evidence, lowered(threshold, evidence))).any():
                break
            rows = np.array(rows)[~dropped].tolist()
        return rows

    def _surprise(
        self, model: FeatureSet, windows: np.ndarray, before: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        start, split, gaps = (self.sums[model.features].take(rows, axis=1) for rows in windows)
        # In place, for speed: the sum after the split, less what the mean before it predicts.
        gaps -= split
        split -= start
        split *= after / before
        gaps -= split
        gaps *= np.float32(self.variance[model.features, None] ** -0.5)
        whitened, precision = model.whitening @ gaps, before / (after * (before + after))
        joint = surprise(np.einsum("km,km->m", whitened, whitened) * precision, model.freedom)
        single = surprise(np.square(gaps, out=gaps).max(0) * precision, 1)
        return np.maximum(joint, single - np.float32(np.log(len(self.sums))))

    def _best_splits(self, windows: np.ndarray) -> np.ndarray:
        """Near each window's own, on ever finer grids."""
        start, split, end = windows[:, :, None]
        stride = np.minimum(split - start, end - split) // 2
        while stride.max() > 1:
            stride = (stride + 3) // 4
            tried = split + stride * np.arange(-4, 5)
            tried = np.clip(tried, start + self.shortest, end - self.shortest)
            evidence = self.evidence(np.reshape(np.broadcast_arrays(start, tried, end), (3, -1)))
            split = np.take_along_axis(tried, evidence.reshape(tried.shape).argmax(1)[:, None], 1)
        return split[:, 0]


def _windows(n: int, shortest: int) -> np.ndarray:
    """A number linear in n. One side is as long as the other, or four times, or ends the series."""
    found, side = [], shortest
    while side <= n - shortest:
        margin, stride = max(shortest, side // 2), max(min(max(side // 3, 2), n // 64), 1)
        splits = np.arange(margin, n - margin + 1, stride)
        for before, after in (1, 1), (1, 4), (4, 1):
            found.append([splits - before * side, splits, splits + after * side])
        side *= 2
    return np.clip(np.concatenate(found, axis=1), 0, n)


def _separate(windows: np.ndarray) -> np.ndarray:
    """Each in turn, but for those that hold the split of an earlier one."""
    splits, taken = [windows[2].max()], list[tuple[int, int, int]]()
    while windows.size:
        batch = 64 + 4 * len(taken)
        for start, split, end in windows[:, :batch].T.tolist():
            if splits[place := bisect.bisect(splits, start)] >= end:
                splits.insert(place, split)
                taken.append((start, split, end))
        windows, bounds = windows[:, batch:], np.array(splits)
        windows = windows[:, bounds[np.searchsorted(bounds, windows[0], "right")] >= windows[2]]
    return np.transpose(taken)
