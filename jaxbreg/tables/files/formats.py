"""The cells of a file in any format, as they are stored."""

import contextlib
import csv
import dataclasses
import gc
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.frames.table import check_size, parsed_number
from jaxbreg.extras import require
from jaxbreg.tables.files.delimited import read_delimited
from jaxbreg.tables.files.layout import NoRowsError
from jaxbreg.tables.files.opening import MOST_FILE_BYTES, opened, start_of, text_of
from jaxbreg.tables.files.source import Reading, Source, as_cell
from jaxbreg.tables.files.workbook import read_workbook

if TYPE_CHECKING:
    import pyarrow

# A pipe has no suffix, so each format is also known by how it starts.
SIGNATURES = {
    rb"PAR1": ".parquet",
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04": ".xlsx",
    rb'(\xef\xbb\xbf)?[\s[]*{\s*"': ".jsonl",
}
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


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
        raise NoRowsError(name)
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
