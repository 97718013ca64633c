"""What all the plots share. matplotlib is optional, so only a call imports it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbreg.atomic import replacing
from jaxbreg.extras import require
from jaxbreg.tables.histograms import HistogramBins

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import XAxis, YAxis
    from matplotlib.figure import Figure
    from matplotlib.text import Text
    from matplotlib.ticker import Formatter, Locator


#: Users' own text must not be read as mathematics or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MARGIN = 60  # The other axis's ticks and label take so many points of a cell.
LEGEND_KEY = 40  # A legend's handle and padding take so many points.
LEGEND_ROOM = 0.25  # Filled axes gain this share of their height, to leave room for a legend.
SUFFIXED = 1e4, 1e15  # Between these sizes, ticks are written as 10k, 1M and so on.


def new_axes() -> "Axes":
    return require("matplotlib.pyplot", "Plotting").subplots(layout="constrained")[1]


def save_figure(figure: "Figure", path: Path) -> None:
    """Write the figure whole or not at all, in the format that the path's suffix names."""
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def name_ticks(axis: "XAxis | YAxis", names: Sequence[str]) -> None:
    """Put the names at 0, 1, 2 and so on."""
    from jaxbreg.plots.text import NameFormatter

    axis.set_ticks(range(len(names)), names, **PLAIN)
    axis.set_major_formatter(NameFormatter(axis, names))


def name_rows(ax: "Axes", names: Sequence[str]) -> None:
    name_ticks(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.5, -0.5)


def write(place: "Text", ax: "Axes", text: str, share: float = 1, note: str = "") -> None:
    """Set an axis's label or the title, on two lines at most, in a share of the axes' length."""
    from jaxbreg.plots.text import cell_size, fitted, font_for

    font = font_for([text, note], place.get_fontsize())
    room = max(share * cell_size(ax)[int(place is ax.yaxis.label)] - MARGIN, MARGIN)
    lines = [fitted([part], font, room, 2)[0] for part in (text, note) if part]
    place.set(text="\n".join(lines), fontfamily=font.get_family(), **PLAIN)


def legend(
    ax: "Axes", handles: Sequence["Artist | tuple[Artist, ...]"], names: Sequence[str]
) -> None:
    """Add a legend in the emptiest part of the axes."""
    from jaxbreg.plots.text import cell_size, fitted, font_for

    font = font_for(names, "small")
    share = ax.get_position().width / ax.get_position(original=True).width
    room = max(share * (cell_size(ax)[0] - MARGIN) - LEGEND_KEY, MARGIN)
    box = ax.legend(handles, fitted(names, font, room, 2), prop=font, handlelength=1)
    box.set_in_layout(False)
    for text in box.get_texts():
        text.set(**PLAIN)


def tick_numbers(axis: "XAxis | YAxis") -> None:
    """Choose among matplotlib's ticks for short labels, once the axis has its scale and limits."""
    from matplotlib import ticker

    ends, suffixed = np.array(axis.get_view_interval()), ticker.EngFormatter(sep="")
    bins = HistogramBins(axis.get_scale(), getattr(axis.get_transform(), "linear_width", 1))

    def short(value: float, _: int) -> str:
        is_large = SUFFIXED[0] <= abs(value) < SUFFIXED[1]
        return suffixed(value) if is_large else suffixed.fix_minus(f"{value:g}")

    axis.set_minor_formatter(ticker.NullFormatter())
    if bins.scale == "asinh":
        axis.set_minor_locator(ticker.NullLocator())
    if bins.scale != "linear" and (decades := np.ptp(bins.places(ends))) > 0.5:
        # matplotlib reckons with shorter labels than 1e−06 or −100k.
        spacing = decades / max(axis.get_tick_space() - 2, 3)
        _set_ticks(axis, _powers(bins, ends, spacing), ticker.FuncFormatter(short))
        return
    # Steps of 2.5, or more digits, would make the labels too long for their room.
    locator, plain = ticker.MaxNLocator("auto", steps=[1, 2, 5, 10]), ticker.ScalarFormatter()
    plain.set_powerlimits((-3, 4))
    is_large = SUFFIXED[0] <= np.abs(ends).max() < min(SUFFIXED[1], 20 * np.ptp(ends))
    _set_ticks(axis, locator, suffixed if is_large else plain)


def _powers(bins: HistogramBins, ends: np.ndarray, spacing: float) -> "Locator":
    """Round ticks on a log or asinh scale, which are about `spacing` decades apart or more."""
    from matplotlib import ticker

    base, factor = 10.0 ** np.array([math.ceil(spacing), spacing])
    subs = (1, 2, 5) if factor < 2 else (1, 3) if factor < 3 else (1,)
    if bins.scale == "log":
        return ticker.LogLocator(base, subs, numticks=ticker.Locator.MAXTICKS)
    locator = ticker.SymmetricalLogLocator(subs=subs, linthresh=bins.linear_width, base=base)
    ticks = np.array(locator.tick_values(*ends))
    return ticker.FixedLocator([0, *ticks[np.abs(bins.places(ticks)) > 0.75 * spacing]])


def tick_dates(axis: "XAxis") -> None:
    from matplotlib import dates

    # With under 6 ticks, the locator has no interval for some spans.
    locator = dates.AutoDateLocator(minticks=2, maxticks=max(axis.get_tick_space(), 6))
    _set_ticks(axis, locator, dates.ConciseDateFormatter(locator))


def _set_ticks(axis: "XAxis | YAxis", locator: "Locator", formatter: "Formatter") -> None:
    axis.set(major_locator=locator, major_formatter=formatter)
    formatter.format_ticks(list(locator()))
    if formatter.get_offset() and axis is axis.axes.xaxis:  # matplotlib writes it over the label.
        axis.labelpad += axis.get_offset_text().get_fontproperties().get_size_in_points() + 2
