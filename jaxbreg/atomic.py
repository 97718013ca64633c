"""Writing that a crash cannot leave half done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes its name only once it is whole."""
    partial = partial_name(path)
    try:
        with partial.open("wb") as file:
            yield file
            commit(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def commit(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
