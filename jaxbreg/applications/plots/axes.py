"""What all the plots share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxbreg.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: For users' own text, which must not be read as mathematics or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes() -> "Axes":
    return require("matplotlib.pyplot", "Plotting").subplots(layout="constrained")[1]


def label(text: str, longest: int = 28) -> str:
    text = " ".join(text.split())
    return text if len(text) <= longest else text[: longest - 1] + "…"


def name_rows(ax: "Axes", names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), list(map(label, names)), **PLAIN)
    ax.set_ylim(len(names) - 0.5, -0.5)


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[str], longest: int = 28) -> None:
    labels = [label(name, longest) for name in names]
    for text in ax.legend(handles, labels, fontsize="small").get_texts():
        text.set(**PLAIN)


def tick_log_scale(axis: Any) -> None:
    """Plain numbers, where matplotlib would crowd a short range with powers of ten."""
    low, high = axis.get_view_interval()
    locator = require("matplotlib.ticker", "Plotting").LogLocator
    axis.set_major_locator(locator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
