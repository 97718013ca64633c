"""Samples of any length in buffers of one shape, so that one compilation serves every size."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.batch.summary import Replicates

# Points in a tile: one summary, or enough of the data to hide the cost of a loop's turn.
NARROW, WIDE = 128, 1024
MIN_CAPACITY = 2**21  # points in a buffer

# Memory kept between chunks and calls: faulting in fresh pages costs a fifth of a fit.
_spare: list[np.ndarray] = []


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A one-column sample, from span[0] to span[1] of two flat buffers, read `width` at a time."""

    points: Array
    weights: Array
    span: Array
    width: int

    def expect(self, fn: Callable[[Array], Any], minus: Self | None = None) -> Array:
        """As for any sample, but `fn` may return a list of rows, and must not be differentiated."""
        fn = jax.jit(fn)  # traced once, for its shapes and for the loop
        first, stop = self._tile_range()
        other_first, other_stop = (stop, stop) if minus is None else minus._tile_range()

        # XLA vectorises a running total for each lane, but not a sum fused with its terms.
        def add(index: Array, totals: Any) -> Any:
            own = index < stop
            tile = jnp.where(own, index, index - stop + other_first)
            points, weights = (
                lax.dynamic_index_in_dim(
                    buffer.reshape(-1, self.width), tile, 0, False, allow_negative_indices=False
                )
                for buffer in (self.points, self.weights)
            )
            weights = jnp.where(own, weights, -weights)
            return jax.tree.map(
                lambda total, values: total + jnp.broadcast_to(weights, total.shape) * values,
                totals,
                fn(points[:, None]),
            )

        like = jax.eval_shape(fn, jax.ShapeDtypeStruct((self.width, 1), self.points.dtype))
        end = stop + other_stop - other_first
        totals = lax.fori_loop(first, end, add, jax.tree.map(jnp.zeros_like, like))
        return jnp.asarray(totals).sum(-1)

    def _tile_range(self) -> tuple[Array, Array]:
        return lax.div(self.span[0], np.int32(self.width)), lax.div(
            self.span[1] + (self.width - 1), np.int32(self.width)
        )


def padded_length(length: int) -> int:
    return -(-length // WIDE) * WIDE


def pack(
    blocks: Sequence[tuple[Replicates, np.ndarray | int]],
    points: np.ndarray,
    weights: np.ndarray,
    used: int,
) -> tuple[np.ndarray, int]:
    """Copy (replicates, lengths) pairs into the buffers, after the `used` part.

    Returns their spans, (R, blocks, 2), and how much is now used.
    """
    spans = []
    for block, lengths in blocks:
        count, n = block.points.shape
        stride = padded_length(n)
        into_points, into_weights = (
            buffer[used : used + count * stride].reshape(count, -1) for buffer in (points, weights)
        )
        into_points[:, :n], into_points[:, n:] = block.points, block.points[:, :1]
        into_weights[:, :n] = 1 / n if block.weights is None else block.weights
        into_weights[:, n:] = 0
        first = used + stride * np.arange(count)
        spans.append(np.stack([first, first + lengths], 1))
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
    if len(raw) < size + 64:
        raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64  # JAX reads a buffer in place if it starts on such a boundary
    yield raw[skip : skip + size].view(dtype).reshape(2, capacity)
    if capacity == MIN_CAPACITY:
        _spare.append(raw)
