"""The short rule whose rows differ most in share. Some rows choose it, and others measure it."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.estimators.findings.bins import Bins, rule_details
from jaxbreg.estimators.findings.finding import LEVEL, Claim, against
from jaxbreg.estimators.findings.shares import Cells
from jaxbreg.estimators.pool import Pool

DEPTH, BEAM = 3, 10
FOLDS = 4  # one is held out
FEWEST_ROWS, MOST_ROWS, MOST_CELLS = 2000, 20_000, 1_000_000  # of each table, to choose on
# Added to a rule's variance, so that a small and pure segment does not beat most of the difference.
RIDGE = 0.005
CHARGE = 0.5  # for a condition, times the logarithm of the number like it
DISCOUNT = 0.93
PREDICTORS, SEPARATE = 16, 3

#: The places of its conditions, in order.
Rule = tuple[int, ...]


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
    # Each row carries its number through the split, which divides a row of counts.
    numbered = pool._replace(points=np.arange(len(pool.p))[:, None], categorical=())
    split, folds = numbered.in_folds(FOLDS, rng)
    choosing, held = (_part(split, kept) for kept in (folds > 0, folds == 0))
    if not columns or choosing is None or held is None:
        return None
    most = int(np.clip(MOST_CELLS // len(columns), FEWEST_ROWS, MOST_ROWS))
    search = _Search(columns, choosing.thinned(rng, most)[1])
    rule = search.pruned(search.best(), choosing)
    places = search.column[list(rule)].tolist()
    used = [columns[j].name for j in places]
    holds = {j: search.bins(k)[columns[j].of_row] for j, k in zip(places, rule, strict=True)}
    rows, inside = np.all([*holds.values()], 0).astype(np.intp), np.array([False, True])
    penalty = -math.log(LEVEL) if set(used) & set(changed) else penalty
    # The side was chosen too, so the test is one-sided.
    change = Cells.of(held, rows[held.points[:, 0]], 2).test(inside, penalty - math.log(2))
    if change.margin <= 0 or change.side != search.side(rule):
        return None
    details = rule_details(
        [columns[search.column[k]].condition(search.conditions[k]) for k in rule]
    )
    text = (
        f"The segment that differs most is where {details['rule']}: it is "
        f"{against(change.shares, names)}, on rows that did not choose it."
    )
    claim = Claim.of("segment", used, text, change, rows, **details)
    everywhere = Cells.of(pool, rows, 2).test(inside, 0)
    claim = claim._replace(surprise=everywhere.surprise - search.charges[list(rule[1:])].sum() / 2)
    kept, part = pool.thinned(rng, most)
    columns = [column._replace(of_row=column.of_row[kept]) for column in columns]
    holds = {j: own[kept] for j, own in holds.items()}
    return Segment(claim, _resampled(columns, holds, part) if len(rule) > 1 else 0.0)


def _part(pool: Pool, kept: np.ndarray) -> Pool | None:
    """Some rows, if they have both tables."""
    sides = [kept[weights > 0] for weights in (pool.p, pool.q)]
    if not all(own.any() for own in sides):
        return None
    return Pool.of(*(sample.only(own) for sample, own in zip(pool.samples, sides, strict=True)))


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
    means = np.array([_bin_means(column, rows - share, weights) for column in columns])
    closest = np.argsort(-np.square(means) @ weights, kind="stable")[:PREDICTORS]
    ratios = []
    for hidden in holds:
        shorter = np.all([own for j, own in holds.items() if j != hidden], 0)
        features = np.vstack([means[closest[closest != hidden]], shorter - weights @ shorter])
        weighted = features * weights
        fitted = np.linalg.lstsq(weighted @ features.T, weighted @ rows, 1e-8)[0] @ features
        variance = weights @ np.square(fitted)
        expected = change @ rows * variance / max(share * (1 - share), 1e-9)
        noise = variance * _noise(pool) + 1e-300
        ratios.append((change @ fitted - expected / 2) * expected / noise)
    return min(ratios)


def _chi_squared(events: list[np.ndarray], pool: Pool) -> float:
    """Of the best sum of these masks of the rows."""
    changes = np.array(events) @ (pool.q - pool.p)
    covariance = np.atleast_2d(np.cov(events, aweights=pool.mixture, ddof=0))
    return float(changes @ np.linalg.pinv(covariance) @ changes / _noise(pool))


def _bin_means(column: Bins, centred: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the other half of each row's bin, since its own value would give its table away."""
    halves = 2 * column.coarse(8, 8)[column.of_row] + np.arange(len(weights)) % 2
    sums, mass = (
        np.bincount(halves, own, halves.max() + 2) for own in (weights * centred, weights)
    )
    return (sums / (mass + weights.mean()))[halves ^ 1]


