"""From a text file's bytes to rows of cells."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from jaxbreg.applications.config import InputError
from jaxbreg.extras import require

MOST_TEXT_BYTES = 500_000_000
DELIMITERS = [",", ";", "\t", "|"]
# The first 100 rows. Quoted line breaks do not end one.
FIRST_ROWS = re.compile(r'(?:(?:[^"\r\n]++|"[^"]*+"|")*+[\r\n]*+){,100}')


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
    start = sum(map(len, itertools.islice(lines, skip)))
    if delimiter is None:
        sample = next(FIRST_ROWS.finditer(text, start))[0]
        dialect = require("clevercsv", "Reading CSV").Sniffer().sniff(sample, DELIMITERS)
        delimiter = dialect and dialect.delimiter or "\t"
    body = (line.lstrip(" ") if line.isspace() else line for line in lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)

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
