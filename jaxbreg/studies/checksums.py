"""Checksums of a file that grows a block of lines at a time.

Each entry is a line with a block's number of lines and their SHA-256. Line endings are left out,
since copying a folder to or from Windows can change them.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path


class MismatchError(ValueError):
    """Its message gives the lines that no longer have their checksum."""


def entry(lines: Iterable[bytes]) -> bytes:
    return b"%d %s\n" % _checksum(lines)


def verified_lines(path: Path, checksums: Path) -> int:
    """How many of the file's first lines match, up to the first block that is cut short."""
    total = 0
    with path.open("rb") as file:
        lines = (line for line in file if line.endswith(b"\n"))
        for size, digest in re.findall(rb"\b(\d{1,15}) ([0-9a-f]{64})", checksums.read_bytes()):
            count, found = _checksum(itertools.islice(lines, int(size)))
            if count < int(size):
                break
            if found != digest:
                raise MismatchError(f"lines {total + 1} to {total + count}")
            total += count
    return total


def _checksum(lines: Iterable[bytes]) -> tuple[int, bytes]:
    count, digest = 0, hashlib.sha256()
    for line in lines:
        count += 1
        digest.update(line.rstrip(b"\r\n") + b"\n")
    return count, digest.hexdigest().encode()
