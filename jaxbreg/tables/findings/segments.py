"""Short rules: the segment that differs most between the tables, and where a finding's rows lie.

Some rows choose a rule and others test it, so the search needs no correction. Its sentence gives
the shares of all the rows.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.finding import LEVEL, Detection, against, percent
from jaxbreg.tables.findings.shares import Change, shares_of, unit_variance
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
PREDICTORS = 16  # Only so many columns predict a segment, since weaker ones add mostly noise.
SEPARATE_LEAD = 3  # By so much χ², separate changes must fit better than the segment to replace it.

#: A rule's conditions, as ascending indices into all the candidates.
Indices = tuple[int, ...]


class Rule(NamedTuple):
    holds: dict[int, np.ndarray]  # These are the rows that meet each condition, by column.
    conditions: dict[str, Condition]
    rows: np.ndarray  # These meet all the conditions.
    held_out: Change  # This has the one-sided test.
    cost: float  # This is for the conditions after the first.


def of_segment(
    columns: list[Bins],
    changed: Collection[str],
    pool: Pool,
    level: float,
    names: Sequence[str],
    rng: np.random.Generator,
) -> tuple[Detection, float] | None:
    """The segment that differs most, and its `_reweighting_evidence`."""
    if (rule := _best_rule(columns, _numbered(pool), rng)) is None:
        return None
    if any(name in changed for name in rule.conditions):  # The tables are known to differ.
        level = LEVEL
    change, details = shares_of(rule.rows, pool), rule_details(rule.conditions)
    tested = change.with_test_of(rule.held_out._replace(threshold=-math.log(level)))
    if tested.margin <= 0:
        return None
    text = f"Rows where {details['rule']} are {against(change.shares, names)}."
    parts = (f"{name} is {words}" for name, (words, _) in rule.conditions.items())
    each = (list(shares_of(rows, pool).shares) for rows in rule.holds.values())
    details["shares"] = dict(zip(parts, each, strict=True))
    # The other findings' tests are on all rows, so this one is compared with them by such a test.
    change = change._replace(significance=change.significance - rule.cost / 2)
    segment = Detection.of("segment", list(rule.conditions), text, tested, **details)
    segment = segment._replace(change=change)
    if len(rule.holds) == 1:
        return segment, 0.0
    kept, part = _thinned(pool, len(columns), rng)
    columns = [column._replace(of_row=column.of_row[kept]) for column in columns]
    holds = {j: rows[kept] for j, rows in rule.holds.items()}
    return segment, _reweighting_evidence(columns, holds, part)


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
    if rule is None or rule.held_out.significance < -math.log(LOCATED_LEVEL):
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


def _thinned(pool: Pool, columns: int, rng: np.random.Generator) -> tuple[np.ndarray, Pool]:
    return pool.thinned(rng, int(np.clip(SEARCHED_CELLS // columns, *SEARCHED_ROWS)))


def _best_rule(columns: list[Bins], pool: Pool, rng: np.random.Generator) -> Rule | None:
    """The best rule for `_numbered` rows, unless they are too few or held-out ones disagree."""
    split, folds = pool.in_folds(RULE_FOLDS, rng)
    if not columns or any(side.all() or not side.any() for side in split.by_sample(folds == 0)):
        return None
    training, held_out = split.only(folds > 0), split.only(folds == 0)
    search = _BeamSearch(columns, _thinned(training, len(columns), rng)[1])
    rule = search.pruned(search.best(), training)
    holds = {int(search.column[k]): search.holds(k) for k in rule}
    rows = np.all([*holds.values()], 0)
    change = shares_of(rows[held_out.points[:, 0]], held_out)
    if change.side != search.side(rule):
        return None
    used = [(columns[search.column[k]], search.conditions[k]) for k in rule]
    return Rule(
        holds,
        {column.name: column.described(condition) for column, condition in used},
        rows,
        change._replace(significance=change.significance + math.log(2)),
        search.costs[list(rule[1:])].sum(),
    )


def _gain(shares: np.ndarray, pool: Pool, conditions: int) -> np.ndarray:
    """About half of the χ² statistic of shares (2, ...), discounted for further conditions."""
    mean = np.average(shares, 0, pool.sizes)
    variance = (mean * (1 - mean) + VARIANCE_FLOOR) * unit_variance(pool)
    gain = np.square(shares[1] - shares[0]) / variance / 2
    # A condition and its opposite gain alike, and the one with fewer rows says more.
    return gain * CONDITION_DISCOUNT ** (conditions - 1) - mean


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

    def side(self, rule: Indices) -> int:
        return int((self.pool.q - self.pool.p) @ self._meets(rule, self.pool) > 0)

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

    def pruned(self, rule: Indices, pool: Pool) -> Indices:
        """The rule's best subset on all the training rows, of which the search saw only some."""
        holds = {k: self.holds(k, pool.points[:, 0]) for k in rule}

        def score(subset: Indices) -> float:
            inside = np.all([holds[k] for k in subset], 0)
            gain = _gain(np.array([pool.p @ inside, pool.q @ inside]), pool, len(subset))
            return gain - self.costs[list(subset)].sum()

        subsets = (itertools.combinations(rule, k + 1) for k in range(len(rule)))
        return max(itertools.chain(*subsets), key=score)

    def _meets(self, rule: Indices, pool: Pool) -> np.ndarray:
        inside = np.ones(len(pool.points), bool)
        for k in rule:
            inside &= self.holds(k, pool.points[:, 0])
        return inside

    def _extensions(self, rule: Indices) -> Iterator[tuple[float, int, Indices]]:
        """For each side and promising column, the score, side and rule of its best condition."""
        inside, shares = self._meets(rule, self.pool), np.empty((2, len(self.conditions)))
        for side, weights in enumerate((self.pool.p, self.pool.q)):
            rows = inside & (weights > 0)
            bins = (self.codes[rows] + self.first_bins[:-1]).ravel()
            mass = np.bincount(bins, weights[rows].repeat(len(self.columns)), self.first_bins[-1])
            a, b, c, d = np.append(0, mass.cumsum())[self.ranges]
            shares[side] = b - a + d - c
        scores = _gain(shares, self.pool, len(rule) + 1) - self.costs - self.costs[list(rule)].sum()
        scores[np.isin(self.column, self.column[list(rule)])] = -np.inf
        for side in (0, 1):
            of_side = np.where((shares[1] > shares[0]) == side, scores, -np.inf)
            tops = np.maximum.reduceat(of_side, self.first_conditions[:-1])
            for j in np.argsort(-tops, kind="stable")[: min(BEAM_WIDTH, np.isfinite(tops).sum())]:
                first, stop = self.first_conditions[j : j + 2]
                k = int(first + of_side[first:stop].argmax())
                yield float(tops[j]), side, tuple(sorted([*rule, k]))


