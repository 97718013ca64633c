"""A score for a change at each row of a series."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbreg.data.inputs import whole_number
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.padded import padded
from jaxbreg.tables.changes.series import checked_series
from jaxbreg.tables.changes.windows import window_scores

POSITIONS = 512  # scored by one call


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
            scores.append(window_scores(tile, real, window))
    return np.concatenate(scores)[: len(z)]
