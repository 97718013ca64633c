"""Users' names, shortened so that they can still be told apart."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence


def label(text: str, longest: int = 28) -> str:
    """On one line, without its middle if it is too long."""
    text, tail = " ".join(text.split()), (longest - 1) // 3
    if len(text) <= longest:
        return text
    return text[: longest - 1 - tail].rstrip() + "…" + text[len(text) - tail :].lstrip()


def labels(names: Sequence[str], longest: int = 28) -> list[str]:
    """A different label for each name. Numbers tell apart those that no shortening can."""
    short = _distinct([" ".join(name.split()) for name in names], longest)
    counts, seen = Counter(short), Counter[str]()
    for i, text in enumerate(short):
        if counts[text] > 1:
            seen[text] += 1
            short[i] = f"{label(text, max(longest - 3, 1))} #{seen[text]}"
    return short


def _distinct(names: list[str], longest: int) -> list[str]:
    """Names that would get one label keep the part in which they differ."""
    short, alike = [label(name, longest) for name in names], defaultdict(list)
    for i, text in enumerate(short):
        alike[text].append(i)
    for places in alike.values():
        own = [names[i] for i in places]
        head = os.path.commonprefix(own)
        tail = os.path.commonprefix([name[len(head) :][::-1] for name in own])[::-1]
        if len(set(own)) == 1 or longest < 4 or not (head or tail):
            continue
        # A short word or number in which they differ stays whole.
        head, tail = re.sub(r"[^\W_]{1,4}$", "", head), re.sub(r"^[^\W_]{1,4}", "", tail)
        if not (head or tail):
            continue
        middles = [name[len(head) : len(name) - len(tail)] for name in own]
        middles = _distinct(middles, longest - bool(head) - bool(tail))
        spare = longest - max(map(len, middles)) - bool(tail)
        start = head if len(head) <= spare else head[: spare - 1] + "…"
        for i, middle in zip(places, middles, strict=True):
            short[i] = (start + middle + "…" * bool(tail)).replace("……", "…")
    return short
