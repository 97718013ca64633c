"""Propose changes, move and prune them between their neighbours, and look inside each segment."""

import dataclasses
import itertools

import numpy as np

from jaxbreg.tables.changes.evidence import lowered, weakest
from jaxbreg.tables.changes.features import Features, Stretch
from jaxbreg.tables.changes.memory import Memory
from jaxbreg.tables.changes.scan import candidates
from jaxbreg.tables.changes.split import Sides, Split

SCAN_SLACK = 2.5  # nats by which the scan's evidence may fall short, and a split still be fitted
PERSISTENT = 2.0  # an inflation beyond which many apparent changes are no sign of more
SETTLED = 1.15  # growth in a long-run variance that calls for new fits


def search(
    series: Stretch, shortest: int, threshold: float, outer: Memory | None = None
) -> list[int]:
    """The changes with `threshold` nats of evidence, between segments of `shortest` rows."""
    if (n := series.rows) < 2 * shortest:
        return []
    features = series.features()
    if not (found := candidates(features, shortest, threshold - SCAN_SLACK, outer)):
        return []
    rows, memory = found
    pruning = Pruning(series, features, memory, shortest, threshold)
    if not (changes := pruning(rows)):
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
    memory: Memory
    shortest: int
    threshold: float
    splits: dict[tuple[int, int, int], Split] = dataclasses.field(default_factory=dict)

    def __call__(self, changes: list[int]) -> list[int]:
        while changes:
            ends, evidence = [0, *changes, self.series.rows], np.empty(len(changes))
            for i in range(len(changes)):
                ends[i + 1], evidence[i] = self._split(*ends[i : i + 3])
            is_persistent = self.memory.inflation.max() > PERSISTENT
            least = self.threshold if is_persistent else lowered(self.threshold, evidence)
            dropped = weakest(evidence, least)
            changes = list(itertools.compress(ends[1:-1], ~dropped))
            memory = self.memory.updated(changes)
            has_grown = memory.inflation > SETTLED * self.memory.inflation
            if (has_grown | (memory.dependent > self.memory.dependent)).any():
                self.memory, self.splits = memory, {}
            elif not dropped.any():
                break
        return changes

    def _split(self, start: int, row: int, end: int) -> Split:
        if (start, row, end) not in self.splits:
            is_whole = end - start == self.series.rows
            features = self.features if is_whole else self.series.between(start, end).features()
            found = Sides.of(features, self.memory).split(row - start, self.shortest)
            found = found._replace(row=start + found.row)
            self.splits[start, row, end] = self.splits[start, found.row, end] = found
        return self.splits[start, row, end]
