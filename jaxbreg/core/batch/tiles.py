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
    """A one-column sample in two flat buffers, read `width` at a time.

    Its points run from span[0] to span[1], and its weights from span[2].
    """

    points: Array
    weights: Array
    span: Array
    width: int

    def expect(self, fn: Callable[[Array], Any], minus: Self | None = None) -> Array:
        """As for any sample, but `fn` may return a list of rows, and must not be differentiated."""
        fn = jax.jit(fn)  # traced once, for its shapes and for the loop
        count, firsts = self._extent()
        other_count, other_firsts = (0, firsts) if minus is None else minus._extent()

        # XLA vectorises a running total for each lane, but not a sum fused with its terms.
        def add(index: Array, totals: Any) -> Any:
            own = index < count
            points, weights = (
                lax.dynamic_index_in_dim(
                    buffer.reshape(-1, self.width),
                    index + jnp.where(own, first, other - count),
                    keepdims=False,
                    allow_negative_indices=False,
                )
                for buffer, first, other in zip(
                    (self.points, self.weights), firsts, other_firsts, strict=True
                )
            )
            weights = jnp.where(own, weights, -weights)
            return jax.tree.map(
                lambda total, values: total + jnp.broadcast_to(weights, total.shape) * values,
                totals,
                fn(points[:, None]),
            )

        like = jax.eval_shape(fn, jax.ShapeDtypeStruct((self.width, 1), self.points.dtype))
        zeros = jax.tree.map(jnp.zeros_like, like)
        return jnp.asarray(lax.fori_loop(0 * count, count + other_count, add, zeros)).sum(-1)

    def _extent(self) -> tuple[Array, list[Array]]:
        """The number of tiles, and the first tile of the points and of the weights."""
        (start, stop, weights), width = self.span, np.int32(self.width)
        firsts = [lax.div(start, width), lax.div(weights, width)]
        return lax.div(stop - start + (width - 1), width), firsts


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
    if len(raw) < size + 64:
        raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64  # JAX reads a buffer in place if it starts on such a boundary
    yield raw[skip : skip + size].view(dtype).reshape(2, capacity)
    if capacity == MIN_CAPACITY:
        _spare.append(raw)
