"""An input as a plain file, whether it is one, a pipe or gzip."""

import contextlib
import gzip
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxbreg.config import InputError

MOST_BYTES = 500_000_000  # of text, of a pipe, and of whatever is unpacked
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


def check_bytes(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{name} is over {MOST_BYTES // 10**6} MB, the limit for text, workbooks and pipes. "
            "Use a Parquet file."
        )


@contextlib.contextmanager
def _copied(stream: Any, name: str) -> Iterator[IO[bytes]]:
    with tempfile.NamedTemporaryFile() as file:
        while chunk := stream.read(2**20):
            check_bytes(file.tell() + len(chunk), name)
            file.write(chunk)
        file.seek(0)
        yield file
