"""The pairs and triples of axes in which a fit's residuals have most structure."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.tiles import Tiles
from jaxbreg.estimators.features import take
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.rows import TiledPool
from jaxbreg.estimators.learner.sums import Residuals, histograms, over_tiles
from jaxbreg.estimators.learner.view import View, lookup
from jaxbreg.estimators.padded import padded

PAIR_BINS = 8
PADDED_AXES = 12, 24, 48, 88, 136  # The last is also the most axes that are searched.
#: A table's smooth part is that in these five low harmonics of its bins.
HARMONICS = np.cos(np.outer(np.arange(1, 6), np.arange(PAIR_BINS) + 0.5) * np.pi / PAIR_BINS)


class Interaction(NamedTuple):
    axes: list[Axis]
    gain: float  # This is rough, and in nats.

    @property
    def cost(self) -> float:
        """Minus the log of its prior probability, in any order of the axes."""
        return sum(axis.cost for axis in self.axes) - math.log(math.factorial(len(self.axes)))


def interactions(rows: TiledPool, axes: list[Axis], residuals: Residuals) -> list[Interaction]:
    """The pair with most smooth structure, that with most of any kind, and the best triple."""
    axes = axes[: PADDED_AXES[-1]]
    count = len(axes)
    slots = np.array([axis.slot for axis in axes], np.int32)
    slots = padded(slots, next(length for length in PADDED_AXES if length >= count))
    bins = rows.bins(PAIR_BINS, axes)
    tables, (products, variance) = jax.device_get(
        _sums(rows.tiles, rows.head, rows.view, residuals, bins, slots, np.int32(count))
    )

    slopes, curvatures = tables[: count // 2, :, :count].swapaxes(0, 1)
    scaled = slopes / np.sqrt(curvatures + 1)
    rough = (scaled**2 - curvatures / (curvatures + 1)).sum(2) / 2
    waves = HARMONICS @ scaled.reshape(*rough.shape, PAIR_BINS, PAIR_BINS) @ HARMONICS.T
    smooth = np.maximum((2 * waves / PAIR_BINS) ** 2 - 1, 0).sum((2, 3)) / 2

    def best_pair(gains: np.ndarray) -> Interaction:
        shift, first = np.unravel_index(gains.argmax(), gains.shape)
        return Interaction([axes[first], axes[(first + shift + 1) % count]], gains.max())

    i, j, k = np.indices(3 * (count,), sparse=True)
    gains = np.where((i < j) & (j < k), products[:count, :count, :count] ** 2, 0) / (
        2 * variance + 2
    )
    triple = [axes[place] for place in np.unravel_index(gains.argmax(), gains.shape)]
    return [best_pair(smooth), best_pair(rough), Interaction(triple, gains.max())]


@partial(jit, serial=True)
def _sums(
    tiles: Tiles,
    head: Tiles,
    view: View,
    residuals: Residuals,
    bins: Array,
    slots: Array,
    count: Array,
) -> tuple[Array, tuple[Array, Array]]:
    """Sums over the pairs and the triples of the first `count` of the axes in `slots` (P,)."""
    size = len(slots)

    def pairs(cells: Array, residuals: Residuals) -> tuple[Array, None]:
        """Slopes and curvatures in joint bins. Entry (s, :, i) pairs axis i with axis i + s + 1."""
        binned = take(lookup(bins, cells), slots)

        def add(shift: Array, tables: Array) -> Array:
            joint = PAIR_BINS * binned + take(binned, (jnp.arange(size) + shift + 1) % count)
            table = histograms(joint, PAIR_BINS**2, residuals.slope, residuals.curvature)
            return tables.at[shift].set(table)

        zeros = jnp.zeros((size // 2, 2, size, PAIR_BINS**2), jnp.float32)
        return lax.fori_loop(0, count // 2, add, zeros), None

    def triples(places: Array, slopes: Array, weights: Array) -> tuple[tuple[Array, Array], None]:
        """The slope for the product of three axes' signs, which shows parity, and its variance."""
        signs, slopes = (
            jnp.where(take(places, slots) > 0, 1, -1).astype(places.dtype),
            slopes * weights,
        )

        def add(i: Array, products: Array) -> Array:
            return products.at[i].set(gram(signs, signs, signs[i] * slopes))

        products = lax.fori_loop(0, count, add, jnp.zeros(3 * (size,), places.dtype))
        return (products, slopes @ slopes), None

    return (
        over_tiles(pairs, tiles, view.cells, residuals)[0],
        over_tiles(triples, head, view.places, residuals.slope, head.weights)[0],
    )