def _gain(shares: list[Any], pool: Pool, conditions: int) -> Any:
    """About half of the chi-squared statistic, less a share for each further condition."""
    mean = np.average(shares, 0, pool.sizes)
    gain = np.square(shares[1] - shares[0]) / (mean * (1 - mean) + RIDGE) / _noise(pool) / 2
    # Of a condition and its opposite, the one with fewer rows says more.
    return gain * DISCOUNT ** (conditions - 1) - mean


def _noise(pool: Pool) -> float:
    return sum(1 / size for size in pool.sizes)


class _Search:
    """A beam search. A condition is two ranges of one column's bins, of which one may be empty."""

    def __init__(self, columns: list[Bins], pool: Pool) -> None:
        families = [(j, own) for j, c in enumerate(columns) for own in c.families()]
        self.column = np.concatenate([np.full(len(own), j) for j, own in families])
        self.charges = CHARGE * np.concatenate(
            [np.full(len(own), math.log(len(columns) * max(len(own), 4))) for _, own in families]
        )
        self.starts = np.cumsum([0, *(len(column.counts) for column in columns)])
        self.columns, self.conditions = columns, np.vstack([own for _, own in families])
        self.ranges = (self.conditions + self.starts[self.column, None]).T.copy()
        self.firsts = np.searchsorted(self.column, np.arange(len(columns) + 1))
        self.codes = np.array([column.of_row[pool.points[:, 0]] for column in columns]).T
        self.pool = pool

    def bins(self, condition: int) -> np.ndarray:
        return self.columns[self.column[condition]].masks(self.conditions[condition])

    def side(self, rule: Rule) -> int:
        return int((self.pool.q - self.pool.p) @ self._rows(rule) > 0)

    def best(self) -> Rule:
        scores: dict[Rule, float] = {}
        beam: list[Rule] = [()]
        for _ in range(DEPTH):
            found = sorted(own for rule in beam for own in self._extended(rule))
            scores |= {rule: score for score, _, rule in found}
            # One rule for each set of columns and side, so that the beam holds different ideas.
            ideas = {(side, *self.column[list(rule)]): rule for _, side, rule in found}
            beam = sorted(ideas.values(), key=lambda rule: -scores[rule])[:BEAM]
        # Each condition of the best rule is chosen again, given the others.
        for _ in range(2):
            rule = max(scores, key=scores.__getitem__)
            for shorter in itertools.combinations(rule, len(rule) - 1):
                scores |= {longer: score for score, _, longer in self._extended(shorter)}
        return max(scores, key=scores.__getitem__)

    def pruned(self, rule: Rule, pool: Pool) -> Rule:
        """Its best part on all the rows that may choose, of which the search saw only some."""
        rows = pool.points[:, 0]
        holds = {k: self.bins(k)[self.columns[self.column[k]].of_row[rows]] for k in rule}

        def score(part: Rule) -> float:
            inside = np.all([holds[k] for k in part], 0)
            gain = _gain([pool.p @ inside, pool.q @ inside], pool, len(part))
            return gain - self.charges[list(part)].sum()

        parts = (part for k in range(len(rule)) for part in itertools.combinations(rule, k + 1))
        return max(parts, key=score)

    def _rows(self, rule: Rule) -> np.ndarray:
        rows = np.ones(len(self.codes), bool)
        for k in rule:
            rows &= self.bins(k)[self.codes[:, self.column[k]]]
        return rows

    def _extended(self, rule: Rule) -> Iterator[tuple[float, int, Rule]]:
        """The score, side and rule of the best further condition, by side and promising column."""
        rows, shares = self._rows(rule), []
        for weights in (self.pool.p, self.pool.q):
            own = rows & (weights > 0)
            bins = (self.codes[own] + self.starts[:-1]).ravel()
            mass = np.bincount(bins, np.repeat(weights[own], self.codes.shape[1]), self.starts[-1])
            a, b, c, d = np.append(0, mass.cumsum())[self.ranges]
            shares.append(b - a + d - c)
        scores = _gain(shares, self.pool, len(rule) + 1) - self.charges
        scores -= self.charges[list(rule)].sum()
        scores[np.isin(self.column, self.column[list(rule)])] = -np.inf
        for side in (0, 1):
            own = np.where((shares[1] > shares[0]) == side, scores, -np.inf)
            tops = np.maximum.reduceat(own, self.firsts[:-1])
            for j in np.argsort(-tops, kind="stable")[: min(BEAM, np.isfinite(tops).sum())]:
                k = int(self.firsts[j] + own[self.firsts[j] : self.firsts[j + 1]].argmax())
                yield float(tops[j]), side, tuple(sorted([*rule, k]))
