"""Which of a file's rows are its header and its data."""

import contextlib
import csv
import gc
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from jaxbreg.config import InputError
from jaxbreg.data.frames.amounts import AMOUNT
from jaxbreg.data.frames.cells import MISSING, tidied
from jaxbreg.data.frames.dates import CLOCK, DATE
from jaxbreg.data.frames.table import check_size
from jaxbreg.tables.files.json_lines import record_rows
from jaxbreg.tables.files.messages import note
from jaxbreg.tables.files.opening import MOST_BYTES
from jaxbreg.tables.files.options import Reading
from jaxbreg.tables.files.splitting import decoded, split
from jaxbreg.tables.files.workbooks import sheet_rows

TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
UNIT = re.compile(
    r"[(\[].+[)\]]|[%$€£¥₹]|°[CF]?|USD|EUR|GBP|CHF|(?!n/)[^\W\d]{1,4}/[^\W\d]{1,3}\^?\d?"
    r"|[kcmμn]?(?:[gmslLVWJ]|Hz|Pa|Wh|mol)[23]?|mmHg|bpm|ppm|lbs?|oz|ft|in|mi|mph|[kMG]B"
    r"|sec|min|h|hrs?|(?:second|minute|hour|day|week|month|year|yr)s?|percent|(?i:y+-m+-d+)"
)
ONE_NUMBER = re.compile(r"[-+]?[\d.]+(,\d+([eE][-+]?\d+)?)?\s*")
LOOKED_AT = 100  # rows, to tell what the columns hold

Row = list[str]


class NoRowsError(InputError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} has no rows of data.")


class FileLayout(NamedTuple):
    names: list[str]
    columns: list[Sequence[str]]
    lines: list[int]  # where each row starts
    delimiter: str = ","

    @classmethod
    def of_text(cls, file: IO[bytes], reading: Reading, path: str) -> "FileLayout":
        with _for_many_cells():
            text = decoded(file, reading.encoding, path)
            delimiter, numbered = split(text, reading.delimiter, reading.skip or 0, path)
            lines, rows = _filled_rows(numbered, text.count("\n"), path)
            trailing = text.count("\n", len(text.rstrip())) - 1
            del text
            if delimiter == "," and not reading.delimiter and _is_one_column(rows, reading, path):
                delimiter, rows = ";", [[",".join(row)] for row in rows]
            names, lines, rows = _under_header(lines, rows, reading, path)
            if len(names) == 1 and trailing > 0:
                note(f"{path}: left out {trailing:,} blank lines at the end. Write NA to keep one.")
            if len(names) == 1 and not reading.delimiter:
                _check_spaces(names[0], rows, path)
            return cls._of(names, lines, rows)._replace(delimiter=delimiter)

    @classmethod
    def of_workbook(cls, file: IO[bytes], reading: Reading, path: str) -> "FileLayout":
        with _for_many_cells():
            lines, rows = _filled_rows(sheet_rows(file, reading, path), 0, path)
            return cls._of(*_under_header(lines, rows, reading, path))

    @classmethod
    def of_json_lines(cls, file: IO[bytes], reading: Reading, path: str) -> "FileLayout":
        with _for_many_cells():
            keys, numbered = record_rows(decoded(file, reading.encoding, path), reading, path)
            lines, rows = _filled_rows(numbered, 0, path)
            if not rows:
                raise NoRowsError(path)
            return cls._of(_names(keys), lines, rows)

    @classmethod
    def _of(cls, names: list[str], lines: list[int], rows: list[Row]) -> "FileLayout":
        # A trailing delimiter makes a column of nothing.
        every = zip(names, itertools.zip_longest(*rows, fillvalue=""), strict=False)
        kept = [(name, cells) for name, cells in every if name or any(map(str.strip, cells))]
        return cls([name for name, _ in kept], [cells for _, cells in kept], lines)


