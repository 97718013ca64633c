"""What a column of text cells means: numbers, dates, yes or no, or categories."""

import contextlib
import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.tables.table import Column, seconds
from jaxbreg.extras import require

MISSING = {
    "",
    "na",
    "n/a",
    "nan",
    "nat",
    "null",
    "none",
    "#n/a",
    "<na>",
    "\\n",
    "-",
    "--",
    "–",
    "—",
    "?",
    ".",
}
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NOT_PLAIN = re.compile(r"[^-+.\deE]")
CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)"
# A figure, with its sign, any currency and any unit. Its separators are settled later.
AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?P<before>{CURRENCY})? ?(?P<late_sign>-)?"
    r"(?P<figure>(?:\d[\d.,' ]*|[.,]\d+)(?<! )(?:[eE][-+]?\d+)?)"
    r" ?(?P<after>[%$€£¥₹]|[^\W\d_]{1,7}|°[CF]?)?(?P<last_sign>-)?(?(open)\))"
)
FIGURES = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
DAY = r"\d\d?(?:st|nd|rd|th)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    r"(?:[a-z]{3,9},? )?(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-[01]\d$|[01]?\d/\d{4}$"
    r"|(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>\d{4}|\d\d)"
    rf"|(?:{DAY}[-./ ]*{MONTH}|{MONTH}(?:[-/ ]{DAY})?)[-/, ]+(?:\d{{4}}|\d\d))"
    r"(?:[t, ]+\d.*)?",
    re.IGNORECASE,
)


class CellError(ValueError):
    """A column's problem, and the cell that shows it."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(problem)
        self.cell = cell


class Spelling(NamedTuple):
    """What the user has said of the cells, or other columns have shown."""

    decimal: str | None = None  # "." or ","
    dates: str | None = None  # "dmy" or "mdy"


def interpret(
    cells: Sequence[str], missing: Collection[str], as_text: bool, given: Spelling
) -> "Plain | Cells":
    absent = MISSING | {word.casefold() for word in missing}
    plain = None if as_text or given.decimal == "," else Plain.of(cells, absent)
    return plain or Cells(cells, absent, as_text)


class Plain(NamedTuple):
    """Numbers as a program writes them, with no doubt about their points. Most columns are."""

    values: np.ndarray
    has_point: bool
    has_comma: bool = False

    @classmethod
    def of(cls, cells: Sequence[str], absent: Collection[str]) -> "Plain | None":
        words = cells
        if NOT_PLAIN.search(joined := "".join(cells)) or any(map(AMOUNT.fullmatch, absent)):
            words = ["" if cell.casefold() in absent else cell for cell in cells]
            if NOT_PLAIN.search(joined := "".join(words).replace("inf", "")):
                return None
        if "." in joined and all(FIGURES[","].fullmatch(word.lstrip("+-")) for word in words):
            return None
        try:
            return cls(np.array([word or "nan" for word in words], float), "." in joined)
        except ValueError:
            return None

    def shown(self) -> Spelling:
        return Spelling("." if self.has_point else None)

    def read(self, given: Spelling, usual: Spelling) -> Column:
        return Column("number", self.values)


class Cells:
    """Any other column's distinct cells, and what each could be."""

    def __init__(self, cells: Sequence[str], absent: Collection[str], as_text: bool) -> None:
        self.cells, counts = cells, Counter(cells)
        tidy = {cell: tidied(cell) for cell in counts}
        self.words = {cell: word for cell, word in tidy.items() if word.casefold() not in absent}
        self.kind, self.matches = "text", dict[str, re.Match[str]]()
        if as_text:
            return
        if all(word.casefold() in TRUTHS for word in self.words.values()):
            self.kind = "truth"
            return
        rows = sum(map(counts.__getitem__, self.words))
        for kind, pattern in ("date", DATE), ("clock", CLOCK), ("number", AMOUNT):
            matches = {
                c: m
                for c, word in self.words.items()
                if (m := pattern.fullmatch(word)) and _is_plausible(m)
            }
            # Many figures with several units are measurements, not labels like 1st and 2nd.
            is_amount = kind == "number" and len(matches) > max(20, len(self.words) / 2)
            matches = _with_one_unit(matches, counts) if kind == "number" else matches
            if is_amount or sum(map(counts.__getitem__, matches)) > rows / 2:
                self.kind, self.matches = kind, matches
                return

    @cached_property
    def figures(self) -> dict[str, str]:
        return {c: match["figure"] for c, match in self.matches.items() if self.kind == "number"}

    @property
    def has_comma(self) -> bool:
        return any("," in figure for figure in self.figures.values())

    def shown(self) -> Spelling:
        """What only one reading of these cells allows."""
        marks, orders = self._marks, self._orders()
        return Spelling(
            marks[0] if len(marks) == 1 else None, orders[0] if len(orders) == 1 else None
        )

    def read(self, given: Spelling, usual: Spelling) -> Column:
        """`given` must hold. `usual` decides only what these cells leave open."""
        if self.kind == "text":
            return Column.of_text(map(self.words.get, self.cells))
        if self.kind == "truth":
            values = {cell: TRUTHS[word.casefold()] for cell, word in self.words.items()}
        else:
            for cell in (cell for cell in self.words if cell not in self.matches):
                raise CellError(
                    cell,
                    f"is not a {self.kind.replace('clock', 'time')} like the rest of the column. "
                    "Correct it, or use --missing TEXT, --categories COLUMN or --ignore COLUMN.",
                )
            values = {"date": self._dates, "clock": self._clocks, "number": self._numbers}[
                self.kind
            ](given, usual)
        found = np.array([values.get(cell, np.nan) for cell in self.cells], float)
        return Column("date" if self.kind == "date" else "number", found)

    @cached_property
    def _marks(self) -> list[str]:
        figures = self.figures.values()
        return [mark for mark, form in FIGURES.items() if all(map(form.fullmatch, figures))]

    def _orders(self) -> list[str]:
        if self.kind != "date":
            return []
        pairs = [(int(m["first"]), int(m["second"])) for m in self.matches.values() if m["mark"]]
        return [
            order for order, month in (("dmy", 1), ("mdy", 0)) if all(p[month] <= 12 for p in pairs)
        ]

    def _numbers(self, given: Spelling, usual: Spelling) -> dict[str, float]:
        figures = self.figures
        marked = [cell for cell, figure in figures.items() if "." in figure or "," in figure]
        mark = given.decimal or self.shown().decimal or usual.decimal
        if marked and not mark and self._marks:
            raise CellError(
                marked[0], "has a decimal mark or a thousands mark. Use --decimal . or --decimal ,"
            )
        mark = mark or "."
        for cell in (
            cell for cell, figure in figures.items() if not FIGURES[mark].fullmatch(figure)
        ):
            raise CellError(
                cell,
                f"is not a number with the decimal mark {mark!r}. Correct it, or use --decimal.",
            )
        plain, values = str.maketrans(dict.fromkeys(".,' ") | {mark: "."}), {}
        for cell, figure in figures.items():
            parts = self.matches[cell].groupdict()
            negative = (
                self.words[cell][0] in "-(" or parts.get("late_sign") or parts.get("last_sign")
            )
            value = float(figure.translate(plain)) / (100 if parts.get("after") == "%" else 1)
            values[cell] = -value if negative else value
        return values

    def _clocks(self, given: Spelling, usual: Spelling) -> dict[str, float]:
        return {
            cell: sum(
                float(part) * unit
                for part, unit in zip(match.groups("0"), (86_400, 3600, 60, 1), strict=True)
            )
            for cell, match in self.matches.items()
        }

    def _dates(self, given: Spelling, usual: Spelling) -> dict[str, float]:
        numeric = [(cell, m) for cell, m in self.matches.items() if m["mark"]]
        for cell in (
            c for c, m in numeric if m["mark"] == "-" and len(m["year"]) == 2 and not given.dates
        ):
            raise CellError(
                cell, "may start with the day, month or year. Use --dates dmy, mdy or ymd."
            )
        dotted = "dmy" if all(match["mark"] == "." for _, match in numeric) else None
        order = given.dates or self.shown().dates or dotted or usual.dates
        if order is None:
            for cell in (cell for cell, m in numeric if int(m["first"]) != int(m["second"])):
                raise CellError(
                    cell, "may have the day or the month first. Use --dates dmy or --dates mdy."
                )
        month = "first" if order == "mdy" else "second"
        for cell in (cell for cell, match in numeric if int(match[month]) > 12):
            raise CellError(cell, f"is not a date in the order {order}.")
        parse = require("dateutil.parser", "Reading dates", "python-dateutil").parse
        return {c: _moment(c, m, order, parse) for c, m in self.matches.items()}


