"""A column of both tables in its own units again."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from jaxbreg.data.frames.encoding import Field
from jaxbreg.data.frames.table import clock_label, date_label, label_of
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import equal_bins, middle_ranks
from jaxbreg.tables.findings.bins import RANKS, Bins, Value
from jaxbreg.tables.findings.finding import Claim, listed, plain, quoted
from jaxbreg.tables.findings.shares import Change, Partition

TAIL = np.array([0.005, 0.0125, 0.025, 0.075])
LEVELS = np.unique(np.r_[TAIL, np.arange(1, 20) / 20, 1 - TAIL])
SLACK = 0.1  # of the gap between two levels, by which an edge may move to be a round number
HEAVY = 0.04  # a value with this share has a bin to itself
MOST_WORDS, MOST_NAMED = 48, 3


class Variable:
    """Its cells are its distinct numbers in order, then its words, then the missing cell."""

    def __init__(self, field: Field, encoded: np.ndarray, pool: Pool) -> None:
        self.name, self.is_date, self.words = field.name, field.kind == "date", list(field.codes)
        self.field, self.encoded = field, encoded
        self.is_time = field.is_time
        codes = encoded[:, -1]
        if field.kind == "text":
            is_number = np.zeros(len(codes), bool)
        elif field.kind == "identifier" or field.flagged:
            is_number = codes == 0
        else:
            is_number = np.ones(len(codes), bool)
        self.values, of_number = np.unique(encoded[is_number, 0], return_inverse=True)
        of_row = np.empty(len(codes), np.intp)
        of_row[is_number] = of_number
        of_word = np.searchsorted(list(field.codes.values()), codes[~is_number])
        of_row[~is_number] = len(self.values) + of_word
        self.cells = Partition.of(pool, of_row, len(self.values) + len(self.words) + 1)
        self.places = np.arange(len(self.values) + len(self.words) + 1)
        self.is_number, self.is_missing = (
            self.places < len(self.values),
            self.places == self.places[-1],
        )

    @cached_property
    def limits(self) -> np.ndarray:
        """The cells of each table's least and greatest value, shape (2, 2)."""
        return np.array([np.flatnonzero(own * self.is_number)[[0, -1]] for own in self.cells.mass])

    def outside(self, side: int) -> np.ndarray:
        """A mask of the numbers outside one table's range."""
        low, high = self.limits[side]
        return self.is_number & ((self.places < low) | (self.places > high))

    def rounded(self, step: float) -> "Variable":
        """To the nearest, down or up: whichever makes the tables most alike."""
        pool, candidates = self.cells.pool, []
        for rule in (np.round, np.floor, np.ceil):
            values = rule((self.encoded[:, 0] / step).round(4)) * step
            candidates.append(Variable(self.field, np.c_[values, self.encoded[:, 1:]], pool))

        def gap(column: Variable) -> float:
            below = column.cells.only(column.is_number).shares.cumsum(1)
            return np.abs(below[0] - below[1]).max()

        return min(candidates, key=gap)

    def quantiles(self, cells: Partition, level: float) -> list[float]:
        return self.values[(cells.shares.cumsum(1) < level - 1e-9).sum(1)].tolist()

    def of_all_rows(self, change: Change) -> Change:
        """With its shares and size in the whole tables."""
        whole = self.cells.test(change.cells, np.inf)
        return change._replace(shares=whole.shares, size=whole.size)

    def uncounted(self, cells: Partition) -> str:
        """What to add to a text whose shares are of these cells."""
        left_out = (self.cells.counts > 0) & (cells.counts == 0)
        numbers, words = np.split(left_out[:-1], [len(self.values)])
        kinds = [*map(self.label, self.values[numbers][: MOST_NAMED + 1].tolist())]
        if len(kinds) > MOST_NAMED:
            low, high = self.values[cells.counts[: len(numbers)] > 0][[0, -1]].tolist()
            inner = self.values[numbers & (low < self.values) & (self.values < high)].tolist()
            kinds = [f"values outside {self.shown(low)} to {self.shown(high)}"]
            kinds += map(self.label, inner)
        kinds += [quoted(self.words[k]) for k in np.flatnonzero(words)]
        kinds = ["missing cells"] * bool(left_out[-1]) + kinds
        return f" This leaves out {listed(kinds)}." if kinds else ""

    def claim(self, kind: str, text: str, change: Change, **details: Any) -> Claim:
        return Claim.of(kind, [self.name], text, change, self.cells.of_row, **details)

    def exact(self, value: float) -> float | str:
        """As the user wrote it."""
        if self.field.origin:
            return self.field.with_origin(value)
        return date_label(value) if self.is_date else float(label_of(value)) + 0.0

    def label(self, value: float) -> str:
        if self.field.style == "truth":
            return "true" if value else "false"
        if self.field.style == "clock":
            return clock_label(self.field.origin + value)
        return plain(self.exact(value))

    def shown(self, value: float) -> str:
        """With three digits, and more if the values are close together."""
        if self.is_date or (not value % 1 and abs(value) < 1e15) or not self._spread:
            return self.label(value)
        digits = 3 + max(0, round(math.log10(abs(value)) - math.log10(self._spread)))
        return self.label(float(f"{value:.{digits}g}"))

    def value(self, value: float) -> Value:
        return Value(self.exact(value), self.label(value))

    @cached_property
    def _spread(self) -> float:
        return float(np.ptp(self.values[np.array([1, 3]) * len(self.values) // 4] / 2)) * 2

    def edges(self, counts: np.ndarray) -> np.ndarray:
        """Round numbers that cut values with these counts near their `LEVELS`."""
        values, counts = self.values[counts > 0], counts[counts > 0]
        if len(values) <= len(LEVELS):
            places = np.tile(np.arange(len(values)), (2, 1))
        else:
            ranks, slack = counts.cumsum() / counts.sum(), SLACK * np.gradient(LEVELS)
            heavy = np.flatnonzero(counts > HEAVY * counts.sum())
            own = np.tile(np.r_[heavy, heavy[heavy > 0] - 1], (2, 1))
            places = np.c_[np.searchsorted(ranks, [LEVELS - slack, LEVELS + slack]), own]
        # An edge may be anywhere from its first value up to the value after its last.
        places = places[:, places[0] < len(values) - 1]
        limits = values[places[0]], values[np.minimum(places[1] + 1, len(values) - 1)]
        edges = np.unique([self._roundest(*pair) for pair in np.transpose(limits).tolist()])
        return edges[np.unique(np.searchsorted(values, edges, "right"), return_index=True)[1]]

    def _roundest(self, low: float, high: float) -> float:
        """From `low` up to but not including `high`."""
        middle = low / 2 + high / 2
        if self.is_time:
            steps = (86_400, 3600, 600, 60, 1)
            candidates = (own // step * step for step in steps for own in (low, middle))
        else:
            digits = range(1, 15)
            candidates = (float(f"{own:.{k}g}") for k in digits for own in (low, 0, middle))
        if self.field.single:
            candidates = (float(np.float32(value)) for value in candidates)
        return next((value for value in candidates if low <= value < high), low)

    def binned(self) -> Bins:
        edges = self.edges(self.cells.counts[: len(self.values)])
        of_value = np.searchsorted(edges, self.values)
        _, firsts, counts = np.unique(of_value, return_index=True, return_counts=True)
        lone = {k: self.value(self.values[firsts[k]]) for k in np.flatnonzero(counts == 1).tolist()}
        ordered, words = len(counts), self.words[:MOST_WORDS]
        last = ordered + len(words) + 1  # after a bin for all the rarer words
        of_word = ordered + np.minimum(np.arange(len(self.words)), MOST_WORDS)
        of_cell = np.r_[of_value, of_word, last].astype(np.uint8)
        ranks = equal_bins(middle_ranks(self.cells.counts[: len(self.values)]), RANKS)
        ranks = np.r_[ranks, RANKS + of_cell[len(ranks) :].astype(int) - ordered].astype(np.uint8)
        return Bins(
            self.name,
            of_cell[self.cells.of_row],
            np.bincount(of_cell, self.cells.counts),
            ordered,
            list(map(self.value, edges)),
            lone,
            {**dict(enumerate(words, ordered)), last: None},
            ranks[self.cells.of_row],
        )
