"""Text that fits its room. Lengths are in points."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.font_manager import FontProperties

from jaxbreg.plots.labels import labels

LINE = 1.3  # a line's height, in font sizes
LONGEST = 100  # characters


def font_for(texts: Sequence[str], size: Any) -> FontProperties:
    """The usual font, followed by any installed ones that have the characters it lacks."""
    families = list(rcParams["font.family"])
    lacking = set(map(ord, "".join("".join(texts).split()))) - _characters(FontProperties())
    for entry in font_manager.fontManager.ttflist if lacking else ():
        found = lacking & _characters_in(entry.fname)
        if found and entry.name not in families and "Last Resort" not in entry.name:
            families.append(entry.name)
            lacking -= found
    return FontProperties(family=families, size=size)


def _characters(font: FontProperties) -> frozenset[int]:
    return _characters_in(font_manager.findfont(font))


@functools.lru_cache(8)
def _characters_in(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except (OSError, RuntimeError):  # removed since matplotlib listed it, or of bitmaps
        return frozenset()


def width(text: str, font: FontProperties) -> float:
    """Of its longest line, with a margin for the rounding of glyphs to pixels."""
    path = font_manager.findfont(font)
    ems = max(sum(_advance(letter, path) for letter in line) for line in text.split("\n"))
    return 1.06 * ems * font.get_size_in_points()


@functools.cache
def _advance(letter: str, path: str) -> float:
    """In font sizes. A letter that the font lacks is taken to be a wide one."""
    if ord(letter) not in _characters_in(path):
        return 1.15
    face = font_manager.get_font(path)
    face.set_size(100, 72)
    return face.load_char(ord(letter)).linearHoriAdvance / 65536 / 100


def wrapped(text: str, font: FontProperties, room: float) -> str:
    """Broken after spaces and separators. A long word is left to stick out."""
    lines = [""]
    for word in re.split(r"(?<=[ _/…])|(?<=[^\W\d][-.])", text):
        if lines[-1] and width((lines[-1] + word).rstrip(), font) > room:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.rstrip() for line in lines if line)


def fits(texts: Sequence[str], font: FontProperties, room: float, lines: int) -> bool:
    return all(text.count("\n") < lines and width(text, font) <= room for text in texts)


def fitted(
    names: Sequence[str], font: FontProperties, room: float, lines: int = 1, longest: int = LONGEST
) -> list[str]:
    """The names wrapped to so many lines, and shortened as little as they need."""
    whole = [wrapped(text, font, room) for text in labels(names, longest)]
    fitting = [fits([text], font, room, lines) for text in whole]
    longest = max(min(longest, max(map(len, names), default=0) + 3), 4)
    while True:
        short = [wrapped(text, font, room) for text in labels(names, longest)]
        texts = [a if kept else b for a, b, kept in zip(whole, short, fitting, strict=True)]
        if longest <= 4 or fits(texts, font, room, lines):
            return texts if len(set(texts)) == len(texts) else short
        longest -= 1 + longest // 20


def cell_size(ax: Any) -> np.ndarray:
    """Of the axes' share of the figure, which unlike their own size no label can change."""
    spec, figure = ax.get_subplotspec(), ax.figure
    if spec is None:
        parent = next((other for other in figure.axes if ax in other.child_axes), None)
        return cell_size(parent) if parent else ax.bbox.size * 72 / figure.dpi
    grid = spec.get_gridspec()
    spans = (grid.get_width_ratios(), spec.colspan), (grid.get_height_ratios(), spec.rowspan)
    shares = [sum(ratios[i] for i in span) / sum(ratios) for ratios, span in spans]
    return figure.bbox.size * shares * 72 / figure.dpi
