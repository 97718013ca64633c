"""What a column of text means: numbers, dates, times, yes or no, or categories.

The tables of a comparison are read together, so that a cell means the same in each.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbreg.core.thinning import some_of
from jaxbreg.data.frames import dates
from jaxbreg.data.frames.table import CellError, Column, parsed_number

CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)"
SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£"}
# An amount is a figure with any sign, currency and unit. Its separators are settled later.
AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?P<before>{CURRENCY})? ?(?P<late_sign>-)?"
    r"(?P<figure>(?:\d[\d.,' ]*|[.,]\d+)(?<! )(?:[eE][-+]?\d+)?)(?!(?:st|nd|rd|th)$)"
    r" ?(?P<after>[%$€£¥₹]|[^\W\d_]{1,7}|°[CF]?)?(?P<last_sign>-)?(?(open)\))"
)
FIGURES = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}

MISSING = frozenset(
    {"", "na", "n/a", "nan", "nat", "null", "none", "#n/a", "<na>", "\\n"}
    | {"-", "--", "—", "?", "."}
)
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
SCREENED_ROWS = 2000
LOOKALIKES = str.maketrans("\u2212\u2013\u2019", "--'", "\u200b\ufeff")
POWER = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹])")  # NFKC would turn 10² into 102.


def match_amount(word: str) -> re.Match[str] | None:
    """Telephone numbers and network addresses only look like amounts."""
    match = AMOUNT.fullmatch(word)
    if match and match["figure"].count(".") != 3:
        return match if any(form.fullmatch(match["figure"]) for form in FIGURES.values()) else None
    return None


def unit(match: re.Match[str]) -> str:
    """An amount's unit, such as "kg", "$", "$k" or ""."""
    before, after = match["before"] or "", match["after"] or ""
    return SYMBOLS.get(before, before) + SYMBOLS.get(after, after).casefold().replace("chf", "CHF")


def shared_units(tables: Sequence[Collection[str]]) -> tuple[str, ...]:
    """The units of one column's numbers. 5, 5k and 5% are not one number, but 5 and $5 are."""
    by_table = list(map(Counter, tables))
    counts = sum(by_table, Counter[str]())
    # A label such as 1A is the only one with its letter, which is then no unit.
    ranked = sorted(
        (u for u in counts if counts[u] > 1 or not u.isalpha()), key=lambda u: (-counts[u], u)
    )
    named = next(filter(None, ranked), "")
    has_one_unit_each = all(len(units) <= 1 for units in by_table)
    is_currency = bool(re.fullmatch(CURRENCY, named)) and ranked[0] in ("", named)
    if has_one_unit_each or is_currency:
        return "", named
    return (ranked[0] if ranked else "",)


def possible_marks(matches: Collection[re.Match[str]]) -> list[str]:
    """The decimal marks under which every amount is a number."""
    return [
        mark
        for mark, form in FIGURES.items()
        if all(form.fullmatch(match["figure"]) for match in matches)
    ]


def read_amounts(
    matches: dict[str, re.Match[str]], given: str | None, usual: str | None
) -> dict[str, float]:
    """Each cell's number. The `given` decimal mark must hold, and the `usual` one settles doubt."""
    marks = possible_marks(matches.values())
    mark = given or (marks[0] if len(marks) == 1 else usual)
    plain, values = str.maketrans(dict.fromkeys(".,' ") | {mark or ".": "."}), {}
    for cell, match in matches.items():
        figure = match["figure"]
        if marks and not mark and ("." in figure or "," in figure):
            raise CellError(
                cell, "has a decimal mark or a thousands mark", "--decimal . or --decimal ,"
            )
        if not FIGURES[mark or "."].fullmatch(figure):
            raise CellError(
                cell, f"is not a number with the decimal mark {mark or '.'!r}", "--decimal"
            )
        negative = match[0][0] in "-(" or match["late_sign"] or match["last_sign"]
        number = parsed_number(figure.translate(plain))
        value = number / 100 if match["after"] == "%" else number
        values[cell] = -value if negative else value
    return values


PATTERNS: dict[str, Callable[[str], re.Match[str] | None]] = {
    "date": dates.DATE.fullmatch,
    "clock": dates.CLOCK.fullmatch,
    "amount": match_amount,
}


class Locale(NamedTuple):
    """How numbers and dates are written, as far as that is known."""

    decimal: str | None = None  # "." or ","
    order: str | None = None  # "dmy", "mdy" or "ymd"

    @classmethod
    def agreed(cls, locales: Iterable["Locale"]) -> "Locale":
        """The mark and the order that some of the locales have, and none contradicts."""
        shown = [set(part) - {None} for part in zip(*locales, strict=True)]
        return cls(*(part.pop() if len(part) == 1 else None for part in shown))

    def otherwise(self, other: "Locale") -> "Locale":
        return Locale(self.decimal or other.decimal, self.order or other.order)


