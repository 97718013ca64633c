"""A source's rows with one more column."""

import contextlib
import csv
import datetime
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from jaxbreg.atomic import partial_name, replacing
from jaxbreg.config import InputError
from jaxbreg.data.frames.cells import MISSING
from jaxbreg.extras import require
from jaxbreg.tables.files.formats import flat_columns
from jaxbreg.tables.files.source import Source, TypedCell, status_of

if TYPE_CHECKING:
    import pyarrow

T = TypeVar("T")

# Seven digits after a plus are a telephone number.
SIGNED_NUMBER = re.compile(r"(?!\+\d{7})[-+][$€£¥₹]?[\d.,]+([eE][-+]?\d+)?( ?[%$€£¥₹])?")


def check_output(out: Path, inputs: Iterable[Path], suffixes: Iterable[str]) -> None:
    """Refuse a file that cannot or must not be written, before any work is done."""
    if out.suffix.lower() not in suffixes:
        raise InputError(f"{out} must end in one of {', '.join(suffixes)}.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist.")
    written = [path for path in (out, partial_name(out), *out.resolve().parents) if path.exists()]
    if any(os.path.samestat(status_of(given), path.stat()) for given in inputs for path in written):
        raise InputError(
            f"{out} would overwrite an input, or add to its folder. Choose another name."
        )


def write_with_column(source: Source, name: str, values: np.ndarray, out: Path) -> None:
    stored = source.stored
    assert stored is not None
    with replacing(out) as file:
        if out.suffix.lower() == ".parquet":
            if isinstance(stored, dict):
                typed = {key: _typed(cells, source) for key, cells in stored.items()}
                stored = require("pyarrow", "Writing Parquet").table(typed)
            require("pyarrow.parquet", "Writing Parquet").write_table(
                stored.append_column(name, [values]), file
            )
            return
        if not isinstance(columns := stored, dict):
            flat = flat_columns(stored)
            columns = dict(zip(flat.column_names, map(_listed, flat.columns), strict=True))
        delimiter = source.delimiter.replace("\t", "") or ","
        added = (repr(value).replace(".", source.decimal or ".") for value in values.tolist())
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter="\t" if out.suffix.lower() == ".tsv" else delimiter)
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


def _typed(cells: Sequence[str], source: Source) -> "pyarrow.Array":
    """A column in the one type that its cells were stored in, and otherwise as their text."""
    arrow = require("pyarrow", "Writing Parquet")
    with contextlib.suppress(ValueError, OverflowError):
        if source.delimiter:
            return arrow.array(_numbers(cells, source.decimal or "."))
        values = [cell.value if isinstance(cell, TypedCell) else cell or None for cell in cells]
        kinds = set(map(type, values)) - {type(None)}
        if kinds == {int, float} or (len(kinds) == 1 and list not in kinds):
            return arrow.array(values)
    return arrow.array([cell or None for cell in cells], "string")


def _numbers(cells: Sequence[str], decimal: str) -> list[float | None]:
    """Text as numbers, if one format gives every cell back. So 007, or 1.10 beside 1.1, raises."""
    given = {cell: cell.replace(decimal, ".") for cell in cells if cell.casefold() not in MISSING}
    if not given or (decimal != "." and "." in "".join(given)):
        raise ValueError("It has no figures, or its points mark thousands.")
    texts, places = given.values(), len(next(iter(given.values())).partition(".")[2])
    is_whole = all(text.lstrip("-").isdecimal() and str(int(text)) == text for text in texts)
    is_fixed = all(f"{float(text):.{places}f}" == text for text in texts)
    if not (is_whole or is_fixed or all(repr(float(t)) in (t, f"{t}.0") for t in texts)):
        raise ValueError("A cell is more than its number.")
    return [(int if is_whole else float)(given[cell]) if cell in given else None for cell in cells]


def inert(cell: T) -> T | str:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    if not isinstance(cell, str) or len(cell) < 2:
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + cell if is_formula and not SIGNED_NUMBER.fullmatch(cell.strip()) else cell
