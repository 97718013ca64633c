"""Plots of what `compare`, `compare_many`, `importance_weights` and `change_points` return."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.data.inputs import whole_number
from jaxbreg.data.ranks import standardised_ranks
from jaxbreg.estimators.weights.importance_weights import Weights
from jaxbreg.plots.axes import (
    LEGEND_ROOM,
    MARGIN,
    PLAIN,
    legend,
    name_rows,
    name_ticks,
    new_axes,
    tick_dates,
    tick_numbers,
    write,
)
from jaxbreg.tables.changes.change_points import change_points
from jaxbreg.tables.changes.series import Series
from jaxbreg.tables.compare import Comparison
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.findings.finding import LEVEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SMALLEST_WEIGHT, WEIGHT_BINS = 1e-3, 40
# These mark the commonest leading columns. The shapes tell them apart without colour.
MARKS = [("C3", "o"), ("C0", "s"), ("C1", "^"), ("C2", "D"), ("C4", "v")]
MOST_COLUMNS, MOST_NAMES = 20, 50
BAND = 0.1, 0.5, 0.9  # Each segment shows these quantiles.
LANE = 0.85  # A column fills this share of its lane.


def plot_columns(
    comparison: Comparison, *, most: int = MOST_COLUMNS, ax: "Axes | None" = None
) -> "Axes":
    """The `most` farthest columns' distances and intervals. Grey ones are not significant at 5%.

    >>> len(jb.plot_columns(jb.compare(x, y, permutations=19)).patches)
    1
    """
    ax, columns = ax or new_axes(), comparison.columns[:most]
    colours = ["C3" if column.pvalue <= LEVEL else "silver" for column in columns]
    ax.barh(range(len(columns)), [column.l1 for column in columns], color=colours)
    ax.hlines(range(len(columns)), *np.transpose([c.interval for c in columns]), color="k", lw=1)
    return _by_column(ax, [column.name for column in columns], "L1 distance, with its 95% interval")


def plot_many(rows: Sequence[SampleDistance], *, ax: "Axes | None" = None) -> "Axes":
    """Each sample's distance and interval, in order. Grey ones are not significant at 5%.

    The others are marked by their leading column. If the labels would collide, only some show.

    >>> ax = jb.plot_many(jb.compare_many(x, {"same": x[::-1], "moved": y}))
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['column 0', 'not significant']
    """
    ax = ax or new_axes()
    from jaxbreg.plots.text import cell_size, fitted, font_for

    commonest = Counter(row.column for row in rows if row.column).most_common(len(MARKS))
    marks = {column: mark for (column, _), mark in zip(commonest, MARKS, strict=False)}
    kinds: dict[tuple[str, str, str], list[int]] = {}
    for place, row in enumerate(rows):
        if row.column in marks:
            kind = *marks[row.column], row.column
        elif row.pvalue <= LEVEL:
            kind = "k", "P", "another, or none" if marks else "no single column"
        else:
            kind = ("silver", "o", "not significant") if row.test else ("grey", "x", "not compared")
        kinds.setdefault(kind, []).append(place)
    values = np.array([(row.l1, *row.interval) for row in rows])
    # Names go at whole numbers, and the samples without one between them.
    step = math.ceil(len(rows) / MOST_NAMES)
    handles, size = [], None if step == 1 else 3
    kinds = dict(sorted(kinds.items(), key=lambda kind: kind[0][:2] not in MARKS))
    for (colour, marker, _), places in kinds.items():
        l1, low, high = np.nan_to_num(values[places]).T
        at = np.array(places) / step
        ax.vlines(at, low, high, color=colour, lw=1)
        handles += ax.plot(at, l1, marker, color=colour, ms=size, clip_on=False)
    # The points may be anywhere, so the legend goes beside them.
    font = font_for(names := [name for *_, name in kinds], "small")
    names = fitted(names, font, max(cell_size(ax)[0] / 4, 2 * MARGIN), 2)
    legend = ax.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), prop=font)
    legend.set_title("leading column" if marks else "", font)
    for text in legend.get_texts():
        text.set(**PLAIN)
    name_ticks(ax.xaxis, [str(row.name) for row in rows[::step]])
    ax.set(ylabel="L1 distance, with its 95% interval", xlim=(-0.5, (len(rows) - 1) / step + 0.5))
    ax.set_ylim(bottom=0)
    return ax


def plot_weights(weights: Weights, *, ax: "Axes | None" = None) -> "Axes":
    """The share of the rows, and of the weight, at each size of weight.

    >>> jb.plot_weights(jb.importance_weights(source=x, target=y)).get_xscale()
    'log'
    """
    ax, values = ax or new_axes(), weights.weights
    small = values < SMALLEST_WEIGHT
    shown = values[~small]
    # The axis reaches a factor of 2 either side of 1, so that equal weights have a bin.
    edges = np.geomspace(min(shown.min(), 0.5), max(shown.max(), 2), WEIGHT_BINS + 1)
    handles = [
        ax.stairs(
            np.histogram(values, edges, weights=mass / mass.sum())[0], edges, fill=True, alpha=0.5
        )
        for mass in (np.ones_like(values), values)
    ]
    below = f" ({small.sum():,} are below {SMALLEST_WEIGHT:g})" if small.any() else ""
    ax.margins(y=LEGEND_ROOM)
    legend(ax, handles, ["of the rows" + below, "of the weight"])
    ax.title.set_fontsize("medium")
    write(ax.title, ax, f"Effective size {weights.effective_size:,.0f}, from {len(values):,} rows")
    ax.set(xscale="log", xlabel="weight", ylabel="share")
    tick_numbers(ax.xaxis)
    return ax


def plot_balance(weights: Weights, *, most: int = MOST_COLUMNS, ax: "Axes | None" = None) -> "Axes":
    """The `most` unbalanced columns' standardised mean differences, before and after weighting.

    >>> jb.plot_balance(jb.importance_weights(source=x, target=y)).get_xlabel()
    'standardised mean difference'
    """
    ax, names = ax or new_axes(), list(weights.balance)[:most]
    before, after = np.transpose([weights.balance[name] for name in names])
    rows = range(len(names))
    ax.hlines(rows, before, after, color="silver", zorder=0)
    dots = ax.plot(before, rows, "o", color="grey", mfc="white") + ax.plot(
        after, rows, "o", clip_on=False
    )
    ax.axvline(0.1, color="grey", ls=":")  # This is the usual limit for good balance.
    legend(ax, dots, ["before", "after"])
    return _by_column(ax, names, "standardised mean difference")


def _by_column(ax: "Axes", names: list[str], measure: str) -> "Axes":
    name_rows(ax, names)
    write(ax.xaxis.label, ax, measure, share=0.8)
    ax.set_xlim(0, None)
    tick_numbers(ax.xaxis)
    return ax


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
            margin = ax.get_ymargin() * (high - low)
            ax.set_ylim(low - margin, high + margin)
        _draw_segments(ax, time, column, rows)
    for row in rows:
        ax.axvline(time[row], color="C3", ls="--", lw=1)
    if len(read.columns) > 1:
        name_rows(ax, [read.names[j] for j in shown])
    else:
        title = getattr(series, "name", None) or read.names[0].replace("column 0", "value")
        write(ax.yaxis.label, ax, str(title))
    write(ax.xaxis.label, ax, name)
    ax.set(xlim=time[[0, -1]], title=f"{len(rows) or 'No'} change{'s' if len(rows) > 1 else ''}")
    if time.dtype.kind == "M":
        tick_dates(ax.xaxis)
    return ax


def _draw_segments(ax: "Axes", time: np.ndarray, column: np.ndarray, changes: list[int]) -> None:
    """Draw a column and its segments' quantiles, or their means if it has only two values."""
    ax.plot(time, column, color="darkgrey", lw=0.5, zorder=1)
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
