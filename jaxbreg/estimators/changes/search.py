"""Propose changes, move and prune them between their neighbours, and look inside each segment."""

import bisect
import dataclasses
import itertools

import numpy as np

from jaxbreg.estimators.changes.features import Features, Stretch
from jaxbreg.estimators.changes.memory import Memory
from jaxbreg.estimators.changes.scan import candidates
from jaxbreg.estimators.changes.split import Sides, Split

SCAN_SLACK = 2.5  # nats by which the scan's evidence may fall short, and a split still be fitted
COMMON = 0.7  # nats off the threshold, for each factor of e in the number of clear changes
SETTLED = 1.15  # growth in a long-run variance that calls for new fits


def search(
    series: Stretch, shortest: int, threshold: float, outer: Memory | None = None
) -> list[int]:
    """The changes with `threshold` nats of evidence, between segments of `shortest` rows."""
    n = series.rows
    if n < 2 * shortest or not (
        found := candidates(features := series.features(), shortest, outer)
    ):
        return []
    pruning = Pruning(series, features, found.rows, found.memory, shortest, threshold)
    least = _lowered(threshold, found.evidence) - SCAN_SLACK
    changes = pruning(list(itertools.compress(found.rows, found.evidence > least)))
    if not changes:
        return []
    # A segment's own ranks show what its neighbours hid. The segments share the false alarms.
    inner = [
        start + row
        for start, end in itertools.pairwise([0, *changes, n])
        for row in search(
            series.between(start, end),
            shortest,
            threshold + np.log(n / (end - start)) / 2,
            pruning.memory,
        )
    ]
    return pruning(sorted(changes + inner)) if inner else changes


@dataclasses.dataclass
class Pruning:
    """Backward elimination. It keeps its fits for as long as the long-run variances hold."""

    series: Stretch
    features: Features
    candidates: list[int]
    memory: Memory
    shortest: int
    threshold: float
    splits: dict[tuple[int, int, int], Split] = dataclasses.field(default_factory=dict)

    def __call__(self, changes: list[int]) -> list[int]:
        while changes:
            ends, evidence = [0, *changes, self.series.rows], np.full(len(changes) + 2, np.inf)
            for i in range(1, len(ends) - 1):
                ends[i], evidence[i] = self._split(*ends[i - 1 : i + 2])
            own, is_dependent = evidence[1:-1], self.memory.inflation.max() > 2
            least = self.threshold if is_dependent else _lowered(self.threshold, own)
            # A change gains rows when its neighbour goes, so only the weaker of two goes at once.
            weakest = (own < least) & (own <= evidence[:-2]) & (own < evidence[2:])
            changes = list(itertools.compress(ends[1:-1], ~weakest))
            memory = self.memory.updated(self.features, changes)
            if (memory.inflation > SETTLED * self.memory.inflation).any():
                self.memory, self.splits = memory, {}
            elif not weakest.any():
                break
        return changes

    def _split(self, start: int, row: int, end: int) -> Split:
        if (start, row, end) not in self.splits:
            is_whole = end - start == self.series.rows
            features = self.features if is_whole else self.series.between(start, end).features()
            first, last = (bisect.bisect(self.candidates, own) for own in (start, end - 1))
            inside = [own - start for own in self.candidates[first:last]]
            found = Sides.of(features, self.memory, inside).split(row - start, self.shortest)
            found = found._replace(row=start + found.row)
            self.splits[start, row, end] = self.splits[start, found.row, end] = found
        return self.splits[start, row, end]


def _lowered(threshold: float, evidence: np.ndarray) -> float:
    """Where changes are common, one more is less surprising, as under a false discovery rate."""
    return threshold - COMMON * np.log(max(np.count_nonzero(evidence >= threshold), 1))
