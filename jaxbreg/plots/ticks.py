"""Ticks whose labels never touch. They are chosen at each drawing, for the axis's length then."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import Formatter, Locator, MaxNLocator

from jaxbreg.plots.labels import labels
from jaxbreg.plots.text import LINE, cell_size, fits, fitted, font_for, width, wrapped

SMALLER, SMALLEST_FONT, MOST_LINES, MOST_TICKS = 0.85, 6, 3, 9
DEPTH = {"x": 0.3, "y": 0.42}  # the share of the axes' cell that names may take
SUFFIXES = {1e3: "k", 1e6: "M", 1e9: "G"}
DATE_STEPS = {
    "s": (1, 5, 15, 30),
    "m": (1, 5, 15, 30),
    "h": (1, 3, 6, 12),
    "D": (1, 2, 7, 14),
    "M": (1, 2, 3, 6),
    "Y": (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000),
}

#: Sets of ticks between two values, from the densest, each with its labels.
Choices = Callable[[float, float], Iterator[dict[float, str]]]


class Names(Formatter):
    """Names at 0, 1, 2 and so on: wrapped, then turned upright, shortened and made smaller."""

    axis: Any

    def __init__(self, names: Sequence[str], size: Any) -> None:
        self.names, self.font = list(names), font_for(names, size)

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.names[round(x)] if 0 <= round(x) < len(self.names) else ""

    def format_ticks(self, values: Any) -> list[str]:
        along, font = self.axis.axis_name, self.font.copy()
        pitch = abs(np.diff(_positions(self.axis, [0, 1]))[0])
        room = pitch - font.get_size_in_points() / 2
        texts = [wrapped(text, font, room) for text in labels(self.names, 60)]
        level = along == "x" and fits(texts, font, room, MOST_LINES)
        if not level:
            depth = DEPTH[along] * cell_size(self.axis.axes)[int(along == "x")]
            size = font.get_size_in_points() * (1 if fits(self.names, font, depth, 1) else SMALLER)
            font.set_size(min(size, max(pitch / LINE, SMALLEST_FONT)))
            lines = pitch / (LINE * font.get_size_in_points()) + 1e-9
            texts = fitted(self.names, font, depth, int(np.clip(lines - 0.3, 1, MOST_LINES)))
            every = math.ceil(1 / max(lines, 1e-3))
            texts = [text * (i % every == 0) for i, text in enumerate(texts)]
        for tick in self.axis.get_major_ticks(len(values)):
            tick.label1.set(fontproperties=font, rotation=90 * (along == "x" and not level))
        return [texts[round(x)] if 0 <= round(x) < len(texts) else "" for x in values]


class Spaced(Locator):
    """The densest of some choices of ticks whose labels have room, up to the value `last`."""

    axis: Any

    def __init__(self, choices: Choices, last: float = np.inf) -> None:
        self.choices, self.last = choices, last
        self.chosen: dict[float, str] = {}

    def __call__(self) -> list[float]:
        low, high = sorted(self.axis.get_view_interval())
        high = min(high, self.last) if low < self.last else high
        choices = [
            {value: text for value, text in sorted(choice.items()) if low <= value <= high}
            for choice in self.choices(low, high)
        ]
        choices = [self._inside(ticks) for ticks in choices]
        several = [ticks for ticks in choices if 1 < len(ticks) <= MOST_TICKS]
        # One tick gives no scale, so the two ends of any choice are better.
        ends = ({at: ticks[at] for at in (min(ticks), max(ticks))} for ticks in several[::-1])
        lone = next((dict([min(ticks.items())]) for ticks in choices[::-1] if ticks), {})
        self.chosen = next(filter(self._have_room, itertools.chain(several, ends)), lone)
        return [*self.chosen]

    def _inside(self, ticks: dict[float, str]) -> dict[float, str]:
        """A label past the right end would need a margin, which the layout may not have left."""
        if self.axis.axis_name == "y" or not ticks:
            return ticks
        at, end = _positions(self.axis, [last := max(ticks), self.axis.get_view_interval()[1]])
        sticks_out = width(ticks[last], self._font) / 2 > abs(end - at) + 2
        return {value: text for value, text in ticks.items() if not (sticks_out and value == last)}

    @property
    def _font(self) -> FontProperties:
        sizes = {"x": rcParams["xtick.labelsize"], "y": rcParams["ytick.labelsize"]}
        return FontProperties(size=sizes[self.axis.axis_name])

    def _have_room(self, ticks: dict[float, str]) -> bool:
        along, font = self.axis.axis_name, self._font
        size = font.get_size_in_points()
        sizes = np.array([width(text, font) if along == "x" else size for text in ticks.values()])
        gaps = np.abs(np.diff(_positions(self.axis, [*ticks]))) - (sizes[1:] + sizes[:-1]) / 2
        return bool((gaps >= 0.5 * size).all())

    def label(self, value: float, pos: int | None = None) -> str:
        return self.chosen.get(value) or number(value)


def _positions(axis: Any, values: Sequence[float]) -> np.ndarray:
    """Along the axis, in points."""
    scale = axis.get_transform().transform
    low, high = scale(np.array(axis.get_view_interval()))
    length = axis.axes.bbox.size[int(axis.axis_name == "y")] * 72 / axis.axes.figure.dpi
    return (scale(np.array(values, float)) - low) / (high - low) * length


def number(value: float, suffixes: bool = True) -> str:
    """With k, M or G for thousands, millions or billions, where the number is a round one."""
    text = f"{value + 0:.12g}"
    for unit, suffix in SUFFIXES.items() if suffixes else ():
        if max(unit, 1e4) <= abs(value) < 1e3 * unit and float(f"{value:.3g}") == float(text):
            text = f"{value / unit:.3g}{suffix}"
    return text.replace("-", "−")


def linear(low: float, high: float) -> Iterator[dict[float, str]]:
    for bins in range(MOST_TICKS - 1, 0, -1):
        values = MaxNLocator(bins, steps=[1, 2, 5, 10]).tick_values(low, high)
        texts = [number(value) for value in values]
        if max(map(len, texts)) > 6:  # then not all are round
            texts = [number(value, suffixes=False) for value in values]
        yield dict(zip(values, texts, strict=True))


def logarithmic(low: float, high: float, least: float = 0) -> Iterator[dict[float, str]]:
    """For an axis that crosses zero, `least` is the size below which it is nearly linear."""
    largest = max(-low, high)
    smallest = max(least / 3, low, -high)
    if largest < 4 * smallest:
        yield from linear(low, high)
        return
    powers = range(math.floor(math.log10(smallest)), math.ceil(math.log10(largest)) + 1)
    patterns = [((1, 2, 5), 1), ((1, 3), 1), *(((1,), step) for step in range(1, len(powers) + 1))]
    for digits, step in patterns:
        sizes = [float(f"{d}e{power}") for power in powers if power % step == 0 for d in digits]
        sizes = [size for size in sizes if size >= smallest]
        # The tick next to zero may go before the others are thinned.
        for kept in (sizes, sizes[1:]) if low <= 0 <= high else (sizes,):
            yield {value: number(value) for value in (0, *kept, *(-size for size in kept))}


def dates(low: float, high: float) -> Iterator[dict[float, str]]:
    """For seconds since 1970. The day goes under the time, where it changes."""
    for unit, steps in DATE_STEPS.items():
        kind = f"datetime64[{unit}]"
        first, last = np.array([low, high]).astype("datetime64[s]").astype(kind).astype(int)
        origin = 1970 * (unit == "Y")
        for step in (step for step in steps if last - first <= 2 * MOST_TICKS * step):
            moments = np.arange(first - (first + origin) % step, last + 1, step).astype(kind)
            moments = moments[moments.astype("datetime64[s]").astype(float) >= low]
            ticks, previous = {}, ""
            for moment in moments:
                day, _, time = str(
                    moment.astype("datetime64[m]") if unit == "h" else moment
                ).partition("T")
                text = f"{time}\n{day * (day != previous)}".strip() if time else day
                ticks[float(moment.astype("datetime64[s]").astype(float))], previous = text, day
            yield ticks