def _under_header(
    lines: list[int], rows: list[Row], reading: Reading, path: str
) -> tuple[list[str], list[int], list[Row]]:
    """The columns' names, and the lines and rows of data."""
    # A lone pair of quotes is a missing cell in one column, and nothing among several.
    if any(len(row) > 1 for row in rows[-LOOKED_AT:]):
        lines, rows = [*itertools.compress(lines, map(any, rows))], [*filter(any, rows)]
    first = 0 if reading.skip is not None else _header_place(rows, lines)
    if len(rows) <= first + 1:
        raise NoRowsError(path)
    if first:
        _check_header(rows[first - 1 : first + LOOKED_AT], lines[first], path)
        note(f"{path}: the table starts on line {lines[first]}. Use --skip to say otherwise.")
    lines, rows = lines[first:], rows[first:]
    names = _names(rows[0])
    has_header = reading.skip is not None or _names_columns(names, rows[1:6])
    if not has_header or names == list(map(str, range(len(names)))):
        names = [f"column {j}" for j in range(len(names))]
    lines, rows = _data_rows(lines, rows, has_header, path)
    _check_rows(rows, lines, names, path)
    return names, lines, rows


def _names(header: Row) -> list[str]:
    return [" ".join(tidied(name).split()) for name in header]


@contextlib.contextmanager
def _for_many_cells() -> Iterator[None]:
    """Allow long cells, and keep the collector from scanning millions of them again and again."""
    before = csv.field_size_limit(MOST_BYTES)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        csv.field_size_limit(before)


def _filled_rows(
    numbered: Iterable[tuple[int, Row]], about: int, path: str
) -> tuple[list[int], list[Row]]:
    """The rows that are not empty, and their lines. There are `about` so many."""
    lines, rows, empty = [], [], 0
    for line, row in numbered:
        if any(map(str.strip, row)) or row == [""]:
            lines.append(line)
            rows.append(row)
            if len(rows) in (2, 50):
                check_size(about, len(row), path)
        else:
            empty += len(row) > 1
    if empty:
        note(f"{path}: skipped {empty:,} rows with nothing in any cell")
    return lines, rows


def _is_one_column(rows: list[Row], reading: Reading, path: str) -> bool:
    """Whether the commas are decimal marks, as they are under a header of one name."""
    are_numbers = [bool(ONE_NUMBER.fullmatch(",".join(row))) for row in rows[:LOOKED_AT]]
    start = are_numbers.index(True) if any(are_numbers) else 0
    below = (",".join(row) for row in rows[start:LOOKED_AT])
    if not rows or not all(ONE_NUMBER.fullmatch(t) or t.casefold() in MISSING for t in below):
        return False
    if reading.decimal == "," or (start and len(rows[start - 1]) == 1):
        return True
    if not start and not reading.decimal and not any("." in row[0] for row in rows):
        raise InputError(
            f"{path}: {','.join(rows[0])!r} may be one number or two. "
            "Use --decimal , or --delimiter ,"
        )
    return False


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
        # A comma splits the title "Sales, March 2024" into as many cells as two columns have.
        apart = apart or (width == 2 and place == first + 1 and _is_figure(rows[first][-1]))
        apart = apart or rows[place - 1][0].startswith("# ")
        named = all(map(_is_given, row))
        unlike = all(name not in cells for name, cells in zip(row, below, strict=False))
        repeats = any(len(cells) >= 20 and len(set(cells)) <= len(cells) / 4 for cells in below)
        above_figures = any(map(_holds_figures, below))
        was_title = _is_name(row[0]) if width == 1 else apart or filled[place - 1] < filled[place]
        if named and unlike and (above_figures and was_title or apart and repeats and width > 1):
            return place
    return first


def _is_figure(cell: str) -> bool:
    amount = AMOUNT.fullmatch(cell := tidied(cell))
    return bool(DATE.fullmatch(cell) or CLOCK.fullmatch(cell) or amount and not cell[-1].isalpha())


def _is_name(cell: str) -> bool:
    """Above a lone column of figures, a word might instead be its unit."""
    return cell[:1].isalpha() and cell.casefold() != "inf" and not UNIT.fullmatch(tidied(cell))


def _is_given(cell: str) -> bool:
    return tidied(cell).casefold() not in MISSING


def _holds_figures(cells: Iterable[str], share: float = 1) -> bool:
    given = list(filter(_is_given, cells))
    return bool(given) and sum(map(_is_figure, given)) >= share * len(given)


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


