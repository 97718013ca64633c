"""The cells of a file in any format, as they are stored."""

import contextlib
import csv
import dataclasses
import functools
import gc
import io
import itertools
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.frames.cells import MISSING
from jaxbreg.data.frames.dates import DATE
from jaxbreg.data.frames.table import check_size, parsed_number
from jaxbreg.extras import require
from jaxbreg.tables.files.layout import LOOKED_AT, Row, is_figure, under_header
from jaxbreg.tables.files.source import (
    MOST_FILE_BYTES,
    Reading,
    Source,
    as_cell,
    check_bytes,
    meant,
    opened,
    start_of,
    text_of,
)

if TYPE_CHECKING:
    import pyarrow
    from python_calamine import CalamineSheet, CalamineWorkbook

# A pipe has no suffix, so each format is also known by how it starts.
SIGNATURES = {
    rb"PAR1": ".parquet",
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04": ".xlsx",
    rb'(\xef\xbb\xbf)?[\s[]*{\s*"': ".jsonl",
}
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"

DELIMITERS = ["\t", ";", "|", ","]  # A tie goes to the first, which is rarer inside cells.
SAMPLED_ROWS = 200
ONE_NUMBER = re.compile(r"[-+]?[\d.]+(,\d+([eE][-+]?\d+)?)?\s*")

LONGER = 10  # A sheet with so many times the rows of any other is the data, and those are notes.
DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, ElementTree.ParseError


def read_stored(path: Path, reading: Reading, name: str) -> Source:
    if path.is_dir():
        return _read_typed(path, name, is_array=False)
    with opened(path) as file, _for_many_cells():
        start, suffix = start_of(file), Path(path.name.lower().removesuffix(".gz")).suffix
        if start.startswith(OLD_WORKBOOK):
            raise InputError(f"{name} is an old or encrypted workbook. Save it as .xlsx or CSV.")
        match next((SIGNATURES[mark] for mark in SIGNATURES if re.match(mark, start)), suffix):
            case ".parquet" | ".npy" as kind:
                return _read_typed(Path(file.name), name, is_array=kind == ".npy")
            case ".xlsx":
                return read_workbook(file, reading, name)
            case ".jsonl" | ".ndjson" | ".json":
                return _read_json_lines(file, reading, name)
            case _:
                return read_delimited(file, reading, name)


@contextlib.contextmanager
def _for_many_cells() -> Iterator[None]:
    """Allow long cells, and keep the collector from scanning millions of them again and again."""
    before = csv.field_size_limit(MOST_FILE_BYTES)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        csv.field_size_limit(before)


