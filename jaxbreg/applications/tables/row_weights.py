"""The column that `--weights` names: its values, and whether they are counts."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.messages import listed, note
from jaxbreg.applications.tables.options import Reading, key
from jaxbreg.applications.tables.reading import Source
from jaxbreg.estimators.copies import row_keys
from jaxbreg.estimators.data import effective_size
from jaxbreg.estimators.tables.identifiers import ID_NAME, is_identifier
from jaxbreg.estimators.tables.table import Column, Table

COUNT_NAME = re.compile(r"n|(.* )?(counts?|freq|frequency)")
FULL_GRID = 0.75  # the share of all combinations of values that a full table of counts lists
FILLED_STEPS = 0.5  # the share of a histogram's gaps that are one bin wide
# A sparse table of counts has at least this share of ones. With fine values it has the second.
SOME_ONES, MOSTLY_ONES = 0.1, 0.5
SMALL_COUNT, MOSTLY_SMALL = 5, 0.9
CHANCE_PAIRS = 5  # of equal rows. If chance would give this many, having none is by design.


class RowWeights(NamedTuple):
    values: np.ndarray
    are_counts: bool

    @property
    def kind(self) -> str:
        return "counts" if self.are_counts else "sampling"

    @property
    def size(self) -> float:
        """The observations, or how many equally weighted rows they are worth."""
        if self.are_counts or not self.values.any():
            return float(self.values.sum())
        return effective_size(self.values / self.values.max())


def row_weights(
    sources: Sequence[Source], names: Sequence[str | None], reading: Reading
) -> list[RowWeights | None]:
    """Of each file, from the column of that name if it has one."""
    files = {k: (sources[k], name) for k, name in enumerate(names) if name is not None}
    values = {k: _checked(source, name, reading) for k, (source, name) in files.items()}
    whole = [k for k, own in values.items() if not (own % 1).any()]
    are_counts = reading.weights_are == "counts"
    # A short file's rows may all differ by chance, so the longest speaks for the others.
    if not reading.weights_are and (doubtful := [k for k in whole if values[k].max() > 1]):
        source, name = files[max(doubtful, key=lambda k: len(values[k]))]
        are_counts = bool(COUNT_NAME.fullmatch(key(name))) or (
            reading.groups is None and _look_like_counts(source, name)
        )
    return [
        RowWeights(values[k], are_counts and k in whole) if k in values else None
        for k in range(len(sources))
    ]


def _checked(source: Source, name: str, reading: Reading) -> np.ndarray:
    column = source.table[name]
    values = column.values if column.kind == "number" else np.full(len(column.values), np.nan)
    is_valid, rule = (values >= 0) & (values < np.inf), "a weight must be a number"
    if reading.weights_are == "counts":
        is_valid, rule = is_valid & (values == values.round()), "a count must be a whole number"
    for row in np.flatnonzero(~is_valid)[:1].tolist():
        cell = _shown(column.cell(row))
        raise InputError(f"{source.locate(name, row)}: it is {cell}, and {rule}, 0 or more.")
    return values


def note_weights(files: dict[str, RowWeights | None], reading: Reading) -> None:
    """How each file's were read, unless the user said."""
    name, kinds = reading.weights, dict[str, list[str]]()
    for file, weights in files.items():
        kinds.setdefault(weights.kind if weights else "absent", []).append(file)
    if "counts" in kinds and reading.groups is not None:
        raise InputError(
            f"{listed(kinds['counts'])}: {name!r} holds counts of independent observations, which "
            "cannot have --groups. If each row is one observation, use --weights-are sampling."
        )
    notes = {"absent": f"no column {name!r}, so the rows weigh the same"}
    if not reading.weights_are:
        notes |= {
            "counts": f"read {name!r} as counts: a row is that many observations. For survey "
            "weights, use --weights-are sampling.",
            "sampling": f"read {name!r} as sampling weights: a row is one observation. For "
            "counts, use --weights-are counts.",
        }
    for kind in filter(notes.__contains__, kinds):
        note(f"{listed(kinds[kind])}: {notes[kind]}")


