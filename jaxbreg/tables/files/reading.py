"""Tables from files of every format."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.frames.amounts import AMOUNT, FIGURES
from jaxbreg.data.frames.cells import MISSING, Cells, Format, Spelling
from jaxbreg.data.frames.table import (
    LONG,
    CellError,
    Column,
    Table,
    as_table,
    check_size,
    parsed_number,
)
from jaxbreg.extras import require
from jaxbreg.tables.files.layout import FileLayout, NoRowsError
from jaxbreg.tables.files.messages import note
from jaxbreg.tables.files.opening import STANDARD_INPUT, name_of, opened, start_of
from jaxbreg.tables.files.options import Reading, key
from jaxbreg.tables.files.splitting import Figure

NOT_PLAIN = re.compile(r"[^-+.\deE]")
SHOWN_WORDS = 3
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
# How each format starts, since a pipe has no suffix.
FORMATS = {
    rb"PAR1": ".parquet",
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04": ".xlsx",
    rb'(\xef\xbb\xbf)?[\s[]*{\s*"': ".jsonl",
}
LAYOUTS = {
    ".xlsx": FileLayout.of_workbook,
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], FileLayout.of_json_lines),
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A file's wanted columns, and the means to write all of it again."""

    name: str
    table: Table
    names: list[str]
    cells: Any = None  # every column as it was stored: lists of text, or a pyarrow table
    lines: Sequence[int] = ()  # where each row starts, unless it is a pyarrow table
    delimiter: str = ","
    decimal: str | None = None

    def locate(self, column: str, row: int) -> str:
        place = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.name}, {place}, column {column!r}"


def read(path: Path, reading: Reading) -> Source:
    return read_together([path], reading)[0]


def read_together(
    paths: Sequence[Path], reading: Reading, sheets: Sequence[str] = ()
) -> list[Source]:
    """Files whose columns have the first one's names, and whose cells mean the same in each.

    `sheets` has one name for all the files, or one for each. Among many files, one without rows
    gives an empty table.
    """
    if paths.count(STANDARD_INPUT) > 1:
        raise InputError("Standard input can be only one of the files.")
    if len(sheets) not in (0, 1, len(paths)):
        raise InputError(f"Give --sheet once, or once for each of the {len(paths)} files.")
    absent = MISSING | {word.casefold() for word in reading.missing}
    sources: list[Source] = []
    for path, sheet in zip(paths, itertools.cycle(sheets or [None])):
        name = name_of(path) + f" [{sheet}]" * (len(sheets) > 1)
        try:
            source = _stored(path, dataclasses.replace(reading, sheet=sheet), absent, name)
        except NoRowsError:
            if not sources or len(paths) < 3:
                raise
            source = Source(name, Table(), [])
        if sources:
            # The stored cells are most of the memory, and only the first file's are written.
            source = dataclasses.replace(_named_like(source, sources[0]), cells=None)
        sources.append(source)
    texts = [
        {name: Cells(column, absent) for name, column in s.table.items() if column.kind == "text"}
        for s in sources
    ]
    formats = {}
    for name in {name for own in texts for name in own}:
        cells = [own[name] for own in texts if name in own]
        typed = [s.table[name] for s in sources if name in s.table]
        # Beside stored values, even categories are read, so that 1.0 is 1 and True is true.
        as_text = all(column.categorical and column.kind == "text" for column in typed)
        formats[name] = Format() if as_text else Format.of(cells, typed, reading.dates)
    return [_interpreted(s, own, formats, reading) for s, own in zip(sources, texts, strict=True)]


def _stored(path: Path, reading: Reading, absent: Collection[str], name: str) -> Source:
    """With its text not yet interpreted, except for plain numbers."""
    with opened(path) as file:
        start, suffix = start_of(file), Path(path.name.lower().removesuffix(".gz")).suffix
        kind = next((FORMATS[mark] for mark in FORMATS if re.match(mark, start)), suffix)
        if start.startswith(OLD_WORKBOOK):
            raise InputError(f"{name} is an old or encrypted workbook. Save it as .xlsx or CSV.")
        if kind in (".parquet", ".npy"):
            return _typed(file, reading, name, is_array=kind == ".npy")
        layout = LAYOUTS.get(kind, FileLayout.of_text)(file, reading, name)
    return _from_layout(layout, reading, absent, name)


def _from_layout(
    layout: FileLayout, reading: Reading, absent: Collection[str], path: str
) -> Source:
    names, columns, lines, delimiter = layout
    _check_names(names, path)
    cells, table, decimal = dict(zip(names, columns, strict=True)), Table(), None
    as_text = reading.as_text(names)
    for name in reading.wanted(names):
        plain = name not in as_text and reading.decimal != ","
        if plain and (numbers := _plain_numbers(cells[name], absent)) is not None:
            table[name] = Column.of_numbers(numbers)
            if not decimal and _has_written_points(cells[name]):
                decimal = "."
        else:
            table[name] = Column.of_text(cells[name])._replace(categorical=name in as_text)
    return Source(path, table, names, cells, lines, delimiter, decimal)