def flat_columns(table: "pyarrow.Table") -> "pyarrow.Table":
    """The table as JSON Lines would give it: a record's fields are columns, and a list is text."""
    arrow = require("pyarrow", "Reading Parquet")
    while any(map(arrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    for place, field in enumerate(table.schema):
        if arrow.types.is_nested(field.type):
            texts = [as_cell(value, None) or None for value in table[place].to_pylist()]
            table = table.set_column(place, field.name, arrow.array(texts, "string"))
    return table


def _read_typed(path: Path, name: str, is_array: bool) -> Source:
    arrow = require("pyarrow", "Reading Parquet and .npy files")
    try:
        table = arrow.table(_array_columns(path, name)) if is_array else _parquet(path, name)
    except (arrow.ArrowException, ValueError, EOFError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None
    return Source.of(name, flat_columns(table[:0]).column_names, table, table.num_rows)


def _parquet(path: Path, name: str) -> "pyarrow.Table":
    """A file, or all those in a folder. Subfolders such as year=2024 give columns."""
    arrow, datasets = (require(m, "Reading Parquet") for m in ("pyarrow", "pyarrow.dataset"))
    if (path / "_delta_log").exists():
        raise ValueError("a Delta table's files include its deleted rows. Export it as Parquet.")
    partitioning = "hive" if path.is_dir() else None
    dataset = datasets.dataset(path, partitioning=partitioning)
    if not dataset.files:
        raise ValueError("a folder must hold Parquet files, and it has none")
    # pyarrow would keep only the columns of the first file.
    schemas = dataset.schema, *(part.physical_schema for part in dataset.get_fragments())
    # A column may also be a categorical in only some files.
    plain = (
        [f.with_type(f.type.value_type) if arrow.types.is_dictionary(f.type) else f for f in s]
        for s in schemas
    )
    schema = arrow.unify_schemas(list(map(arrow.schema, plain)), promote_options="permissive")
    check_size(dataset.count_rows(), len(schema), name)
    return datasets.dataset(path, schema, partitioning=partitioning).to_table()


def _array_columns(path: Path, name: str) -> dict[str, np.ndarray]:
    array = np.lib.format.open_memmap(path, "r")
    if array.ndim not in (1, 2) or (array.dtype.names and array.ndim == 2):
        raise ValueError(f"its shape is {array.shape}, and a table's is (n,) or (n, d)")
    check_size(len(array), len(array.dtype.names or ()) or array[:1].size, name)
    if array.dtype.names:
        columns = {field: array[field] for field in array.dtype.names}
    else:
        columns = {f"column {j}": c for j, c in enumerate(array.T if array.ndim == 2 else [array])}
    return {key: cells.astype(cells.dtype.newbyteorder("=")) for key, cells in columns.items()}


def _read_json_lines(file: IO[bytes], reading: Reading, name: str) -> Source:
    """A key that a record lacks is an empty cell."""
    decode = json.JSONDecoder(object_pairs_hook=_flattened, parse_float=parsed_number).decode
    keys: dict[str, object] = {}
    records = {}
    for number, line in enumerate(re.split(r"\r*\n|\r", text_of(file, reading.encoding, name)), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(record := decode(line), dict):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            problem = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
            raise InputError(
                f"{name}, line {number}: {problem}. JSON Lines has one whole object on each line."
            ) from None
        keys |= record
        records[number] = record
        check_size(len(records), len(keys), name)
    # A null in place of an object leaves its keys empty, and is no column itself.
    parents = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    names = [
        key
        for key in keys
        if key not in parents or any(record.get(key) is not None for record in records.values())
    ]
    if not names:
        return Source(name)
    columns = {
        key: [as_cell(record.get(key), reading.decimal) for record in records.values()]
        for key in names
    }
    source = Source.of(name, names, columns, len(records), list(records))
    return dataclasses.replace(source, omits_keys=True)


def _flattened(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """{"a": {"b": 1}} has the column a.b."""
    flat: list[tuple[str, object]] = []
    for key, value in pairs:
        if isinstance(value, dict):
            flat += [(f"{key}.{inner}", cell) for inner, cell in value.items()] or [(key, None)]
        else:
            flat.append((key, value))
    if len(record := dict(flat)) < len(flat):
        raise ValueError(f"the key {Counter(key for key, _ in flat).most_common(1)[0][0]!r} recurs")
    return record


def read_delimited(file: IO[bytes], reading: Reading, name: str) -> Source:
    text = text_of(file, reading.encoding, name)
    blank = text.count("\n", len(text.rstrip())) - 1
    delimiter, numbered = _split(text, reading.delimiter, reading.skip or 0, name)
    del text
    first = [row for _, row in numbered[:LOOKED_AT] if row]
    if delimiter == "," and not reading.delimiter and _has_decimal_commas(first, reading, name):
        delimiter, numbered = ";", [(line, [",".join(row)]) for line, row in numbered if row]
    source = under_header(numbered, reading, name)
    if len(source.names) == 1 and isinstance(source.stored, dict):
        if blank > 0:
            reading.note(
                f"{name}: left out {blank:,} blank lines at the end. Write NA to keep one."
            )
        if not reading.delimiter and _has_spaced_columns(*next(iter(source.stored.items()))):
            raise InputError(
                f'{name} may have spaces between columns. Use --delimiter " " or --delimiter tab.'
            )
    return dataclasses.replace(source, delimiter=delimiter)


def _split(
    text: str, delimiter: str | None, skip: int, name: str
) -> tuple[str, list[tuple[int, Row]]]:
    """The delimiter, and each row with the line that it starts on. One column gets a tab."""
    # Python's csv module ends lines so on Windows, unless it is told not to.
    lines = io.StringIO(text.replace("\r\r\n", "\n"), newline="")

    def numbered(mark: str, strict: bool, quote: str | None = '"') -> Iterator[tuple[int, Row]]:
        lines.seek(0)
        kept = itertools.islice(lines, skip, None)
        body = (line.lstrip(" ") if line.isspace() else line for line in kept)
        reader = csv.reader(
            body, delimiter=mark, quotechar=quote, skipinitialspace=True, strict=strict
        )
        line = skip + 1
        try:
            for row in reader:
                yield line, row
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line}: a quotation mark is not closed properly ({error})."
            ) from None

    delimiter = delimiter or max(DELIMITERS, key=lambda mark: _evenness(numbered(mark, False)))
    first = itertools.islice(numbered(delimiter, False), LOOKED_AT)
    check_size(text.count("\n"), max((len(row) for _, row in first), default=0), name)
    try:
        return delimiter, list(numbered(delimiter, True))
    except InputError:
        if delimiter != "\t" or "\t" not in text:
            raise
        # The standard for TSV has no quoting, although spreadsheets and pandas use it.
        return delimiter, list(numbered(delimiter, True, quote=None))


def _evenness(numbered: Iterator[tuple[int, Row]]) -> float:
    """How often a row is split into as many cells as the one above. 0 if few are split at all.

    The sniffers of csv, CleverCSV and DuckDB misread 1;a, b, c as three cells, or fail on a title.
    """
    widths = [len(row) for _, row in itertools.islice(numbered, SAMPLED_ROWS) if row]
    if sum(width > 1 for width in widths) <= len(widths) / 3:
        return 0
    even = sum(above == width > 1 for above, width in itertools.pairwise(widths))
    return (1 + even) / len(widths)


def _has_decimal_commas(rows: list[Row], reading: Reading, name: str) -> bool:
    """Whether rows that were split at commas are one column of numbers, such as 1,5."""
    texts = [",".join(row) for row in rows]
    start = next((place for place, text in enumerate(texts) if ONE_NUMBER.fullmatch(text)), 0)
    if not rows or not all(
        ONE_NUMBER.fullmatch(t) or t.casefold() in MISSING for t in texts[start:]
    ):
        return False
    if reading.decimal == ",":
        return True
    if start:
        return len(rows[start - 1]) == 1  # The header has one name.
    if reading.decimal or any("." in row[0] for row in rows):
        return False
    raise InputError(
        f"{name}: {texts[0]!r} may be one number or two. Use --decimal , or --delimiter ,"
    )


def _has_spaced_columns(header: str, column: Sequence[str]) -> bool:
    """Whether each cell of a lone column has several parts, as many as its name, like 1 200."""
    cells = [cell.split() for cell in column[:LOOKED_AT] if cell]
    widths = set(map(len, cells))
    if header != "column 0":
        widths.add(len(header.split()))
    if not cells or len(widths) > 1 or widths == {1}:
        return False
    return all(map(is_figure, cells[0])) and not DATE.fullmatch(" ".join(cells[0]))


def read_workbook(file: IO[bytes], reading: Reading, name: str) -> Source:
    calamine = require("python_calamine", "Reading workbooks", "python-calamine")
    try:
        with zipfile.ZipFile(file) as archive:
            check_bytes(sum(part.file_size for part in archive.infolist()), f"{name}, unpacked,")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
            file.seek(0)
            sheet = _chosen_sheet(calamine.CalamineWorkbook.from_filelike(file), reading, name)
            _check_formulas(archive, sheet.name, name)
    except (*DAMAGE, calamine.CalamineError) as error:
        raise InputError(f"{name} cannot be read as a workbook: {error}") from None
    check_size(sheet.height, sheet.width, name)
    # Empty rows share one list, since a stray cell far below the table leaves a million of them.
    empty = [""] * sheet.width
    rows = [
        empty if row == empty else [as_cell(getattr(c, "value", c), reading.decimal) for c in row]
        for row in sheet.iter_rows(preserve_errors=True)
    ]
    merged, (skipped, _) = _fill_merged_cells(rows, sheet), sheet.start or (0, 0)
    skipped = max(reading.skip or 0, skipped)
    return under_header(enumerate(rows[skipped:], skipped + 1), reading, name, merged)


def _fill_merged_cells(rows: list[Row], sheet: "CalamineSheet") -> set[int]:
    """Give each cell of a merged range its value, and return the lines that lead into the next."""
    is_used = functools.cache(lambda column: any(row[column] for row in rows))
    (_, margin), leading = sheet.start or (0, 0), set[int]()
    for (top, left), (bottom, right) in sorted(sheet.merged_cell_ranges):
        left, right = left - margin, min(right - margin, sheet.width - 1)
        if top >= len(rows) or not 0 <= left <= right or not (value := rows[top][left]):
            continue
        # A title is alone in its row, and a column with no cell of its own only adds width.
        is_title = sum(map(bool, rows[top])) == 1
        columns = [left] if is_title else list(filter(is_used, range(left, right + 1)))
        for place in range(top, min(bottom + 1, len(rows))):
            rows[place] = rows[place].copy()
            for column in columns:
                rows[place][column] = value
            if place < bottom or len(columns) > 1:
                leading.add(place + 1)
    return leading


def _chosen_sheet(book: "CalamineWorkbook", reading: Reading, name: str) -> "CalamineSheet":
    names = [s.name for s in book.sheets_metadata if s.visible == type(s.visible).Visible]
    if reading.sheets and not (names := meant(reading.sheets, book.sheet_names)):
        raise InputError(f"{name} has no sheet {reading.sheets[0]!r}. It has {book.sheet_names}.")
    sheets = [book.get_sheet_by_name(title, load_merged_cells=True) for title in names]
    if not (sheets := [sheet for sheet in sheets if sheet.height]):
        raise InputError(f"{name} has no cells in {names}. Its sheets are {book.sheet_names}.")
    longest, *others = sorted(sheets, key=lambda sheet: -sheet.height)
    if others and longest.height < LONGER * others[0].height:
        raise InputError(f"{name} has the sheets {[s.name for s in sheets]}. Use --sheet NAME.")
    if others:
        reading.note(f"{name}: read the longest sheet, {longest.name!r}. See --sheet.")
    return longest


def _check_formulas(archive: zipfile.ZipFile, title: str, name: str) -> None:
    """Programs that write formulas save no result, or save 0 and ask for a recalculation."""
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    sheet = {sheet.get("name"): sheet for sheet in book.iterfind("{*}sheets/*")}[title]
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    part = {link.get("Id"): link.attrib["Target"] for link in links}[link]
    content = archive.read(part[1:] if part.startswith("/") else f"xl/{part}")
    if not re.search(rb"[<:]f[\s/>]", content):
        return
    is_stale = any(element.get("fullCalcOnLoad") in ("1", "true") for element in book)
    for _, row in ElementTree.iterparse(io.BytesIO(content)):
        if row.tag.endswith("}row"):
            for cell in row.iterfind("*[{*}f]"):
                result, is_text = cell.findtext("{*}v"), cell.get("t") == "str"
                if result is None or not (result or is_text) or (is_stale and result == "0"):
                    raise InputError(
                        f"{name}, cell {cell.get('r')}: its formula has no saved result. Open the "
                        "workbook in a spreadsheet program, recalculate it, and save it."
                    )
            row.clear()
