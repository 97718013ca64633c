"""The segment that differs most between the tables, and the one in which a finding's rows lie."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.bins import Bins
from jaxbreg.tables.findings.finding import LEVEL, Claim, against, percent
from jaxbreg.tables.findings.rules import INSIDE, best_rule, numbered, rows_to_search
from jaxbreg.tables.findings.shares import Partition, noise_of

PREDICTORS = 16
SEPARATE = 3  # in chi-squared
# A finding is located by a rule that holds for `MOST` of its rows, and for `FEWER` as large a share
# of the others, with this p-value.
MOST, FEWER, SURE = 0.7, 0.6, 0.001


class Segment(NamedTuple):
    claim: Claim
    #: The log likelihood ratio of two accounts: its rows became more or less common as they are,
    #: or else one of its columns was changed in them, and the other columns stayed as they were.
    resampled: float


def of_segment(
    columns: list[Bins],
    changed: Collection[str],
    pool: Pool,
    penalty: float,
    names: Sequence[str],
    rng: np.random.Generator,
) -> Segment | None:
    """A rule on a column that is known to have `changed` needs only the usual level."""
    if (rule := best_rule(columns, numbered(pool), rng)) is None:
        return None
    used = [columns[j].name for j in rule.holds]
    change = rule.change._replace(penalty=-math.log(LEVEL) if {*used} & {*changed} else penalty)
    if change.margin <= 0:
        return None
    text = (
        f"The segment that differs most is where {rule.details['rule']}: it is "
        f"{against(change.shares, names)}, measured on rows that were not used to find it."
    )
    claim = Claim.of("segment", used, text, change, rule.rows, **rule.details)
    everywhere = Partition.of(pool, rule.rows, 2).test(INSIDE, 0)
    claim = claim._replace(surprise=everywhere.surprise - rule.charge / 2)
    if len(used) == 1:
        return Segment(claim, 0.0)
    kept, part = pool.thinned(rng, rows_to_search(columns))
    columns = [column._replace(of_row=column.of_row[kept]) for column in columns]
    holds = {j: own[kept] for j, own in rule.holds.items()}
    return Segment(claim, _resampled(columns, holds, part))


def located(
    claim: Claim, columns: list[Bins], pool: Pool, names: Sequence[str], rng: np.random.Generator
) -> Claim:
    """With the segment that holds most of its rows, in the table that has more of them."""
    side = int((pool.q - pool.p) @ claim.rows > 0)
    table = numbered(pool).samples[side]
    inside = claim.rows[table.points[:, 0]]
    if inside.all() or (pool.p, pool.q)[1 - side] @ claim.rows > FEWER * (table.weights @ inside):
        return claim
    others = [column for column in columns if column.name not in claim.finding.columns]
    rule = best_rule(others, Pool(table.only(~inside), table.only(inside)), rng)
    if rule is None or rule.change.surprise < -math.log(SURE):
        return claim
    elsewhere, there = rule.change.shares
    if there < MOST or elsewhere > FEWER * there:
        return claim
    found = claim.finding
    text = (
        f"In {names[side]}, {rule.details['rule']} in {percent(there)} of these rows, "
        f"against {percent(elsewhere)} of the others."
    )
    where = {**rule.details, "shares": [elsewhere, there]}
    return claim.but(text=f"{found.text} {text}", details={**found.details, "where": where})


def _resampled(columns: list[Bins], holds: dict[int, np.ndarray], pool: Pool) -> float:
    """The least evidence, with any of its columns hidden, that the others changed as it did.

    `holds` has the rows of each condition, by column. The others' change is that of a regression
    of the segment on them.
    """
    rows, weights, change = np.all([*holds.values()], 0), pool.mixture, pool.q - pool.p
    share = weights @ rows
    # Separate changes in its columns make a segment differ too. Their sum then fits better, or
    # the segment is the many rows that none of them touched.
    if share > 0.5 or _chi_squared([*holds.values()], pool) > _chi_squared([rows], pool) + SEPARATE:
        return 0.0
    half = pool.folds(2, random_stream())
    means = np.array([_bin_means(column, rows - share, weights, half) for column in columns])
    closest = np.argsort(-np.square(means) @ weights, kind="stable")[:PREDICTORS]
    ratios = []
    for hidden in holds:
        shorter = np.all([own for j, own in holds.items() if j != hidden], 0)
        features = np.vstack([means[closest[closest != hidden]], shorter - weights @ shorter])
        weighted = features * weights
        fitted = np.linalg.lstsq(weighted @ features.T, weighted @ rows, 1e-8)[0] @ features
        variance = weights @ np.square(fitted)
        expected = change @ rows * variance / max(share * (1 - share), 1e-9)
        noise = variance * noise_of(pool) + 1e-300
        ratios.append((change @ fitted - expected / 2) * expected / noise)
    return min(ratios)


def _chi_squared(events: list[np.ndarray], pool: Pool) -> float:
    """Of the best sum of these masks of the rows."""
    changes = np.array(events) @ (pool.q - pool.p)
    covariance = np.atleast_2d(np.cov(events, aweights=pool.mixture, ddof=0))
    return float(changes @ np.linalg.pinv(covariance) @ changes / noise_of(pool))


def _bin_means(
    column: Bins, centred: np.ndarray, weights: np.ndarray, half: np.ndarray
) -> np.ndarray:
    """Of the other half of each row's bin, since its own value would give its table away."""
    halves = 2 * column.coarse(8, 8)[column.of_row] + half
    sums, mass = (
        np.bincount(halves, own, halves.max() + 2) for own in (weights * centred, weights)
    )
    return (sums / (mass + weights.mean()))[halves ^ 1]
