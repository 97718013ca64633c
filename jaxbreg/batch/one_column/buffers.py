"""Samples of any length in buffers of one shape, so that one compilation serves every size."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxbreg.batch.one_column.summary import Replicates
from jaxbreg.core.numerics.arrays import aligned_empty
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.tiles import Tiles

# Points in a tile: one summary, or enough of the data to hide the cost of a loop's turn.
NARROW, WIDE = 128, 1024
MIN_CAPACITY = 2**21  # points in a buffer

# Memory kept between chunks and calls: faulting in fresh pages costs a fifth of a fit.
_spare: list[np.ndarray] = []


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Spans(Tiles):
    """One-column samples within two flat buffers, `points` and `weights`.

    A sample's row of `counts` has the start and stop of its points, and the start of its weights.
    """

    counts: Array

    def __len__(self) -> int:
        return len(self.counts)

    def count(self, sample: Any) -> Array:
        start, stop, _ = self.counts[sample]
        return lax.div(stop - start + (self.width - 1), np.int32(self.width))

    def tile(self, sample: Any, index: Any) -> tuple[Array, Array]:
        first_point, _, first_weight = self.counts[sample].astype(index.dtype)
        points, weights = (
            lax.dynamic_slice(buffer, [first + index * self.width], [self.width])
            for buffer, first in ((self.points, first_point), (self.weights, first_weight))
        )
        return points[:, None], weights


def padded_length(length: int) -> int:
    return -(-length // WIDE) * WIDE


def pack(
    blocks: Sequence[tuple[Replicates, np.ndarray | int]],
    points: np.ndarray,
    weights: np.ndarray,
    used: int,
) -> tuple[np.ndarray, int]:
    """Copy (replicates, lengths) pairs into the buffers, after the `used` part.

    Returns their spans, (R, blocks, 3), and how much is now used.
    """
    spans = []
    for block, lengths in blocks:
        count, n = block.points.shape
        stride = padded_length(n)
        into_points, into_weights = (
            buffer[used : used + count * stride].reshape(count, -1) for buffer in (points, weights)
        )
        into_points[:, :n], into_points[:, n:] = block.points, block.points[:, :1]
        first = used + stride * np.arange(count)
        if block.weights is None:  # one row serves them all, and stays in the cache
            into_weights[0, :n], into_weights[0, n:] = 1 / n, 0
        else:
            into_weights[:, :n], into_weights[:, n:] = block.weights, 0
        weights_first = np.full(count, used) if block.weights is None else first
        spans.append(np.stack([first, first + lengths, weights_first], 1))
        used += count * stride
    return np.stack(spans, 1).astype(np.int32), used


@contextlib.contextmanager
def buffers(capacity: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Room for points and weights, (2, capacity). Nothing may read it after the block ends."""
    size = 2 * capacity * dtype.itemsize
    try:
        raw = _spare.pop()
    except IndexError:
        raw = np.empty(0, np.uint8)
    if len(raw) < size:
        raw = aligned_empty((size,), np.uint8)
    yield raw[:size].view(dtype).reshape(2, capacity)
    if capacity == MIN_CAPACITY:
        _spare.append(raw)
