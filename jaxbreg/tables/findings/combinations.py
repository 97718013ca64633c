"""Findings about several columns: pairs whose relation changed, and segments of the rows.

Some rows choose a segment's rule and others test it, so that search needs no correction. Its
sentence gives the shares of all the rows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, associations, middle_ranks
from jaxbreg.tables.findings.finding import (
    LEVEL,
    TINY,
    Change,
    Detection,
    Partition,
    against,
    g_test,
    listed,
    percent,
    shares_of,
    strongest,
)
from jaxbreg.tables.findings.variable import RANK_BINS, Bins, Condition, rule_details

# Testing every pair would be slow. These count the most dependent pairs that are tested, those of
# them that `_conditional_shift` tests too, and the pairs that seem to have changed most.
CLOSEST_PAIRS, TIGHTEST_PAIRS, CHANGED_PAIRS = 24, 4, 12
PAIR_TESTS = 4  # A pair's level is divided among so many kinds of test.
SCREENED_ROWS, SCREENED_BINS = 8000, 640  # Rows a table and bins in all bound the screen's time.
MOST_SCREENED_BINS = 8  # More in one column would leave too few rows in each cell of a pair.
UNUSUAL_RANGES = 8, 20  # Wide ranges show a loose relation, and narrow ones a tight one.
SUBSET_BINS = 4, 7  # A search over any set of cells can afford so many ranges and words a column.
# Shuffled or miskeyed rows land in unusual combinations, which independent columns would have at
# least so many times as often.
UNUSUAL = 4
# A change in a column also changes its relations, so those count only if so many times as large.
OVER_COLUMN = 4
CORRELATION_GAP = 0.02  # Two decimals show a smaller difference only by the luck of rounding.
MOST_RELATIONS = 5  # More would crowd the other findings out of a report.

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


def of_relations(
    columns: list[Bins],
    column_sizes: list[float],
    pool: Pool,
    level: float,
    names: Sequence[str],
    rng: np.random.Generator,
) -> Iterator[Detection]:
    """`column_sizes` has the size of each column's largest finding."""
    if len(columns) < 2:
        return
    any_level = level / PAIR_TESTS / math.comb(len(columns), 2)
    changed: dict[tuple[int, int], tuple[Change, str]] = {}
    for (i, j), rank in _screened(columns, pool, rng).items():
        # The closest pairs are ranked without regard to a row's table, so they may have a larger
        # part of the level. Half of it goes by rank, and half to all pairs alike.
        pair_level = max(level / PAIR_TESTS / ((rank + 1) * (rank + 2)), any_level) / 2
        tests = [(test, "") for test in _tests(columns[i], columns[j], pool, pair_level, any_level)]
        if rank < TIGHTEST_PAIRS:
            tests += _conditional_shift(columns[i], columns[j], pool, pair_level, names)
            tests += _conditional_shift(columns[j], columns[i], pool, pair_level, names)
        least = OVER_COLUMN * max(column_sizes[i], column_sizes[j])
        if tests := [(test, text) for test, text in tests if test.margin > 0 and test.size > least]:
            changed[i, j] = max(tests, key=lambda test: test[0].margin)
    pairs = sorted(changed, key=lambda pair: -changed[pair][0].significance)
    for _ in range(MOST_RELATIONS):
        if not pairs:
            return
        # One wrong column breaks its relation with every other, which is one finding.
        pair = pairs.pop(0)
        i, j = sorted(pair, key=lambda k: -sum(k in other for other in pairs))
        partners = [columns[b if a == i else a].name for a, b in pairs if i in (a, b)]
        pairs = [other for other in pairs if i not in other]
        yield _say_relation(columns[i], columns[j], pool, *changed[pair], partners, names)


