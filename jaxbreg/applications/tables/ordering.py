"""The order in which a reader expects a column's values."""

import contextlib
import re
from typing import Any

import numpy as np

from jaxbreg.applications.tables.options import Reading
from jaxbreg.estimators.tables.cells import Cells, Format, Spelling
from jaxbreg.estimators.tables.dates import MONTH, MONTHS
from jaxbreg.estimators.tables.table import CellError, Column

WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
WORD, YEAR = re.compile(r"\d+|[^\W\d_]+"), re.compile(r"(19|20)\d\d")


def in_natural_order(column: Column, reading: Reading) -> list[int]:
    """The codes of its levels: numbers and dates by value, and then words.

    It raises a `CellError` for dates or numbers that can be read in two ways.
    """
    labels = column.levels
    # Two labels have no sequence to get wrong.
    with contextlib.suppress(*[CellError] * (len(labels) < 3)):
        cells = Cells(Column.of_text(labels))
        form = Format.of([cells], [], reading.dates)
        values = cells.read(form, Spelling(reading.decimal, reading.dates)).values
        words = [label for label, value in zip(labels, values, strict=True) if np.isnan(value)]
        # 2024-9 is no date, and must not be parted from 2024-10, which is.
        if not any(map(str.isdigit, "".join(words))):
            values = np.nan_to_num(values, nan=np.inf)
            return sorted(range(len(labels)), key=lambda k: (values[k], _words(labels[k])))
    return sorted(range(len(labels)), key=lambda k: _words(labels[k]))


def _words(label: str) -> tuple[Any, ...]:
    """Any year first, as in Q1 2024, and then each number, month, weekday or word."""
    words = WORD.findall(label.casefold())
    years = list(filter(YEAR.fullmatch, words))
    return [*map(_place, years[:1] + words)], label


def _place(word: str) -> tuple[int, Any]:
    if word.isdecimal():
        return 0, float(word)
    if re.fullmatch(MONTH, word):
        return 0, MONTHS.index(word[:3]) + 1
    return (0, WEEKDAYS.index(word[:3])) if re.fullmatch(WEEKDAY, word) else (1, word)
