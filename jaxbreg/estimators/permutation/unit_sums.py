"""Features of rows, summed over the units of a permutation test.

A unit is a set of rows that is relabelled as one. The sums have a few fixed shapes, so that they
seldom compile.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.estimators.padded import in_parts, padded
from jaxbreg.estimators.permutation.relabelling import MOST_UNITS, UNITS, WIDE_UNITS, Entries, Units

WIDTH = 256  # Features are summed this many at a time.
LENGTHS = WIDE_UNITS, UNITS, MOST_UNITS
PADDED_COLUMNS = 16, 128, 512
LEAST_WEIGHT = 0.02  # Blocks keep this weight beside pairs, in which a feature may never vary.
WORK = 1_000_000  # One family of models reads at most this many rows times sets of features.

#: A function from the indices of some rows to their coordinates.
RowCoordinates = Callable[[np.ndarray], np.ndarray]


class UnitSums:
    """Sums (`length`, features), centred. A labelling's score is half of their signed total."""

    def __init__(self, units: Units, rng: np.random.Generator) -> None:
        self.units, self.rng = units, rng
        self.length = next(n for n in LENGTHS if n >= units.blocks + units.pairs)
        self.sizes = self._sizes(units.entries)
        self.rows = np.bincount(units.entries.units, np.abs(units.entries.counts), self.length)
        share = units.of_x / max(units.blocks, 1)
        of_block = share * (1 - share) * units.blocks / max(units.blocks - 1, 1)
        self.variance_factors = np.full(self.length, 1 / 4, np.float32)
        self.variance_factors[: units.blocks] = of_block

    def thinned(self, most: int) -> "UnitSums":
        """The same units with about `most` rows at most."""
        entries = self.units.entries.thinned(most, self.rng)
        return UnitSums(self.units._replace(entries=entries), self.rng)

    def of_cells(self, cells: np.ndarray, count: int) -> np.ndarray:
        """The indicators of cells 0 to `count` − 1. A row in none of them has the cell `count`."""
        rows, units, counts = self.units.entries
        sums = np.bincount(units * (count + 1) + cells[rows], counts, self.length * (count + 1))
        by_unit = sums.reshape(self.length, -1)[:, :count]
        return self._centred(by_unit.astype(np.float32), self.sizes)

    def of_features(
        self,
        features: Callable[..., Array],
        coordinates: RowCoordinates,
        settings: Sequence[tuple[np.ndarray, ...]],
    ) -> np.ndarray:
        """The `WIDTH` features of the rows' coordinates, for each of their settings."""
        entries = self.units.entries.thinned(WORK // len(settings), self.rng)
        sums = [jax.device_put(np.zeros((self.length, WIDTH), np.float32))] * len(settings)
        tiles = (in_parts(field, 2 * self.length) for field in entries)
        for rows, units, counts in zip(*tiles, strict=True):
            points = np.asarray(coordinates(rows), np.float32)
            points = padded(points, len(rows), padded_columns(points.shape[1]))
            tile = jax.device_put((units.astype(np.int32), counts.astype(np.float32), points))
            sums = [
                _add(features, old, *tile, setting)
                for old, setting in zip(sums, settings, strict=True)
            ]
            sums[-1].block_until_ready()  # Otherwise queued tiles would fill the memory.
        return self._centred(np.hstack(sums), self._sizes(entries))

    def variances(self, sums: np.ndarray) -> np.ndarray:
        """The variance of each feature's score over random labellings."""
        return np.einsum("u,uf,uf->f", self.variance_factors, sums, sums).astype(float)

    def noise(self, sums: np.ndarray) -> np.ndarray:
        """The variances or, if it is more, the square of what one unit can add to a score.

        Beside a much longer sample, one odd row would otherwise pass for strong evidence.
        """
        leverage = max(self.units.of_x, self.units.of_y) / max(self.units.blocks, 1)
        largest = np.abs(sums[: self.units.blocks]).max(0, initial=0)
        return np.maximum(self.variances(sums), np.square(leverage * largest))

    def weighted(self, sums: np.ndarray) -> np.ndarray:
        """The sums with blocks weighted by inverse variance, since a pair cancels more noise."""
        if not (self.units.blocks and self.units.pairs):
            return sums
        kinds = np.split(np.arange(self.length), [self.units.blocks])
        factors = self.variance_factors
        of_blocks, of_pairs = (
            (factors[kind, None] * np.square(sums[kind])).sum(0) / (factors * self.rows)[kind].sum()
            for kind in kinds
        )
        sums = sums.copy()
        sums[kinds[0]] *= np.clip(of_pairs / (of_blocks + 1e-12), LEAST_WEIGHT, 1)
        return sums

    def studentised(self, sums: np.ndarray) -> np.ndarray:
        """Sums whose true labelling scores no higher, in standard errors, than by Welch's variance.

        Copies can make the smaller sample's blocks vary more, which random labellings understate.
        """
        if not self.units.has_copies:
            return sums
        of_x, of_y = self.units.of_x, self.units.of_y
        contrast = np.repeat([of_y, -of_x], [of_x, of_y]).astype(np.float32) / (of_x + of_y)
        contrast = padded(contrast, self.length)
        welch = np.square(contrast) @ np.square(sums) + 1e-12
        excess = 1 - np.sqrt(np.minimum(self.variances(sums) / welch, 1)).astype(np.float32)
        return sums - np.outer(contrast / (contrast @ contrast), excess * (contrast @ sums))

    def _sizes(self, entries: Entries) -> np.ndarray:
        return np.bincount(entries.units, entries.counts, self.length).astype(np.float32)

    def _centred(self, sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        blocks = self.units.blocks
        mean = sums[:blocks].sum(0, float) / max(sizes[:blocks].sum(dtype=float), 1)
        sums -= sizes[:, None] * mean.astype(np.float32)
        return sums


def padded_columns(d: int) -> int:
    return next((width for width in PADDED_COLUMNS if width >= d), -(-d // 1024) * 1024)


# The serial options leave the kernels' loop unvectorised on jax 0.10, and four times as slow.
@partial(jit, static_argnums=0)
def _add(
    features: Callable[..., Array],
    sums: Array,
    units: Array,
    counts: Array,
    points: Array,
    setting: tuple[Array, ...],
) -> Array:
    """The sums (units, features) with those of some more rows. Padding has the count 0."""
    terms = features(points.T, *setting).T * counts[:, None]
    return sums.at[units].add(terms, mode="promise_in_bounds")
