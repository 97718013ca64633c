"""replicates.csv, which is both a study's full results and the log that it resumes from.

Its lines come in one order, by setting, replicate and estimator, however the work was divided.
"""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxbreg.studies.outcome import ERROR, OK, STATUSES, Outcome
from jaxbreg.studies.plan import Plan
from jaxbreg.tables.files.writing import inert


def header(plan: Plan) -> str:
    return csv_line([*plan.label_names, "replicate", *plan.columns])


def as_text(plan: Plan, done: int, rows: Sequence[Sequence[Outcome]]) -> str:
    """The lines for the replicates of one setting that follow the first `done` of the study."""
    setting, first = divmod(done, plan.replicates)
    leads = list(map(csv_line, plan.settings[setting].labels))
    places = list(map(Outcome._fields.index, plan.columns.values()))
    return "".join(
        f"{lead},{index},{','.join([_cell(outcome[place]) for place in places])}\n"
        for index, row in enumerate(rows, first)
        for lead, outcome in zip(leads, row, strict=True)
    )


def read(plan: Plan, lines: Iterable[bytes]) -> Iterator[list[Outcome]]:
    """Each replicate in turn, up to the first that is cut short or is not the one expected."""
    source, names = (line.decode(errors="replace") for line in lines), list(plan.columns.values())
    if next(source, "").rstrip() != header(plan):
        return
    for setting in plan.settings:
        leads = list(map(csv_line, setting.labels))
        for index in range(plan.replicates):
            try:
                yield [_parse(names, f"{lead},{index},", next(source, "")) for lead in leads]
            except (ValueError, csv.Error):
                return


def csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(inert(" ".join(c.splitlines())) for c in cells)
    return line.getvalue()


def _parse(names: Sequence[str], lead: str, text: str) -> Outcome:
    if not (text.startswith(lead) and text.endswith("\n")):
        raise ValueError(text)
    cells: dict[str, Any] = dict(zip(names, next(csv.reader([text[len(lead) :]])), strict=True))
    status = cells.pop("status")
    if not (status in STATUSES or status == OK or status.startswith(ERROR)):
        raise ValueError(text)
    return Outcome(status=status, **{name: float(cell) for name, cell in cells.items() if cell})


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return csv_line([value]) if value.startswith(ERROR) else value
    return "" if math.isnan(value) else repr(value)
