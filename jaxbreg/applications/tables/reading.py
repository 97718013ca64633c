"""Tables from CSV, TSV, Parquet and .npy files."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.cells import CellError, Spelling, interpret
from jaxbreg.applications.tables.layout import Layout
from jaxbreg.applications.tables.options import Reading, key
from jaxbreg.estimators.tables.table import Table, as_table, check_size
from jaxbreg.extras import require


@dataclasses.dataclass(frozen=True)
class Source:
    """A file's wanted columns, and the means to write all of it again."""

    table: Table
    names: list[str]
    cells: Any  # every column as it was stored: lists of text, or a pyarrow table
    delimiter: str = ","
    decimal: str = "."


def read(path: Path, reading: Reading) -> Source:
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive. Save or unpack it as CSV.")
    if start.startswith((b"PAR1", b"\x93NUMPY")) or path.suffix.lower() in (".parquet", ".npy"):
        return _read_typed(
            path, reading, start.startswith(b"\x93") or path.suffix.lower() == ".npy"
        )
    names, columns, lines, delimiter = Layout.of(path, reading)
    _check_names(names, path)
    cells = dict(zip(names, columns, strict=True))
    table, decimal = _interpreted(
        cells, lambda row: f"{path}, line {lines[row]}", delimiter, reading
    )
    return Source(table, names, cells, delimiter, decimal)


def _read_typed(path: Path, reading: Reading, is_array: bool) -> Source:
    arrow = require("pyarrow", "Reading Parquet and .npy files")
    try:
        stored = _array_columns(path, arrow) if is_array else _parquet_columns(path)
    except (arrow.ArrowException, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    _check_names(stored.column_names, path)
    wanted, text = list(filter(reading.wants, stored.column_names)), {}
    table = as_table(stored, str(path), wanted)
    assert table is not None
    # Text means what it would in CSV, so that one table in two formats does not differ.
    for name, column in table.items():
        if column.kind == "text" or key(name) in map(key, reading.categories):
            cells = ("" if cell is None else cell for cell in map(column.cell, range(table.rows)))
            text[name] = [c if isinstance(c, str) else str(c).removesuffix(".0") for c in cells]
    table.update(_interpreted(text, lambda row: f"{path}, row {row + 1}", ",", reading)[0])
    return Source(table, stored.column_names, stored)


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


def _check_names(names: list[str], path: Path) -> None:
    for name, count in Counter(map(key, names)).items():
        if count > 1:
            raise InputError(
                f"{path} has {count} columns named {name!r}. Rename them, or use --skip."
            )


def _interpreted(
    columns: Mapping[str, Sequence[str]],
    locate: Callable[[int], str],
    delimiter: str,
    reading: Reading,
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
            row = columns[name].index(error.cell)
            hint = " If it is the header, use --skip." * (row == 0 and " is not a " in f" {error}")
            raise InputError(
                f"{locate(row)}, column {name!r}: {error.cell!r} {error}{hint}"
            ) from None
    return table, reading.decimal or usual.decimal or "."
