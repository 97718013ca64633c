"""Tables from CSV, TSV, Parquet and .npy files."""

import contextlib
import csv
import dataclasses
import gc
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.cells import AMOUNT, CellError, Spelling, interpret
from jaxbreg.estimators.tables.table import Column, Table, as_table, check_size
from jaxbreg.extras import require

MOST_TEXT_BYTES = 500_000_000
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
DELIMITERS = [",", ";", "\t", "|"]


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options that say what to read, and how where a file leaves doubt."""

    columns: Sequence[str] | None = None
    ignore: Collection[str] = ()
    categories: Collection[str] = ()
    missing: Collection[str] = ()
    encoding: str | None = None
    delimiter: str | None = None
    skip: int | None = None
    decimal: str | None = None
    dates: str | None = None

    def wants(self, name: str) -> bool:
        chosen = self.columns is None or key(name) in map(key, self.columns)
        return chosen and key(name) not in map(key, self.ignore)


@dataclasses.dataclass(frozen=True)
class Source:
    """A file's wanted columns, and the means to write all of it again."""

    table: Table
    names: list[str]
    cells: Callable[[], Any]  # every column as it was stored: lists of text, or a pyarrow table
    delimiter: str = ","
    decimal: str = "."


def key(name: str) -> str:
    """What two spellings of one column's name share."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def read(path: Path, reading: Reading) -> Source:
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive. Save or unpack it as CSV.")
    if start.startswith((b"PAR1", b"\x93NUMPY")) or path.suffix.lower() in (".parquet", ".npy"):
        return _read_typed(
            path, reading, start.startswith(b"\x93") or path.suffix.lower() == ".npy"
        )
    with _for_many_cells():
        return _read_text(path, reading)


def _read_typed(path: Path, reading: Reading, is_array: bool) -> Source:
    arrow = require("pyarrow", "Reading Parquet and .npy files")
    try:
        stored = _array_columns(path, arrow) if is_array else _parquet_columns(path)
    except (arrow.ArrowException, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    _check_names(stored.column_names, path)
    table = as_table(stored.select(list(filter(reading.wants, stored.column_names))), str(path))
    assert table is not None
    for name in table:
        if key(name) in map(key, reading.categories):
            cells = map(table[name].cell, range(table.rows))
            table[name] = Column.of_text(
                None if c is None else str(c).removesuffix(".0") for c in cells
            )
    return Source(table, stored.column_names, lambda: stored)


def _parquet_columns(path: Path) -> Any:
    with require("pyarrow.parquet", "Reading Parquet").ParquetFile(path) as file:
        check_size(file.metadata.num_rows, file.metadata.num_columns, str(path))
        return file.read()


def _array_columns(path: Path, arrow: Any) -> Any:
    array = np.lib.format.open_memmap(path, "r")
    if array.ndim not in (1, 2) or (array.dtype.names and array.ndim == 2):
        raise ValueError(f"its shape is {array.shape}, and a table's is (n,) or (n, d)")
    check_size(len(array), len(array.dtype.names or ()) or array[:1].size, str(path))
    if array.dtype.names:
        columns = {name: array[name] for name in array.dtype.names}
    else:
        columns = {f"column {j}": c for j, c in enumerate(array.T if array.ndim == 2 else [array])}
    return arrow.table({name: c.astype(c.dtype.newbyteorder("=")) for name, c in columns.items()})


def _read_text(path: Path, reading: Reading) -> Source:
    text = _decoded(path, reading.encoding)
    delimiter = reading.delimiter or _delimiter(text, reading.skip or 0)
    lines, rows = _rows(text, delimiter, reading.skip or 0, path)
    del text
    if any(len(row) > 1 for row in rows[-100:]):
        lines, rows = (
            [n for n, row in zip(lines, rows, strict=True) if any(row)],
            list(filter(any, rows)),
        )
    first = 0 if reading.skip is not None else _header_place(rows)
    if len(rows) <= first + 1:
        raise InputError(f"{path} has no rows of data.")
    names = [" ".join(name.split()) for name in rows[first]]
    counting = names == list(map(str, range(len(names))))  # as pandas names an array's columns
    if (
        all(AMOUNT.fullmatch(name) and not name[-1].isalpha() for name in names)
        and reading.skip is None
    ):
        names, first = (
            [f"column {j}" for j in range(len(names))],
            first - (not counting or len(names) == 1),
        )
    lines, rows = lines[first + 1 :], rows[first + 1 :]
    for line, row in zip(lines, rows, strict=True):
        if any(map(str.strip, row[len(names) :])) or any(names[len(row) :]):
            raise InputError(
                f"{path}, line {line}: it has {len(row)} cells, but the header has {len(names)}. "
                "Correct it, or use --delimiter or --skip."
            )
        row += [""] * (len(names) - len(row))
    label = next((cell for cell in rows[-1] if cell.strip()), "")
    if TOTAL.fullmatch(label.strip()) and not any(label in row for row in rows[:-1]):
        raise InputError(
            f"{path}, line {lines[-1]}: {label!r} looks like a row of totals. Remove it."
        )
    # A trailing delimiter makes a column of nothing.
    kept = [
        (name, c)
        for name, c in zip(names, zip(*rows, strict=False), strict=False)
        if name or any(map(str.strip, c))
    ]
    del rows
    _check_names([name for name, _ in kept], path)
    table, decimal = _interpreted(dict(kept), lines, delimiter, reading, path)
    return Source(table, [name for name, _ in kept], lambda: dict(kept), delimiter, decimal)


def _decoded(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise InputError(
            f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, the limit for text. Use Parquet."
        )
    from_path = require("charset_normalizer", "Reading CSV", "charset-normalizer").from_path
    # The judge of messiness is off: tables look messy to it, and these few cannot be confused.
    found = from_path(
        path,
        cp_isolation=[encoding] if encoding else ENCODINGS,
        threshold=1e9,
        preemptive_behaviour=False,
    ).best()
    if found is None or "\0" in (text := str(found)):
        raise InputError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Use --encoding."
        )
    return text


def _delimiter(text: str, skip: int) -> str:
    sample = "\n".join(text[:30_000].splitlines()[skip : skip + 100])
    dialect = (
        require("clevercsv", "Reading CSV").Sniffer().sniff(sample, DELIMITERS)
        if sample.strip()
        else None
    )
    found = dialect.delimiter if dialect else ""
    # With a decimal comma, one column looks like two, except in its header.
    heads = [line for line in sample.splitlines() if re.search(r"[^\W\d]", line)]
    return found if found and (not heads or any(found in line for line in heads)) else "\t"


def _rows(text: str, delimiter: str, skip: int, path: Path) -> tuple[list[int], list[list[str]]]:
    """The rows that are not blank, and their lines."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=False
    )
    lines, rows, most_lines = [], [], text.count("\n")
    for row in reader:
        # A lone pair of quotes is how a table of one column writes a missing cell.
        if reader.line_num > skip and (row == [""] or any(map(str.strip, row))):
            lines.append(reader.line_num)
            rows.append(row)
            if len(rows) in (2, 50):
                check_size(most_lines, len(row), str(path))
    return lines, rows


