"""The plot of what `compare_many` returns."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.applications.plots.axes import PLAIN, label, new_axes
from jaxbreg.estimators.compare_many import LEVEL, SampleDistance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For the commonest leading columns. The shapes tell them apart without colour.
MARKS = [("C3", "o"), ("C0", "s"), ("C1", "^"), ("C2", "D"), ("C4", "v")]
LONGEST, FONT_SIZE = 28, 9  # of a label, in characters and points


def plot_many(rows: Sequence[SampleDistance], *, ax: "Axes | None" = None) -> "Axes":
    """Each sample's distance and interval, in order. Grey ones are not significant at 5%.

    The others are marked by their leading column. If the labels would collide, only some show.

    >>> ax = jb.plot_many(jb.compare_many(x[:500], {"same": x[500:], "moved": y[:500]}))
    >>> [tick.get_text() for tick in ax.get_xticklabels()]
    ['same', 'moved']
    """
    ax = ax or new_axes()
    commonest = Counter(row.column for row in rows if row.column).most_common(len(MARKS))
    marks = {column: mark for (column, _), mark in zip(commonest, MARKS, strict=False)}
    kinds: dict[tuple[str, str, str], list[int]] = {}
    for place, row in enumerate(rows):
        if row.column in marks:
            kind = *marks[row.column], label(row.column)
        elif row.pvalue <= LEVEL:
            kind = "k", "P", "other columns" if marks else "no single column"
        else:
            kind = ("silver", "o", "not significant") if row.test else ("grey", "x", "not compared")
        kinds.setdefault(kind, []).append(place)
    values = np.array([(row.l1, *row.interval) for row in rows])
    handles, size = [], 6 if len(rows) <= 60 else 3
    for (colour, marker, _), places in kinds.items():
        l1, low, high = np.nan_to_num(values[places]).T
        ax.vlines(places, low, high, color=colour, lw=size / 5)
        handles += ax.plot(places, l1, marker, color=colour, ms=size, clip_on=False)
    names = [name for *_, name in kinds]
    legend = ax.legend(
        handles, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
    )
    legend.set_title("leading column" * bool(marks), {"size": "small"})
    for text in legend.get_texts():
        text.set(**PLAIN)
    ax.set(ylabel="L1 distance, with its 95% interval", xlim=(-0.6, len(rows) - 0.4))
    ax.set_ylim(bottom=0)
    _name_samples(ax, [str(row.name) for row in rows])
    return ax


def shortened(text: str, longest: int = LONGEST) -> str:
    """Without its middle, for names that differ only at the end."""
    text = " ".join(text.split())
    head = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[:head]}…{text[head + 1 - longest :]}"


def _name_samples(ax: "Axes", names: list[str]) -> None:
    if len(names) > 1 and max(map(len, names)) > LONGEST:  # drop the words that all start with
        shared = len(re.sub(r"[^\s/\\_]*$", "", os.path.commonprefix(names)))
        names = ["…" * bool(shared) + name[shared:] for name in names]
    cut = [label(name, LONGEST) for name in names]
    names = cut if len(set(cut)) == len(names) else list(map(shortened, names))
    # In letters' heights, less what the legend and the longest label will take from the axes.
    room = max(ax.bbox.width * 72 / ax.figure.dpi / FONT_SIZE - 0.7 * LONGEST, 4)
    upright = len(names) * (max(map(len, names)) + 1) > room
    step = math.ceil(1.4 * len(names) / room) if upright else 1
    ax.set_xticks(
        range(0, len(names), step), names[::step], rotation=90 * upright, size=FONT_SIZE, **PLAIN
    )
