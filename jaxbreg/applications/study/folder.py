"""A study's folder, which is fit to resume from at every moment."""

import contextlib
import itertools
import json
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import jax

import jaxbreg as jb
from jaxbreg.applications.config import Entry, InputError
from jaxbreg.applications.files import commit, replacing
from jaxbreg.applications.study import replicates
from jaxbreg.applications.study.design import Design

FORMAT = 1
CONFIG, RECORD, WHOLE, GROWING = "config.toml", "run.json", "replicates.csv", "replicates.partial"
SUMMARY, FIGURE, LOCK = "summary.csv", "errors.png", ".lock"


@contextlib.contextmanager
def claimed(folder: Path, config: Path, design: Design, truth: float) -> Iterator[None]:
    """Lock the folder and record the config and versions, unless it holds other results."""
    _own_record(folder, config, design, truth)  # so that a stranger's folder is not even locked
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("ab") as file:
        _lock(file, folder)
        _write_record(folder, config, _own_record(folder, config, design, truth))
        yield


def _own_record(folder: Path, config: Path, design: Design, truth: float) -> dict[str, Any]:
    if (folder / RECORD).exists():
        record = _read_record(folder / RECORD)
        strangers = [] if _describes(design, lambda: Entry(record["config"])) else [RECORD]
    else:
        record = {"format": FORMAT, "true_l1": truth, "config": Entry.read(config).value}
        strangers = [name for name in (WHOLE, GROWING, SUMMARY, FIGURE) if (folder / name).exists()]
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
    with (folder / GROWING).open("a+b") as file:
        file.seek(0)
        done = lines = 0
        for replicate in replicates.read(design, file):
            done, lines = done + 1, lines + len(replicate)
        file.seek(0)
        file.truncate(sum(map(len, itertools.islice(file, 1 + lines))) if done else 0)

        def append(text: str) -> None:
            file.write(text.encode())
            commit(file)

        if not done:
            append(replicates.header(design) + "\n")
        yield done, lines, append
    (folder / GROWING).replace(folder / WHOLE)


def _lock(file: IO[bytes], folder: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another study is running in {folder}.") from None
        except OSError:
            pass  # Some clusters' file systems have no locks.
