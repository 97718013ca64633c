"""A pool's rows on the device, and the sums of the logistic score over them.

The rows lie in tiles of one length, so that no program depends on their number. A row's `counts`
(2,) say how many observations of x and of y it stands for, and are 0 for padding. Its index is the
log-odds of x against y, so that the score is minus a log-likelihood, in nats.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxbreg.core.numerics.calculus import expand_columns
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.device import on_gpu
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.scores import Logistic
from jaxbreg.core.values import Positive
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner.view import (
    CELLS,
    CLIPPED,
    FADED,
    MIXES,
    RANKED,
    Axis,
    Coordinates,
    View,
    slots_for,
)
from jaxbreg.estimators.padded import TILE, in_parts

SCORE = Logistic()
CENTRES = 64  # Kernels of several axes sit on this many rows. Trees fit finer shapes more cheaply.
WIDE = 128  # From this many columns, tiles are a quarter as long.


class Residuals(NamedTuple):
    """Each row's index, and the score's derivatives in it."""

    log_odds: Array
    slope: Array
    curvature: Array


class TiledPool:
    """The rows of x and then of y, and their coordinates along each axis.

    Attributes:
        counts, views: those of each tile.
        cells: (axes, n) each row's cell on each axis, on the host.
        head, head_factors: the rows that the costliest searches read, and the factors that make
            their sums stand for all the rows'.
        odds: what the index adds to the log-ratio.
        dependence: for each axis, how many times the score overstates its evidence.
        evidence_shares: in each tile, the share of a row's counts that is independent evidence.
        columns: an axis for each column that varies.
        mixes: some directions in the standardised columns, each with its axis.
        systems: those of the `View` that differ on these rows.
        centres: the rows on which kernels of several axes sit.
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
        length = TILE if d < WIDE else TILE // 4
        self.length = length * (16 if on_gpu() else 1)
        self.counts = jax.device_put(self.tiled(pool.counts))
        self.evidence_shares = self.tiled(1 / (pool.counts.sum(0) * pool.observation_share))
        self.head, head = pool.thinned(rng, length)
        self.head_factors = head.mixture / pool.mixture[self.head]
        self.columns = [
            Axis.of(slot, np.log(d), pool.points[:, j], pool, any(pool.categorical[j : j + 1]))
            for slot, j in enumerate(self.scaling.varying, 1)
        ]
        self.mixes: list[tuple[np.ndarray, Axis]] = []
        self._set_views()
        is_faded = self.joined(np.asarray(view.lifted)[FADED, 0] for view in self.views) < 1
        self.systems = [CLIPPED, RANKED, FADED] if is_faded.any() else [CLIPPED, RANKED]
        n, weights = len(self.z), pool.mixture
        self.centres = rng.choice(n, min(CENTRES, n), False, weights / weights.sum())

    def dependence_in(self, axes: Iterable[Axis]) -> float:
        return max(self.dependence[axis.slot] for axis in axes)

    def tiled(self, values: np.ndarray) -> list[np.ndarray]:
        """Values (..., n) as tiles (..., length) of float32."""
        return list(in_parts(single(values), self.length, -1))

    def joined(self, tiles: Iterable[ArrayLike]) -> np.ndarray:
        """The inverse of `tiled`."""
        return np.concatenate([*map(np.asarray, tiles)], -1)[..., : len(self.pool.points)]

    def add_mix(self, direction: np.ndarray, cost: float, used: list[Axis]) -> Axis | None:
        """A new axis, in the place of one that is not `used`. It is None if there is no room."""
        self.mixes = [(earlier, axis) for earlier, axis in self.mixes if axis in used]
        if len(self.mixes) == MIXES:
            return None
        values = np.einsum("ij,j", self.z, direction)  # BLAS may round equal rows differently.
        axis = Axis.of(self.slots + len(self.mixes), cost, values, self.pool)
        self.mixes.append((direction, axis))
        self._set_views()
        return axis

    def _set_views(self) -> None:
        varying, axes = self.scaling.varying, self.columns + [axis for _, axis in self.mixes]
        self.coordinates = Coordinates.of(
            columns=varying,
            centre=self.scaling.centre[varying],
            spread=self.scaling.spread[varying],
            mean=self.bulk.mean,
            whitening=self.bulk.whitening,
            reach=self.bulk.reach,
            mixes=np.reshape([mix for mix, _ in self.mixes], (len(self.mixes), len(varying))),
            knots=[axis.knots for axis in axes],
            scores=[axis.scores for axis in axes],
        )
        tiles = in_parts(self.pool.points, self.length)
        self.views = [_in_float32(self.coordinates(points)) for points in tiles]
        self.cells = self.joined(np.asarray(view.cells, np.int16) for view in self.views)

    def bins(self, most: int, axes: Sequence[Axis]) -> tuple[np.ndarray, np.ndarray]:
        """On each axis, the bin of each cell and the bin of each row."""
        table = np.zeros((len(self.cells), CELLS), np.uint8)
        for axis in axes:
            table[axis.slot, : len(axis.rows)] = axis.bins(most)
        return table.astype(np.int32), np.array([*map(np.take, table, self.cells)])

    def expanded(self, index: np.ndarray) -> np.ndarray:
        """Each row's score, slope and curvature at its index, in the shape (3, n)."""
        tiles = map(expand_tile, self.tiled(index), self.counts)
        return self.joined((score, *residuals[1:]) for score, residuals in tiles)


