"""A study's folder, which is fit to resume from at every moment."""

import contextlib
import dataclasses
import itertools
import json
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import filelock
import jax

from jaxbreg import __version__
from jaxbreg.atomic import commit, replacing
from jaxbreg.config import InputError
from jaxbreg.studies import checksums, replicates
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Plan

T = TypeVar("T")

FORMAT = 1
CONFIG, RECORD, WHOLE, GROWING = "config.toml", "run.json", "replicates.csv", "replicates.partial"
CHECKSUMS, SUMMARY, FIGURE, LOCK = "checksums.txt", "summary.csv", "errors.png", ".lock"


@dataclasses.dataclass(frozen=True)
class Folder:
    """The folder for a plan's results.

    Attributes:
        identity: what a new record says of the study.
        owns: whether a stored record is this study's.
        option: how the user named the folder, for messages.
    """

    path: Path
    plan: Plan
    identity: dict[str, Any]
    owns: Callable[[dict[str, Any]], bool]
    option: str

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, unless it holds other results."""
        self._record()  # so that a stranger's folder is not even locked
        self.path.mkdir(parents=True, exist_ok=True)
        with _locked(self.path):
            self._record()
            yield

    @property
    def is_whole(self) -> bool:
        return (self.path / WHOLE).exists()

    def foreign(self, name: str) -> InputError:
        return InputError(
            f"{self.path} holds the {name} of another study. Choose a new {self.option}."
        )

    def stored(self) -> Iterator[list[Outcome]]:
        """The replicates that are done. It changes nothing."""
        path = self.path / (WHOLE if self.is_whole else GROWING)
        if path.exists():
            verified = _verified_lines(path)
            with path.open("rb") as file:
                yield from replicates.read(self.plan, itertools.islice(file, verified))

    @contextlib.contextmanager
    def growing(self) -> Iterator[tuple[int, int, Callable[[str], None]]]:
        """The replicates and the lines done so far, and a function that adds lines for good.

        The file takes its final name when the block ends without an error.
        """
        path, done, lines = self.path / GROWING, 0, 0
        for replicate in self.stored():
            done, lines = done + 1, lines + len(replicate)
        if done and not (self.path / CHECKSUMS).exists():
            _say_unchecked(path)
        self._add_versions()
        with path.open("a+b") as file:
            kept = 1 + lines if done else 0
            _start_checksums(path, kept)
            file.seek(0)
            file.truncate(sum(map(len, itertools.islice(file, kept))))

            with (self.path / CHECKSUMS).open("ab") as entries:

                def append(text: str) -> None:
                    # The lines go first, so that a crash leaves no checksum without its lines.
                    file.write(block := text.encode())
                    commit(file)
                    entries.write(checksums.entry(block.splitlines()))
                    commit(entries)

                if not done:
                    append(replicates.header(self.plan) + "\n")
                yield done, lines, append
        path.replace(self.path / WHOLE)

    def summarise(
        self, tally: Callable[[Iterable[list[Outcome]]], T], as_csv: Callable[[T], str]
    ) -> T:
        """Tally a finished study and write its summary, unless its replicates have been edited."""
        path, expected = self.path / WHOLE, 1 + self.plan.fits
        verified = _verified_lines(path)

        def all_replicates() -> Iterator[list[Outcome]]:
            lines = 1
            with path.open("rb") as file:
                for replicate in replicates.read(self.plan, file):
                    lines += len(replicate)
                    yield replicate
                if lines != expected or any(line.strip() for line in file):
                    raise _edited(path, "its lines are not those of the study")

        found = tally(all_replicates())
        text = as_csv(found)
        if verified is None:
            _check_against_summary(path, text)
            _start_checksums(path, expected)
        elif verified != expected:
            raise _edited(path, f"{CHECKSUMS} covers {verified} of its {expected} lines")
        with replacing(self.path / SUMMARY) as output:
            output.write(text.encode())
        return found

    def _record(self) -> dict[str, Any]:
        path = self.path / RECORD
        if not path.exists():
            for name in WHOLE, GROWING, CHECKSUMS, SUMMARY, FIGURE:
                if (self.path / name).exists():
                    raise self.foreign(name)
            return {"format": FORMAT} | self.identity
        try:
            record = json.loads(path.read_bytes())
            is_newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is not the record of a study. Choose a new {self.option}."
            ) from None
        if is_newer:
            raise InputError(f"{path} has format {record['format']}, which needs a newer jaxbreg.")
        if not self.owns(record):
            raise self.foreign(RECORD)
        return record

    def _add_versions(self) -> None:
        packages = {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
        versions = {"jaxbreg": __version__, "python": platform.python_version(), **packages}
        record, run = self._record(), {"backend": jax.default_backend(), "versions": versions}
        if run not in (runs := record.get("runs", [])):
            with replacing(self.path / RECORD) as file:
                file.write(json.dumps(record | {"runs": [*runs, run]}, indent=2).encode())


def _verified_lines(path: Path) -> int | None:
    """None if the folder has no checksums, which are optional in format 1."""
    if not path.with_name(CHECKSUMS).exists():
        return None
    try:
        return checksums.verified_lines(path, path.with_name(CHECKSUMS))
    except checksums.MismatchError as lines:
        raise _edited(path, f"{lines} do not match {CHECKSUMS}") from None


def _start_checksums(path: Path, lines: int) -> None:
    with path.open("rb") as file, replacing(path.with_name(CHECKSUMS)) as entries:
        entries.write(checksums.entry(itertools.islice(file, lines)))


def _check_against_summary(path: Path, implied: str) -> None:
    stored = path.with_name(SUMMARY)
    if not stored.exists():
        _say_unchecked(path)
    elif stored.read_bytes().split() != implied.encode().split():
        raise InputError(
            f"{path} does not give the {SUMMARY} beside it, so one of them has been edited or "
            "saved in another form. Restore that one, or move it away to have it made again."
        )


def _say_unchecked(path: Path) -> None:
    print(f"{path} has no {CHECKSUMS}, so its numbers are taken as they stand.", file=sys.stderr)


def _edited(path: Path, evidence: str) -> InputError:
    return InputError(
        f"{path} has been edited or saved in another form since the study wrote it: {evidence}. "
        "Restore it, or move it away to run the study again."
    )


def _locked(folder: Path) -> contextlib.AbstractContextManager[Any]:
    try:
        return filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another study is running in {folder}.") from None
    except (OSError, NotImplementedError) as error:  # some clusters' file systems have no locks
        print(f"Running without a lock on {folder}: {error}", file=sys.stderr)
        return contextlib.nullcontext()
