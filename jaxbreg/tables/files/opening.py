"""An input as a plain file, whether it is one, a pipe or gzip."""

import contextlib
import gzip
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxbreg.config import InputError
from jaxbreg.data.frames.table import MOST_ROWS
from jaxbreg.extras import require

MOST_FILE_BYTES = 500_000_000  # This holds for text, a pipe, and whatever is unpacked.
STANDARD_INPUT = Path("-")
GZIP = b"\x1f\x8b"


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def status_of(path: Path) -> os.stat_result:
    return os.fstat(0) if path == STANDARD_INPUT else path.stat()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file on disk, so that an input past the limit takes no memory to refuse."""
    name = name_of(path)
    with contextlib.ExitStack() as stack:
        if path != STANDARD_INPUT:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
        elif sys.stdin:
            file = sys.stdin.buffer
        else:
            raise InputError("Standard input is closed.")
        if path == STANDARD_INPUT or not path.is_file():
            file = stack.enter_context(_copied(file, name))
        if start_of(file).startswith(GZIP):
            try:
                with gzip.open(file) as unpacked:
                    file = stack.enter_context(_copied(unpacked, f"{name}, unpacked,"))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"{name} is damaged or cut short: {error}") from None
        yield file


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start


def text_of(file: IO[bytes], encoding: str | None, name: str) -> str:
    """A file that is not Unicode is read in the given encoding, or else in Windows-1252."""
    check_bytes(os.fstat(file.fileno()).st_size, name)
    lines = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    if lines > MOST_ROWS + 1:
        raise InputError(f"{name} has {lines:,} lines. The limit is {MOST_ROWS:,} rows.")
    file.seek(0)
    soup = require("bs4", "Reading text", "beautifulsoup4")
    # Latin-1 gives every byte a character, so Beautiful Soup never guesses or merges two values.
    encodings = ["utf-8", encoding or "windows-1252", "latin-1"]
    text = soup.UnicodeDammit(file.read() or b"\n", user_encodings=encodings).unicode_markup
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise InputError(
            f"{name}, line {line}: it holds a NUL, which no table of text does. If the file is "
            "one, remove the NUL or save it as UTF-8."
        )
    return text


def check_bytes(size: int, name: str) -> None:
    if size > MOST_FILE_BYTES:
        raise InputError(
            f"{name} is over {MOST_FILE_BYTES // 10**6} MB, the limit for text, workbooks and "
            "pipes. Use a Parquet file."
        )


@contextlib.contextmanager
def _copied(stream: IO[bytes] | gzip.GzipFile, name: str) -> Iterator[IO[bytes]]:
    with tempfile.NamedTemporaryFile() as file:
        while chunk := stream.read(2**20):
            check_bytes(file.tell() + len(chunk), name)
            file.write(chunk)
        file.seek(0)
        yield file
