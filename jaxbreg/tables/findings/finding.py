"""A finding, and the words that all kinds share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.tables.findings.shares import Change

#: The chance of any finding between samples of one law is at most this.
LEVEL = 0.05
LISTED = 3


@dataclasses.dataclass(frozen=True)
class Finding:
    """One way in which two tables differ. It prints as its `text`.

    Attributes:
        kind: "missing", "appeared", "vanished", "share", "point mass", "range", "moved", "spread",
            "rescaled", "rounded", "relation" or "segment".
        columns: those that it is about.
        text: the finding in plain words.
        size: roughly the least share of a table's rows that would have to change to undo it.
        shares: of x and of y, for the rows that the text describes.
        pvalue: adjusted for everything that was tried.
        details: the other numbers and values of its kind, by name.

    >>> found = jb.compare(x, np.where(np.arange(len(y)) % 4, y, -999), permutations=99)
    >>> [f.details for f in found.findings if f.kind == "point mass"]
    [{'value': -999.0}]
    """

    kind: str
    columns: tuple[str, ...]
    text: str
    size: float
    shares: tuple[float, float]
    pvalue: float
    details: dict[str, Any]

    def __str__(self) -> str:
        return self.text


class Claim(NamedTuple):
    """A finding, a mask of the rows that it describes, and its surprise."""

    finding: Finding
    rows: np.ndarray
    surprise: float

    @classmethod
    def of(
        cls,
        kind: str,
        columns: Sequence[str],
        text: str,
        change: Change,
        of_row: np.ndarray,
        **details: Any,
    ) -> "Claim":
        pvalue = LEVEL * math.exp(-max(change.margin, 0))
        finding = Finding(kind, tuple(columns), text, change.size, change.shares, pvalue, details)
        return cls(finding, change.cells[of_row], change.surprise)

    def but(self, **changed: Any) -> "Claim":
        return self._replace(finding=dataclasses.replace(self.finding, **changed))


def percent(share: float, more: int = 0) -> str:
    """With two digits at least. Only none is 0%, and only all is 100%."""
    nearest = min(share, 1 - share)
    if nearest < 1e-12:
        return f"{abs(share):.0%}"
    return f"{share:.{more + max(1, 1 - math.floor(math.log10(100 * nearest) + 1e-3))}%}"


def against(shares: Sequence[float], names: Sequence[str]) -> str:
    """With enough digits to show their difference."""
    of_x, of_y = (
        percent(share, more=abs(shares[1] - shares[0]) < 0.003 < min(shares)) for share in shares
    )
    return f"{of_y} of {names[1]}, against {of_x} of {names[0]}"


def listed(items: Sequence[str]) -> str:
    shown = [*items[:LISTED], f"{len(items) - LISTED:,} more"] if items[LISTED + 1 :] else items
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def quoted(word: str) -> str:
    return repr(word if len(word) <= 60 else f"{word[:38]}…{word[-20:]}")


def plain(value: float | str) -> str:
    """Of a number, or of a date."""
    return value if isinstance(value, str) else repr(value).removesuffix(".0")
