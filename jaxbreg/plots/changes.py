"""A series, with its segments."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.data.inputs import whole_number
from jaxbreg.data.ranks import standardised_ranks
from jaxbreg.plots.axes import PLAIN, label, name_rows, new_axes, tick_dates
from jaxbreg.tables.changes.change_points import change_points
from jaxbreg.tables.changes.series import Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BAND = 0.1, 0.5, 0.9  # Each segment shows these quantiles.
LANE = 0.85  # A column fills this share of its lane.


def plot_changes(
    series: object,
    changes: Sequence[int] | np.ndarray | None = None,
    *,
    columns: Sequence[str] | None = None,
    most: int = 8,
    ax: "Axes | None" = None,
) -> "Axes":
    """A series with a line at each change, and each segment's median and middle 80%.

    Several columns get a lane each. The time is a table's time column or index, or else the row.

    Args:
        changes: the first row of each new segment. By default, those of `change_points`.
        columns: those of a table to use.
        most: how many columns to draw. Those that differ most between segments are chosen.

    >>> jb.plot_changes(np.r_[x[:200], 5 + x[200:400]]).get_title()
    '1 change'
    """
    read, most = Series.of(series, columns), whole_number(most, "most", 1)
    n = read.columns.shape[1]
    given = change_points(series, columns=columns) if changes is None else changes
    rows = sorted({whole_number(row, "Each change", 1, n - 1) for row in given})
    ax, shown = ax or new_axes(), _most_changed(read.columns, rows, most)
    name, time = read.time or _index(series) or ("row", np.arange(n))
    for lane, column in enumerate(read.columns[shown]):
        low, high = _limits(column)
        if len(read.columns) > 1:
            column = lane - LANE * ((np.clip(column, low, high) - low) / (high - low) - 0.5)
        else:
            ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
        _draw(ax, time, column, rows)
    for row in rows:
        ax.axvline(time[row], color="C3", ls="--", lw=1)
    if len(read.columns) > 1:
        name_rows(ax, [read.names[j] for j in shown])
    else:
        title = getattr(series, "name", None) or read.names[0].replace("column 0", "value")
        ax.set_ylabel(label(str(title)), **PLAIN)
    ax.set_xlabel(label(name), **PLAIN)
    ax.set(xlim=time[[0, -1]], title=f"{len(rows) or 'No'} change{'s' if len(rows) > 1 else ''}")
    if time.dtype.kind == "M":
        tick_dates(ax.xaxis)
    return ax


def _draw(ax: "Axes", time: np.ndarray, column: np.ndarray, changes: list[int]) -> None:
    """Draw a column and its segments' quantiles, or their means if it has only two values."""
    ax.plot(time, column, color="darkgrey", lw=0.6, zorder=1)
    is_binary = len(np.unique(column[~np.isnan(column)])) <= 2
    bands = np.full((len(changes) + 1, len(BAND)), np.nan)
    for band, segment in zip(bands, np.split(column, changes), strict=True):
        if len(present := segment[~np.isnan(segment)]):
            band[:] = present.mean() if is_binary else np.quantile(present, BAND)
    edges = time[np.repeat([0, *changes, -1], 2)[1:-1]]
    low, middle, high = np.repeat(bands, 2, axis=0).T
    ax.fill_between(edges, low, high, color="C0", alpha=0.25, lw=0)
    ax.plot(edges, middle, color="C0")


def _most_changed(columns: np.ndarray, changes: list[int], most: int) -> np.ndarray:
    """The places, in order, of the columns whose ranks and squared ranks vary most by segment."""
    ranks = standardised_ranks(np.nan_to_num(columns.T))
    moments = np.dstack([ranks, ranks**2 - (ranks**2).mean(0)])
    between = sum(
        np.square(moments[start:end].sum(0)).sum(1) / (end - start)
        for start, end in itertools.pairwise([0, *changes, len(ranks)])
    )
    return np.sort(np.argsort(-np.round(between, 6), kind="stable")[:most])


def _limits(column: np.ndarray) -> tuple[float, float]:
    """The range, without the few values that lie far beyond the rest."""
    present = column[~np.isnan(column)]
    least, low, high, most = np.quantile(present if len(present) else 0, [0, 0.01, 0.99, 1])
    if high > low:
        return max(least, low - (high - low)), min(most, high + (high - low))
    return (least, most) if most > least else (least - 1 - abs(least), most + 1 + abs(most))


def _index(series: object) -> tuple[str, np.ndarray] | None:
    """A pandas index, if it is rising times or numbers, and not just the rows'."""
    index = getattr(series, "index", None)
    if index is None or not getattr(index, "is_monotonic_increasing", False) or not index.is_unique:
        return None
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    values = np.asarray(index.tz_localize(None) if hasattr(index, "tz") else index)
    if values.dtype.kind not in "iufM":
        return None
    return str(index.name or ("time" if values.dtype.kind == "M" else "row")), values
