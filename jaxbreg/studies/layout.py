"""How a study's settings are named, seeded and filed. Stored folders depend on all of it.

The replicates' file is both a study's full results and the log that it resumes from. Its lines
come in one order, by setting, replicate and estimator, however the work was divided.
"""

import csv
import hashlib
import io
import itertools
import json
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.studies.outcome import ERROR_PREFIX, FIT_STATUSES, OK, Fields, Outcome
from jaxbreg.studies.plan import Plan, Replicate
from jaxbreg.studies.results import Row, Study
from jaxbreg.tables.files.writing import inert


class Level(NamedTuple):
    """One value of a setting.

    Attributes:
        value: what `draw` is given.
        name: the text that seeds its data.
        label: the name, numbered if an earlier value of the setting has it too.
        shown: what a summary gives, in a type that a data frame can hold.
    """

    value: object
    name: str
    label: str
    shown: object


Point = dict[str, Level]


def grid_points(grid: Mapping[str, object]) -> list[Point]:
    """Every combination of the values. The last key varies fastest."""
    if not isinstance(grid, Mapping) or not all(isinstance(key, str) for key in grid):
        raise TypeError(f'grid must map names to values, as in {{"n": [200, 1000]}}: {grid!r}')
    axes = [_levels(key, values) for key, values in grid.items()]
    return [dict(zip(grid, point, strict=True)) for point in itertools.product(*axes)]


def _levels(key: str, given: object) -> list[Level]:
    if isinstance(given, Mapping):
        levels = [Level(value, str(name), str(name), str(name)) for name, value in given.items()]
    else:
        values = _listed(given)
        shown, seen, levels = _as_column(values), Counter[str](), []
        for index, value in enumerate(values):
            seen[name := _name(value)] += 1
            label = name if seen[name] == 1 else f"{name} ({seen[name]})"
            levels.append(Level(value, name, label, shown[index] if shown else label))
    if not levels:
        raise ValueError(f"grid[{key!r}] has no values.")
    return levels


def _listed(given: object) -> list[object]:
    """A setting's values in a fixed order. A single value stands for a list of one."""
    if isinstance(given, set | frozenset):
        return sorted(given, key=_name)
    is_single = isinstance(given, str) or getattr(given, "shape", None) == ()
    return list(given) if isinstance(given, Iterable) and not is_single else [given]


def _as_column(values: list[object]) -> list[Any] | None:
    """The values as one kind of plain data, or None if they must be shown as text."""
    plain: list[Any] = list(map(_plain, values))
    kinds = {type(value) for value in plain} - {type(None)}
    if kinds == {int, float}:
        return [None if value is None else float(value) for value in plain]
    if kinds in ({tuple}, {list}):
        inner = {type(item) for items in plain for item in items or ()}
        if inner == {int, float}:
            return [items and type(items)(map(float, items)) for items in plain]
        are_numbers = all(issubclass(kind, numbers.Real) for kind in inner)
        return plain if len(inner) <= 1 and are_numbers else None
    return plain if len(kinds) <= 1 and kinds <= {bool, int, float, str} else None


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _name(value: object) -> str:
    """Equal numbers have one name, whatever their type."""
    value = _plain(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_name, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_name, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{k}: {_name(v)}' for k, v in value.items()))}}}"
    if isinstance(value, str):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(getattr(value, "__name__", value)))


class Layout:
    """The keys, headings and record of a study in Python. A config has its own.

    Attributes:
        identity: what run.json says of the study.
        option: the user's name for the folder.
        columns: the fields of an `Outcome` that are stored, by their headings.
        keeps_outcomes: whether the result holds every outcome, so that memory grows with them.
    """

    option, keeps_outcomes = "out=", True
    columns = {name: name for name in Outcome._fields}

    def __init__(self, seed: int, replicates: int, names: list[str], points: list[Point]) -> None:
        labels = [[level.label for level in point.values()] for point in points]
        study = {"seed": seed, "replicates": replicates, "estimators": names}
        self.identity: dict[str, object] = {
            "study": study | {"settings": [list(points[0]), *labels]}
        }

    def key(self, seed: int, point: Point) -> np.ndarray:
        """The data of a setting's random key, which is the same in any grid."""
        text = json.dumps([seed, sorted((key, level.name) for key, level in point.items())])
        return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], ">u4").astype(np.uint32)

    def labels(self, name: str, point: Point) -> dict[str, str]:
        return {"estimator": name} | {key: level.label for key, level in point.items()}

    def adjustment(self, name: str, point: Point) -> Callable[[Fields], Fields] | None:
        """The change to an estimator's results at a setting, or None if it is left out there."""
        return dict

    def owns(self, record: Mapping[str, object]) -> bool:
        """Whether a stored run.json is this study's."""
        return record.get("study") == self.identity["study"]

    def claim(self, folder: Path) -> Path | None:
        """Write any further files. If one belongs to another study, its path is returned."""
        return None

    def code_may_change(self, is_whole: bool) -> bool:
        """Whether the identity leaves the results open, so that some must be computed again."""
        return True

    def summary(self, result: Study) -> list[Row]:
        """The rows of summary.csv."""
        return result.summary

    def header(self, plan: Plan) -> str:
        return csv_line([*plan.settings[0].cells[0].labels, "replicate", *self.columns])

    def lines(self, plan: Plan, done: int, replicates: Sequence[Replicate]) -> str:
        """The lines of some replicates of one setting, which follow the study's first `done`."""
        setting, first = divmod(done, plan.replicates)
        labels = [csv_line(cell.labels.values()) for cell in plan.settings[setting].cells]
        places = list(map(Outcome._fields.index, self.columns.values()))
        return "".join(
            f"{label},{index},{','.join([_field(outcome[place]) for place in places])}\n"
            for index, outcomes in enumerate(replicates, first)
            for label, outcome in zip(labels, outcomes, strict=True)
        )

    def parse(self, plan: Plan, lines: Iterable[bytes]) -> Iterator[Replicate]:
        """Each replicate in turn, up to the first that is cut short or is not the one expected."""
        texts = (line.decode(errors="replace") for line in lines)
        if next(texts, "").rstrip() != self.header(plan):
            return
        for setting in plan.settings:
            labels = [_unguarded(csv_line(cell.labels.values())) for cell in setting.cells]
            for index in range(plan.replicates):
                try:
                    yield [self._outcome([*label, str(index)], next(texts, "")) for label in labels]
                except (ValueError, csv.Error):
                    return

    def _outcome(self, start: list[str], text: str) -> Outcome:
        if (given := _unguarded(text))[: len(start)] != start or not text.endswith("\n"):
            raise ValueError(text)
        fields = dict(zip(self.columns.values(), given[len(start) :], strict=True))
        status = fields.pop("status")
        if not (status in FIT_STATUSES or status == OK or status.startswith(ERROR_PREFIX)):
            raise ValueError(text)
        return Outcome(status=status, **{name: float(v) for name, v in fields.items() if v})


def csv_line(fields: Iterable[str]) -> str:
    """One line, whatever the text holds, which a spreadsheet will not run as a formula."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(inert(" ".join(f.splitlines())) for f in fields)
    return line.getvalue()


def _unguarded(line: str) -> list[str]:
    """A line's fields without leading apostrophes. Releases differ in which text gets one."""
    return [field.lstrip("'") for field in next(csv.reader([line]), [])]


def _field(value: float | str) -> str:
    if isinstance(value, str):
        return csv_line([value]) if value.startswith(ERROR_PREFIX) else value
    return "" if math.isnan(value) else repr(value)
