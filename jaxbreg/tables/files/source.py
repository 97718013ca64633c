"""What to read, how it is opened (a file, a pipe or gzip), and the sample that comes of it."""

import contextlib
import dataclasses
import gzip
import json
import os
import re
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.core.sample import Sample
from jaxbreg.data.frames.cells import tidied
from jaxbreg.data.frames.table import MOST_ROWS, Table
from jaxbreg.data.rows import effective_size
from jaxbreg.extras import require

if TYPE_CHECKING:
    import pyarrow

#: A file's columns as they were stored, under their names as those were written.
Stored: TypeAlias = "dict[str, Sequence[str]] | pyarrow.Table"

MOST_FILE_BYTES = 500_000_000  # This holds for text, a pipe, and whatever is unpacked.
STANDARD_INPUT = Path("-")
GZIP = b"\x1f\x8b"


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
    rows: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(0))  # numbered from 1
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


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def status_of(path: Path) -> os.stat_result:
    return os.fstat(0) if path == STANDARD_INPUT else path.stat()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file on disk, so that an input past the limit takes no memory to refuse."""
    name = name_of(path)
    with contextlib.ExitStack() as stack:
        if path != STANDARD_INPUT:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
        elif sys.stdin:
            file = sys.stdin.buffer
        else:
            raise InputError("Standard input is closed.")
        if path == STANDARD_INPUT or not path.is_file():
            file = stack.enter_context(_copied(file, name))
        if start_of(file).startswith(GZIP):
            try:
                with gzip.open(file) as unpacked:
                    file = stack.enter_context(_copied(unpacked, f"{name}, unpacked,"))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"{name} is damaged or cut short: {error}") from None
        yield file


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start


def text_of(file: IO[bytes], encoding: str | None, name: str) -> str:
    """A file that is not Unicode is read in the given encoding, or else in Windows-1252."""
    check_bytes(os.fstat(file.fileno()).st_size, name)
    lines = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    if lines > MOST_ROWS + 1:
        raise InputError(f"{name} has {lines:,} lines. The limit is {MOST_ROWS:,} rows.")
    file.seek(0)
    soup = require("bs4", "Reading text", "beautifulsoup4")
    # Latin-1 gives every byte a character, so Beautiful Soup never guesses or merges two values.
    encodings = ["utf-8", encoding or "windows-1252", "latin-1"]
    text = soup.UnicodeDammit(file.read() or b"\n", user_encodings=encodings).unicode_markup
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise InputError(
            f"{name}, line {line}: it holds a NUL, which no table of text does. If the file is "
            "one, remove the NUL or save it as UTF-8."
        )
    return text


def check_bytes(size: int, name: str) -> None:
    if size > MOST_FILE_BYTES:
        raise InputError(
            f"{name} is over {MOST_FILE_BYTES // 10**6} MB, the limit for text, workbooks and "
            "pipes. Use a Parquet file."
        )


@contextlib.contextmanager
def _copied(stream: IO[bytes] | gzip.GzipFile, name: str) -> Iterator[IO[bytes]]:
    with tempfile.NamedTemporaryFile() as file:
        while chunk := stream.read(2**20):
            check_bytes(file.tell() + len(chunk), name)
            file.write(chunk)
        file.seek(0)
        yield file