def _moment(
    cell: str, match: re.Match[str], order: str | None, parse: Callable[..., datetime.datetime]
) -> float:
    with contextlib.suppress(ValueError):
        return seconds(datetime.datetime.fromisoformat(match[0]))
    # dateutil takes the 24 of Mar-24 for a day, and UTC+2 for two hours behind.
    text = re.sub(rf"(?i)^(?={MONTH}[-/ ]\d\d$)", "1-", re.sub(r"(UTC|GMT)(?=[-+])", "", match[0]))
    first = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"} if match["mark"] else {}
    try:
        return seconds(parse(text, default=datetime.datetime(2000, 1, 1), tzinfos=_offset, **first))
    except (ValueError, OverflowError):
        raise CellError(
            cell, "is not a date, or has a zone with no offset. Correct it, or use --missing TEXT."
        ) from None


def _offset(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:
        raise ValueError(zone)
    return offset


def _is_plausible(match: re.Match[str]) -> bool:
    """Telephone numbers, versions and network addresses only look like numbers and dates."""
    if match.re is DATE:
        return match["mark"] != "." or len(match["first"] + match["second"] + match["year"]) >= 6
    if match.re is AMOUNT:
        figure = match["figure"]
        return figure.count(".") != 3 and any(form.fullmatch(figure) for form in FIGURES.values())
    return True


def _with_one_unit(
    matches: dict[str, re.Match[str]], counts: Counter[str]
) -> dict[str, re.Match[str]]:
    """Those with the commonest unit. 5, 5k and 5% are not one number, but 5 and $5 are."""
    units, signs = Counter[str | None](), Counter[str | None]()

    def parts(match: re.Match[str]) -> tuple[str | None, str | None]:
        is_money = re.fullmatch(CURRENCY, match["after"] or "")
        return (None, match["after"]) if is_money else (match["after"], match["before"])

    found = {cell: parts(m) if m["after"] else (None, m["before"]) for cell, m in matches.items()}
    for cell, (unit, sign) in found.items():
        units[unit] += counts[cell]
        signs[sign] += counts[cell] * bool(sign)
    usual = [max(tally, key=tally.__getitem__, default=None) for tally in (units, signs)]
    return {
        c: matches[c]
        for c, (unit, sign) in found.items()
        if unit == usual[0] and sign in (None, usual[1])
    }


def tidied(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES)
    return cell.strip()


_LOOKALIKES = str.maketrans("\u2212\u2019", "-'", "\u200b\ufeff")
