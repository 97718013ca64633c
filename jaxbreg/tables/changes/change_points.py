"""Where a series changes."""

import math
import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.data.inputs import whole_number
from jaxbreg.tables.changes.drift import lagged, plain_steps, whitened, without_levels
from jaxbreg.tables.changes.seasons import season
from jaxbreg.tables.changes.series import (
    Series,
    filled,
    rescaled,
    sharpened,
    usual,
    without_outliers,
)
from jaxbreg.tables.changes.shifts import shift_changes
from jaxbreg.tables.changes.trends import trend_changes

JITTER, LEAST_JITTER = 0.15, 1e-6  # of a usual step, and of a column's range
TREND_SHARE = 2 / 3  # of the level. The ranks get the rest, since either search may raise an alarm.


def change_points(
    series: Any, *, level: float = 0.05, min_size: int = 5, columns: Sequence[str] | None = None
) -> np.ndarray:
    """The rows at which the distribution of a series changes, however many there are.

    Each segment has a level or a trend, under a season and autoregressive noise, and a penalised
    likelihood chooses the segments. Ranks show the changes in spread, shape, categories and the
    dependence between columns. A series that only grows, cycles or wanders has no changes.

    Args:
        series: shape (n,) or (n, d), or a table, in order of time.
        level: about the most that a series with no change risks getting one. Lower finds fewer.
        min_size: the fewest rows in a segment.
        columns: those of a table to use. By default, all but identifiers and those that count
            time: dates, columns named like `year` or `month`, and counters.

    Returns:
        Integers, shape (k,): the first row of each new segment, ascending and counting from 0.

    >>> jb.change_points(np.r_[x[:200], 5 + x[200:400], x[400:500]]).tolist()
    [200, 400]
    """
    if not (isinstance(level, numbers.Real) and 0 < float(level) <= 0.5):
        raise ValueError(f"level must be a probability above 0 and at most 0.5, not {level!r}.")
    shortest = whole_number(min_size, "min_size", 2)
    varying = Series.of(series, columns).varying(shortest)
    if not len(varying) or varying.shape[1] < 2 * shortest:
        return np.empty(0, int)
    with one_blas_thread():
        return np.array(_changes(varying, shortest, -math.log(level)), int)


def _changes(columns: np.ndarray, shortest: int, threshold: float) -> list[int]:
    """Take out the seasons, then any trends and memory, and search the ranks of what is left."""
    columns = np.array([rescaled(column) for column in columns])
    least = LEAST_JITTER * (np.nanmax(columns, 1) - np.nanmin(columns, 1))
    clean = np.array([without_outliers(column, shortest) for column in columns])
    values = np.array([*map(filled, clean)])
    steps, slopes, drifting = plain_steps(columns, values, shortest, threshold)
    # Where steps are plain already, a season must lie in what they leave.
    left = (
        v if drifts else without_levels(v, steps)
        for v, drifts in zip(values, drifting, strict=True)
    )
    seasons = np.array([season(column, shortest, threshold) for column in left])
    if seasons.any():
        columns -= seasons
        clean = np.array([without_outliers(column, shortest) for column in columns])
        values = np.array([*map(filled, clean)])
        steps, slopes, drifting = plain_steps(columns, values, shortest, threshold)
    columns -= lagged(values, slopes)
    ends = steps[[0, -1]]
    if drifting.any():
        sharp = np.array([*map(sharpened, clean[drifting])])
        ends, shocks = trend_changes(sharp, shortest, threshold - math.log(TREND_SHARE))
        # The outliers stay, since they may be a change of spread or shape.
        columns[drifting] += np.array([*map(whitened, shocks)]) - values[drifting]
        threshold -= math.log(1 - TREND_SHARE)
    # Ranks would magnify the small errors of a fit to tied values, so a fixed jitter hides those.
    jitter = np.random.default_rng(0).normal(size=columns.shape[1])
    for j in np.flatnonzero(drifting | seasons.any(1) | (slopes > 0)):
        columns[j] += (JITTER * usual(np.diff(filled(columns[j]))) + least[j]) * np.roll(jitter, j)
    found = []
    for start, end in pairwise(ends):
        inner = steps[(steps >= start + shortest) & (steps <= end - shortest)]
        found += [*shift_changes(columns, np.r_[start, inner, end], shortest, threshold)[1:]]
    return found[:-1]
