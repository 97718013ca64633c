"""From a text file to its columns of cells: the encoding, the delimiter and the header."""

import contextlib
import csv
import gc
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.cells import AMOUNT, DATE, MISSING, tidied
from jaxbreg.applications.tables.messages import note
from jaxbreg.applications.tables.options import Reading
from jaxbreg.estimators.tables.table import check_size
from jaxbreg.extras import require

MOST_TEXT_BYTES = 500_000_000
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
DELIMITERS = [",", ";", "\t", "|"]
TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)

Row = list[str]


class Layout(NamedTuple):
    names: list[str]
    columns: list[Sequence[str]]
    lines: list[int]  # where each row starts
    delimiter: str

    @classmethod
    def of(cls, path: Path, reading: Reading) -> "Layout":
        with _for_many_cells():
            text = _decoded(path, reading.encoding)
            delimiter = reading.delimiter or _delimiter(text, reading, path)
            lines, rows = _rows(text, delimiter, reading.skip or 0, path)
            del text
            first = 0 if reading.skip is not None else _header_place(rows, lines)
            if len(rows) <= first + 1:
                raise InputError(f"{path} has no rows of data.")
            if first:
                note(
                    f"{path}: the table starts on line {lines[first]}. Use --skip to say otherwise."
                )
            names = [" ".join(name.split()) for name in rows[first]]
            has_header = reading.skip is not None or _names_columns(
                names, rows[first + 1 : first + 6]
            )
            if not has_header or names == list(map(str, range(len(names)))):
                names = [f"column {j}" for j in range(len(names))]
            lines, rows = lines[first + has_header :], rows[first + has_header :]
            _check_rows(rows, lines, names, path)
            # A trailing delimiter makes a column of nothing.
            every = zip(names, itertools.zip_longest(*rows, fillvalue=""), strict=False)
            kept = [(name, cells) for name, cells in every if name or any(map(str.strip, cells))]
            return cls([name for name, _ in kept], [cells for _, cells in kept], lines, delimiter)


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


def _decoded(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise InputError(
            f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, the limit for text. Use Parquet."
        )
    from_path = require("charset_normalizer", "Reading CSV", "charset-normalizer").from_path
    # Its judge of messiness is off: tables look messy to it, and these few cannot be confused.
    candidates = [encoding] if encoding else ENCODINGS
    found = from_path(
        path, cp_isolation=candidates, threshold=1e9, preemptive_behaviour=False
    ).best()
    if found is None or "\0" in (text := str(found)):
        raise InputError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, or holds a NUL. "
            "Use --encoding."
        )
    return text


def _delimiter(text: str, reading: Reading, path: Path) -> str:
    """A table of one column gets a tab, which splits nothing."""
    lines = list(filter(str.strip, text[:30_000].splitlines()[reading.skip :]))[:100]
    if len(lines) < 2:
        return "\t"
    dialect = require("clevercsv", "Reading CSV").Sniffer().sniff("\n".join(lines), DELIMITERS)
    found = dialect.delimiter if dialect else ""
    figures = [line for line in lines if re.fullmatch(r"[-+]?[\d.]+(,\d+)?\s*", line)]
    heads = lines[: len(lines) - len(figures)]
    if found == "," and len(heads) <= 3 and figures == lines[len(heads) :]:
        # With decimal commas one column looks like two, except in its header.
        if reading.decimal == "," or (heads and "," not in heads[-1]):
            return "\t"
        pointless = not any("." in line for line in figures)
        if pointless and not reading.decimal and (not heads or ", " in heads[-1]):
            raise InputError(
                f"{path}: {figures[0]!r} may be one number or two. Use --decimal , or --delimiter ,"
            )
    widths = {len(line.split()) for line in lines}
    if not found and len(widths) == 1 and widths != {1} and all(map(_is_figure, lines[1].split())):
        raise InputError(
            f'{path} may have spaces between columns. Use --delimiter " " or --delimiter tab.'
        )
    return found or "\t"