class Format(NamedTuple):
    """How to read one column's text, in every table."""

    pattern: str = "text"  # or "truth", or a key of PATTERNS
    usual: Locale = Locale()  # This holds where the cells leave doubt.
    units: tuple[str, ...] = ("",)
    first_year: int | None = None  # Two digits stand for one of the 100 years from this.

    @classmethod
    def of(
        cls, texts: Sequence["Cells"], typed: Sequence[Column], order: str | None = None
    ) -> "Format":
        """The best format for the tables that hold a column as text, beside any `typed` ones."""
        typed = [column for column in typed if len(column.present)]
        if all(cells.are_truths for cells in texts):
            return cls("truth")
        formats = [cls(p) for p in PATTERNS if any(cells.may_hold(p) for cells in texts)]
        if cls("amount") in formats:
            units = shared_units([cells.units for cells in texts])
            formats[-1] = cls("amount", units=units)

        def rows(form: Format) -> int:
            return sum(cells.rows(cells.fitting(form)) for cells in texts)

        if not formats or not rows(best := max(formats, key=rows)):
            return cls()
        words = {word for cells in texts for word in cells.words.values()}
        values = {match[0] for cells in texts for match in cells.fitting(best).values()}
        # Text is categories unless the pattern fits most rows, or a quarter of the distinct cells.
        most_rows = rows(best) > sum(cells.rows(cells.words) for cells in texts) / 2
        if not (typed or most_rows or len(values) >= len(words) / 4):
            return cls()
        usual = Locale.agreed(cells.shown(best) for cells in texts)
        if best.pattern != "date":
            plain = not any(cells.has_comma(best) for cells in texts)
            return best._replace(usual=usual.otherwise(Locale("." if plain else None)))
        years = {date.year(order) for cells in texts for date in cells.dates.values()}
        for column in (column for column in typed if column.kind == "date"):
            ends = np.array([column.present.min(), column.present.max()]).astype("datetime64[s]")
            years |= set(np.datetime_as_string(ends, "Y"))
        return best._replace(usual=usual, first_year=dates.first_year(years))


class Cells:
    """The distinct cells of a column of text, and what each could be."""

    def __init__(self, column: Column, absent: Collection[str] = MISSING) -> None:
        self.column, self.absent = column, absent
        self._matches: dict[str, dict[str, re.Match[str]]] = {}

    @cached_property
    def words(self) -> dict[str, str]:
        """Each cell that is not missing, tidied."""
        tidy = ((cell, tidied(cell)) for cell in self.column.levels)
        return {cell: word for cell, word in tidy if word.casefold() not in self.absent}

    @cached_property
    def dates(self) -> dict[str, dates.WrittenDate]:
        return {cell: dates.WrittenDate.of(match) for cell, match in self.matches("date").items()}

    @cached_property
    def units(self) -> list[str]:
        """The unit of each amount."""
        return list(map(unit, self.matches("amount").values()))

    @property
    def are_truths(self) -> bool:
        words = (tidied(cell).casefold() for cell in self.column.levels)
        return all(word in TRUTHS or word in self.absent for word in words)

    def may_hold(self, pattern: str) -> bool:
        """A quick look, which spares matching a million names against every pattern."""
        levels = self.column.levels
        return any(
            PATTERNS[pattern](tidied(levels[k])) for k in some_of(len(levels), SCREENED_ROWS)
        )

    def matches(self, pattern: str) -> dict[str, re.Match[str]]:
        if pattern not in self._matches:
            tried = zip(self.words, map(PATTERNS[pattern], self.words.values()), strict=True)
            self._matches[pattern] = {cell: match for cell, match in tried if match}
        return self._matches[pattern]

    def fitting(self, form: Format) -> dict[str, re.Match[str]]:
        matches = self.matches(form.pattern)
        if form.pattern != "amount" or set(self.units).issubset(form.units):
            return matches
        return dict(itertools.compress(matches.items(), map(form.units.__contains__, self.units)))

    def rows(self, cells: Collection[str]) -> int:
        counts = zip(self.column.levels, self.column.counts.tolist(), strict=True)
        return sum(count for cell, count in counts if cell in cells)

    def has_comma(self, form: Format) -> bool:
        return form.pattern == "amount" and any("," in m[0] for m in self.fitting(form).values())

    def has_short_years(self, order: str | None) -> bool:
        return any(len(date.year(order)) <= 2 for date in self.dates.values())

    def shown(self, form: Format) -> Locale:
        """The decimal mark or the order of dates, if these cells allow only one."""
        if form.pattern == "date":
            return Locale(order=dates.shown_order(self.dates.values()))
        if form.pattern == "amount":
            marks = possible_marks(self.fitting(form).values())
            return Locale(marks[0] if len(marks) == 1 else None)
        return Locale()

    def read(self, form: Format, given: Locale | None = None) -> Column:
        """The column's values, under the `given` locale. A cell that does not fit stays a word."""
        given = given or Locale()
        values: Mapping[str, float] = {}
        if form.pattern == "date":
            values = dates.read_dates(self.dates, given.order, form.usual.order, form.first_year)
        elif form.pattern == "amount":
            values = read_amounts(self.fitting(form), given.decimal, form.usual.decimal)
        elif form.pattern == "clock":
            values = {cell: dates.clock_nanoseconds(m) for cell, m in self.fitting(form).items()}
        elif form.pattern == "truth":
            folded = ((cell, word.casefold()) for cell, word in self.words.items())
            values = {cell: TRUTHS[word] for cell, word in folded if word in TRUTHS}
        levels = self.column.levels
        rest = self.column.relabelled([None if c in values else self.words.get(c) for c in levels])
        if form.pattern == "text":
            return rest._replace(categorical=True)
        if form.pattern in ("date", "clock"):
            ticks = [int(values[cell]) if cell in values else None for cell in levels]
            read = Column.of_nanoseconds([*ticks, None], form.pattern == "date")
        else:
            numbers = np.array([*(values.get(cell, np.nan) for cell in levels), np.nan], object)
            read = Column.of_numbers(numbers)
        return read.take(self.column.codes)._replace(
            codes=rest.codes,
            levels=rest.levels,
            categorical=rest.categorical,
            style=form.pattern if form.pattern in ("clock", "truth") else "",
        )


def tidied(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", POWER.sub("^", cell)).translate(LOOKALIKES)
    if cell.startswith(("'=", "'+", "'-", "'@")):  # The apostrophe only guards a spreadsheet.
        cell = cell[1:]
    return cell.replace("\r\n", "\n").strip()
