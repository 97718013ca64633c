"""The short rule whose rows differ most in share. Some rows choose it, and others measure it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.bins import Bins, rule_details
from jaxbreg.tables.findings.shares import Change, Partition, noise_of

DEPTH, BEAM = 3, 10
FOLDS = 4  # one is held out
FEWEST_ROWS, MOST_ROWS, MOST_CELLS = 2000, 20_000, 1_000_000  # of each table, to choose on
# Added to a rule's variance, so that a small and pure segment does not beat most of the difference.
RIDGE = 0.005
CHARGE = 0.35  # for a condition, times the logarithm of the number like it
DISCOUNT = 0.96  # on the gain, for each further condition
INSIDE = np.array([False, True])

#: The places of a rule's conditions among all the candidates, in order.
Choice = tuple[int, ...]


class Rule(NamedTuple):
    holds: dict[int, np.ndarray]  # the rows that meet each condition, by its column's place
    details: dict[str, Any]
    change: Change  # on the held-out rows, with a one-sided surprise and no penalty
    charge: float  # for the conditions after the first

    @property
    def rows(self) -> np.ndarray:
        """1 for each row that meets it, and else 0."""
        return np.all([*self.holds.values()], 0).astype(np.intp)


def numbered(pool: Pool) -> Pool:
    """With each row's number for its point, which survives splitting and thinning."""
    of_x, of_y = pool.by_sample(np.arange(len(pool.p))[:, None])
    x, y = (sample._replace(categorical=()) for sample in pool.samples)
    return Pool(x._replace(points=of_x), y._replace(points=of_y))


def rows_to_search(columns: list[Bins]) -> int:
    return int(np.clip(MOST_CELLS // len(columns), FEWEST_ROWS, MOST_ROWS))


def best_rule(columns: list[Bins], pool: Pool, rng: np.random.Generator) -> Rule | None:
    """On `numbered` rows. None if they are too few, or if the held-out ones disagree."""
    split, folds = pool.in_folds(FOLDS, rng)
    choosing, held = (_part(split, kept) for kept in (folds > 0, folds == 0))
    if not columns or choosing is None or held is None:
        return None
    search = _Search(columns, choosing.thinned(rng, rows_to_search(columns))[1])
    rule = search.pruned(search.best(), choosing)
    places = list(zip(search.column[list(rule)].tolist(), rule, strict=True))
    holds = {j: search.bins(k)[columns[j].of_row] for j, k in places}
    rows = np.all([*holds.values()], 0)[held.points[:, 0]]
    change = Partition.of(held, rows.astype(np.intp), 2).test(INSIDE, 0)
    if change.side != search.side(rule):
        return None
    return Rule(
        holds,
        rule_details([columns[j].condition(search.conditions[k]) for j, k in places]),
        change._replace(surprise=change.surprise + math.log(2)),
        search.charges[list(rule[1:])].sum(),
    )


def _part(pool: Pool, kept: np.ndarray) -> Pool | None:
    """Some rows, if they have both tables."""
    return pool.only(kept) if all(side.any() for side in pool.by_sample(kept)) else None


def _gain(shares: list[Any], pool: Pool, conditions: int) -> Any:
    """About half of the chi-squared statistic, less a share for each further condition."""
    mean = np.average(shares, 0, pool.sizes)
    gain = np.square(shares[1] - shares[0]) / (mean * (1 - mean) + RIDGE) / noise_of(pool) / 2
    # Of a condition and its opposite, the one with fewer rows says more.
    return gain * DISCOUNT ** (conditions - 1) - mean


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

    def side(self, rule: Choice) -> int:
        return int((self.pool.q - self.pool.p) @ self._rows(rule) > 0)

    def best(self) -> Choice:
        scores: dict[Choice, float] = {}
        beam: list[Choice] = [()]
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

    def pruned(self, rule: Choice, pool: Pool) -> Choice:
        """Its best part on all the rows that may choose, of which the search saw only some."""
        rows = pool.points[:, 0]
        holds = {k: self.bins(k)[self.columns[self.column[k]].of_row[rows]] for k in rule}

        def score(part: Choice) -> float:
            inside = np.all([holds[k] for k in part], 0)
            gain = _gain([pool.p @ inside, pool.q @ inside], pool, len(part))
            return gain - self.charges[list(part)].sum()

        parts = (part for k in range(len(rule)) for part in itertools.combinations(rule, k + 1))
        return max(parts, key=score)

    def _rows(self, rule: Choice) -> np.ndarray:
        rows = np.ones(len(self.codes), bool)
        for k in rule:
            rows &= self.bins(k)[self.codes[:, self.column[k]]]
        return rows

    def _extended(self, rule: Choice) -> Iterator[tuple[float, int, Choice]]:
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
