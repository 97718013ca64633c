"""Columns that name their rows, and so say nothing of a distribution. In doubt, one counts."""

import re
from collections.abc import Sequence

import numpy as np

from jaxbreg.estimators.tables.table import MOST_CATEGORIES, Column

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid)$|^id[\W_]|^unnamed|^$)|[a-z]I[dD]$")
# Measurements have these names too: copy_number, NO, price index.
COUNTER_NAME = re.compile(r"(^|[\W_])(row|no\.?|nr|number|index|#)$", re.IGNORECASE)
FEWEST_ROWS = 20  # for the values alone to be evidence
MANY_LABELS = 1000
LONGEST_SERIES = 200  # of consecutive years, ages and the like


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
    never_repeat = all(len(np.unique(c.present)) == n for c, n in zip(columns, rows, strict=True))
    return never_repeat and _counts_rows([c.present for c in columns], hinted)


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
