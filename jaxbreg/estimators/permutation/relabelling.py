"""The units that a permutation test relabels, which are exchangeable if the laws are the same.

Weighted rows and copies first become equally weighted observations. A block is some of one sample's
observations or groups, and its label is permuted among the blocks. A pair is equally many rows of x
and of y with one group label, and its two halves swap.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxbreg.data.copies import merged, originals, places_among_equals, with_origins
from jaxbreg.data.ranks import ROUNDING, largest_by_chance, quantile, standardised_ranks
from jaxbreg.data.rows import Data, effective_size
from jaxbreg.estimators.padded import rounded_up

MOST_OBSERVATIONS = 400_000_000  # NumPy's hypergeometric draws stop at 10⁹.
CLIPPING_BIAS = 0.5  # Clipped weights may bias a count by this many of its standard errors.
SIGNIFICANT = 2.5  # A single difference of this many standard errors is significant at about 1%.
# Copies are few if they are at most this share of the rows, or repeat this share of distinct rows.
FEW_COPIES, FEW_COPIED = 0.2, 0.1
# Long samples are dealt into about `UNITS` blocks, which loses almost no power. The smaller sample
# gives at least `FEWEST_BLOCKS`, even if the two then give four times `UNITS`.
UNITS, FEWEST_BLOCKS = 1024, 48
# In a wide table each unit costs more, so there are fewer.
WIDE_COLUMNS, FEWEST_UNITS = 32, UNITS // 4
MOST_ENTRIES = 2**21  # This bounds memory, since each block may hold every row of counts.
# Fewer groups than this leave too few labellings, so the shared ones are split into smaller pairs.
FEWEST_GROUPS = 6
SMALL_GROUPS = 0.03  # This share of the rows may sit out, so that the smallest groups set no limit.


def without_copies(x: Data, y: Data) -> tuple[Data, Data, np.ndarray]:
    """Each set of copies as one row, and how many times each row of x and then y counts.

    Most copies are made at random, and count once. If their number varies with the row, it is part
    of the sample's law. A few copies then all count, beside their original. Many become sampling
    weights, since such a sample may by chance lack a large set, which no labelling would show.
    """
    raw = x.expanded(), y.expanded()
    (first, of_x), (second, of_y) = map(_counted, raw, originals(*raw))
    first, second = with_origins(first, second)
    if first is raw[0] and second is raw[1]:  # Counts are quicker to test as they are.
        return x, y, np.ones(len(x.points) + len(y.points), int)
    return first, second, np.append(of_x, of_y)


def _counted(sample: Data, first: np.ndarray | None) -> tuple[Data, np.ndarray]:
    if first is None:
        return sample, np.ones(len(sample.points), int)
    copies = np.bincount(first, minlength=len(first))
    once, copies = merged(sample, first, sample.weights / copies[first]), copies[copies > 0]
    if not varies_with(copies, once.points):
        return once, np.ones_like(copies)
    if len(copies) >= (1 - FEW_COPIES) * len(first) or np.mean(copies > 1) <= FEW_COPIED:
        return once, copies
    return merged(sample, first), np.ones_like(copies)


def varies_with(sizes: np.ndarray, points: np.ndarray) -> bool:
    """Whether sizes (n,) are correlated with a column's ranks, or with their squares."""
    z = standardised_ranks(points)
    features = np.c_[z, standardised_ranks(np.square(z))]
    scores = np.einsum("n,nk->k", sizes - sizes.mean(), features)
    limit = largest_by_chance(features.shape[1], SIGNIFICANT)
    return bool(np.abs(scores).max() > limit * sizes.std() * np.sqrt(len(sizes)))


def observation_counts(sample: Data, rng: np.random.Generator) -> np.ndarray:
    """How many equally weighted observations each row gives."""
    weights = sample.weights
    if sample.equally_weighted and math.isclose(sample.size, len(weights)):
        return np.ones(len(weights), int)
    if sample.are_counts:
        expected = weights * sample.size
        if sample.size > MOST_OBSERVATIONS:
            return rng.poisson(weights * MOST_OBSERVATIONS)
    else:
        # Rejection sampling: the rows that are kept are independent draws of the weighted law.
        expected = np.minimum(weights / _clipping_weight(weights), 1)
        expected *= min(sample.size / expected.sum(), 1)
    if np.allclose(expected, np.round(expected), rtol=0, atol=1e-6):
        return np.round(expected).astype(int)
    counts = (expected + rng.random(len(weights))).astype(int)
    counts[weights.argmax()] = max(counts[weights.argmax()], 1)
    return counts


def _clipping_weight(weights: np.ndarray) -> float:
    """The lowest weight at which the heavier rows can be clipped with a bias well within noise.

    Against the largest weight, one very heavy row would have nearly all the others rejected.
    """
    descending = np.sort(weights)[::-1]
    unclipped = descending.cumsum() / descending  # The heavier rows' total is in each one's units.
    lost = unclipped - np.arange(1, len(weights) + 1)
    allowed = np.logical_and.accumulate(lost <= CLIPPING_BIAS * np.sqrt(unclipped))
    return float(descending[allowed][-1])


