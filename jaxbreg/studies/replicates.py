"""replicates.csv, which is both a study's full results and the log that it resumes from.

Its lines come in one order, by setting, replicate and estimator, however the work was divided.
"""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxbreg.studies.outcome import ERROR_PREFIX, FIT_STATUSES, OK, Outcome
from jaxbreg.studies.plan import Plan
from jaxbreg.tables.files.writing import inert


def header_line(plan: Plan) -> str:
    return csv_line([*plan.label_names, "replicate", *plan.columns])


def format_replicates(plan: Plan, done: int, replicates: Sequence[Sequence[Outcome]]) -> str:
    """The lines for the replicates of one setting that follow the first `done` of the study."""
    setting, first = divmod(done, plan.replicates)
    labels = [csv_line(cell.labels) for cell in plan.settings[setting].cells]
    places = list(map(Outcome._fields.index, plan.columns.values()))
    return "".join(
        f"{label},{index},{','.join([_field(outcome[place]) for place in places])}\n"
        for index, outcomes in enumerate(replicates, first)
        for label, outcome in zip(labels, outcomes, strict=True)
    )


def parse_replicates(plan: Plan, lines: Iterable[bytes]) -> Iterator[list[Outcome]]:
    """Each replicate in turn, up to the first that is cut short or is not the one expected."""
    texts, names = (line.decode(errors="replace") for line in lines), list(plan.columns.values())
    if next(texts, "").rstrip() != header_line(plan):
        return
    for setting in plan.settings:
        labels = [csv_line(cell.labels) for cell in setting.cells]
        for index in range(plan.replicates):
            try:
                yield [_parse(names, f"{label},{index},", next(texts, "")) for label in labels]
            except (ValueError, csv.Error):
                return


def csv_line(fields: Iterable[str]) -> str:
    """One line, whatever the text holds, which a spreadsheet will not run as a formula."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(inert(" ".join(f.splitlines())) for f in fields)
    return line.getvalue()


def _parse(names: Sequence[str], start: str, text: str) -> Outcome:
    if not (text.startswith(start) and text.endswith("\n")):
        raise ValueError(text)
    fields = dict(zip(names, next(csv.reader([text[len(start) :]])), strict=True))
    status = fields.pop("status")
    if not (status in FIT_STATUSES or status == OK or status.startswith(ERROR_PREFIX)):
        raise ValueError(text)
    return Outcome(status=status, **{name: float(field) for name, field in fields.items() if field})


def _field(value: float | str) -> str:
    if isinstance(value, str):
        return csv_line([value]) if value.startswith(ERROR_PREFIX) else value
    return "" if math.isnan(value) else repr(value)
