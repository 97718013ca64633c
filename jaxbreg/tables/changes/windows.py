"""The distance between the windows on either side of each position in a series."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import identity, matmul, matvec

CORRELATED_COLUMNS = 20
NUMBERS_AT_ONCE = 2**18


@partial(jit, static_argnums=2)
def window_scores(series: Array, present: Array, window: int) -> Array:
    """For rows (k + 2 window − 1, d), of which some are padding, the k scores in the middle."""

    def at(start: Array) -> Array:
        points, real = (
            lax.dynamic_slice_in_dim(part, start, 2 * window) for part in (series, present)
        )
        before = jnp.arange(2 * window) < window
        return _score(points, jnp.where(before, real, 0), jnp.where(before, 0, real))

    width = max(jax.eval_shape(_features, series).shape[1], 1)
    count = len(series) - 2 * window + 1
    group = 1 << max(NUMBERS_AT_ONCE // (width * max(2 * window, width)), 1).bit_length()
    return lax.map(at, jnp.arange(count), batch_size=min(group, count))


def _score(points: Array, in_x: Array, in_y: Array) -> Array:
    """∫ (p − q)² / 2(p + q), from 0 to 1, less what noise alone would give.

    The least-squares score has a closed form for (p − q) / (p + q), which is the relative ratio
    2p / (p + q) less 1.
    """
    n, m = in_x.sum(), in_y.sum()
    p, q = in_x / jnp.maximum(n, 1), in_y / jnp.maximum(m, 1)
    mixture, size = (p + q) / 2, 4 * n * m / (n + m + 1e-9)
    points -= points[len(points) // 2][None]  # so that a constant column is exactly 0
    centred = points - matvec(points.T, mixture)[None]
    spread = jnp.sqrt(matvec(centred.T**2, mixture))
    features = _features(centred / jnp.where(spread > 0, spread, 1)[None])
    features -= matvec(features.T, mixture)[None]
    gram, gap = matmul(features.T * mixture[None], features), matvec(features.T, p - q) / 2
    ridge = (0.02 + len(gram) / (size + 1e-9)) * identity(gram)
    solved = jax.scipy.linalg.solve(gram + ridge, jnp.column_stack([gap, gram]), assume_a="pos")
    gain = ((gap + matvec(ridge, solved[:, 0])) * solved[:, 0]).sum()
    # Near an end one window is short. Weighing by size keeps its noise from posing as a change.
    return jnp.maximum(gain * size - jnp.trace(solved[:, 1:]), 0) / len(points)


def _features(z: Array) -> Array:
    """Each column, two waves in it, and the products of pairs, all bounded."""
    d = z.shape[1]
    bounded = z * lax.rsqrt(1 + z * z / 9)
    left, right = np.triu_indices(d) if d <= CORRELATED_COLUMNS else 2 * (np.arange(d),)
    return jnp.hstack(
        [bounded, bounded[:, left] * bounded[:, right], jnp.sin(2 * z), jnp.cos(2 * z)]
    )
