"""Findings about pairs of columns whose relation changed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.data.pairs import associations
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import middle_ranks
from jaxbreg.tables.findings.bins import RANKS, Bins, rule_details
from jaxbreg.tables.findings.finding import Claim, against, listed
from jaxbreg.tables.findings.shares import Change, Partition, best, surprise

CLOSEST, TIGHTEST, MOST_CHANGED = 24, 4, 12  # pairs to look at
SCREENED_ROWS, SCREENED_BINS = 8000, 640  # of each table, and of all the columns
# A combination is unusual if it is less than so many times as common as independence would make it.
UNUSUAL = 0.15, 0.4
# The parts of the level.
BROKEN, CORRELATION, SUBSET, LEVELS = 0.45, 0.25, 0.2, 0.1
# A column's own change also changes its relations, so those count only if so many times as large.
BEYOND_OWN = 4
MOST_RELATIONS = 5
ROWS_PER_BIN = 40


class Evidence(NamedTuple):
    change: Change
    cells: Partition
    remark: str = ""


def of_relations(
    columns: list[Bins],
    own_sizes: list[float],
    pool: Pool,
    penalty: float,
    names: Sequence[str],
    rng: np.random.Generator,
) -> Iterator[Claim]:
    """`own_sizes` has the size of each column's largest finding."""
    if len(columns) < 2:
        return
    of_any = penalty + math.log(math.comb(len(columns), 2))
    found = []
    for (i, j), closeness in _screened(columns, pool, rng).items():
        # The closest pairs were chosen without the labels, so they need not pay for all pairs.
        of_close = penalty + math.log((closeness + 1) * (closeness + 2))
        of_close = min(of_close, of_any) + math.log(2)
        tried = list(_changes(columns[i], columns[j], pool, of_close, of_any))
        for given, column in ((i, j), (j, i)) if closeness < TIGHTEST else ():
            tried += _level(columns[given], columns[column], pool, of_close, names)
        least = BEYOND_OWN * max(own_sizes[i], own_sizes[j])
        if tried := [one for one in tried if one.change.margin > 0 and one.change.size > least]:
            found.append(((i, j), max(tried, key=lambda one: one.change.margin)))
    found.sort(key=lambda one: -one[1].change.surprise)
    for _ in range(MOST_RELATIONS):
        if not found:
            return
        # One wrong column breaks its relation with every other, which is one finding.
        pair, evidence = found.pop(0)
        i, j = sorted(pair, key=lambda k: -sum(k in other for other, _ in found))
        partners = [columns[sum(other) - i].name for other, _ in found if i in other]
        found = [one for one in found if i not in one[0]]
        alone = not (own_sizes[i] or own_sizes[j])
        yield _claim(columns[i], columns[j], partners, alone, evidence, names)


