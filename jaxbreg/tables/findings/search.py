"""All the findings between two tables, in order."""

from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.categories import missing_together, of_missing, of_words
from jaxbreg.tables.findings.combinations import located, of_relations, with_segment
from jaxbreg.tables.findings.finding import LEVEL, Detection, Finding, listed
from jaxbreg.tables.findings.values import of_numbers
from jaxbreg.tables.findings.variable import Variable

# These parts of the level add up to 1. The segment needs little, since it is only one test.
COLUMNS_PART, RELATIONS_PART, SEGMENT_PART = 0.6, 0.3, 0.1
SEPARATING = 0.9  # A column with a finding this large, such as the date, would hide all else.
MOST_LOCATED = 3  # Only so many findings are located, which takes time.
LOCATED_KINDS = "missing", "appeared", "point mass", "range", "rescaled"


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
    detections = with_segment(detections, columns, pool, SEGMENT_PART * LEVEL, names, rng)
    detections.sort(key=lambda detection: -detection.finding.size)
    for k, detection in enumerate(detections[:MOST_LOCATED]):
        if detection.finding.kind in LOCATED_KINDS and detection.finding.details.get("share") != 1:
            detections[k] = located(detection, columns, pool, names, rng)
    return [detection.finding for detection in detections]


def _of_column(column: Variable, level: float) -> list[Detection]:
    """The level is divided among the kinds of cell that the column has."""
    has = {
        of_missing: column.cells.counts[-1],
        of_words: column.words,
        of_numbers: column.values[1:].size,
    }
    finders = [finder for finder in has if has[finder]]
    return [detection for finder in finders for detection in finder(column, level / len(finders))]


def _with_copies(detection: Detection, others: list[str]) -> Detection:
    if not others:
        return detection
    finding, verb = detection.finding, "corresponds" if len(others) == 1 else "correspond"
    text = f"{finding.text} {listed(others)} {verb} one to one with {finding.columns[0]}."
    return detection.changed(text=text, columns=(*finding.columns, *others))
