"""Which columns of two tables are compared."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.core.sample import Sample
from jaxbreg.data.frames.encoding import Field
from jaxbreg.data.frames.table import DAY, Table
from jaxbreg.data.gaps import Gaps
from jaxbreg.data.inputs import Inputs
from jaxbreg.data.pool import Pool
from jaxbreg.extras import require
from jaxbreg.tables.findings.finding import Finding, listed
from jaxbreg.tables.findings.search import SEPARATING

# Only its name says that a number is a time, or that a clock shows the time of day and no duration.
TIME_NAME = re.compile(r"year|quarter|month|week|day|hour|(.+ )?(date|timestamp|time of day)|.+ at")
CLOCK_NAME = re.compile(r"at|clock|((start|end|event|log|local|arrival|departure) )?time")
YEAR_NAME = re.compile(r"\b(year|yr|fy|season|wave)\b")
YEARS = 1800, 2200


class Pair(NamedTuple):
    """The columns that two samples share, the samples' names, and findings on the other columns."""

    inputs: Inputs
    names: tuple[str, str]
    absent: list[Finding]

    @classmethod
    def of(
        cls,
        given: Mapping[str, object],
        columns: Sequence[str] | None,
        groups: object,
        names: tuple[str, str],
    ) -> "Pair":
        """`given` has the names for errors, and `names` those for findings."""
        chosen = None if columns is None else [*map(str, np.atleast_1d(np.array(columns, object)))]
        label = str(groups) if np.isscalar(groups) else None
        of_x, of_y = (
            [name for name in _columns(sample) if name != label and name in (chosen or [name])]
            for sample in given.values()
        )
        absent = []
        if of_x and of_y and (unshared := set(of_x) ^ set(of_y)):
            if unshared.issuperset(of_x):
                raise ValueError(
                    f"{' and '.join(given)} share no column. The first has {listed(of_x)}, and "
                    f"the second {listed(of_y)}."
                )
            extras = ([name for name in side if name in unshared] for side in (of_x, of_y))
            absent = [_absent(extra, side, names) for side, extra in enumerate(extras) if extra]
            given = {name: _without(sample, unshared) for name, sample in given.items()}
            chosen = chosen and [name for name in chosen if name not in unshared]
        inputs = Inputs.of(given, chosen, groups=groups)
        return cls(inputs if chosen else _without_batch_times(inputs), names, absent)

    def field(self, name: str) -> Field:
        return next(field for field in self.inputs.encoding.fields if field.name == name)


def left_out_of_comparison(columns: Sequence[str]) -> str:
    """A remark on a comparison's `left_out`, or ""."""
    names = ", ".join(columns)
    return f"left out as batch times, identifiers or free text: {names}" if columns else ""


def _columns(sample: Any) -> dict[str, Any]:
    """A table's names as text and as they are. An array has none."""
    table = sample.given_points if isinstance(sample, Sample) else sample
    if hasattr(table, "column_names"):  # This is any table of pyarrow's.
        table = table.column_names
    elif hasattr(table, "collect_schema"):
        table = table.collect_schema()
    else:
        table = getattr(table, "columns", ())
    return {str(name): name for name in table}


def _without(sample: Any, columns: Collection[str]) -> object:
    if isinstance(sample, Sample):
        points = _without(sample.given_points, columns)
        return Sample(points, sample.given_weights, sample.given_size)
    if isinstance(sample, Table):
        return Table({name: sample[name] for name in sample if name not in columns})
    dropped = [name for text, name in _columns(sample).items() if text in columns]
    if hasattr(sample, "drop_columns"):
        return sample.drop_columns(dropped)
    return require("narwhals", "Reading data frames").from_native(sample).drop(dropped).to_native()


def _absent(columns: list[str], side: int, names: Sequence[str]) -> Finding:
    subject = "column" if len(columns) == 1 else "columns"
    text = f"{names[1 - side]} lacks the {subject} {listed(columns)}, which {names[side]} has."
    return Finding("absent", tuple(columns), text, 1.0, (1.0 - side, float(side)), 0.0, {})


def _tells_time(field: Field) -> bool:
    """Whether it holds dates, times of day, or numbers of the calendar such as years."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[^\W_a-z]+", field.name)).casefold()
    if field.kind != "number":
        return field.kind == "date"
    if field.style == "clock" and CLOCK_NAME.fullmatch(words):
        return 0 <= field.fill < DAY
    is_year = YEAR_NAME.search(words) and YEARS[0] <= field.fill <= YEARS[1]
    return bool(is_year or TIME_NAME.fullmatch(words))


def _without_batch_times(inputs: Inputs) -> Inputs:
    """A time that says which table a row is in counts as an identifier, if other columns remain."""
    encoding, pool = inputs.encoding, Pool(*inputs.samples)
    places = encoding.places
    dates = [
        field.name
        for field in encoding.fields
        if _tells_time(field)
        and (gaps := Gaps.of(pool, places[field.name]))
        and gaps.ks >= SEPARATING
    ]
    if len(dates) in (0, len(places)):
        return inputs
    # As of any identifier, the flag of its missing cells and words is kept.
    fields = [
        dataclasses.replace(field, kind="identifier", origin=0) if field.name in dates else field
        for field in encoding.fields
        if field.flagged or field.name not in dates
    ]
    kept = [j for name, columns in places.items() for j in columns[name in dates :]]
    return inputs._replace(
        samples=[sample.columns(kept) for sample in inputs.samples],
        encoding=dataclasses.replace(encoding, fields=fields, left_out=encoding.left_out + dates),
        precisions=[inputs.precisions[j] for j in kept],
    )
