"""A study's samples. They depend on the seed and a replicate's index, and not on the machine."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxbreg as jb
from jaxbreg.applications.study.design import Design
from jaxbreg.applications.study.laws import Law
from jaxbreg.batch.cores import map_in_threads
from jaxbreg.batch.devices import local_sharding
from jaxbreg.core.compiling import jit

# Each tile of a sample has its own key, so that one compilation draws samples of every size.
TILE = 256
TILES_A_CALL = 512
MOST_PADDING = 16  # times a sample's own rows


def draw(design: Design, n: int, outliers: int, replicates: range) -> list[np.ndarray]:
    """x and y on the host, each (R, n + outliers)."""

    def stream(law: Law, key: np.ndarray, length: int) -> np.ndarray:
        tiles = -(-length // TILE)
        drawn = np.empty((len(replicates) * tiles, TILE))

        def fill(first: int) -> None:
            row, tile = np.divmod(np.arange(first, first + TILES_A_CALL), tiles)
            room = drawn[first : first + TILES_A_CALL]
            room[:] = np.asarray(_tiles(law, key, replicates.start + row, tile))[: len(room)]

        map_in_threads(fill, range(0, len(drawn), TILES_A_CALL))
        return drawn.reshape(len(replicates), -1)[:, :length]

    return [
        np.concatenate([stream(law, own, n), stream(design.outlier, other, outliers)], 1)
        for law, (own, other) in zip((design.p, design.q), _keys(design, n, outliers), strict=True)
    ]


def draw_on_devices(design: Design, n: int, outliers: int, replicates: range) -> list[jb.Sample]:
    """The same draws, dealt over the devices, with further replicates to fill each device alike.

    Rows of weight 0 bring each sample up to `padded_rows`.
    """
    sharding, rows = local_sharding(), padded_rows(design, n + outliers)
    indices = replicates.start + np.arange(
        len(replicates) + -len(replicates) % sharding.num_devices
    )
    return [
        _padded(rows, law, design.outlier, keys, n, outliers, jax.device_put(indices, sharding))
        for law, keys in zip((design.p, design.q), _keys(design, n, outliers), strict=True)
    ]


def padded_rows(design: Design, rows: int) -> int:
    """A length shared by as many of the study's samples as can be: each length compiles anew."""
    lengths = sorted({n + count for n in design.sizes for count in design.outliers}, reverse=True)
    shared = lengths[0]
    for length in lengths[: lengths.index(rows) + 1]:
        shared = shared if shared <= MOST_PADDING * length else length
    return shared


def _keys(design: Design, n: int, outliers: int) -> np.ndarray:
    """For x and y, the keys of their own law and of their outliers."""
    return (
        np.random.SeedSequence(design.seed, spawn_key=(n, outliers))
        .generate_state(8)
        .reshape(2, 2, 2)
    )


@jit
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _tiles(law: Law, key: Array, replicate: Array, tile: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return law.draw(jax.random.fold_in(jax.random.fold_in(key, replicate), tile), TILE)


@functools.partial(jit, static_argnums=0)
def _padded(
    rows: int, law: Law, outlier: Law, keys: Array, n: Array, outliers: Array, indices: Array
) -> jb.Sample:
    tiles, row = jnp.arange(-(-rows // TILE)), jnp.arange(rows)

    def one(index: Array) -> jb.Sample:
        own, other = (
            _tiles(source, key, jnp.full_like(tiles, index), tiles).ravel()[:rows]
            for source, key in zip((law, outlier), keys, strict=True)
        )
        return jb.Sample(jnp.where(row < n, own, jnp.roll(other, n)), row < n + outliers)

    return jax.vmap(one)(indices)
