"""A column of both tables in its own units: cell by cell, and in the few bins that rules use."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbreg.data.frames.encoding import Field
from jaxbreg.data.frames.table import LONG
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, equal_bins, middle_ranks, quantiles
from jaxbreg.data.rounding import FLOAT32_ERROR
from jaxbreg.tables.findings.finding import (
    UNITS_OF_TIME,
    Change,
    Detection,
    Partition,
    against,
    quoted,
)

# A column's numbers are cut into bins that are narrower in the tails, where faults often lie.
BINS = 28
CUT_RANKS = np.sin(np.pi / 2 * np.arange(1, BINS) / BINS) ** 2
ROUND_STEPS = 0.01, 0.1, 1, 5, 10, 100, 1000  # Each is a multiple of the one before.
FLOAT64_ERROR = 1e-14  # A few operations may leave a round value off by this share of itself.
RANK_BINS, MOST_WORDS = 200, 48  # Together these fit in one byte for each row.
PAIRED_WORDS = 10  # Only the commonest words are tried in pairs, or the pairs would be too many.
WIDE_SECONDS = 100  # Times that spread over more than this are shown without fractions.

#: A value as `details` gives it, where a date is ISO text, and as a sentence gives it.
Labelled = tuple[float | str, str]
#: A condition in words, and its terms: "above" and "at_most", or "one_of", or "none_of".
Condition = tuple[str, dict[str, object]]


class Variable:
    """A column whose cells are its distinct numbers in order, then its words, then "missing"."""

    def __init__(self, field: Field, places: list[int], pool: Pool, names: Sequence[str]) -> None:
        encoded = pool.points[:, places[0] : places[-1] + 1]
        self.name, self.is_date, self.words = field.name, field.kind == "date", list(field.codes)
        self.field, self.encoded, self.names = field, encoded, names
        codes = encoded[:, -1]
        if field.kind == "identifier" or field.flagged:
            has_number = codes == 0
        else:
            has_number = np.full(len(codes), field.kind != "text")
        of_row = np.empty(len(codes), np.intp)
        self.values, _, of_row[has_number] = Ranking.of(encoded[has_number, 0])
        of_word = np.searchsorted(list(field.codes.values()), codes[~has_number])
        of_row[~has_number] = len(self.values) + of_word
        self.places = np.arange(len(self.values) + len(self.words) + 1)
        self.cells = Partition.of(pool, of_row, len(self.places))
        self.is_number = self.places < len(self.values)
        self.is_missing = self.places == self.places[-1]
        self.filled, self.numbers = map(self.cells.only, (~self.is_missing, self.is_number))

    @cached_property
    def limits(self) -> np.ndarray:
        """The cells of each table's least and greatest value, shape (2, 2)."""
        return np.array([np.flatnonzero(m * self.is_number)[[0, -1]] for m in self.cells.mass])

    @cached_property
    def multiples(self) -> dict[float, np.ndarray]:
        """A mask of each round step's multiples, unless rounding errors leave them unclear."""
        is_single, places, masks = self.field.single, self.places[self.is_number], {}
        with np.errstate(over="ignore"):
            # Such values may stand for cells that were given as 8.1, or as both 13 and 12.999999.
            may_be_joined = not is_single and (self.values.astype(np.float32) == self.values).all()
        for step in sorted(UNITS_OF_TIME)[1:] if self.field.is_time else ROUND_STEPS:
            sizes = np.abs(self.values[places])
            gaps = np.minimum(sizes % step, -sizes % step)
            is_near = gaps <= FLOAT32_ERROR * sizes
            is_on = gaps <= (FLOAT32_ERROR / 2 if is_single else FLOAT64_ERROR) * sizes
            unclear = places[is_near & ~is_on]
            if not (may_be_joined and (self.cells.observations[unclear] > (step >= 1)).any()):
                masks[step] = np.isin(self.places, places[is_on], kind="table")
            places = places[is_near]
        return masks

    def fingerprint(self) -> int:
        """A number that its copies share: under other names, or in other units for numbers."""
        if len(self.values) > 2:
            return hash(self.cells.of_row.tobytes())
        _, first, cell = np.unique(self.cells.of_row, return_index=True, return_inverse=True)
        return hash(first[cell].tobytes())

    def outside(self, side: int) -> np.ndarray:
        """A mask of the numbers outside one table's range."""
        low, high = self.limits[side]
        return self.is_number & ((self.places < low) | (self.places > high))

    def quantiles(self, *levels: float) -> np.ndarray:
        """The quantiles (2, k) of all of each table's numbers."""
        masses = self.cells.mass[:, self.is_number]
        return np.array([quantiles(self.values[m > 0], m[m > 0], *levels) for m in masses])

    def against(self, change: Change, among: Partition) -> str:
        """The end of a sentence, for shares of all the cells, the filled ones or the numbers."""
        is_out = (self.cells.counts > 0) & (among.counts == 0)
        parts = {"words": is_out[:-1].any(), "missing cells": is_out[-1]}
        left_out = " and ".join(part for part in parts if parts[part])
        remark = f" This leaves out {left_out}." if left_out else ""
        return f"{against(change.shares, self.names)}.{remark}"

    def detection(self, kind: str, text: str, change: Change, **details: object) -> Detection:
        return Detection.of(kind, [self.name], text, change, **details)

    def labelled(self, value: float) -> Labelled:
        return self.field.exact(value), self.field.label(value)

    def shown(self, value: float) -> str:
        """A label with three digits, or more if the column's values are close together."""
        if (value % 1 == 0 and abs(value) < LONG) or not self._spread:
            return self.field.label(value)
        if self.is_date:
            return self.field.label(round(value) if self._spread > WIDE_SECONDS else value)
        digits = 3 + max(0, round(math.log10(abs(value)) - math.log10(self._spread)))
        return self.field.label(float(f"{value:.{digits}g}"))

    @cached_property
    def _spread(self) -> float:
        """The interquartile range of the distinct values."""
        return float(np.ptp(self.values[np.array([1, 3]) * len(self.values) // 4] / 2)) * 2

    def edges(self, counts: np.ndarray) -> np.ndarray:
        """Round numbers that cut the values, which have these counts, near `CUT_RANKS`."""
        values, counts = self.values[counts > 0], counts[counts > 0]
        if len(values) <= len(CUT_RANKS):
            places = np.tile(np.arange(len(values)), (2, 1))
        else:
            # A cut may move a little to be round, and a value that fills a bin gets one to itself.
            ranks, slack = counts.cumsum() / counts.sum(), np.gradient(CUT_RANKS) / 4
            common = np.flatnonzero(counts > counts.sum() / BINS)
            fixed = np.tile(np.r_[common, common[common > 0] - 1], (2, 1))
            places = np.c_[np.searchsorted(ranks, [CUT_RANKS - slack, CUT_RANKS + slack]), fixed]
        # An edge may be anywhere from its first value up to the value after its last.
        places = places[:, places[0] < len(values) - 1]
        lows, highs = values[places[0]], values[np.minimum(places[1] + 1, len(values) - 1)]
        if not self.field.is_time:
            # A fraction may stand for cells that differ by rounding, which no edge may part.
            lows, highs = lows + _rounding(lows, highs), highs - _rounding(highs, lows)
        edges = np.unique([*map(self.field.roundest, lows, highs)])
        return edges[np.unique(np.searchsorted(values, edges, "right"), return_index=True)[1]]

    def binned(self) -> "Bins":
        counts = self.cells.counts[: len(self.values)]
        edges = self.edges(counts)
        of_value = np.searchsorted(edges, self.values)
        _, firsts, widths = np.unique(of_value, return_index=True, return_counts=True)
        ordered, words = len(widths), self.words[:MOST_WORDS]
        # The rarer words share a bin, which comes before that of the missing cell.
        of_other = np.r_[np.minimum(np.arange(len(self.words)), MOST_WORDS), len(words) + 1]
        of_cell = np.r_[of_value, ordered + of_other].astype(np.uint8)
        ranks = np.r_[equal_bins(middle_ranks(counts), RANK_BINS), RANK_BINS + of_other]
        return Bins(
            self.name,
            of_cell[self.cells.of_row],
            np.bincount(of_cell, self.cells.counts),
            ordered,
            list(map(self.labelled, edges)),
            {k: self.labelled(self.values[firsts[k]]) for k in range(ordered) if widths[k] == 1},
            {**dict(enumerate(words, ordered)), int(of_cell[-1]): None},
            ranks.astype(np.uint8)[self.cells.of_row],
            self.encoded[:, 0],
        )


class Bins(NamedTuple):
    """A column's `ordered` bins of numbers or dates, then its words, then the missing cell.

    A condition on the bins is an array (a, b, c, d). It holds from a up to b and from c up to d.
    """

    name: str
    of_row: np.ndarray
    counts: np.ndarray
    ordered: int
    edges: list[Labelled]  # An edge is the largest value that its bin may hold.
    single_values: dict[int, Labelled]  # These are the ordered bins that hold only one value.
    words: dict[int, str | None]  # The bin of the missing cell has None.
    ranks: np.ndarray  # A row's number has a rank under `RANK_BINS`, and its word a code above.
    values: np.ndarray  # This is each row's number, where it has one.

    def families(self) -> list[np.ndarray]:
        """The conditions (k, 4) of each form: a cut, a range, a word or all others, two words."""
        k, end = self.ordered, len(self.counts)
        words = [w for w in self.words if self.counts[w]]
        families = [
            [half for cut in range(1, k) for half in ((0, cut, end, end), (cut, k, end, end))],
            [(a, b, end, end) for a, b in itertools.combinations(range(1, k), 2)],
            [part for w in words for part in ((w, w + 1, end, end), (0, w, w + 1, end))],
            [(v, v + 1, w, w + 1) for v, w in itertools.combinations(words[:PAIRED_WORDS], 2)],
        ]
        return [np.array(family) for family in families if family]

    def masks(self, conditions: np.ndarray) -> np.ndarray:
        """A mask of the bins for each condition (..., 4)."""
        return (conditions[..., None] <= np.arange(len(self.counts))).sum(-2) % 2 == 1

    def described(self, condition: np.ndarray) -> Condition:
        inside = np.flatnonzero(self.masks(condition) & (self.counts > 0)).tolist()
        if len(inside) == 1 and inside[0] in self.single_values:
            value, text = self.single_values[inside[0]]
            return text, {"one_of": [value]}
        a, b, c, d = condition.tolist()
        if c == d and b <= self.ordered and b - a < self.ordered:
            return between(self.edges, a, b)
        is_all_others = (a, c, d) == (0, b + 1, len(self.counts))
        is_one_word = len(inside) == 1 and inside[0] in self.words
        is_negated = is_all_others and not is_one_word
        words = [self.words[w] for w in ([b] if is_negated else inside)]
        text = " or ".join("missing" if word is None else quoted(word) for word in words)
        return (f"not {text}", {"none_of": words}) if is_negated else (text, {"one_of": words})

    def coarse(self, ranges: int, words: int) -> np.ndarray:
        """Each bin's place among at most so many ranges, so many words, and one for the rest."""
        counts, others = np.split(self.counts, [self.ordered])
        of_number = np.arange(self.ordered)
        if self.ordered > ranges:
            of_number = equal_bins(middle_ranks(counts), ranges)
        of_other = ranges + np.minimum(np.argsort(np.argsort(-others, kind="stable")), words)
        of_bin = np.r_[of_number, of_other]
        used = np.unique(of_bin[self.counts > 0])
        return np.minimum(np.searchsorted(used, of_bin), len(used) - 1)


def _rounding(values: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """How far from each value the cells that it stands for may lie. Quarters are exact."""
    errors = np.minimum(FLOAT32_ERROR * np.abs(values), np.abs(values / 4 - neighbours / 4))
    return np.where(values % 1 * 4 % 1, errors, 0)


def between(edges: list[Labelled], first: int, stop: int) -> Condition:
    """The condition for the ordered bins from `first` up to `stop`."""
    limits = {"above": edges[first - 1]} if first else {}
    if stop <= len(edges):
        limits["at_most"] = edges[stop - 1]
    words = {"above": "above", "at_most": "at most"}
    if isinstance(edges[0][0], str):
        words = {"above": "after", "at_most": "no later than"}
    text = " but ".join(f"{words[term]} {label}" for term, (_, label) in limits.items())
    return text, {term: value for term, (value, _) in limits.items()}


def rule_details(conditions: Mapping[str, Condition], shares: Sequence = ()) -> dict[str, object]:
    """A finding's details for a rule, given each column's condition and any shares (2,) of each."""
    parts = [f"{name} is {text}" for name, (text, _) in conditions.items()]
    return {
        "rule": " and ".join(parts),
        "conditions": [{"column": name, **terms} for name, (_, terms) in conditions.items()],
    } | ({"shares": dict(zip(parts, map(list, shares), strict=True))} if shares else {})
