"""Users' names, shortened so that they can still be told apart."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence


def label(text: str, longest: int = 28) -> str:
    """The text on one line, without its middle if it is too long."""
    text, tail = " ".join(text.split()), (longest - 1) // 3
    if len(text) <= longest:
        return text
    return text[: longest - 1 - tail].rstrip() + "…" + text[len(text) - tail :].lstrip()


def labels(names: Sequence[str], longest: int = 28) -> list[str]:
    """A different label for each name. Numbers tell apart those that no shortening can."""
    short = _distinct([" ".join(name.split()) for name in names], longest)
    counts = Counter(short)
    alike = [i for i, text in enumerate(short) if counts[text] > 1]
    for number, i in enumerate(alike, 1):
        short[i] = f"{label(short[i], max(longest - 3, 1))} #{number}"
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
    short, alike = [label(name, longest) for name in names], defaultdict(list)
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
