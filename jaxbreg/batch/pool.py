"""The layouts of a chunk of samples, in which many row counts share a program."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.batch.cores import Cores, cores, in_slots
from jaxbreg.core.models.base import Theta
from jaxbreg.core.numerics.arrays import aligned_empty
from jaxbreg.core.numerics.pytree import PyTree, pytree_dataclass
from jaxbreg.core.sample import Sample
from jaxbreg.core.thinning import one_of_each_equal_group
from jaxbreg.core.tiles import CACHED_WIDTH, Tiles, pad, padded_length

# Fresh memory costs a page fault every few hundred rows, so small pools are used again.
_spare_pools = deque[np.ndarray](maxlen=cores())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PaddedCores(Cores):
    """Cores that pad each sample with rows of weight 0."""

    @classmethod
    def for_samples(cls, samples: Sequence[Sample]) -> Self:
        (count, _, d), itemsize = samples[0].points.shape, samples[0].points.dtype.itemsize
        rows = padded_length(max(sample.points.shape[1] for sample in samples), coarse=False)
        return cls.for_replicates(count, len(samples) * rows * (d + 1) * itemsize)

    @contextlib.contextmanager
    def laid_out(self, replicates: tuple[Sequence[Sample], Theta]) -> Iterator[PyTree]:
        samples, init = replicates
        yield pad(samples, coarse=False, slots=self.size), in_slots(init, self.size)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class PooledTiles(Tiles):
    """Tiles that begin at row `first` of the points, and can only be summed or thinned.

    Each sample has `lengths` rows, and one number in `weights` for all of them.
    """

    lengths: Array
    first: Array

    def tile(self, sample: Array | int, index: Array) -> tuple[Array, Array]:
        offset = (index * self.width).astype(self.first.dtype)
        corner = [jnp.asarray(i, jnp.uint32) for i in (sample, 0, self.first + offset)]
        points = lax.dynamic_slice(self.points, corner, (1, self.points.shape[1], self.width))
        real = lax.iota(offset.dtype, self.width) < self.lengths[corner[0]] - offset
        return points[0].T, jnp.where(real, self.weights[corner[0]], 0)

    def thinning(self, most: int) -> tuple[Array, Array]:
        chosen, sizes = jax.vmap(lambda rows: one_of_each_equal_group(most, rows))(self.lengths)
        return self.first + chosen, sizes.astype(self.weights.dtype) * self.weights[:, None]

    def at(self, slot: Array) -> Self:
        """The replicate in this slot of a chunk."""
        assert self.counts is not None
        return dataclasses.replace(self, first=slot * self.counts.max() * self.width)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PooledCores(Cores):
    """Cores that lay unweighted replicates end to end, in a pool of `rows` rows for each sample."""

    rows: int
    width: int
    stride: int = dataclasses.field(compare=False)  # the rows from one replicate to the next
    chunk_bytes: ClassVar[int] = 2**23  # no stage copies a pool, so it need not fit a cache

    @classmethod
    def for_samples(cls, samples: Sequence[Sample]) -> Self:
        count, _, d = samples[0].points.shape
        longest = max(sample.points.shape[1] for sample in samples)
        length = padded_length(longest, coarse=False)
        width, row_bytes = min(length, CACHED_WIDTH), len(samples) * d * samples[0].points.itemsize
        rows = -(-max(length, cls.chunk_bytes // row_bytes) // width) * width
        slots = Cores.for_replicates(count, width * row_bytes).size
        return cls(slots, rows, width, -(-longest // width) * width)

    @property
    def capacity(self) -> int:
        return min(self.size, self.rows // self.stride)

    @contextlib.contextmanager
    def laid_out(self, replicates: tuple[Sequence[Sample], Theta]) -> Iterator[PyTree]:
        samples, init = replicates
        (count, _, d), dtype = samples[0].points.shape, samples[0].points.dtype
        shape, pool = (len(samples), d, self.rows), None
        with contextlib.suppress(IndexError):
            pool = _spare_pools.pop()
        if pool is None or (pool.shape, pool.dtype) != (shape, dtype):
            pool = aligned_empty(shape, dtype)
        for columns, sample in zip(pool, samples, strict=True):
            slots = columns[:, : count * self.stride].reshape(d, count, self.stride)
            given = sample.points.transpose(2, 0, 1)
            slots[..., : given.shape[2]], slots[..., given.shape[2] :] = given, given[..., -1:]
        lengths = np.array([sample.points.shape[1] for sample in samples], np.int32)
        weights, counts = (1 / lengths).astype(dtype), -(-lengths // self.width)
        parts: list[PyTree] = [pool, weights, counts, self.width, lengths, np.int32(0)]
        yield PooledTiles(*parts), in_slots(init, self.size)
        if pool.nbytes <= 2 * self.chunk_bytes:
            _spare_pools.append(pool)
