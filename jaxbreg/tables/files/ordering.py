"""The order in which a reader expects a column's values."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxbreg.data.frames.cells import Cells, Format, Spelling
from jaxbreg.data.frames.dates import MONTH, MONTHS
from jaxbreg.data.frames.table import CellError, Column
from jaxbreg.tables.files.options import Reading

WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
WORD, YEAR = re.compile(r"\d+|[^\W\d_]+"), re.compile(r"(19|20)\d\d")


def in_natural_order(column: Column, reading: Reading) -> list[int]:
    """The codes of its levels: numbers and dates by value, and then words.

    It raises a `CellError` for dates or numbers that can be read in two ways.
    """
    labels = column.levels
    words_of = partial(_words, calendar=_calendar(labels))
    # Two labels have no sequence to get wrong.
    with contextlib.suppress(*[CellError] * (len(labels) < 3)):
        cells = Cells(Column.of_text(labels))
        form = Format.of([cells], [], reading.dates)
        values = cells.read(form, Spelling(reading.decimal, reading.dates)).values
        words = [label for label, value in zip(labels, values, strict=True) if np.isnan(value)]
        # 2024-9 is no date, and must not be parted from 2024-10, which is.
        if not any(map(str.isdigit, "".join(words))):
            values = np.nan_to_num(values, nan=np.inf)
            return sorted(range(len(labels)), key=lambda k: (values[k], words_of(labels[k])))
    return sorted(range(len(labels)), key=lambda k: words_of(labels[k]))


def _calendar(labels: Sequence[str]) -> dict[str, int]:
    """The places of months and weekdays, if most labels have one. Else MAR may be Morocco."""
    words = [WORD.findall(label.casefold()) for label in labels]
    places: dict[str, int] = {}
    for pattern, names in (MONTH, MONTHS), (WEEKDAY, WEEKDAYS):
        found = [[word for word in own if re.fullmatch(pattern, word)] for own in words]
        if sum(map(bool, found)) > len(labels) / 2:
            places |= {word: names.index(word[:3]) + 1 for own in found for word in own}
    return places


def _words(label: str, calendar: dict[str, int]) -> tuple[Any, ...]:
    """Any year first, as in Q1 2024, and then each number, month, weekday or word."""
    words = WORD.findall(label.casefold())
    words = list(filter(YEAR.fullmatch, words))[:1] + words
    numbers = (int(word) if word.isdecimal() else calendar.get(word) for word in words)
    return [(1, w) if n is None else (0, n) for w, n in zip(words, numbers, strict=True)], label
