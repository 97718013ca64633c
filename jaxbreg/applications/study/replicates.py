"""replicates.csv, which is both a study's full results and the log that it resumes from.

Its lines come in one order, by setting, replicate and estimator, however the work was divided.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jaxbreg as jb
from jaxbreg.applications.study.design import Cell, Design
from jaxbreg.applications.study.estimators import Estimates
from jaxbreg.applications.study.run import Block

_STATUSES = [status.name.lower() for status in jb.Status]


class Line(NamedTuple):
    """One estimate. A number that is missing is NaN."""

    cell: Cell
    l1: float
    lower: float = math.nan
    upper: float = math.nan


def header(design: Design) -> str:
    limits = ["lower", "upper"] if design.coverage else []
    return ",".join([*Cell._fields, "replicate", "l1", "status", *limits])


def as_text(design: Design, block: Block, results: Sequence[Estimates]) -> str:
    columns = []
    for cell, estimates in zip(design.cells(block.n, block.outliers), results, strict=True):
        lead, (l1s, codes, intervals) = ",".join(cell.fields), (part.tolist() for part in estimates)
        ends = (f",{_number(a)},{_number(b)}" if design.coverage else "" for a, b in intervals)
        columns.append(
            [
                f"{lead},{index},{_number(l1)},{_STATUSES[code]}{end}\n"
                for index, l1, code, end in zip(block.replicates, l1s, codes, ends, strict=True)
            ]
        )
    return "".join(line for replicate in zip(*columns, strict=True) for line in replicate)


def read(design: Design, lines: Iterable[bytes]) -> Iterator[list[Line]]:
    """Each replicate in turn, up to the first that is cut short or is not the one expected."""
    source = (line.decode(errors="replace") for line in lines)
    if next(source, "").rstrip() != header(design):
        return
    for n, outliers in design.settings:
        leads = {cell: ",".join(cell.fields) for cell in design.cells(n, outliers)}
        for index in range(design.replicates):
            try:
                yield [_parse(c, f"{lead},{index},", next(source, "")) for c, lead in leads.items()]
            except (ValueError, TypeError):
                return


def _parse(cell: Cell, lead: str, text: str) -> Line:
    l1, status, *limits = text.removeprefix(lead).rstrip().split(",")
    if not (text.startswith(lead) and text.endswith("\n") and status in _STATUSES):
        raise ValueError(text)
    return Line(cell, *(float(number or "nan") for number in (l1, *limits)))


def _number(value: float) -> str:
    return "" if math.isnan(value) else repr(value)