def single(array: ArrayLike) -> np.ndarray:
    return np.asarray(array, np.float32)


def _in_float32(view: View) -> View:
    """Products of the smooth coordinates are twice as fast in float32."""
    places, lifted = jax.device_put((single(view.places), single(view.lifted)))
    return view._replace(places=places, lifted=lifted)


def total(of_tiles: Iterable[PyTree]) -> PyTree:
    """The total of each tile's sums, on the host and in float64.

    An iterator holds only one tile's sums at a time, and a list keeps the device busy.
    """
    on_host = (jax.tree.map(lambda part: np.asarray(part, float), sums) for sums in of_tiles)
    return reduce(partial(jax.tree.map, np.add), on_host)


def row_scores(index: Array, counts: Array) -> Array:
    g = Positive(index)
    return SCORE.combine(counts[0] * SCORE.data_term(g), counts[1] * SCORE.base_term(g))


def expand_rows(index: Array, counts: Array) -> tuple[Array, Residuals]:
    scores, slope, curvature = expand_columns(lambda at: row_scores(at[0], counts), index[None], 2)
    return scores, Residuals(index, slope[0], curvature[0, 0])


expand_tile = jit(expand_rows, serial=True)


def sums_by_cell(cells: np.ndarray, values: Iterable[np.ndarray], size: int = CELLS) -> np.ndarray:
    """The sums (len(values), size) of each array of values, whose entries lie in these cells."""
    return np.array([np.bincount(cells, part, size) for part in values])


def no_sums(size: int) -> Array:
    """Two zeros for each cell, for `scatter` to add to."""
    # A GPU adds complex numbers in a loop of retries, but an old XLA's CPU adds them faster.
    if not on_gpu() and jax.__version_info__ < (0, 11):
        return jnp.zeros(size, jnp.complex64)
    return jnp.zeros((size, 2), jnp.float32)


def scatter(cells: Array, first: Array, second: Array, into: Array) -> Array:
    """Add two numbers for each row to its cells (..., n), in one pass."""
    both = lax.complex(first, second) if into.ndim == 1 else jnp.stack([first, second], -1)
    both = jnp.broadcast_to(both, cells.shape + into.shape[1:])
    return into.at[cells].add(both, mode="promise_in_bounds", wrap_negative_indices=False)


def both_sums(scattered: Array) -> Array:
    """What `scatter` has added, with the shape (2, cells)."""
    return jnp.stack([scattered.real, scattered.imag]) if scattered.ndim == 1 else scattered.T


@partial(jit, serial=True)
def histograms(cells: Array, first: Array, second: Array) -> Array:
    """The sums (2, axes, cells) of two numbers for each row, by its cell (axes, n) on each axis."""
    starts = CELLS * jnp.arange(len(cells), dtype=cells.dtype)[:, None]
    scattered = scatter(starts + cells, first, second, no_sums(len(cells) * CELLS))
    return both_sums(scattered).reshape(2, len(cells), CELLS)
