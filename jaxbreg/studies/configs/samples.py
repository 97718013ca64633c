"""A config's samples. They depend on the seed and a replicate's index, and not on the machine.

A sample is drawn in tiles of rows, each with its own key, so that one program serves every size.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.batch.devices import local_sharding
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.sample import Sample
from jaxbreg.studies.plan import DrawnBlock
from jaxbreg.theory.laws import Law

ROWS_A_KEY = 256  # Stored studies depend on this number.
TILES_A_CALL = 512
MOST_PADDING = 16  # A sample on devices is padded to at most this many times its rows.


class LawSamples(NamedTuple):
    """x and y at one setting, each with `n` rows from its law and then any outliers.

    Attributes:
        padded: the rows of a sample on the devices, or None for arrays on the host.
    """

    seed: int
    laws: tuple[Law, Law]
    outlier: Law
    outliers_in: str
    n: int
    outliers: int
    padded: int | None

    def draw(self, replicates: range) -> DrawnBlock:
        seeds = np.random.SeedSequence(self.seed, spawn_key=(self.n, self.outliers))
        keys = seeds.generate_state(8).reshape(2, 2, 2)  # Each sample has a key for each law.
        counts = [self.outliers if self.outliers_in in (name, "both") else 0 for name in "pq"]
        sample = functools.partial(self._sample, replicates)
        return DrawnBlock(tuple(map(sample, self.laws, keys, counts)))

    def replicate_bytes(self) -> int:
        rows = self.padded or max(self.n + self.outliers, ROWS_A_KEY)
        return 2 * 8 * rows * self.outlier.columns

    def _sample(
        self, replicates: range, law: Law, keys: np.ndarray, outliers: int
    ) -> np.ndarray | Sample:
        if self.padded is None:
            clean = _host_rows(law, keys[0], replicates, self.n)
            return np.concatenate(
                [clean, _host_rows(self.outlier, keys[1], replicates, outliers)], 1
            )
        # Further replicates fill every device alike.
        sharding = local_sharding()
        count = len(replicates) + -len(replicates) % sharding.num_devices
        indices = jax.device_put(replicates.start + np.arange(count), sharding)
        return _device_rows(self.padded, (law, self.outlier), keys, self.n, outliers, indices)


def padded_rows(rows: int, all_rows: Iterable[int]) -> int:
    """A length that many of a study's samples share, because each length compiles again."""
    shared, *shorter = sorted((length for length in all_rows if length >= rows), reverse=True)
    for length in shorter:
        if shared > MOST_PADDING * length:
            shared = length
    return shared


@jit
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _tiles(law: Law, key: Array, replicate: Array, tile: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, replicate), tile)
    return law.draw(key, ROWS_A_KEY).reshape(ROWS_A_KEY, -1)


def _host_rows(law: Law, key: np.ndarray, replicates: range, rows: int) -> np.ndarray:
    """Draws with shape (replicates, rows, columns), made on every core."""
    tiles, at_once = -(-rows // ROWS_A_KEY), max(1, TILES_A_CALL // law.columns)
    drawn = np.empty((len(replicates) * tiles, ROWS_A_KEY, law.columns))

    def fill(first: int) -> None:
        replicate, tile = np.divmod(np.arange(first, first + at_once), tiles)
        part = drawn[first : first + at_once]
        part[:] = np.asarray(_tiles(law, key, replicates.start + replicate, tile))[: len(part)]

    map_in_threads(fill, range(0, len(drawn), at_once))
    return drawn.reshape(len(replicates), tiles * ROWS_A_KEY, law.columns)[:, :rows]


@functools.partial(jit, static_argnums=0)
def _device_rows(
    rows: int, laws: tuple[Law, Law], keys: Array, n: Array, outliers: Array, indices: Array
) -> Sample:
    """The same draws and their outliers, followed by rows of weight 0."""
    tiles, row = jnp.arange(-(-rows // ROWS_A_KEY)), jnp.arange(rows)

    def replicate(index: Array) -> Sample:
        clean, far = (
            _tiles(law, key, jnp.full_like(tiles, index), tiles).reshape(-1, law.columns)[:rows]
            for law, key in zip(laws, keys, strict=True)
        )
        return Sample(jnp.where(row[:, None] < n, clean, jnp.roll(far, n, 0)), row < n + outliers)

    return jax.vmap(replicate)(indices)
