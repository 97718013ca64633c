"""What all the plots share. matplotlib is optional, so it is imported only by a call."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbreg.extras import require
from jaxbreg.plots.labels import label as label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: For users' own text, which must not be read as mathematics or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MARGIN = 60  # the points of a cell that go to the other axis's ticks and label


def new_axes() -> "Axes":
    return require("matplotlib.pyplot", "Plotting").subplots(layout="constrained")[1]


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    """Put the names at 0, 1, 2 and so on."""
    from jaxbreg.plots.ticks import Names

    axis.set_ticks(range(len(names)), names, **PLAIN)
    axis.set_major_formatter(Names(names, axis.get_major_ticks(1)[0].label1.get_size()))


def name_rows(ax: "Axes", names: Sequence[str]) -> None:
    name_ticks(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.5, -0.5)


def write(place: Any, ax: "Axes", text: str, share: float = 1, note: str = "") -> None:
    """Set an axis's label or the title, on two lines at most, in a share of the axes' length."""
    from jaxbreg.plots.text import cell_size, fitted, font_for

    font = font_for([text, note], place.get_size())
    room = max(share * cell_size(ax)[int(place is ax.yaxis.label)] - MARGIN, MARGIN)
    lines = [fitted([part], font, room, 2)[0] for part in (text, note) if part]
    place.set(text="\n".join(lines), fontfamily=font.get_family(), **PLAIN)


def legend(
    ax: "Axes", handles: Sequence[Any], names: Sequence[str], longest: int = 60, share: float = 1
) -> None:
    """In the emptiest part of a share of the axes, from their left."""
    from jaxbreg.plots.text import cell_size, fitted, font_for

    font = font_for(names, "small")
    room = max(share * (cell_size(ax)[0] - MARGIN) - 40, MARGIN)
    texts = fitted(names, font, room, 2, longest)
    columns = 2 if len(texts) == 2 and max(map(len, texts)) <= 6 else 1  # one row hides less
    box = ax.legend(
        handles,
        texts,
        prop=font,
        ncols=columns,
        handlelength=1.2,
        columnspacing=1,
        bbox_to_anchor=(0, 0, share, 1),
    )
    box.set_in_layout(False)
    for text in box.get_texts():
        text.set(**PLAIN)


def tick_numbers(axis: Any, *, are_dates: bool = False, last: float = np.inf) -> None:
    """Plain numbers or dates, as many as have room, on a linear, log or asinh scale."""
    from jaxbreg.plots import ticks

    choices: ticks.Choices = ticks.dates if are_dates else ticks.linear
    if axis.get_scale() != "linear":
        choices = partial(ticks.logarithmic, least=getattr(axis.get_transform(), "linear_width", 0))
    axis.set_major_locator(locator := ticks.Spaced(choices, last))
    axis.set_major_formatter(locator.label)
    axis.set_minor_formatter("")
    if axis.get_scale() != "log" or last < np.inf:
        axis.set_ticks([], minor=True)
