"""A column on the scale that suits it, and without its gaps, outliers and slow steps."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbreg.tables.changes.memory import TINY

USUAL, FAR = 0.9, 2.0  # A size is far if it is over twice the 90% quantile of such sizes.
SUDDEN = 4.0  # upper quartiles of the moves over as many rows, or 4.6 normal deviations
LOG_PRICE = 3.0  # nats
LASTING = 5  # rows. A shorter excursion is an outlier, unless segments may be that short.


def usual(sizes: np.ndarray) -> float:
    """A unit that a few outliers or changes do not move."""
    return float(np.quantile(np.abs(sizes), USUAL))


def clipped(values: np.ndarray) -> np.ndarray:
    """With the far ones drawn in, and a mean of 0."""
    values = values - np.median(values)
    values = np.clip(values, *FAR * usual(values) * np.array([-1, 1]))
    return values - values.mean()


def rescaled(column: np.ndarray) -> np.ndarray:
    """Its logarithm, if Box and Cox's likelihood of Laplace steps prefers that, in a safe unit."""
    column = column / np.nanmax(np.abs(column))
    if (present := column[~np.isnan(column)]).min() <= 0:
        return column
    steps = np.diff([present, logs := np.log(present)])
    plain, relative = np.abs(steps - np.median(steps, 1, keepdims=True)).mean(1)
    is_relative = relative * np.exp(logs.mean() + LOG_PRICE / len(logs)) < plain
    return np.log(column) if is_relative else column


def filled(column: np.ndarray) -> np.ndarray:
    """A gap lies between the median and its neighbours, nearer to those the more rows are alike."""
    if not (missing := np.isnan(column)).any():
        return column
    rows, centred = np.arange(len(column)), column - (middle := np.nanmedian(column))
    pairs = np.array([centred[:-1], centred[1:]])[:, ~missing[:-1] & ~missing[1:]]
    likeness = max(2 * pairs[0] @ pairs[1] / (np.square(pairs).sum() + TINY), 0)
    between = np.interp(rows, rows[~missing], centred[~missing])
    return np.where(missing, middle + likeness * between, column)


def without_outliers(column: np.ndarray, shortest: int) -> np.ndarray:
    """Hampel's filter: NaN for the cells far from the running median, which keeps every step."""
    values, reach = filled(column), min(shortest, LASTING) - 1
    around = sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
    is_far = np.abs(values - np.sort(around)[:, reach]) > FAR * usual(np.diff(values))
    return column if (is_far | np.isnan(column)).all() else np.where(is_far, np.nan, column)


def sharpened(column: np.ndarray) -> np.ndarray:
    """A far move that takes a few rows is made at once, at its largest step."""
    values, column = filled(column), column.copy()
    sizes = np.abs(steps := np.diff(values))
    edges = np.flatnonzero(np.diff(np.sign(steps) * (sizes > usual(steps)), prepend=0, append=0))
    for rows in set(np.diff(edges)) & set(range(2, LASTING + 1)):
        moves = values[rows:] - values[:-rows]
        moves, starts = np.abs(moves - np.median(moves)), edges[:-1][np.diff(edges) == rows]
        for start in starts[moves[starts] > SUDDEN * np.quantile(moves, 0.75)]:
            row, end = start + 1 + sizes[start : start + rows].argmax(), start + rows
            column[start + 1 : row], column[row:end] = values[start], values[end]
    return column
