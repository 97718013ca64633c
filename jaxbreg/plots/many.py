"""The plot of what `compare_many` returns."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.plots.axes import PLAIN, name_ticks, new_axes
from jaxbreg.plots.labels import labels
from jaxbreg.tables.compare_many import LEVEL, SampleDistance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For the commonest leading columns. The shapes tell them apart without colour.
MARKS = [("C3", "o"), ("C0", "s"), ("C1", "^"), ("C2", "D"), ("C4", "v")]
MOST_NAMES = 50


def plot_many(rows: Sequence[SampleDistance], *, ax: "Axes | None" = None) -> "Axes":
    """Each sample's distance and interval, in order. Grey ones are not significant at 5%.

    The others are marked by their leading column. If the labels would collide, only some show.

    >>> ax = jb.plot_many(jb.compare_many(x, {"same": x[::-1], "moved": y}))
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['column 0', 'not significant']
    """
    ax = ax or new_axes()
    from jaxbreg.plots.text import font_for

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
    legend.set_title("leading column" * bool(marks), font)
    for text in legend.get_texts():
        text.set(**PLAIN)
    name_ticks(ax.xaxis, [str(row.name) for row in rows[::step]])
    ax.set(ylabel="L1 distance, with its 95% interval", xlim=(-0.6, (len(rows) - 1) / step + 0.6))
    ax.set_ylim(bottom=0)
    return ax
