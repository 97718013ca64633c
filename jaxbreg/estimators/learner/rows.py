"""A pool's rows on the device, in the core's tiles, and their coordinates along each axis."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.tiles import Tiles, padded_length, tile_width
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner.axes import CELLS, MIXES, Axis, coordinates_of, slots_for
from jaxbreg.estimators.learner.sums import expand_rows, over_tiles
from jaxbreg.estimators.learner.view import Coordinates, View, view_of
from jaxbreg.estimators.padded import padded

WIDE = 128  # From this many columns, rows are padded less and read in shorter tiles.
HEAD_ROWS, WIDE_HEAD_ROWS = 2048, 512  # The costliest searches read only so many of each sample.


def single(array: ArrayLike) -> np.ndarray:
    return np.asarray(array, np.float32)


def sums_by_cell(cells: np.ndarray, values: Iterable[np.ndarray], size: int) -> np.ndarray:
    """The sums (len(values), size) of each array of values, whose entries lie in these cells."""
    flat = cells.ravel()
    return np.array([np.bincount(flat, part.ravel(), size) for part in values])


class TiledPool:
    """Each sample's rows in a random order, so that its first rows are a fair sample of it.

    Attributes:
        tiles: its points (2, 2, n) are the rows' counts of x and of y, and its weights their sums.
        head: the first rows of each sample, with the weights that make them stand for all of it.
        view: the rows' coordinates, laid out like the tiles.
        odds: what the index adds to the log-ratio.
        dependence: for each axis, how many times the score overstates its evidence.
        columns: an axis for each column that varies.
        mixes: some directions in the standardised columns, each with its axis.
    """

    def __init__(self, pool: Pool, rng: np.random.Generator) -> None:
        self.scaling = Scaling.of(pool.points, pool.mixture)
        # Dependent rows count for fewer, as many as the least dependent column is worth.
        effects = pool.design_effects()[self.scaling.varying]
        least = effects.min(0) if len(effects) else np.ones(2)
        self.pool = pool = pool.resized(pool.sizes / least)
        self.odds = math.log(pool.sizes[0] / pool.sizes[1])
        self.z = self.scaling(pool.points)
        self.bulk = Bulk.of(self.z, pool.mixture)
        d = self.z.shape[1]
        self.slots = slots_for(d)
        self.dependence = np.ones(self.slots + MIXES)
        self.dependence[1 : d + 1] = (effects / least).max(1)
        self.dependence[self.slots :] = self.dependence.max()
        self._lay_out(d >= WIDE, rng)
        self.columns = [
            Axis.of(slot, np.log(d), pool.points[:, j], pool, pool.is_categorical(j))
            for slot, j in enumerate(self.scaling.varying, 1)
        ]
        self.mixes: list[tuple[np.ndarray, Axis]] = []
        self._set_view()

    def _lay_out(self, is_wide: bool, rng: np.random.Generator) -> None:
        sizes = np.array([len(sample.weights) for sample in self.pool.samples])
        length = padded_length(int(sizes.max()), coarse=not is_wide)
        width = math.gcd(length, 256) if is_wide else tile_width(length)
        shuffled = rng.permutation(sizes[0]), sizes[0] + rng.permutation(sizes[1])
        self._order = np.stack([padded(rows, length) for rows in shuffled])
        is_real = np.arange(length) < sizes[:, None]
        #: Each of the pool's rows has this sample and position in the tiles.
        self.positions = np.empty((2, sizes.sum()), np.intp)
        self.positions[:, self._order[is_real]] = is_real.nonzero()

        counts = self.laid_out(single(self.pool.counts)) * is_real[:, None]
        used = (-(-sizes // width)).astype(np.int32)
        self.tiles: Tiles = jax.device_put(Tiles(counts, counts.sum(1), used, width))
        # The width of a tile depends on the device, so it must not choose any rows.
        head = WIDE_HEAD_ROWS if is_wide else HEAD_ROWS
        shares = counts[..., :head].sum((1, 2)) / counts.sum((1, 2))
        weights = jax.device_put((is_real & (np.arange(length) < head)) / shares[:, None])
        self.head = Tiles(self.tiles.points, weights, np.minimum(used, -(-head // width)), width)
        #: A row of a weighted sample is the evidence of this many times its counts.
        self.evidence_shares = jax.device_put(
            self.laid_out(single(1 / (self.pool.counts.sum(0) * self.pool.observation_share)))
        )

    def laid_out(self, values: np.ndarray) -> np.ndarray:
        """Values (..., n) in the pool's order, as the tiles hold them."""
        return np.stack([values.take(rows, -1) for rows in self._order])

    def joined(self, values: Array | np.ndarray) -> np.ndarray:
        """The inverse of `laid_out`."""
        positions = self.pool.by_sample(self.positions[1])
        parts = map(partial(np.take, axis=-1), np.asarray(values), positions)
        return np.concatenate(list(parts), -1)

    def add_mix(self, direction: np.ndarray, cost: float, used: list[Axis]) -> Axis | None:
        """A new axis, in the place of one that is not `used`. It is None if there is no room."""
        self.mixes = [(earlier, axis) for earlier, axis in self.mixes if axis in used]
        if len(self.mixes) == MIXES:
            return None
        axis = Axis.of(
            self.slots + len(self.mixes), cost, np.einsum("ij,j", self.z, direction), self.pool
        )
        self.mixes.append((direction, axis))
        self._set_view()
        return axis

    def _set_view(self) -> None:
        self.coordinates: Coordinates = coordinates_of(
            self.scaling, self.bulk, self.columns, self.mixes
        )
        columns = self.laid_out(self.pool.points.T[self.coordinates.columns])
        self.view = _view(self.tiles, self.coordinates, columns)

    def bins(self, most: int, axes: Sequence[Axis]) -> np.ndarray:
        """The bin of each cell of each axis."""
        table = np.zeros((len(self.coordinates.knots), CELLS), np.int32)
        for axis in axes:
            table[axis.slot, : len(axis.rows)] = axis.bins(most)
        return table

    def cell_sums(self, axis: Axis, *values: Array | np.ndarray) -> np.ndarray:
        """The sums of each array of laid-out values over the cells of one axis."""
        cells = np.asarray(self.view.cells)[:, axis.slot]
        return sums_by_cell(cells, map(np.asarray, values), CELLS)

    def observed(self, axis: Axis) -> np.ndarray:
        """The counts of x and of y in the cells of one axis."""
        return self.cell_sums(axis, *np.asarray(self.tiles.points).swapaxes(0, 1))

    def expanded(self, indices: np.ndarray) -> np.ndarray:
        """Each row's score, slope and curvature at each of several indices (m, n): (3, m, n)."""
        return self.joined(_expanded(self.tiles, self.laid_out(single(indices))))


@partial(jit, serial=True)
def _view(tiles: Tiles, coordinates: Coordinates, columns: Array) -> View:
    return over_tiles(lambda tile: ((), view_of(coordinates, tile).single()), tiles, columns)[1]


@partial(jit, serial=True)
def _expanded(tiles: Tiles, indices: Array) -> Array:
    def expand(indices: Array, counts: Array) -> tuple[tuple[()], Array]:
        scores, (_, slopes, curvatures) = jax.vmap(expand_rows, (0, None))(indices, counts)
        return (), jnp.stack([scores, slopes, curvatures])

    return over_tiles(expand, tiles, indices, tiles.points)[1]
