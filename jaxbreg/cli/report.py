"""What `jaxbreg compare` found, as text and as JSON."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.cli.printing import aligned
from jaxbreg.estimators.permutation.two_sample_test import is_least
from jaxbreg.plots.labels import label
from jaxbreg.tables.compare import ColumnDistance, Comparison
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.files.source import Source, listed
from jaxbreg.tables.findings.finding import LEVEL

SHOWN_COLUMNS, SHOWN_ROWS, SHOWN_CELLS, SHOWN_FINDINGS = 30, 5, 3, 10
LEAST_LOG_RATIO = math.log(1.5)  # A row is atypical if it is so much likelier in its own sample.
DISJOINT = 1.9  # A column with a larger L1 hides every other difference.
FIGURES_HEADING = "   L1    95% interval  adjusted p"

Json = dict[str, object]


@dataclasses.dataclass(frozen=True)
class Report:
    """A row for each sample against the reference. A lone sample also has its pair's details."""

    reference: Source
    rows: list[tuple[Source, SampleDistance]]
    left_out: list[str]
    pair: Comparison | None = None

    def as_json(self) -> Json:
        if not self.pair:
            groups = [_summary(s) | {"name": s.label} | self._result(r) for s, r in self.rows]
            reference = _summary(self.reference) | {"name": self.reference.label}
            by = self.reference.by
            return {"by": by, "reference": reference, "groups": groups, "left_out": self.left_out}
        samples = [
            _summary(source)
            | {"atypical": [{"row": n, "ratio": r, "values": cells} for n, r, cells in atypical]}
            for source, atypical in self._atypical(self.pair)
        ]
        return self._result(self.rows[0][1]) | {
            "columns": [column._asdict() for column in self.pair.columns],
            "left_out": self.left_out,
            "method": self.pair.distance.method,
            "samples": samples,
        }

    def lines(self) -> Iterator[str]:
        if self.pair:
            yield from self._verdict(self.pair)
            yield from self._details(self.pair)
        else:
            yield from self._table()
            yield from self._remarks()

    def _result(self, row: SampleDistance) -> Json:
        """The figures are null for a sample that was not compared."""
        result: Json = {
            "l1": row.test and row.l1,
            "interval": row.test and row.interval,
            "pvalue": row.test and row.pvalue,
            "permutations": row.test and row.test.permutations,
            "findings": list(map(dataclasses.asdict, row.findings)),
            "note": self._note(row),
        }
        if not self.pair:
            result |= {"unadjusted_pvalue": row.test and row.test.pvalue, "column": row.column}
        return result

    def _note(self, row: SampleDistance) -> str:
        """An estimator's note, with the command's names for the samples and for `groups=`."""
        other = "the group" if self.reference.by else "the file"
        x, y = ("A", "B") if self.pair else ("the reference", other)
        note = row.note.replace("rows of x ", f"rows of {x} ").replace(
            " of y are ", f" of {y} are "
        )
        return note.replace("with groups=.", "with --groups COLUMN.")

    def _atypical(self, pair: Comparison) -> Iterator[tuple[Source, list[tuple[int, float, Json]]]]:
        """Each sample, with the number, ratio and leading cells of its least typical rows."""
        leading = [column.name for column in pair.columns[:SHOWN_CELLS]]
        of_x, of_y = pair.log_ratios
        for source, logs in (self.reference, of_x), (self.rows[0][0], -of_y):
            rows = []
            for row in np.argsort(-logs.round(9), kind="stable")[:SHOWN_ROWS]:
                if logs[row] > LEAST_LOG_RATIO:
                    cells: Json = {name: source.table[name].cell(row) for name in leading}
                    rows.append((int(source.rows[row]), math.exp(min(logs[row], 50)), cells))
            yield source, rows

    def _verdict(self, pair: Comparison) -> Iterator[str]:
        ((other, row),), test = self.rows, pair.test
        l1, (low, high) = row.l1, row.interval
        yield f"A: {_described(self.reference)}"
        yield f"B: {_described(other)}"
        yield ""
        yield f"L1 distance {l1:.3f} of at most 2, 95% interval {low:.3f} to {high:.3f}"
        most = f"{high / 2:.1%}"
        if l1 > 0:
            yield f"About {l1 / 2:.1%} of the probability differs ({low / 2:.1%} to {most})."
        elif row.findings:
            yield f"Only the findings show a difference, of up to {most} of the probability."
        else:
            yield f"No difference was measured. Up to {most} of the probability might differ."
        least = ", the least possible" if is_least(test.pvalue, test.permutations) else ""
        yield f"p = {test.pvalue:.3g}{least} with {test.permutations:,} permutations"
        if row.note:
            yield self._note(row)
        yield ""

    def _details(self, pair: Comparison) -> Iterator[str]:
        if pair.findings:
            yield "Findings, the largest first:"
            for number, finding in enumerate(pair.findings[:SHOWN_FINDINGS], 1):
                yield f"{number:3}. {finding.text}"
            yield from _more(pair.findings, SHOWN_FINDINGS)
            yield ""
        columns = [(column.name, _figures(column)) for column in pair.columns[:SHOWN_COLUMNS]]
        yield from aligned([("column", FIGURES_HEADING), *columns])
        yield from _more(pair.columns, SHOWN_COLUMNS)
        if len(columns) > 1 and pair.columns[0].l1 > DISJOINT:
            yield f"{pair.columns[0].name} alone tells A from B. To see past it, use --ignore."
        for (this, other), (_, rows) in zip(
            itertools.permutations("AB"), self._atypical(pair), strict=True
        ):
            if rows:
                yield ""
                yield f"Rows of {this} that are least like {other}:"
            for number, ratio, cells in rows:
                shown = ", ".join(f"{name} {_shown(cell)}" for name, cell in cells.items())
                times = f"{ratio:.3g}" if ratio < 999 else "over 1,000"
                yield f"  row {number}, {times} times as likely in {this}: {shown}"

    def _table(self) -> Iterator[str]:
        yield f"Reference: {_described(self.reference)}"
        yield ""
        width = max(len("rows"), *(len(f"{len(source.rows):,}") for source, _ in self.rows))
        heading = f"{'rows':>{width}}  {FIGURES_HEADING}  leading column"
        table = [("file" if self.reference.by is None else self.reference.by, heading)]
        for source, row in self.rows:
            column = row.column or ("(no single one)" if row.pvalue <= LEVEL else "")
            figures = f"{_figures(row)}  {column}" if row.test else f"Not compared. {row.note}"
            table.append((source.label, f"{len(source.rows):{width},}  {figures}"))
        yield from aligned(table)
        yield ""

    def _remarks(self) -> Iterator[str]:
        rows = [row for _, row in self.rows if row.test]
        tests = [row.test for row in rows if row.test]
        differing = sum(row.pvalue <= LEVEL for row in rows)
        yield f"Different from the reference at the {LEVEL:.0%} level: {differing} of {len(rows)}."
        most = max(test.permutations for test in tests)
        if any(is_least(test.pvalue, most) for test in tests):
            least = min(len(rows) / (most + 1), 1)
            yield f"The least possible adjusted p is {least:.3g}, with {most:,} permutations."
        for column in dict.fromkeys(row.column for row in rows if row.column and row.l1 > DISJOINT):
            yield f"{column} may alone tell them apart. To see past it, use --ignore."
        if explained := [row for row in rows if row.findings]:
            yield ""
            yield "The largest finding of each:"
            yield from (f"  {row.name}: {row.findings[0].text}" for row in explained)
        for note in dict.fromkeys(self._note(row) for row in rows if row.note):
            yield f"{listed([row.name for row in rows if self._note(row) == note])}: {note}"


def _summary(source: Source) -> Json:
    summary: Json = {"name": source.name, "rows": len(source.rows)}
    if source.weights is not None:
        summary |= {"weights": "counts" if source.are_counts else "sampling", "size": source.size}
    return summary


def _described(source: Source) -> str:
    text = f"{source.name}, {len(source.rows):,} rows"
    if source.are_counts:
        return f"{text}, {source.size:,.0f} observations"
    return text if source.weights is None else f"{text}, effective size {source.size:,.0f}"


def _figures(distance: ColumnDistance | SampleDistance) -> str:
    low, high = distance.interval
    return f"{distance.l1:.3f}  {low:.3f} to {high:.3f}  {distance.pvalue:10.3g}"


def _more(items: Sequence[object], shown: int) -> Iterator[str]:
    if len(items) > shown:
        yield f"and {len(items) - shown} more, which --json lists"


def _shown(cell: object) -> str:
    if cell is None:
        return "(missing)"
    return f"{cell:.10g}" if isinstance(cell, float) else label(str(cell))
