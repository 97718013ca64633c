"""A pool's rows on the device, in tiles of one shape."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner import sums
from jaxbreg.estimators.learner.axes import CELLS, MIXES, Axis, coordinates_of, slots_for
from jaxbreg.estimators.learner.view import Coordinates, View
from jaxbreg.estimators.padded import TILE, padded

MOST_THIN = 4


def total(parts: Iterable[Any]) -> Any:
    """The sum of the tiles' results, in double precision on the host."""

    def add(*leaves: Any) -> np.ndarray:
        found = np.array(leaves[0], np.promote_types(leaves[0].dtype, float))
        for leaf in leaves[1:]:
            found += np.asarray(leaf)
        return found

    return jax.tree.map(add, *parts)


def single(array: Any) -> np.ndarray:
    return np.asarray(array, np.float32)


def tile_length(columns: int) -> int:
    """Short enough to stay in a core's cache, or long enough to fill a GPU."""
    length = TILE if jax.default_backend() == "cpu" else 16 * TILE
    return length if columns < 128 else length // 8


class TiledPool:
    """The rows in a random order, so that any tile is a fair sample of them."""

    def __init__(self, pool: Pool, rng: np.random.Generator) -> None:
        self.scaling = Scaling.of(pool.points, pool.mixture)
        # Dependent rows count for fewer, as many as the least dependent column is worth.
        effects = pool.design_effects()[self.scaling.varying]
        least = effects.min(0) if len(effects) else np.ones(2)
        pool = pool.resized(pool.sizes / least)
        self.pool, self.order = pool, rng.permutation(len(pool.points))
        self.z = self.scaling(pool.points)
        self.bulk = Bulk.of(self.z, pool.mixture)
        d = self.z.shape[1]
        self.slots, self.length = slots_for(d), tile_length(d)
        # By how many times each axis's evidence is still overstated.
        self.dependence = np.ones(self.slots + MIXES)
        self.dependence[1 : d + 1] = (effects / least).max(1)
        self.dependence[self.slots :] = self.dependence.max()
        # The index is the log-odds of x against y: the log-ratio plus this.
        self.odds = math.log(pool.sizes[0] / pool.sizes[1])
        self.counts = self.tiles(single(pool.counts))
        # How many observations one row of a weighted sample counts for.
        self.heaviness = self.tiles(single(pool.counts.sum(0) * pool.observation_share), 1)
        self.columns = [
            dataclasses.replace(
                self._axis(slot, np.log(d), pool.points[:, j]),
                unordered=bool(pool.categorical and pool.categorical[j]),
            )
            for slot, j in enumerate(self.scaling.varying, 1)
        ]
        self.mixes: list[tuple[np.ndarray, Axis]] = []
        # Between nearly collinear columns, the samples can differ where no column shows it.
        thin = self.bulk.axes.T[self.bulk.deviations < 0.2][:MOST_THIN]
        self.axes = self.columns + self.add_mixes(thin, np.log(d or 1), [])

    def add_mixes(
        self, directions: Iterable[np.ndarray], charge: float, kept: list[Axis]
    ) -> list[Axis]:
        """New axes, for as many directions as there is room for. Mixes not `kept` make room."""
        free = [i for i in range(MIXES) if i >= len(self.mixes) or self.mixes[i][1] not in kept]
        added = []
        for i, direction in zip(free, directions, strict=False):
            added.append(self._axis(self.slots + i, charge, np.einsum("ij,j", self.z, direction)))
            self.mixes[i : i + 1] = [(direction, added[-1])]
        quantiles = [(axis.knots, axis.scores) for axis in self.every_axis]
        self.coordinates: Coordinates = coordinates_of(
            self.scaling, self.bulk, [direction for direction, _ in self.mixes], quantiles
        )
        self.views: list[View] = [
            self.coordinates(tile.T).single() for tile in self._split(self.pool.points.T)
        ]
        return added

    @property
    def cells(self) -> list[jax.Array]:
        return [view.cells for view in self.views]

    @property
    def every_axis(self) -> list[Axis]:
        return self.columns + [axis for _, axis in self.mixes]

    def _axis(self, slot: int, charge: float, values: np.ndarray) -> Axis:
        n = np.count_nonzero(self.pool.p)
        x, y = values[:n], values[n:]
        ends = [x.argmin(), x.argmax(), n + y.argmin(), n + y.argmax()]
        return Axis.of(slot, charge, values, self.pool, [*map(int, ends)])

    def bins(self, most: int, axes: Sequence[Axis]) -> np.ndarray:
        """The bin of each cell of each axis."""
        table = np.zeros((len(self.coordinates.knots), CELLS), np.int32)
        for axis in axes:
            table[axis.slot, : len(axis.rows)] = axis.bins(most)
        return table

    def _split(self, values: np.ndarray) -> list[np.ndarray]:
        count = -(-len(self.order) // self.length)
        return np.split(values[..., padded(self.order, count * self.length)], count, -1)

    def tiles(self, values: np.ndarray, fill: float = 0) -> list[jax.Array]:
        """From values (..., n) in the pool's order."""
        parts = self._split(values)
        parts[-1][..., (len(self.order) - 1) % self.length + 1 :] = fill
        return jax.device_put(parts)

    def joined(self, tiles: Iterable[Any]) -> np.ndarray:
        """The inverse of `tiles`."""
        shuffled = np.concatenate([*map(np.asarray, tiles)], -1)[..., : len(self.order)]
        found = np.empty_like(shuffled)
        found[..., self.order] = shuffled
        return found


def each(fn: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`fn` on every tile. An argument that is a list has one entry for each."""
    count = min(len(one) for one in arguments if isinstance(one, list))
    return [
        fn(*(one[i] if isinstance(one, list) else one for one in arguments)) for i in range(count)
    ]


def total_variance(residuals: list[sums.Residuals]) -> float:
    return sum(float(np.asarray(tile.curvature).sum()) for tile in residuals) + 1e-9


def by_cell(cells: list[Any], residuals: list[sums.Residuals], size: int = CELLS) -> np.ndarray:
    """The excess of x over what a fit expects, and its variance. Shape (2, axes, size)."""
    slopes, curvatures = [tile.slope for tile in residuals], [tile.curvature for tile in residuals]
    both = total(each(sums.histograms, cells, slopes, curvatures, size))
    return np.stack([-both.real, both.imag])


def counts_by_cell(cells: list[Any], counts: list[Any], size: int = CELLS) -> np.ndarray:
    """The observations of x and of y. Shape (2, axes, size)."""
    of_x, of_y = ([np.asarray(tile)[side] for tile in counts] for side in (0, 1))
    both = total(each(sums.histograms, cells, of_x, of_y, size))
    return np.stack([both.real, both.imag])
