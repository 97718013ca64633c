"""From a text file's bytes to rows of cells."""

import codecs
import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxbreg.applications.config import InputError
from jaxbreg.extras import require

MOST_TEXT_BYTES = 500_000_000
DELIMITERS = ["\t", ";", "|", ","]  # a tie goes to the one that is rarer inside cells
SAMPLED_ROWS = 200


def decoded(path: Path, encoding: str | None) -> str:
    """Unicode in any form, or else the named encoding, or else Windows-1252."""
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise InputError(
            f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, the limit for text. Use Parquet."
        )
    data = path.read_bytes() or b"\n"
    expected = [json.detect_encoding(data), encoding or "windows-1252"]
    soup = require("bs4", "Reading CSV", "beautifulsoup4")
    found = soup.UnicodeDammit(data, user_encodings=expected)
    used = codecs.lookup(found.original_encoding).name
    if found.contains_replacement_characters or not used.startswith(
        ("utf", codecs.lookup(expected[1]).name)
    ):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or {expected[1]}. Use --encoding.")
    if (place := (text := found.unicode_markup).find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise InputError(f"{path}, line {line}: it holds a NUL. Remove it, or use --encoding.")
    return text


def split(
    text: str, delimiter: str | None, skip: int, path: Path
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
                f"{path}, line {line}: a quotation mark is not closed properly ({error})."
            ) from None

    return delimiter, rows()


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
