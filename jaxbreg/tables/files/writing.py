"""A source's rows with one more column."""

import csv
import datetime
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxbreg.atomic import partial_name, replacing
from jaxbreg.config import InputError
from jaxbreg.data.frames.amounts import AMOUNT
from jaxbreg.data.frames.table import LONG
from jaxbreg.extras import require
from jaxbreg.tables.files.opening import status_of
from jaxbreg.tables.files.reading import Source

BARE = re.compile(r"\s*-?(?!0\d)[\d.,]+([eE][-+]?\d+)?\s*")


def check_output(out: Path, inputs: Iterable[Path], suffixes: Iterable[str]) -> None:
    """Before any work is done."""
    if out.suffix.lower() not in suffixes:
        raise InputError(f"{out} must end in one of {', '.join(suffixes)}.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist.")
    written = [path for path in (out, partial_name(out)) if path.exists()]
    if any(os.path.samestat(status_of(given), path.stat()) for given in inputs for path in written):
        raise InputError(f"{out} would overwrite an input. Choose another name.")


def write(source: Source, name: str, values: np.ndarray, out: Path) -> None:
    cells = source.cells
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
        writer.writerows(zip(*(map(inert, own) for own in columns.values()), added, strict=True))
        text.detach()


def _listed(column: Any) -> list[Any]:
    """A pyarrow column's cells. Python's own times have no nanoseconds."""
    if column.type == "duration[ns]":
        return [None if t is None else _duration(t) for t in column.cast("int64").to_pylist()]
    is_finer = getattr(column.type, "unit", None) == "ns"
    return (column.cast("string") if is_finer else column).to_pylist()


def _duration(nanoseconds: int) -> str:
    seconds, rest = divmod(nanoseconds, 10**9)
    return f"{datetime.timedelta(seconds=seconds)}" + f".{rest:09}" * bool(rest)


def _typed(source: Source, cells: dict[str, Any]) -> dict[str, Any]:
    """Bare figures as numbers, unless that would lose a leading zero or a digit."""
    typed, arrow = dict(cells), require("pyarrow", "Writing Parquet")
    for name, column in source.table.items():
        given = (
            cell
            for cell, gone in zip(cells[name], np.isnan(column.values), strict=True)
            if not gone
        )
        bare = column.kind == "number" and not column.levels and all(map(BARE.fullmatch, given))
        if bare and np.abs(column.present).max(initial=0) < LONG:
            numbers = arrow.array(column.values, from_pandas=True)
            typed[name] = numbers if (column.present % 1).any() else numbers.cast("int64")
    return typed


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    risky = (
        isinstance(cell, str) and len(cell) > 1 and cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return "'" + cell if risky and not AMOUNT.fullmatch(cell.strip()) else cell
