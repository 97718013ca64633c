"""Plots of what `compare`, `compare_many` and `importance_weights` return."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.estimators.weights.importance_weights import Weights
from jaxbreg.plots.axes import PLAIN, legend, name_rows, name_ticks, new_axes, tick_numbers, write
from jaxbreg.tables.compare import Comparison
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.findings.finding import LEVEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SMALLEST_WEIGHT = 1e-3
# These mark the commonest leading columns. The shapes tell them apart without colour.
MARKS = [("C3", "o"), ("C0", "s"), ("C1", "^"), ("C2", "D"), ("C4", "v")]
MOST_NAMES = 50


def plot_columns(comparison: Comparison, *, most: int = 20, ax: "Axes | None" = None) -> "Axes":
    """The `most` farthest columns' distances and intervals. Grey ones are not significant at 5%.

    >>> len(jb.plot_columns(jb.compare(x, y, permutations=19)).patches)
    1
    """
    ax, columns = ax or new_axes(), comparison.columns[:most]
    colours = ["C3" if column.pvalue <= LEVEL else "silver" for column in columns]
    ax.barh(range(len(columns)), [column.l1 for column in columns], 0.6, color=colours)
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
    from jaxbreg.plots.text import font_for, labels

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
    handles, size = [], 6 if step == 1 else 3
    kinds = dict(sorted(kinds.items(), key=lambda kind: kind[0][:2] not in MARKS))
    for (colour, marker, _), places in kinds.items():
        l1, low, high = np.nan_to_num(values[places]).T
        at = np.array(places) / step
        ax.vlines(at, low, high, color=colour, lw=size / 5)
        handles += ax.plot(at, l1, marker, color=colour, ms=size, clip_on=False)
    # The points may be anywhere, so the legend goes beside them.
    names = labels([name for *_, name in kinds])
    font = font_for(names, "small")
    legend = ax.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), prop=font)
    legend.set_title("leading column" if marks else "", font)
    for text in legend.get_texts():
        text.set(**PLAIN)
    name_ticks(ax.xaxis, [str(row.name) for row in rows[::step]])
    ax.set(ylabel="L1 distance, with its 95% interval", xlim=(-0.6, (len(rows) - 1) / step + 0.6))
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
    # The axis reaches a factor of 1.1 either side of 1, so that equal weights have a bin.
    edges = np.geomspace(min(shown.min(), 0.9) / 1.01, max(shown.max(), 1.1) * 1.01, 41)
    handles = [
        ax.stairs(
            np.histogram(values, edges, weights=mass / mass.sum())[0], edges, fill=True, alpha=0.5
        )
        for mass in (np.ones_like(values), values)
    ]
    below = f" ({100 * small.mean():.2g}% are below {SMALLEST_WEIGHT:g})" if small.any() else ""
    ax.margins(y=0.25)  # This leaves room for the legend.
    legend(ax, handles, ["of the rows" + below, "of the weight"])
    ax.title.set_fontsize("medium")
    write(ax.title, ax, f"Effective size {weights.effective_size:,.0f}, from {len(values):,} rows")
    ax.set(xscale="log", xlabel="weight", ylabel="share")
    tick_numbers(ax.xaxis)
    return ax


def plot_balance(weights: Weights, *, most: int = 20, ax: "Axes | None" = None) -> "Axes":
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