def _screened(
    columns: list[Bins], pool: Pool, rng: np.random.Generator
) -> dict[tuple[int, int], float]:
    """The closest pairs with their ranks, and those that seem most changed, with a rank of inf."""
    rows, part = pool.thinned(rng, SCREENED_ROWS)
    width = int(np.clip(SCREENED_BINS // len(columns), 2, MOST_SCREENED_BINS))
    codes = np.array([c.coarse(width, width - 1)[c.of_row[rows]] for c in columns], np.uint8)

    def top(weights: np.ndarray, count: int) -> list[tuple[int, int]]:
        i, j = np.triu_indices(len(columns), 1)
        order = np.argsort(-associations(codes, weights)[i, j], kind="stable")[:count]
        return list(zip(i[order].tolist(), j[order].tolist(), strict=True))

    changed = top(part.p - part.q, CHANGED_PAIRS)
    closest = top(part.counts.sum(0) / sum(part.sizes), CLOSEST_PAIRS)
    return dict.fromkeys(changed, np.inf) | {pair: rank for rank, pair in enumerate(closest)}


def _crossed(first: Bins, second: Bins, pool: Pool) -> Partition:
    of_row = first.of_row * np.uint16(len(second.counts)) + second.of_row
    return Partition.of(pool, of_row, len(first.counts) * len(second.counts))


def _coarsened(cells: Partition, of_first: np.ndarray, of_second: np.ndarray) -> Partition:
    """A cross table in wider bins, given each column's wider bin for each bin."""
    place = np.add.outer(of_first * (of_second.max() + 1), of_second).ravel()
    mass = np.stack([np.bincount(place, side) for side in cells.mass])
    return Partition(cells.pool, place.astype(np.uint16)[cells.of_row], mass)


def _tests(
    first: Bins, second: Bins, pool: Pool, pair_level: float, any_level: float
) -> Iterator[Change]:
    """Tests a pair's unusual combinations, then any set of its cells, and then its correlation."""
    fine = _crossed(first, second, pool)
    for ranges in UNUSUAL_RANGES:
        of_first, of_second = first.coarse(ranges, 2 * ranges), second.coarse(ranges, 2 * ranges)
        cells = _coarsened(fine, of_first, of_second)
        counts = cells.observations.reshape(of_first.max() + 1, -1)
        lifts = np.ravel(counts * counts.sum() / (np.outer(counts.sum(1), counts.sum(0)) + TINY))
        yield cells.test(lifts < 1 / UNUSUAL, pair_level / 2)
    cells = _coarsened(fine, first.coarse(*SUBSET_BINS), second.coarse(*SUBSET_BINS))
    is_up = cells.mass[1] > cells.mass[0]
    yield strongest(cells.best_subset(way, any_level / 2) for way in (is_up, ~is_up))
    products = np.outer(_centred_ranks(first), _centred_ranks(second)).ravel()
    correlation = fine.test((1 + products) / 2, pair_level)
    yield fine.measure(products > 0).with_test_of(correlation)


def _conditional_shift(
    given: Bins, column: Bins, pool: Pool, pair_level: float, names: Sequence[str]
) -> Iterator[tuple[Change, str]]:
    """Tests the rows above the column's median for their value of `given`, and says so.

    In a tight relation, this shows a shift that is much narrower than a bin.
    """
    if column.ordered < 3:
        return
    # There are about as many strata as each has rows.
    width, codes = math.ceil(RANK_BINS / math.sqrt(sum(pool.sizes))), np.iinfo(np.uint8).max + 1
    strata = np.where(given.ranks < RANK_BINS, given.ranks // width, given.ranks)
    table = pool.observations_in(strata * np.intp(codes) + column.ranks, codes**2)
    below = table.reshape(codes, -1)[:, :RANK_BINS].cumsum(1)
    medians = (below < below[:, -1:] / 2).sum(1)
    # The cells are: at most the median, above it, and not a number.
    of_row = np.where(column.ranks < RANK_BINS, column.ranks > medians[strata], 2)
    cells = Partition.of(pool, of_row, 3).only(np.arange(3) < 2)
    change = cells.test(np.arange(3) == 1, pair_level / 2)
    way = ("lower", "higher")[change.side]
    yield change, f" For a given {given.name}, {column.name} is {way} in {names[1]}."


def _centred_ranks(column: Bins) -> np.ndarray:
    """Each bin's rank, from −1 to 1. Words rank by frequency, but have 0 beside numbers."""
    counts = column.counts[: column.ordered or None]
    return np.pad(2 * middle_ranks(counts) - 1, (0, len(column.counts) - len(counts)))


def _correlations(first: Bins, second: Bins, pool: Pool) -> list[float] | None:
    """Spearman's correlation in each table's rows with two numbers, if both columns vary."""
    correlations = []
    for weights in pool.p, pool.q:
        rows = (weights > 0) & (first.of_row < first.ordered) & (second.of_row < second.ordered)
        rankings = [Ranking.of(column.values[rows], weights[rows]) for column in (first, second)]
        if min(len(ranking.values) for ranking in rankings) < 2:
            return None
        ranks = np.array([ranking.ranks[ranking.of_row] - 0.5 for ranking in rankings])
        (a, both), (_, b) = (ranks * weights[rows]) @ ranks.T
        correlations.append(float(both / np.sqrt(a * b)))
    return correlations


def _example(first: Bins, second: Bins, cells: Partition) -> tuple[dict[str, object], Change]:
    """The rule with a simple condition on each column whose share differs most."""
    of_first, of_second = (
        np.vstack([family for family in column.families() if len(family) <= 2 * len(column.counts)])
        for column in (first, second)
    )
    masks = first.masks(of_first), second.masks(of_second)
    shares = masks[0] @ cells.mass.reshape(2, len(first.counts), -1) @ masks[1].T
    i, j = np.unravel_index(g_test(shares, cells.sizes).argmax(), shares.shape[1:])
    conditions = {
        first.name: first.described(of_first[i]),
        second.name: second.described(of_second[j]),
    }
    alone = [(masks[0][i], np.ones(len(second.counts))), (np.ones(len(first.counts)), masks[1][j])]
    rule = rule_details(conditions, [cells.measure(np.outer(*m).ravel()).shares for m in alone])
    return rule, cells.measure(np.outer(masks[0][i], masks[1][j]).ravel())


def _say_relation(
    first: Bins,
    second: Bins,
    pool: Pool,
    change: Change,
    remark: str,
    partners: list[str],
    names: Sequence[str],
) -> Detection:
    rule, example = _example(first, second, _crossed(first, second, pool))
    text = f"The relation between {first.name} and {second.name} changed."
    correlations = _correlations(first, second, pool)
    if correlations and abs(correlations[1] - correlations[0]) >= CORRELATION_GAP:
        of_x, of_y = correlations
        text += f" Their rank correlation is {of_y:.2f} in {names[1]} and {of_x:.2f} in {names[0]}."
    text += f"{remark} For example, {rule['rule']} in {against(example.shares, names)}."
    if partners:
        text += f" The relation of {first.name} with {listed(partners)} changed too."
    change = change._replace(shares=example.shares, size=max(change.size, example.size))
    details = {**rule, "correlations": correlations, "partners": partners}
    return Detection.of("relation", [first.name, second.name], text, change, **details)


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
    _, training = split.only(folds > 0).thinned(rng, most)
    used = _beam_search(columns, training)
    holds = np.array([column.masks(condition)[column.of_row] for column, condition, _ in used])
    rows, held_out = np.logical_and.reduce(holds), split.only(folds == 0)
    chosen, tested = (shares_of(rows[part.points[:, 0]], part) for part in (training, held_out))
    if chosen.side != tested.side:
        return None
    conditions = {column.name: column.described(condition) for column, condition, _ in used}
    cost = sum(cost for *_, cost in used[1:])
    return Rule(conditions, holds, rows, tested.significance + math.log(2), cost)


def _beam_search(columns: list[Bins], pool: Pool) -> list[tuple[Bins, np.ndarray, float]]:
    """The column, the condition and the cost of each part of the rule with the best score."""
    families = [(j, family) for j, column in enumerate(columns) for family in column.families()]
    lengths = [len(family) for _, family in families]
    conditions = np.vstack([family for _, family in families])
    column_of = np.repeat([j for j, _ in families], lengths)
    costs = np.repeat(CONDITION_COST * np.log(len(columns) * np.maximum(lengths, 4)), lengths)
    first_conditions = np.searchsorted(column_of, np.arange(len(columns) + 1))
    # All columns' bins are laid end to end, so that one cumulative sum serves every condition.
    first_bins = np.cumsum([0, *(len(column.counts) for column in columns)])
    ranges = (conditions + first_bins[column_of, None]).T.copy()
    codes = np.array([column.of_row[pool.points[:, 0]] for column in columns]).T

    def extensions(rule: Indices) -> Iterator[tuple[float, int, Indices]]:
        """For each side and promising column, the score, side and rule of its best condition."""
        used, sizes = column_of[list(rule)], pool.sizes
        parts = zip(used, conditions[list(rule)], strict=True)
        inside = np.all([columns[j].masks(condition)[codes[:, j]] for j, condition in parts], 0)
        shares = np.empty((2, len(conditions)))
        for side, weights in enumerate((pool.p, pool.q)):
            rows = inside & (weights > 0)
            bins = (codes[rows] + first_bins[:-1]).ravel()
            mass = np.bincount(bins, weights[rows].repeat(len(columns)), first_bins[-1])
            a, b, c, d = np.append(0, mass.cumsum())[ranges]
            shares[side] = b - a + d - c
        mean = np.average(shares, 0, sizes)
        variance = (mean * (1 - mean) + VARIANCE_FLOOR) * (1 / sizes[0] + 1 / sizes[1])
        gains = np.square(shares[1] - shares[0]) / variance / 2 * CONDITION_DISCOUNT ** len(rule)
        # A condition and its opposite gain alike, and the one with fewer rows says more.
        scores = gains - mean - costs - costs[list(rule)].sum()
        scores[np.isin(column_of, used)] = -np.inf
        for side in (0, 1):
            of_side = np.where((shares[1] > shares[0]) == side, scores, -np.inf)
            tops = np.maximum.reduceat(of_side, first_conditions[:-1])
            for j in np.argsort(-tops, kind="stable")[: min(BEAM_WIDTH, np.isfinite(tops).sum())]:
                first, stop = first_conditions[j : j + 2]
                k = int(first + of_side[first:stop].argmax())
                yield float(tops[j]), side, tuple(sorted([*rule, k]))

    scores: dict[Indices, float] = {}
    beam: list[Indices] = [()]
    for _ in range(MOST_CONDITIONS):
        longer = sorted(extension for rule in beam for extension in extensions(rule))
        scores |= {rule: score for score, _, rule in longer}
        # The beam keeps one rule for each side and set of columns, so that its rules differ.
        distinct = {(side, *column_of[list(rule)]): rule for _, side, rule in longer}
        beam = sorted(distinct.values(), key=lambda rule: -scores[rule])[:BEAM_WIDTH]
    # Each condition of the best rule is chosen again, given the others.
    for _ in range(2):
        best = max(scores, key=scores.__getitem__)
        for shorter in itertools.combinations(best, len(best) - 1):
            scores |= {rule: score for score, _, rule in extensions(shorter)}
    best = max(scores, key=scores.__getitem__)
    return [(columns[column_of[k]], conditions[k], costs[k]) for k in best]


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
        variance = (weights @ rest) * (weights @ ~rest) * noise + TINY
        ratios.append((moves @ rest - expected / 2) * expected / variance)
    return min(ratios)
