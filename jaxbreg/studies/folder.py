"""A study's folder, which is fit to resume from at every moment.

Each block of lines in the replicates' file has an entry in checksums.txt, with their number and
their SHA-256. Line endings are left out, because copying to or from Windows can change them.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxbreg import __version__
from jaxbreg.atomic import commit, replacing
from jaxbreg.config import InputError
from jaxbreg.studies.layout import Layout, csv_line
from jaxbreg.studies.plan import Plan, Replicate
from jaxbreg.studies.results import Study
from jaxbreg.studies.summary import tally_cells

FOLDER_FORMAT = 1
RECORD, WHOLE, GROWING = "run.json", "replicates.csv", "replicates.partial"
CHECKSUMS, SUMMARY, FIGURE, LOCK = "checksums.txt", "summary.csv", "errors.png", ".lock"
SUMMARY_ROUNDING = 1e-7  # Another order of summing can change a standard deviation by this much.


@dataclasses.dataclass(frozen=True)
class Folder:
    """The folder for a plan's results."""

    path: Path
    plan: Plan
    layout: Layout

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, unless it holds other results."""
        self._record()  # Another study's folder must not even gain a lock file.
        self.path.mkdir(parents=True, exist_ok=True)
        if other := self.layout.claim(self.path):
            raise self._foreign(other)
        with _locked(self.path):
            self._record()
            yield

    @property
    def is_whole(self) -> bool:
        return (self.path / WHOLE).exists()

    def other_release(self) -> str | None:
        """The version of jaxbreg that last added to the folder, unless that is this one."""
        runs = self._record().get("runs")
        version = runs[-1]["versions"]["jaxbreg"] if runs else __version__
        return None if version == __version__ else version

    def stored(self) -> Iterator[Replicate]:
        """The replicates that are done. Reading them changes no file."""
        path = self.path / (WHOLE if self.is_whole else GROWING)
        if path.exists():
            verified = _verified_lines(path)
            with path.open("rb") as file:
                yield from self.layout.parse(self.plan, itertools.islice(file, verified))

    @contextlib.contextmanager
    def growing(self) -> Iterator[tuple[int, Callable[[list[Replicate]], None]]]:
        """How many replicates are done, and a function that commits the next ones to disk.

        The file takes its final name when the `with` statement ends without an error.
        """
        path, done = self.path / GROWING, sum(1 for _ in self.stored())
        if done and not (self.path / CHECKSUMS).exists():
            _say_unchecked(path)
        self._add_versions()

        def write(text: str) -> None:
            # The lines go first, so that a crash leaves no checksum without its lines.
            file.write(block := text.encode())
            commit(file)
            checksums.write(b"%d %s\n" % _checksum(block.splitlines()))
            commit(checksums)

        def append(replicates: list[Replicate]) -> None:
            nonlocal done
            write(self.layout.lines(self.plan, done, replicates))
            done += len(replicates)

        with path.open("a+b") as file:
            kept = 1 + self.plan.outcome_count(done) if done else 0
            _start_checksums(path, kept)
            file.seek(0)
            file.truncate(sum(map(len, itertools.islice(file, kept))))
            with (self.path / CHECKSUMS).open("ab") as checksums:
                if not done:
                    write(self.layout.header(self.plan) + "\n")
                yield done, append
        path.replace(self.path / WHOLE)

    def summarise(self, significance: float) -> Study:
        """Tally a finished study and write its summary, unless its replicates have been edited."""
        path, expected = self.path / WHOLE, 1 + self.plan.outcome_count()
        verified = _verified_lines(path)

        def all_replicates() -> Iterator[Replicate]:
            lines = 1
            with path.open("rb") as file:
                for outcomes in self.layout.parse(self.plan, file):
                    lines += len(outcomes)
                    yield outcomes
                if lines != expected or any(line.strip() for line in file):
                    raise _edited(path, "its lines are not those of the study")

        result = Study.of(
            tally_cells(self.plan, all_replicates(), significance, self.layout.keeps_outcomes)
        )
        rows = self.layout.summary(result)
        fields = (["" if v is None else str(v) for v in row.values()] for row in rows)
        text = "".join(csv_line(line) + "\n" for line in [rows[0], *fields])
        if verified is None:
            _check_against_summary(path, text)
            _start_checksums(path, expected)
        elif verified != expected:
            raise _edited(path, f"{CHECKSUMS} covers {verified} of its {expected} lines")
        with replacing(self.path / SUMMARY) as output:
            output.write(text.encode())
        return result

    def _record(self) -> dict[str, Any]:
        """The content of run.json, which must be this study's, or else that of a new one."""
        path = self.path / RECORD
        if not path.exists():
            for name in WHOLE, GROWING, CHECKSUMS, SUMMARY, FIGURE:
                if (self.path / name).exists():
                    raise self._foreign(self.path / name)
            return {"format": FOLDER_FORMAT, **self.layout.identity}
        try:
            record = json.loads(path.read_bytes())
            is_newer = record["format"] > FOLDER_FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is not the record of a study. Choose a new {self.layout.option}."
            ) from None
        if is_newer:
            raise InputError(f"{path} has format {record['format']}, which needs a newer jaxbreg.")
        if not self.layout.owns(record):
            raise self._foreign(path)
        return record

    def _foreign(self, file: Path) -> InputError:
        return InputError(
            f"{self.path} holds the {file.name} of another study. "
            f"Choose a new {self.layout.option}."
        )

    def _add_versions(self) -> None:
        packages = {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
        versions = {"jaxbreg": __version__, "python": platform.python_version(), **packages}
        record, run = self._record(), {"backend": jax.default_backend(), "versions": versions}
        if run not in (runs := record.get("runs", [])):
            with replacing(self.path / RECORD) as file:
                file.write(json.dumps(record | {"runs": [*runs, run]}, indent=2).encode())


def _verified_lines(path: Path) -> int | None:
    """How many lines have their checksums, up to the first block that is cut short.

    It is None if the folder has no checksums, which are optional in format 1.
    """
    if not (checksums := path.with_name(CHECKSUMS)).exists():
        return None
    total = 0
    with path.open("rb") as file:
        lines = (line for line in file if line.endswith(b"\n"))
        for size, stored in re.findall(rb"\b(\d{1,15}) ([0-9a-f]{64})", checksums.read_bytes()):
            count, digest = _checksum(itertools.islice(lines, int(size)))
            if count < int(size):
                break
            if digest != stored:
                raise _edited(
                    path, f"lines {total + 1} to {total + count} do not match {CHECKSUMS}"
                )
            total += count
    return total


def _start_checksums(path: Path, lines: int) -> None:
    with path.open("rb") as file, replacing(path.with_name(CHECKSUMS)) as checksums:
        checksums.write(b"%d %s\n" % _checksum(itertools.islice(file, lines)))


def _checksum(lines: Iterable[bytes]) -> tuple[int, bytes]:
    count, digest = 0, hashlib.sha256()
    for line in lines:
        count += 1
        digest.update(line.rstrip(b"\r\n") + b"\n")
    return count, digest.hexdigest().encode()


def _check_against_summary(path: Path, implied: str) -> None:
    """Without checksums, only the stored summary can show that the replicates were edited."""
    if not (summary := path.with_name(SUMMARY)).exists():
        _say_unchecked(path)
        return
    texts = summary.read_bytes().decode(errors="replace"), implied
    old, new = (re.findall(r"[^,\s]+|,", text) for text in texts)
    if len(old) != len(new) or not all(map(_equal_to_rounding, old, new)):
        raise InputError(
            f"{path} does not give the {SUMMARY} beside it, so one of them has been edited or "
            "saved in another form. Restore that one, or move it away to have it made again."
        )


def _equal_to_rounding(old: str, new: str) -> bool:
    try:
        return old == new or math.isclose(float(old), float(new), abs_tol=SUMMARY_ROUNDING)
    except ValueError:
        return False


def _say_unchecked(path: Path) -> None:
    print(f"{path} has no {CHECKSUMS}, so its numbers are taken as they stand.", file=sys.stderr)


def _edited(path: Path, evidence: str) -> InputError:
    return InputError(
        f"{path} has been edited or saved in another form since the study wrote it: {evidence}. "
        "Restore it, or move it away to run the study again."
    )


def _locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another study is running in {folder}.") from None
    except (OSError, NotImplementedError) as error:  # Some clusters' file systems have no locks.
        print(f"Running without a lock on {folder}: {error}", file=sys.stderr)
        return contextlib.nullcontext()
