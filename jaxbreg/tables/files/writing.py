"""A source's rows with one more column."""

import csv
import datetime
import io
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from jaxbreg.atomic import partial_name, replacing
from jaxbreg.config import InputError
from jaxbreg.data.frames.amounts import AMOUNT
from jaxbreg.data.frames.table import LONG
from jaxbreg.extras import require
from jaxbreg.tables.files.opening import status_of
from jaxbreg.tables.files.source import Source

if TYPE_CHECKING:
    import pyarrow

T = TypeVar("T")

BARE = re.compile(r"\s*-?(?!0\d)[\d.,]+([eE][-+]?\d+)?\s*")


def check_output(out: Path, inputs: Iterable[Path], suffixes: Iterable[str]) -> None:
    """Refuse a file that cannot or must not be written, before any work is done."""
    if out.suffix.lower() not in suffixes:
        raise InputError(f"{out} must end in one of {', '.join(suffixes)}.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist.")
    written = [path for path in (out, partial_name(out)) if path.exists()]
    if any(os.path.samestat(status_of(given), path.stat()) for given in inputs for path in written):
        raise InputError(f"{out} would overwrite an input. Choose another name.")


def write_with_column(source: Source, name: str, values: np.ndarray, out: Path) -> None:
    cells = source.stored
    assert cells is not None
    with replacing(out) as file:
        if out.suffix.lower() == ".parquet":
            arrow = require("pyarrow", "Writing Parquet")
            table = arrow.table(_typed(source, cells)) if isinstance(cells, dict) else cells
            require("pyarrow.parquet", "Writing Parquet").write_table(
                table.append_column(name, [values]), file
            )
            return
        columns = cells if isinstance(cells, dict) else {n: _listed(cells[n]) for n in source.names}
        delimiter = "\t" if out.suffix.lower() == ".tsv" else source.delimiter.replace("\t", ",")
        added = (repr(value).replace(".", source.decimal or ".") for value in values.tolist())
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(map(inert, [*columns, name]))
        writer.writerows(
            zip(*(map(inert, column) for column in columns.values()), added, strict=True)
        )
        text.detach()


def _listed(column: "pyarrow.ChunkedArray") -> list[object]:
    """A pyarrow column's cells. Python's own times have no nanoseconds."""
    if column.type == "duration[ns]":
        return [None if t is None else _duration(t) for t in column.cast("int64").to_pylist()]
    is_finer = getattr(column.type, "unit", None) == "ns"
    return (column.cast("string") if is_finer else column).to_pylist()


def _duration(nanoseconds: int) -> str:
    seconds, rest = divmod(nanoseconds, 10**9)
    return f"{datetime.timedelta(seconds=seconds)}" + (f".{rest:09}" if rest else "")


def _typed(source: Source, cells: dict[str, Sequence[str]]) -> dict[str, Sequence[object]]:
    """Bare figures as numbers, unless that would lose a leading zero or a digit."""
    typed, arrow = dict[str, Sequence[object]](cells), require("pyarrow", "Writing Parquet")
    for name, column in source.table.items():
        given = itertools.compress(cells[name], ~np.isnan(column.values))
        bare = column.kind == "number" and not column.levels and all(map(BARE.fullmatch, given))
        if bare and np.abs(column.present).max(initial=0) < LONG:
            numbers = arrow.array(column.values, from_pandas=True)
            typed[name] = numbers if (column.present % 1).any() else numbers.cast("int64")
    return typed


def inert(cell: T) -> T | str:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    if not isinstance(cell, str) or len(cell) < 2:
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + cell if is_formula and not AMOUNT.fullmatch(cell.strip()) else cell
