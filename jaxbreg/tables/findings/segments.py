"""Short rules: the segment that differs most between the tables, and where a finding's rows lie.

Some rows choose a rule and others test it, so the search needs no correction. Its sentence gives
the shares of all the rows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.finding import LEVEL, Detection, against, percent
from jaxbreg.tables.findings.shares import shares_of
from jaxbreg.tables.findings.variable import Bins, Condition, rule_details

MOST_CONDITIONS, BEAM_WIDTH = 3, 10  # A longer rule is hard to read, and a wider beam is slower.
RULE_FOLDS = 4  # One is held out, since choosing a rule needs more rows than testing it.
# The search sees so many cells of each table, within these numbers of rows, which bounds its time.
SEARCHED_CELLS, SEARCHED_ROWS = 1_000_000, (2000, 20_000)
VARIANCE_FLOOR = 0.005  # This keeps a small, pure segment from beating most of the difference.
# A condition costs this times the log of the number like it, and each one after the first
# discounts the gain. The cost prunes noise in short tables, and the discount in long ones.
CONDITION_COST, CONDITION_DISCOUNT = 0.35, 0.96
# A rule locates a finding if it holds for most of its rows, and for at most this multiple of that
# share among the other rows. It is not in the overall level, so its own is strict.
LOCATED_SHARE, ELSEWHERE, LOCATED_LEVEL = 0.7, 0.6, 0.001

#: A rule's conditions, as ascending indices into all the candidates.
Indices = tuple[int, ...]


class Rule(NamedTuple):
    conditions: dict[str, Condition]
    holds: np.ndarray  # Each row of this mask has the rows that meet one condition.
    rows: np.ndarray  # These meet them all.
    significance: float  # This is of the one-sided test on the held-out rows.
    cost: float  # This is for the conditions after the first.


def with_segment(
    others: list[Detection],
    columns: list[Bins],
    pool: Pool,
    level: float,
    names: Sequence[str],
    rng: np.random.Generator,
) -> list[Detection]:
    """The segment that differs most comes first, if it says more than its columns' findings."""
    if (rule := _best_rule(columns, _numbered(pool), rng)) is None:
        return others
    related = [other for other in others if rule.conditions.keys() & other.finding.columns]
    # Where a column has a finding, the tables are known to differ.
    threshold, change = -math.log(LEVEL if related else level), shares_of(rule.rows, pool)
    if rule.significance <= threshold:
        return others
    if related:
        rival = max(related, key=lambda other: other.change.significance)
        if change.significance - rule.cost / 2 <= rival.change.significance:
            return others
        if rival.finding.kind != "relation" and _reweighting_evidence(rule, pool) < 1:
            return others
    details = rule_details(rule.conditions, [shares_of(rows, pool).shares for rows in rule.holds])
    text = f"Rows where {details['rule']} are {against(change.shares, names)}."
    size = max([change.size, *(other.finding.size for other in related)])
    change = change._replace(size=size, significance=rule.significance, threshold=threshold)
    # A relation between its columns would say the same again.
    return [Detection.of("segment", list(rule.conditions), text, change, **details)] + [
        other
        for other in others
        if other.finding.kind != "relation" or other.finding.columns - rule.conditions.keys()
    ]


def located(
    fault: Detection,
    columns: list[Bins],
    pool: Pool,
    names: Sequence[str],
    rng: np.random.Generator,
) -> Detection:
    """The finding, with any segment that holds most of its rows in the table that has more."""
    shares = pool.p @ fault.rows, pool.q @ fault.rows
    side = int(shares[1] > shares[0])
    table = _numbered(pool).samples[side]
    inside = fault.rows[table.points[:, 0]]
    if inside.all() or shares[1 - side] > ELSEWHERE * shares[side]:
        return fault
    others = [column for column in columns if column.name not in fault.finding.columns]
    parts = Pool(table.only(~inside), table.only(inside))
    rule = _best_rule(others, parts, rng)
    if rule is None or rule.significance < -math.log(LOCATED_LEVEL):
        return fault
    elsewhere, there = shares_of(rule.rows[parts.points[:, 0]], parts).shares
    if there < LOCATED_SHARE or elsewhere > ELSEWHERE * there:
        return fault
    where = {**rule_details(rule.conditions), "shares": [elsewhere, there]}
    text = (
        f"In {names[side]}, {where['rule']} in {percent(there)} of these rows, "
        f"against {percent(elsewhere)} of the others."
    )
    details = fault.finding.details | {"where": where}
    return fault.changed(text=f"{fault.finding.text} {text}", details=details)


def _numbered(pool: Pool) -> Pool:
    """The pool with each row's index as its point, which survives splitting and thinning."""
    of_x, of_y = pool.by_sample(np.arange(len(pool.p))[:, None])
    x, y = (sample._replace(categorical=()) for sample in pool.samples)
    return Pool(x._replace(points=of_x), y._replace(points=of_y))