@dataclass(frozen=True)
class Units:
    """x's blocks, then y's blocks, then the pairs. Rows are numbered through x and then y.

    Attributes:
        rows, places, counts: an entry says how many of a row's observations are in the unit at
            that place. The count is negative for y's in a pair.
    """

    rows: np.ndarray
    places: np.ndarray
    counts: np.ndarray
    of_x: int
    of_y: int
    pairs: int = 0
    splits_groups: bool = False
    has_copies: bool = False

    @classmethod
    def of(cls, x: Data, y: Data, counts: list[np.ndarray], rng: np.random.Generator) -> "Units":
        """`counts` has each sample's observations in each row."""
        wanted = UNITS if x.points.shape[1] <= WIDE_COLUMNS else FEWEST_UNITS
        if x.groups is None or y.groups is None:
            return _blocks(counts[0], counts[1], wanted, rng)
        rows = np.flatnonzero(np.concatenate(counts))
        groups, points = np.append(x.groups, y.groups)[rows], np.r_[x.points, y.points][rows]
        units = _of_groups(points, groups, rows >= len(x.groups), wanted, rng)
        return replace(units, rows=rows[units.rows])

    @property
    def blocks(self) -> int:
        return self.of_x + self.of_y

    @property
    def length(self) -> int:
        """The number of units, with padding."""
        return rounded_up(self.blocks + self.pairs, FEWEST_UNITS, 4)

    @cached_property
    def totals(self) -> np.ndarray:
        """Each row's count in all the units."""
        return np.bincount(self.rows, np.abs(self.counts))

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each unit's total count. A pair's is x's less y's, which thinning can move from 0."""
        return np.bincount(self.places, self.counts, self.length).astype(np.float32)

    @cached_property
    def label_variances(self) -> np.ndarray:
        """The variance, over random labellings, of whether each unit is x's."""
        variances = np.full(self.length, 1 / 4, np.float32)
        variances[: self.blocks] = self.of_x * self.of_y / max(self.blocks * (self.blocks - 1), 1)
        return variances

    def compact(self, copies: np.ndarray) -> tuple[np.ndarray, "Units"]:
        """The rows that are in some unit, and the units with only those rows numbered.

        Each row then counts as many times as it has `copies`, all in its one unit.
        """
        used, copies = np.bincount(self.rows) > 0, copies[self.rows]
        rows, has_copies = (used.cumsum() - 1)[self.rows], bool(copies.max(initial=1) > 1)
        units = replace(self, rows=rows, counts=self.counts * copies, has_copies=has_copies)
        return np.flatnonzero(used), units

    def thinned(self, most: int, rng: np.random.Generator) -> "Units":
        """Up to about `most` entries. Each observation has the same chance, in either sample."""
        if len(self.rows) <= most:
            return self
        sizes = np.abs(self.counts)
        counts = np.sign(self.counts) * rng.binomial(sizes, most / sizes.sum())
        kept = counts != 0
        return replace(self, rows=self.rows[kept], places=self.places[kept], counts=counts[kept])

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
    room = 4 * wanted - min(totals) // size
    blocks = [min(total // size, room) for total in totals]
    first, second = _dealt(of_x, blocks[0], size, rng), _dealt(of_y, blocks[1], size, rng)
    rows, places, counts = np.hstack([first, second + [[len(of_x)], [blocks[0]], [0]]])
    return Units(rows, places, counts, blocks[0], blocks[1])


def _dealt(counts: np.ndarray, blocks: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """A random `size` observations for each block, as the rows, places and counts of entries."""
    left = rng.multivariate_hypergeometric(counts, blocks * size)
    if size <= len(counts):
        rows = np.repeat(np.arange(len(counts)), left)
        return np.stack([rows, rng.permutation(len(rows)) // size, np.ones_like(rows)])
    table = np.zeros((len(counts), blocks), int)
    for block in table.T:
        block += rng.multivariate_hypergeometric(left, size)
        left -= block
    return np.stack([*np.nonzero(table), table[table > 0]])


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
        chosen, blocks = dealt.rows, (dealt.of_x, dealt.of_y)
        unit[lone[chosen]], taken[lone[chosen]] = dealt.places, used[chosen]
    splits = FEWEST_UNITS // max(len(paired), 1) if len(paired) + fewest < FEWEST_GROUPS else 1
    unit[paired] = splits * rng.permutation(len(paired))
    pairs = min(splits * len(paired), room)  # If there are more, several swap together.
    place, is_paired = _random_places(2 * groups + in_y, rng), shared[groups] > 0
    pair = sum(blocks) + (unit[groups] + place % splits) % max(pairs, 1)
    rows = np.flatnonzero(place < taken[groups])
    units, counts = np.where(is_paired, pair, unit[groups]), np.where(is_paired & in_y, -1, 1)
    return Units(rows, units[rows], counts[rows], *blocks, pairs, pairs > len(paired))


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
        abs(v[:of_x].mean() - v[of_x:].mean()) <= SIGNIFICANT * error * v.std() + ROUNDING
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
