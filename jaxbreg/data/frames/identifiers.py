"""Columns that name their rows, and so say nothing of a distribution. A doubtful one is kept."""

import re
from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.table import MOST_CATEGORIES, Column, Table

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid)$|^id[\W_]|^unnamed|^$)|[a-z]I[dD]$")
# Measurements have these names too: copy_number, NO, price index.
COUNTER_NAME = re.compile(r"(^|[\W_])(row|no\.?|nr|number|index|#)$", re.IGNORECASE)
FEWEST_ROWS = 20  # With fewer rows, the values alone are no evidence.
NEARLY_ALL = 0.9  # Free text has this share of distinct cells, and row numbers of consecutive ones.
MANY_LABELS = 1000  # Text with a name like id and more values is an identifier, even if they recur.
LONGEST_SERIES = 200  # So many consecutive numbers may be years, ages and the like.
UNLISTED = 3  # One list may lack so many values, which are too few to make row numbers differ.


def is_identifier(name: str, columns: Sequence[Column]) -> bool:
    """Whether a column is one, by its name and by its cells in each table."""
    columns = [column for column in columns if not column.missing.all()]
    if not columns or any(c.kind == "date" or not c.is_whole for c in columns):
        return False
    rows = np.array([np.count_nonzero(~column.missing) for column in columns])
    distinct = np.array([column.distinct for column in columns])
    named, hinted = bool(ID_NAME.search(name)), bool(COUNTER_NAME.search(name))
    # This must hold in every table, since a column overwritten with a constant is a difference.
    mostly_distinct = bool((distinct > rows / 2).all())
    if all(column.kind == "text" for column in columns):
        if rows.max() >= FEWEST_ROWS and (distinct >= NEARLY_ALL * rows).all():
            return True
        if named and distinct.min() > MANY_LABELS:
            return True
        return mostly_distinct and bool(named or hinted or distinct.sum() > MOST_CATEGORIES)
    if named:
        return mostly_distinct
    numbers = [column.present_in_full for column in columns]
    never_repeat = all(len(np.unique(cells)) == n for cells, n in zip(numbers, rows, strict=True))
    return never_repeat and _counts_rows(numbers, hinted)


def lists_values(name: str, tables: Sequence[Table]) -> bool:
    """Whether weighted tables have a row for each value of a column, as for each age or county.

    Such a column never repeats, and the tables share its values, but that is also true of two
    surveys' row numbers. It is taken for a list if each value has the same other cells in every
    table or, where it is short, if the tables hold nearly the same values.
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

    The other columns must tell the rows apart without them. If a second column never repeats
    either, that or the numbers may be what was counted, so the numbers then need a name like id.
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
    """The number of distinct rows in all the tables, given each column's part in each table."""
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
    counts_from_start = every[0] in (0, 1) and len(every) >= FEWEST_ROWS
    return bool(consecutive >= NEARLY_ALL and (counts_from_start or len(every) > LONGEST_SERIES))
