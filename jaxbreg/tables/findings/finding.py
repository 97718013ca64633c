"""A finding, and the words that all kinds share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.tables.findings.shares import Change

#: The chance of any finding between samples of one law is at most this.
LEVEL = 0.05
UNITS_OF_TIME = {86_400: "day", 3600: "hour", 60: "minute", 1: "second"}
LISTED = 3  # A sentence names this many items of a long list, and counts the others.


@dataclasses.dataclass(frozen=True)
class Finding:
    """One way in which two tables differ. It prints as its `text`.

    Attributes:
        kind: "absent", "missing", "appeared", "vanished", "share", "point mass", "range", "moved",
            "spread", "rescaled", "rounded", "relation" or "segment".
        columns: those that it is about.
        text: the finding in plain words.
        size: roughly the least share of a table's rows that would have to change to undo it.
        shares: of x and of y, for the rows that the text describes. Like every number in the
            text, they are those of the whole tables.
        pvalue: adjusted for everything that was tried.
        details: the other numbers and values of its kind, by name.

    >>> result = jb.compare(x, np.where(np.arange(len(y)) % 4, y, -999), permutations=99)
    >>> [f.details for f in result.findings if f.kind == "point mass"]
    [{'value': -999.0}]
    """

    kind: str
    columns: tuple[str, ...]
    text: str
    size: float
    shares: tuple[float, float]
    pvalue: float
    details: dict[str, object]

    def __str__(self) -> str:
        return self.text


class Detection(NamedTuple):
    """A finding, with a mask of its rows and its test."""

    finding: Finding
    rows: np.ndarray
    change: Change

    @classmethod
    def of(
        cls, kind: str, columns: Sequence[str], text: str, change: Change, **details: object
    ) -> "Detection":
        pvalue = LEVEL * math.exp(-max(change.margin, 0))
        finding = Finding(kind, tuple(columns), text, change.size, change.shares, pvalue, details)
        return cls(finding, change.cells[change.of_row], change._replace(of_row=np.empty(0)))

    def changed(self, **fields: Any) -> "Detection":
        return self._replace(finding=dataclasses.replace(self.finding, **fields))


def percent(share: float, more_digits: int = 0) -> str:
    """A share with two digits at least, so that only none reads 0% and only all reads 100%."""
    nearest = min(share, 1 - share)
    if nearest < 1e-12:
        return f"{abs(share):.0%}"
    return f"{share:.{more_digits + max(1, 1 - math.floor(math.log10(100 * nearest) + 1e-3))}%}"


def against(shares: Sequence[float], names: Sequence[str]) -> str:
    """The shares of y and of x, with one more digit if they might otherwise read alike."""
    are_close = abs(shares[1] - shares[0]) < 0.003 < min(shares)
    of_x, of_y = (percent(share, int(are_close)) for share in shares)
    return f"{of_y} of {names[1]}, against {of_x} of {names[0]}"


def listed(items: Sequence[str]) -> str:
    if len(items) > LISTED + 1:
        items = [*items[:LISTED], f"{len(items) - LISTED:,} more"]
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def shortened(text: str, longest: int = 60) -> str:
    """The text, without its middle if it is too long."""
    tail = (longest - 1) // 3
    if len(text) <= longest:
        return text
    return text[: longest - 1 - tail].rstrip() + "…" + text[len(text) - tail :].lstrip()


def quoted(word: str) -> str:
    return repr(shortened(word))


def duration(seconds: float) -> tuple[float, str]:
    """A length of time in the unit that suits it, and that unit as it follows a number."""
    length = next((length for length in UNITS_OF_TIME if seconds > 1.5 * length), 1)
    return seconds / length, f" {UNITS_OF_TIME[length]}s"
