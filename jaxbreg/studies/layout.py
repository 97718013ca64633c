"""How a study is seeded and filed. Stored folders depend on all of it.

The replicates' file is both a study's full results and the log that it resumes from. Its lines
come in one order, by setting, replicate and estimator, however the work was divided.
"""

import csv
import hashlib
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxbreg.studies.grid import Point
from jaxbreg.studies.outcome import ERROR_PREFIX, FIT_STATUSES, OK, Outcome
from jaxbreg.studies.plan import Plan, Replicate
from jaxbreg.studies.results import Row, Study
from jaxbreg.tables.files.writing import inert


class Layout:
    """That of a study in Python. A config has another.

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

    def owns(self, record: Mapping[str, object]) -> bool:
        """Whether a stored run.json is this study's."""
        return record.get("study") == self.identity["study"]

    def claim(self, folder: Path) -> Path | None:
        """Write any files of its own. It returns one that is there already for another study."""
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
        """Those for the replicates of one setting that follow the first `done` of the study."""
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
    """A line's fields without leading apostrophes, which releases have given to different text."""
    return [field.lstrip("'") for field in next(csv.reader([line]), [])]


def _field(value: float | str) -> str:
    if isinstance(value, str):
        return csv_line([value]) if value.startswith(ERROR_PREFIX) else value
    return "" if math.isnan(value) else repr(value)
