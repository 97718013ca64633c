"""Users' text, fitted to its room in a figure. Lengths are in points."""

import functools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Formatter

from jaxbreg.tables.findings.finding import shortened

LINE_HEIGHT = 1.3  # in font sizes
LONGEST, MOST_LINES = 100, 3
SMALLEST_FONT = 6
DEPTH = 0.4  # Names at right angles to an axis may take this share of the axes' cell.


def font_for(texts: Sequence[str], size: float | str) -> FontProperties:
    """The usual font, followed by any installed ones that have the characters it lacks."""
    families, usual = list(rcParams["font.family"]), font_manager.findfont(FontProperties())
    lacking = set(map(ord, "".join("".join(texts).split()))) - _characters(usual)
    for entry in font_manager.fontManager.ttflist if lacking else ():
        supplied = lacking & _characters(entry.fname)
        if supplied and entry.name not in families and "Last Resort" not in entry.name:
            families.append(entry.name)
            lacking -= supplied
    return FontProperties(family=families, size=size)


@functools.lru_cache
def _characters(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except (OSError, RuntimeError):  # The font is of bitmaps, or is no longer installed.
        return frozenset()


def labels(names: Sequence[str], longest: int) -> list[str]:
    """A different label for each name. Numbers tell apart those that no shortening can."""
    short = _distinct([" ".join(name.split()) for name in names], longest)
    counts = Counter(short)
    alike = [i for i, text in enumerate(short) if counts[text] > 1]
    for number, i in enumerate(alike, 1):
        short[i] = f"{shortened(short[i], max(longest - 3, 1))} #{number}"
    return short


def wrapped(text: str, letters: int) -> str:
    """The text broken after spaces and separators. Unlike textwrap, it breaks at underscores."""
    lines = [""]
    for word in re.split(r"(?<=[ _/…])|(?<=[^\W\d][-.])", text):
        if lines[-1] and len((lines[-1] + word).rstrip()) > letters:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.rstrip() for line in lines if line)


def _distinct(names: list[str], longest: int) -> list[str]:
    """Names that would get one label keep the part in which they differ."""
    short, alike = [shortened(name, longest) for name in names], defaultdict(list)
    for i, text in enumerate(short):
        alike[text].append(i)
    for places in alike.values():
        group = [names[i] for i in places]
        head = os.path.commonprefix(group)
        tail = os.path.commonprefix([name[len(head) :][::-1] for name in group])[::-1]
        if len(set(group)) == 1 or longest < 4 or not (head or tail):
            continue
        # A short word or number in which they differ stays whole.
        head, tail = re.sub(r"[^\W_]{1,4}$", "", head), re.sub(r"^[^\W_]{1,4}", "", tail)
        if not (head or tail):
            continue
        middles = [name[len(head) : len(name) - len(tail)] for name in group]
        middles = _distinct(middles, longest - bool(head) - bool(tail))
        spare = longest - max(map(len, middles)) - bool(tail)
        start = head if len(head) <= spare else head[: spare - 1] + "…"
        for i, middle in zip(places, middles, strict=True):
            short[i] = (start + middle + ("…" if tail else "")).replace("……", "…")
    return short


def letters_in(room: float, names: Sequence[str], font: FontProperties) -> int:
    """How many letters of these names fit on a line. Those that fit whole set no limit."""
    ems, families = max(room, 0) / font.get_size_in_points(), tuple(font.get_family())
    widths = {text: _width(text, families) for text in labels(names, LONGEST)}
    counts = (int(len(text) * ems / width) for text, width in widths.items() if width > ems)
    return min(counts, default=LONGEST)


@functools.lru_cache
def _width(text: str, families: tuple[str, ...]) -> float:
    """The width in font sizes."""
    font = FontProperties(family=families, size=1)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def fitted(names: Sequence[str], font: FontProperties, room: float, lines: int = 1) -> list[str]:
    """The names wrapped to so many lines, and shortened as little as they need."""
    letters = letters_in(room, names, font)
    for length in range(max(min(LONGEST, lines * (letters + 1)), 4), 3, -1):
        texts = [wrapped(text, letters) for text in labels(names, length)]
        if _fit(texts, letters, lines):
            break
    return texts


def _fit(texts: Sequence[str], letters: int, lines: int) -> bool:
    parts = [text.split("\n") for text in texts]
    return all(len(part) <= lines and max(map(len, part)) <= letters for part in parts)


def size_of(part: Axes | Figure | SubFigure) -> np.ndarray:
    """The width and height of axes or a figure."""
    return np.array(part.bbox.size) * 72 / part.figure.dpi


def cell_size(ax: Axes) -> np.ndarray:
    """The size of the axes' share of the figure, which unlike their own no label can change."""
    spec, figure = ax.get_subplotspec(), ax.figure
    if spec is None:
        parent = next((other for other in figure.axes if ax in other.get_children()), None)
        return cell_size(parent) if parent else size_of(ax)
    grid = spec.get_gridspec()
    spans = (grid.get_width_ratios(), spec.colspan), (grid.get_height_ratios(), spec.rowspan)
    shares = [np.take(ratios, span).sum() / np.sum(ratios) for ratios, span in spans]
    return size_of(figure) * shares


class NameFormatter(Formatter):
    """Names at 0, 1, 2 and so on, fitted at each drawing to the length that the axis then has."""

    def __init__(self, axis: XAxis | YAxis, names: Sequence[str]) -> None:
        self.owner, self.names = axis, list(names)
        self.font = font_for(names, axis.get_major_ticks(1)[0].label1.get_fontsize())

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.names[round(x)] if 0 <= round(x) < len(self.names) else ""

    def format_ticks(self, values: list[float]) -> list[str]:
        ax, is_x, font = self.owner.axes, isinstance(self.owner, XAxis), self.font.copy()
        pitch = size_of(ax)[int(not is_x)] / np.ptp(self.owner.get_view_interval())
        letters = letters_in(pitch - font.get_size_in_points(), self.names, font)
        texts = [wrapped(text, letters) for text in labels(self.names, LONGEST)]
        is_along = is_x and _fit(texts, letters, MOST_LINES)
        if not is_along:
            texts = self._across(font, pitch, DEPTH * cell_size(ax)[int(is_x)])
        rotation = "vertical" if is_x and not is_along else "horizontal"
        for tick in self.owner.get_major_ticks(len(values)):
            tick.label1.set(fontproperties=font, rotation=rotation)
        return [texts[round(x)] if 0 <= round(x) < len(texts) else "" for x in values]

    def _across(self, font: FontProperties, pitch: float, depth: float) -> list[str]:
        """Labels at right angles to the axis. It shrinks `font`, and then skips names, to fit."""
        size = font.get_size_in_points()
        if letters_in(depth, self.names, font) < LONGEST:
            size *= font_manager.font_scalings["small"]
        font.set_size(min(size, max(pitch / LINE_HEIGHT, SMALLEST_FONT)))
        lines = round(pitch / (LINE_HEIGHT * font.get_size_in_points()), 3)
        texts = fitted(self.names, font, depth, int(np.clip(lines - 0.5, 1, MOST_LINES)))
        step = math.ceil(1 / lines) if lines else len(texts)
        return ["" if place % step else text for place, text in enumerate(texts)]
