"""All the findings between two tables, in order."""

from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.categories import missing_together, of_missing, of_words
from jaxbreg.tables.findings.finding import LEVEL, Detection, Finding, listed
from jaxbreg.tables.findings.relations import of_relations
from jaxbreg.tables.findings.segments import located, of_segment
from jaxbreg.tables.findings.values import of_numbers
from jaxbreg.tables.findings.variable import Variable

# These parts of the level add up to 1. The segment needs little, since it is only one test.
COLUMNS_PART, RELATIONS_PART, SEGMENT_PART = 0.6, 0.3, 0.1
MISSING_WEIGHT = 0.25  # Missing cells are one test, so they get less than words or numbers do.
SEPARATING = 0.9  # A column with a finding this large, such as the date, would hide all else.
SAME_ROWS = 0.8  # Two findings are about the same rows if their Jaccard index is above this.
MOST_LOCATED = 3  # Only so many findings are located, which takes time.
VAGUE_KINDS = "moved", "spread", "relation", "share"  # These do not say which rows changed.
LOCATED_KINDS = "missing", "appeared", "point mass", "range", "rescaled"
# A segment needs these log likelihood ratios to come before a vague finding, and an exact one.
OVER_VAGUE, OVER_EXACT = 1, 4


def find(
    pool: Pool, encoding: Encoding, rng: np.random.Generator, names: Sequence[str] = ("x", "y")
) -> list[Finding]:
    missing, columns, sizes = [], [], []
    copies: dict[int, tuple[list[Detection], list[str]]] = {}
    for field, places in zip(encoding.fields, encoding.places.values(), strict=True):
        column = Variable(field, places, pool, names)
        of_column = _of_column(column, COLUMNS_PART * LEVEL / len(encoding.fields))
        size = max((detection.finding.size for detection in of_column), default=0)
        missing += [other for other in of_column if other.finding.kind == "missing"]
        of_column = [other for other in of_column if other.finding.kind != "missing"]
        # Any two columns that are constant in each table would pass for copies.
        is_label = size >= SEPARATING and np.count_nonzero(column.cells.counts) == 2
        if (key := places[0] if is_label else column.fingerprint()) in copies:
            copies[key][1].append(field.name)
            continue
        copies[key] = of_column, []
        if size < SEPARATING and np.count_nonzero((bins := column.binned()).counts) > 1:
            columns.append(bins)
            sizes.append(size)
    detections = [_with_copies(one, others) for found, others in copies.values() for one in found]
    detections += missing_together(missing, pool, names)
    detections += of_relations(columns, sizes, pool, RELATIONS_PART * LEVEL, names, rng)
    changed = {name for detection in detections for name in detection.finding.columns}
    if segment := of_segment(columns, changed, pool, SEGMENT_PART * LEVEL, names, rng):
        detections = _with_segment(detections, *segment, pool)
    detections.sort(key=lambda detection: -detection.finding.size)
    for k, detection in enumerate(detections[:MOST_LOCATED]):
        if detection.finding.kind in LOCATED_KINDS:
            detections[k] = located(detection, columns, pool, names, rng)
    return [detection.finding for detection in detections]


def _of_column(column: Variable, level: float) -> list[Detection]:
    """The level is divided among the kinds of cell that the column has."""
    finders = [
        (of_missing, MISSING_WEIGHT if column.cells.counts[-1] else 0),
        (of_words, 1 if column.words else 0),
        (of_numbers, 1 if len(column.values) > 1 else 0),
    ]
    total = sum(weight for _, weight in finders)
    detections: list[Detection] = []
    for finder, weight in finders:
        if weight:
            detections += finder(column, level * weight / total)
    return detections


def _with_copies(detection: Detection, others: list[str]) -> Detection:
    if not others:
        return detection
    finding, verb = detection.finding, "matches" if len(others) == 1 else "match"
    text = f"{finding.text} {listed(others)} {verb} {finding.columns[0]} row for row."
    return detection.changed(text=text, columns=(*finding.columns, *others))


def _with_segment(
    others: list[Detection], segment: Detection, reweighting: float, pool: Pool
) -> list[Detection]:
    """A segment is told only if it says more than the findings on its columns, and then first."""
    columns = set(segment.finding.columns)
    related = [other for other in others if columns & set(other.finding.columns)]
    if not related:
        return [*others, segment]
    rival = max(related, key=lambda other: other.change.significance)
    least = OVER_VAGUE if rival.finding.kind in VAGUE_KINDS else OVER_EXACT
    is_sharper = segment.change.significance > rival.change.significance
    says_more = reweighting > least or (is_sharper and rival.finding.kind == "relation")
    if not says_more or any(_have_same_rows(segment, other, pool) for other in related):
        return others
    size = max(detection.finding.size for detection in (segment, *related))
    # A relation between its columns would say the same again.
    others = [o for o in others if o.finding.kind != "relation" or set(o.finding.columns) - columns]
    return [segment.changed(size=size), *others]


def _have_same_rows(first: Detection, second: Detection, pool: Pool) -> bool:
    return any(
        pool.mixture @ (rows & second.rows) > SAME_ROWS * (pool.mixture @ (rows | second.rows))
        for rows in (first.rows, ~first.rows)
    )