def _reweighting_evidence(columns: list[Bins], holds: dict[int, np.ndarray], pool: Pool) -> float:
    """The log likelihood ratio that a segment gained or lost whole rows, against an edit in it.

    Whole rows carry their other columns with them, and an edit of one column does not. So each of
    the rule's columns is hidden in turn, and the segment is regressed on the rest. Only under the
    first account do the fitted values change as the segment did. The least ratio counts.
    """
    rows, weights, change = np.all([*holds.values()], 0), pool.mixture, pool.q - pool.p
    share = weights @ rows
    # Separate changes in its columns make a segment differ too. The separate conditions then fit
    # better, or the segment is the majority of rows that none of the changes touched.
    are_separate = (
        _chi_squared([*holds.values()], pool) > _chi_squared([rows], pool) + SEPARATE_LEAD
    )
    if are_separate or share > 0.5:
        return 0.0
    half = pool.folds(2, random_stream())
    means = np.array([_bin_means(column, rows - share, weights, half) for column in columns])
    closest = np.argsort(-np.square(means) @ weights, kind="stable")[:PREDICTORS]
    ratios = []
    for hidden in holds:
        shorter = np.all([met for j, met in holds.items() if j != hidden], 0)
        features = np.vstack([means[closest[closest != hidden]], shorter - weights @ shorter])
        weighted = features * weights
        fitted = np.linalg.lstsq(weighted @ features.T, weighted @ rows, 1e-8)[0] @ features
        variance = weights @ np.square(fitted)
        expected = change @ rows * variance / max(share * (1 - share), 1e-9)
        noise = variance * unit_variance(pool) + 1e-300
        ratios.append((change @ fitted - expected / 2) * expected / noise)
    return min(ratios)


def _chi_squared(masks: list[np.ndarray], pool: Pool) -> float:
    """Hotelling's statistic for the shares of these masks of the rows."""
    changes = np.array(masks) @ (pool.q - pool.p)
    covariance = np.atleast_2d(np.cov(masks, aweights=pool.mixture, ddof=0))
    return float(changes @ np.linalg.pinv(covariance) @ changes / unit_variance(pool))


def _bin_means(
    column: Bins, target: np.ndarray, weights: np.ndarray, half: np.ndarray
) -> np.ndarray:
    """The target's mean in each row's bin, from the other half of the rows, so that none leaks."""
    halves = 2 * column.coarse(8, 8)[column.of_row] + half
    sums, mass = (np.bincount(halves, w, halves.max() + 2) for w in (weights * target, weights))
    return (sums / (mass + weights.mean()))[halves ^ 1]
