"""All the findings between two tables, in order."""

import math
from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.categories import of_missing, of_words
from jaxbreg.tables.findings.finding import LEVEL, Claim, Finding, listed
from jaxbreg.tables.findings.relations import of_relations
from jaxbreg.tables.findings.segments import Segment, located, of_segment
from jaxbreg.tables.findings.shares import Partition, noise_of
from jaxbreg.tables.findings.values import of_numbers
from jaxbreg.tables.findings.variable import Variable

# The parts of the level. Within a column, these are its parts' weights.
COLUMNS, RELATIONS, SEGMENT = 0.6, 0.3, 0.1
MISSING, WORDS, NUMBERS = 1, 4, 4
SEPARATING = 0.9  # a column with a finding this large, such as the date, would hide all else
SAME_ROWS = 0.8  # of the rows of either, that are in both
MOST_CAUSES = 3
VAGUE = "moved", "spread", "relation"  # the kinds that do not say exactly which rows changed
LOCATED = "missing", "appeared", "point mass", "range", "rescaled"
RESAMPLED, CLEARLY_RESAMPLED = 1, 4


def find(
    pool: Pool, encoding: Encoding, rng: np.random.Generator, names: Sequence[str] = ("x", "y")
) -> list[Finding]:
    claims, columns, sizes = [], [], []
    for field, places in zip(encoding.fields, encoding.places.values(), strict=True):
        column = Variable(field, pool.points[:, places], pool)
        own = _of_column(column, math.log(len(encoding.fields) / (LEVEL * COLUMNS)), names)
        claims += own
        size = max((claim.finding.size for claim in own), default=0)
        if size < SEPARATING and np.count_nonzero((bins := column.binned()).counts) > 1:
            columns.append(bins)
            sizes.append(size)
    claims += of_relations(columns, sizes, pool, -math.log(LEVEL * RELATIONS), names, rng)
    changed = {name for claim in claims for name in claim.finding.columns}
    segment = of_segment(columns, changed, pool, -math.log(LEVEL * SEGMENT), names, rng)
    claims = _in_order(_with_segment(claims, segment, pool) if segment else claims, pool)
    for k, claim in enumerate(claims[:MOST_CAUSES]):
        if claim.finding.kind in LOCATED:
            claims[k] = located(claim, columns, pool, names, rng)
    return [claim.finding for claim in claims]


def _of_column(column: Variable, penalty: float, names: Sequence[str]) -> list[Claim]:
    parts = {
        of_missing: MISSING * bool(column.cells.counts[-1]),
        of_words: WORDS * bool(column.words),
        of_numbers: NUMBERS * (len(column.values) > 1),
    }
    return [
        claim
        for look, weight in parts.items()
        if weight
        for claim in look(column, penalty + math.log(sum(parts.values()) / weight), names)
    ]


def _with_segment(claims: list[Claim], segment: Segment, pool: Pool) -> list[Claim]:
    """The segment may repeat the findings on its columns, cause them, or follow from them."""
    claim, resampled = segment
    related = [own for own in claims if set(own.finding.columns) & set(claim.finding.columns)]
    if not related:
        return [*claims, claim]
    if any(_repeats(claim, own, pool) for own in related):
        return claims
    source = max(related, key=lambda own: own.surprise)
    least = RESAMPLED if source.finding.kind in (*VAGUE, "share") else CLEARLY_RESAMPLED
    is_sharper = source.finding.kind == "relation" and claim.surprise > source.surprise
    if resampled > least or is_sharper:
        return [claim._replace(surprise=max(claim.surprise, source.surprise)), *claims]
    claim, size = claim._replace(surprise=0), claim.finding.size
    separate = sorted((own.finding for own in related), key=lambda finding: finding.size)
    largest = {one.columns: one.size for one in separate if one.kind != "relation"}
    if len(largest) > 1 or len(claim.finding.columns) == len(largest):
        is_untouched = len(largest) > 1 and max(claim.finding.shares) > SAME_ROWS
        return claims if is_untouched else [*claims, claim.but(size=min(size, *largest.values()))]
    source = max(related, key=lambda own: (own.finding.columns in largest, own.finding.size))
    larger = source.but(size=max(source.finding.size, size))
    return [*(larger if own is source else own for own in claims), claim]


def _repeats(segment: Claim, claim: Claim, pool: Pool) -> bool:
    if claim.finding.kind in VAGUE:
        return False
    return segment.finding.columns == claim.finding.columns or any(
        pool.mixture @ (rows & claim.rows) > SAME_ROWS * (pool.mixture @ (rows | claim.rows))
        for rows in (segment.rows, ~segment.rows)
    )


def _in_order(claims: list[Claim], pool: Pool) -> list[Claim]:
    """The largest first. A finding is at least as large as those that it accounts for."""
    claims = sorted(claims, key=lambda claim: -claim.surprise)
    causes: list[int] = []
    for k, claim in enumerate(claims):
        cause = next((c for c in causes if _accounts_for(claims[c], claim, pool)), None)
        if cause is None:
            causes = [*causes, k][:MOST_CAUSES]
            continue
        found = claims[cause].finding
        claims[cause] = claims[cause].but(size=max(found.size, claim.finding.size))
        subject = (
            "The segment" if found.kind == "segment" else f"The change in {listed(found.columns)}"
        )
        claims[k] = claim.but(text=f"{claim.finding.text} {subject} accounts for this.")
    return sorted(claims, key=lambda claim: -claim.finding.size)


def _accounts_for(cause: Claim, claim: Claim, pool: Pool) -> bool:
    """Whether most of the claim's difference is gone within the cause's rows, and outside them."""
    if claim.finding.kind == "segment" or claim.finding.columns == cause.finding.columns:
        return False
    mass = Partition.of(pool, 2 * cause.rows + claim.rows, 4).mass.reshape(2, 2, 2)
    strata = mass.sum(2)
    overlap = strata.min(0)
    if overlap.sum() < 0.5:
        return False
    within = mass[..., 1] / np.maximum(strata, 1e-300)
    left = (within[1] - within[0]) @ overlap / overlap.sum()
    before = np.diff(mass[..., 1].sum(1))[0]
    mean = mass[..., 1].sum() / 2
    error = math.sqrt(max(mean * (1 - mean), 0) * noise_of(pool))
    return abs(left) < min(abs(before) * 0.6, 3 * error + abs(before) / 10)
