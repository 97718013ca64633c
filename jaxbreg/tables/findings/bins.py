"""A column in a few bins, and the conditions on it that rules are made of."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.data.ranks import equal_bins, middle_ranks
from jaxbreg.tables.findings.finding import quoted

PAIRED_WORDS = 10
RANKS = 200


class Value(NamedTuple):
    exact: float | str  # a date is ISO text
    text: str


class Condition(NamedTuple):
    """Its `terms` are "above" and "at_most", either or both; or "one_of"; or "none_of"."""

    column: str
    terms: dict[str, Any]
    text: str


class Bins(NamedTuple):
    """A column's `ordered` bins of numbers or dates, then its words, then the missing cell."""

    name: str
    of_row: np.ndarray
    counts: np.ndarray
    ordered: int
    edges: list[Value]  # the largest value that each ordered bin may hold
    lone: dict[int, Value]  # the value of each ordered bin that holds only one
    words: dict[int, str | None]  # by bin, with None for the missing cell
    ranks: np.ndarray  # of each row's number, under `RANKS`; or `RANKS` plus the bin of its word

    def families(self) -> list[np.ndarray]:
        """Each condition is a row (a, b, c, d), for the bins from a up to b and from c up to d."""
        k, end = self.ordered, len(self.counts)
        words = [w for w in self.words if self.counts[w]]
        families = [
            [own for cut in range(1, k) for own in ((0, cut, end, end), (cut, k, end, end))],
            [(a, b, end, end) for a, b in itertools.combinations(range(1, k), 2)],
            [own for w in words for own in ((w, w + 1, end, end), (0, w, w + 1, end))],
            [(v, v + 1, w, w + 1) for v, w in itertools.combinations(words[:PAIRED_WORDS], 2)],
        ]
        return [np.array(family) for family in families if family]

    def masks(self, ranges: np.ndarray) -> np.ndarray:
        """Of the bins that each condition (..., 4) holds."""
        return (ranges[..., None] <= np.arange(len(self.counts))).sum(-2) % 2 == 1

    def condition(self, ranges: np.ndarray) -> Condition:
        inside = np.flatnonzero(self.masks(ranges) & (self.counts > 0)).tolist()
        if len(inside) == 1 and inside[0] in self.lone:
            value, text = self.lone[inside[0]]
            return Condition(self.name, {"one_of": [value]}, f"{self.name} is {text}")
        a, b, c, d = ranges.tolist()
        if c == d and b <= self.ordered and b - a < self.ordered:
            terms, text = between(self.edges, a, b)
            return Condition(self.name, terms, f"{self.name} is {text}")
        negated = a == 0 and c == b + 1 and d == len(self.counts)
        negated &= len(inside) > 1 or inside[0] not in self.words
        words = [self.words[w] for w in ([b] if negated else inside)]
        text = " or ".join("missing" if word is None else quoted(word) for word in words)
        return Condition(
            self.name,
            {"none_of" if negated else "one_of": words},
            f"{self.name} is {'not ' * negated}{text}",
        )

    def coarse(self, ranges: int, words: int) -> np.ndarray:
        """A wider bin for each bin, numbered without gaps."""
        counts, others = np.split(self.counts, [self.ordered])
        of_number = np.arange(self.ordered)
        if self.ordered > ranges:
            of_number = equal_bins(middle_ranks(counts), ranges)
        of_other = ranges + np.minimum(np.argsort(np.argsort(-others, kind="stable")), words)
        of_bin = np.r_[of_number, of_other]
        used = np.unique(of_bin[self.counts > 0])
        return np.minimum(np.searchsorted(used, of_bin), len(used) - 1)


def between(edges: list[Value], first: int, stop: int) -> tuple[dict[str, Any], str]:
    """The limits of the ordered bins from `first` up to `stop`, and the same in words."""
    terms = {"above": edges[first - 1]} if first else {}
    terms |= {"at_most": edges[stop - 1]} if stop <= len(edges) else {}
    words = {"above": "above", "at_most": "at most"}
    if isinstance(edges[0].exact, str):
        words = {"above": "after", "at_most": "no later than"}
    text = " but ".join(f"{words[term]} {edge.text}" for term, edge in terms.items())
    return {term: edge.exact for term, edge in terms.items()}, text


def rule_details(conditions: list[Condition]) -> dict[str, Any]:
    return {
        "rule": " and ".join(condition.text for condition in conditions),
        "conditions": [{"column": one.column, **one.terms} for one in conditions],
    }
