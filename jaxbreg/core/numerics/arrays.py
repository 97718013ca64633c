"""Operations on many rows, in the forms that XLA runs quickly and correctly."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import DTypeLike

from jaxbreg.core.numerics.pytree import select

T = TypeVar("T")

# The most rows that a model sees at once. Under a caller's own `jit` or `grad`, where
# `compiling.SAFE` cannot apply, jax 0.10.2 gets sums of products wrong past 16,384 rows.
MAX_WIDTH = 8192
HALF_WEIGHT = 0.5 + 1e-6  # with room for rounding
INTERPOLATIONS = 16  # the most that a median tries before it turns to bisection


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that are at most `most`."""
    return -(-count // -(-count // most))


def in_blocks(fn: Callable[[Array], T], points: Array) -> T:
    """`fn(points)` for a function from rows to rows, which sees at most `MAX_WIDTH` at a time."""
    count = len(points)
    if count <= MAX_WIDTH:
        return fn(points)
    width = even_share(count, MAX_WIDTH)
    blocks = jnp.pad(points, [(0, -count % width)] + [(0, 0)] * (points.ndim - 1), "edge")
    results = lax.map(fn, blocks.reshape(-1, width, *points.shape[1:]))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:count], results)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty host array on a 64-byte boundary, which JAX can read without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def weighted_median(values: Array, weights: Array, mean: Array, slack: Array) -> Array:
    """The median of each row of `values` (d, n), to within a share `slack` of the weight.

    XLA sorts slowly, so this narrows a bracket around the median instead. Interpolation is quick on
    smooth data. Ties and outliers defeat it, so it gives way to bisection of the floats' bits,
    which takes at most one pass for each bit.
    """
    info = jnp.finfo(values.dtype)
    unsigned = jnp.dtype(f"uint{info.bits}").type
    sign = unsigned(1 << (info.bits - 1))

    def key(value: Array) -> Array:
        """An integer that sorts as the value does."""
        raw = lax.bitcast_convert_type(value, unsigned)
        return jnp.where(raw >= sign, ~raw, raw | sign)

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (low, high), (below_low, below_high), passes = state
        share = jnp.clip((HALF_WEIGHT - below_low) / (below_high - below_low), 0.1, 0.9)
        between, middle = low + share * (high - low), key(low) + ((key(high) - key(low)) >> 1)
        middle = jnp.where(middle >= sign, middle ^ sign, ~middle)
        useful = (passes < INTERPOLATIONS) & (low < between) & (between < high)
        pivot = jnp.where(useful, between, lax.bitcast_convert_type(middle, values.dtype))
        below = (values < pivot[:, None]).astype(weights.dtype) @ weights
        moved = jnp.stack([below <= HALF_WEIGHT, below > HALF_WEIGHT]) & is_wide(state)[None]
        ends, shares = select(moved, (pivot[None], below[None]), state[:2])
        return ends, shares, passes + 1

    def is_wide(state: tuple[Array, Array, Array]) -> Array:
        (low, high), (below_low, below_high), _ = state
        return (below_high - below_low > slack) & (key(high) - key(low) > 1) & (low < high)

    # By Markov's inequality, the median lies within this distance of the mean.
    reach = 2.5 * (jnp.abs(values - mean[:, None]) @ weights)
    ends = jnp.stack(
        [jnp.where(reach < info.max, mean + way * reach, way * jnp.inf) for way in (-1, 1)]
    )
    state = ends, jnp.stack([jnp.zeros_like(mean), jnp.ones_like(mean)]), jnp.zeros((), jnp.int32)
    low = lax.while_loop(lambda state: is_wide(state).any(), narrow, state)[0][0]
    if len(values) > 1:
        return low
    # A single column's median is one of its values: the first in the bracket.
    return jnp.where((values < low[:, None]) | (weights == 0)[None], jnp.inf, values).min(1)
