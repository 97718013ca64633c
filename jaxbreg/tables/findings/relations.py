"""Findings about pairs of columns whose relation changed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, associations, middle_ranks
from jaxbreg.tables.findings.finding import Detection, against, listed
from jaxbreg.tables.findings.shares import Change, Partition, g_test, strongest
from jaxbreg.tables.findings.variable import RANK_BINS, Bins, rule_details

# Testing every pair would be slow. These count the most dependent pairs that are tested, those of
# them that `_conditional_shift` tests too, and the pairs that seem to have changed most.
CLOSEST_PAIRS, TIGHTEST_PAIRS, CHANGED_PAIRS = 24, 4, 12
SCREENED_ROWS, SCREENED_BINS = 8000, 640  # Rows a table and bins in all bound the screen's time.
# Shuffled or miskeyed rows land in combinations that are under so many times as common as
# independence would make them.
UNUSUAL_LIFTS = 0.15, 0.4
# These parts of a pair's level add up to 1.
UNUSUAL_PART, CORRELATION_PART, CELLS_PART, CONDITIONAL_PART = 0.45, 0.25, 0.2, 0.1
# A change in a column also changes its relations, so those count only if so many times as large.
OVER_COLUMN = 4
MOST_RELATIONS = 5  # More would crowd the other findings out of a report.
ROWS_PER_STRATUM = 40  # A stratum needs about so many rows for a steady median.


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
    any_level = level / math.comb(len(columns), 2)
    changed: dict[tuple[int, int], tuple[Change, str]] = {}
    for (i, j), rank in _screened(columns, pool, rng).items():
        # The closest pairs are ranked without regard to a row's table, so they may have a larger
        # part of the level. Half of it goes by rank, and half to all pairs alike.
        pair_level = max(level / ((rank + 1) * (rank + 2)), any_level) / 2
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
    width = int(np.clip(SCREENED_BINS // len(columns), 2, 8))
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
    for ranges in (8, 20):
        of_first, of_second = first.coarse(ranges, 2 * ranges), second.coarse(ranges, 2 * ranges)
        cells = _coarsened(fine, of_first, of_second)
        counts = cells.observations().reshape(of_first.max() + 1, -1)
        lifts = np.ravel(counts * counts.sum() / (np.outer(counts.sum(1), counts.sum(0)) + 1e-300))
        level = UNUSUAL_PART * pair_level / (2 * len(UNUSUAL_LIFTS))
        yield strongest(cells.test(lifts < most, level) for most in UNUSUAL_LIFTS)
    cells = _coarsened(fine, first.coarse(4, 7), second.coarse(4, 7))
    is_up = cells.mass[1] > cells.mass[0]
    yield strongest(cells.best_subset(way, CELLS_PART * any_level / 2) for way in (is_up, ~is_up))
    products = np.outer(_centred_ranks(first), _centred_ranks(second)).ravel()
    correlation = fine.test((1 + products) / 2, CORRELATION_PART * pair_level)
    yield fine.measure(products > 0).with_test_of(correlation)


def _conditional_shift(
    given: Bins, column: Bins, pool: Pool, pair_level: float, names: Sequence[str]
) -> Iterator[tuple[Change, str]]:
    """Tests the rows above the column's median for their value of `given`, and says so.

    In a tight relation, this shows a shift that is much narrower than a bin.
    """
    if column.ordered < 3:
        return
    width = min(math.ceil(RANK_BINS * ROWS_PER_STRATUM / sum(pool.sizes)), RANK_BINS)
    strata = np.where(given.ranks < RANK_BINS, given.ranks // width, given.ranks)
    table = pool.observations_in(strata * np.intp(256) + column.ranks, 256**2)
    below = table.reshape(256, -1)[:, :RANK_BINS].cumsum(1)
    medians = (below < below[:, -1:] / 2).sum(1)
    # The cells are: at most the median, above it, and not a number.
    of_row = np.where(column.ranks < RANK_BINS, column.ranks > medians[strata], 2)
    cells = Partition.of(pool, of_row, 3).only(np.arange(3) < 2)
    change = cells.test(np.arange(3) == 1, CONDITIONAL_PART * pair_level / 2)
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
    # Two decimals show a smaller difference only by the luck of rounding.
    if correlations and abs(correlations[1] - correlations[0]) >= 0.02:
        of_x, of_y = correlations
        text += f" Their rank correlation is {of_y:.2f} in {names[1]} and {of_x:.2f} in {names[0]}."
    text += f"{remark} For example, {rule['rule']} in {against(example.shares, names)}."
    if partners:
        text += f" The relation of {first.name} with {listed(partners)} changed too."
    change = change._replace(shares=example.shares, size=max(change.size, example.size))
    details = {**rule, "correlations": correlations, "partners": partners}
    return Detection.of("relation", [first.name, second.name], text, change, **details)
