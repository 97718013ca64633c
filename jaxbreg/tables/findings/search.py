"""All the findings between two tables, in order."""

import math
from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.categories import of_missing, of_words
from jaxbreg.tables.findings.finding import LEVEL, Detection, Finding, listed
from jaxbreg.tables.findings.relations import of_relations
from jaxbreg.tables.findings.segments import located, of_segment
from jaxbreg.tables.findings.shares import Partition, unit_variance
from jaxbreg.tables.findings.values import of_numbers
from jaxbreg.tables.findings.variable import Variable

# These parts of the level add up to 1. The segment needs little, since it is only one test.
COLUMNS_PART, RELATIONS_PART, SEGMENT_PART = 0.6, 0.3, 0.1
MISSING_WEIGHT = 0.25  # Missing cells are one test, so they get less than words or numbers do.
SEPARATING = 0.9  # A column with a finding this large, such as the date, would hide all else.
SAME_ROWS = 0.8  # Two findings are about the same rows if their Jaccard index is above this.
MOST_CAUSES = 3  # Only so many findings are located or tried as causes, which takes time.
VAGUE_KINDS = "moved", "spread", "relation"  # These do not say exactly which rows changed.
LOCATED_KINDS = "missing", "appeared", "point mass", "range", "rescaled"
# A segment needs these log likelihood ratios to come before a vague finding, and an exact one.
OVER_VAGUE, OVER_EXACT = 1, 4
MOST_LEFT = 0.6  # A cause must leave less than this share of the difference that it accounts for.


def find(
    pool: Pool, encoding: Encoding, rng: np.random.Generator, names: Sequence[str] = ("x", "y")
) -> list[Finding]:
    detections, columns, sizes = [], [], []
    for field, places in zip(encoding.fields, encoding.places.values(), strict=True):
        column = Variable(field, pool.points[:, places], pool, names)
        of_column = _of_column(column, COLUMNS_PART * LEVEL / len(encoding.fields))
        detections += of_column
        size = max((detection.finding.size for detection in of_column), default=0)
        if size < SEPARATING and np.count_nonzero((bins := column.binned()).counts) > 1:
            columns.append(bins)
            sizes.append(size)
    detections += of_relations(columns, sizes, pool, RELATIONS_PART * LEVEL, names, rng)
    changed = {name for detection in detections for name in detection.finding.columns}
    if segment := of_segment(columns, changed, pool, SEGMENT_PART * LEVEL, names, rng):
        detections = _with_segment(detections, *segment, pool)
    detections = _in_order(detections, pool)
    for k, detection in enumerate(detections[:MOST_CAUSES]):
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


def _with_segment(
    others: list[Detection], segment: Detection, reweighting: float, pool: Pool
) -> list[Detection]:
    """The segment may repeat the findings on its columns, cause them, or follow from them."""
    columns, size = segment.finding.columns, segment.finding.size
    related = [other for other in others if set(other.finding.columns) & set(columns)]
    if not related:
        return [*others, segment]
    if any(_repeats(segment, other, pool) for other in related):
        return others

    # The segment comes first if its rows were gained or lost, or if it sharpens a relation.
    rival = max(related, key=lambda other: other.significance)
    least = OVER_VAGUE if rival.finding.kind in (*VAGUE_KINDS, "share") else OVER_EXACT
    is_sharper = rival.finding.kind == "relation" and segment.significance > rival.significance
    if reweighting > least or is_sharper:
        return [
            segment._replace(significance=max(segment.significance, rival.significance)),
            *others,
        ]

    # Otherwise it follows the findings of single columns. Here is each column's largest size.
    segment = segment._replace(significance=0)
    by_size = sorted((other.finding for other in related), key=lambda finding: finding.size)
    largest = {finding.columns: finding.size for finding in by_size if finding.kind != "relation"}
    if len(largest) > 1 and max(segment.finding.shares) > SAME_ROWS:
        return others  # The segment is just the rows that several faults left untouched.
    if len(largest) > 1 or len(columns) == len(largest):
        return [*others, segment.resized(min(size, *largest.values()))]
    # The segment shows where one column was edited, so the edit is at least as large.
    edit = max(related, key=lambda other: (other.finding.columns in largest, other.finding.size))
    larger = edit.resized(max(edit.finding.size, size))
    return [*(larger if other is edit else other for other in others), segment]


def _repeats(segment: Detection, other: Detection, pool: Pool) -> bool:
    if other.finding.kind in VAGUE_KINDS:
        return False
    return segment.finding.columns == other.finding.columns or any(
        pool.mixture @ (rows & other.rows) > SAME_ROWS * (pool.mixture @ (rows | other.rows))
        for rows in (segment.rows, ~segment.rows)
    )


def _in_order(detections: list[Detection], pool: Pool) -> list[Detection]:
    """The largest comes first. A finding is at least as large as those that it accounts for."""
    ordered = sorted(detections, key=lambda detection: -detection.significance)
    causes: list[int] = []
    for k, effect in enumerate(ordered):
        c = next((c for c in causes if _accounts_for(ordered[c], effect, pool)), None)
        if c is None:
            causes = [*causes, k][:MOST_CAUSES]
            continue
        cause = ordered[c].finding
        ordered[c] = ordered[c].resized(max(cause.size, effect.finding.size))
        subject = "segment" if cause.kind == "segment" else f"change in {listed(cause.columns)}"
        ordered[k] = effect.extended(f"The {subject} accounts for this.")
    return sorted(ordered, key=lambda detection: -detection.finding.size)


def _accounts_for(cause: Detection, effect: Detection, pool: Pool) -> bool:
    """Whether most of the effect's difference goes when the cause's rows are a separate stratum."""
    if effect.finding.kind == "segment" or effect.finding.columns == cause.finding.columns:
        return False
    # The axes are the table, the cause and the effect.
    mass = Partition.of(pool, 2 * cause.rows + effect.rows, 4).mass.reshape(2, 2, 2)
    strata = mass.sum(2)
    overlap = strata.min(0)
    if overlap.sum() < 0.5:
        return False
    within = mass[..., 1] / np.maximum(strata, 1e-300)
    adjusted = abs((within[1] - within[0]) @ overlap / overlap.sum())
    shares = mass[..., 1].sum(1)
    crude, mean = abs(shares[1] - shares[0]), shares.mean()
    error = math.sqrt(max(mean * (1 - mean), 0) * unit_variance(pool))
    # What is left must also be noise, but for a tenth, since the strata are only approximate.
    return adjusted < min(MOST_LEFT * crude, 3 * error + crude / 10)