def _rows(text: str, delimiter: str, skip: int, path: Path) -> tuple[list[int], list[Row]]:
    """The rows that are not empty, and their lines."""
    kept = itertools.islice(io.StringIO(text, newline=""), skip, None)
    body = (line.lstrip(" ") if line.isspace() else line for line in kept)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    lines, rows, empty, line = [], [], 0, skip + 1
    try:
        for row in reader:
            if any(map(str.strip, row)) or row == [""]:
                lines.append(line)
                rows.append(row)
                if len(rows) in (2, 50):
                    check_size(text.count("\n"), len(row), str(path))
            else:
                empty += len(row) > 1
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quotation mark is not closed properly ({error})."
        ) from None
    if empty:
        note(f"{path}: skipped {empty:,} rows with nothing in any cell")
    # A lone pair of quotes is a missing cell in a table of one column, and nothing in any other.
    if any(len(row) > 1 for row in rows[-100:]):
        return list(itertools.compress(lines, map(any, rows))), list(filter(any, rows))
    return lines, rows


def _header_place(rows: list[Row], lines: list[int]) -> int:
    """The first row that is as wide as the table and mostly filled, or a better one below."""
    width = Counter(map(len, rows[-100:])).most_common(1)[0][0] if rows else 0
    filled = [sum(map(bool, map(str.strip, row))) for row in rows[:100]]

    def is_title(row: Row, count: int) -> bool:
        sparse = count <= max(filled) / 2 and bool(row[0].strip()) or len(row) < width - 1
        return (count < max(filled) and sparse and not _is_figure(row[0])) or row[0].startswith(
            "sep="
        )

    first = next((i for i, count in enumerate(filled) if not is_title(rows[i], count)), 0)
    for place in range(first + 1, min(first + 6, len(rows) - 1)):
        row, below = rows[place], list(zip(*rows[place + 1 : place + 101], strict=False))
        if len(row) < width - 1 or any(map(_is_figure, row)):
            continue
        apart = lines[place] > lines[place - 1] + 1 and lines[place + 1] == lines[place] + 1
        named = all(cell.strip().casefold() not in MISSING for cell in row)
        unlike = all(name not in cells for name, cells in zip(row, below, strict=False))
        repeats = any(len(cells) >= 20 and len(set(cells)) <= len(cells) / 4 for cells in below)
        above_figures = any(all(map(_is_figure, cells[:5])) for cells in below)
        was_title = apart or width == 1 or filled[place - 1] < filled[place]
        if named and unlike and (above_figures and was_title or apart and repeats):
            return place
    return first


def _is_figure(cell: str) -> bool:
    amount = AMOUNT.fullmatch(cell := tidied(cell))
    return bool(DATE.fullmatch(cell) or amount and not cell[-1].isalpha())


def _names_columns(row: Row, below: list[Row]) -> bool:
    """Numbers do so only if they count the columns, or are years in a row above other numbers."""
    given = [cell for cell in row if cell.casefold() not in MISSING]
    if not given or not all(map(_is_figure, given)):
        return True
    start = int(row[0]) if row[0].isdecimal() else -1
    counts = len(row) > 1 and row == [str(start + j) for j in range(len(row))]
    return counts and (
        start == 0 or 1900 <= start <= 2100 and not any(r[0][:2] == row[0][:2] for r in below)
    )


def _check_rows(rows: list[Row], lines: list[int], names: list[str], path: Path) -> None:
    for line, row in zip(lines, rows, strict=True):
        if len(row) != len(names) and (
            any(map(str.strip, row[len(names) :])) or any(names[len(row) :])
        ):
            raise InputError(
                f"{path}, line {line}: it has {len(row)} cells, but the header has {len(names)}. "
                "Correct it, or use --delimiter or --skip."
            )
    label = next(filter(str.strip, rows[-1]), "")
    if TOTAL.fullmatch(label.strip()) and not any(label in row for row in rows[:-1]):
        raise InputError(
            f"{path}, line {lines[-1]}: {label!r} looks like a row of totals. Remove it."
        )
