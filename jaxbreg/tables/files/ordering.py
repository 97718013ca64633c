"""The order in which a reader expects a column's values."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.cells import Cells, Format, Locale
from jaxbreg.data.frames.dates import MONTH, MONTHS
from jaxbreg.data.frames.table import CellError, Column
from jaxbreg.tables.files.source import Reading

WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
WORD, FULL_YEAR = re.compile(r"\d+|[^\W\d_]+"), re.compile(r"(19|20)\d\d")


def in_natural_order(column: Column, reading: Reading) -> list[int]:
    """The codes of its levels: numbers and dates by value, and then words.

    It raises a `CellError` for dates or numbers that can be read in two ways.
    """
    labels, calendar = column.levels, _calendar(column.levels)
    by_words = sorted(range(len(labels)), key=lambda code: _words(labels[code], calendar))
    cells = Cells(Column.of_text(labels))
    form = Format.of([cells], [], reading.dates)
    try:
        values = cells.read(form, Locale(reading.decimal, reading.dates)).values
    except CellError:
        if len(labels) > 2:
            raise
        return by_words  # Two labels have no sequence to get wrong.
    words = "".join(itertools.compress(labels, np.isnan(values)))
    if any(map(str.isdigit, words)):  # 2024-9 is no date, but belongs beside 2024-10, which is.
        return by_words
    return sorted(by_words, key=np.nan_to_num(values, nan=np.inf).item)


def _calendar(labels: Sequence[str]) -> dict[str, int]:
    """The places of months and weekdays, if most labels have one. Else MAR may be Morocco."""
    words = [WORD.findall(label.casefold()) for label in labels]
    places: dict[str, int] = {}
    for pattern, names in (MONTH, MONTHS), (WEEKDAY, WEEKDAYS):
        matches = [[word for word in some if re.fullmatch(pattern, word)] for some in words]
        if sum(map(bool, matches)) > len(labels) / 2:
            places |= {word: names.index(word[:3]) + 1 for some in matches for word in some}
    return places


def _words(label: str, calendar: dict[str, int]) -> tuple[list[tuple[int, object]], str]:
    """A key to sort by: any year, as in Q1 2024, and then each number, month, weekday or word."""
    words = WORD.findall(label.casefold())
    words = list(filter(FULL_YEAR.fullmatch, words))[:1] + words
    numbers = (int(word) if word.isdecimal() else calendar.get(word) for word in words)
    return [(1, w) if n is None else (0, n) for w, n in zip(words, numbers, strict=True)], label