def _screened(
    columns: list[Bins], pool: Pool, rng: np.random.Generator
) -> dict[tuple[int, int], float]:
    """The closest pairs with their ranks, and those that seem to have changed most."""
    rows, part = pool.thinned(rng, SCREENED_ROWS)
    width = int(np.clip(SCREENED_BINS // len(columns), 2, 8))
    coarse = [column.coarse(width, width - 1) for column in columns]
    codes = np.array(
        [bins[c.of_row[rows]] for bins, c in zip(coarse, columns, strict=True)], np.uint8
    )

    def top(weights: np.ndarray, count: int) -> list[tuple[int, int]]:
        i, j = np.triu_indices(len(columns), 1)
        order = np.argsort(-associations(codes, weights)[i, j], kind="stable")[:count]
        return list(zip(i[order].tolist(), j[order].tolist(), strict=True))

    changed = top(part.p - part.q, MOST_CHANGED)
    closest = top(part.counts.sum(0) / sum(part.sizes), CLOSEST)
    return dict.fromkeys(changed, np.inf) | {pair: rank for rank, pair in enumerate(closest)}


def _table(first: Bins, second: Bins, pool: Pool) -> Partition:
    of_row = first.of_row * np.uint16(len(second.counts)) + second.of_row
    return Partition.of(pool, of_row, len(first.counts) * len(second.counts))


def _merged(
    cells: Partition, of_first: np.ndarray, of_second: np.ndarray
) -> tuple[np.ndarray, Partition]:
    """Each cell's place in a table of wider bins, and that table."""
    place = np.add.outer(of_first * (of_second.max() + 1), of_second).ravel()
    count = (of_first.max() + 1) * (of_second.max() + 1)
    mass = np.stack([np.bincount(place, own, count) for own in cells.mass])
    return place, Partition(cells.pool, place.astype(np.uint16)[cells.of_row], mass)


def _changes(
    first: Bins, second: Bins, pool: Pool, of_close: float, of_any: float
) -> Iterator[Evidence]:
    fine = _table(first, second, pool)
    for ranges in (8, 20):
        bins = first.coarse(ranges, 2 * ranges), second.coarse(ranges, 2 * ranges)
        _, cells = _merged(fine, *bins)
        counts = cells.observations().reshape(bins[0].max() + 1, -1)
        lift = np.ravel(counts * counts.sum() / (np.outer(counts.sum(1), counts.sum(0)) + 1e-300))
        own = of_close + math.log(2 * len(UNUSUAL) / BROKEN)
        yield Evidence(best(cells.test(lift < most, own) for most in UNUSUAL), cells)
    _, cells = _merged(fine, first.coarse(4, 7), second.coarse(4, 7))
    rose = cells.mass[1] > cells.mass[0]
    subsets = (cells.best_subset(own, of_any + math.log(2 / SUBSET)) for own in (rose, ~rose))
    yield Evidence(best(subsets), cells)
    products = np.outer(_ranks(first), _ranks(second)).ravel()
    penalty = of_close - math.log(CORRELATION)
    correlation = fine.test((1 + products) / 2, penalty)
    change = fine.test(products > 0, np.inf)
    yield Evidence(change._replace(surprise=correlation.surprise, penalty=penalty), fine)


def _level(
    given: Bins, column: Bins, pool: Pool, penalty: float, names: Sequence[str]
) -> Iterator[Evidence]:
    """The rows above the column's median for their value of `given`, which shows a tight shift."""
    if column.ordered < 3:
        return
    width = math.ceil(RANKS * ROWS_PER_BIN / sum(pool.sizes))
    strata = np.where(given.ranks < RANKS, given.ranks // min(width, RANKS), given.ranks)
    table = Partition.of(pool, strata * np.intp(256) + column.ranks, 256**2).observations()
    below = table.reshape(256, -1)[:, :RANKS].cumsum(1)
    medians = (below < below[:, -1:] / 2).sum(1)
    cells = Partition.of(pool, np.where(column.ranks < RANKS, column.ranks > medians[strata], 2), 3)
    cells = cells.only(np.arange(3) < 2)
    change = cells.test(np.arange(3) == 1, penalty + math.log(2 / LEVELS))
    remark = (
        f" For a given {given.name}, {column.name} is {('lower', 'higher')[change.side]} in "
        f"{names[1]}: it is above the median of both tables in {against(change.shares, names)}."
    )
    yield Evidence(change, cells, remark)


def _ranks(column: Bins) -> np.ndarray:
    """Of each bin, from −1 to 1. Words are in order of frequency, and beside numbers have 0."""
    counts = column.counts[: column.ordered or None]
    ranks = 2 * middle_ranks(counts) - 1
    return np.pad(ranks, (0, len(column.counts) - len(counts)))


def _correlations(first: Bins, second: Bins, cells: Partition) -> list[float] | None:
    """Spearman's in each table, if both columns vary in both."""
    found = []
    for mass in cells.mass.reshape(2, len(first.counts), -1):
        table = mass[: first.ordered, : second.ordered]
        margins = table.sum(1), table.sum(0)
        if min(map(np.count_nonzero, margins)) < 2:
            return None
        a, b = (middle_ranks(margin) - 0.5 for margin in margins)
        found.append(float(a @ table @ b / np.sqrt((margins[0] @ a**2) * (margins[1] @ b**2))))
    return found


def _example(first: Bins, second: Bins, cells: Partition) -> tuple[dict[str, Any], Change]:
    """The rule with a cut or a word of each whose share differs most."""
    pair = first, second
    simple = [
        np.vstack([own for own in c.families() if len(own) <= 2 * len(c.counts)]) for c in pair
    ]
    masks = first.masks(simple[0]), second.masks(simple[1])
    shares = masks[0] @ cells.mass.reshape(2, len(first.counts), -1) @ masks[1].T
    i, j = np.unravel_index(surprise(shares, cells.sizes).argmax(), shares.shape[1:])
    rule = rule_details([first.condition(simple[0][i]), second.condition(simple[1][j])])
    return rule, cells.test(np.outer(masks[0][i], masks[1][j]).ravel(), np.inf)


def _claim(
    first: Bins,
    second: Bins,
    partners: list[str],
    alone: bool,
    evidence: Evidence,
    names: Sequence[str],
) -> Claim:
    change, cells, remark = evidence
    fine = _table(first, second, cells.pool)
    rule, example = _example(first, second, fine)
    text = f"The relation between {first.name} and {second.name} changed"
    text += ", though each looks the same alone." if alone else ", far more than either did."
    correlations = _correlations(first, second, fine)
    if correlations and abs(correlations[1] - correlations[0]) >= 0.02:
        of_x, of_y = correlations
        text += f" Their rank correlation is {of_y:.2f} in {names[1]} and {of_x:.2f} in {names[0]}."
    text += f"{remark} For example, {rule['rule']} in {against(example.shares, names)}."
    if partners:
        text += f" So did the relation of {first.name} with {listed(partners)}."
    change = change._replace(shares=example.shares, size=max(change.size, example.size))
    details = {**rule, "correlations": correlations, "partners": partners}
    return Claim.of("relation", [first.name, second.name], text, change, cells.of_row, **details)
