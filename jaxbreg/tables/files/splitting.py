"""From a text file's bytes to rows of cells."""

import codecs
import csv
import io
import itertools
import json
import os
from collections.abc import Iterator
from typing import IO, Any

from jaxbreg.config import InputError
from jaxbreg.data.frames.table import MOST_ROWS
from jaxbreg.extras import require
from jaxbreg.tables.files.opening import check_bytes

DELIMITERS = ["\t", ";", "|", ","]  # a tie goes to the one that is rarer inside cells
SAMPLED_ROWS = 200


def decoded(file: IO[bytes], encoding: str | None, name: str) -> str:
    """Unicode in any form, or else the named encoding, or else Windows-1252."""
    check_bytes(os.fstat(file.fileno()).st_size, name)
    lines = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    if lines > MOST_ROWS + 1:
        raise InputError(f"{name} has {lines:,} lines. The limit is {MOST_ROWS:,} rows.")
    file.seek(0)
    data = file.read() or b"\n"
    expected = [json.detect_encoding(data), encoding or "windows-1252"]
    soup = require("bs4", "Reading text", "beautifulsoup4")
    found = soup.UnicodeDammit(data, user_encodings=expected)
    used = codecs.lookup(found.original_encoding).name
    if found.contains_replacement_characters or not used.startswith(
        ("utf", codecs.lookup(expected[1]).name)
    ):
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or {expected[1]}. Use --encoding.")
    if (place := (text := found.unicode_markup).find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise InputError(f"{name}, line {line}: it holds a NUL. Remove it, or use --encoding.")
    return text


def split(
    text: str, delimiter: str | None, skip: int, name: str
) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """The delimiter, and each row with the line that it starts on. One column gets a tab."""
    # Python's csv module ends lines so on Windows, unless it is told not to.
    lines = io.StringIO(text.replace("\r\r\n", "\n"), newline="")

    def parsed(delimiter: str, strict: bool = False) -> Any:
        lines.seek(0)
        kept = itertools.islice(lines, skip, None)
        body = (line.lstrip(" ") if line.isspace() else line for line in kept)
        return csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=strict)

    delimiter = delimiter or max(DELIMITERS, key=lambda mark: _evenness(parsed(mark)))
    reader = parsed(delimiter, strict=True)

    def rows() -> Iterator[tuple[int, list[str]]]:
        line = skip + 1
        try:
            for row in reader:
                yield line, row
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line}: a quotation mark is not closed properly ({error})."
            ) from None

    return delimiter, rows()


class Figure(str):
    """A cell that was stored as a number, so that its point is no thousands mark."""

    __slots__ = ()


def as_text(value: Any, decimal: str | None) -> str:
    """A value from a workbook or JSON, as a cell of CSV. It then means the same in each."""
    if isinstance(value, float):
        return Figure(repr(value).removesuffix(".0").replace(".", decimal or "."))
    if isinstance(value, bool | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _evenness(rows: Iterator[list[str]]) -> float:
    """How often a row is split into as many cells as the one above. 0 if few are split at all.

    The sniffers of csv, CleverCSV and DuckDB misread 1;a, b, c as three cells, or fail on a title.
    """
    widths = [len(row) for row in itertools.islice(rows, SAMPLED_ROWS) if row]
    if sum(width > 1 for width in widths) <= len(widths) / 3:
        return 0
    return (1 + sum(above == width > 1 for above, width in itertools.pairwise(widths))) / len(
        widths
    )
