"""A study's folder, which can be resumed at any moment, but only by the study that wrote it.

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
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxbreg import __version__
from jaxbreg.atomic import commit, replacing
from jaxbreg.config import InputError
from jaxbreg.studies.layout import Layout, csv_line
from jaxbreg.studies.outcome import ERROR_PREFIX, NUMBERS, Outcome, as_numbers
from jaxbreg.studies.plan import CHECKED_REPLICATES, ROUNDING_OF_SPREAD, Plan, Replicate, Setting
from jaxbreg.studies.results import Study, tally_cells

FOLDER_FORMAT = 1
RECORD, WHOLE, GROWING = "run.json", "replicates.csv", "replicates.partial"
CHECKSUMS, SUMMARY, FIGURE, LOCK = "checksums.txt", "summary.csv", "errors.png", ".lock"
SUMMARY_ROUNDING = 1e-7  # Another order of summing can change a standard deviation by this much.
RECOMPUTE_SECONDS = 1  # A setting whose replicates agree gets this long, after the first.
# Rounding may move a number by this share of its size, and by `ROUNDING_OF_SPREAD`.
ROUNDING_OF_SIZE = 1e-5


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


def check_code(folder: Folder) -> None:
    """Refuse the results of other code, unless they are finished and from another release.

    Some results are computed again. Another device adds in another order, which moves most of an
    estimator's results a little, and can tip a few into another minimum or model. Changed code
    moves most of them far, or moves some and leaves the others exactly as they were.
    """
    names = [name for name in NUMBERS if name in folder.layout.columns.values()]
    stored = folder.stored()
    changes = (
        change
        for setting, indices in folder.plan.left()
        for change in _changes(setting, itertools.islice(stored, len(indices)), names)
    )
    if not (change := next(changes, None)):
        return
    message = f"{folder.path} holds the results of other code: {change}."
    if release := folder.other_release():
        message += f" They are from jaxbreg {release}, whose estimators may differ from these."
    else:
        message += " Its draw or estimator has changed, or uses random numbers without a seed."
    if not (release and folder.is_whole):
        raise InputError(f"{message} Choose a new {folder.layout.option}.")
    advice = f"The stored results are returned. For new ones, choose a new {folder.layout.option}."
    warnings.warn(f"{message} {advice}", stacklevel=3)


def _changes(setting: Setting, stored: Iterator[Replicate], names: Sequence[str]) -> Iterator[str]:
    """How each changed cell differs, in the first replicates or the one with most failures."""
    if not (first := list(itertools.islice(stored, CHECKED_REPLICATES))):
        return
    numbered = enumerate(itertools.chain(first, stored))
    worst, worst_stored = max(numbered, key=lambda pair: sum(outcome.failed for outcome in pair[1]))
    spreads = np.apply_along_axis(_spread, 0, [as_numbers(old, names) for old in first])

    def is_close(old: Replicate, new: Replicate) -> np.ndarray:
        before, now = as_numbers(old, names), as_numbers(new, names)
        return np.isclose(now, before, ROUNDING_OF_SIZE, ROUNDING_OF_SPREAD * spreads, True)

    pairs, deadline, agrees = {}, math.inf, True
    for index, new in enumerate(setting.run(range(len(first)))):
        pairs[index] = first[index], new
        agrees &= bool(is_close(*pairs[index]).all())
        deadline = min(deadline, time.monotonic() + RECOMPUTE_SECONDS)
        if agrees and time.monotonic() > deadline:
            break
    if worst not in pairs:
        pairs[worst] = worst_stored, next(setting.run(range(worst, worst + 1)))
    close = {index: is_close(*pair) for index, pair in pairs.items()}
    for place, cell in enumerate(setting.cells):
        outcomes = {index: (old[place], new[place]) for index, (old, new) in pairs.items()}
        moved = [index for index in pairs if not close[index][place].all()]
        unmoved = (as_numbers(outcomes[index], names) for index in pairs if index not in moved)
        rounding_differs = any(not np.array_equal(old, new, True) for old, new in unmoved)
        raises = any(o.status.startswith(ERROR_PREFIX) for index in moved for o in outcomes[index])
        may_be_tipped = len(pairs) / 2 if rounding_differs and not raises else 0
        if len(moved) > may_be_tipped:
            name = names[close[moved[0]][place].argmin()]
            was, now = (_shown(name, outcome) for outcome in outcomes[moved[0]])
            labels = ", ".join(map("=".join, cell.labels.items()))
            yield f"for {labels}, replicate {moved[0]} had {was}, and now has {now}"


def _spread(values: np.ndarray) -> float:
    """The interquartile range, which a few wild results do not widen."""
    finite = values[np.isfinite(values)]
    return float(np.ptp(np.quantile(finite, [0.25, 0.75]))) if len(finite) else 0.0


def _shown(name: str, outcome: Outcome) -> str:
    return f"a failure ({outcome.status})" if outcome.failed else f"{name} {getattr(outcome, name)}"
