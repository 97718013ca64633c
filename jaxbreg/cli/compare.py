"""`jaxbreg compare` for two samples."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxbreg.cli.reporting import described, print_report, progress_bar, reworded
from jaxbreg.estimators.permutation.two_sample_test import is_least
from jaxbreg.plots.axes import label
from jaxbreg.tables import compare as comparison
from jaxbreg.tables.files.messages import note, printable
from jaxbreg.tables.files.pairing import Pair

SHOWN_COLUMNS, SHOWN_ROWS, SHOWN_CELLS, SHOWN_FINDINGS = 30, 5, 3, 10
LEAST_LOG_RATIO = math.log(1.5)  # for a row to count as atypical


def compare(
    pair: Pair,
    permutations: int | None,
    seed: int,
    as_json: bool,
    fail_above: float | None,
    plot: Path | None,
) -> int:
    with progress_bar() as progress:
        found = comparison.compare(
            *pair.samples,
            columns=pair.columns,
            groups=pair.groups,
            permutations=permutations,
            seed=seed,
            names=("A", "B"),
            progress=progress,
        )
    print_report(_report(pair, found), _lines, as_json)
    if plot:
        from jaxbreg.cli.figure import write_figure

        write_figure(pair, found, plot)
    if fail_above is not None and found.distance.interval[0] > fail_above:
        note(f"the distance is significantly above {fail_above:g}")
        return 1
    return 0


def _report(pair: Pair, found: comparison.Comparison) -> dict[str, Any]:
    leading = [column.name for column in found.columns[:SHOWN_CELLS]]
    samples = []
    for part, logs, sign in zip(pair.parts, found.log_ratios, (1, -1), strict=True):
        order = np.argsort(-(sign * logs).round(9), kind="stable")[:SHOWN_ROWS]
        atypical = [
            {
                "row": int(part.rows[i]),
                "ratio": math.exp(min(sign * logs[i], 50)),
                "values": {column: part.table[column].cell(i) for column in leading},
            }
            for i in order
            if sign * logs[i] > LEAST_LOG_RATIO
        ]
        samples.append(part.summary() | {"atypical": atypical})
    return {
        "l1": found.distance.value,
        "interval": found.distance.interval,
        "pvalue": found.test.pvalue,
        "permutations": found.test.permutations,
        "findings": list(map(dataclasses.asdict, found.findings)),
        "columns": [column._asdict() for column in found.columns],
        "left_out": pair.left_out,
        "method": found.distance.method,
        "note": reworded(found.distance.note, "A", "B"),
        "samples": samples,
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    l1, (low, high), columns = report["l1"], report["interval"], report["columns"]
    for letter, sample in zip("AB", report["samples"], strict=True):
        yield f"{letter}: {described(sample)}"
    yield ""
    yield f"L1 distance {l1:.3f} of at most 2, 95% interval {low:.3f} to {high:.3f}"
    if l1 > 0:
        yield f"About {l1 / 2:.1%} of the probability differs ({low / 2:.1%} to {high / 2:.1%})."
    elif report["findings"]:
        yield f"Only the findings show a difference, of up to {high / 2:.1%} of the probability."
    else:
        yield f"No difference was measured. Up to {high / 2:.1%} of the probability might differ."
    least = ", the least possible" * is_least(report["pvalue"], report["permutations"])
    yield f"p = {report['pvalue']:.3g}{least} with {report['permutations']:,} permutations"
    yield from filter(None, [report["note"]])
    yield ""
    if findings := report["findings"]:
        yield "Findings, the largest first:"
        for number, finding in enumerate(findings[:SHOWN_FINDINGS], 1):
            yield f"{number:3}. {finding['text']}"
        if len(findings) > SHOWN_FINDINGS:
            yield f"and {len(findings) - SHOWN_FINDINGS} more, which --json lists"
        yield ""
    width = max(len(printable(c["name"])) for c in [{"name": "column"}, *columns[:SHOWN_COLUMNS]])
    yield f"{'column':{width}}     L1    95% interval  adjusted p"
    for c in columns[:SHOWN_COLUMNS]:
        low, high = c["interval"]
        name = printable(c["name"])
        yield f"{name:{width}}  {c['l1']:.3f}  {low:.3f} to {high:.3f}  {c['pvalue']:10.3g}"
    if len(columns) > SHOWN_COLUMNS:
        yield f"and {len(columns) - SHOWN_COLUMNS} more, which --json lists"
    if len(columns) > 1 and columns[0]["l1"] > 1.9:
        yield f"{columns[0]['name']} alone tells A from B. To see past it, use --ignore."
    for own, other, sample in zip("AB", "BA", report["samples"], strict=True):
        if sample["atypical"]:
            yield ""
            yield f"Rows of {own} that are least like {other}:"
        for row in sample["atypical"]:
            cells = ", ".join(f"{name} {_shown(cell)}" for name, cell in row["values"].items())
            times = f"{row['ratio']:.3g}" if row["ratio"] < 999 else "over 1,000"
            yield f"  row {row['row']}, {times} times as likely in {own}: {cells}"


def _shown(cell: Any) -> str:
    if cell is None:
        return "(missing)"
    return f"{cell:.10g}" if isinstance(cell, float) else label(str(cell))
