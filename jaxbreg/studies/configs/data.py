"""A config's samples. They depend on the seed and a replicate's index, and not on the machine."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.batch.devices import local_sharding
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.sample import Sample
from jaxbreg.studies.configs.design import Design
from jaxbreg.studies.plan import DrawnBlock
from jaxbreg.theory.laws import Law

# Each tile of a sample has its own key, so that one compilation draws samples of every size.
TILE = 256
TILES_A_CALL = 512
MOST_PADDING = 16  # times a sample's own rows


class Samples(NamedTuple):
    """The data of one setting."""

    design: Design
    n: int
    outliers: int

    def draw(self, replicates: range, wide: bool) -> DrawnBlock:
        return DrawnBlock(
            tuple((draw_on_devices if self._padded(wide) else draw)(*self, replicates))
        )

    def replicate_bytes(self, wide: bool) -> int:
        rows = self.n + self.outliers
        rows = padded_rows(self.design, rows) if self._padded(wide) else max(rows, TILE)
        return 2 * 8 * rows * self.design.p.columns

    def _padded(self, wide: bool) -> bool:
        return wide and not self.design.is_model_free


def draw(design: Design, n: int, outliers: int, replicates: range) -> list[np.ndarray]:
    """x and y on the host, each (R, rows, columns), with any outliers last."""
    d = design.p.columns
    at_once = max(1, TILES_A_CALL // d)

    def stream(law: Law, key: np.ndarray, length: int) -> np.ndarray:
        tiles = -(-length // TILE)
        drawn = np.empty((len(replicates) * tiles, TILE, d))

        def fill(first: int) -> None:
            row, tile = np.divmod(np.arange(first, first + at_once), tiles)
            room = drawn[first : first + at_once]
            room[:] = np.asarray(_tiles(law, key, replicates.start + row, tile))[: len(room)]

        map_in_threads(fill, range(0, len(drawn), at_once))
        return drawn.reshape(len(replicates), tiles * TILE, d)[:, :length]

    return [
        np.concatenate([stream(law, own, n), stream(design.outlier, other, count)], 1)
        for law, (own, other), count in _sides(design, n, outliers)
    ]


def draw_on_devices(design: Design, n: int, outliers: int, replicates: range) -> list[Sample]:
    """The same draws, dealt over the devices, with further replicates to fill each device alike.

    Rows of weight 0 bring each sample up to `padded_rows`.
    """
    sharding, rows = local_sharding(), padded_rows(design, n + outliers)
    indices = replicates.start + np.arange(
        len(replicates) + -len(replicates) % sharding.num_devices
    )
    return [
        _padded(rows, law, design.outlier, keys, n, count, jax.device_put(indices, sharding))
        for law, keys, count in _sides(design, n, outliers)
    ]


def padded_rows(design: Design, rows: int) -> int:
    """A length shared by as many of the study's samples as can be: each length compiles anew."""
    lengths = sorted({n + count for n in design.sizes for count in design.outliers}, reverse=True)
    shared = lengths[0]
    for length in lengths[: lengths.index(rows) + 1]:
        shared = shared if shared <= MOST_PADDING * length else length
    return shared


def _sides(design: Design, n: int, outliers: int) -> list[tuple[Law, np.ndarray, int]]:
    """For x and y: the law, the keys for it and for the outliers, and how many of those."""
    state = np.random.SeedSequence(design.seed, spawn_key=(n, outliers)).generate_state(8)
    return [
        (law, keys, outliers if design.outliers_in in (name, "both") else 0)
        for name, law, keys in zip("pq", (design.p, design.q), state.reshape(2, 2, 2), strict=True)
    ]


@jit
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _tiles(law: Law, key: Array, replicate: Array, tile: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return law.draw(jax.random.fold_in(jax.random.fold_in(key, replicate), tile), TILE).reshape(
        TILE, -1
    )


@functools.partial(jit, static_argnums=0)
def _padded(
    rows: int, law: Law, outlier: Law, keys: Array, n: Array, outliers: Array, indices: Array
) -> Sample:
    tiles, row = jnp.arange(-(-rows // TILE)), jnp.arange(rows)

    def one(index: Array) -> Sample:
        own, other = (
            _tiles(source, key, jnp.full_like(tiles, index), tiles).reshape(-1, law.columns)[:rows]
            for source, key in zip((law, outlier), keys, strict=True)
        )
        return Sample(jnp.where(row[:, None] < n, own, jnp.roll(other, n, 0)), row < n + outliers)

    return jax.vmap(one)(indices)
