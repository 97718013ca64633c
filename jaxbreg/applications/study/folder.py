"""A study's folder, which is fit to resume from at every moment."""

import contextlib
import itertools
import json
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax

import jaxbreg as jb
from jaxbreg.applications.config import Entry, InputError
from jaxbreg.applications.files import commit, replacing
from jaxbreg.applications.study import checksums, replicates, summary
from jaxbreg.applications.study.design import Cell, Design

FORMAT = 1
CONFIG, RECORD, WHOLE, GROWING = "config.toml", "run.json", "replicates.csv", "replicates.partial"
CHECKSUMS, SUMMARY, FIGURE, LOCK = "checksums.txt", "summary.csv", "errors.png", ".lock"


@contextlib.contextmanager
def claimed(folder: Path, config: Path, design: Design, truth: float) -> Iterator[None]:
    """Lock the folder and record the config and versions, unless it holds other results."""
    _own_record(folder, config, design, truth)  # so that a stranger's folder is not even locked
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _write_record(folder, config, _own_record(folder, config, design, truth))
        yield


def _own_record(folder: Path, config: Path, design: Design, truth: float) -> dict[str, Any]:
    if (folder / RECORD).exists():
        record = _read_record(folder / RECORD)
        strangers = [] if _describes(design, lambda: Entry(record["config"])) else [RECORD]
    else:
        record = {"format": FORMAT, "true_l1": truth, "config": Entry.read(config).value}
        results = WHOLE, GROWING, CHECKSUMS, SUMMARY, FIGURE
        strangers = [name for name in results if (folder / name).exists()]
    if (folder / CONFIG).exists() and not _describes(design, lambda: Entry.read(folder / CONFIG)):
        strangers.append(CONFIG)
    if strangers:
        raise InputError(f"{folder} holds the {strangers[0]} of another study. Choose a new --out.")
    return record


def _write_record(folder: Path, config: Path, record: dict[str, Any]) -> None:
    if not (folder / CONFIG).exists():
        with replacing(folder / CONFIG) as file:
            file.write(config.read_bytes())
    packages = {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
    versions = {"jaxbreg": jb.__version__, "python": platform.python_version(), **packages}
    run, runs = {"backend": jax.default_backend(), "versions": versions}, record.get("runs", [])
    if run not in runs and not (folder / WHOLE).exists():
        with replacing(folder / RECORD) as file:
            file.write(json.dumps(record | {"runs": [*runs, run]}, indent=2).encode())


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not the record of a study. Choose a new --out.") from None
    if is_newer:
        raise InputError(f"{path} has format {record['format']}, which needs a newer jaxbreg.")
    return record


def _describes(design: Design, config: Callable[[], Entry]) -> bool:
    try:
        return Design.parse(config()) == design
    except (InputError, KeyError):
        return False


@contextlib.contextmanager
def growing(folder: Path, design: Design) -> Iterator[tuple[int, int, Callable[[str], None]]]:
    """The replicates and the lines done so far, and a function that adds lines for good.

    The file takes its final name when the block ends without an error.
    """
    path = folder / GROWING
    with path.open("a+b") as file:
        verified = _verified_lines(path)
        file.seek(0)
        done = lines = 0
        for replicate in replicates.read(design, itertools.islice(file, verified)):
            done, lines = done + 1, lines + len(replicate)
        if done and verified is None:
            _say_unchecked(path)
        kept = 1 + lines if done else 0
        _start_checksums(path, kept)
        file.seek(0)
        file.truncate(sum(map(len, itertools.islice(file, kept))))

        with (folder / CHECKSUMS).open("ab") as entries:

            def append(text: str) -> None:
                # The lines go first, so that a crash leaves no checksum without its lines.
                file.write(block := text.encode())
                commit(file)
                entries.write(checksums.entry(block.splitlines()))
                commit(entries)

            if not done:
                append(replicates.header(design) + "\n")
            yield done, lines, append
    path.replace(folder / WHOLE)


def checked_errors(folder: Path, design: Design, truth: float) -> dict[Cell, summary.Errors]:
    """The tally of a finished study, unless its replicates have been edited."""
    path = folder / WHOLE
    verified, expected = _verified_lines(path), 1 + design.fits
    with path.open("rb") as file:
        errors = summary.tally(design, replicates.read(design, file), truth)
        has_more = any(line.strip() for line in file)
    if has_more or sum(error.count + error.failed for error in errors.values()) != design.fits:
        raise _edited(path, "its lines are not those of the config")
    if verified is None:
        _check_against_summary(path, summary.as_csv(design, errors))
        _start_checksums(path, expected)
    elif verified != expected:
        raise _edited(path, f"{CHECKSUMS} covers {verified} of its {expected} lines")
    return errors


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
