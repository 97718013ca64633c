"""The units that a permutation test relabels, which are exchangeable if the laws are the same.

A block is some of one sample's rows or groups, and its label is permuted among the blocks. A pair
is equally many rows of x and of y with one group label, and its two halves swap.
"""

from typing import NamedTuple

import numpy as np

from jaxbreg.data.copies import places_among_equals
from jaxbreg.data.ranks import quantile
from jaxbreg.data.rows import Data, effective_size
from jaxbreg.estimators.permutation.observations import observation_counts, varies_with

# Long samples are dealt into about `UNITS` blocks, which loses almost no power. The smaller
# sample keeps `FEWEST_BLOCKS`, and the larger then gives as many as fit in `MOST_UNITS`.
UNITS, FEWEST_BLOCKS, MOST_UNITS = 1024, 48, 4096
WIDE_COLUMNS, WIDE_UNITS = 32, 256  # In a wide table each unit costs more, so there are fewer.
MOST_ENTRIES = 2**21  # This bounds memory, since each block may hold every row of counts.
# Fewer groups than this leave too few labellings, so the shared ones are split into `SPLIT_PAIRS`.
FEWEST_GROUPS, SPLIT_PAIRS = 6, 128
UNLIKE_SIZES = 2.5  # Sizes that differ by this many standard errors tell x's groups from y's.
SMALL_GROUPS = 0.03  # This share of the rows may sit out, so that the smallest groups set no limit.


class Entries(NamedTuple):
    """How many of a row's observations are in a unit. The count is negative for y's in a pair."""

    rows: np.ndarray
    units: np.ndarray
    counts: np.ndarray

    @property
    def totals(self) -> np.ndarray:
        """Each row's count in all the units."""
        return np.bincount(self.rows, np.abs(self.counts))

    def thinned(self, most: int, rng: np.random.Generator) -> "Entries":
        """Up to about `most` entries. Each observation has the same chance, in either sample."""
        if len(self.rows) <= most:
            return self
        sizes = np.abs(self.counts)
        kept = np.sign(self.counts) * rng.binomial(sizes, most / sizes.sum())
        return Entries(self.rows[kept != 0], self.units[kept != 0], kept[kept != 0])