@contextlib.contextmanager
def _for_many_cells() -> Iterator[None]:
    """Allow long cells, and keep the collector from scanning millions of them again and again."""
    before = csv.field_size_limit(MOST_TEXT_BYTES)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        csv.field_size_limit(before)


def _header_place(rows: list[list[str]]) -> int:
    """The first row that is as wide as the table and mostly filled. Titles above it are not."""
    width = Counter(map(len, rows[-100:])).most_common(1)[0][0] if rows else 0
    filled = [sum(map(bool, map(str.strip, row))) for row in rows[:100]]
    for place, (row, count) in enumerate(zip(rows, filled, strict=False)):
        is_title = count < max(filled) and (
            count <= max(filled) / 2 and bool(row[0].strip()) or len(row) < width - 1
        )
        if count and not is_title and not row[0].startswith(("# ", "sep=")):
            return place
    return 0


def _check_names(names: list[str], path: Path) -> None:
    for name, count in Counter(map(key, names)).items():
        if count > 1:
            raise InputError(
                f"{path} has {count} columns named {name!r}. Rename them, or use --skip."
            )


def _interpreted(
    columns: dict[str, Sequence[str]],
    lines: list[int],
    delimiter: str,
    reading: Reading,
    path: Path,
) -> tuple[Table, str]:
    """The wanted columns, and the file's decimal mark."""
    as_text, given = set(map(key, reading.categories)), Spelling(reading.decimal, reading.dates)
    parsed = {
        name: interpret(cells, reading.missing, key(name) in as_text, given)
        for name, cells in columns.items()
        if reading.wants(name)
    }
    shown = [cells.shown() for cells in parsed.values()]
    marks, orders = ({one[part] for one in shown} - {None} for part in (0, 1))
    # 1.234 has its usual meaning, unless semicolons hint that the comma is a decimal mark.
    plain = delimiter != ";" and not any(cells.has_comma for cells in parsed.values())
    usual = Spelling(
        next(iter(marks)) if len(marks) == 1 else "." if plain and not marks else None,
        next(iter(orders)) if len(orders) == 1 else None,
    )
    table = Table()
    for name, cells in parsed.items():
        try:
            table[name] = cells.read(given, usual)
        except CellError as error:
            line = lines[columns[name].index(error.cell)]
            raise InputError(
                f"{path}, line {line}, column {name!r}: {error.cell!r} {error}"
            ) from None
    return table, reading.decimal or usual.decimal or "."
