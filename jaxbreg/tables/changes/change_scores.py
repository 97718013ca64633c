"""A score for a change at each row of a series."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import identity, matmul, matvec
from jaxbreg.data.inputs import whole_number
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.padded import padded
from jaxbreg.tables.changes.series import checked_series

POSITIONS = 512  # scored by one call
CORRELATED_COLUMNS = 20
NUMBERS_AT_ONCE = 2**18


def change_scores(series: Any, window: int, *, columns: Sequence[str] | None = None) -> np.ndarray:
    """How much the `window` rows before each position differ from the `window` from it on.

    The score estimates ∫ (p − q)² / 2(p + q), from 0 to 1, but runs low if the window is short
    for the columns. It sees changes in level, spread, shape and, for up to 20 columns, correlation.
    Near the ends the windows are cut short and the score is scaled down to match.
    `change_points` picks the changes, and needs no window.

    Args:
        series: shape (n,) or (n, d), or a table, in order of time.
        columns: those of a table to use. Leave out one that holds the time itself.

    Returns:
        Shape (n,). A peak at i says that row i is the first after a change.

    >>> int(jb.change_scores(np.r_[x[:200], 5 + x[200:400]], window=50).argmax())
    200
    """
    points, _ = checked_series(series, columns)
    window = whole_number(window, "window", 2)
    if window > len(points) // 2:
        raise ValueError(f"window is {window}, more than half the series' {len(points)} rows.")
    # The logarithmic tails keep one outlier from hiding a change beside it.
    z = np.arcsinh(Scaling.of(points, np.ones(len(points)))(points) / 3)
    rows, present = np.pad(z, [(window, 0), (0, 0)]), np.arange(len(z) + window) >= window
    span = POSITIONS + 2 * window - 1
    scores = []
    with jax.enable_x64(True):
        for at in range(0, len(z), POSITIONS):
            tile, real = (
                jnp.asarray(padded(a[at : at + span], span)) for a in (rows, 1.0 * present)
            )
            scores.append(_window_scores(tile, real, window))
    return np.concatenate(scores)[: len(z)]


@partial(jit, static_argnums=2)
def _window_scores(series: Array, present: Array, window: int) -> Array:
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