def _data_rows(
    lines: list[int], rows: list[Row], has_header: bool, path: str
) -> tuple[list[int], list[Row]]:
    """Without the header, its repeats, a row of units under it, or footnotes."""
    top, end = int(has_header), len(rows)
    if has_header and _are_units(rows[1], rows[2 : 2 + LOOKED_AT]):
        note(
            f"{path}, line {lines[1]}: left out a row of units, {', '.join(filter(None, rows[1]))}"
        )
        top = 2
    if len(rows[0]) == 1:
        return _with_blank_cells(lines[max(top - 1, 0) :], rows[max(top - 1, 0) :], top > 0, path)
    start = end
    while start > top + 1 and not any(rows[start - 1][1:]) and not _is_figure(rows[start - 1][0]):
        start -= 1
        if lines[start] > lines[start - 1] + 1 and rows[start][0] not in (
            r[0] for r in rows[:start]
        ):
            note(f"{path}: left out the footnotes from line {lines[start]} on")
            end = start
            break
    kept = [place for place in range(top, end) if not has_header or rows[place] != rows[0]]
    if len(kept) < end - top:
        note(f"{path}: left out {end - top - len(kept):,} repeats of the header")
    if not kept:
        raise NoRowsError(path)
    return [lines[place] for place in kept], [rows[place] for place in kept]


def _are_units(row: Row, below: list[Row]) -> bool:
    """Whether its words above columns of figures are units, and not one row's odd values."""
    columns = zip(row, zip(*below, strict=False), strict=False)
    headed = [(c, cells) for c, cells in columns if _is_given(c) and not _is_figure(c)]
    once = [(tidied(cell), cells) for cell, cells in headed if cell not in cells]
    known = len({w for w, cells in once if UNIT.fullmatch(w) and _holds_figures(cells, share=0.8)})
    if any(map(_is_figure, row)):  # a ratio's unit is 1
        return known > 1
    alone = len(row) > 1 and sum(map(_is_given, row)) == 1
    words = {word for word, cells in once if _holds_figures(cells)}
    recurs = len(once) < len(headed)  # as values do, and units do not
    return bool(known or (not recurs and (len(words) > 1 or (words and alone))))


def _with_blank_cells(
    lines: list[int], rows: list[Row], has_header: bool, path: str
) -> tuple[list[int], list[Row]]:
    """In a table of one column, a blank line above the last value is a missing cell."""
    spans = [1 + row[0].count("\n") for row in rows]
    blanks = [
        range(line + span, after)
        for line, span, after in zip(lines, spans, lines[1:], strict=False)
    ]
    if len(blanks) > 3 and all(len(gap) == 1 for gap in blanks[1:]):
        raise InputError(
            f"{path}: every other line is blank, which may be spacing or missing cells. "
            "Remove the blank lines, or write NA in them."
        )
    cells = dict(zip(lines[has_header:], rows[has_header:], strict=True))
    if missing := {line: [""] for gap in blanks for line in gap}:
        note(f"{path}: read {len(missing):,} blank lines as missing cells")
    lines = sorted(cells := cells | missing)
    return lines, [cells[line] for line in lines]


def _check_header(rows: list[Row], line: int, path: str) -> None:
    """One column of cells like a|b, under its name, looks like a table under a title."""
    title, header, *below = rows
    pairs = (pair for row in below if row != header for pair in zip(header, row, strict=False))
    recurs = any(name == cell and _is_name(name) and _is_given(name) for name, cell in pairs)
    if len(title) == 1 and (recurs or below.count(header) > 4):
        raise InputError(
            f"{path}, line {line}: it may be the header, or data. Use --skip, or --delimiter tab "
            "for a single column."
        )


def _check_spaces(name: str, rows: list[Row], path: str) -> None:
    parts = [row[0].split() for row in rows[:LOOKED_AT] if row[0]]
    widths = {len(own) for own in parts}
    fits = name == "column 0" or widths == {len(name.split())}
    even = len(widths) == 1 and widths != {1}
    if even and fits and all(map(_is_figure, parts[0])) and not DATE.fullmatch(" ".join(parts[0])):
        raise InputError(
            f'{path} may have spaces between columns. Use --delimiter " " or --delimiter tab.'
        )


def _check_rows(rows: list[Row], lines: list[int], names: list[str], path: str) -> None:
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
