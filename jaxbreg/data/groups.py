"""The labels that say which rows depend on each other, as integer codes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbreg.core.sample import Sample, aligned
from jaxbreg.data.frames.table import TIMES, Column, Table, as_table, label_of
from jaxbreg.extras import require


def group_codes(
    given: Mapping[str, object], groups: Any, counted: list[np.ndarray]
) -> list[np.ndarray]:
    """A code from 0 to G − 1 for each counted row of each sample. Equal labels share a code.

    `groups` is the name of a column, or each sample's labels. None stands for independent rows.
    """
    by_name = np.isscalar(groups)
    if not by_name and not (isinstance(groups, list | tuple) and len(groups) == len(given)):
        raise ValueError(
            f"groups must be a pair, with a label for each row of {' and of '.join(given)}, or the "
            "name of a column of both data frames."
        )
    codes: dict[Hashable, int] = {}
    by_sample = []
    for side, ((name, sample), kept) in enumerate(zip(given.items(), counted, strict=True)):
        points = sample.given_points if isinstance(sample, Sample) else sample
        labels = _column(points, str(groups), name) if by_name else groups[side]
        if labels is None:
            keys: Sequence[Hashable] = [(name, row) for row in np.flatnonzero(kept).tolist()]
        else:
            keys = _keys(aligned(labels, points, "groups"), kept, name)
        by_sample.append(np.array([codes.setdefault(key, len(codes)) for key in keys]))
        if by_sample[-1].min() == by_sample[-1].max():
            raise ValueError(
                f"All the rows of {name} are in one group, so they count as one observation. It "
                "needs at least 2 groups."
            )
    return by_sample


def _column(points: Any, column: str, name: str) -> Any:
    if isinstance(points, Table):
        if column in points:
            return _texts(points[column])
    elif hasattr(points, "collect_schema") or hasattr(points, "columns"):
        frame = require("narwhals", "Reading data frames").from_native(points).lazy().collect()
        for series in frame.iter_columns():
            if str(series.name) == column:
                return series.to_native()
    raise ValueError(
        f"groups={column!r} names a column, but {name} has none of that name. For arrays, give "
        "groups=(labels of x, labels of y)."
    )


def _texts(column: Column) -> np.ndarray:
    text = column.as_text()
    return np.array([*text.levels, None], object)[text.codes]


def _keys(labels: Any, kept: np.ndarray, name: str) -> list[str]:
    """Labels as text, so that 1, 1.0 and "1" are one group, as they are one category."""
    if _are_times(labels) and (table := as_table(labels, name)):
        labels = _texts(table["value"])
    elif hasattr(labels, "to_pylist"):
        labels = labels.to_pylist()
    elif hasattr(labels, "to_list"):  # It keeps long integers that have a null among them.
        labels = labels.to_list()
    cells = np.asarray(labels, object)
    if cells.shape != kept.shape:
        raise ValueError(
            f"{name} needs one group label a row, shape {kept.shape}, not {cells.shape}."
        )
    rows, cells = np.flatnonzero(kept), cells[kept].tolist()
    texts = {cell: None if _is_missing(cell) else label_of(cell) for cell in set(cells)}
    if None in texts.values():
        row = next(row for row, cell in zip(rows, cells, strict=True) if texts[cell] is None)
        raise ValueError(
            f"{name} has no group label in row {row} (counting from 0). Give a row that depends on "
            "no other a label of its own."
        )
    return list(map(texts.get, cells))  # type: ignore[arg-type]


def _are_times(labels: Any) -> bool:
    """Python's own times have no nanoseconds, so these must not be listed as they are."""
    cells = np.asarray(labels)
    kinds = set(map(type, cells.flat)) if cells.dtype == object else {cells.dtype.type}
    return cells.ndim == 1 and any(issubclass(kind, TIMES) for kind in kinds)


def _is_missing(cell: object) -> bool:
    # Only NaN and NaT differ from themselves, and pandas' NA is neither equal nor unequal.
    return cell is None or not isinstance(same := cell == cell, bool | np.bool_) or not same
