"""Rows that depend on each other: their labels as codes, and category codes that count them once.

Without labels, a check looks for neighbours that are alike, as a subject's visits or a series are.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbreg.core.sample import Sample, aligned
from jaxbreg.core.thinning import random_stream
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.frames.encoding import Encoding, category_codes
from jaxbreg.data.frames.table import TIMES, Column, Table, as_table, label_of
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import largest_by_chance, standardised_ranks
from jaxbreg.data.rows import Data
from jaxbreg.extras import require

# The check needs the first number of rows, and reads at most the second from the sample's middle.
FEWEST_ROWS, MOST_ROWS = 40, 2000
STRETCHES = 9  # It takes a median over so many stretches of those rows.
# A sort or a trend makes rows that are this share of the sample apart as alike as neighbours.
DISTANT = 1 / 25
# Neighbours' mean squared difference must be less than that of other rows by this share of it, by
# this many standard errors, and by this share of the column's variance.
ALIKE, STANDARD_ERRORS, LEAST_VARIANCE = 0.25, 3.5, 0.05
SORTED_STEPS = 0.9  # In a sort key, this share of the steps go one way.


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


def recode(x: Data, y: Data, encoding: Encoding) -> Encoding:
    """Category codes that count copies, or a group's rows, once. The points are changed in place.

    Codes are in order of frequency. If one sample's rows repeat more, its rare categories would all
    come first, and the code alone would tell the samples apart.
    """
    if not any(field.kind == "text" for field in encoding.fields):
        return encoding
    raw = x.expanded(), y.expanded()
    pool = Pool(*merge_copies(*raw))
    is_merged = len(pool.points) < sum(len(sample.points) for sample in raw)
    if not is_merged and pool.groups is None and pool.origins is None:
        return encoding
    fields = list(encoding.fields)
    for k, (field, (j, *_)) in enumerate(zip(fields, encoding.places.values(), strict=True)):
        if field.kind != "text":
            continue
        old = np.array([*field.codes.values(), field.fill])  # ascending
        levels = np.searchsorted(old, pool.points[:, j])
        *counts, missing = pool.observations_in(levels, len(old))
        codes, fill = category_codes(dict(zip(field.codes, counts, strict=True)), missing)
        new = np.array([*map(codes.get, field.codes), fill])
        for sample in x, y:
            sample.points[:, j] = new[np.searchsorted(old, sample.points[:, j])]
        fields[k] = dataclasses.replace(field, codes=codes, fill=fill)
    return dataclasses.replace(encoding, fields=fields)


def dependence_note(x: Data, y: Data) -> str:
    """What to tell a user who gave no groups, if neighbouring rows are much alike; or ""."""
    if x.groups is not None:
        return ""
    pairs = {"x": (x, y), "y": (y, x)}
    if not (names := [name for name, both in pairs.items() if _has_alike_neighbours(*both)]):
        return ""
    return (
        f"Neighbouring rows of {' and of '.join(names)} are much alike. If they depend on each "
        "other, as a subject's visits or a time series do, chance differences will look real: "
        "label the subjects, or long stretches of time, with groups=."
    )


def _has_alike_neighbours(sample: Data, other: Data) -> bool:
    if sample.are_counts:
        return False
    stretch = np.zeros(len(sample.points), bool)
    stretch[max(len(stretch) - MOST_ROWS, 0) // 2 :][:MOST_ROWS] = True
    rng = random_stream()
    other = other.thinned(MOST_ROWS, rng)[1]
    points = merge_copies(sample.only(stretch), other)[0].points
    if len(points) < FEWEST_ROWS:
        return False
    z, lag = standardised_ranks(points), max(round(DISTANT * len(points)), 2)
    near = _half_squares(z[1:], z[:-1])
    # The median over stretches ignores a few jumps between sorted classes.
    excess = (np.square(z[lag:] - z[:-lag]) - np.square(z[lag:] - z[lag - 1 : -1])) / 2
    far = near + np.median([part.mean(0) for part in np.array_split(excess, STRETCHES)], 0)
    # A column that is nearly constant has few rows that count.
    errors = np.sqrt(np.square(z * z).mean(0) / len(z))
    least = np.maximum(ALIKE, largest_by_chance(z.shape[1], STANDARD_ERRORS) * errors)

    def are_alike(near: np.ndarray, others: np.ndarray) -> np.ndarray:
        return others - near > np.maximum(least * others, LEAST_VARIANCE)

    if (alike := are_alike(near, far)).any() and (keys := _sort_keys(points, sample.categorical)):
        # If the sort makes them alike, the other sample's rows with the same keys are alike too.
        matches = _matches(points[:, keys], other.points[:, keys], rng)
        # The lag is the distance at which those matches lie.
        lag = min(math.ceil(1.5 * len(z) / len(other.points)), lag)
        near = _half_squares(z[lag:], z[:-lag])
        alike &= are_alike(near, _half_squares(z, standardised_ranks(other.points)[matches]))
        alike[keys] = False
    return bool(alike.any())


def _half_squares(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.square(first - second).mean(0) / 2


def _sort_keys(points: np.ndarray, categorical: tuple[bool, ...]) -> list[int]:
    """The columns that the rows are sorted by, each within the ties of those before it."""
    steps = np.sign(np.diff(points / 2, axis=0))
    keys: list[int] = []
    tied = np.ones(len(steps), bool)
    while len(keys) < points.shape[1]:
        changes = np.abs(steps[tied]).sum(0)
        is_sorted = np.abs(steps[tied].sum(0)) >= (2 * SORTED_STEPS - 1) * changes
        runs = np.append(0, np.cumsum(~tied))
        for j in np.flatnonzero(categorical):  # Sorted categories each fill one stretch.
            is_sorted[j] = len(np.unique(runs + 1j * points[:, j])) == runs[-1] + 1 + changes[j]
        if not (is_sorted := is_sorted & (changes > 0)).any():
            break
        keys.append(int(np.where(is_sorted, changes, np.inf).argmin()))
        tied &= steps[:, keys[-1]] == 0
    return keys


def _matches(keys: np.ndarray, others: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row of keys, a row of the others that would be next to it if sorted together."""
    both = np.r_[others, keys]
    order = np.lexsort([rng.random(len(both)), *both.T[::-1]])
    is_other = order < len(others)
    before = np.maximum(is_other.cumsum() - 1, 0)
    return order[is_other][before[np.argsort(order)[len(others) :]]]
