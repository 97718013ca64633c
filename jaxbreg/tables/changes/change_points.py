"""Where a series changes."""

import math
import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.data.inputs import whole_number
from jaxbreg.tables.changes.cleaning import filled, rescaled, sharpened, usual, without_outliers
from jaxbreg.tables.changes.levels import plain_steps
from jaxbreg.tables.changes.memory import TINY, whitened
from jaxbreg.tables.changes.seasons import season
from jaxbreg.tables.changes.series import Series
from jaxbreg.tables.changes.shifts import shift_changes
from jaxbreg.tables.changes.trends import trend_changes

JITTER, LEAST_JITTER = 0.15, 1e-6  # of a usual step, and of a column's range
TREND_SHARE = 2 / 3  # of the level. The ranks get the rest, since either search may raise an alarm.
STEEPEST = 0.7  # A steeper AR(1) slope counts as 1, or a random walk could pass for small steps.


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
    clean = (filled(without_outliers(column, shortest)) for column in columns)
    seasons = np.array([season(column, shortest, threshold) for column in clean])
    least = LEAST_JITTER * (np.nanmax(columns, 1) - np.nanmin(columns, 1))
    columns -= seasons
    steps, drifting = plain_steps(columns, shortest, threshold)
    stretches = [steps]
    if drifting.any():
        columns, stretches = _without_drift(columns, drifting, shortest, threshold)
        threshold -= math.log(1 - TREND_SHARE)
    # Ranks would magnify the small errors of a fit to tied values, so a fixed jitter hides those.
    jitter = np.random.default_rng(0).normal(size=columns.shape[1])
    for j in np.flatnonzero(drifting | seasons.any(1)):
        columns[j] += (JITTER * usual(np.diff(filled(columns[j]))) + least[j]) * np.roll(jitter, j)
    found = (shift_changes(columns, ends, shortest, threshold) for ends in stretches)
    return [row for ends in found for row in ends[1:]][:-1]


def _without_drift(
    columns: np.ndarray, drifting: np.ndarray, shortest: int, threshold: float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The columns as independent rows, and the ends known so far in each separate stretch."""
    clean = [without_outliers(column, shortest) for column in columns[drifting]]
    values, sharp = np.array([*map(filled, clean)]), np.array([*map(sharpened, clean)])
    ends, shocks = trend_changes(sharp, shortest, threshold - math.log(TREND_SHARE))
    # That search takes many small steps for a wandering level. They are plain after an AR(1)
    # filter whose slope comes from differences, which steps hardly touch (Chakar and others, 2017).
    slopes = (values[:, 2:] - values[:, :-2]).var(1) / (np.diff(values).var(1) + TINY) - 1
    slopes, filtered = np.where(slopes > STEEPEST, 1, slopes.clip(0)), columns.copy()
    filtered[drifting] -= slopes[:, None] * np.c_[values[:, 0], values[:, :-1]]
    steps, still_drifting = plain_steps(filtered, shortest, threshold)
    if len(steps) > len(ends) + 2 and not still_drifting.any():
        # Differences hide a column's jumps, so the changes that were found with them stay.
        kept = pairwise(ends if slopes.max() == 1 else ends[[0, -1]])
        inner = [(a, steps[(steps >= a + shortest) & (steps <= b - shortest)], b) for a, b in kept]
        return filtered, [*map(np.hstack, inner)]
    # The outliers stay, since they may be a change of spread or shape.
    columns[drifting] += np.array([*map(whitened, shocks)]) - values
    return columns, [*map(np.array, pairwise(ends))]
