"""What to read from a file, and the sample that comes of it."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.core.sample import Sample
from jaxbreg.data.frames.cells import tidied
from jaxbreg.data.frames.table import Table
from jaxbreg.data.rows import effective_size

if TYPE_CHECKING:
    import pyarrow

#: A file's columns as they were stored, under their names as those were written.
Stored: TypeAlias = "dict[str, Sequence[str]] | pyarrow.Table"


class TypedCell(str):
    """The text of a cell that was stored as something else, such as a number or a date."""

    __slots__ = ("value",)
    value: object


def as_cell(value: object, decimal: str | None) -> str:
    """A value from a workbook or JSON, as a cell of CSV. It then means the same in each."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float):
        cell = TypedCell(repr(value).removesuffix(".0").replace(".", decimal or "."))
    elif isinstance(value, bool | list):
        cell = TypedCell(json.dumps(value, ensure_ascii=False, default=str))
    else:
        cell = TypedCell(value)
    cell.value = value
    return cell


@dataclasses.dataclass(frozen=True)
class Reading:
    """The commands' options that say what to read, and how where a file leaves doubt."""

    columns: Sequence[str] | None = None
    ignore: Collection[str] = ()
    categories: Collection[str] = ()
    missing: Collection[str] = ()
    encoding: str | None = None
    delimiter: str | None = None
    skip: int | None = None
    decimal: str | None = None
    dates: str | None = None
    sheets: Sequence[str] = ()  # one for all the files, or one for each
    by: str | None = None
    reference: str | None = None
    groups: str | None = None
    weights: str | None = None
    weights_are: str | None = None  # "counts" or "sampling"
    note: Callable[[str], None] = lambda text: None  # This is told of each guess that is made.

    @property
    def roles(self) -> dict[str, str]:
        """The columns that describe the rows and are never compared, by their options."""
        roles = {"--by": self.by, "--groups": self.groups, "--weights": self.weights}
        return {option: name for option, name in roles.items() if name is not None}

    def wanted(self, names: Sequence[str]) -> list[str]:
        chosen = names if self.columns is None else meant(self.columns, names)
        wanted = {*chosen} - {*meant(self.ignore, names)} | {*meant([*self.roles.values()], names)}
        return [name for name in names if name in wanted]

    def as_text(self, names: Sequence[str]) -> list[str]:
        labels = [name for name in (self.by, self.groups) if name is not None]
        weights = meant([] if self.weights is None else [self.weights], names)
        return [name for name in meant([*self.categories, *labels], names) if name not in weights]


@dataclasses.dataclass(frozen=True)
class Source:
    """The rows of a file, or those with one value of a column. Each step of reading adds to it."""

    label: str  # the file's name, or that value
    rows: np.ndarray  # their numbers in the file, from 1
    names: Sequence[str] = ()  # of all the file's columns
    stored: "Stored | None" = None  # This is kept for writing the file again.
    lines: Sequence[int] = ()  # Each row starts on this line, if the file has lines.
    delimiter: str = ""  # Only a file of delimited text has one.
    decimal: str | None = None
    table: Table = dataclasses.field(default_factory=Table)  # the columns in use
    left_out: Sequence[str] = ()  # the columns that only label the rows
    weights: np.ndarray | None = None
    are_counts: bool = False
    groups: np.ndarray | None = None  # All the samples share these codes.
    by: str | None = None  # the column that split the file
    omits_keys: bool = False  # A column that it lacks is then only missing cells.

    @classmethod
    def of(
        cls, label: str, header: Sequence[str], stored: Stored, rows: int, lines: Sequence[int] = ()
    ) -> "Source":
        names = [" ".join(name.split()) for name in header]
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(
                    f"{label} has {count} columns named {name!r}. Rename them, or use --skip."
                )
        return cls(label, np.arange(rows) + 1, names, stored, lines)

    @property
    def name(self) -> str:
        return self.label if self.by is None else f"{self.by} = {self.label}"

    @property
    def sample(self) -> Table | Sample:
        """The table as the estimators take it."""
        if self.weights is None:
            return self.table
        return Sample(self.table, self.weights, self.size if self.are_counts else None)

    @property
    def size(self) -> float:
        """The observations, or how many equally weighted rows they are worth."""
        if self.weights is None:
            return len(self.rows)
        if self.are_counts or not self.weights.any():
            return float(self.weights.sum())
        return effective_size(self.weights / self.weights.max())

    @property
    def shortfall(self) -> str:
        """Why it is too small to compare, or ""."""
        counted = np.ones(len(self.rows), bool) if self.weights is None else self.weights > 0
        if self.are_counts and self.size < 2:
            return f"needs at least 2 observations, and has {self.size:.0f}"
        if not self.are_counts and counted.sum() < 2:
            kind = "rows" if counted.all() else "rows of weight above 0"
            return f"needs at least 2 {kind}, and has {counted.sum()}"
        if self.groups is not None and len(np.unique(self.groups[counted])) < 2:
            return "needs at least 2 values of --groups, and has 1"
        return ""

    def locate(self, column: str | None, row: int) -> str:
        place = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.name}, {place}" + ("" if column is None else f", column {column!r}")

    def part(self, rows: np.ndarray, by: str, label: str) -> "Source":
        weights, groups = (None if v is None else v[rows] for v in (self.weights, self.groups))
        return Source(
            label,
            self.rows[rows],
            table=self.table.take(rows),
            left_out=self.left_out,
            weights=weights,
            are_counts=self.are_counts,
            groups=groups,
            by=by,
        )


def meant(asked: Collection[str], names: Sequence[str]) -> list[str]:
    """The names that were asked for: exactly or, failing that, in another spelling."""
    loose = {name_key(name) for name in asked if name not in names}
    return [name for name in names if name in asked or name_key(name) in loose]


def name_key(name: str) -> str:
    """What two spellings of one column's name share."""
    return re.sub(r"[\s_.]+", " ", tidied(name)).strip().casefold()