class Units(NamedTuple):
    """x's blocks, then y's blocks, then the pairs. Rows are numbered through x and then y."""

    entries: Entries
    of_x: int
    of_y: int
    pairs: int
    splits_groups: bool = False
    has_copies: bool = False

    @classmethod
    def of(cls, x: Data, y: Data, counts: list[np.ndarray], rng: np.random.Generator) -> "Units":
        """`counts` has each sample's observations in each row."""
        wanted = UNITS if x.points.shape[1] <= WIDE_COLUMNS else WIDE_UNITS
        if x.groups is None or y.groups is None:
            return _blocks(counts[0], counts[1], wanted, rng)
        rows = np.flatnonzero(np.concatenate(counts))
        groups, points = np.append(x.groups, y.groups)[rows], np.r_[x.points, y.points][rows]
        units = _of_groups(points, groups, rows >= len(x.groups), wanted, rng)
        return units._replace(entries=units.entries._replace(rows=rows[units.entries.rows]))

    @property
    def blocks(self) -> int:
        return self.of_x + self.of_y

    def compact(self) -> tuple[np.ndarray, "Units"]:
        """The rows that are in some unit, and the units with only those rows numbered."""
        used = np.bincount(self.entries.rows) > 0
        entries = self.entries._replace(rows=(used.cumsum() - 1)[self.entries.rows])
        return np.flatnonzero(used), self._replace(entries=entries)

    def with_copies(self, copies: np.ndarray) -> "Units":
        """Each row counts this many times, all in its one unit."""
        entries = self.entries._replace(counts=self.entries.counts * copies[self.entries.rows])
        return self._replace(entries=entries, has_copies=bool(copies.max(initial=1) > 1))

    def labellings(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Shape (count + 1, units): 1 for x or a pair as it is, else −1. The first is the truth."""
        truth = np.repeat(np.array([1, -1, 1], np.int8), [self.of_x, self.of_y, self.pairs])
        signs = np.tile(truth, (count + 1, 1))
        blocks = signs[1:, : self.blocks]
        rng.permuted(blocks, axis=1, out=blocks)
        signs[1:, self.blocks :] = 2 * rng.integers(2, size=(count, self.pairs), dtype=np.int8) - 1
        return signs


def _blocks(of_x: np.ndarray, of_y: np.ndarray, wanted: int, rng: np.random.Generator) -> Units:
    """Blocks of one size, from rows with these counts. What does not fill a block is left over."""
    totals, longest = [int(of_x.sum()), int(of_y.sum())], max(len(of_x), len(of_y))
    if sum(totals) > max(MOST_ENTRIES, FEWEST_BLOCKS * 2 * longest):
        wanted = min(max(MOST_ENTRIES // longest, 2 * FEWEST_BLOCKS), wanted)
    size = max(min(-(-sum(totals) // wanted), min(totals) // FEWEST_BLOCKS), 1)
    room = MOST_UNITS // UNITS * wanted - min(totals) // size
    blocks = [min(total // size, room) for total in totals]
    first, second = (
        _dealt(counts, k, size, rng) for counts, k in zip((of_x, of_y), blocks, strict=True)
    )
    second = Entries(second.rows + len(of_x), second.units + blocks[0], second.counts)
    return Units(Entries(*map(np.append, first, second)), blocks[0], blocks[1], 0)


def _dealt(counts: np.ndarray, blocks: int, size: int, rng: np.random.Generator) -> Entries:
    """A random `size` observations for each block."""
    left = rng.multivariate_hypergeometric(counts, blocks * size)
    if size <= len(counts):
        rows = np.repeat(np.arange(len(counts)), left)
        return Entries(rows, rng.permutation(len(rows)) // size, np.ones(len(rows), int))
    table = np.zeros((len(counts), blocks), int)
    for block in table.T:
        block += rng.multivariate_hypergeometric(left, size)
        left -= block
    rows, units = np.nonzero(table)
    return Entries(rows, units, table[rows, units])


def _of_groups(
    points: np.ndarray, groups: np.ndarray, in_y: np.ndarray, wanted: int, rng: np.random.Generator
) -> Units:
    """Blocks of the groups that are in one sample, and pairs from those that are in both."""
    sizes = np.bincount(2 * groups + in_y, minlength=2 * groups.max() + 2).reshape(-1, 2)
    shared = sizes.min(1)
    of_x, of_y = (np.flatnonzero((side > 0) & (shared == 0)) for side in sizes.T)
    paired, lone, fewest = np.flatnonzero(shared), np.r_[of_x, of_y], min(len(of_x), len(of_y))
    # Each group has a unit, and a number of rows that it gives from each sample.
    unit, taken = np.zeros(len(sizes), int), shared.copy()
    room = wanted // 2 if fewest and len(paired) else wanted
    blocks = 0, 0
    if fewest:
        totals = np.array([np.bincount(groups, column)[lone] for column in points.T]).T
        lone_sizes = sizes.sum(1)[lone]
        used = _comparable(lone_sizes, totals / lone_sizes[:, None], len(of_x), rng)
        dealt = _blocks(np.sign(used[: len(of_x)]), np.sign(used[len(of_x) :]), room, rng)
        chosen, blocks = dealt.entries.rows, (dealt.of_x, dealt.of_y)
        unit[lone[chosen]], taken[lone[chosen]] = dealt.entries.units, used[chosen]
    splits = SPLIT_PAIRS // max(len(paired), 1) if len(paired) + fewest < FEWEST_GROUPS else 1
    unit[paired] = splits * rng.permutation(len(paired))
    pairs = min(splits * len(paired), room)  # If there are more, several swap together.
    place, is_paired = _random_places(2 * groups + in_y, rng), shared[groups] > 0
    pair = sum(blocks) + (unit[groups] + place % splits) % max(pairs, 1)
    rows = np.flatnonzero(place < taken[groups])
    units, counts = np.where(is_paired, pair, unit[groups]), np.where(is_paired & in_y, -1, 1)
    return Units(Entries(rows, units[rows], counts[rows]), *blocks, pairs, pairs > len(paired))


def _random_places(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's place in a random order of its group's rows."""
    shuffled = rng.permutation(len(groups))
    places = np.empty_like(shuffled)
    places[shuffled] = places_among_equals(groups[shuffled])
    return places


def _comparable(
    sizes: np.ndarray, means: np.ndarray, of_x: int, rng: np.random.Generator
) -> np.ndarray:
    """How many rows to take from each group: all, unless the sizes tell x's groups from y's.

    Then whole groups are not exchangeable, so each gives the same number. If sizes vary with the
    groups' means, a chance in proportion to its size keeps each, which keeps the law of a row.
    """
    logs = np.log(sizes) - np.log(sizes).mean()
    error = np.sqrt(1 / of_x + 1 / (len(sizes) - of_x))
    if all(
        abs(v[:of_x].mean() - v[of_x:].mean()) <= UNLIKE_SIZES * error * v.std() + 1e-9
        for v in (sizes, logs, logs**2)
    ):
        return sizes
    sides = np.split(np.arange(len(sizes)), [of_x])
    common = int(min(quantile(sizes[side], sizes[side], SMALL_GROUPS) for side in sides))
    kept = sizes >= common
    for side in sides:
        if varies_with(sizes[side], means[side]):
            side = side[kept[side]]
            weights = sizes[side] / sizes[side].sum()
            kept[side] = observation_counts(
                Data(means[side], weights, effective_size(weights)), rng
            )
    return common * kept