def _plain_numbers(cells: Sequence[str], absent: Collection[str]) -> np.ndarray | None:
    """Numbers as a program writes them, with no doubt about their points. Most columns are."""
    words = cells
    if NOT_PLAIN.search(joined := "".join(cells)) or any(map(AMOUNT.fullmatch, absent)):
        words = ["" if cell.casefold() in absent else cell for cell in cells]
        if NOT_PLAIN.search(joined := "".join(words).casefold().replace("inf", "")):
            return None
    has_points = "." in joined and _has_written_points(cells)
    if has_points and all(FIGURES[","].fullmatch(word.lstrip("+-")) for word in words):
        return None
    try:
        numbers = np.array([word or "nan" for word in words], float)
    except ValueError:
        return None
    if (np.abs(numbers) >= LONG).any():
        return np.array([parsed_number(word or "nan") for word in words], object)
    return numbers


def _has_written_points(cells: Sequence[str]) -> bool:
    return any("." in cell and cell != "." and type(cell) is not Figure for cell in cells)


def _typed(file: IO[bytes], reading: Reading, path: str, is_array: bool) -> Source:
    arrow = require("pyarrow", "Reading Parquet and .npy files")
    try:
        stored = _array_columns(file, path, arrow) if is_array else _parquet_columns(file, path)
    except (arrow.ArrowException, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    names = stored.column_names
    _check_names(names, path)
    table, as_text = as_table(stored, path, reading.wanted(names)), reading.as_text(names)
    assert table is not None
    # Text means what it would in CSV, so that one table in two formats does not differ.
    for name, column in table.items():
        table[name] = column._replace(categorical=name in as_text)
    return Source(path, table, names, stored)


def _parquet_columns(file: IO[bytes], path: str) -> Any:
    with require("pyarrow.parquet", "Reading Parquet").ParquetFile(file.name) as parquet:
        check_size(parquet.metadata.num_rows, parquet.metadata.num_columns, path)
        return parquet.read()


def _array_columns(file: IO[bytes], path: str, arrow: Any) -> Any:
    array = np.lib.format.open_memmap(file.name, "r")
    if array.ndim not in (1, 2) or (array.dtype.names and array.ndim == 2):
        raise ValueError(f"its shape is {array.shape}, and a table's is (n,) or (n, d)")
    check_size(len(array), len(array.dtype.names or ()) or array[:1].size, path)
    if array.dtype.names:
        columns = {name: array[name] for name in array.dtype.names}
    else:
        columns = {f"column {j}": c for j, c in enumerate(array.T if array.ndim == 2 else [array])}
    return arrow.table({name: c.astype(c.dtype.newbyteorder("=")) for name, c in columns.items()})


def _check_names(names: list[str], path: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{path} has {count} columns named {name!r}. Rename them, or use --skip."
            )


def _named_like(source: Source, model: Source) -> Source:
    """A name that the model lacks takes the model's spelling, if only one fits."""
    own, theirs = (
        [name for name in one.table if name not in other.table]
        for one, other in ((source, model), (model, source))
    )
    keys = Counter(map(key, own + theirs))
    spelt = {key(name): name for name in theirs if keys[key(name)] == 2}
    names = {name: spelt.get(key(name), name) for name in own}
    table = Table({names.get(name, name): column for name, column in source.table.items()})
    return dataclasses.replace(source, table=table)


def _interpreted(
    source: Source, texts: dict[str, Cells], formats: dict[str, Format], reading: Reading
) -> Source:
    shown = [Spelling(source.decimal), *(c.shown(formats[name]) for name, c in texts.items())]
    # 1.234 has its usual meaning, unless semicolons hint that the comma is a decimal mark.
    has_comma = any(cells.has_comma(formats[name]) for name, cells in texts.items())
    plain = source.delimiter != ";" and not has_comma
    usual = Spelling.agreed(shown).otherwise(Spelling("." if plain else None))
    table = Table(source.table)
    for name, cells in texts.items():
        form = formats[name]
        form = form._replace(usual=usual.otherwise(Spelling(order=form.usual.order)))
        try:
            table[name] = column = cells.read(form, Spelling(reading.decimal, reading.dates))
        except CellError as error:
            advice = f"Use {error.option}, or correct it." if error.option else "Correct it."
            where = source.locate(name, cells.column.row_of(error.cell))
            raise InputError(f"{where}: {error.cell!r} {error}. {advice}") from None
        if column.levels and not column.categorical:
            words = ", ".join(map(repr, column.levels[:SHOWN_WORDS]))
            note(
                f"{source.locate(name, column.row_of(column.levels[0]))}: among the {column.kind}s "
                f"are words, each read as a value of its own: {words}"
                f"{', ...' * (len(column.levels) > SHOWN_WORDS)}. See --missing and --categories."
            )
        if form.pattern == "date" and form.first_year and cells.has_short_years(reading.dates):
            years = f"{form.first_year} to {form.first_year + 99}"
            note(f"{source.name}, column {name!r}: two-digit years are read as {years}")
    for name, column in table.items():
        if column.categorical:
            table[name] = column.as_text()._replace(categorical=True)
    return dataclasses.replace(source, table=table, decimal=reading.decimal or usual.decimal)
