"""`jaxbreg compare` with several files after the first, or many values of `--by`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxbreg.cli.reporting import described, print_report, progress_bar, reworded
from jaxbreg.config import InputError
from jaxbreg.estimators.permutation.two_sample_test import is_least
from jaxbreg.tables import compare_many as many
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.files.messages import listed, note, note_left_out, printable
from jaxbreg.tables.files.parts import Part, Parts, group_labels
from jaxbreg.tables.findings.finding import LEVEL


def compare_many(
    parts: Parts,
    permutations: int | None,
    seed: int,
    as_json: bool,
    fail_above: float | None,
    plot: Path | None,
) -> int:
    rows = _rows(parts, permutations, seed)
    report = _report(parts, rows)
    note_left_out(report["left_out"])
    print_report(report, _lines, as_json)
    if plot:
        from jaxbreg.cli.figure_many import write_figure

        write_figure(parts, rows, fail_above, plot)
    both = list(zip(parts.others, rows, strict=True))
    if above := [part.name for part, row in both if _is_above(row, fail_above)]:
        note(f"the distance is significantly above {fail_above:g} for {listed(above)}")
    # A small group is nobody's mistake. An empty or unfit file must not pass a check unseen.
    if failed := [p.name for p, row in both if not row.test and not (p.shortfall and p.by)]:
        raise InputError(f"{listed(failed)} could not be compared.")
    return int(bool(above))


def _rows(parts: Parts, permutations: int | None, seed: int) -> list[SampleDistance]:
    """One for each of the others, compared or not."""
    rows = {}
    for part in parts.others:
        if reason := f"It {part.shortfall}." if part.shortfall else parts.mismatch(part):
            rows[part.label] = SampleDistance(part.label, note=reason)
    if not (fit := [part for part in parts.others if part.label not in rows]):
        first = parts.others[0]
        raise InputError(f"Nothing can be compared. {first.name}: {rows[first.label].note}")
    with progress_bar() as progress:
        found = many.compare_many(
            parts.reference.sample,
            {part.label: part.sample for part in fit},
            columns=parts.columns,
            groups=group_labels([parts.reference, *fit]),
            permutations=permutations,
            seed=seed,
            progress=progress,
        )
    rows |= {row.name: row for row in found}
    return [rows[part.label] for part in parts.others]


def _is_above(row: SampleDistance, limit: float | None) -> bool:
    """One of many intervals misses by chance, so the adjusted test must reject too, if it can."""
    if limit is None or row.test is None or row.interval[0] <= limit:
        return False
    return row.pvalue <= LEVEL or is_least(row.test.pvalue, row.test.permutations)


def _report(parts: Parts, rows: list[SampleDistance]) -> dict[str, Any]:
    left_out = (name for row in rows if row.test for name in row.test.left_out)
    return {
        "by": parts.reference.by,
        "reference": parts.reference.summary() | {"name": parts.reference.label},
        "groups": list(map(_group, parts.others, rows)),
        "left_out": parts.row_labels + list(dict.fromkeys(left_out)),
    }


def _group(part: Part, row: SampleDistance) -> dict[str, Any]:
    return part.summary() | {
        "name": part.label,
        "l1": row.test and row.l1,
        "interval": row.test and row.interval,
        "pvalue": row.test and row.pvalue,
        "unadjusted_pvalue": row.test and row.test.pvalue,
        "permutations": row.test and row.test.permutations,
        "column": row.column,
        "findings": list(map(dataclasses.asdict, row.findings)),
        "note": reworded(row.note, "the reference", "the group" if part.by else "the file"),
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    by, groups = report["by"], report["groups"]
    compared = [group for group in groups if group["l1"] is not None]
    yield f"Reference: {f'{by} = ' * (by is not None)}{described(report['reference'])}"
    yield ""
    heading = "file" if by is None else printable(by)
    names = [printable(group["name"]) for group in groups]
    counts = [f"{group['rows']:,}" for group in groups]
    width, wide = max(map(len, [heading, *names])), max(map(len, ["rows", *counts]))
    yield f"{heading:{width}}  {'rows':>{wide}}     L1    95% interval  adjusted p  leading column"
    for name, count, group in zip(names, counts, groups, strict=True):
        yield f"{name:{width}}  {count:>{wide}}  {_figures(group)}".rstrip()
    yield ""
    differing = sum(group["pvalue"] <= LEVEL for group in compared)
    yield f"Different from the reference at the {LEVEL:.0%} level: {differing} of {len(compared)}."
    most = max(group["permutations"] for group in compared)
    if any(is_least(group["unadjusted_pvalue"], most) for group in compared):
        least = min(len(compared) / (most + 1), 1)
        yield f"The least possible adjusted p is {least:.3g}, with {most:,} permutations."
    for column in dict.fromkeys(g["column"] for g in compared if g["column"] and g["l1"] > 1.9):
        yield f"{column} may alone tell them apart. To see past it, use --ignore."
    if explained := [group for group in compared if group["findings"]]:
        yield ""
        yield "The largest finding of each:"
    for group in explained:
        yield f"  {group['name']}: {group['findings'][0]['text']}"
    notes: dict[str, list[str]] = {}
    for group in compared:
        notes.setdefault(group["note"], []).append(group["name"])
    yield from (f"{listed(own)}: {text}" for text, own in notes.items() if text)


def _figures(group: dict[str, Any]) -> str:
    if group["l1"] is None:
        return f"Not compared. {group['note']}"
    low, high = group["interval"]
    column = group["column"] or "(no single one)" * (group["pvalue"] <= LEVEL)
    return f"{group['l1']:.3f}  {low:.3f} to {high:.3f}  {group['pvalue']:10.3g}  {column}"