def row_numbers(table: Table, by: Sequence[Column]) -> list[str]:
    """The columns that only number the rows of a table of counts, whose raw rows have none."""
    numbers = [
        name
        for name, c in table.items()
        if c.distinct == table.rows
        and (ID_NAME.search(name) or c.kind == "number" and (np.diff(c.values) == 1).all())
    ]
    others = [column for name, column in table.items() if name not in numbers]
    return numbers if numbers and others and not _repeat([*others, *by]) else []


def _shown(cell: str | float | None) -> str:
    return "missing" if cell is None else f"{cell:.10g}" if isinstance(cell, float) else repr(cell)


def _look_like_counts(source: Source, name: str) -> bool:
    """Whether whole numbers are counts. Taking survey weights for them invents observations.

    A table of counts lists each combination of values once. A survey's rows repeat, unless its
    values are so fine that no one would count them.
    """
    counts = source.table[name].values
    rows, seen = len(counts), counts[counts > 0]
    columns = {own: column for own, column in source.table.items() if own != name}
    if _repeat(cells := _cells(columns)):  # columns that are not compared may part them
        cells = _cells(columns | dict(_unread(source)))
    if _repeat(cells):
        return False
    if np.mean(seen == 1) >= MOSTLY_ONES and np.mean(seen <= SMALL_COUNT) >= MOSTLY_SMALL:
        return True
    if any(_distinct(c) == rows and not _could_be_bins(c) for c in columns.values()):
        return False
    sizes = [np.unique(_codes(own), return_counts=True)[1] for own in cells]
    if max(map(len, sizes)) == rows or math.prod(map(len, sizes)) <= rows / FULL_GRID:
        return True
    pairs = rows * (rows - 1) / 2
    if pairs * math.prod(own @ (own - 1) / 2 / pairs for own in sizes) < CHANCE_PAIRS:
        return False
    shares = np.unique(seen, return_counts=True)[1] / len(seen)
    if seen.min() == 1 and shares[0] >= max(SOME_ONES, shares.max()):
        return True
    raise InputError(
        f"{source.name}: the whole numbers in {name!r} may be counts or survey weights. "
        "Use --weights-are counts or --weights-are sampling."
    )


def _cells(columns: dict[str, Column]) -> list[Column]:
    """The columns that may define a table's cells. One that names the rows parts them anyhow."""
    shared = [
        column
        for name, column in columns.items()
        if 1 < _distinct(column) < len(column.values) and not is_identifier(name, [column])
    ]
    return shared or [c for c in columns.values() if _distinct(c) > 1]


def _distinct(column: Column) -> int:
    return column.distinct + int(column.missing.any())


def _unread(source: Source) -> Iterator[tuple[str, Column]]:
    read = set(map(key, source.table))
    for name in (name for name in source.names if key(name) not in read):
        cells = source.cells[name] if source.lines else map(str, source.cells[name].to_pylist())
        yield name, Column.of_text(cells)


def _codes(column: Column) -> np.ndarray:
    """A code for each different cell."""
    codes = np.unique(column.values, return_inverse=True)[1]
    return np.where(np.isnan(column.values), -2 - column.codes, codes)


def _repeat(cells: list[Column]) -> bool:
    keys = row_keys(np.transpose([*map(_codes, cells)]).astype(float)) if cells else np.zeros(2)
    return len(np.unique(keys)) < len(keys)


def _could_be_bins(column: Column) -> bool:
    """Of values that never repeat: words, or numbers at mostly even steps."""
    gaps = np.diff(np.sort(column.present))
    if len(gaps) < 2:
        return True
    return bool(np.isclose(gaps, gaps.min(), rtol=0.11, atol=0).mean() >= FILLED_STEPS)
