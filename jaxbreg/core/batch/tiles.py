"""Samples of any length in buffers of one shape, so that one compilation serves every size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.batch.summary import Replicates

WIDTH = 128


class Tiles(NamedTuple):
    """A one-column sample: rows span[0] to span[1] of buffers of shape (capacity, WIDTH).

    Its means can be differentiated in forward mode only.
    """

    points: Array
    weights: Array
    span: Array

    def expect(self, fn: Callable[[Array], Array]) -> Array:
        # XLA vectorises a running total for each lane, but not a sum fused with its terms.
        def add(index: Array, totals: Array) -> Array:
            points, weights = (
                lax.dynamic_index_in_dim(buffer, index, 0, False, allow_negative_indices=False)
                for buffer in (self.points, self.weights)
            )
            return totals + fn(points[:, None]) * jnp.broadcast_to(weights, totals.shape)

        like = jax.eval_shape(fn, jax.ShapeDtypeStruct((WIDTH, 1), self.points.dtype))
        return lax.fori_loop(self.span[0], self.span[1], add, jnp.zeros_like(like)).sum(-1)


def tile_count(length: int) -> int:
    return -(-length // WIDTH)


def pack(
    blocks: Sequence[tuple[Replicates, np.ndarray | int]], capacity: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Buffers of points and weights for (replicates, lengths) pairs, and spans (R, blocks, 2)."""
    points, weights = _aligned_buffer(capacity, dtype), _aligned_buffer(capacity, dtype)
    spans, used = [], 0
    for block, lengths in blocks:
        count, n = block.points.shape
        stride = tile_count(n)
        into_points, into_weights = (
            buffer[used : used + count * stride].reshape(count, -1) for buffer in (points, weights)
        )
        into_points[:, :n], into_points[:, n:] = block.points, block.points[:, :1]
        into_weights[:, :n] = 1 / n if block.weights is None else block.weights
        into_weights[:, n:] = 0
        first = used + stride * np.arange(count)
        spans.append(np.stack([first, first - (-lengths // WIDTH)], 1))
        used += count * stride
    return points, weights, np.stack(spans, 1).astype(np.int32)


def _aligned_buffer(capacity: int, dtype: np.dtype) -> np.ndarray:
    """JAX reads a buffer in place if it starts on a 64-byte boundary."""
    size = capacity * WIDTH * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(capacity, WIDTH)