def _best_rule(columns: list[Bins], pool: Pool, rng: np.random.Generator) -> Rule | None:
    """The best rule for `_numbered` rows, unless they are too few or held-out ones disagree."""
    split, folds = pool.in_folds(RULE_FOLDS, rng)
    if not columns or any(side.all() or not side.any() for side in split.by_sample(folds == 0)):
        return None
    most = int(np.clip(SEARCHED_CELLS // len(columns), *SEARCHED_ROWS))
    training, held_out = split.only(folds > 0).thinned(rng, most)[1], split.only(folds == 0)
    search = _BeamSearch(columns, training)
    rule = search.best()
    holds = np.array([search.holds(k) for k in rule])
    rows = np.logical_and.reduce(holds)
    chosen, tested = (shares_of(rows[p.points[:, 0]], p) for p in (training, held_out))
    if chosen.side != tested.side:
        return None
    used = [(columns[search.column[k]], search.conditions[k]) for k in rule]
    conditions = {column.name: column.described(condition) for column, condition in used}
    cost = search.costs[list(rule[1:])].sum()
    return Rule(conditions, holds, rows, tested.significance + math.log(2), cost)


class _BeamSearch:
    """A beam search over all columns' `conditions`, each of which has a `column` and a cost."""

    def __init__(self, columns: list[Bins], pool: Pool) -> None:
        self.columns, self.pool = columns, pool
        families = [(j, family) for j, column in enumerate(columns) for family in column.families()]
        lengths = [len(family) for _, family in families]
        self.conditions = np.vstack([family for _, family in families])
        self.column = np.repeat([j for j, _ in families], lengths)
        costs = CONDITION_COST * np.log(len(columns) * np.maximum(lengths, 4))
        self.costs = np.repeat(costs, lengths)
        self.first_conditions = np.searchsorted(self.column, np.arange(len(columns) + 1))
        # All columns' bins are laid end to end, so that one cumulative sum serves every condition.
        self.first_bins = np.cumsum([0, *(len(column.counts) for column in columns)])
        self.ranges = (self.conditions + self.first_bins[self.column, None]).T.copy()
        self.codes = np.array([column.of_row[pool.points[:, 0]] for column in columns]).T

    def holds(self, condition: int, rows: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Whether these rows of the whole tables meet a condition."""
        column = self.columns[self.column[condition]]
        return column.masks(self.conditions[condition])[column.of_row[rows]]

    def best(self) -> Indices:
        scores: dict[Indices, float] = {}
        beam: list[Indices] = [()]
        for _ in range(MOST_CONDITIONS):
            extensions = sorted(longer for rule in beam for longer in self._extensions(rule))
            scores |= {rule: score for score, _, rule in extensions}
            # The beam keeps one rule for each side and set of columns, so that its rules differ.
            distinct = {(side, *self.column[list(rule)]): rule for _, side, rule in extensions}
            beam = sorted(distinct.values(), key=lambda rule: -scores[rule])[:BEAM_WIDTH]
        # Each condition of the best rule is chosen again, given the others.
        for _ in range(2):
            rule = max(scores, key=scores.__getitem__)
            for shorter in itertools.combinations(rule, len(rule) - 1):
                scores |= {longer: score for score, _, longer in self._extensions(shorter)}
        return max(scores, key=scores.__getitem__)

    def _extensions(self, rule: Indices) -> Iterator[tuple[float, int, Indices]]:
        """For each side and promising column, the score, side and rule of its best condition."""
        inside = np.all([self.holds(k, self.pool.points[:, 0]) for k in rule], 0)
        shares, sizes = np.empty((2, len(self.conditions))), self.pool.sizes
        for side, weights in enumerate((self.pool.p, self.pool.q)):
            rows = inside & (weights > 0)
            bins = (self.codes[rows] + self.first_bins[:-1]).ravel()
            mass = np.bincount(bins, weights[rows].repeat(len(self.columns)), self.first_bins[-1])
            a, b, c, d = np.append(0, mass.cumsum())[self.ranges]
            shares[side] = b - a + d - c
        mean = np.average(shares, 0, sizes)
        variance = (mean * (1 - mean) + VARIANCE_FLOOR) * (1 / sizes[0] + 1 / sizes[1])
        gains = np.square(shares[1] - shares[0]) / variance / 2 * CONDITION_DISCOUNT ** len(rule)
        # A condition and its opposite gain alike, and the one with fewer rows says more.
        scores = gains - mean - self.costs - self.costs[list(rule)].sum()
        scores[np.isin(self.column, self.column[list(rule)])] = -np.inf
        for side in (0, 1):
            of_side = np.where((shares[1] > shares[0]) == side, scores, -np.inf)
            tops = np.maximum.reduceat(of_side, self.first_conditions[:-1])
            for j in np.argsort(-tops, kind="stable")[: min(BEAM_WIDTH, np.isfinite(tops).sum())]:
                first, stop = self.first_conditions[j : j + 2]
                k = int(first + of_side[first:stop].argmax())
                yield float(tops[j]), side, tuple(sorted([*rule, k]))


def _reweighting_evidence(rule: Rule, pool: Pool) -> float:
    """The log likelihood ratio that a segment gained or lost whole rows, against an edit in it.

    An edit of one column leaves the share of rows that meet the other conditions as it was, and
    whole rows change that share too. Each column is tried, and the least ratio counts.
    """
    holds, rows, weights, moves = rule.holds, rule.rows, pool.mixture, pool.q - pool.p
    share, noise = weights @ rows, sum(1 / size for size in pool.sizes)
    if len(holds) == 1 or not 0 < share <= 0.5:
        return 0.0
    # Separate changes in its columns make a segment differ too, but then they fit better.
    separately = moves @ holds.T @ np.linalg.pinv(np.cov(holds, aweights=weights)) @ holds @ moves
    if separately > (moves @ rows) ** 2 / (share * (1 - share)) + 3 * noise:
        return 0.0
    ratios = []
    for hidden in range(len(holds)):
        rest = np.delete(holds, hidden, 0).all(0)
        expected = moves @ rows * (1 - weights @ rest) / (1 - share)
        variance = (weights @ rest) * (weights @ ~rest) * noise + 1e-300
        ratios.append((moves @ rest - expected / 2) * expected / variance)
    return min(ratios)
