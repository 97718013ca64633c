"""Columns that name their rows, and so say nothing of a distribution. In doubt, one counts."""

import re
from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.table import MOST_CATEGORIES, Column, Table

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid)$|^id[\W_]|^unnamed|^$)|[a-z]I[dD]$")
# Measurements have these names too: copy_number, NO, price index.
COUNTER_NAME = re.compile(r"(^|[\W_])(row|no\.?|nr|number|index|#)$", re.IGNORECASE)
FEWEST_ROWS = 20  # for the values alone to be evidence
MANY_LABELS = 1000
LONGEST_SERIES = 200  # of consecutive years, ages and the like
UNLISTED = 3  # values that one list may lack, which are too few to make row numbers differ


def is_identifier(name: str, columns: Sequence[Column]) -> bool:
    """From its name, and its cells in each table."""
    columns = [column for column in columns if not column.missing.all()]
    if not columns or any(c.kind == "date" or not c.is_whole for c in columns):
        return False
    rows = np.array([np.count_nonzero(~column.missing) for column in columns])
    distinct = np.array([column.distinct for column in columns])
    named, hinted = bool(ID_NAME.search(name)), bool(COUNTER_NAME.search(name))
    # In every table: a column that one has overwritten with a constant is a difference.
    mostly_distinct = bool((distinct > rows / 2).all())
    if all(column.kind == "text" for column in columns):
        unique = rows.max() >= FEWEST_ROWS and (distinct >= 0.9 * rows).all()
        too_many = distinct.sum() > MOST_CATEGORIES
        return bool(
            (mostly_distinct and (named or hinted or too_many))
            or unique
            or (named and distinct.min() > MANY_LABELS)
        )
    if named:
        return mostly_distinct
    numbers = [column.present_in_full for column in columns]
    never_repeat = all(len(np.unique(cells)) == n for cells, n in zip(numbers, rows, strict=True))
    return never_repeat and _counts_rows(numbers, hinted)


def lists_values(name: str, tables: Sequence[Table]) -> bool:
    """Whether weighted tables have a row for each value of a column, as for each age or county.

    Such a column never repeats either, but the tables list the same values. So do two surveys'
    row numbers, as far as the shorter goes. A list therefore has the same other cells beside each
    value in every table or, if it is short, may instead be the same list.
    """
    column = [table[name] for table in tables]
    others = [[table[other] for table in tables] for other in tables[0] if other != name]
    values = _distinct_rows([column])
    shortest, *longer = sorted(_distinct_rows([[part]]) for part in column)
    mostly_shared = not longer or values < sum(longer) + shortest / 2
    if _is_named(name) or not mostly_shared:
        return False
    is_consistent = _distinct_rows([column, *others]) == values
    if values <= LONGEST_SERIES:
        return is_consistent or values <= shortest + UNLISTED
    return is_consistent and _distinct_rows(others) <= values / 2


def row_numbers(table: Table, by: Sequence[Column]) -> list[str]:
    """The columns that only number the rows of a table of counts, whose raw rows have none.

    The other columns must tell the rows apart. If one does so alone, either may be what was
    counted, so the numbers then need a telling name.
    """
    unique = [name for name, column in table.items() if column.distinct == table.rows]
    numbers = [n for n in unique if ID_NAME.search(n) or (np.diff(table[n].values) == 1).all()]

    def told_apart_without(names: list[str]) -> bool:
        others = [[column] for name, column in table.items() if name not in names]
        return bool(others) and _distinct_rows(others + [[column] for column in by]) == table.rows

    return [name for name in numbers if told_apart_without(numbers if _is_named(name) else unique)]


def _is_named(name: str) -> bool:
    return bool(ID_NAME.search(name) or COUNTER_NAME.search(name))


def _distinct_rows(columns: Sequence[Sequence[Column]]) -> int:
    """In the tables together, given each column's part in each table."""
    keys = np.zeros(1, int)
    for parts in columns:
        for cells in _numbers(parts), _word_codes(parts):
            distinct, codes = np.unique(cells, return_inverse=True)
            keys = np.unique(keys * len(distinct) + codes, return_inverse=True)[1]
    return int(keys.max(initial=0)) + 1


def _numbers(parts: Sequence[Column]) -> np.ndarray:
    return np.concatenate([part.values if part.exact is None else part.exact for part in parts])


def _word_codes(parts: Sequence[Column]) -> np.ndarray:
    """Equal words have equal codes in every part, and any other cell has -1."""
    shared: dict[str, int] = {}
    codes = [[shared.setdefault(word, len(shared)) for word in part.levels] for part in parts]
    return np.concatenate([np.r_[c, -1][part.codes] for c, part in zip(codes, parts, strict=True)])


def _counts_rows(tables: list[np.ndarray], hinted: bool) -> bool:
    """Whether numbers that never repeat are consecutive, in each table or in all together."""
    every = np.unique(np.concatenate(tables))
    if len(every) < 2:
        return False
    consecutive = np.mean(np.diff(every) == 1)
    if hinted and consecutive >= 0.5:
        return bool(len(every) >= FEWEST_ROWS or consecutive == 1)
    starts = every[0] in (0, 1) and len(every) >= FEWEST_ROWS
    return bool(consecutive >= 0.9 and (starts or len(every) > LONGEST_SERIES))
